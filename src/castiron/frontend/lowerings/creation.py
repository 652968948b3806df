"""New tensors, copies and conversions."""

from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element
from castiron.ir.dtype import DType
from castiron.ir.index import Index, maximum
from castiron.ir.scalar import Scalar, apply, holds, position, select


def filled(ctx: Context, value: Operand) -> Value:
    return ctx.full(ctx.out.shape, value, ctx.out.dtype)


@lowers("empty empty_like empty_strided empty_permuted new_empty new_empty_strided", raw=True)
@lowers("prims::empty_strided prims::empty_permuted", raw=True)
def empty(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return ctx.empty(ctx.out.node_shape, ctx.out.dtype)


@lowers("zeros zeros_like new_zeros zero _efficientzerotensor _new_zeros_with_same_feature_meta", raw=True)
def zeros(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return ctx.full(ctx.out.node_shape, 0, ctx.out.dtype)


@lowers("ones ones_like new_ones")
def ones(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return filled(ctx, 1)


@lowers("full full_like new_full fill scalar_tensor prims::fill prims::scalar_tensor")
def full(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return filled(ctx, args[-1])


@lowers("_to_copy prims::convert_element_type prims::device_put prims::copy_strided")
def convert(ctx: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    return filled(ctx, x)


@lowers("copy")
def copy(ctx: Context, target: Value, source: Operand, non_blocking: bool = False) -> Value:
    return filled(ctx, source)


@lowers("copy_", raw=True)
def write_input(ctx: Context, target: Value, source: Value, non_blocking: bool = False) -> Value:
    """A functional graph ends in one of these for each input that it changes."""
    if target not in ctx.lowerer.inputs or target.eager.is_complex != source.eager.is_complex:
        return NotImplemented
    value = ctx.full(target.shape, ctx.here(source), target.dtype)
    ctx.lowerer.writes[ctx.lowerer.inputs[target]] = ctx.lowerer.with_sign_bits(value.node, target.eager)
    return Value(value.node, base=target)


def _progression(ctx: Context, start: Operand, step: Operand) -> Value:
    dtype = ctx.out.dtype
    exact = not dtype.is_float or not any(isinstance(x, float | Scalar) for x in (start, step))
    wide = DType.I64 if exact else DType.F64 if ctx.device == "cpu" else dtype.widened

    def body(at: At) -> Scalar:
        if exact and not isinstance(start, float | Scalar | Value) and not isinstance(step, float | Scalar | Value):
            return position(start + at[0] * step)
        return element(start, (), wide) + position(at[0]).to(wide) * element(step, (), wide)

    return ctx.result(body)


@lowers("arange")
def arange(ctx: Context, start: Operand, end: Operand | None = None, step: Operand = 1, **kwargs: Any) -> Value:
    return _progression(ctx, 0 if end is None else start, step)


@lowers("prims::iota")
def iota(ctx: Context, length: Index, *, start: Index, step: Index, **kwargs: Any) -> Value:
    return _progression(ctx, start, step)


def _spaced(first: Scalar, last: Scalar, step: Scalar, steps: Index, n: Index) -> Scalar:
    """Each half is counted from its own end, so that both ends are exact."""
    early = holds(maximum(steps // 2, 1) - 1 - n)
    count = select(early, position(n), position(n + 1 - steps)).to(step.dtype)
    return apply("fma", step, count, select(early, first, last))


@lowers("linspace")
def linspace(ctx: Context, start: Operand, end: Operand, steps: Index, **kwargs: Any) -> Value:
    dtype = ctx.out.dtype
    wide = dtype.widened if dtype.is_float else DType.F64 if ctx.device == "cpu" else DType.F32
    first, last = (element(x, (), dtype).to(wide) for x in (start, end))
    step = (last - first) / element(maximum(steps - 1, 1), (), wide)
    return ctx.result(lambda at: _spaced(first, last, step, steps, at[0]))


@lowers("logspace")
def logspace(ctx: Context, start: Operand, end: Operand, steps: Index, base: Operand = 10.0, **kwargs: Any) -> Value:
    """In half precision, eager rounds the two exponents and their difference, which shows in the powers."""
    dtype = ctx.out.dtype
    if not dtype.storage_only or steps == 1:
        return NotImplemented

    def rounded(x: Operand) -> Scalar:
        return element(x, (), dtype).to(DType.F64)

    first, last = rounded(start), rounded(end)
    step = rounded(last - first) / element(maximum(steps - 1, 1), (), DType.F64)
    return ctx.result(lambda at: apply("pow", element(base, (), DType.F64), _spaced(first, last, step, steps, at[0])))


@lowers("eye")
def eye(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return ctx.result(lambda at: position(at[0] - at[1]).eq(0))


@lowers("tril")
def tril(ctx: Context, x: Value, diagonal: Index = 0) -> Value:
    return ctx.result(lambda at: select(holds(at[-2] + diagonal - at[-1]), x[at], 0))


@lowers("triu")
def triu(ctx: Context, x: Value, diagonal: Index = 0) -> Value:
    return ctx.result(lambda at: select(holds(at[-1] - at[-2] - diagonal), x[at], 0))
