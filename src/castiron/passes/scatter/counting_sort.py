"""The nodes that put a scatter's items in the order of their destinations: a tally, a scan, and a permutation."""

from functools import reduce

from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Empty, Node, Scan, Update
from castiron.ir.index import Index, interval
from castiron.ir.jagged import Search, Tally
from castiron.ir.layout import axes, dense_strides
from castiron.ir.scalar import Scalar, apply, const, guard, holds, position
from castiron.passes.scatter.analysis import Destinations


def counting_type(most: Index) -> DType:
    return DType.I32 if interval(most)[1] < DType.I32.highest else DType.I64


def within(value: Scalar, size: Index) -> Scalar:
    """A position that is in range already, in a form that proves it, so that no check is left in the kernel."""
    value = value if counting_type(size) is DType.I32 else value.to(DType.I64)
    return apply("max", apply("min", value, position(size - 1).to(value.dtype)), 0).to(DType.I64)


class CountingSort:
    def __init__(self, builder: Builder, destinations: Destinations) -> None:
        self._builder, self._mask, self._device = builder, destinations.mask, destinations.device
        self.items, self.rows = destinations.items, destinations.rows
        self._permuted: dict[Scalar, Node] = {}
        buckets, dtype = self.rows + 1, counting_type(self.items)  # items that are masked off go to the last
        parts = zip(destinations.position, destinations.shape, dense_strides(destinations.shape), strict=True)
        row = reduce(Scalar.__add__, (self.checked(at, size) * position(stride) for at, size, stride in parts))
        key = self._unless_masked(row, position(self.rows)).to(counting_type(buckets))
        keys = builder.map([self.items], lambda _: key)

        def tally(length: Index, ranks: bool) -> Node:
            key = load(keys, axes([length, self.items])[1:])
            return builder.add(Tally((length,), dtype, self._device, self.items, buckets, key, ranks))

        ranks, counts = tally(self.items, True), tally(buckets, False)
        (bucket,), item = axes([buckets + 1]), axes([self.items])
        earlier = guard(holds(bucket - 1), load(counts, [bucket - 1]), 0)
        self._starts = builder.add(Scan((buckets + 1,), dtype, self._device, "add", earlier))
        self._place = within(load(self._starts, [within(load(keys, item), buckets)]) + load(ranks, item), self.items)

    def checked(self, index: Scalar, size: Index) -> Scalar:
        """The index, by way of a load that checks it, and that gives 0 for a bad one."""
        return load(self._builder.map([size], lambda at: position(at[0])), [index])

    def _unless_masked(self, value: Scalar, otherwise: Scalar) -> Scalar:
        return value if self._mask is None else guard(self._mask, value, otherwise)

    def permuted(self, value: Scalar) -> Node:
        """A value of each item, in sorted order. Its checks are made in the given order, so they can still go first."""
        if value not in self._permuted:
            shape, body = (self.items,), self._unless_masked(value, const(0, value.dtype))
            base = self._builder.add(Empty(shape, value.dtype, self._device))
            update = Update(shape, base.dtype, base.device, base, shape, (self._place,), body, distinct=True)
            self._permuted[value] = self._builder.add(update)
        return self._permuted[value]

    def limits(self, row: Index | Scalar) -> tuple[Scalar, Scalar]:
        """Where a row's items start and stop, in sorted order."""
        return load(self._starts, [row]).to(DType.I64), load(self._starts, [row + 1]).to(DType.I64)

    def rows_at(self, count: Index, step: int) -> Node:
        """The row of every `step`th item in sorted order, or `rows` where that is masked off."""
        number, row = axes([count, self.rows])
        is_before = self.limits(row)[1] <= position(number * step)
        return self._builder.add(Search((count,), DType.I64, self._device, self.rows, is_before))
