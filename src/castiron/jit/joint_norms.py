"""Splits batch and group norms into their statistics and a pointwise step, which the backward can then recompute."""

import operator
from functools import partial

import torch
from torch.fx import Node

from castiron.compat.joint import same_layout, traced_in_backward
from castiron.frontend.rewriting import ALIASES, insert_before, replace

aten = torch.ops.aten

_BATCH_NORMS = (aten._native_batch_norm_legit_functional.default, aten._native_batch_norm_legit.no_stats)


def _uses_own_statistics(node: Node) -> bool:
    return node.target is aten.native_group_norm.default or (node.target in _BATCH_NORMS and node.args[-3] is True)


def _mask_from_input(result: Node) -> None:
    """A ReLU's backward reads its result. The norm's input has the same signs to give, and is being read anyway."""
    found = [user for user in result.users if user.target is aten.relu.default]
    for node in found:
        for user in list(node.users):
            if user.target in ALIASES:
                found.append(user)
            elif user.target is aten.threshold_backward.default and user.args[1:] == (node, 0):
                user.update_arg(1, result)


def split_norm(node: Node) -> None:
    if not _uses_own_statistics(node) or traced_in_backward(node):
        return
    results = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    x, weight, bias = node.args[:3]
    y, statistic = node.meta["val"][:2]
    assert isinstance(x, Node)
    is_precise = statistic.dtype == torch.promote_types(y.dtype, torch.float32)
    is_dense = same_layout(x.meta["val"], y)
    if len(results) < len(node.users) or not {0, 1, 2} <= results.keys() or not is_precise or not is_dense:
        return
    channels = y.shape[1]
    if not all(isinstance(size, int) and size for size in (channels, statistic.shape[-1])):
        return
    for n in (1, 2):
        node.append(results[n])
    add, ones = partial(insert_before, results[0]), [1] * (y.ndim - 2)

    def by_channel(value: Node) -> Node:
        if value.meta["val"].ndim == 2:  # a statistic for each group of each image
            each = channels // value.meta["val"].shape[1]
            value = add(aten.expand.default, add(aten.unsqueeze.default, value, 2), [-1, -1, each])
            value = add(aten.clone.default, value, memory_format=torch.contiguous_format)
        return add(aten.view.default, value, [-1, channels, *ones])

    centred, gain = add(aten.sub.Tensor, x, by_channel(results[1])), by_channel(results[2])
    if isinstance(weight, Node):
        gain = add(aten.mul.Tensor, gain, by_channel(weight))
    if isinstance(bias, Node):
        new = add(aten.addcmul.default, by_channel(bias), centred, gain)
    else:
        new = add(aten.mul.Tensor, centred, gain)
    if new.meta["val"].dtype != y.dtype:
        new = add(aten._to_copy.default, new, dtype=y.dtype)
    if same_layout(new.meta["val"], y):
        replace(results[0], new)
        _mask_from_input(new)
