"""Arithmetic, comparisons and logic, element by element."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.registry import F, lowers
from castiron.frontend.values import At, Operand, Value, element, promote
from castiron.ir.dtype import DType
from castiron.ir.index import Expr
from castiron.ir.scalar import Const, Ensure, Scalar, apply, bitcast, const, select


def in_opmath(operand: Operand, at: At, dtype: DType) -> Scalar:
    """An operand as eager's kernels see it. A tensor is first rounded to the common dtype, and a number is not."""
    if isinstance(operand, Value) and (operand.shape or not dtype.is_float):
        return operand.at(at).to(dtype).to(dtype.widened)
    return element(operand, at, dtype.widened)


def _rounded_to(operand: Operand, at: At, dtype: DType) -> Scalar:
    if isinstance(operand, int | float) and abs(operand) <= 256 and operand == int(operand):
        return const(operand, dtype.widened)  # it is exact, and stays a plain constant
    return element(operand, at, dtype).to(dtype.widened)


def pointwise(names: str, rounds_numbers: bool = False) -> Callable[[F], F]:
    """Register a function of Scalars. It gets tensors and numbers in the widened dtype of the result.

    `rounds_numbers` says that eager's CPU kernel first rounds a number to the result's dtype, as it does a tensor.
    """

    def register(function: F) -> F:
        def lowering(ctx: Context, *args: Any, **kwargs: Any) -> Value:
            def body(at: At) -> Scalar:
                def scalar(x: Any) -> Any:
                    if not isinstance(x, Value | Scalar | Expr | int | float):
                        return x
                    dtype = ctx.out.dtype
                    if rounds_numbers and dtype in (DType.F16, DType.BF16) and ctx.device == "cpu":
                        return _rounded_to(x, at, dtype)
                    return in_opmath(x, at, dtype)

                return function(*map(scalar, args), **{name: scalar(x) for name, x in kwargs.items()})

            return ctx.result(body)

        lowers(names)(lowering)
        return function

    return register


def _with_prims(names: str) -> str:
    return " ".join(f"{name} prims::{name}" for name in names.split())


def equals(x: Scalar | float, number: float) -> bool:
    """Whether an argument is known to be this number."""
    return (x.value if isinstance(x, Const) else x) == number


def times(x: Scalar, y: Scalar | float) -> Scalar:
    if equals(y, 1):
        return x
    return x & y if x.dtype is DType.BOOL else x * y


def is_nan(x: Scalar) -> Scalar:
    return x.ne(x) if x.dtype.is_float else const(False, DType.BOOL)


def is_infinite(x: Scalar) -> Scalar:
    return apply("abs", x).eq(math.inf) if x.dtype.is_float else const(False, DType.BOOL)


def sign_bit(x: Scalar) -> Scalar:
    return bitcast(x, DType.I32 if x.dtype is DType.F32 else DType.I64) < 0 if x.dtype.is_float else x < 0


for _name in (
    "neg sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos tan asin acos atan sinh cosh asinh acosh "
    "atanh lgamma atan2 hypot"
).split():
    pointwise(_with_prims(_name))(functools.partial(apply, _name))

for _op, _names in {
    "and": "bitwise_and prims::bitwise_and __and__",
    "or": "bitwise_or prims::bitwise_or __or__",
    "xor": "bitwise_xor prims::bitwise_xor __xor__",
    "not": "bitwise_not prims::bitwise_not",
    "shl": "bitwise_left_shift __lshift__ prims::shift_left",
    "shr": "bitwise_right_shift __rshift__ prims::shift_right_arithmetic",
    "max": "maximum prims::maximum clamp_min max.other",
    "min": "minimum prims::minimum clamp_max min.other",
    "copysign": "copysign",
}.items():
    pointwise(_names)(functools.partial(apply, _op))


