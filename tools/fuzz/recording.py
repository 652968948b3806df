"""Traces a function on real tensors, many times faster than AOTAutograd. It has no gradients or symbolic sizes."""

import operator

import torch
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.graph, self.constants, self.nodes = torch.fx.Graph(), {}, {}
        for n, x in enumerate(inputs):
            self.note(x, self.graph.placeholder(f"x{n}"))

    def note(self, value, node):
        node.meta["val"] = value  # which also keeps its id from being used again
        if isinstance(value, torch.Tensor):
            self.nodes.setdefault(id(value), node)
        for n, item in enumerate(value) if isinstance(value, tuple | list) else ():
            self.note(item, self.graph.create_node("call_function", operator.getitem, (node, n)))

    def node_of(self, value):
        if isinstance(value, torch.Tensor) and id(value) not in self.nodes:
            self.constants[name := f"constant{len(self.constants)}"] = value
            self.note(value, self.graph.create_node("get_attr", name))
        return self.nodes[id(value)] if isinstance(value, torch.Tensor) else value

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        operands = map_aggregate((args, kwargs or {}), self.node_of)
        if op._schema.is_mutable and (op is not torch.ops.aten.copy_.default or operands[0][0].op != "placeholder"):
            raise NotImplementedError(f"{op} wasn't made functional")
        result = op(*args, **kwargs or {})
        self.note(result, self.graph.create_node("call_function", op, *operands))
        return result


def record(function, inputs):
    """A functional graph, which ends in a `copy_` for each input that is written. This writes them too."""
    with _Recorder(inputs) as recorder:
        results = torch.func.functionalize(function)(*inputs)
    recorder.graph.output([recorder.node_of(result) for result in results])
    return torch.fx.GraphModule(recorder.constants, recorder.graph)
