"""`interpolate` as gathers and sums that agree with eager's kernels. Nothing here adds a guard.

PyTorch's own decompositions turn infinities into NaN, round uint8 differently, and pick different neighbours.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from castiron.compat.operators import argument_names, find_operator
from castiron.compat.resize_gradient import Taps, with_gathered_gradient
from castiron.compat.tracing import run_on_dummies
from castiron.compat.workarounds import release

_KEYS = -0.75  # the parameter of the cubic kernel
_EXACT_PLACES = 1 << 20  # up to here, float32 rounds a scaled place by much less than one step
_Neighbours = list[tuple[Tensor, Tensor]]  # for each tap, where each result reads and with what weight


class _Side:
    """One dimension of a resize."""

    def __init__(self, x: Tensor, dim: int, count: Any, factor: float | None) -> None:
        self.dim, self.size, self.count, self.factor = dim, x.shape[dim], count, factor or None
        self.old, self.new = (x.new_full((), size, dtype=torch.int64) for size in (x.shape[dim], count))
        self.places = torch.arange(count, device=x.device)
        self._after = x.ndim - 1 - dim

    def step(self, dtype: torch.dtype, aligned: bool = False) -> Tensor:
        if aligned:
            return torch.where(self.new > 1, (self.old - 1).to(dtype) / (self.new - 1).clamp(min=1).to(dtype), 0)
        if self.factor:
            return self.old.new_full((), 1 / self.factor, dtype=dtype)
        return self.old.to(dtype) / self.new.to(dtype)

    def centres(self, dtype: torch.dtype, fused: Tensor | None = None) -> Tensor:
        """Eager mostly rounds these once, by a fused multiply-add, and that decides which neighbours a tie has."""
        once = (self.step(dtype).double() * (self.places.double() + 0.5) - 0.5).to(dtype)
        return once if fused is None else once.where(fused, self.step(dtype) * (self.places.to(dtype) + 0.5) - 0.5)

    @property
    def times(self) -> int:
        """The factor, if it is known to be a whole number, and otherwise 0."""
        is_static = isinstance(self.size, int) and isinstance(self.count, int)
        times = self.factor or (self.count / max(self.size, 1) if is_static else 0)
        return int(times) if times == int(times) and statically_known_true(self.size * int(times) == self.count) else 0

    @property
    def repeats(self) -> int:
        """`times`, if eager's rounding never makes the nearest element another than `place // times`."""
        if (times := self.times) & (times - 1) == 0:
            return times
        if not isinstance(self.count, int) or self.count > _EXACT_PLACES:
            return 0
        firsts = np.arange(0, self.count, times, dtype=np.float32)
        return times if np.all(firsts * np.float32(1 / times) >= np.arange(self.size)) else 0

    def window(self, taps: int, aligned: bool) -> Any:
        """The most results that read one element, with one to spare at each end for rounding."""
        if self.factor and not aligned:
            return math.ceil(taps * self.factor) + 2
        old, new = torch.sym_max(self.size - int(aligned), 1), self.count - int(aligned)
        return (taps * new + old - 1) // old + 2

    def inside(self, places: Tensor) -> Tensor:
        return places.minimum(self.old - 1).clamp(min=0)

    def along(self, values: Tensor) -> Tensor:
        return values[(slice(None), *[None] * self._after)]


def _gathered(x: Tensor, sides: Sequence[_Side], places: Sequence[Tensor]) -> Tensor:
    indices = [side.along(each) for side, each in zip(sides, places, strict=True)]
    gathered: Tensor = torch.ops.aten._unsafe_index(x, [None, None, *indices])
    return gathered


def _is_vectorized(x: Tensor, sides: Sequence[_Side]) -> Tensor:
    """Whether eager takes the CPU's kernel for channels last, which finds its neighbours otherwise."""
    is_last = x.ndim > 3 and suggest_memory_format(x) is not torch.contiguous_format
    has_many = sides[0].old.new_full((), x.shape[1] if is_last else 0) > 3
    return has_many | (sides[0].new + sides[1].new <= 128) if x.ndim == 4 else has_many


