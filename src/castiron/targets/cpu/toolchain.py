"""Finds the C compiler, and turns kernels into shared libraries with it."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from castiron.errors import InternalError, SetupError
from castiron.ir.kernel import Kernel
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu.features import available_cores, machine_flags
from castiron.targets.cpu.printer import print_function
from castiron.targets.cpu.support import with_support

_OLDEST = {"gcc": 11, "clang": 12}  # the first to know -march=x86-64-v3
_NEEDED = " or ".join(f"{name} {version}" for name, version in _OLDEST.items())
_INSTALL = f"Install {_NEEDED} or later (on Debian 12 or Ubuntu 22.04: apt install gcc libc6-dev), or set CC to one."
# Results depend on these: products and sums round separately, integers wrap, and memory has no type.
_SEMANTICS = ("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno")
# Kernels come already unrolled, vectorised and hoisted. These passes gain nothing, and take a third of the time.
_GCC_SHORTCUTS = (
    *(f"-fno-{name}" for name in ("tree-bit-ccp", "ipa-bit-cp", "tree-pre", "code-hoisting", "tree-pta", "gcse")),
    *("-fno-tree-loop-vectorize", "-fno-thread-jumps", "--param=max-completely-peel-times=4"),
)
# Starting the compiler and linking cost as much as compiling about this many characters of kernels.
_WORTH_A_PROCESS = 4000


def find_compiler() -> list[str]:
    """The command that CC names, with its flags; or else gcc or clang."""
    setting = os.environ.get("CC", "")
    try:
        command = shlex.split(setting)
    except ValueError as error:
        raise SetupError(f"CC={setting!r} is not a command: {error}.") from None
    if command:
        if path := shutil.which(command[0]):
            return [os.path.abspath(path), *command[1:]]
        raise SetupError(f"CC names {command[0]!r}, which was not found. {_INSTALL}")
    for name in ("gcc", "clang", "cc"):
        if path := shutil.which(name):
            return [os.path.abspath(path)]
    raise SetupError(f"castiron needs a C compiler, and found none. {_INSTALL}")


def explain_failure(compiler: Sequence[str], problem: str) -> SetupError:
    """For a build that should have worked. The compiler's age comes first, since its own message doesn't mention it."""
    text = _version(tuple(compiler), os.stat(compiler[0]).st_mtime_ns).partition("\n")[0]
    name = "clang" if "clang" in text else "gcc"
    found = re.search(r"(\d+)[.-]\w[\w.]*", re.sub(r"\(.*?\)|^\S+", "", text))
    if found and re.search(r"^\S*cc|clang", text) and int(found[1]) < _OLDEST[name]:
        return SetupError(
            f"{compiler[0]} is {name} {found[0]}, and castiron needs {_NEEDED} or later. Install one, and set CC to it."
        )
    return SetupError(f"{problem} {_INSTALL}")


def compile_flags(target: Target) -> list[str]:
    """What any build of printed kernels needs."""
    return ["-O2", *_SEMANTICS, *machine_flags(target)]


def _command(target: Target) -> tuple[list[str], str]:
    """And the compiler's version."""
    compiler = find_compiler()
    version = _version(tuple(compiler), os.stat(compiler[0]).st_mtime_ns)
    command = [*compiler, *compile_flags(target), "-pipe", "-fPIC", "-shared", "-w"]
    command += _GCC_SHORTCUTS if "Free Software Foundation" in version else ()
    return command, version


def compile_edited(kernel: Kernel, source: str, target: Target) -> Binary:
    """`source` is what `print_kernel` gave for the kernel under its own name, after a user has changed it."""
    return Binary(source, _build(_command(target)[0], [source])[0], kernel.name)


