"""Writes a compiled graph out as source, with a script that builds that source, runs it and times it."""

import itertools
import json
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from castiron import __version__
from castiron.compat.aot_wrapper import Boxed
from castiron.errors import SetupError
from castiron.ir.kernel import Kernel
from castiron.ir.layout import span
from castiron.ir.program import Launch, all_steps
from castiron.ir.text import show
from castiron.jit.calling import Watcher
from castiron.jit.code import Code
from castiron.jit.machine import backend_of, source_of

VERSION = {"format": 2, "castiron": __version__}

_SCRIPT = '''"""Builds the files in kernels/ as they are now, runs the graph on made-up floats, and times each step.

If the graph calls a custom operator, import it here first.
"""

from pathlib import Path

from castiron.reports.alone import run_alone

run_alone(Path(__file__).parent)
'''


@dataclass(frozen=True)
class Example:
    """Describes a tensor argument. Integers and booleans can affect control flow and indexing, so their values are
    kept.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: str
    memory: torch.Tensor | None

    def make(self) -> torch.Tensor:
        memory = self.memory
        if memory is None:  # small and positive, which few operators turn into NaN
            memory = (torch.rand(_span(self.shape, self.strides), device=self.device) + 0.5) / 64
        return memory.to(self.device, self.dtype, copy=True).as_strided(self.shape, self.strides)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    length = span(shape, strides)
    assert isinstance(length, int)
    return length


def example_of(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, int | float) else None
    shape, strides, memory = tuple(value.shape), value.stride(), None
    if value.is_floating_point() or value.is_complex():
        keep = not shape  # such as a Python float that varies
    else:
        keep = value.dtype not in (torch.int8, torch.uint8) or value.numel() < 1 << 16  # but not quantised weights
    if keep:
        memory = value.detach().as_strided((_span(shape, strides),), (1,)).to("cpu", copy=True)
    return Example(shape, strides, value.dtype, str(value.device), memory)


def _kernel_files(code: Code) -> dict[Kernel, tuple[str, str]]:
    """Each kernel's device and file, in the order of first use."""
    files: dict[Kernel, tuple[str, str]] = {}
    for program in filter(None, (code.prepare, code.program)):
        for step in (step for step in all_steps(program) if isinstance(step, Launch)):
            for kernel in (variant.kernel for variant in step.variants if variant.kernel not in files):
                suffix = backend_of(step.device).source_suffix
                files[kernel] = step.device, f"kernels/{len(files):03}_{kernel.name}.{suffix}"
    return files


def _pass_files(code: Code) -> dict[str, str]:
    """The IR after each pass that changed it, and the seconds of every pass."""
    named = {f"{n:03}_{record.name}": record for n, record in enumerate(code.passes)}
    files = {f"passes/{name}.txt": f"{record.text}\n" for name, record in named.items() if record.text}
    times = "".join(f"{record.seconds:8.4f} s  {name}\n" for name, record in named.items())
    return files | {"passes/seconds.txt": times} if named else {}


def _new_folder(parent: Path, role: str) -> Path:
    """Other processes may be writing theirs at the same time."""
    parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(len(list(parent.iterdir())))
    while True:
        try:
            (folder := parent / f"{next(numbers):03}_{role}").mkdir()
            return folder
        except FileExistsError:
            pass


def write_graph(parent: Path, role: str, gm: GraphModule, code: Code, examples: Sequence[Any]) -> Path:
    """Writes the graph into a new folder inside `parent`."""
    files = _kernel_files(code)
    texts = {name: source_of(kernel, device) for kernel, (device, name) in files.items()}
    texts["aten.py"] = gm.print_readable(print_output=False, include_stride=True, include_device=True)
    texts["program.txt"] = "\n\n".join(show(program) for program in (code.prepare, code.program) if program)
    texts |= _pass_files(code)
    texts["version.json"] = json.dumps(VERSION)
    try:
        saved, texts["run.py"] = (
            pickle.dumps((replace(code, binaries={}, by_size=None, passes=()), files, examples)),
            _SCRIPT,
        )
    except Exception as error:  # such as an operator that holds a user's function; the source is still worth having
        saved, texts["run.py"] = b"", f"raise SystemExit({f'This graph cannot run outside its process: {error}'!r})\n"
    try:
        folder = _new_folder(parent, role)
        (folder / "kernels").mkdir()
        for name, text in texts.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        (folder / "program.pickle").write_bytes(saved)
    except OSError as error:
        raise SetupError(f"castiron can't write a graph's source into {parent}: {error.strerror}.") from None
    return folder


def dumping(parent: str) -> Watcher:
    """A Watcher that dumps each graph on its first call."""
    folder = Path(parent).expanduser().absolute()

    def watch(role: str, gm: GraphModule, code: Code | None, run: Boxed) -> Boxed:
        pending = [code] if code else []

        def call(args: list[Any]) -> Sequence[Any]:
            if pending:
                write_graph(folder, role, gm, pending.pop(), [example_of(value) for value in args])
            return run(args)

        return call

    return watch
