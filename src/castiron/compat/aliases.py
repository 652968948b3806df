"""The returned views that AOTAutograd would get wrong.

It makes each again from its base. Where it can't replay the view's operators, as when they take a size that varies, it
applies the view's strides to the base, which is right only if both read their memory alike.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule

from castiron.compat.dynamo import example_of, memory_of


def _goes_by_strides(output: Any) -> bool:
    if (views := output.view_meta_sequence) is None:
        return output.output_type is OutputType.alias_of_input
    return any(view.has_symbolic_inputs for view in views.sequence)


def _cause(view: torch.Tensor, bases: Sequence[torch.Tensor]) -> str | None:
    if view.is_neg() or any(base.is_conj() or base.is_neg() for base in bases):
        return "the signs of a returned view of a lazy conjugate"
    own = view.dtype.to_real()
    for base in bases:
        part = base.dtype.to_real()
        if part.itemsize != own.itemsize or (view.is_complex() and part != own):
            return f"a returned {view.dtype} view of a {base.dtype} argument"
    return None


def refuse_misread_views(gm: GraphModule, outputs: Sequence[Any]) -> None:
    """`gm` is Dynamo's graph, and `outputs` is what AOTAutograd has noted of its results."""
    if not any(map(_goes_by_strides, outputs)):
        return
    arguments: dict[object, list[torch.Tensor]] = {}
    for node in gm.graph.find_nodes(op="placeholder"):
        if (argument := example_of(node)) is not None:
            arguments.setdefault(memory_of(node), []).append(argument)
    for node in gm.graph.output_node().all_input_nodes:
        if (view := example_of(node)) is not None and (cause := _cause(view, arguments.get(memory_of(node), ()))):
            raise NotImplementedError(f"it would misread {cause}")
