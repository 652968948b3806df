"""Distances between all pairs of rows, with no tensor of their differences."""

import math
from collections.abc import Callable, Sequence

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import sign
from castiron.frontend.lowerings.reductions import norm_of
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value
from castiron.ir.index import Index, maximum, minimum
from castiron.ir.scalar import Scalar, apply, guard, holds, position, select


def _difference(x: Value, y: Value, at: At) -> Scalar:
    """At (*batch, row of x, row of y, column)."""
    *batch, i, j, k = at
    return x.wide((*batch, i, k)) - y.wide((*batch, j, k))


def _pull(grad: Scalar, difference: Scalar, distance: Scalar, p: float) -> Scalar:
    """The gradient of a distance with respect to one difference."""
    if p in (0, 1):
        return grad * sign(difference) * p
    if math.isinf(p):
        return grad * sign(difference) * apply("abs", difference).eq(distance).to(grad.dtype)
    if p == 2:
        return select(distance.eq(0), 0, grad * difference / distance)
    share = sign(difference) * apply("pow", apply("abs", difference), p - 1) / apply("pow", distance, p - 1)
    return select(distance.eq(0) | difference.eq(0), 0, grad * share)


def _distance(ctx: Context, shape: Sequence[Index], difference: Callable[[At], Scalar], p: float) -> Value:
    """Along the last dimension. Unlike a norm, a count of differences keeps a NaN."""

    def differs(at: At) -> Scalar:
        return select(difference(at).ne(difference(at)), difference(at), difference(at).ne(0).to(difference(at).dtype))

    return norm_of(ctx, shape, [len(shape) - 1], difference if p else differs, p or 1)


@lowers("_cdist_forward")
def cdist(ctx: Context, x: Value, y: Value, p: float, mode: int | None) -> Value:
    shape = (*ctx.out.shape, x.shape[-1])
    return reshaped(ctx, _distance(ctx, shape, lambda at: _difference(x, y, at), p), ctx.out.shape)


@lowers("_cdist_backward")
def cdist_backward(ctx: Context, grad: Value, x: Value, y: Value, p: float, distances: Value) -> Value:
    if 0 in grad.shape:
        return ctx.full(ctx.out.shape, 0, x.dtype)

    def term(at: At) -> Scalar:
        return _pull(grad.wide(at[:-1]), _difference(x, y, at), distances.wide(at[:-1]), p)

    return ctx.reduce("add", (*distances.shape, x.shape[-1]), [distances.ndim - 1], term, keep=False)


def _pair(i: Index, j: Index, rows: Index) -> Scalar:
    """The number of the pair i < j."""
    return position(rows * i - i * (i + 1) // 2 + j - i - 1)


@lowers("_pdist_forward")
def pdist(ctx: Context, x: Value, p: float = 2) -> Value:
    rows, out = x.shape[0], ctx.empty(ctx.out.shape, x.dtype)
    if 0 in out.shape:
        return out
    square = _distance(ctx, (rows, *x.shape), lambda at: _difference(x, x, at), p)
    return ctx.update(
        out,
        (rows, rows),
        lambda at: [_pair(at[0], at[1], rows)],
        lambda at: square[(*at, 0)],
        mask=lambda at: holds(at[1] - at[0] - 1),
    )


@lowers("_pdist_backward")
def pdist_backward(ctx: Context, grad: Value, x: Value, p: float, distances: Value) -> Value:
    rows, wide = x.shape[0], x.dtype.widened
    if 0 in grad.shape:
        return ctx.full(x.shape, 0, x.dtype)

    def term(at: At) -> Scalar:
        i, j = minimum(at[0], at[1]), maximum(at[0], at[1])
        pair = [_pair(i, j, rows)]
        return guard(
            holds(j - i - 1), _pull(grad[pair].to(wide), _difference(x, x, at), distances[pair].to(wide), p), 0
        )

    return ctx.reduce("add", (rows, *x.shape), [1], term, keep=False)
