"""Drives Triton's compiler, stage by stage. All use of its private API is here.

`triton.compile` would first hash Triton's whole install, which takes longer than several kernels do, and would keep a
second cache. Its stages after the first release the interpreter's lock, so they can run in threads.
"""

import functools
import hashlib
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from castiron.errors import RefusedError, SetupError
from castiron.targets.cuda import errata

_OLDEST, _NEWEST = (3, 6), (3, 9)  # of those tested
_TRIAL = "import triton\nimport triton.language as tl\n@triton.jit\ndef trial(x):\n    tl.store(x, 1)\n"
_PORTABLE_PTX = 80  # version 8.0, which every driver for CUDA 12 compiles
# These name the temporary file, which would make every cubin differ.
_DEBUGGING = re.compile(
    r"^[ \t]*\.(?:loc|file)\s.*|^[ \t]*\.section\s+\.debug\w*\s*\{(?s:.*?)\}[ \t]*$|//.*", re.MULTILINE
)


class AssemblyError(RefusedError):
    """Triton or the assembler refused a kernel."""


@dataclass(frozen=True)
class Job:
    source: str
    symbol: str
    types: tuple[str, ...]
    aligned: tuple[int, ...]  # parameters that are multiples of 16
    capability: int
    warps: int
    stages: int
    keeps_ptx: bool = False  # as its image, for the driver to compile
    uses_pdl: bool = False


@dataclass(frozen=True)
class Parsed:
    module: Any
    stages: dict[str, Any]
    metadata: dict[str, Any]


@functools.cache
def own_source() -> str:
    """A digest of the code that turns a job into a cubin, so that a new workaround invalidates the cache."""
    return hashlib.sha256(Path(__file__).read_bytes() + Path(errata.__file__).read_bytes()).hexdigest()


def triton_version() -> str:
    """The version of a Triton that works, or a SetupError."""
    advice = "Install one that castiron supports with: pip install 'castiron[cuda]'"
    try:
        import triton
    except ImportError as error:
        raise SetupError(f"castiron needs Triton for NVIDIA GPUs, and can't import it ({error}). {advice}") from error
    version: str = triton.__version__
    release = tuple(int(part) for part in version.split(".")[:2])
    if release < _OLDEST:
        raise SetupError(f"castiron needs Triton 3.6 or later for NVIDIA GPUs, and found {version}. {advice}")
    if triton.knobs.runtime.interpret:
        raise SetupError("Triton can't compile while TRITON_INTERPRET is set. Unset it.")
    if release > _NEWEST and (problem := _self_check()):
        raise SetupError(
            f"castiron was tested with Triton 3.6 to 3.9, and {version} fails its self-check: {problem}. Upgrade "
            "castiron, or install a PyTorch that comes with one of those."
        )
    return version


@functools.cache
def _self_check() -> str | None:
    """Whether the stages still work, and give a kernel that takes what the runtime passes."""
    job = Job(_TRIAL, "trial", ("*i32",), (), 80, 1, 1)
    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        try:
            parsed = parse(job, path := Path(folder, "trial.py"))
            to_cubin(job, ptx := to_ptx(job, parsed), path)
            facts = [parsed.metadata[name] for name in ("num_warps", "shared", "global_scratch_size")]
        except Exception as error:
            return repr(error)
    return None if ptx.count(".param .u64") == 3 and facts[0] == 1 else "its kernels take other parameters"


def _silence_leaks() -> None:
    """Triton 3.9 never frees Gluon's layout classes, and at exit prints a list of all that they refer to.

    Python empties the modules that are still alive by then, so one of those classes is made to keep Triton's alive.
    """
    from triton.experimental.gluon.language import BlockedLayout

    BlockedLayout.castiron_modules = [x for name, x in list(sys.modules.items()) if name.startswith("triton")]


def parse(job: Job, path: Path) -> Parsed:
    """The first stage, which is Python. Triton wants the source in a file, and gets it at `path`."""
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    target = GPUTarget("cuda", job.capability, 32)
    backend = make_backend(target)
    settings: dict[str, Any] = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
    settings |= {"ptx_version": _PORTABLE_PTX} if job.keeps_ptx else {}
    options = backend.parse_options({"num_warps": job.warps, "num_stages": job.stages, **settings})
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    path.write_text(job.source, encoding="utf-8")
    scope: dict[str, Any] = {"__name__": "castiron_kernel"}
    try:
        exec(compile(job.source, path, "exec"), scope)
        function = scope[job.symbol]
        hints = {(position,): [["tt.divisibility", 16]] for position in job.aligned}
        if function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as ASTSource

            _silence_leaks()
        source = ASTSource(function, dict(zip(function.arg_names, job.types, strict=True)), {}, hints)
        module = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    except Exception as error:
        raise AssemblyError(f"Triton refused kernel {job.symbol}: {error}") from error
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    return Parsed(module, stages, {"target": target, **vars(options)})


def to_ptx(job: Job, parsed: Parsed) -> str:
    """Also fills in `parsed.metadata`."""
    module = parsed.module
    try:
        for stage in ("ttir", "ttgir", "llir", "ptx"):
            if stage in parsed.stages:  # Gluon starts at the second
                module = parsed.stages[stage](module, parsed.metadata)
    except Exception as error:
        raise AssemblyError(f"Triton refused kernel {job.symbol} for sm_{job.capability}: {error}") from error
    ptx = errata.with_workarounds(_DEBUGGING.sub("", module))
    if job.stages > 1:  # ptxas would spend seconds unrolling a loop that is already pipelined
        return ptx.replace(".address_size 64\n", '.address_size 64\n.pragma "nounroll";\n', 1)
    return ptx


def to_cubin(job: Job, ptx: str, path: Path) -> bytes:
    from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

    try:
        ptxas = get_ptxas(job.capability)
    except RuntimeError as error:
        raise SetupError(f"Triton's assembler is missing ({error}). Install Triton again.") from error
    source, image = path.with_suffix(".ptx"), path.with_suffix(".cubin")
    source.write_text(ptx, encoding="utf-8")
    command = [ptxas.path, "--fmad=false", f"--gpu-name={sm_arch_from_capability(job.capability)}", source, "-o", image]
    if int(ptxas.version.split(".")[0]) >= 13:
        command.append("--regAllocOptLevel=2")  # Triton passes this, against a fault in the default allocator
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode and "is not defined for option 'gpu-name'" in done.stderr:
        raise SetupError(f"The assembler of this Triton (CUDA {ptxas.version}) doesn't know sm_{job.capability}.")
    if done.returncode:
        raise AssemblyError(f"ptxas refused kernel {job.symbol} for sm_{job.capability}: {done.stderr.strip()[:2000]}")
    return image.read_bytes()
