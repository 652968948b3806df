"""Convolutions in any number of dimensions. They read and write with the channels innermost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lowerings.concat_pad import inside
from castiron.frontend.lowerings.matmul import contract
from castiron.frontend.lowerings.pooling import over_window
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, map_leaves
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, fields_of
from castiron.ir.index import Index, ceildiv
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.matmul import Convolution
from castiron.ir.scalar import Scalar, guard, holds

_HALVES = (DType.F16, DType.BF16)


@dataclass(frozen=True)
class Axis:
    """One spatial dimension of a convolution."""

    stride: Index
    padding: Index
    dilation: Index


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _arranged(ctx: Context, shape: Shape, order: Sequence[int], body: Callable[[Shape], Scalar]) -> Value:
    element = body(axes(shape))
    return Value(ctx.builder.add(LayoutConstraint(shape, element.dtype, ctx.device, element, tuple(order))))


def _with_channels_last(ctx: Context, x: Value) -> Value:
    order = channels_last(x.ndim)
    meta = x.meta and replace(x.meta, strides=dense_strides(x.shape, order))
    return Value(_arranged(ctx, x.shape, order, x.__getitem__).node, meta)


def _for_the_tuner(ctx: Context, total: Value, window: Sequence[Axis]) -> Value:
    """The same convolution, marked so that the library's kernel is a candidate for the tuner."""
    geometry = tuple(zip(*((axis.stride, axis.padding, axis.dilation) for axis in window), strict=True))
    plain = all(isinstance(number, int) and number >= 0 for numbers in geometry for number in numbers)
    if not isinstance(total.node, Contract) or total.node.left.dtype not in _HALVES or not plain:
        return total
    return Value(ctx.builder.add(Convolution(*fields_of(total.node).values(), *geometry)))


