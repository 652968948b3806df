"""Graph: what is computed. A node is a pure value, and two nodes are the same only if they are the same object.

A view is a Map whose body is one Load, and is never stored. Mutation is functional here: `Graph.writes` says what the
inputs must hold in the end, and the memory plan decides what happens in place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Symbol, product
from castiron.ir.layout import Shape
from castiron.ir.operators import Operator
from castiron.ir.scalar import Load, Scalar, walk

HOST = "cpu"  # the device of a node that names none, and of the host's own work


@dataclass(frozen=True)
class Origin:
    """Where a node came from: the ATen operator, and the user's line where that is known."""

    operator: str
    file: str = ""
    line: int = 0
    code: str = ""
    why: str = field(default="", compare=False)  # for reports: which candidate computes it, and why that one won
    refusal: str = field(default="", compare=False)  # why eager raises an error for this call

    def __str__(self) -> str:
        return f"{self.operator} at {self.file}:{self.line}: {self.code}" if self.file else self.operator


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    shape: Shape
    dtype: DType
    device: str  # "cpu", or "cuda:0" and so on

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return ()

    @cached_property
    def numel(self) -> Index:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}:{self.dtype}{list(self.shape)}"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    argument: int
    strides: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Node):
    data: bytes  # contiguous


@dataclass(frozen=True, eq=False, repr=False)
class Empty(Node):
    """Elements that may be anything: the start of a chain of Updates that writes them all."""


@dataclass(frozen=True, eq=False, repr=False)
class Computed(Node):
    """A node that a generated kernel computes. Its scalars are written over `axes(space)`."""

    @property
    def space(self) -> Shape:
        return self.shape

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        raise NotImplementedError

    @cached_property
    def loaded(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(part.node for part in walk(*self.scalars) if isinstance(part, Load)))

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return self.loaded


@dataclass(frozen=True, eq=False, repr=False)
class Map(Computed):
    body: Scalar

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)

    @property
    def is_view(self) -> bool:
        return isinstance(self.body, Load) and not self.body.children


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Computed):
    """`body` combined over `extents`, in any order, by "add", "mul", "max" or "min"."""

    extents: Shape
    op: str
    body: Scalar

    @property
    def space(self) -> Shape:
        return self.shape + self.extents

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Computed):
    """The inclusive running "add", "mul", "max", "min" or "logaddexp" of `body` along the last dimension."""

    op: str
    body: Scalar

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class Sort(Computed):
    """`body` in stable order along the last dimension, with NaN largest: the values, or where each came from."""

    body: Scalar
    descending: bool
    positions: bool

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False, repr=False)
class Update(Computed):
    """`base`, after `body` is written at `target` for each point of `extents` at which `mask` holds.

    Targets are checked like the position of a Load. Without a Scalar among them, no two points have the same one.
    `op` ("add", "mul", "max" or "min") combines with what is there. With none, the last write wins, except on a GPU
    outside deterministic mode, where any may.
    """

    base: Node
    extents: Shape
    target: tuple[Index | Scalar, ...]
    body: Scalar
    op: str | None = None
    mask: Scalar | None = None
    distinct: bool = False  # a promise that no two points have the same target, although it comes from data

    @property
    def may_collide(self) -> bool:
        return not self.distinct and any(isinstance(index, Scalar) for index in self.target)

    @property
    def space(self) -> Shape:
        return self.extents

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return tuple(part for part in (self.body, self.mask, *self.target) if isinstance(part, Scalar))

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((self.base, *self.loaded)))


@dataclass(frozen=True, eq=False, repr=False)
class Template(Computed):
    """A node with a kernel of its own design. Its scalars are that kernel's prologue, and readers its epilogue."""

    @property
    def computation(self) -> object:
        """Equal for the nodes that are several results of one kernel. Each is also right if it is computed alone."""
        return self

    @property
    def is_accumulated(self) -> bool:
        """Whether thread blocks add their shares to it in memory, so that it can have no epilogue."""
        return False

    @property
    def column_axis(self) -> int | None:
        """If the epilogue may also sum its values over all axes but one, that one."""
        return None

    @property
    def summed_width(self) -> Index:
        return 0 if self.column_axis is None else self.shape[self.column_axis]


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Template):
    """The sum over `extents` of left * right, both cast to `dtype` first: a matmul or a convolution."""

    extents: Shape
    left: Scalar
    right: Scalar

    @property
    def space(self) -> Shape:
        return self.shape + self.extents

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.left, self.right


@dataclass(frozen=True)
class Stored:
    """A node that must be in memory: with exactly these strides, or with any if they are None."""

    node: Node
    strides: Shape | None


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """Work that isn't a generated kernel. Its own shape is (), and its tensors are the Results that name it.

    The operator gets `operands`, then `sizes`, and gives `results` tensors, then an integer for each of `defines`.
    Calls run in the order of the graph. One that isn't `pure` is never merged with its equal, nor dropped.
    """

    operator: Operator
    operands: tuple[Stored, ...]
    sizes: tuple[Index, ...]
    results: int
    defines: tuple[Symbol, ...] = ()
    pure: bool = True

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(operand.node for operand in self.operands))


@dataclass(frozen=True, eq=False, repr=False)
class Result(Node):
    """A tensor of a Call. With `overwrites`, it is that operand after the call has written to it in place."""

    call: Call
    number: int
    strides: Shape
    overwrites: int | None = None

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return (self.call,)


@dataclass(frozen=True, eq=False, repr=False)
class Size(Node):
    """Gives `symbol` the value of `value`, an int64 node of shape ()."""

    symbol: Symbol
    value: Node

    @cached_property
    def sources(self) -> tuple[Node, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Check(Node):
    """An error unless condition >= 0. It comes before any later node that uses a symbol of the condition."""

    condition: Index
    message: str


@dataclass(frozen=True)
class Binding:
    """Where a symbol gets its value: an integer argument, or a size or stride of a tensor argument."""

    symbol: Symbol
    argument: int
    kind: Literal["value", "size", "stride"]
    dim: int = 0

    def value_in(self, args: Sequence[Any]) -> int:
        value = args[self.argument]
        return int(value if self.kind == "value" else getattr(value, self.kind)(self.dim))


@dataclass(frozen=True)
class Window:
    """A tensor that is returned: a strided view of the memory of an Input, or of `Graph.outputs[base]`."""

    base: Input | int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Index = 0  # in elements of `dtype`, from the base's first element


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: tuple[Node, ...]  # each after its sources, and after the nodes that define its symbols
    arguments: int
    bindings: tuple[Binding, ...]
    outputs: tuple[Stored, ...]  # each gets memory of its own, even if two name one node
    returns: tuple[Window | Index | None, ...]
    writes: tuple[tuple[Input, Node], ...] = ()
    effects: tuple[Node, ...] = ()  # computed although nothing reads them
    layouts: Mapping[Node, Shape] = field(default_factory=dict)  # preferred strides; only their order counts
    origins: Mapping[Node, Origin] = field(default_factory=dict)
    # Outputs that may get other strides. Each has one Window, and is that argument of the `backward`.
    saved: Mapping[int, int] = field(default_factory=dict)
    backward: Graph | None = None  # only to weigh those strides; it is compiled on its own
    is_backward: bool = False  # its results are gradients


def fields_of(node: Node) -> dict[str, Any]:
    return {name: getattr(node, name) for name in node.__dataclass_fields__}
