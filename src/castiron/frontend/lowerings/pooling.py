"""Pooling over windows, fixed and adaptive. Gradients gather from the windows that hold an element, with no scatter."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.concat_pad import inside
from castiron.frontend.lowerings.pointwise import is_nan
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Value
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, estimate, exact_quotient, interval, maximum, minimum, product
from castiron.ir.layout import Shape, dense_strides, offset
from castiron.ir.scalar import Scalar, apply, const, guard, holds, identity, position, select

_MOST_UNROLLED = 27  # a window up to this size is a Map, which vectorises across windows and fuses with its readers


@dataclass(frozen=True)
class Fixed:
    """The windows along one dimension of `size` elements."""

    size: Index
    count: Index
    width: Index
    stride: Index
    padding: Index = 0
    dilation: Index = 1

    def member(self, window: Index, n: Index) -> tuple[Index, Scalar]:
        """The position of a window's nth element, and whether there is one."""
        place = window * self.stride + n * self.dilation - self.padding
        return place, inside([place], [self.size])

    @property
    def span(self) -> Index:
        return (self.width - 1) * self.dilation + 1

    @property
    def overlap(self) -> Index:
        return ceildiv(self.span, self.stride)

    def holder(self, place: Index, n: Index) -> tuple[Index, Scalar]:
        """The nth of the windows that reach over a position, and whether there is one."""
        window = (place + self.padding) // self.stride - n
        within = (place + self.padding) % self.stride + n * self.stride
        return window, inside([window], [self.count]) & holds(self.span - 1 - within)

    def length(self, window: Index, padded: bool) -> Index:
        start, margin = window * self.stride - self.padding, self.padding if padded else 0
        return minimum(start + self.width, self.size + margin) - maximum(start, -margin)


@dataclass(frozen=True)
class Adaptive:
    size: Index
    count: Index

    def _start(self, window: Index) -> Index:
        return window * self.size // self.count

    @property
    def width(self) -> Index:
        if isinstance(self.size, int) and isinstance(self.count, int):
            return max((estimate(self.length(window, False)) for window in range(self.count)), default=0)
        return ceildiv(self.size, self.count) + 1

    def member(self, window: Index, n: Index) -> tuple[Index, Scalar]:
        return self._start(window) + n, holds(self.length(window, False) - 1 - n)

    @property
    def overlap(self) -> Index:
        return ceildiv(self.count, self.size) + 1

    def holder(self, place: Index, n: Index) -> tuple[Index, Scalar]:
        window = place * self.count // self.size + n
        return window, holds(ceildiv((place + 1) * self.count, self.size) - 1 - window)

    def length(self, window: Index, padded: bool) -> Index:
        return ceildiv((window + 1) * self.size, self.count) - self._start(window)


Axes = Sequence[Fixed | Adaptive]
Member = Callable[[At, At], tuple[Scalar, Scalar, Scalar]]  # of a window: whether it exists, its value and its place
Place = Callable[[At, At], Scalar]  # numbers an element of a window, in ascending order


def for_each_dimension(setting: Any, rank: int) -> list[Any]:
    listed = list(setting) if isinstance(setting, list | tuple) else [setting]
    return listed * rank if len(listed) == 1 else listed


def fixed_axes(
    rank: int, x: Shape, y: Shape, width: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1
) -> Sequence[Fixed]:
    settings = (for_each_dimension(setting, rank) for setting in (width, stride or width, padding, dilation))
    return list(map(Fixed, x[-rank:], y[-rank:], *settings))


def _adaptive(rank: int, x: Shape, y: Shape) -> Axes:
    def axis(size: Index, count: Index) -> Fixed | Adaptive:
        width = exact_quotient(size, count)
        return Adaptive(size, count) if width is None else Fixed(size, count, width, width)

    return list(map(axis, x[-rank:], y[-rank:]))


def unrolled(extents: Sequence[Any]) -> list[tuple[int, ...]]:
    """The points of a window in order, if it is small enough to write out."""
    count = product(extents)
    return list(itertools.product(*map(range, extents))) if isinstance(count, int) and count <= _MOST_UNROLLED else []


def over_window(ctx: Context, op: str, shape: Shape, extents: Sequence[Any], body: Callable[[At, At], Scalar]) -> Value:
    """For each position in `shape`, `body` combined over `extents`."""
    if not (points := unrolled(extents)):
        return Value(ctx.builder.reduce(op, shape, extents, body))
    return ctx.map(
        shape, lambda at: functools.reduce(functools.partial(apply, op), (body(at, point) for point in points))
    )


