"""Recovers the guards that tracing leaves out because it assumes that every size is at least 2.

`x.flatten()[:4]` is traced as four elements of any matrix, and one of 1 x 3 has three.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat import exported
from castiron.compat.dynamo import all_calls


def _margins(node: Node) -> list[Any]:
    """Numbers whose sign decides what the operator does."""
    args: Any = torch.fx.node.map_arg(node.args, lambda source: source.meta.get("val"))
    match str(node.target), args:
        case ("aten.slice.Tensor", [x, dim, *ends]) | ("aten.slice_scatter.default", [x, _, dim, *ends]):
            return [x.shape[dim] + sign * end for end in ends[:2] if end is not None for sign in (1, -1)]
        case ("aten.select.int", [x, dim, at]) | ("aten.select_scatter.default", [x, _, dim, at]):
            return [x.shape[dim] - 1 - at, x.shape[dim] + at]
        case "aten.squeeze.default", [x]:
            return [size - 2 for size in x.shape]
        case "aten.squeeze.dim" | "aten.squeeze.dims", [x, dims] if x.ndim:
            return [x.shape[dim] - 2 for dim in ([dims] if isinstance(dims, int) else dims)]
        case name, [_, _, True, *_] if "upsample" in name:  # aligning the corners divides by one less than each size
            return [size - 2 for size in node.meta["val"].shape[2:]]
    return []


def unguarded(module: GraphModule, ranges: Mapping[Any, tuple[int, int]]) -> Iterator[str]:
    """The text of each such guard that `ranges` don't already imply."""
    margins = (margin for node in all_calls(module) for margin in _margins(node))
    for margin in {str(margin): margin for margin in margins if isinstance(margin, torch.SymInt)}.values():
        if text := exported.assumed_nonnegative(margin, ranges):
            yield text
