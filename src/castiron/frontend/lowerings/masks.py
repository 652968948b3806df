"""Picking elements by a mask, and putting them back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings import indexing
from castiron.frontend.lowerings.scans import scan
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, broadcast, common_shape, padded
from castiron.ir.dtype import DType
from castiron.ir.graph import Update
from castiron.ir.index import Index, ceildiv, estimate, interval, maximum, nonnegative, product
from castiron.ir.layout import Shape, axes, dense_strides, offset, unflatten
from castiron.ir.scalar import Ensure, Scalar, apply, const, guard, holds, position, select

_BLOCK = 2048


def spread(
    ctx: Context,
    base: Value,
    extents: At,
    target: Callable[[At], Sequence[Index | Scalar]],
    body: Callable[[At], Scalar],
    mask: Callable[[At], Scalar] | None = None,
) -> Value:
    """A scatter whose targets are known to differ, so that its writes may happen in any order."""
    if 0 in extents or 0 in base.shape:
        return base
    at = axes(extents)
    update = Update(base.shape, base.dtype, ctx.device, base.node, tuple(extents), tuple(target(at)), body(at))
    return Value(ctx.builder.add(replace(update, mask=mask and mask(at), distinct=True)))


class Picks:
    """Stream compaction: numbers a mask's true elements in row-major order. Equal masks share nodes and one read-back.

    The mask is cut into rows, which are counted, and each is then scanned from the count of the rows before it.
    """

    def __init__(self, ctx: Context, mask: Value) -> None:
        self.ctx, self.mask, self.numel = ctx, mask, mask.node.numel
        rows = product(mask.shape[:-1])
        # A mask's own rows let the counting join the kernel that makes it.
        if mask.ndim > 1 and nonnegative(rows - 1) and 32 <= estimate(mask.shape[-1]) <= 4 * _BLOCK:
            self.space: Shape = (rows, mask.shape[-1])
        elif interval(self.numel)[1] <= 4 * _BLOCK:
            self.space = (1, self.numel)
        else:
            self.space = (maximum(ceildiv(self.numel, _BLOCK), 1), _BLOCK)

    def source(self, at: At) -> Shape:
        return unflatten(at[0] * self.space[1] + at[1], self.mask.shape)

    def picked(self, at: At) -> Scalar:
        if self.numel == 0:
            return const(False, DType.BOOL)
        exists = holds() if product(self.space) == self.numel else holds(self.numel - 1 - at[0] * self.space[1] - at[1])
        return guard(exists, self.mask[self.source(at)].to(DType.BOOL), False)

    @cached_property
    def _counts(self) -> Value:
        return self.ctx.reduce("add", self.space, [1], lambda at: self.picked(at).to(DType.I64), keep=False)

    @cached_property
    def _ends(self) -> Value:
        return self._counts if self.space[0] == 1 else scan(self.ctx, "add", self.space[:1], 0, self._counts.at)

    @property
    def total(self) -> Scalar:
        return self._ends[[self.space[0] - 1]]

    @cached_property
    def size(self) -> Index:
        """The total, on the host."""
        if self.numel == 0:
            return 0
        most = interval(self.numel)[1]
        total = self.ctx.map((), lambda _: self.total)
        return self.ctx.read(total, 0, int(most) if most < 2**62 else None, max(estimate(self.numel) // 2, 1))

    @cached_property
    def _running(self) -> Value:
        def step(at: At) -> Scalar:
            before = const(0, DType.I64) if self.space[0] == 1 else self._ends[at[:1]] - self._counts[at[:1]]
            return self.picked(at).to(DType.I64) + select(holds(-at[1]), before - 1, 0)

        return scan(self.ctx, "add", self.space, 1, step)

    def rank(self, at: At) -> Scalar:
        """The number of the last true element up to a position in the mask."""
        return self._running[unflatten(offset(at, dense_strides(self.mask.shape)), self.space)]

    def write(self, base: Value, dim: int, body: Callable[[At], Scalar], fits: bool = True) -> Value:
        """`base` with the picked elements along `dim`. `body` takes a position with the mask's in place of `dim`."""
        if self.numel == 0 or 0 in base.shape:
            return base
        inner, end = slice(dim, dim + 2), dim + 2

        def wanted(at: At) -> Scalar:
            picked = self.picked(at[inner])
            return picked if fits else picked & (self._running[at[inner]] < position(base.shape[dim]))

        return spread(
            self.ctx,
            base,
            (*base.shape[:dim], *self.space, *base.shape[dim + 1 :]),
            lambda at: (*at[:dim], self._running[at[inner]], *at[end:]),
            lambda at: body((*at[:dim], *self.source(at[inner]), *at[end:])),
            wanted,
        )

    def take(self, x: Value, dim: int = 0) -> Value:
        """The picked elements of a tensor whose dimensions from `dim` on start with the mask's."""
        shape = (*x.shape[:dim], self.size, *x.shape[dim + self.mask.ndim :])
        return self.write(self.ctx.empty(shape, x.dtype), dim, x.__getitem__)

    def coordinates(self, size: Index | None = None, fill: int = 0) -> list[Value]:
        """Where the picked elements are, along each dimension. With `size`, cut or filled to that many."""

        def column(dim: int) -> Value:
            base = self.ctx.empty([self.size], DType.I64) if size is None else self.ctx.full([size], fill, DType.I64)
            return self.write(base, 0, lambda at: position(at[dim]), size is None)

        return [column(dim) for dim in range(self.mask.ndim)]


