"""The platform and architectures that an export targets, and the C compiler that builds for them."""

import os
import platform as host
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, reduce
from operator import or_

import torch

from castiron.backends import Backend, backend_for
from castiron.errors import SetupError
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Graph
from castiron.ir.target import Target
from castiron.targets.cpu import features as cpu
from castiron.targets.cpu.heuristics import HEURISTICS as CPU_HEURISTICS
from castiron.targets.cpu.toolchain import find_compiler
from castiron.targets.cuda import features as cuda

# By platform and processor: the cross compiler, and the Debian package that has it.
_CROSS = {
    ("linux", "x86_64"): ("x86_64-linux-gnu-gcc", "gcc-x86-64-linux-gnu libc6-dev-amd64-cross"),
    ("linux", "aarch64"): ("aarch64-linux-gnu-gcc", "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"),
    ("windows", "x86_64"): ("x86_64-w64-mingw32-gcc", "gcc-mingw-w64-x86-64"),
}
# The CPUID bits that each feature of a Target requires, in the order of ci_cpu_has.
_CPUID = {
    "avx2": (0x38D83201, 0x128, 0, 0, 0x21, 0x6, 0),  # all of x86-64-v3
    "avx512": (0, 0xD0030000, 0, 0, 0, 0xE6, 0),
    "bf16": (0, 0, 0, 1 << 5, 0, 0, 0),
    "amx": (0, 0, 0, 0, 0, 3 << 17, 0x3400000),
}
_VNNI = {"x86-64-v3": (0, 0, 0, 1 << 4, 0, 0, 0), "x86-64-v4": (0, 0, 1 << 11, 0, 0, 0, 0)}
_NOTHING = (0,) * 7


@dataclass(frozen=True)
class Arch:
    name: str
    target: Target
    cpuid: tuple[int, ...] = _NOTHING
    gpus: tuple[int, int] = (0, 0)  # the lowest and the highest capability that it runs on

    @property
    def backend(self) -> Backend:
        return backend_for(self.target)


@dataclass(frozen=True)
class Machine:
    target: str
    platform: str
    processor: str
    archs: tuple[Arch, ...]  # the best first
    compiler: tuple[str, ...]
    cublaslt: bool
    is_usual: bool  # the user named no archs

    @property
    def is_for_gpu(self) -> bool:
        return not self.archs[0].backend.is_host

    def library(self, name: str) -> str:
        return f"{name}.dll" if self.platform == "windows" else f"lib{name}.so"

    def runner(self, name: str) -> str:
        return f"{name}_run.exe" if self.platform == "windows" else f"{name}_run"


def choose_machine(target: str, archs: Sequence[str] | None, platform: str | None, cublaslt: bool = False) -> Machine:
    platform, processor = platform or "linux", host.machine()
    if target not in ("cpu", "cuda"):
        raise ValueError(f"target must be 'cpu' or 'cuda', not {target!r}.")
    if platform not in ("linux", "windows"):
        raise ValueError(f"platform must be 'linux' or 'windows', not {platform!r}.")
    if archs is not None and (isinstance(archs, str) or not archs or not all(isinstance(a, str) for a in archs)):
        raise ValueError(f"archs must be a list such as ['x86-64-v3'] or ['sm_90'], not {archs!r}.")
    if cublaslt and target != "cuda":
        raise ValueError("cublaslt goes with the target 'cuda'.")
    if platform == "windows":
        processor = "x86_64"
    if target == "cuda":
        chosen = _gpu_archs(archs)
    else:
        chosen = _cpu_archs(archs or _usual_cpus(processor))
        processor, *others = {"aarch64" if "neon" in arch.target.features else "x86_64" for arch in chosen}
        if others:
            raise ValueError("One library can't hold code for both x86-64 and Arm. Export once for each.")
    return Machine(target, platform, processor, chosen, _compiler(platform, processor), cublaslt, archs is None)


