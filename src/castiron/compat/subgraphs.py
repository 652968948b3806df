"""Subgraphs that a server such as vLLM has split from a Dynamo graph, and passes in with fake inputs."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg


def fingerprint(gm: GraphModule, inputs: Sequence[Any]) -> str:
    """Equal, within one process, only for graphs with the same operations and the same kinds of inputs."""
    numbers: dict[Any, Any] = {node: (Ellipsis, n) for n, node in enumerate(gm.graph.nodes)}
    storages: dict[int, int] = {}
    lines: list[object] = []
    for node in numbers:
        owner = id(gm) if node.op in ("get_attr", "call_module") else None
        target = None if node.op == "placeholder" else node.target
        lines.append((node.op, owner, target, map_arg((node.args, node.kwargs), numbers.__getitem__)))
    for x in inputs:
        if isinstance(x, torch.Tensor):
            storage = storages.setdefault(x.untyped_storage()._cdata, len(storages))
            x = type(x), x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, storage
        lines.append(x)
    return repr(lines)


def outlives_the_process(gm: GraphModule) -> bool:
    """Whether the graph can be cached on disk. A user's Triton kernel, for one, has only a per-process number."""
    return not any(
        node.op in ("get_attr", "call_module") or isinstance(node.target, HigherOrderOperator)
        for node in gm.graph.nodes
    )


def returns_a_tuple(gm: GraphModule) -> bool:
    return isinstance(gm.graph.output_node().args[0], tuple | list)


def returning_a_tuple(gm: GraphModule) -> GraphModule:
    """A copy in the form that AOTAutograd wants."""
    graph = copy.deepcopy(gm.graph)
    if not returns_a_tuple(gm):
        output = graph.output_node()
        output.args = ((output.args[0],),)
    return GraphModule(gm, graph)


def tracing_of(inputs: Sequence[Any]) -> AbstractContextManager[Any]:
    """The inputs may belong to another fake mode than Dynamo's, which may be long gone."""
    modes = (x.fake_mode for x in inputs if isinstance(x, FakeTensor))
    context: AbstractContextManager[Any] = tracing(
        TracingContext(next(modes, None) or FakeTensorMode(shape_env=ShapeEnv()))
    )
    return context
