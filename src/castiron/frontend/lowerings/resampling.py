"""Grid sampling and antialiased resizing. Plain interpolation is in compat/interpolate.py."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pooling import over_window
from castiron.frontend.lowerings.resize_gradient import Readers, gathered_gradient
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, element, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, maximum
from castiron.ir.scalar import Scalar, apply, const, guard, holds, position, select

_LINEAR, _NEAREST, _CUBIC = range(3)  # PyTorch's numbers
_ZEROS, _BORDER, _REFLECTION = range(3)


def _cubic(x: Scalar, a: float, near: bool) -> tuple[Scalar, Scalar]:
    """Keys' cubic kernel and its slope, at a distance below one if `near`, and else between one and two."""
    if near:
        return ((a + 2) * x - (a + 3)) * x * x + 1, (3 * (a + 2) * x - 2 * (a + 3)) * x
    return ((a * x - 5 * a) * x + 8 * a) * x - 4 * a, (3 * a * x - 10 * a) * x + 8 * a


def _pick(n: Index, options: Sequence[Scalar]) -> Scalar:
    return options[0] if len(options) == 1 else guard(holds(-n), options[0], _pick(n - 1, options[1:]))


# Grid sampling.


def _padded(x: Scalar, size: Scalar, padding: int, aligned: bool) -> tuple[Scalar, Scalar]:
    """A coordinate brought inside, and how fast that follows it."""
    slope = const(1, x.dtype)
    if padding == _REFLECTION:
        low, length = (0.0, size - 1) if aligned else (-0.5, size)
        distance = apply("abs", x - low)
        rest = apply("remainder", distance, length)
        turned = apply("remainder", apply("floor", distance / length), 2).ne(0)
        slope = select(turned ^ (x < low), -slope, slope)
        x = select(length.eq(0), 0, select(turned, length - rest, rest) + low)
    if padding == _ZEROS:
        return x, slope
    return select(x > 0, apply("min", x, size - 1), 0), select((x > 0) & (x < size - 1), slope, 0)


def _taps(x: Scalar, size: Scalar, mode: int, padding: int, aligned: bool) -> list[tuple[Scalar, Scalar, Scalar]]:
    """The elements that a point of the grid reads along one dimension: where, its weight, and that weight's slope."""
    scale = (size - 1 if aligned else size) / 2
    x = (x + 1) * scale if aligned else (x + 1) * scale - 0.5
    if mode == _CUBIC:
        left = apply("floor", x)
        t = x - left
        kernels = [_cubic(distance, -0.75, n in (1, 2)) for n, distance in enumerate((t + 1, t, 1 - t, 2 - t))]
        return [
            (_padded(left + (n - 1), size, padding, aligned)[0], weight, slope * (scale if n < 2 else -scale))
            for n, (weight, slope) in enumerate(kernels)
        ]
    x, slope = _padded(x, size, padding, aligned)
    if mode == _NEAREST:
        return [(apply("round", x), const(1, x.dtype), const(0, x.dtype))]
    left = apply("floor", x)
    return [(left, left + 1 - x, -slope * scale), (left + 1, x - left, slope * scale)]


class _Grid:
    """Positions here are (batch, channel, *point), and a tap has an entry for each dimension of the image."""

    def __init__(self, ctx: Context, x: Value, grid: Value, mode: int, padding: int, aligned: bool) -> None:
        self.x, self.rank = x, x.ndim - 2
        self.counts = [{_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}[mode]] * self.rank

        def table(dim: int, column: int) -> Value:
            def body(at: At) -> Scalar:
                coordinate = grid[(*at[:-1], self.rank - 1 - dim)].to(x.dtype.widened)
                size = position(x.shape[2 + dim]).to(coordinate.dtype)
                value = _pick(at[-1], [tap[column] for tap in _taps(coordinate, size, mode, padding, aligned)])
                return value if column else select((value >= 0) & (value < size), value, -1).to(DType.I64)

            return ctx.map((*grid.shape[:-1], self.counts[0]), body)

        self.places, self.weights, self.slopes = ([table(dim, n) for dim in range(self.rank)] for n in range(3))

    def _look_up(self, tables: Sequence[Value], at: At, tap: At) -> list[Scalar]:
        return [table[(at[0], *at[2:], n)] for table, n in zip(tables, tap, strict=True)]

    def source(self, at: At, tap: At) -> tuple[Index | Scalar, ...]:
        return *at[:2], *self._look_up(self.places, at, tap)

    def exists(self, at: At, tap: At) -> Scalar:
        return functools.reduce(Scalar.__and__, (place >= 0 for place in self._look_up(self.places, at, tap)))

    def value(self, at: At, tap: At) -> Scalar:
        return guard(self.exists(at, tap), self.x[self.source(at, tap)].to(self.x.dtype.widened), 0)

    def weight(self, at: At, tap: At, slope_of: int | None = None) -> Scalar:
        tables = self.weights if slope_of is None else replaced(self.weights, slope_of, self.slopes[slope_of])
        return functools.reduce(Scalar.__mul__, self._look_up(tables, at, tap))


@lowers("grid_sampler_2d grid_sampler_3d")
def grid_sample(ctx: Context, x: Value, points: Value, mode: int, padding: int, aligned: bool) -> Value:
    grid = _Grid(ctx, x, points, mode, padding, aligned)
    return over_window(
        ctx, "add", ctx.out.shape, grid.counts, lambda at, tap: grid.value(at, tap) * grid.weight(at, tap)
    )


