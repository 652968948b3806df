"""Hands a Convolution to the vendor's library, through PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from castiron.ir.builder import Builder, load
from castiron.ir.convolution import Axis, Computes, Convolution, channels_last
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Map, Node, Result, Stored
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.operators import Host
from castiron.ir.scalar import Load, Scalar, walk


@dataclass(frozen=True)
class Convolve:
    """Its operands and its result have the channels innermost. It is told the groups, and the result's shape."""

    computes: Computes
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]

    def __call__(self, left: Any, right: Any, groups: int, *shape: int) -> Sequence[Any]:
        import torch

        if left.ndim == 3:  # PyTorch would move the channels outwards first
            flat = replace(
                self, strides=(1, *self.strides), paddings=(0, *self.paddings), dilations=(1, *self.dilations)
            )
            left, right = (x.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for x in (left, right))
            (result,) = flat(left, right, groups, *shape[:2], 1, shape[2])
            return (result.squeeze(2),)
        geometry, extra = (self.strides, self.paddings, self.dilations), [0] * len(self.strides)
        layout = torch.channels_last if left.ndim == 4 else torch.channels_last_3d
        if self.computes == "weight gradient":
            unread = torch.empty(shape, dtype=left.dtype, device=left.device, memory_format=layout)
            backward = torch.ops.aten.convolution_backward.default
            result = backward(left, right, unread, None, *geometry, False, extra, groups, (False, True, False))[1]
        else:
            if transposed := self.computes == "input gradient":  # pixels at the far end may be in no window
                each = zip(shape[2:], right.shape[2:], *geometry, strict=True)
                extra = [(size + 2 * pad - (taps - 1) * gap - 1) % stride for size, taps, stride, pad, gap in each]
            result = torch.convolution(left, right, None, *geometry, transposed, extra, groups)
        return (result.contiguous(memory_format=layout),)


def _channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, channels_last(len(shape)))


def _loaded(scalar: Scalar) -> list[Node]:
    return [part.node for part in walk(scalar) if isinstance(part, Load)]


def suits_library(node: Convolution) -> bool:
    """An operand that is the same everywhere isn't loaded at all, and the library pads both ends alike."""
    operands = list(map(_loaded, node.scalars))
    if any(len(found) != 1 for found in operands) or not all(isinstance(x, int) and x >= 0 for x in node.paddings):
        return False
    (left,), (right,) = operands
    image, result = {"output": (left, node), "input gradient": (node, left), "weight gradient": (right, left)}[
        node.computes
    ]
    rank = len(node.taps)
    window = map(Axis, node.taps, node.strides, node.paddings, node.dilations)
    sizes = tuple(map(Axis.outputs, window, image.shape[-rank:]))
    # A filter that covers its whole image makes a plain matmul, for which cuDNN has picked kernels 50 times slower.
    is_matmul = set(sizes) == {1} and set(node.taps) != {1}
    return rank <= 3 and sizes == result.shape[-rank:] and not is_matmul


def _plain_shape(node: Convolution) -> Shape:
    shape, axis = node.shape, node.group_axis
    return (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :])


def is_result(node: Convolution, reader: Node) -> bool:
    """Whether `reader` is just what the library gives."""
    if not isinstance(reader, Map) or reader.shape != _plain_shape(node):
        return False
    at, axis = axes(reader.shape), node.group_axis
    share = node.shape[axis + 1]
    position = (*at[:axis], at[axis] // share, at[axis] % share, *at[axis + 1 :])
    return reader.body == Load(node, position).to(node.left.dtype)


def call_convolution(builder: Builder, node: Convolution, as_result: bool) -> Node:
    """The value of the node, or else of its reader that `is_result`."""
    operands = tuple(Stored(x, _channels_last(x.shape)) for scalar in node.scalars for x in _loaded(scalar))
    name = "aten.convolution.default" if node.computes == "output" else "aten.convolution_backward.default"
    host = Host(name, "library", Convolve(node.computes, node.strides, node.paddings, node.dilations))
    shape, axis = _plain_shape(node), node.group_axis
    call = builder.add(Call((), DType.BOOL, node.device, host, operands, (node.shape[axis], *shape), 1))
    result = builder.add(Result(shape, node.left.dtype, node.device, call, 0, _channels_last(shape)))
    if as_result:
        return result

    def element(at: Shape) -> Scalar:
        return load(result, (*at[:axis], at[axis] * node.shape[axis + 1] + at[axis + 1], *at[axis + 2 :]))

    return builder.map(node.shape, lambda at: element(at).to(node.dtype))
