"""The nodes of a convolution, of its input gradient and of its weight gradient. All have the channels innermost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from castiron.frontend.context import Context
from castiron.frontend.lowerings.concat_pad import inside
from castiron.frontend.lowerings.matmul import contract
from castiron.frontend.lowerings.pooling import over_window
from castiron.frontend.values import At, Value
from castiron.ir.convolution import Axis, Computes, Convolution, Depthwise, channels_last
from castiron.ir.dtype import DType
from castiron.ir.graph import Map
from castiron.ir.index import Index, ceildiv, estimate, maximum, minimum, nonnegative, product
from castiron.ir.layout import Shape, axes, dense_strides, offset, unflatten
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.matmul import Matmul
from castiron.ir.scalar import Guard, Load, Scalar, guard, holds

Sums = Callable[[At], Scalar]  # an element of PyTorch's tensor, before it is rounded
Factor = Callable[[At, At], Scalar]

_NARROWEST_GROUP = 16  # channels; the side of a tensor core's tile
# A depthwise weight gradient is summed in parts. These are guesses.
_LONGEST_ROW = 256  # pixels; longer rows are cut, so that a few long signals still make many parts
_LEAST_PART = 512  # pixels
_CHANNELS_PER_SM = 256  # over all parts: enough thread blocks to fill it


def _stretch(length: Index) -> int:
    """How many pixels of a row to take at a time. Where that divides the row, neighbouring pixels share their loads."""
    size = max(estimate(length), 1)
    divisor = max(n for n in range(1, _LONGEST_ROW + 1) if size % n == 0)
    return divisor if divisor == size or 8 * divisor >= _LONGEST_ROW else _LONGEST_ROW


def _arranged(ctx: Context, x: Value, order: Sequence[int]) -> Value:
    return Value(ctx.builder.add(LayoutConstraint(x.shape, x.dtype, ctx.device, x[axes(x.shape)], tuple(order))))


def with_channels_last(ctx: Context, x: Value) -> Value:
    order = channels_last(x.ndim)
    meta = x.meta and replace(x.meta, strides=dense_strides(x.shape, order))
    return Value(_arranged(ctx, x, order).node, meta)


def _without_zero_padding(x: Value, window: Sequence[Axis]) -> tuple[Value, Sequence[Axis]] | None:
    """Where `x` is an image with zeros around it: that image, and the window that adds the zeros itself."""
    body, at = x.node.body if type(x.node) is Map else None, axes(x.shape)
    if not isinstance(body, Guard) or not isinstance(load := body.then, Load) or len(load.position) != x.ndim:
        return None
    image, before = Value(load.node), [axis - index for axis, index in zip(at, load.indices, strict=True)]
    if load.children or image.shape[:2] != x.shape[:2] or body != guard(inside(load.indices, image.shape), load, 0):
        return None
    margins = (new - old - shift for new, old, shift in zip(x.shape, image.shape, before, strict=True))
    if not all(isinstance(margin, int) and margin >= 0 for margin in (*before, *margins)):
        return None
    return image, [replace(axis, padding=axis.padding + shift) for axis, shift in zip(window, before[2:], strict=True)]


@dataclass(frozen=True)
class ConvolutionNodes:
    ctx: Context
    dtype: DType
    groups: Index
    window: Sequence[Axis]

    @property
    def _taps(self) -> Shape:
        return tuple(axis.taps for axis in self.window)

    @property
    def overlaps(self) -> bool:
        """Whether a pixel may be in more than one window."""
        return not all(nonnegative(axis.stride - axis.reach) for axis in self.window)

    def _is_depthwise(self, channels: Index) -> bool:
        """With one of these `channels` to a group it is no matmul, and it vectorises across the groups."""
        return channels == self.groups != 1

    @property
    def _has_depthwise_kernel(self) -> bool:
        numbers = (number for axis in self.window for number in vars(axis).values())
        return self.ctx.target.is_simt and self.dtype.is_float and all(isinstance(number, int) for number in numbers)

    def _pixel(self, x: Value, image: Index, channel: Index, place: At, tap: At) -> Scalar:
        """What the result at `place` multiplies by a tap."""
        each = zip(place, tap, self.window, strict=True)
        places = [index * axis.stride + n * axis.dilation - axis.padding for index, n, axis in each]
        return guard(inside(places, x.shape[2:]), x[image, channel, *places], 0)

    def _reader(self, grad: Value, image: Index, channel: Index, place: At, tap: At) -> Scalar:
        """The gradient of the result that multiplies the pixel at `place` by a tap, if one does."""
        each = zip(place, tap, self.window, strict=True)
        steps = [(index + axis.padding - n * axis.dilation, axis.stride) for index, n, axis in each]
        places = [distance // stride for distance, stride in steps]
        exists = holds(*(-(distance % stride) for distance, stride in steps)) & inside(places, grad.shape[2:])
        return guard(exists, grad[image, channel, *places], 0)

    def _matmul(self, computes: Computes, shape: Shape, extents: Shape, left: Factor, right: Factor) -> Sums:
        """An implicit GEMM, marked where it can be so that the library's kernel is a candidate too."""
        ctx, first = self.ctx, int(computes != "weight gradient")
        geometry = tuple(zip(*((axis.stride, axis.padding, axis.dilation) for axis in self.window), strict=True))
        is_static = all(isinstance(number, int) for numbers in geometry for number in numbers)
        exact = self.dtype is not DType.F32 or not ctx.options.tf32_convolution
        node = contract(ctx, shape, extents, left, right, None if ctx.runs_on_cpu else exact).node
        if isinstance(node, Matmul) and node.dtype.is_float and is_static:
            fields = shape, node.dtype, node.device, extents, node.left, node.right
            node = ctx.builder.add(Convolution(*fields, computes, exact, self._taps, *geometry))
        order = (0, *range(3, len(shape)), 1, 2) if first else (0, 1, *range(3, len(shape)), 2)
        ctx.builder.layouts[node] = dense_strides(shape, order)
        total, share = Value(node), shape[first + 1]
        return lambda at: total[*at[:first], at[first] // share, at[first] % share, *at[first + 1 :]]

    def _depthwise(self, x: Value, weight: Value, shape: Shape, left: Factor, phases: Sequence[Index] = ()) -> Sums:
        ctx, wide = self.ctx, x.dtype.widened
        filters = _arranged(ctx, weight, (*range(1, weight.ndim), 0))

        def factors(at: At, tap: At) -> tuple[Scalar, Scalar]:
            return left(at, tap).to(wide), filters[at[1], 0, *tap].to(wide)

        if self._has_depthwise_kernel and product(shape) != shape[1]:
            space = axes(shape + self._taps)
            operands = factors(space[: len(shape)], space[len(shape) :])
            node = Depthwise(shape, wide, ctx.device, self._taps, *operands, phases=tuple(map(estimate, phases)))
            total = Value(ctx.builder.add(node))
        else:
            total = over_window(ctx, "add", shape, self._taps, lambda at, tap: Scalar.__mul__(*factors(at, tap)))
        ctx.builder.layouts[total.node] = dense_strides(shape, channels_last(len(shape)))
        return total.__getitem__

    def output(self, x: Value, weight: Value, sizes: Shape) -> Sums:
        ctx, (outputs, inputs, *_) = self.ctx, weight.shape
        share, is_depthwise = outputs // self.groups, self._is_depthwise(x.shape[1])
        if found := _without_zero_padding(x, self.window):
            image, window = found
            # A library pads both ends alike.
            if is_depthwise or sizes == tuple(map(Axis.outputs, window, image.shape[2:])):
                return replace(self, window=window).output(image, weight, sizes)
        x = with_channels_last(ctx, x)
        if is_depthwise:
            shape = (x.shape[0], outputs, *sizes)
            return self._depthwise(x, weight, shape, lambda at, k: self._pixel(x, at[0], at[1] // share, at[2:], k))
        filters = with_channels_last(ctx, weight)
        return self._matmul(
            "output",
            (x.shape[0], self.groups, share, *sizes),
            (*self._taps, inputs),
            lambda at, k: self._pixel(x, at[0], at[1] * inputs + k[-1], at[3:], k[:-1]),
            lambda at, k: filters[at[1] * share + at[2], k[-1], *k[:-1]],
        )

    def input_gradient(self, grad: Value, weight: Value, sizes: Shape) -> Sums:
        """That is also a transposed convolution."""
        # A lone window may as well have a stride that is its reach, which gives each pixel one tap.
        each = zip(self.window, grad.shape[2:], strict=True)
        window = [replace(axis, stride=axis.reach) if size == 1 and axis.dilation == 1 else axis for axis, size in each]
        if set(grad.shape[2:]) == {1} and window != list(self.window) and self.groups == 1:
            return replace(self, window=window)._by_phases(grad, weight, sizes)
        ctx, (outputs, inputs, *_), strides = self.ctx, weight.shape, [axis.stride for axis in self.window]
        share, is_depthwise = outputs // self.groups, inputs == 1 and self._is_depthwise(outputs)
        # With a stride most taps meet no result. A library skips those, and so does a depthwise kernel.
        has_library = ctx.options.libraries and not ctx.runs_on_cpu and self.overlaps
        if set(strides) != {1} and not (self._has_depthwise_kernel if is_depthwise else has_library):
            return self._by_phases(grad, weight, sizes)
        grad = with_channels_last(ctx, grad)
        if is_depthwise:
            shape = (grad.shape[0], outputs, *sizes)
            return self._depthwise(
                grad, weight, shape, lambda at, k: self._reader(grad, at[0], at[1], at[2:], k), strides
            )
        filters = with_channels_last(ctx, weight)
        return self._matmul(
            "input gradient",
            (grad.shape[0], self.groups, inputs, *sizes),
            (*self._taps, share),
            lambda at, k: self._reader(grad, at[0], at[1] * share + k[-1], at[3:], k[:-1]),
            lambda at, k: filters[at[1] * share + k[-1], at[2], *k[:-1]],
        )

    def _by_phases(self, x: Value, weight: Value, sizes: Shape) -> Sums:
        """Pixels a stride apart use the same taps, so each phase is a channel of a plain convolution."""
        ctx, window, inputs, share = self.ctx, self.window, weight.shape[0] // self.groups, weight.shape[1]
        # With a stride, a dilated filter counts as a dense one that is mostly zeros.
        holes = [1 if axis.stride == 1 else axis.dilation for axis in window]
        taps = [axis.taps if axis.stride == 1 else ceildiv(axis.reach, axis.stride) for axis in window]
        channels = (self.groups, *(minimum(axis.stride, axis.reach) for axis in window), share)
        steps = dense_strides(channels)

        def tap(at: At) -> Scalar:
            group, *phases, channel = (at[0] // step % size for step, size in zip(steps, channels, strict=True))
            real, places = holds(), []
            for n, count, axis, phase, hole in zip(at[2:], taps, window, phases, holes, strict=True):
                spread = (count - 1 - n) * axis.stride + phase
                real &= holds(-(spread % hole), axis.taps - 1 - spread // hole)
                places.append(spread // hole)
            return guard(real, weight[group * inputs + at[1], channel, *places], 0)

        filters = ctx.map((self.groups * steps[0], inputs, *taps), tap)
        counts = tuple((size - 1 + a.padding % a.stride) // a.stride + 1 for size, a in zip(sizes, window, strict=True))
        spacings = [axis.dilation if axis.stride == 1 else 1 for axis in window]
        plain = [
            Axis(count, 1, (count - 1) * gap - axis.padding // axis.stride, gap)
            for count, gap, axis in zip(taps, spacings, window, strict=True)
        ]
        if set(taps) == {1} and self.groups == 1:  # channels-last filters already are the matrix, transposed
            matrix = ctx.map((inputs, steps[0], *taps), lambda at: filters[at[1], at[0], *at[2:]])
            window_of_one = [replace(axis, padding=-axis.padding) for axis in plain]
            sums = replace(self, window=window_of_one).input_gradient(x, matrix, counts)
        else:
            sums = replace(self, window=plain).output(x, filters, counts)
        # The shuffle that follows is no epilogue, so this is what is stored.
        total = ctx.map((x.shape[0], filters.shape[0], *counts), lambda at: sums(at).to(x.dtype))

        def result(at: At) -> Scalar:
            places = [index + axis.padding % axis.stride for index, axis in zip(at[2:], window, strict=True)]
            phases, blocks = zip(
                *((i % a.stride, i // a.stride) for i, a in zip(places, window, strict=True)), strict=True
            )
            channel = offset((at[1] // share, *phases, at[1] % share), steps)
            return guard(inside(phases, channels[1:-1]), total[at[0], channel, *blocks], 0).to(x.dtype.widened)

        return result

    def _groups_to_merge(self, inputs: Index, outputs: Index) -> int:
        """Tensor cores take a wider group in the same time. Its weight gradient has the narrow ones on its diagonal."""
        if self.ctx.runs_on_cpu or not all(isinstance(size, int) for size in (inputs, outputs, self.groups)):
            return 1
        most = _NARROWEST_GROUP // max(estimate(inputs), estimate(outputs))
        return max((n for n in range(1, most + 1) if self.groups % n == 0), default=1)

    def weight_gradient(self, grad: Value, x: Value) -> Sums:
        share, inputs, pixels = grad.shape[1] // self.groups, x.shape[1] // self.groups, (x.shape[0], *grad.shape[2:])
        if self._is_depthwise(x.shape[1]):
            total = self._depthwise_weight_gradient(grad, x, pixels)
            return lambda at: total[at[0], *at[2:]]

        if (merged := self._groups_to_merge(inputs, share)) > 1:
            wider = replace(self, groups=self.groups // merged).weight_gradient(grad, x)
            shape = (grad.shape[1], inputs * merged, *self._taps)
            blocks = self.ctx.map(shape, lambda at: wider(at).to(x.dtype))
            self.ctx.builder.layouts[blocks.node] = dense_strides(shape, channels_last(len(shape)))
            return lambda at: blocks[at[0], at[0] // share % merged * inputs + at[1], *at[2:]].to(x.dtype.widened)

        grad, x = (with_channels_last(self.ctx, each) for each in (grad, x))

        def of_output(at: At, k: At) -> Scalar:
            image, *place = unflatten(k[0], pixels)
            return grad[image, at[0] * share + at[1], *place]

        def of_input(at: At, k: At) -> Scalar:
            image, *place = unflatten(k[0], pixels)
            return self._pixel(x, image, at[0] * inputs + at[2], place, at[3:])

        # The pixels are one axis, which split-K can cut anywhere.
        shape = (self.groups, share, inputs, *self._taps)
        return self._matmul("weight gradient", shape, (product(pixels),), of_output, of_input)

    def _depthwise_weight_gradient(self, grad: Value, x: Value, pixels: Shape) -> Value:
        ctx, wide, channels = self.ctx, x.dtype.widened, grad.shape[1]
        grad, x = with_channels_last(ctx, grad), with_channels_last(ctx, x)

        def factors(channel: Index, tap: At, image: Index, *place: Index) -> tuple[Scalar, Scalar]:
            pixel = self._pixel(x, image, channel // (channels // self.groups), place, tap)
            return pixel, grad[image, channel, *place]

        def term(at: At, k: At) -> Scalar:
            return Scalar.__mul__(*(factor.to(wide) for factor in factors(at[0], at[1:], *k)))

        shape = (channels, *self._taps)
        if not self._has_depthwise_kernel:
            return Value(ctx.builder.reduce("add", shape, pixels, term))
        *outer, length = pixels
        width = _stretch(length)
        rows = (*outer, ceildiv(length, width))
        wanted = ceildiv(_CHANNELS_PER_SM * ctx.target.processors, channels)
        each = maximum(ceildiv(product(rows), wanted), -(-_LEAST_PART // width))
        parts = maximum(ceildiv(product(rows), each), 1)
        part, channel, *tap, row, column = axes((parts, *shape, each, width))
        *place, stretch = unflatten(part * each + row, rows)
        exists = holds(product(rows) - 1 - part * each - row, length - 1 - stretch * width - column)
        left, right = (guard(exists, x, 0).to(wide) for x in factors(channel, tap, *place, stretch * width + column))
        node = ctx.builder.add(Depthwise((parts, *shape), wide, ctx.device, (each, width), left, right, True))
        ctx.builder.layouts[node] = dense_strides(node.shape, channels_last(len(node.shape)))
        return Value(ctx.builder.reduce("add", shape, [parts], lambda at, which: Value(node)[*which, *at]))
