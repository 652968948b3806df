"""Convolutions and their gradients."""

from dataclasses import dataclass
from typing import Literal

from castiron.ir.graph import Contract
from castiron.ir.index import Index
from castiron.ir.layout import Shape

Computes = Literal["output", "input gradient", "weight gradient"]


def channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


@dataclass(frozen=True)
class Axis:
    """One spatial dimension of a convolution. `padding` is that before the first pixel."""

    taps: Index
    stride: Index
    padding: Index
    dilation: Index

    @property
    def reach(self) -> Index:
        return (self.taps - 1) * self.dilation + 1

    def outputs(self, size: Index) -> Index:
        """With as much padding after the last pixel."""
        return (size + 2 * self.padding - self.reach) // self.stride + 1


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Contract):
    """A Contract that a library can also compute. Each operand loads one node.

    | `computes`      | `left`          | `right` | Shape                                             |
    | output          | image           | filters | [batch, group, channel of the group, *sizes]      |
    | input gradient  | output gradient | filters | the same                                          |
    | weight gradient | output gradient | image   | [group, output channel, input channel, *taps]     |

    `taps`, `strides`, `paddings` and `dilations` have an entry for each spatial dimension. For `exact`, see Matmul.
    """

    computes: Computes
    exact: bool
    taps: Shape
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def group_axis(self) -> int:
        """PyTorch's tensor has this axis and the next as one."""
        return int(self.computes != "weight gradient")


@dataclass(frozen=True, eq=False, repr=False)
class Depthwise(Contract):
    """A convolution that keeps its channels apart, and so is no matmul. The channels are axis 1.

    Its shape is [batch, channel, *sizes], and it sums over the taps. With `sums_pixels` it is a share of the weight
    gradient: its shape is [part, channel, *taps], and it sums over some rows of pixels, then along each.
    `phases` says, for each of the sizes, after how many results the same taps are in use again.
    """

    sums_pixels: bool = False
    phases: tuple[int, ...] = ()

    @property
    def column_axis(self) -> int | None:
        return None if self.sums_pixels else 1
