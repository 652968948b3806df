"""What running a compiled graph needs to know of AOTAutograd. Importing that takes longer than a warm start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Boxed = Callable[[list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class AotWrapper:
    """What AOTAutograd does around the forward or inference graph on each call."""

    is_trivial: bool  # whether it does nothing but what the next two fields say
    written: tuple[int, ...]  # the arguments whose versions it bumps
    varying: tuple[tuple[int, set[int]], ...]  # results with symbolic sizes
    assumes_aliasing: bool  # whether it relies on how the arguments shared memory when they were traced


def base_layout(view: torch.Tensor) -> object:
    """In place of views that overlap, AOTAutograd passes the tensor that they came from. Dynamo doesn't guard it."""
    base = view._base
    return None if base is None else (tuple(base.shape), base.stride(), base.storage_offset(), base.dtype)