def fitted_to(machine: Machine, graphs: Iterable[Graph]) -> Machine:
    """Adds VNNI, bf16 and AMX architectures to the default ones, if the model has int8 or bf16 matmuls."""
    if not machine.is_usual or (machine.target, machine.processor) != ("cpu", "x86_64"):
        return machine
    matmuls = [node for graph in graphs for node in graph.nodes if isinstance(node, Contract)]
    extensions = "+vnni" * any(node.dtype is DType.I32 for node in matmuls)
    extensions += "+bf16" * any(node.left.dtype is node.right.dtype is DType.BF16 for node in matmuls)
    best = [f"x86-64-v4{extensions}{more}" for more in ("+amx", "") if extensions]
    return replace(machine, archs=_cpu_archs([*best, *_usual_cpus(machine.processor)]))


def _usual_cpus(processor: str) -> list[str]:
    if processor != "x86_64":
        return ["armv8-a"]
    return ["x86-64-v4", "x86-64-v3", *["x86-64"] * (cpu.host_target().arch == "x86-64")]


def _cpu_archs(names: Sequence[str]) -> tuple[Arch, ...]:
    archs = []
    for name in dict.fromkeys(names):
        target = cpu.named_target(name)
        needs = [_VNNI[target.arch] if x == "vnni" else _CPUID.get(x, _NOTHING) for x in target.features]
        archs.append(Arch(name, target, tuple(reduce(or_, words) for words in zip(_NOTHING, *needs, strict=True))))
    return tuple(sorted(archs, key=lambda arch: (-arch.target.vector_bytes, -len(arch.target.features))))


def _gpu_target(name: str) -> Target:
    """An export allocates from a pool of its own, the same on every target, and not from PyTorch's."""
    target = cuda.named_target(name)
    return replace(
        target, heuristics=replace(target.heuristics, largest_in_workspace=CPU_HEURISTICS.largest_in_workspace)
    )


def _gpu_archs(names: Sequence[str] | None) -> tuple[Arch, ...]:
    """A cubin for each architecture, and then PTX, which the driver compiles for any other GPU."""
    if names is None:
        present = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
        names = ["sm_{}{}".format(*torch.cuda.get_device_capability(n)) for n in present] or ["sm_89", "sm_90"]
    targets = {cuda.capability(name): _gpu_target(name) for name in names}
    oldest = _gpu_target("sm_80")
    portable = replace(oldest, features=oldest.features | {"ptx"}, shared_bytes=cuda.named_target("sm_86").shared_bytes)
    cubins = (Arch(target.arch, target, gpus=(number, number)) for number, target in targets.items())
    return (*cubins, Arch("compute_80", portable, gpus=(80, 1 << 30)))


@cache
def identity(compiler: tuple[str, ...]) -> str:
    """A compiler's target triple, then its version."""
    try:
        answers = [subprocess.run([*compiler, flag], capture_output=True) for flag in ("-dumpmachine", "--version")]
    except OSError as error:
        raise SetupError(f"The C compiler {compiler[0]} can't be run: {error.strerror}.") from None
    return "".join(answer.stdout.decode(errors="replace") for answer in answers)


def _compiler(platform: str, processor: str) -> tuple[str, ...]:
    if (platform, processor) not in _CROSS:
        raise ValueError(f"castiron can't export for {platform} on {processor}.")
    usual = tuple(find_compiler())
    if (platform, processor) == ("linux", host.machine()):
        return usual
    triple = identity(usual).partition("\n")[0]
    if triple.startswith(processor) and ("linux" in triple) == (platform == "linux"):
        return usual
    name, packages = _CROSS[platform, processor]
    if path := shutil.which(name):
        return (os.path.abspath(path),)
    raise SetupError(
        f"Exporting for {platform} on {processor} needs {name} (on Debian: apt install {packages}), or a CC that "
        "builds for it."
    )
