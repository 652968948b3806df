"""Stands in for scaled_dot_product_attention while AOTAutograd traces, and asks what PyTorch would have done."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.utils._pytree import tree_map_only

from castiron.compat.symbolic import typical
from castiron.compat.tracing import without_autocast

_SDPA, _COMPOSITE = torch.ops.aten.scaled_dot_product_attention.default, torch._C.DispatchKey.CompositeImplicitAutograd


def _pytorchs(*args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = _SDPA._op_dk(_COMPOSITE, *args, **kwargs)
    return result


@contextlib.contextmanager
def standing_in(stand_in: Callable[..., Tensor | None]) -> Iterator[None]:
    """It gets plain traced tensors, after autocast, and may decline with None. Only tracing threads see it.

    A user who names kernels with `sdpa_kernel` gets those. Turning cuDNN's off for good is no such wish.
    """

    allowed = _allowed_kernels()

    def kernel(*args: Any, **kwargs: Any) -> Tensor:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        is_plain = all(type(x) is FunctionalTensor and x.layout is torch.strided for x in tensors)
        is_free = _allowed_kernels() == allowed and all(allowed[1:]) and not torch._C._are_functorch_transforms_active()
        result = stand_in(*args, **kwargs) if is_plain and is_free else None
        return _pytorchs(*args, **kwargs) if result is None else result

    try:
        with patch.dict(_SDPA.py_kernels, {_COMPOSITE: kernel}):
            _SDPA._dispatch_cache.clear()
            yield
    finally:
        _SDPA._dispatch_cache.clear()


def _allowed_kernels() -> tuple[bool, ...]:
    cuda = torch.backends.cuda
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()


def eager_result(*args: Any, **kwargs: Any) -> Tensor:
    """A blank with the example's sizes and strides of PyTorch's result, or else its error. Nothing is recorded.

    Its symbolic sizes would be unknown to the trace, so they don't leave here.
    """

    def blank(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)

    with disable_proxy_modes_tracing():
        out = _pytorchs(*tree_map_only(Tensor, blank, args), **kwargs)
        return torch.empty_strided([*map(typical, out.shape)], [*map(typical, out.stride())], device="meta")


def trace_with_gradients(operands: Sequence[Tensor], grad: Tensor | None, **settings: Any) -> GraphModule:
    """PyTorch's kernels, as a graph from query, key, value and any `grad` to the result and the three gradients."""

    def function(*given: Tensor) -> list[Tensor]:
        out = _pytorchs(*given[:3], **settings)
        return [out, *(torch.autograd.grad(out, given[:3], given[3]) if grad is not None else ())]

    with torch.set_grad_enabled(grad is not None), without_autocast(), enable_python_dispatcher():
        examples = [x.detach().requires_grad_(grad is not None) for x in operands]
        traced = make_fx(function)(*examples, *([] if grad is None else [grad.detach()]))
    traced.graph.eliminate_dead_code()
    return traced