def compile_kernels(kernels: Sequence[Kernel], target: Target, store: Store | None) -> list[Binary]:
    """One Binary for each kernel. Those that the store lacks are compiled together, in a library for each core."""
    if not kernels:
        return []
    command, version = _command(target)
    setting = repr((command, version))

    symbols, functions, sources, keys = [], {}, {}, {}
    for kernel in kernels:
        function = print_function(kernel, target, kernel.name)
        symbol = f"{kernel.name}_{_digest(function.encode())[:12]}"
        symbols.append(symbol)
        if symbol not in functions:
            functions[symbol] = function.replace(f"void {kernel.name}(", f"void {symbol}(", 1)
            sources[symbol] = with_support([functions[symbol]])
            keys[symbol] = _digest((setting + sources[symbol]).encode())

    images = _recall(store, keys) if store is not None else {}
    units = _share_out({symbol: len(function) for symbol, function in functions.items() if symbol not in images})
    built = _build(command, [with_support(functions[symbol] for symbol in unit) for unit in units])
    for unit, image in zip(units, built, strict=True):
        images.update(dict.fromkeys(unit, image))
        if store is not None:
            name = _digest(image)
            store.put("cpu-library", name, image)
            for symbol in unit:
                store.put("cpu-kernel", keys[symbol], name.encode())
    return [Binary(sources[symbol], images[symbol], symbol) for symbol in symbols]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@cache
def _version(compiler: tuple[str, ...], modified: int) -> str:
    try:
        answer = subprocess.run([*compiler, "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except OSError as error:
        raise SetupError(f"The C compiler {compiler[0]} can't be run: {error.strerror}. {_INSTALL}") from None
    return answer.stdout.decode(errors="replace")


def _recall(store: Store, keys: dict[str, str]) -> dict[str, bytes]:
    """The libraries that hold these kernels, by symbol. A kernel's entry is the digest of its library."""

    @cache
    def library(name: str) -> bytes | None:
        image = store.get("cpu-library", name) if name.isalnum() else None
        return image if image and _digest(image) == name else None

    names = {symbol: (store.get("cpu-kernel", key) or b"").decode(errors="replace") for symbol, key in keys.items()}
    return {symbol: image for symbol, name in names.items() if (image := library(name))}


def _share_out(lengths: dict[str, int]) -> list[list[str]]:
    """Translation units of about equal length."""
    count = min(len(lengths), available_cores(), 1 + sum(lengths.values()) // _WORTH_A_PROCESS)
    units: list[list[str]] = [[] for _ in range(count)]
    for symbol in sorted(lengths, key=lambda symbol: -lengths[symbol]):
        min(units, key=lambda unit: sum(map(lengths.__getitem__, unit))).append(symbol)
    return units


def _build(command: list[str], sources: Sequence[str]) -> list[bytes]:
    if not sources:
        return []
    images, log = _run_all(command, sources)
    if len(images) == len(sources):
        return images
    if not _run_all(command, [with_support(["void probe(void) {}\n"])])[0]:
        reason = next(iter(log.strip().splitlines()), "it made no library")
        raise explain_failure(find_compiler(), f"The C compiler doesn't work ({shlex.join(command)}): {reason}.")
    raise InternalError(f"{command[0]} rejected a generated kernel:\n{log[:4000]}")


def _run_all(command: list[str], sources: Sequence[str]) -> tuple[list[bytes], str]:
    """The libraries up to the first that fails, and that one's messages. No process or file outlives the call."""
    with tempfile.TemporaryDirectory(prefix="castiron-") as name, contextlib.ExitStack() as running:
        folder, processes = Path(name), []
        for number, source in enumerate(sources):
            (folder / f"{number}.c").write_text(source)
            with open(folder / f"{number}.log", "wb") as log:
                process = subprocess.Popen(
                    [*command, f"{folder / str(number)}.c", "-o", f"{folder / str(number)}.so", "-lm"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env={**os.environ, "TMPDIR": name},
                    process_group=0,
                )
                running.callback(_stop, process)
            processes.append(process)
        images: list[bytes] = []
        for number, process in enumerate(processes):
            if process.wait() or not (folder / f"{number}.so").exists():
                return images, (folder / f"{number}.log").read_text(errors="replace")
            images.append((folder / f"{number}.so").read_bytes())
        return images, ""


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ends a compiler that is still running, with the assembler and the linker that it started."""
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
