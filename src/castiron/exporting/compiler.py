"""Runs the C compiler for an export, on every core, and keeps its object files in the cache."""

import hashlib
import re
import subprocess
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from castiron.exporting.machines import Machine, identity
from castiron.targets.binary import Store
from castiron.targets.cpu.features import available_cores
from castiron.targets.cpu.toolchain import explain_failure

OWN, RUNTIME = Path(__file__).parent / "c", Path(__file__).parents[1] / "runtime"
# What every export has in src/, unchanged.
FIXED_FILES = (
    *(RUNTIME / name for name in "core.h core.c driver.h driver.c".split()),
    *(OWN / name for name in "castiron.h library.h safetensors.h system.h".split()),
    *(OWN / f"{name}.c" for name in "system safetensors errors pool cuda_graphs inputs memory cublaslt".split()),
    *(OWN / f"{name}.c" for name in "host session weights model".split()),
)


def _with_headers(file: Path) -> bytes:
    text = file.read_bytes()
    names = (name.decode() for name in re.findall(rb'(?m)^#include "(.+\.h)"', text))
    headers = (file.parent / name if (file.parent / name).exists() else RUNTIME / name for name in names)
    return text + b"".join(map(_with_headers, headers))


class Compiler:
    def __init__(self, machine: Machine, store: Store | None, scratch: Path, pool: ThreadPoolExecutor) -> None:
        self.machine, self.store, self._scratch, self._pool = machine, store, scratch, pool
        self._objects: dict[str, Future[Path]] = {}

    def start(self, file: Path, flags: Sequence[str] = (), is_cached: bool = True) -> Future[Path]:
        """Gives the object file. A source with the same text as an earlier one is not compiled again."""
        machine = self.machine
        own = ["-std=gnu11", "-O1", "-pipe", "-w", "-ffunction-sections", f"-DCI_ON_GPU={machine.target == 'cuda':d}"]
        own += [*["-fPIC", "-fvisibility=hidden"] * (machine.platform != "windows"), *flags]
        setting = repr((machine.compiler, identity(machine.compiler), own)).encode()
        key = hashlib.sha256(setting + _with_headers(file)).hexdigest()
        if key not in self._objects:
            self._objects[key] = self._pool.submit(self._compile, file, own, key, self.store if is_cached else None)
        return self._objects[key]

    def _compile(self, file: Path, flags: Sequence[str], key: str, store: Store | None) -> Path:
        output = self._scratch / f"{key}.o"
        if store is not None and (stored := store.get("export-object", key)):
            output.write_bytes(stored)
            return output
        self.run(file.parent, *flags, f"-I{RUNTIME}", "-c", file.name, "-o", output)
        if store is not None:
            store.put("export-object", key, output.read_bytes())
        return output

    def run(self, folder: Path, *arguments: str | Path) -> None:
        command = [*self.machine.compiler, *arguments]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            problem = done.stderr.decode(errors="replace").strip()[:2000] or f"it exited with {done.returncode}"
            raise explain_failure(self.machine.compiler, f"{command[0]} could not build the library: {problem}\n")


@contextmanager
def started_compiler(machine: Machine, store: Store | None) -> Iterator[Compiler]:
    """Starts compiling the fixed runtime files while the model is still being traced."""
    with TemporaryDirectory(prefix="castiron-") as scratch:
        pool = ThreadPoolExecutor(available_cores(), "castiron-export")
        try:
            compiler = Compiler(machine, store, Path(scratch), pool)
            for file in FIXED_FILES:
                if file.suffix == ".c":
                    compiler.start(file)
            yield compiler
        finally:
            pool.shutdown(cancel_futures=True)
