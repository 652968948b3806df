"""Rewrites of the joint graph that let the min-cut partitioner save less for backward."""

from functools import partial

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import checkpointed, same_layout, storage_of, surely_positive, traced_in_backward
from castiron.frontend.rewriting import insert_before, replace, sizes_of
from castiron.jit.joint_norms import split_norm
from castiron.jit.permutations import gather_by_inverses
from castiron.jit.pool_offsets import save_pool_offsets
from castiron.jit.quantised_operands import quantise_in_forward

aten = torch.ops.aten

# For each operator, the argument of which it reads only the shape.
_SHAPE_ONLY: dict[object, int] = {
    **dict.fromkeys((aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like), 0),
    **dict.fromkeys((aten.new_zeros, aten.new_ones, aten.new_full, aten.new_empty, aten.new_empty_strided), 0),
    **dict.fromkeys((aten.nll_loss_backward, aten.nll_loss2d_backward, aten.max_pool2d_with_indices_backward), 1),
    **dict.fromkeys((aten.avg_pool2d_backward, aten.avg_pool3d_backward, aten._adaptive_avg_pool2d_backward), 1),
}


def _decompose_log_softmax(node: Node) -> None:
    """Backward can then recompute the result from the input and each row's maximum and sum."""
    source, dim = node.args[:2]
    result = node.meta["val"]
    assert isinstance(source, Node)
    if result.ndim == 0 or not surely_positive(result.shape[dim]):
        return
    add = partial(insert_before, node)
    wide = torch.promote_types(result.dtype, torch.float32)
    x = source if source.meta["val"].dtype == wide else add(aten._to_copy.default, source, dtype=wide)
    shifted = add(aten.sub.Tensor, x, add(aten.amax.default, x, [dim], True))
    total = add(aten.sum.dim_IntList, add(aten.exp.default, shifted), [dim], True)
    new = add(aten.sub.Tensor, shifted, add(aten.log.default, total))
    if wide != result.dtype:
        new = add(aten._to_copy.default, new, dtype=result.dtype)
    if not new.meta["val"].is_contiguous():
        new = add(aten.clone.default, new, memory_format=torch.contiguous_format)
    replace(node, new)


def _keep_shape_only(node: Node, position: int) -> None:
    source = node.args[position]
    if not isinstance(source, Node) or traced_in_backward(source) or storage_of(source) is None:
        return
    add, value = partial(insert_before, node), source.meta["val"]
    shape, strides = sizes_of(node, source), sizes_of(node, source, strides=True)
    node.update_arg(position, add(aten.empty_strided.default, shape, strides, dtype=value.dtype, device=value.device))


def _before_round_trip(cast: Node) -> Node | None:
    """The value that was widened to float32 only for this cast to narrow it again, as in LoRA under autocast."""
    wide = cast.all_input_nodes[0]
    if wide.target is not aten._to_copy.default or wide.meta["val"].dtype is not torch.float32:
        return None
    before, after = wide.all_input_nodes[0].meta["val"], cast.meta["val"]
    is_exact = after.dtype in (torch.bfloat16, torch.float16) and before.device == after.device
    return wide.all_input_nodes[0] if is_exact and storage_of(cast) and same_layout(before, after) else None


def _merge_equal_casts(joint: GraphModule) -> None:
    """Autocast casts an activation once for each matmul that reads it. Saving one copy is enough."""
    returned = {storage_of(node) for node in joint.graph.output_node().all_input_nodes}
    first: dict[object, Node] = {}
    for node in joint.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if not traced_in_backward(node) and storage_of(node) not in returned:
            key = node.args, tuple(node.kwargs.items()), checkpointed(node), node.meta.get("ac_graph_id")
            if (equal := _before_round_trip(node) or first.setdefault(key, node)) is not node:
                replace(node, equal)


def prepare_for_partition(joint: GraphModule) -> None:
    for node in list(joint.graph.nodes):
        if node.target is aten._log_softmax.default:
            _decompose_log_softmax(node)
        elif (position := _SHAPE_ONLY.get(getattr(node.target, "overloadpacket", None))) is not None:
            if traced_in_backward(node):
                _keep_shape_only(node, position)
        else:
            split_norm(node)
    save_pool_offsets(joint)
    gather_by_inverses(joint)
    _merge_equal_casts(joint)
    quantise_in_forward(joint)
