"""Which arguments of a graph are a module's parameters and buffers, and whether they have changed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.fx import GraphModule


def which_are_weights(captured: GraphModule, inputs: Sequence[Any]) -> list[bool]:
    """For each argument of Dynamo's graph. A tensor that only has a static address is not one."""
    return [
        isinstance(value, torch.nn.Parameter)
        or "._buffers[" in getattr(getattr(node, "_dynamo_source", None), "name", "")
        for node, value in zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=True)
    ]


def weight_arguments(captured: GraphModule, inputs: Sequence[Any], aten: GraphModule) -> frozenset[int]:
    """Of the ATen graph that AOTAutograd made from Dynamo's."""
    held = which_are_weights(captured, inputs)
    found = set()
    for number, node in enumerate(aten.graph.find_nodes(op="placeholder")):
        source = node.meta.get("desc")
        while isinstance(source, SubclassGetAttrAOTInput):
            source = source.base
        if isinstance(source, PlainAOTInput) and held[source.idx]:
            found.add(number)
    return frozenset(found)


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """How often each has been written in place, as far as PyTorch counts."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