def _convolve(ctx: Context, x: Value, weight: Value, groups: Index, sizes: Shape, window: Sequence[Axis]) -> Value:
    """The sums, as [batch, group, channel of the group, *sizes]."""
    outputs, inputs, *taps = weight.shape
    x, share = _with_channels_last(ctx, x), outputs // groups
    shape = (x.shape[0], groups, share, *sizes)

    def pixel(at: At, k: At) -> Scalar:
        places = [o * axis.stride + tap * axis.dilation - axis.padding for o, tap, axis in zip(at[3:], k, window)]  # noqa: B905
        return guard(inside(places, x.shape[2:]), x[at[0], at[1] * inputs + k[-1], *places], 0)

    if inputs == 1 and groups != 1:  # depthwise: this is no matmul, and it vectorises across the groups
        filters = _arranged(ctx, weight.shape, (*range(1, weight.ndim), 0), weight.__getitem__)
        wide = x.dtype.widened

        def term(at: At, k: At) -> Scalar:
            return pixel((at[0], at[1] // share, 0, *at[2:]), (*k, 0)).to(wide) * filters[at[1], 0, *k].to(wide)

        sums = over_window(ctx, "add", (x.shape[0], outputs, *sizes), taps, term)
        ctx.builder.layouts[sums.node] = dense_strides(sums.shape, channels_last(x.ndim))
        return ctx.map(shape, lambda at: sums[at[0], at[1] * share + at[2], *at[3:]])

    filters = _with_channels_last(ctx, weight)
    exact = not ctx.options.tf32_convolution if x.dtype is DType.F32 and not ctx.runs_on_cpu else None

    def tap(at: At, k: At) -> Scalar:
        return filters[at[1] * share + at[2], k[-1], *k[:-1]]

    total = contract(ctx, shape, (*taps, inputs), pixel, tap, exact)
    total = _for_the_tuner(ctx, total, window)
    ctx.builder.layouts[total.node] = dense_strides(shape, (0, *range(3, len(shape)), 1, 2))
    return total


def _forward(ctx: Context, x: Value, weight: Value, groups: Index, window: Sequence[Axis]) -> Callable[[At], Scalar]:
    total = _convolve(ctx, x, weight, groups, ctx.out.shape[2:], window)
    return lambda at: total[at[0], at[1] // total.shape[2], at[1] % total.shape[2], *at[2:]]


def _transposed(ctx: Context, x: Value, weight: Value, groups: Index, window: Sequence[Axis]) -> Callable[[At], Scalar]:
    """A transposed convolution by phases: outputs a stride apart use the same taps, so each phase is a channel of a
    plain one.
    """
    inputs, share, sizes = weight.shape[0] // groups, weight.shape[1], weight.shape[2:]
    strides = [axis.stride for axis in window]
    # With a stride, a dilated filter counts as a dense one that is mostly zeros.
    spacings = [axis.dilation if axis.stride == 1 else 1 for axis in window]
    holes = [1 if axis.stride == 1 else axis.dilation for axis in window]
    taps = [ceildiv((size - 1) * hole + 1, stride) for size, hole, stride in zip(sizes, holes, strides, strict=True)]
    channels = (groups, *strides, share)
    steps = dense_strides(channels)

    def tap(at: At) -> Scalar:
        group, *phases, channel = (at[0] // step % size for step, size in zip(steps, channels, strict=True))
        real, places = holds(), []
        for n, count, stride, phase, hole, size in zip(at[2:], taps, strides, phases, holes, sizes, strict=True):
            spread = (count - 1 - n) * stride + phase
            real &= holds(-(spread % hole), size - 1 - spread // hole)
            places.append(spread // hole)
        return guard(real, weight[group * inputs + at[1], channel, *places], 0)

    filters = ctx.map((groups * steps[0], inputs, *taps), tap)
    skipped = [axis.padding // axis.stride for axis in window]
    counts = [
        (size - 1 + a.padding % a.stride) // a.stride + 1 for size, a in zip(ctx.out.shape[2:], window, strict=True)
    ]
    plain = [Axis(1, (count - 1) * gap - skip, gap) for count, gap, skip in zip(taps, spacings, skipped, strict=True)]
    total = _convolve(ctx, x, filters, groups, tuple(counts), plain)

    def result(at: At) -> Scalar:
        places = [index + axis.padding % axis.stride for index, axis in zip(at[2:], window, strict=True)]
        phase = sum(place % stride * step for place, stride, step in zip(places, strides, steps[1:], strict=False))
        blocks = [place // stride for place, stride in zip(places, strides, strict=True)]
        return total[at[0], at[1] // share, phase + at[1] % share, *blocks]

    return result


def _vendor_call(ctx: Context, fake: Any, tensors: Sequence[Value], *settings: Any) -> Any:
    """Calls the current operator in PyTorch, with channels-last operands where it has kernels for them."""
    rank = tensors[0].ndim

    def turned(result: torch.Tensor | None) -> torch.Tensor | None:
        if result is None:
            return None
        return result.new_empty([result.shape[dim] for dim in channels_last(rank)]).movedim(-1, 1)

    if rank > 3 and tensors[0].dtype is not DType.F64 and not any(0 in tensor.shape for tensor in tensors):
        fake, tensors = map_leaves(turned, fake), [_with_channels_last(ctx, tensor) for tensor in tensors]
    args = (*tensors, *settings)
    return call_eager(Context(ctx.lowerer, ctx.node, ctx.name, fake, args, {}), args, {}, "library")


def _vendor_is_faster(ctx: Context, x: Value, weight: Value, transposed: bool, groups: Index) -> bool:
    """Where it may not be, the convolution becomes a Contract, and the tuner decides."""
    if ctx.device == "cpu" or not ctx.options.libraries or not x.dtype.is_float:
        return False
    is_depthwise = weight.shape[1] == 1 and groups != 1
    return transposed or is_depthwise or x.dtype not in _HALVES


@lowers("convolution.default _convolution.default")
def convolution(ctx: Context, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Any:
    *geometry, transposed, _, groups = settings[:6]
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    ctx.require_shape((x.shape[1], weight.shape[0] % groups), (channels, 0))
    if bias is not None:
        ctx.require_shape(bias.shape, [weight.shape[1] * groups if transposed else weight.shape[0]])
    if 0 in ctx.out.shape:
        return ctx.empty(ctx.out.shape, ctx.out.dtype)
    sums: Callable[[At], Scalar]
    if 0 in x.shape:
        sums = ctx.full(ctx.out.shape, 0, x.dtype).wide
    elif _vendor_is_faster(ctx, x, weight, transposed, groups):
        result = _vendor_call(ctx, ctx.fake, (x, weight), None, *settings)  # the bias is cheaper in the next kernel
        if bias is None:
            return result
        sums = result.wide
    else:
        window = list(map(Axis, *(list(each) * (x.ndim - 2) if len(each) == 1 else each for each in geometry)))
        sums = (_transposed if transposed else _forward)(ctx, x, weight, groups, window)

    def body(at: At) -> Scalar:
        value = sums(at)
        return value if bias is None else value + bias[at[1],].to(value.dtype)

    return ctx.result(body)


@lowers("convolution_backward.default")
def convolution_backward(ctx: Context, grad: Value, x: Value, weight: Value, *settings: Any) -> Any:
    *geometry, wanted = settings
    grads = [None, None]
    if any(wanted[:2]):
        if not ctx.options.libraries:
            return NotImplemented
        fake = (*(each if asked else None for each, asked in zip(ctx.fake[:2], wanted, strict=False)), None)
        grads = _vendor_call(ctx, fake, (grad, x, weight), *geometry, [*wanted[:2], False])[:2]
    if not wanted[2]:
        return *grads, None
    return *grads, ctx.reduce("add", grad.shape, [0, *range(2, grad.ndim)], grad.wide, keep=False)
