"""Tensors that are put together from parts of others: joining, padding, repeating and writing into slices."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.lowerings import views
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element, inserted, replaced
from castiron.ir.graph import Contract, Map, Node, Reduce, Scan, Sort
from castiron.ir.index import Index, maximum, minimum, product, total
from castiron.ir.scalar import Scalar, guard, holds

aten = torch.ops.aten
_MOST_GUARDED_PARTS = 8  # beyond this, choosing a part for each element costs more than writing the parts in turn
_READ_FROM_MEMORY = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default)


def _written(ctx: Context, base: Value, part: Value, dim: int, start: Index, step: Index = 1) -> Value:
    return ctx.update(base, part.shape, lambda at: replaced(at, dim, start + at[dim] * step), part.__getitem__)


def _producers(part: Value) -> list[Node]:
    """The matmuls, reductions, scans and sorts whose kernels can also compute this tensor."""
    found, pending = {part.node: None}, [part.node]
    for node in pending:
        fresh = [source for source in node.sources if source not in found] if isinstance(node, Map) else []
        found |= dict.fromkeys(fresh)
        pending += fresh
    kernels = [node for node in found if isinstance(node, Contract | Reduce | Scan | Sort)]
    return [node for node in kernels if part.node.numel in (node.numel, product(node.space))]


def _producers_write(ctx: Context, parts: Sequence[Value], dim: int) -> bool:
    """Whether a concatenation that must be stored anyway takes fewer launches if each producer writes its own slice."""
    if not all(user.op == "output" or user.target in _READ_FROM_MEMORY for user in ctx.node.users):
        return False
    producers = list(map(_producers, parts))
    makers = [node for found in producers for node in found]
    shares_rows = 0 < dim == len(ctx.out.shape) - 1 and not any(isinstance(node, Contract) for node in makers)
    apart = len(set(makers)) == len(makers)
    return len(parts) > 1 and apart and not shares_rows and sum(not found for found in producers) <= 1


def joined(ctx: Context, parts: Sequence[Value], dim: int) -> Value:
    out = ctx.out
    parts = [part for part in parts if 0 not in part.shape]
    starts = [total(part.shape[dim] for part in parts[:n]) for n in range(len(parts))]
    if not 0 < len(parts) <= _MOST_GUARDED_PARTS or _producers_write(ctx, parts, dim):
        whole = ctx.empty(out.shape, out.dtype)
        for part, start in zip(parts, starts, strict=True):
            whole = _written(ctx, whole, part, dim, start)
        return whole

    def body(at: At) -> Scalar:
        loads = [
            part[replaced(at, dim, 0 if part.shape[dim] == 1 else at[dim] - start)].to(out.dtype)
            for part, start in zip(parts, starts, strict=True)
        ]
        chosen = loads[-1]
        for value, end in zip(loads[-2::-1], starts[:0:-1], strict=True):
            chosen = guard(holds(end - 1 - at[dim]), value, chosen)
        return chosen

    return ctx.result(body)


@lowers("cat prims::cat")
def cat(ctx: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    return joined(ctx, parts, dim % len(ctx.out.shape))


@lowers("stack")
def stack(ctx: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    dim %= len(ctx.out.shape)
    return joined(ctx, [views.reshaped(ctx, part, inserted(part.shape, dim, 1)) for part in parts], dim)


def inside(at: At, shape: Sequence[Index]) -> Scalar:
    return holds(*(margin for index, size in zip(at, shape, strict=True) for margin in (index, size - 1 - index)))


def _unpadded(at: At, padding: Sequence[Index]) -> list[Index]:
    """PyTorch lists the padding before and after the last dimension first."""
    before = [*padding[::2], *[0] * len(at)]
    return [index - before[len(at) - 1 - dim] for dim, index in enumerate(at)]


@lowers("constant_pad_nd")
def constant_pad(ctx: Context, x: Value, padding: Sequence[Index], value: Operand = 0) -> Value:
    if 0 in x.shape:
        return ctx.full(ctx.out.shape, value, x.dtype)

    def body(at: At) -> Scalar:
        source = _unpadded(at, padding)
        return guard(inside(source, x.shape), x[source], element(value, (), x.dtype))

    return ctx.result(body)


def _reflected(index: Index, size: Index) -> Index:
    ahead = maximum(index, -index)
    return minimum(ahead, 2 * (size - 1) - ahead)


def _clamped(index: Index, size: Index) -> Index:
    return minimum(maximum(index, 0), size - 1)


def _edge_source(edge: Any, at: At, padding: Sequence[Index], shape: Sequence[Index]) -> list[Index]:
    kept = len(at) - len(padding) // 2
    return [*at[:kept], *map(edge, _unpadded(at, padding)[kept:], shape[kept:])]


def _edge_pad(edge: Any, ctx: Context, x: Value, padding: Sequence[Index]) -> Value:
    return ctx.result(lambda at: x[_edge_source(edge, at, padding, x.shape)])


def _edge_pad_backward(edge: Any, ctx: Context, grad: Value, x: Value, padding: Sequence[Index]) -> Value:
    """A dimension at a time, each element gathers from the places that were filled from it."""
    for n in range(len(padding) // 2):
        dim = x.ndim - 1 - n
        gather = _mirror_sum if edge is _reflected else _edge_sum
        grad = gather(ctx, grad, dim, x.shape[dim], padding[2 * n], padding[2 * n + 1])
    return grad


def _or_zero(x: Value, at: At, dim: int, index: Index, *conditions: Index) -> Scalar:
    value = x[replaced(at, dim, index)].to(x.dtype.widened)
    return guard(holds(index, x.shape[dim] - 1 - index, *conditions), value, 0)


def _mirror_sum(ctx: Context, grad: Value, dim: int, size: Index, before: Index, after: Index) -> Value:
    def body(at: At) -> Scalar:
        i = at[dim]
        mirrored = _or_zero(grad, at, dim, before - i, i - 1)
        return (
            _or_zero(grad, at, dim, before + i)
            + mirrored
            + _or_zero(grad, at, dim, before + 2 * (size - 1) - i, size - 2 - i)
        )

    return ctx.map(replaced(grad.shape, dim, size), body)


def _edge_sum(ctx: Context, grad: Value, dim: int, size: Index, before: Index, after: Index) -> Value:
    def margin(start: Index, count: Index) -> Value:
        shape = replaced(grad.shape, dim, maximum(count, 0))
        return ctx.reduce("add", shape, [dim], lambda at: _or_zero(grad, at, dim, start + at[dim]))

    first, last = margin(0, before), margin(before + size, after)

    def body(at: At) -> Scalar:
        ends = guard(holds(-at[dim]), first.at(at), 0) + guard(holds(at[dim] + 1 - size), last.at(at), 0)
        return _or_zero(grad, at, dim, before + at[dim]) + ends

    return ctx.map(replaced(grad.shape, dim, size), body)


for _kind, _edge in {"reflection": _reflected, "replication": _clamped}.items():
    lowers(*(f"{_kind}_pad{n}d" for n in (1, 2, 3)))(functools.partial(_edge_pad, _edge))
    lowers(*(f"{_kind}_pad{n}d_backward" for n in (1, 2, 3)))(functools.partial(_edge_pad_backward, _edge))


@lowers("flip prims::rev")
def flip(ctx: Context, x: Value, dims: Sequence[int]) -> Value:
    flipped = {x.dim(dim) for dim in dims}
    return ctx.result(lambda at: x[[x.shape[dim] - 1 - i if dim in flipped else i for dim, i in enumerate(at)]])


@lowers("roll")
def roll(ctx: Context, x: Value, shifts: Sequence[Index], dims: Sequence[int] = ()) -> Value:
    if not dims or not x.shape:
        x, dims = views.reshaped(ctx, x, [x.node.numel]), [0]

    def body(at: At) -> Scalar:
        source = list(at)
        for shift, dim in zip(shifts, dims, strict=True):
            source[dim] = (source[dim] - shift) % x.shape[dim]
        return x[source]

    return views.reshaped(ctx, ctx.map(x.shape, body), ctx.out.shape)


@lowers("repeat")
def repeat(ctx: Context, x: Value, repeats: Sequence[Index]) -> Value:
    return ctx.result(lambda at: x[[i % size for i, size in zip(at[len(at) - x.ndim :], x.shape, strict=True)]])


# Writing into part of a tensor.


@lowers("slice_scatter")
def slice_scatter(
    ctx: Context, x: Value, part: Value, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1
) -> Value:
    dim = x.dim(dim)
    start = views.slice_start(start, x.shape[dim])
    ctx.require_shape(part.shape, replaced(x.shape, dim, views.slice_length(start, end, step, x.shape[dim])))
    return part if part.shape == x.shape else _written(ctx, x, part, dim, start, step)


@lowers("select_scatter")
def select_scatter(ctx: Context, x: Value, part: Value, dim: int, index: Index) -> Value:
    dim = x.dim(dim)
    index = views.checked_position(ctx, index, x.shape[dim])
    ctx.require_shape(part.shape, replaced(x.shape, dim))
    return ctx.update(x, part.shape, lambda at: inserted(at, dim, index), part.__getitem__)


@lowers("diagonal_scatter")
def diagonal_scatter(ctx: Context, x: Value, part: Value, shift: Index = 0, first: int = 0, second: int = 1) -> Value:
    first, second = x.dim(first), x.dim(second)
    length = maximum(minimum(x.shape[first] + minimum(shift, 0), x.shape[second] - maximum(shift, 0)), 0)
    ctx.require_shape(part.shape, [*(size for dim, size in enumerate(x.shape) if dim not in (first, second)), length])
    return ctx.update(x, part.shape, lambda at: views.on_diagonal(at, shift, first, second), part.at)


@lowers("slice_backward")
def slice_backward(ctx: Context, grad: Value, shape: Any, dim: int, start: Index, end: Index, step: Index) -> Value:
    if 0 in grad.shape:
        return ctx.full(ctx.out.shape, 0, grad.dtype)
    dim = grad.dim(dim)

    def body(at: At) -> Scalar:
        ahead = at[dim] - views.slice_start(start, ctx.out.shape[dim])
        taken = holds(ahead, (grad.shape[dim] - 1) * step - ahead, -(ahead % step))
        return guard(taken, grad[replaced(at, dim, ahead // step)], 0)

    return ctx.result(body)


@lowers("select_backward")
def select_backward(ctx: Context, grad: Value, shape: Any, dim: int, index: Index) -> Value:
    dim %= grad.ndim + 1
    index = views.from_end(index, ctx.out.shape[dim])
    return ctx.result(lambda at: guard(holds(at[dim] - index, index - at[dim]), grad[replaced(at, dim)], 0))


@lowers("diagonal_backward")
def diagonal_backward(ctx: Context, grad: Value, shape: Any, shift: Index, first: int, second: int) -> Value:
    return diagonal_scatter(ctx, ctx.full(ctx.out.shape, 0, grad.dtype), grad, shift, first, second)


@lowers("unfold_backward")
def unfold_backward(ctx: Context, grad: Value, shape: Any, dim: int, size: Index, step: Index) -> Value:
    if not ctx.out.shape or 0 in grad.shape:
        return ctx.reduce("add", grad.shape, range(grad.ndim), grad.wide, keep=False)
    dim %= grad.ndim - 1

    def body(at: At) -> Scalar:
        window, within = at[dim] // step - at[-1], at[dim] % step + at[-1] * step
        value = grad[(*replaced(at[:-1], dim, window), within)].to(grad.dtype.widened)
        return guard(inside((window, within), (grad.shape[dim], size)), value, 0)

    return ctx.reduce("add", (*ctx.out.shape, (size + step - 1) // step), [grad.ndim - 1], body, keep=False)


@lowers("pixel_shuffle")
def pixel_shuffle(ctx: Context, x: Value, n: int) -> Value:
    def body(at: At) -> Scalar:
        *batch, channel, row, column = at
        return x[(*batch, (channel * n + row % n) * n + column % n, row // n, column // n)]

    return ctx.result(body)


@lowers("pixel_unshuffle")
def pixel_unshuffle(ctx: Context, x: Value, n: int) -> Value:
    def body(at: At) -> Scalar:
        *batch, channel, row, column = at
        return x[(*batch, channel // (n * n), row * n + channel // n % n, column * n + channel % n)]

    return ctx.result(body)


@lowers("channel_shuffle")
def channel_shuffle(ctx: Context, x: Value, groups: Index) -> Value:
    return ctx.result(lambda at: x[replaced(at, 1, at[1] % groups * (x.shape[1] // groups) + at[1] // groups)])