def _along(axes: Axes, method: str, at: At, point: At) -> tuple[Shape, Scalar]:
    """`member` or `holder` along every pooled dimension."""
    kept = len(at) - len(axes)
    found = [getattr(axis, method)(index, n) for axis, index, n in zip(axes, at[kept:], point, strict=True)]
    return (*at[:kept], *(place for place, _ in found)), functools.reduce(
        Scalar.__and__, (exists for _, exists in found)
    )


def _gathered(ctx: Context, axes: Axes, share: Callable[[At, At], Scalar]) -> Value:
    def body(at: At, point: At) -> Scalar:
        window, exists = _along(axes, "holder", at, point)
        return guard(exists, share(at, window), 0)

    return over_window(ctx, "add", ctx.out.shape, [axis.overlap for axis in axes], body)


def _flat(axes: Axes) -> Place:
    """PyTorch's index of an element, in 32 bits if that is enough."""
    sizes = [axis.size for axis in axes]
    dtype = DType.I32 if interval(product(sizes))[1] < DType.I32.highest else DType.I64
    return lambda at, _: position(offset(at[len(at) - len(axes) :], dense_strides(sizes))).to(dtype)


# The largest of each window.


def _first_largest(ctx: Context, extents: Sequence[Index], member: Member) -> tuple[Value, Value]:
    shape = ctx.out.shape

    def candidate(at: At, point: At) -> Scalar:
        exists, value, _ = member(at, point)
        return guard(exists, value, identity("max", value.dtype))

    top = over_window(ctx, "max", shape, extents, candidate)

    def scanned(at: At) -> Scalar:
        """As eager finds it. The running maxima are those that give `top`."""
        members, values = [member(at, point) for point in points], [candidate(at, point) for point in points]
        found = members[-1][2]
        for exists, _, place in reversed(members[:-1]):
            found = select(exists, place, found)
        maxima = itertools.accumulate(values, functools.partial(apply, "max"))
        for before, value, (_, _, place) in zip(maxima, values[1:], members[1:], strict=False):
            found = select((value > before) | is_nan(value), place, found)
        return found

    if points := unrolled(extents):
        return top, ctx.map(shape, scanned)

    def rank(at: At, point: At) -> Scalar:
        """Least for the element that eager picks: the last NaN, or else the first of the largest."""
        exists, value, place = member(at, point)
        never = const(place.dtype.highest, place.dtype)
        return guard(exists, select(is_nan(value), ~place, select(value.eq(top[at]), place, never)), never)

    best = over_window(ctx, "min", shape, extents, rank)
    return top, ctx.map(shape, lambda at: select(best[at] < 0, ~best[at], best[at]))


def largest(ctx: Context, x: Value, axes: Axes, place: Place | None = None) -> tuple[Value, Value]:
    def member(at: At, point: At) -> tuple[Scalar, Scalar, Scalar]:
        source, exists = _along(axes, "member", at, point)
        return exists, x[source].to(x.dtype.widened), (place or _flat(axes))(source, at)

    return _first_largest(ctx, [axis.width for axis in axes], member)


def fractional_max_pool(rank: int, ctx: Context, x: Value, widths: Any, counts: Any, samples: Value) -> Any:
    sizes, wide = x.shape[-rank:], x.dtype.widened

    def start(at: At, dim: int) -> Scalar:
        sample = samples[(at[0] if x.ndim > rank + 1 else 0, at[-rank - 1], 1 - dim if rank == 2 else dim)].to(wide)
        last, window = position(sizes[dim] - widths[dim]), at[dim - rank]
        step = last.to(wide) / position(counts[dim] - 1).to(wide)
        spread = ((position(window).to(wide) + sample) * step).to(DType.I64) - (sample * step).to(DType.I64)
        return select(holds(window + 1 - counts[dim]), last, spread)

    def member(at: At, point: At) -> tuple[Scalar, Scalar, Scalar]:
        source = [start(at, dim) + position(n) for dim, n in enumerate(point)]
        terms = (place * position(stride) for place, stride in zip(source, dense_strides(sizes), strict=True))
        return holds(), x[(*at[:-rank], *source)].to(wide), functools.reduce(Scalar.__add__, terms)

    return _first_largest(ctx, widths, member)


def largest_backward(ctx: Context, grad: Value, places: Value, axes: Axes, place: Place | None = None) -> Value:
    def share(at: At, window: At) -> Scalar:
        here = (place or _flat(axes))(at, window)
        return select(places[window].to(here.dtype).eq(here), grad[window].to(grad.dtype.widened), 0)

    return _gathered(ctx, axes, share)


