"""Decompositions of rare operators into PyTorch's own, where PyTorch has no correct one."""

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.compat.interpolate import RESIZES
from castiron.frontend.context import Context
from castiron.frontend.registry import F, lowers

_NONE, _MEAN = 0, 1  # PyTorch's numbers for `reduction`


def defines(name: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        def lowering(ctx: Context, *args: object, **kwargs: object) -> object:
            return ctx.decompose(function)

        lowers(name)(lowering)
        return function

    return register


for _op, _resize in RESIZES.items():
    defines(_op)(_resize)


@defines("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *lists: Sequence[int]) -> Tensor:
    """The first three lists name the dimensions that each tensor lacks, and the fourth those to sum."""
    letters = string.ascii_letters[: a.ndim + len(lists[0])]
    *operands, result = ("".join(x for x in letters if x not in [letters[dim] for dim in dims]) for dims in lists[:4])
    return torch.einsum(f"{','.join(operands)}->{result}", a, b, c)


@defines("_weight_norm_interface_backward")
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(v.dtype, torch.float32)
    direction, norms = v.to(wide) / norms.reshape(g.shape), norms.reshape(g.shape)
    along = (grad.to(wide) * direction).sum_to_size(g.shape)
    return (g / norms * (grad - direction * along)).to(v.dtype), along.to(g.dtype)


def _margin_gradient(grad: Tensor, x: Tensor, reduction: int, slopes: Tensor) -> Tensor:
    count = slopes.numel() if reduction == _MEAN else slopes.shape[1]
    return (slopes * grad.reshape(-1, 1) / count).reshape(x.shape)


@defines("multi_margin_loss_backward")
def multi_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, p: int, margin: float, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    rows, target = torch.atleast_2d(x), target.reshape(-1, 1)
    is_target = torch.arange(rows.shape[1], device=x.device) == target
    excess = margin - rows.gather(1, target) + rows
    slopes = torch.where((excess > 0) & ~is_target, 2 * excess if p == 2 else torch.ones_like(excess), 0)
    slopes = slopes if weight is None else slopes * weight.reshape(-1)[target]
    return _margin_gradient(grad, x, reduction, torch.where(is_target, -slopes.sum(1, keepdim=True), slopes))


def _label_margins(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The loss at [row, label, class], each row's labels with 0 for its padding, and which classes are labels."""
    rows, target = torch.atleast_2d(x, target)
    places = torch.arange(rows.shape[1], device=x.device)
    listed = places < torch.where(target < 0, places, rows.shape[1]).amin(1, keepdim=True)
    labels = torch.where(listed, target, 0)
    is_label = (listed[:, :, None] & (labels[:, :, None] == places)).any(1)
    excess = 1 - rows.gather(1, labels)[:, :, None] + rows[:, None]
    return torch.where((excess > 0) & listed[:, :, None] & ~is_label[:, None], excess, 0), labels, is_label


@defines("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> tuple[Tensor, Tensor]:
    """PyTorch's own definition takes the padding of `target` for more labels."""
    margins, _, is_label = _label_margins(x, target)
    losses = (margins.sum((1, 2)) / margins.shape[2]).reshape(x.shape[:-1])
    loss = losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
    return loss, is_label.to(x.dtype).reshape(target.shape)


@defines("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, is_target: Tensor
) -> Tensor:
    margins, labels, _ = _label_margins(x, target)
    slopes = (margins > 0).sum(1).scatter_add(1, labels, -(margins > 0).sum(2))
    return _margin_gradient(grad, x, reduction, slopes.to(x.dtype))


@defines("histc")
def histc(x: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    flat = x.reshape(-1).to(torch.float64 if x.dtype is torch.float64 or not x.is_floating_point() else torch.float32)
    start, end = flat.new_full((), low), flat.new_full((), high)
    if low == high:  # the range is then that of the data, if there is any
        start, end = torch.cat([flat, start.expand(torch.sym_max(1 - flat.numel(), 0))]).aminmax()
    if not (isinstance(low, int) and isinstance(high, int) and -(2**24) <= low < high <= 2**24):  # exact as float32
        torch.ops.aten._assert_async.msg(start.isfinite() & end.isfinite(), "histc: the range is not finite")
        far = torch.full_like(start, torch.inf)
        below, above = (start - 1).minimum(start.nextafter(-far)), (end + 1).maximum(end.nextafter(far))
        start, end = torch.where(start == end, below, start), torch.where(start == end, above, end)
    inside = (flat >= start) & (flat <= end)
    place = torch.where(inside, (flat - start) * bins / (end - start), 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins, dtype=torch.int64).scatter_add(0, place, inside.long()).to(x.dtype)
