"""Rows of uneven length, held as values and offsets: padding them, and reducing them as bags of embeddings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.sorts import search
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element
from castiron.ir.dtype import DType
from castiron.ir.index import Index, estimate, minimum
from castiron.ir.jagged import Segments
from castiron.ir.layout import axes
from castiron.ir.scalar import Ensure, Scalar, apply, const, guard, holds, identity, position, select

_SUM, _MEAN, _MAX = range(3)
_BAD_OFFSETS = "offsets must not be negative, run backwards or pass the end of the values"


def _checked(start: Scalar, stop: Scalar, length: Index) -> tuple[Scalar, Scalar]:
    """The limits of a row among `length` values. Bad ones are an error, and the row is then empty."""
    start, stop = start.to(DType.I64), stop.to(DType.I64)
    good = (start >= 0) & (start <= stop) & (stop <= position(length))
    return select(good, start, 0), Ensure(good, select(good, stop, 0), _BAD_OFFSETS)


@lowers("_jagged_to_padded_dense_forward")
def to_padded(
    ctx: Context, values: Value, offsets: Sequence[Value], max_lengths: Sequence[Index], padding_value: Operand = 0.0
) -> Value:
    if len(offsets) != 1:
        return NotImplemented
    (edges,) = offsets

    def body(at: At) -> Scalar:
        start, stop = _checked(edges[at[:1]], edges[[at[0] + 1]], values.shape[0])
        place, padding = start + position(at[1]), element(padding_value, (), values.dtype)
        return guard(place < stop, padding if 0 in values.shape else values[(place, *at[2:])], padding)

    return ctx.result(body)


def _row_of(ctx: Context, edges: Value, rows: Index, length: Index) -> Value:
    """For each of `length` values, the last of the first `rows` rows that starts at or before it."""
    return search(ctx, [length], rows - 1, lambda at, row: edges[[row + 1]].to(DType.I64) <= position(at[0]))


@lowers("_padded_dense_to_jagged_forward")
def to_jagged(ctx: Context, dense: Value, offsets: Sequence[Value], total_L: Index | None = None) -> Value:
    (edges, *others), (rows, width, *inner) = offsets, dense.shape
    if others or rows == 0:
        return NotImplemented
    for margin in (edges.shape[0] - 1 - rows, rows + 1 - edges.shape[0]):
        ctx.require(margin, "a padded tensor needs one offset more than it has rows")
    hint = estimate(rows * width) // 2
    length = ctx.read(ctx.map((), lambda _: edges[[rows]]), 0, None, hint) if total_L is None else total_L

    def edge(row: Index | Scalar) -> Scalar:
        return edges[[row]].to(DType.I64)

    ordered = ctx.reduce("min", [rows], [0], lambda at: edge(at[0]) <= edge(at[0] + 1), keep=False)
    owners = _row_of(ctx, edges, rows, length)

    def body(at: At) -> Scalar:
        good = ordered[()] & edge(0).eq(0) & edge(rows).eq(position(length))
        row, zero = owners[at[:1]], const(0, dense.dtype)
        column = position(at[0]) - edge(row)
        # What padding cut off a long row comes back as zeros, which is its gradient.
        value = guard(good & (column < position(width)), dense[(row, column, *at[1:])], zero) if width != 0 else zero
        return Ensure(good, value, "offsets must start at 0, never run backwards and end at the number of values")

    return ctx.map((length, *inner), body)


class _Bags:
    """What the operators of embedding_bag share."""

    def __init__(self, ctx: Context, indices: Value, offsets: Value, count: Index, padding: int) -> None:
        self.ctx, self.indices, self.offsets, self.count, self.padding = ctx, indices, offsets, count, padding
        self.length = indices.shape[0]

    def limits(self, bag: Index) -> tuple[Scalar, Scalar]:
        last = self.offsets.shape[0] - 1
        stop = guard(holds(last - 1 - bag), self.offsets[[bag + 1]].to(DType.I64), position(self.length))
        start, stop = _checked(self.offsets[[bag]], stop, self.length)
        return Ensure(holds(bag - 1) | start.eq(0), start, "the first offset has to be 0"), stop

    def row(self, item: Index | Scalar) -> Scalar:
        return self.indices[[item]].to(DType.I64)

    def counts(self, item: Index) -> Scalar:
        """Whether an index is neither padding nor beyond the last bag."""
        inside = holds()
        if self.offsets.shape[0] != self.count:
            inside = position(item) < self.offsets[[self.count]].to(DType.I64)
        return inside & self.is_real(item)

    def is_real(self, item: Index) -> Scalar:
        return holds() if self.padding < 0 else self.row(item).ne(self.padding)

    def owners(self) -> Value:
        return _row_of(self.ctx, self.offsets, self.count, self.length)

    def combine(self, op: str, width: Index, term: Callable[[Index, Index, Index], Scalar]) -> Value:
        """`term` takes a bag, a column and an item of that bag."""
        shape = (self.count, width)
        bag, column, item = axes((*shape, self.length))
        value = term(bag, column, item)
        nothing = identity(op, value.dtype)
        if 0 in (*shape, self.length):
            return self.ctx.map(shape, lambda _: nothing)
        body = select(self.is_real(item), value, nothing)
        node = Segments(shape, value.dtype, self.ctx.device, self.length, op, *self.limits(bag), body)
        return Value(self.ctx.builder.add(node))

    def sizes(self) -> Value:
        if self.padding >= 0 or self.length == 0:
            return self.combine("add", 1, lambda *_: const(1, DType.I64))
        return self.ctx.map((self.count, 1), lambda at: self.limits(at[0])[1] - self.limits(at[0])[0])


@lowers("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    ctx: Context,
    weight: Value,
    indices: Value,
    offsets: Value,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Value]:
    (count, width), (_, of_owners, of_sizes, of_places) = ctx.out.shape, ctx.outs
    if indices.ndim != 1 or count == 0 or weight.shape[0] == 0:
        return NotImplemented
    bags, wide = _Bags(ctx, indices, offsets, count, padding_idx), weight.dtype.widened
    sizes = bags.sizes()
    firsts = bags.combine("min", 1, lambda bag, column, item: position(item))

    def term(bag: Index, column: Index, item: Index) -> Scalar:
        value = weight[bags.row(item), column].to(wide)
        if mode == _MAX:  # eager starts from a bag's first row, and no NaN is larger
            return select(value.ne(value) & position(item).ne(firsts[bag, 0]), -math.inf, value)
        return value * per_sample_weights[[item]].to(wide) if per_sample_weights else value

    total = bags.combine("max" if mode == _MAX else "add", width, term)

    def finished(at: At) -> Scalar:
        if mode == _MEAN:
            return total[at] / apply("max", sizes.at(at), 1).to(wide)
        return select(sizes.at(at) > 0, total[at], 0) if mode == _MAX else total[at]

    def if_largest(bag: Index, column: Index, item: Index) -> Scalar:
        value = term(bag, column, item)
        return select(value.eq(total[bag, column]) | value.ne(value), position(item), DType.I64.highest)

    places = ctx.full(of_places.shape, 0, DType.I64)
    if mode == _MAX and bags.length != 0:
        first = bags.combine("min", width, if_largest)
        places = ctx.map(first.shape, lambda at: guard(first[at] < position(bags.length), bags.row(first[at]), 0))
    owners = bags.owners() if of_owners.shape != (0,) else ctx.empty([0], DType.I64)
    return [
        ctx.result(finished),
        owners,
        ctx.map(of_sizes.shape, lambda at: sizes[minimum(at[0], count - 1), 0]),
        places,
    ]


@lowers("_embedding_bag_backward")
def embedding_bag_backward(
    ctx: Context,
    grad: Value,
    indices: Value,
    offsets: Value,
    offset2bag: Value,
    sizes: Value,
    places: Value,
    rows: Index,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
    per_sample_weights: Value | None,
    padding_idx: int = -1,
) -> Value:
    if sparse or scale_grad_by_freq:
        return NotImplemented
    (count, width), wide = grad.shape, grad.dtype.widened
    zeros = ctx.full(ctx.out.shape, 0, wide)
    if count == 0:
        return zeros
    if mode == _MAX:
        return ctx.update(
            zeros,
            grad.shape,
            lambda at: (places[at].to(DType.I64), at[1]),
            grad.wide,
            "add",
            lambda at: sizes[at[:1]] > 0,
        )
    bags = _Bags(ctx, indices, offsets, count, padding_idx)
    owners = bags.owners()

    def term(at: At) -> Scalar:
        value = grad[owners[at[:1]], at[1]].to(wide)
        if mode == _MEAN:
            return value / sizes[[owners[at[:1]]]].to(wide)
        return value * per_sample_weights[at[:1]].to(wide) if per_sample_weights else value

    return ctx.update(
        zeros, (bags.length, width), lambda at: (bags.row(at[0]), at[1]), term, "add", lambda at: bags.counts(at[0])
    )


@lowers("_embedding_bag_per_sample_weights_backward")
def per_sample_weights_backward(
    ctx: Context,
    grad: Value,
    weight: Value,
    indices: Value,
    offsets: Value,
    offset2bag: Any,
    mode: int,
    padding_idx: int = -1,
) -> Value:
    if grad.shape[0] == 0:
        return ctx.full(ctx.out.shape, 0, ctx.out.dtype)
    bags, wide = _Bags(ctx, indices, offsets, grad.shape[0], padding_idx), grad.dtype.widened
    owners = bags.owners()

    def term(at: At) -> Scalar:
        both = grad[owners[at[:1]], at[1]].to(wide) * weight[bags.row(at[0]), at[1]].to(wide)
        return guard(bags.counts(at[0]), both, 0)

    return ctx.reduce("add", (bags.length, grad.shape[1]), [1], term, keep=False)
