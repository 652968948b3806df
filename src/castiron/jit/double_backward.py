"""Whether a backward's gradients would have derivatives of their own, under `create_graph`."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import differentiated

aten = torch.ops.aten
# Operators that have no slope in the operand at this position.
_FLAT: dict[Any, int] = {aten.threshold_backward: 1, aten.hardtanh_backward: 1, aten.leaky_relu_backward: 1}
_FLAT |= dict.fromkeys((aten.sgn, aten.sign, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like), 0)
_FLAT |= dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided), 0)


def has_second_derivative(joint: GraphModule, outputs: int) -> bool:
    """Whether any gradient varies smoothly with an input. They follow the forward's `outputs` in the joint graph."""
    varying = set(differentiated(joint))
    for node in joint.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex()):
            flat = _FLAT.get(getattr(node.target, "overloadpacket", None))
            operands = node.all_input_nodes if flat is None else node.args[:flat]
        else:
            operands = node.all_input_nodes if isinstance(value, tuple | list) else ()
        if not varying.isdisjoint(operands):
            varying.add(node)
    results: Any = joint.graph.output_node().args[0]
    return any(isinstance(node, Node) and node in varying for node in results[outputs:])
