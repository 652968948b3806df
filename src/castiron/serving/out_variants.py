"""Library calls that write into a tensor which castiron has allocated. Each takes that first, and returns nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.compat.cuda_graphs import convolve_into
from castiron.frontend.host import Eager, Slot
from castiron.frontend.values import flatten
from castiron.passes.matmul.library_convolution import Convolve

Function = Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class _ConvolveInto:
    plain: Function  # for what PyTorch doesn't give to cuDNN
    geometry: tuple[Sequence[int], Sequence[int], Sequence[int]]  # strides, paddings and dilations

    def __call__(self, result: Any, image: Any, filters: Any, *sizes: int) -> Sequence[Any]:
        if not convolve_into(result, image, filters, *self.geometry):
            result.copy_(self.plain(image, filters, *sizes)[0])
        return ()


def convolution_into(function: Function) -> Function | None:
    """None unless the function is a plain convolution with no bias."""
    if isinstance(function, Convolve) and function.computes == "output":
        return _ConvolveInto(function, (function.strides, function.paddings, function.dilations))
    if not isinstance(function, Eager) or not function.name.startswith("aten::convolution.") or function.operands != 2:
        return None
    image, filters, bias, strides, paddings, dilations, transposed, *_ = function.args
    is_static = not any(isinstance(x, Slot) for x in flatten((strides, paddings, dilations)))
    if (image, filters, bias) != (Slot(0), Slot(1), None) or transposed or not is_static:
        return None
    return _ConvolveInto(function, (strides, paddings, dilations))
