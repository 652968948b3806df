"""Templates whose loops follow the data."""

from dataclasses import dataclass

from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Node, Sort, Template
from castiron.ir.index import Index
from castiron.ir.layout import Shape
from castiron.ir.scalar import Scalar, guard, identity, position


@dataclass(frozen=True, eq=False, repr=False)
class Search(Template):
    """The first place along an extra axis at which `body` is false, found by bisection, or else `length`.

    If `body` is true again after that, the result is still some place from 0 to `length`.
    """

    length: Index
    body: Scalar

    @property
    def space(self) -> Shape:
        return (*self.shape, self.length)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)

    def decompose(self, builder: Builder) -> Node:
        return builder.reduce("add", self.shape, [self.length], lambda *_: self.body.to(DType.I64))


@dataclass(frozen=True, eq=False, repr=False)
class Segments(Template):
    """A matrix: `body` combined by `op` along an extra axis, at those places from `start` up to `stop` that exist.

    The two limits depend on the row alone.
    """

    length: Index
    op: str
    start: Scalar
    stop: Scalar
    body: Scalar

    @property
    def space(self) -> Shape:
        return (*self.shape, self.length)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.body, self.start, self.stop

    def decompose(self, builder: Builder) -> Node:
        def term(_: Shape, item: Shape) -> Scalar:
            place = position(item[0])
            return guard((self.start <= place) & (place < self.stop), self.body, identity(self.op, self.dtype))

        return builder.reduce(self.op, self.shape, [self.length], term)


@dataclass(frozen=True, eq=False, repr=False)
class CountingSort(Template):
    """The positions of a vector of keys, by ascending key. Those of equal keys come in any order.

    Each `key` is below `buckets`. Along an extra axis of that length, `start` is how many keys are less than each.
    """

    buckets: Index
    key: Scalar
    start: Scalar

    @property
    def space(self) -> Shape:
        return (*self.shape, self.buckets)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return self.key, self.start

    def decompose(self, builder: Builder) -> Node:
        order = builder.add(Sort(self.shape, DType.I64, self.device, self.key, False, True))
        return builder.map(self.shape, lambda at: load(order, at).to(self.dtype))


@dataclass(frozen=True, eq=False, repr=False)
class LongSort(Template):
    """An ascending Sort of int64, whose rows are each sorted in `parts` (a power of two) and then merged."""

    body: Scalar
    positions: bool
    parts: int

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.body,)

    def decompose(self, builder: Builder) -> Node:
        return builder.add(Sort(self.shape, self.dtype, self.device, self.body, False, self.positions))
