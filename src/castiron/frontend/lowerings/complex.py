"""Complex numbers, which are pairs of reals along an extra last dimension, and the other dtypes that the IR lacks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from castiron.compat.operators import argument_names, returns_view
from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import sign_bit
from castiron.frontend.registry import lowers
from castiron.frontend.values import TORCH_DTYPES, At, Meta, Value, element, flatten, map_leaves
from castiron.ir.dtype import DType
from castiron.ir.scalar import Scalar, apply, const, guard, holds, select


@dataclass(frozen=True)
class Pair:
    re: Scalar
    im: Scalar

    def __add__(self, other: Pair) -> Pair:
        return Pair(self.re + other.re, self.im + other.im)

    def __neg__(self) -> Pair:
        return Pair(-self.re, -self.im)

    def __mul__(self, other: Pair) -> Pair:
        return Pair(self.re * other.re - self.im * other.im, self.re * other.im + self.im * other.re)

    def __truediv__(self, other: Pair) -> Pair:
        """Scaled by the divisor's larger part, so that nothing overflows on the way."""
        (a, b), (c, d) = (self.re, self.im), (other.re, other.im)
        flat = apply("abs", c) >= apply("abs", d)
        large, small = select(flat, c, d), select(flat, d, c)
        ratio = small / large
        scale = 1 / (large + small * ratio)
        re, im = select(flat, a + b * ratio, a * ratio + b), select(flat, b - a * ratio, b * ratio - a)
        return _choose(large.eq(0), Pair(a / 0, b / 0), Pair(re * scale, im * scale))

    def __abs__(self) -> Scalar:
        return apply("hypot", self.re, self.im)

    def angle(self) -> Scalar:
        return apply("atan2", self.im, self.re)

    def conjugate(self) -> Pair:
        return Pair(self.re, -self.im)

    def equals(self, other: Pair) -> Scalar:
        return self.re.eq(other.re) & self.im.eq(other.im)

    def real(self, value: float) -> Pair:
        return Pair(const(value, self.re.dtype), const(0, self.re.dtype))


def _choose(condition: Scalar, a: Pair, b: Pair) -> Pair:
    return Pair(select(condition, a.re, b.re), select(condition, a.im, b.im))


def _zero_or_product(sine: Scalar, large: Scalar) -> Scalar:
    """On an axis the other part stays zero, although `large` may have overflowed."""
    return sine * select(sine.eq(0), apply("copysign", 1, large), large)


def _polar(length: Scalar, angle: Scalar) -> Pair:
    return Pair(length * apply("cos", angle), _zero_or_product(apply("sin", angle), length))


def _exp(z: Pair) -> Pair:
    """By the root of the length, twice. The length may overflow where neither part does."""
    root = apply("exp", z.re * 0.5)
    half = _polar(root, z.im)
    return Pair(half.re * root, _zero_or_product(half.im, root))


def _shrunk(z: Pair) -> tuple[Pair, Scalar]:
    """A quarter of a number whose length may overflow, and whether it is one."""
    is_huge = apply("max", apply("abs", z.re), apply("abs", z.im)) > torch.finfo(TORCH_DTYPES[z.re.dtype]).max / 4
    return _choose(is_huge, Pair(z.re * 0.25, z.im * 0.25), z), is_huge


def _log(z: Pair) -> Pair:
    shrunk, is_huge = _shrunk(z)
    length = apply("log", abs(shrunk))
    return Pair(select(is_huge, length + math.log(4), length), z.angle())


def _sqrt(z: Pair) -> Pair:
    shrunk, is_huge = _shrunk(z)
    large = apply("sqrt", abs(shrunk) * 0.5 + apply("abs", shrunk.re) * 0.5)
    large = select(is_huge, large * 2, large)
    small = select(large.eq(0), 0, apply("abs", z.im) / (2 * large))
    left = sign_bit(z.re)
    return Pair(select(left, small, large), apply("copysign", select(left, large, small), z.im))


def _times(factor: Scalar, function: str, x: Scalar) -> Scalar:
    """factor * cosh(x) or factor * sinh(x), either of which may be finite where the function isn't."""
    root = apply("exp", apply("abs", x) * 0.5)
    other = root * 0.5 if function == "cosh" else apply("copysign", root * 0.5, x)
    far = _zero_or_product(_zero_or_product(factor, root), other)
    return select(apply("abs", x) > 80, far, _zero_or_product(factor, apply(function, x)))