def _rounded(op: str, x: Scalar) -> Scalar:
    return apply(op, x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc", "round"):
    pointwise(f"{_name}.default prims::{_name}")(functools.partial(_rounded, _name))


@lowers("round.decimals")
def round_decimals(ctx: Context, x: Value, *, decimals: int) -> Value:
    scale = 10.0 ** abs(decimals) if abs(decimals) <= sys.float_info.max_10_exp else math.inf

    def body(at: At) -> Scalar:
        value = x.wide(at)
        return apply("round", value * scale) / scale if decimals >= 0 else apply("round", value / scale) * scale

    return ctx.result(body) if x.dtype.is_float else NotImplemented


@lowers(_with_prims("nextafter"))
def nextafter(ctx: Context, x: Value, y: Value) -> Value:
    dtype = ctx.out.dtype

    def body(at: At) -> Scalar:
        a, b = x.at(at).to(dtype), y.at(at).to(dtype)
        if not dtype.storage_only:
            return apply("nextafter", a, b)
        start, goal, bits = a.to(DType.F32), b.to(DType.F32), bitcast(a, DType.I16)
        moved = select((start < goal) ^ (start < 0), bits + 1, bits - 1)
        moved = select(start.eq(0), select(goal < 0, const(-32767, DType.I16), 1), moved)
        return select(is_nan(start) | is_nan(goal), math.nan, select(start.eq(goal), b, bitcast(moved, dtype)))

    return ctx.result(body)


@pointwise(_with_prims("add"), rounds_numbers=True)
def add(x: Scalar, y: Scalar, alpha: Scalar | int = 1) -> Scalar:
    return x | times(y, alpha) if x.dtype is DType.BOOL else x + times(y, alpha)


@pointwise(_with_prims("sub"), rounds_numbers=True)
def sub(x: Scalar, y: Scalar, alpha: Scalar | int = 1) -> Scalar:
    return x - times(y, alpha)


pointwise("rsub", rounds_numbers=True)(lambda x, y, alpha=1: y - times(x, alpha))
pointwise(_with_prims("mul"))(times)
pointwise(_with_prims("abs"))(lambda x: x if x.dtype is DType.BOOL else apply("abs", x))
pointwise(_with_prims("reciprocal"))(lambda x: 1 / x)
pointwise("frac")(lambda x: x - apply("trunc", x))
pointwise("prims::fma")(lambda x, y, z: apply("fma", x, y, z) if x.dtype.is_float else add(z, x, y))
pointwise("addcmul")(lambda x, y, z, value=1: x + times(y, value) * z)
pointwise("addcdiv")(lambda x, y, z, value=1: x + times(y, value) / z)
pointwise(_with_prims("fmax"))(lambda x, y: select(is_nan(x) | (y > x), y, x))
pointwise(_with_prims("fmin"))(lambda x, y: select(is_nan(x) | (y < x), y, x))
pointwise("angle")(lambda x: select(is_nan(x), x, select(x < 0, const(math.pi, x.dtype), 0)))
pointwise("xlogy")(lambda x, y: select(x.eq(0) & ~is_nan(y), 0, x * apply("log", y)))


@lowers("ldexp")
def ldexp(ctx: Context, x: Value, y: Value) -> Value:
    dtype = ctx.out.dtype

    def body(at: At) -> Scalar:
        value, exponent = in_opmath(x, at, dtype), y.at(at).to(dtype.widened)
        if y.dtype.is_float or not x.dtype.is_float:
            return value * apply("exp2", exponent)
        # In three steps, as the power alone may overflow where the product doesn't.
        limit = 3000 if dtype is DType.F64 else 360
        exponent = clamp(exponent, const(-limit, value.dtype), const(limit, value.dtype))
        third = apply("trunc", exponent / 3)
        return value * apply("exp2", exponent - 2 * third) * apply("exp2", third) * apply("exp2", third)

    return ctx.result(body)


@pointwise("sign sgn prims::sign")
def sign(x: Scalar) -> Scalar:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@pointwise("lerp")
def lerp(start: Scalar, end: Scalar, weight: Scalar) -> Scalar:
    step = end - start
    return select(apply("abs", weight) < 0.5, start + weight * step, end - step * (1 - weight))


@pointwise("clamp")
def clamp(x: Scalar, low: Scalar | None = None, high: Scalar | None = None) -> Scalar:
    x = x if low is None else apply("max", x, low)
    return x if high is None else apply("min", x, high)


@lowers("nan_to_num")
def nan_to_num(ctx: Context, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(x.eager.fake.dtype).max

    def body(at: At) -> Scalar:
        value = x.wide(at)
        given = ((nan, 0.0), (posinf, largest), (neginf, -largest))
        a, b, c = (element(default if new is None else new, at, value.dtype) for new, default in given)
        return select(is_nan(value), a, select(value.eq(math.inf), b, select(value.eq(-math.inf), c, value)))

    return ctx.result(body)


# Division.


def floored_remainder(x: Scalar, y: Scalar) -> Scalar:
    rest = apply("remainder", x, y)
    return select(rest.ne(0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def floored_quotient(x: Scalar, y: Scalar, rounded: Callable[[Scalar], Scalar] = lambda step: step) -> Scalar:
    rest = apply("remainder", x, y)
    too_large = (rest.ne(0) & ((rest < 0) ^ (y < 0))).to(x.dtype)
    if not x.dtype.is_float:
        return apply("quotient", x, y) - too_large
    # Flooring x / y would be wrong where that quotient has been rounded up to a whole number.
    near = rounded(rounded(rounded(x - rest) / y) - too_large)
    whole = apply("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(y.eq(0), x / y, select(near.eq(0), apply("copysign", 0, x / y), whole))


def _truncated_quotient(x: Scalar, y: Scalar, rounded: Callable[[Scalar], Scalar] = lambda step: step) -> Scalar:
    return apply("trunc", rounded(x / y)) if x.dtype.is_float else apply("quotient", x, y)


def _divide(function: Callable[..., Scalar], ctx: Context, x: Operand, y: Operand) -> Value:
    dtype = ctx.out.dtype
    by_number = not isinstance(y, Value) or (
        y.node.numel == 1 if ctx.device == "cpu" else bool(y.meta and y.meta.device == "cpu")
    )

    def body(at: At) -> Scalar:
        a, b = (element(operand, at, dtype).to(dtype.widened) for operand in (x, y))
        if function is floored_quotient or function is _truncated_quotient:
            stepwise = not by_number and (ctx.device == "cpu" or function is _truncated_quotient)
            if dtype.storage_only and stepwise:  # eager then takes each step in half precision
                return function(a, b, lambda step: step.to(dtype).to(dtype.widened))
            b = in_opmath(y, at, dtype)
        if dtype.is_integer and ctx.device == "cpu" and (not isinstance(b, Const) or b.value == 0):
            return Ensure(b.ne(0), function(a, b), "ZeroDivisionError")  # eager raises only on the CPU
        return function(a, b)

    return ctx.result(body)


lowers("floor_divide")(functools.partial(_divide, floored_quotient))
lowers(_with_prims("remainder"))(functools.partial(_divide, floored_remainder))
lowers(_with_prims("fmod"))(functools.partial(_divide, functools.partial(apply, "remainder")))


@lowers(_with_prims("div"))
def div(ctx: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    dtype = ctx.out.dtype
    if rounding_mode or not dtype.is_float:
        return _divide(floored_quotient if rounding_mode == "floor" else _truncated_quotient, ctx, x, y)
    if ctx.device != "cpu" and isinstance(y, int | float) and y:  # as eager does on a GPU
        return ctx.result(lambda at: in_opmath(x, at, dtype) * (1 / y))
    return ctx.result(lambda at: in_opmath(x, at, dtype) / in_opmath(y, at, dtype))


# Powers.

_SPECIAL_POWERS: dict[float, Callable[[Scalar], Scalar]] = {
    0: lambda x: const(1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: apply("sqrt", x),
    -0.5: lambda x: apply("rsqrt", x),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def _integer_power(x: Scalar, y: Scalar) -> Scalar:
    result, square = const(1, x.dtype), x
    known = int(y.value) if isinstance(y, Const) and y.value >= 0 else None
    for bit in range(8 * x.dtype.size - x.dtype.is_signed if known is None else known.bit_length()):
        if known is None:
            result = select((y & (1 << bit)).ne(0), result * square, result)
        elif known >> bit & 1:
            result = times(square, result)
        square = square * square
    if known is not None or not x.dtype.is_signed:
        return result
    return select(y < 0, select(apply("abs", x).eq(1), select((y & 1).ne(0), x, 1), 0), result)


@lowers(_with_prims("pow"))
def power(ctx: Context, x: Operand, y: Operand) -> Value:
    dtype = ctx.out.dtype
    if dtype.is_integer and isinstance(y, int | Expr):
        ctx.require(y, "Integers to negative integer powers are not allowed.")

    def body(at: At) -> Scalar:
        a, b = _rounded_to(x, at, dtype), _rounded_to(y, at, dtype)  # so 1.01 ** x is far from exact in bfloat16
        if not dtype.is_float:
            return a | ~b if dtype is DType.BOOL else _integer_power(a, b)
        return _SPECIAL_POWERS[y](a) if isinstance(y, int | float) and y in _SPECIAL_POWERS else apply("pow", a, b)

    return ctx.result(body)


# Conditions.


def _test(function: Callable[..., Scalar], ctx: Context, *operands: Operand) -> Value:
    dtype = promote(*operands)
    return ctx.result(lambda at: function(*(element(x, at, dtype).to(dtype.widened) for x in operands)))


def _logic(function: Callable[..., Scalar], ctx: Context, *operands: Value) -> Value:
    return ctx.result(lambda at: function(*(x.at(at).to(DType.BOOL) for x in operands)))


for _name, _function in {
    "eq": Scalar.eq,
    "ne": Scalar.ne,
    **{n: getattr(operator, n) for n in ("lt", "le", "gt", "ge")},
}.items():
    lowers(_with_prims(_name))(functools.partial(_test, _function))

for _names, _function in {
    "isnan": is_nan,
    "isinf": is_infinite,
    "prims::isfinite": lambda x: ~(is_nan(x) | is_infinite(x)),
    "isposinf": lambda x: is_infinite(x) & (x > 0),
    "isneginf": lambda x: is_infinite(x) & (x < 0),
    "signbit prims::signbit": sign_bit,
}.items():
    lowers(_names)(functools.partial(_test, _function))

for _name in ("and", "or", "xor", "not"):
    lowers(f"logical_{_name}")(functools.partial(_logic, functools.partial(apply, _name)))


@lowers("where.self prims::where")
def where(ctx: Context, condition: Value, x: Operand, y: Operand) -> Value:
    dtype = ctx.out.dtype
    return ctx.result(lambda at: select(condition.at(at).to(DType.BOOL), element(x, at, dtype), element(y, at, dtype)))


@lowers("masked_fill")
def masked_fill(ctx: Context, x: Value, mask: Value, value: Operand) -> Value:
    return where(ctx, mask, value, x)