@lowers("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(
    ctx: Context, grad: Value, x: Value, points: Value, mode: int, padding: int, aligned: bool, wanted: Any
) -> tuple[Value, Value]:
    grid, split = _Grid(ctx, x, points, mode, padding, aligned), grad.ndim
    image_grad = ctx.update(
        ctx.full(x.shape, 0, x.dtype.widened),
        (*grad.shape, *grid.counts),
        lambda at: grid.source(at[:split], at[split:]),
        lambda at: grad.wide(at[:split]) * grid.weight(at[:split], at[split:]),
        "add",
        lambda at: grid.exists(at[:split], at[split:]),
    )

    def along(dim: int) -> Value:
        def term(at: At, tap: At) -> Scalar:
            return grid.value(at, tap) * grid.weight(at, tap, slope_of=dim)

        slopes = over_window(ctx, "add", grad.shape, grid.counts, term)
        return ctx.reduce("add", grad.shape, [1], lambda at: slopes[at] * grad.wide(at), keep=False)

    parts = [along(dim) for dim in reversed(range(grid.rank))]
    return image_grad, ctx.map(points.shape, lambda at: _pick(at[-1], [part[at[:-1]] for part in parts]))


# Antialiased resizing, a dimension at a time.


@dataclass(frozen=True)
class _Filter:
    reach: int
    shape: Callable[[Scalar], Scalar]


_TRIANGLE = _Filter(1, lambda x: select(x < 1, 1 - x, 0))
_KEYS = _Filter(2, lambda x: select(x < 1, _cubic(x, -0.5, True)[0], select(x < 2, _cubic(x, -0.5, False)[0], 0)))


def _filter_taps(
    ctx: Context, kind: _Filter, size: Index, count: Index, aligned: bool, factor: float | None, skips: bool
) -> tuple[Value, Value]:
    """For each of `count` results and each tap, the element read (or -1) and its weight.

    `skips` says that a factor has no effect if it leaves the size as it was, as in eager's forward on the CPU.
    """
    wide = ctx.out.dtype.widened
    old, new = (size - 1, count - 1) if aligned else (size, count)
    step = select(holds(new - 1), element(old, (), wide) / element(new, (), wide), 0)
    longest = maximum(ceildiv(old, maximum(new, 1)), 1)
    if factor and not aligned:
        step, longest = const(1 / factor, wide), max(math.ceil(1 / factor), 1)
        step = select(holds(size - count, count - size), 1, step) if skips else step
    stretch = apply("max", step, 1)
    shape = count, 2 * kind.reach * longest + 1

    def centre(at: At) -> Scalar:
        return step * (position(at[0]).to(wide) + 0.5)

    def place(at: At) -> Scalar:
        first, end = ((centre(at) + stretch * reach + 0.5).to(DType.I64) for reach in (-kind.reach, kind.reach))
        found = apply("max", first, 0) + position(at[1])
        return select(found < apply("min", end, position(size)), found, -1)

    places = ctx.map(shape, place)

    def weight(at: At) -> Scalar:
        return select(places[at] < 0, 0, kind.shape(apply("abs", (places[at].to(wide) - centre(at) + 0.5) / stretch)))

    total = ctx.reduce("add", shape, [1], weight)
    return places, ctx.map(shape, lambda at: weight(at) / select(total.at(at).eq(0), 1, total.at(at)))


def _filter_window(kind: _Filter, size: Index, count: Index, aligned: bool, factor: float | None) -> Index:
    """The most results that read one element. The filter is as wide as so many of them, or of the elements if more."""
    most = math.ceil(factor) if factor and not aligned else ceildiv(count - aligned, maximum(size - aligned, 1))
    return 2 * kind.reach * maximum(most, 1) + 2


def _resized(ctx: Context, x: Value, dim: int, places: Value, weights: Value) -> Value:
    def term(at: At, tap: At) -> Scalar:
        place, weight = places[at[dim], tap[0]], weights[at[dim], tap[0]]
        return guard(place >= 0, x[replaced(at, dim, place)].to(weight.dtype) * weight, 0)

    return over_window(ctx, "add", replaced(x.shape, dim, places.shape[0]), places.shape[1:], term)


def _antialiased(kind: _Filter, backward: bool, ctx: Context, x: Value, *settings: Any) -> Value:
    aligned, *factors = [*settings[1 + backward :], None, None]
    if not x.dtype.is_float or any(isinstance(factor, Scalar) for factor in factors):
        return NotImplemented
    before, after = (ctx.out.shape, x.shape) if backward else (x.shape, ctx.out.shape)
    skips = ctx.device == "cpu" and not backward
    for dim in (3, 2):
        if before[dim] != after[dim] or factors[dim - 2]:
            taps = _filter_taps(ctx, kind, before[dim], after[dim], bool(aligned), factors[dim - 2], skips)
            if backward:
                window = _filter_window(kind, before[dim], after[dim], bool(aligned), factors[dim - 2])
                x = gathered_gradient(ctx, x, [Readers(ctx, dim, before[dim], *taps, window)])
            else:
                x = _resized(ctx, x, dim, *taps)
    return x


for _name, _kind in {"bilinear": _TRIANGLE, "bicubic": _KEYS}.items():
    lowers(f"_upsample_{_name}2d_aa.default")(functools.partial(_antialiased, _kind, False))
    lowers(f"_upsample_{_name}2d_aa_backward")(functools.partial(_antialiased, _kind, True))
