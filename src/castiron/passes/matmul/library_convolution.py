"""Hands a Convolution to the vendor's library, through PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Map, Node, Result, Stored
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.matmul import Convolution
from castiron.ir.operators import Host
from castiron.ir.scalar import Load, Scalar, walk


@dataclass(frozen=True)
class Convolve:
    """Its operands and its result have the channels innermost."""

    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]

    def __call__(self, image: Any, filters: Any, groups: int) -> Sequence[Any]:
        import torch

        if image.ndim == 3:  # PyTorch would move the channels outwards first
            flat = Convolve((1, *self.strides), (0, *self.paddings), (1, *self.dilations))
            image, filters = (x.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for x in (image, filters))
            (result,) = flat(image, filters, groups)
            return (result.squeeze(2),)
        no_padding = [0] * len(self.strides)
        result = torch.convolution(
            image, filters, None, self.strides, self.paddings, self.dilations, False, no_padding, groups
        )
        return (result.movedim(1, -1).contiguous().movedim(-1, 1),)


def _channels_last(shape: Shape) -> Shape:
    return dense_strides(shape, (0, *range(2, len(shape)), 1))


def _loaded(scalar: Scalar) -> list[Node]:
    return [part.node for part in walk(scalar) if isinstance(part, Load)]


def has_operands(node: Convolution) -> bool:
    """An operand that is the same everywhere isn't loaded at all."""
    return all(len(_loaded(scalar)) == 1 for scalar in node.scalars)


def _plain_shape(node: Convolution) -> Shape:
    batch, groups, share, *sizes = node.shape
    return (batch, groups * share, *sizes)


def is_result(node: Convolution, reader: Node) -> bool:
    """Whether `reader` is just what the library gives."""
    if not isinstance(reader, Map) or reader.shape != _plain_shape(node):
        return False
    batch, channel, *place = axes(reader.shape)
    share = node.shape[2]
    return reader.body == Load(node, (batch, channel // share, channel % share, *place)).to(node.left.dtype)


def call_convolution(builder: Builder, node: Convolution, as_result: bool) -> Node:
    """The value of the node, or else of its reader that `is_result`."""
    operands = tuple(Stored(x, _channels_last(x.shape)) for scalar in node.scalars for x in _loaded(scalar))
    host = Host("aten.convolution.default", "library", Convolve(node.strides, node.paddings, node.dilations))
    call = builder.add(Call((), DType.BOOL, node.device, host, operands, node.shape[1:2], 1))
    shape = _plain_shape(node)
    result = builder.add(Result(shape, node.left.dtype, node.device, call, 0, _channels_last(shape)))
    if as_result:
        return result
    share = node.shape[2]
    return builder.map(node.shape, lambda at: load(result, (at[0], at[1] * share + at[2], *at[3:])).to(node.dtype))
