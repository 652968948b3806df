"""Decides whether double backward (`create_graph`) could give nonzero second derivatives, and so must be refused."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import differentiated

aten = torch.ops.aten
# Operators whose derivative is zero with respect to the operand at this position.
_FLAT: dict[Any, int] = {aten.threshold_backward: 1, aten.hardtanh_backward: 1, aten.leaky_relu_backward: 1}
_FLAT |= dict.fromkeys((aten.sgn, aten.sign, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like), 0)
_FLAT |= dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided), 0)


def has_second_derivative(joint: GraphModule, outputs: int) -> bool:
    """Whether any gradient depends differentiably on an input. Gradients follow the first `outputs` results."""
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
