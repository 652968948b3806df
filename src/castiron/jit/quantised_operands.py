"""Lets the forward quantise the saved operands of the backward's float8 matmuls.

As torchao writes it, each matmul quantises its own operands, so the backward finds each activation's and each weight's
maximum again. In the forward, one kernel can write the tensor in both layouts, and one byte for each element is saved.
"""

import torch
from torch.fx import GraphModule, Node

from castiron.compat import joint as tags
from castiron.frontend.rewriting import insert_before, replace
from castiron.jit import recompute_costs

aten = torch.ops.aten

_MATMULS = ("_scaled_mm", "_scaled_mm_v2")
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.t.default)
_MAXIMA = (aten.max.default, aten.amax.default)


def _is_elementwise(node: Node) -> bool:
    is_pointwise = node.target is aten._to_copy.default or torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise and not node.is_impure() and not recompute_costs.is_random(node)


def _quantising(joint: GraphModule) -> list[Node]:
    """The views, elementwise operators and maxima that lead to the operands, in the graph's order."""
    found: set[Node] = set()
    for node in reversed(joint.graph.nodes):
        if node in found or getattr(getattr(node.target, "overloadpacket", None), "__name__", "") in _MATMULS:
            found.update(
                x
                for x in node.all_input_nodes
                if x.op == "call_function"
                if _is_elementwise(x) or x.target in _MAXIMA or recompute_costs.is_view(x)
            )
    return [node for node in joint.graph.nodes if node in found]


def _is_checkpointed(node: Node) -> bool:
    """Whether the user has asked for its operands, or for what reads them, to be recomputed."""
    return any(tags.checkpointed(each) for x in node.all_input_nodes for each in (x, *x.users))


def _is_in_backward(node: Node) -> bool:
    return tags.traced_in_backward(node) or tags.is_tangent(node)


def _move_to_forward(node: Node) -> None:
    """Next to its operands, so that it can share their kernels and doesn't keep them alive."""
    tags.release_from_backward(node)
    last = max(node.all_input_nodes)
    if last.op != "placeholder":
        last.append(node)
    elif (first := min(last.users)) is not node:
        first.prepend(node)


def _key(node: Node, first: object) -> str:
    """As text, since 0.0 equals -0.0 and 1 equals True."""
    return repr((node.target, first, node.args[1:], node.kwargs))


def _before_view(node: Node, known: dict[str, Node]) -> Node | None:
    """The node's value, if an earlier one does the same to a tensor of which it reads a reshape or the transpose."""
    view = node.args[0]
    if not isinstance(view, Node) or view.target not in _VIEWS or not (same := known.get(_key(node, view.args[0]))):
        return None
    if node.target is aten.max.default:
        return same
    others = (x.meta.get("val") for x in (*node.args[1:], *node.kwargs.values()) if isinstance(x, Node))
    by_scalars = all(isinstance(x, torch.Tensor) and x.ndim == 0 for x in others)
    if not _is_elementwise(node) or not by_scalars or not view.meta["val"].ndim or not same.meta["val"].ndim:
        return None
    if view.target is not aten.t.default and not tags.is_contiguous(same.meta["val"]):
        return None
    moved = insert_before(
        node, view.target if view.target is aten.t.default else aten.view.default, same, *view.args[1:]
    )
    return moved if tags.same_layout(moved.meta["val"], node.meta["val"]) else None


def quantise_in_forward(joint: GraphModule) -> None:
    """Merges equal steps, and leaves the partitioner to choose where those that need no gradient run."""
    returned = {tags.storage_of(node) for node in joint.graph.output_node().all_input_nodes}
    known: dict[str, Node] = {}
    for node in _quantising(joint):
        if not node.args or not node.all_input_nodes or _is_checkpointed(node) or tags.storage_of(node) in returned:
            continue
        if found := _before_view(node, known):
            replace(node, found)
            node = found
        if (same := known.setdefault(_key(node, node.args[0]), node)) is not node:
            replace(node, same)
        elif _is_in_backward(node) and not any(map(_is_in_backward, node.all_input_nodes)):
            _move_to_forward(node)