def _nearest_places(x: Tensor, sides: Sequence[_Side], exact: bool) -> list[Tensor]:
    def source(side: _Side) -> Tensor:
        at, step = side.places.float(), side.step(torch.float32)
        plain = ((at + 0.5 * exact) * step).long()
        if not x.is_cpu:
            return torch.where(side.old == side.new, side.places, plain) if x.ndim == 4 else plain
        wide = torch.promote_types(x.dtype, torch.float32)
        if exact:
            general = side.centres(wide).clamp(min=0).double() + 0.5
        else:
            general = at.to(wide) * side.step(wide)
            plain = torch.where(side.new == 2 * side.old, side.places >> 1, plain)
            plain = torch.where(side.new == side.old, side.places, plain)
        return torch.where(_is_vectorized(x, sides), plain, general.float().long())

    return [side.places // side.repeats if side.repeats else side.inside(source(side)) for side in sides]


def _nearest(x: Tensor, sides: Sequence[_Side], aligned: bool, exact: bool) -> Tensor:
    if not all(side.repeats for side in sides):
        return _gathered(x, sides, _nearest_places(x, sides, exact))
    # As views, which become plain index arithmetic.
    pairs = [n for side in sides for n in (side.size, side.repeats)]
    spread = x[(..., *(slice(None), None) * len(sides))].expand(*x.shape[:2], *pairs)
    return spread.clone(memory_format=torch.contiguous_format).view(*x.shape[:2], *(side.count for side in sides))


def _nearest_taps(x: Tensor, sides: Sequence[_Side], aligned: bool, exact: bool) -> list[Taps]:
    wide = torch.promote_types(x.dtype, torch.float32)
    return [
        Taps(at[:, None], at.new_ones(side.count, 1, dtype=wide), side.repeats or side.window(1, False), side.repeats)
        for side, at in zip(sides, _nearest_places(x, sides, exact), strict=True)
    ]


def _taps(side: _Side, dtype: torch.dtype, aligned: bool, cubic: bool, fused: Tensor | None = None) -> _Neighbours:
    centre = side.step(dtype, aligned) * side.places.to(dtype) if aligned else side.centres(dtype, fused)
    left = (centre if cubic else centre.clamp(min=0)).floor().long().minimum(side.old - 1)
    t = (centre - left).clamp(0, 1)
    if not cubic:
        return [(side.inside(left), 1 - t), (side.inside(left + 1), t)]
    near = [((_KEYS + 2) * x - (_KEYS + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [((_KEYS * x - 5 * _KEYS) * x + 8 * _KEYS) * x - 4 * _KEYS for x in (t + 1, 2 - t)]
    return [(side.inside(left + n), weight) for n, weight in enumerate((far[0], *near, far[1]), -1)]


def _unless(same: Tensor, side: _Side, taps: _Neighbours) -> _Neighbours:
    """Where `same` holds, every tap reads the result's own place, and only the first counts."""
    return [(side.places.where(same, at), torch.where(same, float(n == 0), y)) for n, (at, y) in enumerate(taps)]


def _neighbours(x: Tensor, sides: Sequence[_Side], aligned: bool, cubic: bool) -> list[_Neighbours]:
    fused = _is_vectorized(x, sides) if x.is_cpu and not cubic and release() >= (2, 15) else None
    taps = [_taps(side, torch.promote_types(x.dtype, torch.float32), aligned, cubic, fused) for side in sides]
    if x.is_cpu and not cubic:  # a side that keeps its size reads each element twice, whatever its factor
        return [_unless(side.old == side.new, side, each) for side, each in zip(sides, taps, strict=True)]
    return taps


def _copies(x: Tensor, sides: Sequence[_Side]) -> Tensor | None:
    """Whether eager just copies, as a GPU does if all sides keep their sizes. It is None if that can't be."""
    if x.is_cpu or any(statically_known_true(side.count != side.size) for side in sides):
        return None
    return functools.reduce(torch.logical_and, (side.old == side.new for side in sides))


def _blended(x: Tensor, sides: Sequence[_Side], aligned: bool, cubic: bool) -> Tensor:
    if x.dtype is torch.uint8:
        return functools.reduce(lambda y, side: _bytes_blended(y, side, aligned, cubic), reversed(sides), x)
    source, taps = x.to(torch.promote_types(x.dtype, torch.float32)), _neighbours(x, sides, aligned, cubic)

    def total(places: Sequence[Tensor]) -> Tensor:
        if (n := len(places)) == len(sides):
            return _gathered(source, sides, places)
        return functools.reduce(torch.add, (total([*places, at]) * sides[n].along(weight) for at, weight in taps[n]))

    result = total([])
    if (same := _copies(x, sides)) is not None:
        result = _gathered(source, sides, [side.inside(side.places) for side in sides]).where(same, result)
    return result.to(x.dtype)


def _blended_taps(x: Tensor, sides: Sequence[_Side], aligned: bool, cubic: bool) -> list[Taps]:
    same, found = _copies(x, sides), []
    for side, taps in zip(sides, _neighbours(x, sides, aligned, cubic), strict=True):
        places, weights = zip(*(taps if same is None else _unless(same, side, taps)), strict=True)
        if not cubic:  # a tap with no weight would widen the window of the second element
            places = places[0], places[1].where(weights[1] != 0, places[0])
        # An element reaches half a step less than half its taps beyond its own results, on either side.
        times = 0 if aligned else side.times
        window = times + (times * (len(taps) - 1) + 1) // 2 * 2 if times else side.window(len(taps), aligned)
        found.append(Taps(torch.stack(places, 1), torch.stack(weights, 1), window, times))
    return found


def _bytes_blended(x: Tensor, side: _Side, aligned: bool, cubic: bool) -> Tensor:
    """Interpolates uint8 in fixed point, with int16 weights. Weights of the same source element are summed first."""
    if x.ndim != 4:
        raise NotImplementedError("it blends bytes as eager does only in two dimensions")
    places, weights = (torch.stack(each) for each in zip(*_taps(side, torch.float64, aligned, cubic), strict=True))
    same = places[:, None] == places
    is_first = ~same.permute(2, 0, 1).tril(-1).any(2).T
    weights = torch.where(is_first, (same * weights).sum(1), 0)
    bits = ((0.5 + weights.amax() * 2.0 ** torch.arange(1, 23, device=x.device)).long() < 1 << 15).sum().int()
    whole = (weights * (1 << bits) + 0.5 * weights.sign()).int()
    terms = (x.index_select(side.dim, at).int() * side.along(weight) for at, weight in zip(places, whole, strict=True))
    blended = (functools.reduce(torch.add, terms, 1 << (bits - 1)) >> bits).clamp(0, 255).to(x.dtype)
    return x.index_select(side.dim, side.inside(side.places)).where(side.old == side.new, blended)


@dataclass(frozen=True)
class _Method:
    resize: Callable[..., Tensor]
    taps: Callable[..., list[Taps]]
    variant: bool = False  # the last argument of both: exact, or cubic


def _layout(op: Any, x: Tensor) -> torch.memory_format:
    """From 2.16 on, eager blends one image of bytes as channels last whatever its batch stride."""
    blends_bytes = x.dtype is torch.uint8 and x.is_cpu and "nearest" not in op.name()
    if blends_bytes and statically_known_true(x.shape[0] == 1) and release() >= (2, 16):
        x = x[0].movedim(0, -1)[None].movedim(-1, 1)
    layout: torch.memory_format = suggest_memory_format(x)
    return layout


def _resize(op: Any, method: _Method, x: Tensor, sizes: Any, *rest: Any, **named: Any) -> Tensor:
    names = argument_names(op)[2:]
    given: dict[Any, Any] = dict.fromkeys(names) | dict(zip(names, rest, strict=False)) | named
    aligned = given.pop("align_corners", False)
    if not x.is_floating_point():  # for eager's error
        run_on_dummies(op, [x, sizes, *rest], named)
    # A factor that doesn't give the size can leave any number of results at the last element.
    is_bounded = "scale_factors" in given or all(factor is None for factor in given.values())
    if "scale_factors" in given:
        sizes = upsample_compute_output_size(x.shape, sizes, given["scale_factors"])
        given = dict(enumerate(given["scale_factors"] or [None] * len(sizes)))

    def sides() -> list[_Side]:
        """The backward makes its own, so that no tensor is saved for it."""
        return [_Side(x, dim, *pair) for dim, pair in enumerate(zip(sizes, given.values(), strict=True), 2)]

    def resize() -> Tensor:
        return method.resize(x, sides(), aligned, method.variant).clone(memory_format=_layout(op, x))

    if not is_bounded:
        return resize()
    return with_gathered_gradient(x, resize, lambda: method.taps(x, sides(), aligned, method.variant))


_METHODS = {
    **{f"upsample_nearest{rank}d": _Method(_nearest, _nearest_taps) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": _Method(_nearest, _nearest_taps, True) for rank in (1, 2, 3)},
    **dict.fromkeys(
        ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _Method(_blended, _blended_taps)
    ),
    "upsample_bicubic2d": _Method(_blended, _blended_taps, True),
}
RESIZES: dict[Any, Callable[..., Tensor]] = {
    (op := find_operator(f"aten.{name}.{overload}")): functools.partial(_resize, op, method)
    for name, method in _METHODS.items()
    for overload in ("default", "vec")
}
