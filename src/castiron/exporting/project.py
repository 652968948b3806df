"""Lays out an export's sources, and builds the library and the example from them."""

import re
from collections.abc import Sequence
from pathlib import Path

from castiron.exporting.builds import Build, identifier
from castiron.exporting.compiler import FIXED_FILES, OWN, Compiler
from castiron.exporting.machines import Machine
from castiron.exporting.tables import TableWriter
from castiron.targets.cpu.support import with_support
from castiron.targets.cpu.toolchain import compile_flags

_FUNCTIONS = (
    "describe last_error create destroy arch swap_weights open_session close_session reset run set_interrupt wait copy"
).split()
_RENAMED = re.compile(rf'\bmodel(?=_(?:{"|".join(_FUNCTIONS)})\b|\.h")')
_UNIT_LENGTH = 60_000  # characters of kernels in one file: small enough to share out among cores


class Project:
    def __init__(self, folder: Path, name: str, machine: Machine) -> None:
        self.folder, self.name, self.machine = folder, name, machine
        self._flags: dict[str, list[str]] = {}  # the library's sources, each with any flags of its own
        self._on_gpu = int(machine.is_for_gpu)
        self._on_windows = machine.platform == "windows"
        (folder / "src").mkdir()

    def _template(self, file: str, **values: object) -> str:
        text = _RENAMED.sub(self.name, (OWN / file).read_text())
        return re.sub(r"@([A-Z_]+)@", lambda found: str({"NAME": self.name, **values}[found[1]]), text)

    def add(self, file: str, text: str, flags: Sequence[str] = ()) -> None:
        (self.folder / file).write_text(text)
        if file.startswith("src/") and file.endswith(".c"):
            self._flags[file] = list(flags)

    def add_template(self, file: str, **values: object) -> None:
        self.add(f"src/{file}", self._template(file, **values))

    def lay_out(self, comment: str, tables: TableWriter, builds: Sequence[Build]) -> None:
        for build in builds:
            self._add_kernels(build)
        for file in (*FIXED_FILES, OWN / "data.c"):
            self.add(f"src/{file.name}", file.read_text())
        self.add("src/tables.c", tables.text)
        with (self.folder / "src/data.bin").open("wb") as data:
            data.writelines(tables.data)
        self.add_template("interface.c")
        self.add("main.c", self._template("main.c"))
        types = (OWN / "castiron.h").read_text()
        self.add(f"{self.name}.h", self._template("model.h", SIGNATURE=comment, TYPES=types))
        if self._on_windows:
            exports = "".join(f"    {self.name}_{function}\n" for function in _FUNCTIONS)
            self.add(f"{self.name}.def", f"LIBRARY {self.name}.dll\nEXPORTS\n{exports}")
        properties = "".join(
            f'set_source_files_properties({file} PROPERTIES COMPILE_OPTIONS "{";".join(flags)}")\n'
            for file, flags in self._flags.items()
            if flags
        )
        values = {"ON_GPU": self._on_gpu, "SOURCES": "\n    ".join(["", *self._flags]), "KERNEL_FLAGS": properties}
        self.add("CMakeLists.txt", self._template("CMakeLists.txt", **values))

    def _add_kernels(self, build: Build) -> None:
        if not build.arch.backend.is_host:
            return
        # gcc doesn't align the stack for wide vectors on Windows, and then spills them as if it had.
        flags = [*compile_flags(build.arch.target), *["-Wa,-muse-unaligned-vector-move"] * self._on_windows]
        units: list[list[str]] = []
        for code in build.codes:
            if not units or sum(map(len, units[-1])) > _UNIT_LENGTH:
                units.append([])
            units[-1].append(code.source)
        for number, unit in enumerate(units):
            self.add(f"src/kernels_{identifier(build.arch)}_{number}.c", with_support(unit), flags)

    def build(self, compiler: Compiler, with_example: bool) -> None:
        uncached = "src/data.c", "src/tables.c"  # quick to compile, and perhaps large
        files: dict[str, list[str]] = {**self._flags, "main.c": []} if with_example else self._flags
        started = {file: compiler.start(self.folder / file, files[file], file not in uncached) for file in files}
        objects = {file: future.result() for file, future in started.items()}
        library = self.machine.library(self.name)
        common = ["-s", "-Wl,--gc-sections"]
        if self._on_windows:
            common += "-static", "-Wl,--no-insert-timestamp"
            shared, program = [], ["-municode"]
        else:
            common += "-Wl,-z,noexecstack,-z,relro,--as-needed", "-pthread", "-lm", "-ldl"
            shared, program = [f"-Wl,-soname,{library},-Bsymbolic"], ["-Wl,-rpath,$ORIGIN"]
        compiler.run(self.folder, "-shared", "-o", library, *map(objects.__getitem__, self._flags), *shared, *common)
        if with_example:
            parts = (objects[file] for file in ("main.c", "src/safetensors.c", "src/system.c"))
            compiler.run(self.folder, "-o", self.machine.runner(self.name), *parts, library, *program, *common)
