"""Corrects operators whose fake versions report other dtypes than their kernels give, for mixed-dtype arguments.

On the CPU, a half-precision norm with float32 weights, as under autocast, saves its mean and scale in float32. Rounding
those spoils the gradients wherever the mean is large relative to the spread.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from castiron.compat.operators import find_operator, is_random
from castiron.compat.tracing import run_on_dummies, run_untraced
from castiron.frontend.values import flatten, map_leaves

_NORMS = """
    native_layer_norm.default native_group_norm.default
    _native_batch_norm_legit_functional.default _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_no_training.default
"""
_MISREPORTED = """
    binary_cross_entropy.default binary_cross_entropy_with_logits.default huber_loss.default soft_margin_loss.default
    normal.Tensor_Tensor
"""


def _in_float32(op: Any, otherwise: Callable[..., Any] | None, x: torch.Tensor, *args: Any) -> Any:
    wide_weights = any(isinstance(arg, torch.Tensor) and arg.dtype is torch.float32 for arg in args)
    if not (x.is_cpu and x.itemsize == 2 and wide_weights):
        return otherwise(x, *args) if otherwise else NotImplemented
    result, *statistics = op(x.float(), *args)
    return result.to(x.dtype), *statistics


def _real_dtype(op: Any, args: Any, kwargs: Any) -> torch.dtype:
    dtype: torch.dtype = (
        args[0] if is_random(op) else run_on_dummies(op, args, kwargs, 0, 1)
    ).dtype  # nothing is drawn
    return dtype


def _as_the_kernel(op: Any, otherwise: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> Any:
    dtypes = {x.dtype for x in flatten((args, kwargs)) if isinstance(x, torch.Tensor)}
    if len(dtypes) > 1:
        with suppress(RuntimeError, AssertionError):  # eager may refuse the call
            if (dtype := _real_dtype(op, args, kwargs)) != run_untraced(op, args, kwargs).dtype:
                wide = functools.reduce(torch.promote_types, dtypes)
                args, kwargs = map_leaves(lambda x: x.to(wide) if isinstance(x, torch.Tensor) else x, (args, kwargs))
                return op(*args, **kwargs).to(dtype)
    return otherwise(*args, **kwargs) if otherwise else NotImplemented


def with_dtype_corrections(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """A table of decompositions, with these operators added."""
    corrections = {**dict.fromkeys(_NORMS.split(), _in_float32), **dict.fromkeys(_MISREPORTED.split(), _as_the_kernel)}
    operators = {find_operator(f"aten.{name}"): correction for name, correction in corrections.items()}
    return {**table, **{op: functools.partial(correction, op, table.get(op)) for op, correction in operators.items()}}
