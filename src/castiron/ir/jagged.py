"""Templates whose loops follow the data."""

from dataclasses import dataclass

from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Node, Scan, Sort, Template
from castiron.ir.index import Index
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Scalar, const, guard, identity, position, rewrite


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
class Tally(Template):
    """The first step of a counting sort: for each bucket, how many items have it as their key.

    With `ranks` it is for each item its number among those with its key, which are numbered from 0 in any order.
    The key, which is below `buckets`, is along an extra axis.
    """

    items: Index
    buckets: Index
    key: Scalar
    ranks: bool

    @property
    def space(self) -> Shape:
        return (*self.shape, self.items)

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        return (self.key,)

    @property
    def computation(self) -> object:
        """Results of one size would have to be given at once."""
        return self if self.items == self.buckets else (self.items, self.buckets, self.key)

    def decompose(self, builder: Builder) -> Node:
        def key(at: Shape) -> Scalar:
            return rewrite(self.key, bind_axes(self.space, (0, *at))).to(DType.I64)

        items, zeros = [self.items], builder.map([self.buckets], lambda _: const(0, self.dtype))
        counts = builder.update(zeros, items, lambda at: [key(at)], lambda _: const(1, self.dtype), "add")
        if not self.ranks:
            return counts
        ends = builder.add(Scan(counts.shape, self.dtype, self.device, "add", load(counts, axes(counts.shape))))
        order = builder.add(Sort(self.shape, DType.I64, self.device, key(axes(items)), False, True))
        places = builder.add(Sort(self.shape, DType.I64, self.device, load(order, axes(items)), False, True))
        return builder.map(
            items, lambda at: load(places, at).to(self.dtype) - load(ends, [key(at)]) + load(counts, [key(at)])
        )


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
