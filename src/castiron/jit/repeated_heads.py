"""Grouped-query attention whose model repeats its keys and values for each head. Kernels need no such copy."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from castiron.compat.joint import same_layout
from castiron.frontend.attention_operators import BACKWARD
from castiron.frontend.rewriting import insert_before, laid_out_like, replace
from castiron.jit.recompute_costs import elements

aten = torch.ops.aten
RESHAPES = (aten.view.default, aten._unsafe_view.default)
MOVES = (
    *RESHAPES,
    aten.clone.default,
    aten.expand.default,
    aten.transpose.int,
    aten.permute.default,
    aten.unsqueeze.default,
)


def _first(node: Node) -> Node:
    source = node.args[0]
    assert isinstance(source, Node)
    return source


def _is_cast(node: Node) -> bool:
    return node.target is aten._to_copy.default and node.meta["val"].device == _first(node).meta["val"].device


def cast_before_repeating(node: Node) -> None:
    """Autocast rounds the repeated copy. Rounding first leaves only views and copies after it."""
    while node.target in MOVES:
        node = _first(node)
    if not _is_cast(node):
        return
    chain = [source := _first(node)]
    while source.target in MOVES and elements(source) == elements(node):
        chain.append(source := _first(source))
    if elements(source) < elements(node):
        new = insert_before(node, aten._to_copy.default, source, dtype=node.meta["val"].dtype)
        for step in reversed(chain[:-1]):
            is_view = step.target in RESHAPES and not same_layout(
                new.meta["val"].to(_first(step).meta["val"].dtype), _first(step).meta["val"]
            )
            if is_view:
                return
            new = insert_before(node, step.target, new, *step.args[1:], **step.kwargs)
        replace(node, laid_out_like(node, new, node))


def _unrepeated(node: Any) -> Node | None:
    """[batch, head, 1, position, channel], if the node is that with each head several times in a row."""
    if node.target not in RESHAPES:
        return None
    source = _first(node)
    source = _first(source) if source.target is aten.clone.default else source
    if source.target is not aten.expand.default:
        return None
    single, many, merged = (list(map(str, x.meta["val"].shape)) for x in (_first(source), source, node))
    is_repeat = (
        len(single) == 5 and single == [*many[:2], "1", *many[3:]] and [many[0], *many[3:]] == [merged[0], *merged[2:]]
    )
    return _first(source) if is_repeat else None


def _summed(gradient: Node | None, single: Node) -> Node | None:
    """The sum that takes a repeated tensor's gradient to that of `single`, if nothing else reads it on the way."""
    node = gradient
    while node is not None and len(users := [x for x in node.users if elements(x)]) == 1:
        (node,) = users
        if node.target is aten.sum.dim_IntList:
            is_over_group = node.args[1:] == ([2], True) and str(node.meta["val"].shape) == str(
                single.meta["val"].shape
            )
            return node if is_over_group else None
        if node.target not in RESHAPES and not _is_cast(node) and node.target is not aten.clone.default:
            break
    return None


def share_heads(call: Node, backwards: Sequence[Node]) -> None:
    singles = [single for operand in call.args[1:3] if (single := _unrepeated(operand))]
    if len(singles) < 2 or len({str(single.meta["val"].shape[1]) for single in singles}) > 1:
        return
    results = [{user.args[1]: user for user in backward.users if user.users} for backward in backwards]
    sums = [{n: _summed(each[n], singles[n - 1]) for n in (1, 2) if n in each} for each in results]
    if not all(all(each.values()) for each in sums):
        return
    for n, single in enumerate(singles, 1):
        shared = insert_before(call, aten.squeeze.dim, single, 2)
        for node in (call, *backwards):
            node.update_arg(n, shared)
    for backward, found in zip(backwards, sums, strict=True):
        backward.meta["val"] = BACKWARD(*torch.fx.map_arg(backward.args, lambda x: x.meta["val"]))
        for n, total in found.items():
            assert total is not None
            new = insert_before(total, aten.unsqueeze.default, insert_before(total, operator.getitem, backward, n), 2)
            new = insert_before(total, aten._to_copy.default, new, dtype=total.meta["val"].dtype)
            replace(total, laid_out_like(total, new, total))
