"""Eager PyTorch, but breaking ties in sort, topk, kthvalue and median as a stable sort does."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter

from castiron.compat.dynamo import all_calls


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Tensor, ...]:
    return tuple(x.sort(dim=dim, descending=descending, stable=True))


def _topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, ...]:
    return tuple(part.narrow(dim, 0, k).contiguous() for part in _sort(x, dim, largest))


def _at_ranks(x: Tensor, ranks: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    picked = (part.gather(dim, ranks) for part in _sort(x, dim))
    return tuple(part if keepdim else part.squeeze(dim) for part in picked)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    return _at_ranks(x, torch.full_like(x.narrow(dim, 0, 1), k - 1, dtype=torch.int64), dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, ...]:
    numbers = (~x.isnan()).sum(dim, keepdim=True)  # which is also the rank of the first NaN
    middle = (numbers - 1).clamp_min(0) // 2
    return _at_ranks(x, middle if skips_nan else middle.where(numbers == x.shape[dim], numbers), dim, keepdim)


_STABLE: dict[str, Callable[..., Any]] = {
    "aten.sort.default": _sort,
    "aten.sort.stable": _sort,
    "aten.topk.default": _topk,
    "aten.kthvalue.default": _kthvalue,
    "aten.median.dim": partial(_median, False),
    "aten.nanmedian.dim": partial(_median, True),
}


def _may_tie(gm: GraphModule) -> bool:
    return any(str(node.target) in _STABLE for node in all_calls(gm))


class StableEager(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        has_rows = str(target) in _STABLE and args[0].ndim and args[0].numel()
        return (_STABLE[str(target)] if has_rows else target)(*args, **kwargs)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The bodies of branches and loops break ties in the same way."""
        found = super().get_attr(target, args, kwargs)
        return StableEager(found).run if isinstance(found, GraphModule) and _may_tie(found) else found
