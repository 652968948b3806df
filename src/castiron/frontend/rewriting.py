"""Replaces a node of an ATen graph by others."""

from typing import Any

from torch.fx import Node
from torch.fx.node import map_arg

# What a replacement inherits: the user's line, the half of a joint graph, and the marks of activation checkpointing.
_INHERITED = (
    "stack_trace",
    "nn_module_stack",
    "seq_nr",
    "partitioner_tag",
    "recompute",
    "ac_graph_id",
    "original_aten",
)


def insert_before(anchor: Node, operator: Any, *args: Any, **kwargs: Any) -> Node:
    """A new call, with its example value. The fake mode of the graph's values must be active."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(operator, args, kwargs)
    node.meta = {key: anchor.meta[key] for key in _INHERITED if key in anchor.meta}
    values, named = map_arg((args, kwargs), lambda source: source.meta["val"])
    node.meta["val"] = operator(*values, **named)
    return node


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
