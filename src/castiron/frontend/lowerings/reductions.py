"""Sums, extremes, variances and norms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import is_infinite, is_nan
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element
from castiron.ir.dtype import DType
from castiron.ir.index import Index, interval, product
from castiron.ir.layout import dense_strides, offset
from castiron.ir.scalar import Scalar, apply, position, select

Dims = Sequence[int] | int | None
# Summing about one of n values loses at most n * n roundings of float64, which up to here is under one of float32.
MOST_IN_ONE_PASS = 1 << 13


def dims_of(x: Value, dims: Dims) -> list[int]:
    """None and an empty list mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted({x.dim(dim) for dim in listed}) if x.shape else []


def count_of(shape: Sequence[Index], dims: Sequence[int], dtype: DType) -> Scalar:
    return position(product(shape[dim] for dim in dims)).to(dtype)


def mean_of(ctx: Context, shape: Sequence[Index], dims: Sequence[int], body: Callable[[At], Scalar]) -> Value:
    total = ctx.reduce("add", shape, dims, body)
    return ctx.map(total.shape, lambda at: total[at] / count_of(shape, dims, total.dtype))


def _moments_in_one_pass(ctx: Context, x: Value, dims: Sequence[int]) -> tuple[Value, Value]:
    """Sums about the first value, in float64, which has the digits to spare even if that value is far from the rest."""
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    centre = ctx.map(kept, lambda at: select(is_infinite(x[at]), 0, x[at]).to(DType.F64))

    def distance(at: At) -> Scalar:
        return x[at].to(DType.F64) - centre.at(at)

    excess = ctx.reduce("add", x.shape, dims, distance)
    squares = ctx.reduce("add", x.shape, dims, lambda at: distance(at) * distance(at))
    error = ctx.map(excess.shape, lambda at: excess[at] / count_of(x.shape, dims, DType.F64))
    return (
        ctx.map(excess.shape, lambda at: centre[at] + error[at]),
        ctx.map(excess.shape, lambda at: squares[at] - error[at] * excess[at]),
    )


def moments(ctx: Context, x: Value, dims: Sequence[int], dtype: DType) -> tuple[Value, Value]:
    """The mean, and the sum of squares around it. Two passes keep a small spread around a large mean."""
    least, most = interval(product(x.shape[dim] for dim in dims))
    along_rows = x.ndim - 1 in dims  # sums of columns are kept in memory, where two at once are slower
    if (x.dtype, dtype) == (DType.F32, DType.F64) and along_rows and 0 < least <= most <= MOST_IN_ONE_PASS:
        return _moments_in_one_pass(ctx, x, dims)
    mean = mean_of(ctx, x.shape, dims, lambda at: x[at].to(dtype))

    def distance(at: At) -> Scalar:
        return x[at].to(dtype) - mean.at(at)

    squares = ctx.reduce("add", x.shape, dims, lambda at: distance(at) * distance(at))
    if dtype is not x.dtype or not ctx.runs_on_cpu:  # a GPU's kernel may fuse the two passes
        return mean, squares
    # With no digits to spare, the first sum rounds, and equal values would seem to differ from their mean.
    excess = ctx.reduce("add", x.shape, dims, distance)
    count = count_of(x.shape, dims, dtype)
    error = ctx.map(mean.shape, lambda at: select(is_nan(excess[at] / count), 0, excess[at] / count))
    return (
        ctx.map(mean.shape, lambda at: mean[at] + error[at]),
        ctx.map(mean.shape, lambda at: apply("max", squares[at] - error[at] * excess[at], 0)),
    )


def _finished(ctx: Context, kept: Value) -> Value:
    return reshaped(ctx, kept, ctx.out.shape)


def _require_some(ctx: Context, op: str, x: Value, dims: Sequence[int]) -> None:
    for dim in dims:
        ctx.require(x.shape[dim] - 1, f"{op}(): the dimension to reduce is empty")


