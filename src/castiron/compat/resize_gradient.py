"""The gradient of a resize as one operator, which is lowered to gathers. Autograd would make a scatter of each tap."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad


@dataclass(frozen=True)
class Taps:
    """What a resize reads along one dimension. Later results never read from further back than earlier ones."""

    places: Tensor  # for each result and each tap
    weights: Tensor
    window: Any  # no element is read by more results than this
    factor: int = 0  # if it isn't 0, the window of element i is centred on the results from i * factor on


def _by_scatters(
    grad: Tensor, sizes: Sequence[int], places: Sequence[Tensor], weights: Sequence[Tensor], *_: Any
) -> Tensor:
    total = grad.to(weights[0].dtype)
    for dim, (size, at, weight) in enumerate(zip(sizes, places, weights, strict=True), 2):
        terms = (total.movedim(dim, -1)[..., None] * weight).flatten(-2)
        total = terms.new_zeros(*terms.shape[:-1], size).index_add(-1, at.flatten(), terms).movedim(-1, dim)
    return total.to(grad.dtype).contiguous(memory_format=suggest_memory_format(grad))


def _fake(grad: Tensor, sizes: Sequence[int], *_: Any) -> Tensor:
    shape = *grad.shape[:2], *sizes
    return torch.empty(shape, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


_LIBRARY = torch.library.Library("castiron", "FRAGMENT")
_LIBRARY.define(
    "resize_backward(Tensor grad, SymInt[] sizes, Tensor[] places, Tensor[] weights, SymInt[] windows, int[] factors)"
    " -> Tensor"
)
_LIBRARY.impl("resize_backward", _by_scatters, "CompositeExplicitAutograd")
RESIZE_BACKWARD = torch.ops.castiron.resize_backward.default
torch.library.register_fake(RESIZE_BACKWARD, _fake, lib=_LIBRARY)


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, resize: Callable[[], Tensor], taps: Callable[[], Sequence[Taps]]) -> Tensor:
        ctx.sizes, ctx.taps = x.shape[2:], taps
        return resize()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        fields = zip(*((x.places, x.weights, x.window, x.factor) for x in ctx.taps()), strict=True)
        # The operator has no derivative of its own.
        gradient = _by_scatters if torch.is_grad_enabled() else RESIZE_BACKWARD
        return gradient(grad, ctx.sizes, *map(list, fields)), None, None


def with_gathered_gradient(x: Tensor, resize: Callable[[], Tensor], taps: Callable[[], Sequence[Taps]]) -> Tensor:
    """`resize()`, which must be no view. torch.func and forward-mode AD differentiate it as it is written."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if is_transformed or not (x.requires_grad and torch.is_grad_enabled()):
        return resize()
    result: Tensor = _Resize.apply(x, resize, taps)
    return result
