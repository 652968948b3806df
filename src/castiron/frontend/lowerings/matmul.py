"""Matmuls. Each becomes a Contract in its accumulator's dtype, and a Map for its epilogue."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.registry import lowers
from castiron.frontend.values import InvalidArguments, Operand, Value, element
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract
from castiron.ir.index import Index, interval, product
from castiron.ir.layout import Shape, axes
from castiron.ir.matmul import Matmul
from castiron.ir.scalar import Scalar, holds, select

Factor = Callable[[Shape, Shape], Scalar]  # given the position in the result, and along the sum

_TINY = 1 << 14  # multiplications; so few are done as a reduction, which fuses with its neighbours


def contract(
    ctx: Context,
    shape: Sequence[Index],
    extents: Sequence[Index],
    left: Factor,
    right: Factor,
    exact: bool | None = None,
) -> Value:
    """The sum over `extents` of left * right, in a dtype that is wide enough. By default it is as `exact` as matmul."""
    shape, extents = tuple(shape), tuple(extents)
    space = axes(shape + extents)
    a, b = (factor(space[: len(shape)], space[len(shape) :]) for factor in (left, right))
    dtype = a.dtype.widened if a.dtype.is_float or a.dtype.size >= 4 else DType.I32
    if 1 in (product(extents), product(shape)) or interval(product(shape + extents))[1] <= _TINY:
        return Value(ctx.builder.reduce("add", shape, extents, lambda at, k: a.to(dtype) * b.to(dtype)))
    fields = shape, dtype, ctx.device, extents, a, b
    return Value(ctx.builder.add(Contract(*fields) if exact is None else Matmul(*fields, exact=exact)))


def _matmul(ctx: Context, a: Value, b: Value) -> Value:
    """Multiplies two matrices or batches of them, a matrix and a vector, or two vectors."""
    if a.dtype is not b.dtype:
        raise InvalidArguments
    if b.ndim == 1:
        return contract(ctx, a.shape[:-1], b.shape, lambda at, k: a[*at, *k], lambda at, k: b[k])
    shape = (*a.shape[:-1], b.shape[-1])
    return contract(ctx, shape, a.shape[-1:], lambda at, k: a[*at[:-1], *k], lambda at, k: b[*at[:-2], *k, at[-1]])


def _add(ctx: Context, total: Value, bias: Value, beta: Operand, alpha: Operand, terms: Index) -> Value:
    def body(at: Shape) -> Scalar:
        value = total[at] if alpha == 1 else total[at] * element(alpha, at, total.dtype)
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):  # an empty sum isn't scaled
            value = select(holds(terms - 1), value, 0)
        if beta == 0:  # then a NaN in the bias doesn't count
            return value
        added = bias.at(at).to(total.dtype)
        if beta == 1:
            return value + added
        scale = element(beta, at, total.dtype)
        return value + (added * scale if isinstance(beta, int | float) else select(scale.eq(0), 0, added * scale))

    return ctx.result(body)


@lowers("mm bmm mv dot vdot _int_mm")
def matmul(ctx: Context, a: Value, b: Value, out_dtype: Any = None) -> Any:
    return NotImplemented if a.dtype is DType.BOOL else ctx.cast(_matmul(ctx, a, b), ctx.out.dtype)


@lowers("addmm baddbmm addmv")
def add_matmul(
    ctx: Context, bias: Value, a: Value, b: Value, out_dtype: Any = None, *, beta: Operand = 1, alpha: Operand = 1
) -> Any:
    if a.dtype is DType.BOOL:
        return NotImplemented
    unread = alpha == 0 and a.ndim == 2 and not a.dtype.storage_only  # by BLAS, so that a NaN in them doesn't count
    return _add(
        ctx, ctx.full(ctx.out.shape, 0, a.dtype) if unread else _matmul(ctx, a, b), bias, beta, alpha, a.shape[-1]
    )


@lowers("addbmm")
def add_summed_matmul(ctx: Context, bias: Value, a: Value, b: Value, *, beta: Operand = 1, alpha: Operand = 1) -> Any:
    if a.dtype is DType.BOOL:
        return NotImplemented
    if alpha == 0 and not a.dtype.storage_only:
        return _add(ctx, ctx.full(ctx.out.shape, 0, a.dtype), bias, beta, alpha, 0)
    extents = a.shape[0], a.shape[2]
    total = contract(ctx, ctx.out.shape, extents, lambda at, k: a[k[0], at[0], k[1]], lambda at, k: b[*k, at[1]])
    return _add(ctx, total, bias, beta, alpha, a.shape[0] * a.shape[2])


@lowers("_cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm _sparse_semi_structured_linear")
@lowers("_weight_int4pack_mm _scaled_grouped_mm _scaled_grouped_mm_v2", raw=True)
def vendor_matmul(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    """Always library calls, since their operands are in layouts private to the vendor's kernels."""
    if ctx.device == "cpu":
        return NotImplemented
    return call_eager(ctx, ctx.args, ctx.kwargs, "library")
