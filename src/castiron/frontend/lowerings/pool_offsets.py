"""Max pooling's gradient from one byte for each window: where in it the largest element lies.

An offset counts through the window's whole span, with the gaps of any dilation. `jit/pool_offsets.py` uses these.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pooling import Fixed, fixed_axes, largest, largest_backward
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value
from castiron.ir.dtype import DType
from castiron.ir.index import nonnegative, product
from castiron.ir.layout import dense_strides, offset
from castiron.ir.scalar import Scalar, position

aten = torch.ops.aten
# By the number of pooled dimensions.
POOLS = {
    2: (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default),
    3: (aten.max_pool3d_with_indices.default, aten.max_pool3d_with_indices_backward.default),
}


def _axes(x: Sequence[Any], y: Sequence[Any], settings: Sequence[Any]) -> Sequence[Fixed]:
    return fixed_axes(len(settings[0]), tuple(x), tuple(y), *settings[:4])


def fits_a_byte(x: Sequence[Any], settings: Sequence[Any]) -> bool:
    return nonnegative(256 - product(axis.span for axis in _axes(x, x, settings)))


def _starts(x: Tensor, y: Tensor, settings: Sequence[Any]) -> Iterator[tuple[Any, Any, Any, Any, Tensor]]:
    """For each dimension: its size and its stride among indices, the same among offsets, and where windows start."""
    axes: Sequence[Any] = _axes(x.shape, y.shape, settings)
    sizes, spans = [axis.size for axis in axes], [axis.span for axis in axes]
    for dim, axis in enumerate(axes):
        starts = torch.arange(axis.count, device=x.device) * axis.stride - axis.padding
        along = starts.view(-1, *[1] * (len(axes) - 1 - dim))
        yield sizes[dim], dense_strides(sizes)[dim], spans[dim], dense_strides(spans)[dim], along


def _indices(x: Tensor, *settings: Any) -> Tensor:
    indices: Tensor = POOLS[len(settings[0])][0](x, *settings)[1]
    return indices


def _offsets_in_pytorch(x: Tensor, *settings: Any) -> Tensor:
    indices = _indices(x, *settings)
    parts = ((indices // step % size - start) * unit for size, step, _, unit, start in _starts(x, indices, settings))
    return torch.empty_like(indices, dtype=torch.uint8).copy_(sum(parts, torch.zeros_like(indices)))


def _backward_in_pytorch(grad: Tensor, x: Tensor, offsets: Tensor, *settings: Any) -> Tensor:
    wide = offsets.long()
    parts = ((wide // unit % span + start) * step for _, step, span, unit, start in _starts(x, offsets, settings))
    return _backward(grad, x, sum(parts, torch.zeros_like(wide)), settings)


def _backward(grad: Tensor, x: Tensor, indices: Tensor, settings: Sequence[Any]) -> Tensor:
    result: Tensor = POOLS[len(settings[0])][1](grad, x, *settings, indices)
    return result


_SETTINGS = "int[] width, int[] stride, int[] padding, int[] dilation, bool ceil_mode"  # `width` has every dimension
_LIBRARY = torch.library.Library("castiron", "FRAGMENT")
_LIBRARY.define(f"max_pool_offsets(Tensor x, {_SETTINGS}) -> Tensor")
_LIBRARY.define(f"max_pool_backward(Tensor grad, Tensor x, Tensor offsets, {_SETTINGS}) -> Tensor")
_LIBRARY.impl("max_pool_offsets", _offsets_in_pytorch, "CompositeExplicitAutograd")
_LIBRARY.impl("max_pool_backward", _backward_in_pytorch, "CompositeExplicitAutograd")
OFFSETS, BACKWARD = torch.ops.castiron.max_pool_offsets.default, torch.ops.castiron.max_pool_backward.default


@torch.library.register_fake(OFFSETS, lib=_LIBRARY)
def _fake_offsets(x: Tensor, *settings: Any) -> Tensor:
    return torch.empty_like(_indices(x, *settings), dtype=torch.uint8)


@torch.library.register_fake(BACKWARD, lib=_LIBRARY)
def _fake_backward(grad: Tensor, x: Tensor, offsets: Tensor, *settings: Any) -> Tensor:
    return _backward(grad, x, offsets.long(), settings)


def _offset(axes: Sequence[Fixed], source: At, window: At) -> Scalar:
    pooled = zip(axes, source[-len(axes) :], window[-len(axes) :], strict=True)
    within = [place - (number * axis.stride - axis.padding) for axis, place, number in pooled]
    return position(offset(within, dense_strides([axis.span for axis in axes]))).to(DType.I32)


@lowers(OFFSETS)
def max_pool_offsets(ctx: Context, x: Value, *settings: Any) -> Value:
    axes = _axes(x.shape, ctx.out.shape, settings)
    return largest(ctx, x, axes, lambda source, window: _offset(axes, source, window))[1]


@lowers(BACKWARD)
def max_pool_backward(ctx: Context, grad: Value, x: Value, offsets: Value, *settings: Any) -> Value:
    axes = _axes(x.shape, grad.shape, settings)
    return largest_backward(ctx, grad, offsets, axes, lambda source, window: _offset(axes, source, window))
