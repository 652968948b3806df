"""Lets the forward save its activations in the layout that suits both passes, and has the backward expect them so."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import is_contiguous
from castiron.errors import CastironError
from castiron.ir.graph import Graph, Window
from castiron.ir.layout import dense_strides, same_strides, stride_order
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.program import Program, View


class SavedLayouts:
    """`outputs` is how many of the forward's results are the user's. The rest are saved."""

    def __init__(self, backward: GraphModule, outputs: int) -> None:
        self._backward, self._outputs = backward, outputs

    def _free_results(self, forward: GraphModule) -> dict[int, Node]:
        """The results that only the backward sees, each with its placeholder there."""
        placeholders = {node.name: node for node in self._backward.graph.find_nodes(op="placeholder")}
        results: Any = forward.graph.output_node().args[0]
        return {
            n: placeholders[node.name]
            for n, node in enumerate(results)
            if n >= self._outputs and isinstance(node, Node) and node.name in placeholders
            if is_contiguous(node.meta.get("val")) and node.meta["val"].ndim > 1 and not node.meta["val"].is_complex()
        }

    def join(self, forward: GraphModule, graph: Graph, lower: Callable[[GraphModule, Sequence[Any]], Graph]) -> Graph:
        """Frees the forward's saved results of which no view is returned. Layout assignment also gets the backward."""
        arguments = {node: n for n, node in enumerate(self._backward.graph.find_nodes(op="placeholder"))}
        windows = Counter(item.base for item in graph.returns if isinstance(item, Window))
        saved = {}
        for n, placeholder in self._free_results(forward).items():
            if isinstance(item := graph.returns[n], Window) and isinstance(item.base, int) and windows[item.base] == 1:
                node, strides = graph.outputs[item.base].node, graph.outputs[item.base].strides
                if item == Window(item.base, node.dtype, node.shape, strides or ()):
                    saved[item.base] = arguments[placeholder]
        has_choice = saved and any(isinstance(node, LayoutConstraint) for node in graph.nodes)
        try:
            backward = lower(self._backward, [None] * len(arguments)) if has_choice else None
        except CastironError:  # which is reported if the backward is ever run
            backward = None
        return replace(graph, saved=saved, backward=backward)

    def adopt(self, forward: GraphModule, program: Program) -> None:
        """The backward's graph stays right for PyTorch too, with a copy to the traced strides that castiron skips."""
        graph = self._backward.graph
        for n, placeholder in self._free_results(forward).items():
            view, traced = program.returns[n], placeholder.meta["val"]
            if not isinstance(view, View) or same_strides(view.shape, view.strides, dense_strides(view.shape)):
                continue
            with graph.inserting_before(min(placeholder.users, default=graph.output_node())):
                copy = graph.call_function(
                    torch.ops.aten.clone.default, (placeholder,), {"memory_format": torch.contiguous_format}
                )
            placeholder.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore[misc]
            with traced.fake_mode:
                placeholder.meta["val"] = _laid_out(traced, view)
            copy.meta["val"] = traced
        self._backward.recompile()


def _laid_out(traced: torch.Tensor, view: View) -> torch.Tensor:
    """A fake tensor with the view's strides. Those are numbers, or else dense in some order."""
    if len(numbers := [stride for stride in view.strides if isinstance(stride, int)]) == traced.ndim:
        return traced.new_empty_strided(traced.shape, numbers)
    order = stride_order(view.strides)
    dense = traced.new_empty([traced.shape[dim] for dim in order])
    return dense.permute(sorted(range(len(order)), key=order.__getitem__))
