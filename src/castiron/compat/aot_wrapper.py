"""What a compiled graph needs to know about AOTAutograd's runtime wrapper, without the slow import of AOTAutograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Boxed = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class AotWrapper:
    """What AOTAutograd does around the forward or inference graph on each call."""

    is_trivial: bool  # it does nothing but what the next two fields describe
    written: tuple[int, ...]  # the arguments whose versions it bumps
    varying: tuple[tuple[int, set[int]], ...]  # results with symbolic sizes
    assumes_aliasing: bool  # it relies on the arguments aliasing as they did when traced


def base_layout(view: torch.Tensor) -> object:
    """The layout of a view's base. AOTAutograd passes the base in place of overlapping views, and Dynamo doesn't guard
    it.
    """
    base = view._base
    return None if base is None else (tuple(base.shape), base.stride(), base.storage_offset(), base.dtype)
