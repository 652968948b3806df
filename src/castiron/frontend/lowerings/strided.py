"""as_strided, which looks at memory as eager would have laid it out."""

from collections.abc import Callable, Sequence
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lowerings.concat_pad import inside
from castiron.frontend.lowerings.views import permuted, reinterpreted, reshaped, with_copies
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Value
from castiron.ir.index import Index, estimate, nonnegative
from castiron.ir.layout import is_dense, offset, span, stride_order
from castiron.ir.scalar import Scalar, position


def _may_overlap(shape: Sequence[Index], strides: Sequence[Index]) -> bool:
    reach: Index = 0
    for dim in reversed(stride_order(strides)):
        if shape[dim] != 1 and (strides[dim] == 0 or not nonnegative(strides[dim] - 1 - reach)):
            return True
        reach = reach + (shape[dim] - 1) * strides[dim]
    return False


def _written(ctx: Context, memory: Value, x: Value, strides: Sequence[Index], start: Index) -> Value:
    """`memory` with x stored in it. What would fall outside is left out."""
    size, overlaps = memory.shape[0], _may_overlap(x.shape, strides)
    fits = nonnegative(start) and nonnegative(size - start - span(x.shape, strides))

    def target(at: At) -> list[Index | Scalar]:
        place = start + offset(at, strides)
        return [position(place) if overlaps else place]  # only a Scalar target may name one place twice

    mask: Callable[[At], Scalar] | None = None if fits else lambda at: inside([start + offset(at, strides)], [size])
    return ctx.update(memory, x.shape, target, x.__getitem__, mask=mask)


def _memory(ctx: Context, x: Value) -> Value:
    """The memory that x shares, as one row of its dtype, from the first element of its owner."""
    owner = x.owner
    strides = owner.eager.node_strides
    stored = Value(ctx.lowerer.with_sign_bits(owner.node, owner.eager))
    if is_dense(owner.shape, strides):
        row = reshaped(ctx, permuted(ctx, stored, stride_order(strides)), [owner.node.numel])
    else:
        row = _written(ctx, ctx.full([span(owner.shape, strides)], 0, owner.dtype), stored, strides, 0)
    return reinterpreted(ctx, row, x.dtype)


def _window(ctx: Context, x: Value, strides: Sequence[Index], start: Index | None) -> tuple[Sequence[Index], Index]:
    """Strides and a start in `_memory`."""
    moved = 0 if start is None else start - ctx.sizes.index(x.eager.fake.storage_offset())
    if x.eager.is_complex:
        strides, moved = [*(2 * stride for stride in strides), 1], 2 * moved
    return strides, ctx.lowerer.start_of(x) + moved


@lowers(with_copies("as_strided"), "prims::as_strided", raw=True)
def as_strided(ctx: Context, x: Value, sizes: Sequence[Index], steps: Sequence[Index], start: Any = None) -> Value:
    shape, owner = ctx.out.node_shape, x.owner
    if 0 in shape:
        return ctx.empty(shape, x.dtype)
    memory = _memory(ctx, x)
    strides, first = _window(ctx, x, steps, start)
    margins = first, memory.shape[0] - first - span(shape, strides)
    within = is_dense(owner.shape, owner.eager.node_strides) and all(estimate(margin) >= 0 for margin in margins)
    if not within and owner in ctx.lowerer.inputs and owner.eager.fake.dtype is x.eager.fake.dtype:
        # The window may take in parts of the caller's memory that aren't elements of the argument.
        start = start if start is not None or x is owner else ctx.sizes.index(x.eager.fake.storage_offset())
        return call_eager(ctx, (owner, sizes, steps, start), {})
    for margin in margins:
        ctx.require(margin, "as_strided reaches outside its tensor")
    window = ctx.map(shape, lambda at: memory[[first + offset(at, strides)]])
    return Value(ctx.lowerer.with_sign_bits(window.node, x.eager))


@lowers("as_strided_scatter prims::as_strided_scatter", raw=True)
def as_strided_scatter(ctx: Context, x: Value, part: Value, sizes: Any, steps: Any, start: Any = None) -> Value:
    if 0 in part.shape or 0 in x.shape:
        return x
    room, reach = x.eager.fake.untyped_storage().nbytes() // x.eager.fake.itemsize, (start or 0) + span(sizes, steps)
    if isinstance(room, int) and isinstance(reach, int) and reach > room:
        raise InvalidArguments
    written = _written(ctx, _memory(ctx, x), ctx.here(part), *_window(ctx, x, steps, start))
    return ctx.map(x.shape, lambda at: written[[ctx.lowerer.start_of(x) + offset(at, x.eager.node_strides)]])