def _sin(z: Pair) -> Pair:
    return Pair(_times(apply("sin", z.re), "cosh", z.im), _times(apply("cos", z.re), "sinh", z.im))


def _cos(z: Pair) -> Pair:
    return Pair(_times(apply("cos", z.re), "cosh", z.im), _times(-apply("sin", z.re), "sinh", z.im))


def _scaled(z: Pair, factor: Pair | None) -> Pair:
    return z if factor is None else z * factor


_ARITHMETIC: dict[str, Callable[..., Pair | Scalar]] = {
    "add prims::add": lambda a, b, alpha=None: a + _scaled(b, alpha),
    "sub prims::sub": lambda a, b, alpha=None: a + -_scaled(b, alpha),
    "rsub": lambda a, b, alpha=None: b + -_scaled(a, alpha),
    "mul prims::mul": Pair.__mul__,
    "div.Tensor div.Scalar prims::div": Pair.__truediv__,
    "neg prims::neg _neg_view": Pair.__neg__,
    "_conj _conj_physical conj_physical prims::conj prims::conj_physical": Pair.conjugate,
    "reciprocal prims::reciprocal": lambda z: z.real(1) / z,
    "addcmul": lambda a, b, c, value=None: a + _scaled(b, value) * c,
    "addcdiv": lambda a, b, c, value=None: a + _scaled(b, value) / c,
    "abs prims::abs": abs,
    "angle": Pair.angle,
    "sgn": lambda z: _choose(abs(z).eq(0), z.real(0), Pair(z.re / abs(z), z.im / abs(z))),
    "exp prims::exp": _exp,
    "log prims::log": _log,
    "sqrt prims::sqrt": _sqrt,
    "sin prims::sin": _sin,
    "cos prims::cos": _cos,
    "eq prims::eq": Pair.equals,
    "ne prims::ne": lambda a, b: ~a.equals(b),
    "isnan": lambda z: ~z.equals(z),
    "complex": lambda a, b: Pair(a.re, b.re),
    "polar": lambda length, angle: _polar(length.re, angle.re),
    "where.self prims::where": lambda condition, a, b: _choose(condition.re.ne(0), a, b),
    "masked_fill": lambda a, mask, b: _choose(mask.re.ne(0), b, a),
}


def _is_complex(x: Any) -> bool:
    return isinstance(x, complex) or (isinstance(x, Value) and x.meta is not None and x.meta.is_complex)


def _involves_only_complex(ctx: Context) -> bool:
    metas = [x.meta if isinstance(x, Value) else x for x in flatten((ctx.args, ctx.outs))]
    return all(meta.is_complex for meta in metas if isinstance(meta, Meta) and meta.foreign)


def _pair(x: Any, at: At, dtype: DType) -> Pair:
    if isinstance(x, complex):
        return Pair(const(x.real, dtype), const(x.imag, dtype))
    if _is_complex(x):
        return Pair(x.at((*at, 0)).to(dtype), x.at((*at, 1)).to(dtype))
    return Pair(element(x, at, dtype), const(0, dtype))


def _built(ctx: Context, out: Meta, body: Callable[[At], Pair | Scalar]) -> Value:
    def part(at: At) -> Scalar:
        z = body(at[: len(out.shape)])
        if not isinstance(z, Pair):
            return z.to(out.dtype)
        if out.is_complex:
            return guard(holds(-at[-1]), z.re.to(out.dtype), z.im.to(out.dtype))
        return z.re.ne(0) | z.im.ne(0) if out.dtype is DType.BOOL else z.re.to(out.dtype)

    return ctx.map(out.node_shape, part)