def _side_by_side(ctx: Context, length: Index, columns: Sequence[Value]) -> Value:
    def body(at: At) -> Scalar:
        value = columns[-1][at[:1]]
        for n in reversed(range(len(columns) - 1)):
            value = select(holds(n - at[1]), columns[n][at[:1]], value)
        return value

    return ctx.map((length, len(columns)), body) if columns else ctx.empty((length, 0), DType.I64)


@lowers("nonzero")
def nonzero(ctx: Context, x: Value) -> Value:
    picks = Picks(ctx, x)
    return _side_by_side(ctx, picks.size, picks.coordinates())


@lowers("nonzero_static")
def nonzero_static(ctx: Context, x: Value, size: Index, fill_value: int = -1) -> Value:
    return _side_by_side(ctx, size, Picks(ctx, x).coordinates(size, fill_value))


def _broadcast(ctx: Context, *tensors: Value) -> list[Value]:
    shape = common_shape(*(x.shape for x in tensors))
    for x in tensors:
        ctx.require_shape(x.shape, shape, broadcasts=True)
    return [ctx.map(shape, x.at) for x in tensors]


@lowers("masked_select")
def masked_select(ctx: Context, x: Value, mask: Value) -> Value:
    x, mask = _broadcast(ctx, x, mask)
    return Picks(ctx, mask).take(x)


@lowers("masked_scatter")
def masked_scatter(ctx: Context, x: Value, mask: Value, source: Value) -> Value:
    x, mask = _broadcast(ctx, x, mask)
    if 0 in x.shape:
        return x
    picks, supply = Picks(ctx, mask), source.node.numel
    flat = reshaped(ctx, source, [supply])

    def body(at: At) -> Scalar:
        picked, rank = mask[at].to(DType.BOOL), picks.rank(at)
        enough = rank < position(supply)
        value = guard(picked & enough, flat[[rank]], x[at]) if supply != 0 else x[at]
        return Ensure(enough, value, "masked_scatter: the source has fewer elements than the mask has ones")

    return ctx.map(x.shape, body)


@lowers("masked_scatter_backward")
def masked_scatter_backward(ctx: Context, grad: Value, mask: Value, sizes: Sequence[Index]) -> Value:
    grad, mask = _broadcast(ctx, grad, mask)
    return reshaped(ctx, Picks(ctx, mask).write(ctx.full([product(sizes)], 0, grad.dtype), 0, grad.at), sizes)


def _only_mask(indices: Sequence[Value | None]) -> tuple[int, Value] | None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    return given[0] if len(given) == 1 else None


def _as_positions(ctx: Context, x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """Index tensors with each mask replaced by its coordinates."""
    found: list[Value | None] = []
    for index in indices:
        if index and indexing.is_mask(index):
            ctx.require_shape(index.shape, x.shape[len(found) : len(found) + index.ndim])
            found += Picks(ctx, index).coordinates()
        else:
            found.append(index)
    return found


@lowers("index.Tensor _unsafe_index")
def index(ctx: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    if not any(map(indexing.is_mask, indices)):
        return NotImplemented
    if only := _only_mask(indices):
        return Picks(ctx, only[1]).take(x, only[0])
    shape, source = indexing.advanced_indexing(ctx, x, _as_positions(ctx, x, indices))
    return ctx.map(shape, lambda at: x[source(at)])


@lowers("index_put _unsafe_index_put _index_put_impl")
def index_put(
    ctx: Context, x: Value, indices: Any, values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    if not any(map(indexing.is_mask, indices)):
        return NotImplemented
    if not (only := _only_mask(indices)):
        return indexing.index_put(ctx, x, _as_positions(ctx, x, indices), values, accumulate)
    (first, mask), end = only, only[0] + only[1].ndim
    rank = x.ndim - mask.ndim + 1
    picks, supply = Picks(ctx, mask), padded(values.shape, rank)[first]
    ctx.require_shape(mask.shape, x.shape[first:end])
    values = indexing.fitted(ctx, values, (*x.shape[:first], supply, *x.shape[end:]))
    if supply == 1 or 0 in x.shape:
        return NotImplemented if supply == 1 else x

    def body(at: At) -> Scalar:
        # The count is only compared, so it needn't come back to the host.
        fits = picks.total.eq(position(supply)) | position(supply).eq(1)
        value = x[at]
        if supply != 0:
            place = apply("min", picks.rank(at[first:end]), position(supply - 1))
            pairs = zip(values.shape, (*at[:first], place, *at[end:]), strict=True)
            where = [i if isinstance(i, Scalar) else broadcast(i, size) for size, i in pairs]
            new = indexing.after_put(value, values[where], accumulate)
            value = guard(mask[at[first:end]].to(DType.BOOL) & fits, new, value)
        return Ensure(fits, value, "shape mismatch: the number of values differs from that of the ones in the mask")

    return ctx.result(body)