def _reduce(op: str, ctx: Context, x: Value, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Value:
    out, over = ctx.out.dtype, dims_of(x, dims)
    if op in ("max", "min"):
        _require_some(ctx, op, x, over)
    return _finished(ctx, ctx.reduce(op, x.shape, over, lambda at: x[at].to(out).to(out.widened)))


def _truth(op: str, ctx: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    over = [] if dims is not None and not isinstance(dims, int) and not dims else dims_of(x, dims)
    return _finished(ctx, ctx.reduce(op, x.shape, over, lambda at: x[at].to(DType.BOOL)))


def _prims_reduce(op: str, ctx: Context, x: Value, dims: Sequence[int] | None, **dtype: Any) -> Value:
    return x if dims is not None and not dims else _reduce(op, ctx, x, dims)


for _op, _name in {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.items():
    lowers(_name)(functools.partial(_reduce, _op))
    lowers(f"prims::{_name}")(functools.partial(_prims_reduce, _op))
lowers("max.default")(functools.partial(_reduce, "max"))
lowers("min.default")(functools.partial(_reduce, "min"))
lowers("any _is_any_true")(functools.partial(_truth, "max"))
lowers("all _is_all_true")(functools.partial(_truth, "min"))


@lowers("aminmax")
def aminmax(ctx: Context, x: Value, *, dim: Dims = None, keepdim: bool = False) -> tuple[Value, Value]:
    return _reduce("min", ctx, x, dim), _reduce("max", ctx, x, dim)


@lowers("mean")
def mean(ctx: Context, x: Value, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    return _finished(ctx, mean_of(ctx, x.shape, dims_of(x, dims), lambda at: x[at].to(ctx.out.dtype.widened)))


@lowers("count_nonzero")
def count_nonzero(ctx: Context, x: Value, dims: Dims = None) -> Value:
    return _finished(ctx, ctx.reduce("add", x.shape, dims_of(x, dims), lambda at: x[at].to(DType.BOOL).to(DType.I64)))


def first_extreme(
    ctx: Context,
    op: str,
    shape: Sequence[Index],
    dims: Sequence[int],
    body: Callable[[At], Scalar],
) -> tuple[Value, Value]:
    """The largest or smallest of `body` along `dims`, and the first place at which it is. NaN wins."""
    extreme = ctx.reduce(op, shape, dims, body)
    extents = [shape[dim] for dim in dims]
    narrow = DType.I32 if interval(product(extents))[1] < 2**31 else DType.I64

    def place(at: At) -> Scalar:
        value, flat = body(at), offset([at[dim] for dim in dims], dense_strides(extents))
        last = position(product(extents) - 1).to(narrow)  # so that the result is provably a valid index
        return select(value.eq(extreme.at(at)) | is_nan(value), position(flat).to(narrow), last)

    return extreme, ctx.reduce("min", shape, dims, place)


def _extreme_and_place(op: str, ctx: Context, x: Value, dim: Dims = None, keepdim: bool = False) -> list[Value]:
    dims = dims_of(x, dim)
    _require_some(ctx, op, x, dims)
    return [_finished(ctx, part) for part in first_extreme(ctx, op, x.shape, dims, x.wide)]


def _place(op: str, ctx: Context, *args: Any) -> Value:
    return _extreme_and_place(op, ctx, *args)[1]


for _op in ("max", "min"):
    lowers(f"{_op}.dim")(functools.partial(_extreme_and_place, _op))
    lowers(f"arg{_op}")(functools.partial(_place, _op))


def _spread(
    root: bool,
    with_mean: bool,
    ctx: Context,
    x: Value,
    dims: Dims = None,
    correction: Operand | None = 1,
    **kwargs: Any,
) -> Any:
    over = dims_of(x, dims)
    wide = DType.F64 if x.dtype is DType.F32 and ctx.runs_on_cpu else x.dtype.widened  # as eager's kernels do
    centre, squares = moments(ctx, x, over, wide)

    def body(at: At) -> Scalar:
        freedom = count_of(x.shape, over, wide) - element(1 if correction is None else correction, (), wide)
        variance = squares[at] / apply("max", freedom, 0)
        return apply("sqrt", variance) if root else variance

    spread = _finished(ctx, ctx.map(squares.shape, body))
    return (spread, _finished(ctx, centre)) if with_mean else spread


lowers("var.correction prims::var")(functools.partial(_spread, False, False))
lowers("std.correction")(functools.partial(_spread, True, False))
lowers("var_mean.correction")(functools.partial(_spread, False, True))
lowers("std_mean.correction")(functools.partial(_spread, True, True))


@lowers("logsumexp")
def logsumexp(ctx: Context, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    over, wide = dims_of(x, dims), ctx.out.dtype.widened
    top = ctx.reduce("max", x.shape, over, lambda at: x[at].to(wide))
    shift = ctx.map(top.shape, lambda at: select(is_infinite(top[at]), 0, top[at]))
    total = ctx.reduce("add", x.shape, over, lambda at: apply("exp", x[at].to(wide) - shift.at(at)))
    return _finished(ctx, ctx.map(total.shape, lambda at: apply("log", total[at]) + shift[at]))


def norm_of(ctx: Context, shape: Sequence[Index], dims: Sequence[int], body: Callable[[At], Scalar], p: float) -> Value:
    def term(at: At) -> Scalar:
        value = body(at)
        if p in (0, 2):
            return value * value if p else value.ne(0).to(value.dtype)
        return apply("abs", value) if p == 1 or math.isinf(p) else apply("pow", apply("abs", value), p)

    total = ctx.reduce({math.inf: "max", -math.inf: "min"}.get(p, "add"), shape, dims, term)
    if p == math.inf:
        return ctx.map(total.shape, lambda at: apply("max", total[at], 0))
    if p in (0, 1, -math.inf):
        return total
    return ctx.map(total.shape, lambda at: apply("sqrt", total[at]) if p == 2 else apply("pow", total[at], 1 / p))


@lowers("linalg_vector_norm")
def vector_norm(ctx: Context, x: Value, p: Any = 2, dims: Dims = None, keepdim: bool = False, **dtype: Any) -> Value:
    if not isinstance(p, int | float):
        return NotImplemented
    over = dims_of(x, dims)
    if p != 0 and all(x.shape[dim] == 1 for dim in over):
        p = 1  # as in eager, where the square of one element can't overflow
    return _finished(ctx, norm_of(ctx, x.shape, over, lambda at: x[at].to(ctx.out.dtype.widened), p))