def max_pool(rank: int, ctx: Context, x: Value, *settings: Any) -> Any:
    return largest(ctx, x, fixed_axes(rank, x.shape, ctx.out.shape, *settings[:4]))


def max_pool_backward(rank: int, ctx: Context, grad: Value, x: Value, *rest: Any) -> Value:
    return largest_backward(ctx, grad, rest[-1], fixed_axes(rank, x.shape, grad.shape, *rest[:4]))


def adaptive_max_pool(rank: int, ctx: Context, x: Value, size: Any) -> Any:
    return largest(ctx, x, _adaptive(rank, x.shape, ctx.out.shape))


def adaptive_max_pool_backward(rank: int, ctx: Context, grad: Value, x: Value, places: Value) -> Value:
    return largest_backward(ctx, grad, places, _adaptive(rank, x.shape, grad.shape))


def _spread(ctx: Context, rank: int, x: Value, places: Value, op: str | None) -> Value:
    """Each value at its place, which counts through the last `rank` dimensions of the result."""
    shape = ctx.out.shape
    zeros = ctx.full((*shape[:-rank], product(shape[-rank:])), 0, x.dtype)
    return reshaped(ctx, ctx.update(zeros, x.shape, lambda at: (*at[:-rank], places[at]), x.at, op), shape)


def max_unpool(rank: int, ctx: Context, x: Value, places: Value, *rest: Any) -> Value:
    return _spread(ctx, rank, x, places, None)


def fractional_max_pool_backward(rank: int, ctx: Context, grad: Value, x: Value, *rest: Any) -> Value:
    return _spread(ctx, rank, grad, rest[-1], "add")


# The mean of each window.


def _divided(value: Scalar, window: At, axes: Axes, padded: bool = True, divisor: int | None = None) -> Scalar:
    lengths = (axis.length(index, padded) for axis, index in zip(axes, window[-len(axes) :], strict=True))
    count = position(divisor or product(lengths)).to(value.dtype)
    return value / count if value.dtype.is_float else apply("quotient", value, count)


def _mean(ctx: Context, x: Value, axes: Axes, *counting: Any) -> Value:
    def term(at: At, point: At) -> Scalar:
        source, exists = _along(axes, "member", at, point)
        return guard(exists, x[source].to(x.dtype.widened), 0)

    total = over_window(ctx, "add", ctx.out.shape, [axis.width for axis in axes], term)
    return ctx.result(lambda at: _divided(total[at] + 0, at, axes, *counting))  # a sum starts from +0


def _mean_backward(ctx: Context, grad: Value, axes: Axes, *counting: Any) -> Value:
    shares = ctx.map(grad.shape, lambda at: _divided(grad.wide(at), at, axes, *counting))
    return _gathered(ctx, axes, lambda at, window: shares[window])


def avg_pool(rank: int, ctx: Context, x: Value, *settings: Any) -> Value:
    if settings[5:] == (0,):  # the divisor
        raise InvalidArguments
    return _mean(ctx, x, fixed_axes(rank, x.shape, ctx.out.shape, *settings[:3]), *settings[4:])


def avg_pool_backward(rank: int, ctx: Context, grad: Value, x: Value, *settings: Any) -> Value:
    return _mean_backward(ctx, grad, fixed_axes(rank, x.shape, grad.shape, *settings[:3]), *settings[4:])


def adaptive_avg_pool(rank: int, ctx: Context, x: Value, size: Any) -> Value:
    return _mean(ctx, x, _adaptive(rank, x.shape, ctx.out.shape))


def adaptive_avg_pool_backward(rank: int, ctx: Context, grad: Value, x: Value) -> Value:
    return _mean_backward(ctx, grad, _adaptive(rank, x.shape, grad.shape))


_FAMILY: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "adaptive_max_pool{}d": adaptive_max_pool,
    "adaptive_max_pool{}d_backward": adaptive_max_pool_backward,
    "max_unpool{}d": max_unpool,
    "fractional_max_pool{}d": fractional_max_pool,
    "fractional_max_pool{}d_backward": fractional_max_pool_backward,
    "avg_pool{}d": avg_pool,
    "avg_pool{}d_backward": avg_pool_backward,
    "_adaptive_avg_pool{}d": adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": adaptive_avg_pool_backward,
}
for _name, _function in _FAMILY.items():
    for _rank in (2, 3):
        lowers(_name.format(_rank))(functools.partial(_function, _rank))
