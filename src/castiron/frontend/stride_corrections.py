"""Corrects operators whose fake versions report other strides than their kernels give, if an input is permuted.

The difference is visible through `as_strided` and in the strides of outputs. So during tracing each such operator is
run once for real, and its result is given the dimension order that the kernel chose.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from castiron.compat.operators import find_operator
from castiron.compat.symbolic import has_example, hint
from castiron.compat.tracing import autograd_is_running, run_on_dummies, run_untraced
from castiron.frontend.dtype_corrections import with_dtype_corrections
from castiron.frontend.lowerings.decompositions import multilabel_margin_loss, multilabel_margin_loss_backward
from castiron.frontend.values import flatten, map_leaves

_MISREPORTED = """
    all.dims any.dims channel_shuffle.default copysign.Tensor copysign.Scalar floor_divide.default heaviside.default
    ldexp.Tensor log_sigmoid_forward.default logaddexp.default logical_and.default logical_or.default
    logical_xor.default max_unpool2d.default native_dropout_backward.default nll_loss2d_forward.default
    reflection_pad3d.default replication_pad3d.default roll.default _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_functional.default _native_batch_norm_legit_no_training.default
    div.Tensor_mode binary_cross_entropy.default xlogy.Tensor special_xlog1py.default
    pow.Scalar index.Tensor index_fill.int_Scalar index_fill.int_Tensor addr.default isin.Tensor_Tensor
"""


def _order(tensor: torch.Tensor) -> list[int]:
    """The dimensions that matter to the layout, from outermost to innermost."""
    strides = {dim: hint(stride) for dim, stride in enumerate(tensor.stride()) if hint(tensor.shape[dim]) != 1}
    return sorted((dim for dim, stride in strides.items() if stride), key=lambda dim: -(strides[dim] or 0))


def _orders(results: Any) -> list[list[int]]:
    return [_order(result) for result in flatten(results)]


def _is_permuted(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (order := _order(x)) != sorted(order)


def _is_reordered(x: Any) -> bool:
    """The stride of a dimension of size one moves no element, but can decide the order of a result."""
    if not isinstance(x, torch.Tensor) or not all(map(has_example, (*x.shape, *x.stride()))):
        return _is_permuted(x)
    shape, strides = [hint(size) or 1 for size in x.shape], [hint(stride) or 0 for stride in x.stride()]
    spans = [*map(operator.mul, shape, strides), 1]
    return _is_permuted(x) or any(hint(size) == 1 and strides[d] != spans[d + 1] for d, size in enumerate(x.shape))


def _like(result: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    if not _is_permuted(real):
        return result
    order = sorted(range(real.ndim), key=lambda dim: (-real.stride()[dim], -real.shape[dim]))
    blank = torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device)
    return torch.ops.aten.copy.default(blank, result)


def _corrected(op: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(_is_reordered, flatten(args))):
        return NotImplemented
    if op is torch.ops.aten.index.Tensor and any(index is not None and index.itemsize == 1 for index in args[1]):
        return NotImplemented  # a mask, so the shape comes from data
    if "batch_norm" in str(op) and args[0].ndim > 3 and _order(args[0])[-1] == 1:
        return NotImplemented  # channels last, which is common and reported rightly
    try:
        real = run_on_dummies(op, args, kwargs, 1 if "div" in str(op) else 0)
    except (RuntimeError, TypeError, AssertionError):  # such as a GPU that isn't here
        return NotImplemented
    if _orders(real) == _orders(run_untraced(op, args, kwargs)):
        return NotImplemented
    plain = map_leaves(lambda x: x.clone(memory_format=torch.contiguous_format) if _is_reordered(x) else x, args)
    reals = flatten(real)
    return map_leaves(lambda result: _like(result, next(reals)), op(*plain, **kwargs))


def _scaled(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A sum is only misreported if it has an `alpha`, and most have none."""
    return NotImplemented if kwargs.get("alpha", 1) == 1 else _corrected(op, *args, **kwargs)


def _unbroadcast(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch 2.11 says that a write into a copy of a broadcast tensor leaves it broadcast."""
    if not any(hint(stride) == 0 and hint(size) != 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
        return NotImplemented
    if 0 in map(hint, x.shape):  # its clone would be broadcast too
        return NotImplemented
    return op(x.clone(), *args, **kwargs)


def _refuse_partial_unfold(windows: torch.Tensor, shape: Any, dim: int, size: int, step: int) -> Any:
    """A write through `unfold` is traced as its gradient, which zeroes every element that is in no window."""
    if not autograd_is_running() and shape and windows.shape[dim % len(shape)] * size < shape[dim]:
        raise NotImplementedError("it loses the elements that a write through `unfold` passes over")
    return NotImplemented


@functools.cache
def stride_corrections() -> dict[Any, Callable[..., Any]]:
    """A table of decompositions for AOTAutograd and torch.export. It also fixes a few operators that trace to wrong
    values.
    """
    operators = (find_operator(f"aten.{name}") for name in _MISREPORTED.split())
    scatters = (find_operator(f"aten.{name}_scatter.default") for name in ("slice", "select", "diagonal"))
    table: dict[Any, Callable[..., Any]] = {op: functools.partial(_corrected, op) for op in operators}
    table |= {op: functools.partial(_scaled, op) for op in (torch.ops.aten.add.Tensor, torch.ops.aten.sub.Tensor)}
    table[torch.ops.aten.unfold_backward.default] = _refuse_partial_unfold
    table[torch.ops.aten.multilabel_margin_loss.default] = lambda *args: multilabel_margin_loss(*args)[0]
    table[torch.ops.aten.multilabel_margin_loss_backward.default] = multilabel_margin_loss_backward  # it has no fake
    return with_dtype_corrections(table | {op: functools.partial(_unbroadcast, op) for op in scatters})
