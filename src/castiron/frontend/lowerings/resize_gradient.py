"""The gradient of a resize: each element gathers from the window of results that read it."""

import functools
from collections.abc import Sequence

from castiron.compat.resize_gradient import RESIZE_BACKWARD
from castiron.frontend.context import Context
from castiron.frontend.lowerings.concat_pad import inside
from castiron.frontend.lowerings.pooling import over_window, unrolled
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value
from castiron.ir.dtype import DType
from castiron.ir.index import Index, minimum
from castiron.ir.jagged import Search
from castiron.ir.layout import axes
from castiron.ir.scalar import Scalar, apply, guard, holds, position, select


class Readers:
    """The transpose of a resize along one dimension. The arguments are those of `compat.resize_gradient.Taps`.

    A tap at -1 reads nothing.
    """

    def __init__(
        self, ctx: Context, dim: int, size: Index, places: Value, weights: Value, window: Index, factor: int = 0
    ) -> None:
        self.dim, self.size, self._count, self._factor = dim, size, places.shape[0], factor
        self.window = window if factor else minimum(window, self._count)
        self._firsts = None if factor else self._first_readers(ctx, places)

        def weight(at: At, tap: At) -> Scalar:
            result, exists = self.reader(*at)
            return guard(exists, select(places[result, tap[0]].eq(position(at[0])), weights[result, tap[0]], 0), 0)

        only_repeats = window == factor
        self.all_read = only_repeats or (factor > 0 and factor % 2 == 0)  # the whole window reads the element
        self.weights = None if only_repeats else over_window(ctx, "add", (size, self.window), places.shape[1:], weight)

    def _first_readers(self, ctx: Context, places: Value) -> Value:
        lasts = over_window(ctx, "max", places.shape[:1], places.shape[1:], lambda at, tap: places[(*at, *tap)])
        element, result = axes([self.size, self._count])
        is_before = (lasts[[result]] >= 0) & (lasts[[result]] < position(element))
        return Value(ctx.builder.add(Search((self.size,), DType.I64, ctx.device, self._count, is_before)))

    def reader(self, element: Index, n: Index) -> tuple[Index | Scalar, Scalar]:
        """The nth result in an element's window, and whether there is one."""
        if self._firsts is None:
            result = element * self._factor + n - (self.window - self._factor) // 2
            return result, inside([result], [self._count])
        # A window that would hang over the end starts earlier, so it needs no guard.
        first = apply("min", apply("max", self._firsts[[element]], 0), position(self._count - self.window))
        return first + position(n), holds()


def gathered_gradient(ctx: Context, grad: Value, sides: Sequence[Readers]) -> Value:
    """Along some dimensions at once."""

    def term(at: At, point: At) -> Scalar:
        source: list[Index | Scalar] = list(at)
        exists, weights = holds(), []
        for side, n in zip(sides, point, strict=True):
            source[side.dim], is_inside = side.reader(at[side.dim], n)
            exists &= is_inside
            weights += [] if side.weights is None else [side.weights[at[side.dim], n]]
        value = guard(exists, grad[source].to(grad.dtype.widened), 0)
        if not weights:
            return value
        weight = functools.reduce(Scalar.__mul__, weights)
        # The gradient of a result that doesn't read the element may be infinite.
        return value * weight if all(side.all_read for side in sides) else select(weight.eq(0), 0, value * weight)

    sizes = {side.dim: side.size for side in sides}
    shape = tuple(sizes.get(dim, size) for dim, size in enumerate(grad.shape))
    return over_window(ctx, "add", shape, [side.window for side in sides], term)


@lowers(RESIZE_BACKWARD)
def resize_backward(
    ctx: Context,
    grad: Value,
    sizes: Sequence[Index],
    places: Sequence[Value],
    weights: Sequence[Value],
    windows: Sequence[Index],
    factors: Sequence[int],
) -> Value:
    if 0 in (*grad.shape, *sizes):
        return ctx.full(ctx.out.shape, 0, grad.dtype)
    each = zip(sizes, places, weights, windows, factors, strict=True)
    sides = [Readers(ctx, dim, *settings) for dim, settings in enumerate(each, 2)]
    if unrolled([side.window for side in sides]):
        return gathered_gradient(ctx, grad, sides)
    return functools.reduce(lambda partial, side: gathered_gradient(ctx, partial, [side]), sides, grad)
