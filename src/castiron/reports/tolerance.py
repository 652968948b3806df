"""Tells rounding error from a bug, by how far correct computations in the same precision differ from float64."""

from collections.abc import Sequence

import torch
from torch import Tensor

_TIMES_AS_FAR = 16  # an element's error may be this many times that of the correct computations
_TIMES_AS_MANY = 4  # and how many more integers may differ


def allowance(dtype: torch.dtype) -> float:
    """A relative error that is always accepted."""
    return {torch.float64: 1e-10, torch.float32: 1e-4}.get(dtype) or 2 * torch.finfo(dtype).eps


def _numbers(tensor: Tensor) -> Tensor:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def _typical(values: Tensor) -> Tensor:
    """The root mean square, without the huge values that stand for minus infinity in masks."""
    return values.where(values.abs() < 1e30, 0).square().mean().sqrt()


def mismatch(found: Tensor, baseline: Sequence[Tensor], exact: Tensor, least: float = 0) -> str | None:
    """Describes how `found` is wrong, or returns None.

    `baseline[0]` is the reference, `exact` the float64 result, and `least` the smallest tolerance.
    """
    if (found.shape, found.dtype) != (baseline[0].shape, baseline[0].dtype):
        if found.dtype == baseline[0].dtype and any(other.shape != baseline[0].shape for other in (exact, *baseline)):
            return None  # a size that depends on rounding
        return f"it is {found.dtype}{list(found.shape)} in place of {baseline[0].dtype}{list(baseline[0].shape)}"
    ours, *others = (_numbers(tensor) for tensor in (found, *baseline) if tensor.shape == found.shape)
    truth = _numbers(exact) if exact.shape == found.shape else others[0]
    if not ours.is_floating_point():
        wrong = (ours != others[0]) & (ours != truth)
        wrong &= wrong.sum() > _TIMES_AS_MANY * max(int((other != truth).sum()) for other in others)
    else:
        size = truth.abs().nan_to_num(0, 0)
        limit = max(allowance(found.dtype.to_real()), least) * (size + _typical(size))
        strays = torch.stack([_distance(other, truth) for other in others]).amax(0)
        limit += _TIMES_AS_FAR * strays.maximum(_typical(strays))
        wrong = _distance(ours, truth).minimum(_distance(ours, others[0])) > limit
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    first = f"at {list(at)} it has {ours[at].item():.9g} in place of {others[0][at].item():.9g}"
    return f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong; {first}"