def _arithmetic(function: Callable[..., Pair | Scalar], ctx: Context, *args: Any, **kwargs: Any) -> Value:
    if not ctx.foreign or not _involves_only_complex(ctx):
        return NotImplemented
    args, kwargs = map_leaves(lambda x: ctx.here(x) if isinstance(x, Value) else x, (args, kwargs))
    dtypes = [ctx.out.dtype] if ctx.out.is_complex else [x.dtype for x in args if isinstance(x, Value)]
    wide = DType.F64 if DType.F64 in dtypes else DType.F32

    def body(at: At) -> Pair | Scalar:
        pairs, named = map_leaves(lambda x: _pair(x, at, wide), (args, kwargs))
        return function(*pairs, **named)

    return _built(ctx, ctx.out, body)


for _names, _function in _ARITHMETIC.items():
    lowers(_names, raw=True)(functools.partial(_arithmetic, _function))


@lowers("_to_copy prims::convert_element_type", raw=True)
def convert(ctx: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    return ctx.here(x) if ctx.foreign and x.eager.foreign is ctx.out.foreign else _arithmetic(lambda z: z, ctx, x)


@lowers("copy fill full full_like new_full scalar_tensor", raw=True)
def fill(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return _arithmetic(lambda z: z, ctx, args[1] if ctx.name.startswith("aten::copy") else args[-1])


@lowers("ones ones_like new_ones", raw=True)
def ones(ctx: Context, *args: Any, **kwargs: Any) -> Value:
    return _arithmetic(lambda z: z, ctx, 1)


@lowers("pow.Tensor_Scalar", raw=True)
def power(ctx: Context, x: Value, exponent: Any) -> Value:
    if not isinstance(exponent, int | float) or exponent not in (1, 2, 3, 4):
        return NotImplemented
    return _arithmetic(lambda z: functools.reduce(Pair.__mul__, [z] * int(exponent)), ctx, x)


@lowers("view_as_real view_as_complex view_as_real_copy view_as_complex_copy", raw=True)
def same_pairs(ctx: Context, x: Value) -> Value:
    return Value(x.node)


@lowers("_neg_view")
def negative_view(ctx: Context, x: Value) -> Value:
    return ctx.result(lambda at: -x.wide(at))


# These only move elements, or add them, so they can work on each part of a complex number alone.
_MOVING = (
    "cat stack flip roll repeat tril triu gather index index_select take embedding slice_scatter select_scatter "
    "diagonal_scatter slice_backward select_backward diagonal_backward"
).split()
_ADDING = "sum mean cumsum index_put scatter_add unfold_backward constant_pad_nd".split()


def _part(ctx: Context, n: int, x: Any) -> Any:
    if isinstance(x, torch.Tensor):
        return x if x.dtype in TORCH_DTYPES.values() else _fake_part(ctx.sizes.meta(x))
    if not isinstance(x, Value) or not x.eager.foreign:
        return x
    node = ctx.map(x.eager.shape, lambda at: x[(*at, n)]).node if x.eager.is_complex else x.node
    return Value(node, replace(x.eager, foreign=None))


def _fake_part(meta: Meta) -> torch.Tensor:
    return meta.fake.new_empty(meta.fake.shape, dtype=TORCH_DTYPES[meta.dtype])


@lowers("*", raw=True)
def by_parts(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    if not ctx.foreign or ctx.finds_sizes:
        return NotImplemented
    name = ctx.name.partition(".")[0].removeprefix("aten::")
    metas = [out for out in flatten(ctx.outs) if isinstance(out, Meta)]
    if not metas or not (returns_view(ctx.op) or name in _MOVING or (name in _ADDING and metas[0].is_complex)):
        return NotImplemented
    given = dict(zip(argument_names(ctx.op), args, strict=False))
    data = [x for x in flatten({**given, "index": None, "indices": None}) if isinstance(x, Value)]
    if any(x.eager.foreign is not metas[0].foreign for x in data) or given.get("value"):  # the second is padding
        return NotImplemented
    parts = []
    for n in range(1 + metas[0].is_complex):
        fake, own = map_leaves(functools.partial(_part, ctx, n), (ctx.fake, args))
        if (part := ctx.delegate(ctx.name, fake, *own, **kwargs)) is NotImplemented:
            return NotImplemented
        parts.append(flatten(part))

    def joined(out: Meta) -> Value:
        re, *im = (next(part) for part in parts)
        return _built(ctx, out, lambda at: Pair(re[at], im[0][at])) if im else re

    return map_leaves(joined, ctx.outs)
