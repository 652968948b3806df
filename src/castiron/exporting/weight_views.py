"""Recomputes a tensor outside state_dict from the weight that it is a view of, so that it follows `swap_weights`."""

from functools import partial

import torch
from torch.fx import Node

from castiron.errors import CastironError
from castiron.frontend.rewriting import insert_before
from castiron.interpret.memory import byte_span

aten = torch.ops.aten


def take_from_weight(node: Node, view: torch.Tensor, source: Node | None, weight: torch.Tensor, name: str) -> None:
    """`node` and `source` are the arguments of a graph that stand for the two tensors."""
    order = sorted(range(weight.ndim), key=lambda dim: -weight.stride()[dim])
    start = view.data_ptr() - weight.data_ptr()
    is_inside = start >= 0 and start + byte_span(view) <= weight.nbytes and weight.permute(order).is_contiguous()
    is_plain = not any(x.is_conj() or x.is_neg() for x in (view, weight))
    if source is None or not (is_inside and is_plain) or start % view.itemsize or weight.nbytes % view.itemsize:
        raise CastironError(
            f"A tensor that isn't in state_dict shares memory with {name}, and wouldn't follow a swap of the weights. "
            "Take that view in forward, or clone it."
        )
    add = partial(insert_before, next(x for x in node.graph.nodes if x.op != "placeholder"))
    with source.meta["val"].fake_mode:
        flat = add(aten.clone.default, add(aten.permute.default, source, order), memory_format=torch.contiguous_format)
        flat = add(aten.view.dtype, add(aten.view.default, flat, [-1]), view.dtype)
        taken = add(aten.as_strided.default, flat, view.shape, view.stride(), start // view.itemsize)
        node.replace_all_uses_with(add(aten.clone.default, taken, memory_format=torch.contiguous_format))
