"""Program: what the host does. The C runtime runs one under torch.compile and in an exported library alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from castiron.ir.dtype import DType
from castiron.ir.graph import Binding, Node, Origin
from castiron.ir.index import Index, Symbol
from castiron.ir.kernel import Kernel
from castiron.ir.layout import Shape
from castiron.ir.operators import Operator, Region


@dataclass(frozen=True)
class Buffer:
    """Memory, known by its number in `Program.buffers`.

    It is an input, a constant, a tensor that an Allocate or an Invoke makes, or a part `within` a workspace. A
    workspace is an allocated buffer of bytes. A part needs no step of its own, and may be the operand of an Invoke
    only if the operator doesn't keep it. An allocated buffer may start at the address of the input that it `replaces`,
    in a call where nothing else holds that input.
    """

    dtype: DType
    shape: Shape
    strides: Shape
    device: str
    within: tuple[int, Index] | None = None  # the workspace, and an offset in bytes that is a multiple of 64
    replaces: int | None = None


@dataclass(frozen=True)
class View:
    buffer: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Index = 0  # in elements of `dtype`, from the buffer's first element


@dataclass(frozen=True)
class Failure:
    """An error that a run can end in. `on_gpu` says what happens if a GPU's kernel finds it.

    It "raises" if the host waits for that kernel, and "traps" if the kernel stops the CUDA context instead. One that is
    "ruled out" is proved impossible, or would have been found by an earlier launch.
    """

    kind: Literal["index", "value"]  # IndexError or RuntimeError in Python
    message: str
    origin: Origin | None = None
    on_gpu: Literal["raises", "traps", "ruled out"] = "raises"

    def __str__(self) -> str:
        return f"{self.message} (in {self.origin})" if self.origin else self.message


@dataclass(frozen=True)
class Variant:
    """A kernel that may be run if every index of `when` is at least zero and its aligned arguments are aligned."""

    kernel: Kernel
    sizes: tuple[Index, ...]  # the values of `kernel.sizes`
    when: tuple[Index, ...] = ()
    likely: bool = True  # under torch.compile, an unlikely one is compiled only when it is first chosen
    why: str = field(default="", compare=False)  # for reports: how its plan was chosen


@dataclass(frozen=True)
class Allocate:
    buffer: int


@dataclass(frozen=True)
class Release:
    """The last use of an input or a tensor is past."""

    buffer: int


@dataclass(frozen=True)
class Launch:
    """Runs the first variant that may be run. The last one always may, given that only inputs can be misaligned."""

    device: str
    variants: tuple[Variant, ...]
    buffers: tuple[int, ...]  # by slot
    failures: tuple[Failure, ...] = ()  # by the code of a Fail
    origins: tuple[Origin, ...] = ()
    requests: tuple[Any, ...] = field(default=(), compare=False, repr=False)  # the jobs that it does, for checking it
    # For each failure, the nodes of the graph whose check it may be.
    checked: tuple[tuple[Node, ...], ...] = field(default=(), compare=False, repr=False)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "requests": (), "checked": ()}


@dataclass(frozen=True)
class Invoke:
    """Runs the operator of a graph's Call. Each result becomes the buffer named, or is dropped if that is None."""

    operator: Operator
    operands: tuple[View, ...]
    sizes: tuple[Index, ...]
    results: tuple[int | None, ...]
    defines: tuple[Symbol, ...] = ()
    origin: Origin | None = None
    pure: bool = False  # as its Call is


@dataclass(frozen=True)
class ReadBack:
    """Gives each symbol the int64 that its view holds, waiting for the device once."""

    symbols: tuple[Symbol, ...]
    views: tuple[View, ...]


@dataclass(frozen=True)
class Require:
    condition: Index  # at least zero, or else the run fails
    failure: Failure


Step: TypeAlias = Allocate | Release | Launch | Invoke | ReadBack | Require


@dataclass(frozen=True, eq=False)
class Program:
    arguments: int
    bindings: tuple[Binding, ...]
    inputs: Mapping[int, int]  # argument -> buffer, for the tensors that are used
    constants: Mapping[int, bytes]  # buffer -> contents
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    returns: tuple[View | Index | None, ...]
    written: frozenset[int] = frozenset()  # the arguments that the program changes

    @property
    def returned_buffers(self) -> set[int]:
        return {view.buffer for view in self.returns if isinstance(view, View)}


NOTHING = Program(0, (), {}, {}, (), (), ())


def all_steps(program: Program) -> Iterator[Step]:
    """Every step, those inside branches and loops too."""
    for step in program.steps:
        yield step
        if isinstance(step, Invoke) and isinstance(step.operator, Region):
            for body in step.operator.bodies:
                yield from all_steps(body)
