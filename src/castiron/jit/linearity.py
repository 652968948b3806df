"""Finds the values of a backward that are proportional to one number from upstream, as those of a loss are."""

from collections.abc import Container

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import is_tangent
from castiron.jit.recompute_costs import is_size_arithmetic, is_view

aten = torch.ops.aten
prims = torch.ops.prims

Factors = dict[Node, Node | None]

# A loss is scaled so that its gradients don't underflow in a narrower range than these have.
_WIDE_RANGE = (torch.bfloat16, torch.float32, torch.float64)
_IN_FIRST = (
    *(aten._to_copy, prims.convert_element_type, aten.clone, aten.neg, aten.sum, aten.div),
    *(aten.nll_loss_backward, aten._log_softmax_backward_data, aten.tanh_backward, aten.sigmoid_backward),
    aten.native_dropout_backward,
)


def _is_zero(value: object) -> bool:
    if isinstance(value, Node):
        return value.target is aten.scalar_tensor.default and _is_zero(value.args[0])
    return isinstance(value, int | float) and value == 0


def is_linear(node: Node, gradients: Container[Node]) -> bool:
    """In those of its arguments that are `gradients`, taken together."""
    varying = [n for n, arg in enumerate(node.args) if isinstance(arg, Node) and arg in gradients]
    operator = getattr(node.target, "overloadpacket", None)
    if operator in (aten.mul, aten.mm):
        return len(varying) == 1
    if operator in (aten.add, aten.sub):
        return varying == [0, 1]
    if operator is aten.where:
        return all(n in varying or _is_zero(node.args[n]) for n in (1, 2)) and 0 not in varying
    if operator is aten.masked_fill:
        return varying == [0] and _is_zero(node.args[2])
    is_plain = operator in _IN_FIRST and not node.kwargs.get("rounding_mode")
    return varying == [0] and (is_plain or (is_view(node) and node.target is not aten.view.dtype))


def _if_number(node: Node) -> Node | None:
    return node if all(isinstance(size, int) and size == 1 for size in node.meta["val"].shape) else None


def scalar_factors(joint: GraphModule) -> Factors:
    """For each tensor that depends on a tangent: the earliest number to which it is proportional, if there is one."""
    factors: Factors = {}
    for node in joint.graph.nodes:
        sources = {factors[source] for source in node.all_input_nodes if source in factors}
        if is_size_arithmetic(node) or not (sources or is_tangent(node)):
            continue
        value = node.meta.get("val")
        if not isinstance(value, torch.Tensor) or value.dtype not in _WIDE_RANGE:
            factors[node] = None
        elif (factor := sources.pop() if len(sources) == 1 else None) and is_linear(node, factors):
            factors[node] = factor if factor.meta["val"].device == value.device else _if_number(node)
        else:
            factors[node] = _if_number(node)
    return factors
