"""Norms of half precision with float32 weights, as autocast makes them.

Their CPU kernels keep the mean and the scale in float32 for the backward. Their fake versions round both to half
precision, which spoils the gradients wherever the mean is large beside the spread.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from castiron.compat.operators import find_operator

_NORMS = """
    native_layer_norm.default native_group_norm.default
    _native_batch_norm_legit_functional.default _native_batch_norm_legit.no_stats
"""


def _in_float32(op: Any, otherwise: Callable[..., Any] | None, x: torch.Tensor, *args: Any) -> Any:
    wide_weights = any(isinstance(arg, torch.Tensor) and arg.dtype is torch.float32 for arg in args)
    if not (x.is_cpu and x.itemsize == 2 and wide_weights):
        return otherwise(x, *args) if otherwise else NotImplemented
    result, *statistics = op(x.float(), *args)
    return result.to(x.dtype), *statistics


def with_wide_statistics(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """A table of decompositions for AOTAutograd, with these norms added."""
    norms = (find_operator(f"aten.{name}") for name in _NORMS.split())
    return {**table, **{op: functools.partial(_in_float32, op, table.get(op)) for op in norms}}
