"""Private state of the autograd engine, and the special tensors that it may pass to a backward."""

import contextlib
from typing import Any

import torch

# A gradient under `is_grads_batched`, which doesn't use the vmap of torch.func.
is_batched = torch._C._functorch.is_legacy_batchedtensor
_LEVELS = 64  # the deepest nesting of such batches
Leaf: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def is_zero(tensor: torch.Tensor) -> bool:
    """Whether it is a ZeroTensor, such as the gradient of `sgn`."""
    return bool(tensor._is_zerotensor())


def has_no_memory(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (is_zero(value) or is_batched(value))


def has_tangent(tensor: torch.Tensor) -> bool:
    forward_ad = torch.autograd.forward_ad
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def being_traced() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def node_that_may_create_graph() -> Any:
    """The autograd node that is running, or None if `create_graph` is certainly off.

    AOTAutograd may then run a backward as the forward of a Function, where both modes of differentiation are off.
    """
    may = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    return torch._C._current_autograd_node() if may else None


def outside_batch() -> contextlib.AbstractContextManager[Any]:
    """Leaves vmap mode, in which random operators are refused."""
    functions: Any = torch._C
    return functions._ExcludeDispatchKeyGuard(functions.DispatchKeySet(functions._parse_dispatch_key("VmapMode")))


def innermost_level(tensor: torch.Tensor) -> int:
    """The tensor's innermost vmap level, or 0 for an empty batch. A GPU's backward thread has no level of its own to
    ask.
    """
    return next((level for level in range(_LEVELS - 1, 0, -1) if len(members(tensor, level))), 0)


def members(tensor: torch.Tensor, level: int) -> torch.Tensor:
    """The batch as the first dimension, which is empty if the tensor isn't batched at this level."""
    return torch._remove_batch_dim(tensor, level, 0, 0)


def as_batch(stacked: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(stacked, 0, level)


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())


def made_before(node: Any, number: int) -> bool:
    """Whether a non-leaf autograd node was created before `next_node_number` returned `number`."""
    return bool(node._sequence_nr() < number)
