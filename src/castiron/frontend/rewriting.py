"""Replaces a node of an ATen graph by others."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from castiron.compat.joint import same_layout
from castiron.compat.symbolic import typical
from castiron.ir.layout import stride_order

ALIASES = (torch.ops.aten.alias.default, torch.ops.aten.detach.default)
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


def without_aliases(node: Node) -> Node:
    while node.target in ALIASES:
        (node,) = node.all_input_nodes
    return node


def operands_of(node: Node) -> list[Node]:
    """The arguments that are nodes. Unlike `all_input_nodes`, it has one that is given twice twice."""
    return [argument for argument in node.args if isinstance(argument, Node)]


def sizes_of(anchor: Node, source: Node, strides: bool = False) -> list[Any]:
    """A tensor's sizes or strides, as arguments for a call before `anchor`."""
    value, ask = source.meta["val"], torch.ops.aten.sym_stride.int if strides else torch.ops.aten.sym_size.int
    numbers = enumerate(value.stride() if strides else value.shape)
    return [n if isinstance(n, int) else insert_before(anchor, ask, source, dim) for dim, n in numbers]


def laid_out_like(old: Node, new: Node, anchor: Node) -> Node:
    """`new` in the order of the dense `old`, on which the views of that were traced."""
    if same_layout(value := old.meta["val"], new.meta["val"]):
        return new
    order = stride_order([typical(stride) for stride in value.stride()])
    blank = insert_before(
        anchor,
        torch.ops.aten.empty_permuted.default,
        sizes_of(anchor, new),
        list(order),
        dtype=value.dtype,
        device=value.device,
    )
    return insert_before(anchor, torch.ops.aten.copy.default, blank, new)
