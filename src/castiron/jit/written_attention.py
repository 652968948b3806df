"""Finds attention that is written out in a joint graph, and gives it the flash forward and backward.

The forward keeps each row's maximum and sum, from which the backward makes the weights again. The sum in the softmax's
gradient is taken from the result instead. All else between the matmuls stays as it is written, roundings included.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat import joint as tags
from castiron.frontend.attention_operators import WRITTEN, WRITTEN_BACKWARD
from castiron.frontend.rewriting import (
    ALIASES,
    insert_before,
    laid_out_like,
    operands_of,
    replace,
    sizes_of,
    without_aliases,
)
from castiron.jit import recompute_costs
from castiron.jit.attention_masks import made_from_sizes, recompute_formulas
from castiron.jit.attention_tracing import Targets, has_narrow_heads, suits_tensor_cores
from castiron.jit.linearity import is_linear
from castiron.jit.repeated_heads import MOVES, RESHAPES, cast_before_repeating

aten = torch.ops.aten
_SOFTMAXES, _SOFTMAX_BACKWARD = (aten._softmax.default, aten._safe_softmax.default), aten._softmax_backward_data.default
_IN_ORDER = (*RESHAPES, *ALIASES, aten.expand.default, aten.clone.default, aten._to_copy.default)
_ELEMENTWISE = (aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.native_dropout_backward.default)


def _count(node: Node) -> str | None:
    value = node.meta.get("val")
    return str(value.numel()) if isinstance(value, torch.Tensor) else None


def _is_elementwise(node: Node, source: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and recompute_costs.fuses(node)
    return (is_pointwise or node.target in (*_IN_ORDER, *_ELEMENTWISE)) and _count(node) == _count(source)


def _readers(node: Node) -> list[Node]:
    return [user for user in node.users if not recompute_costs.is_size_arithmetic(user)]


def _transposed(node: Any) -> Node | None:
    is_transpose = node.target is aten.transpose.int and sorted(dim % 3 for dim in node.args[1:]) == [1, 2]
    return node.args[0] if is_transpose else None


def _matmuls_of(operand: Node, side: int, among: set[Node]) -> list[Node]:
    """Those that have it, transposed, on this side."""
    turned = [user for user in operand.users if _transposed(user)]
    return [
        x for each in turned for x in each.users if x in among and x.target is aten.bmm.default and x.args[side] is each
    ]


def _descendants(roots: Iterable[Node], nodes: Iterable[Node]) -> set[Node]:
    found = set(roots)
    for node in nodes:
        if not found.isdisjoint(node.all_input_nodes) and not recompute_costs.is_size_arithmetic(node):
            found.add(node)
    return found


@dataclass
class _Forward:
    first: Node  # the matmul of queries and keys
    before: list[Node]  # from it to the softmax's operand
    after: list[Node]  # from the softmax to the weights
    second: Node


def _forward_from(first: Node, needed: set[Node]) -> _Forward | None:
    """`needed` are the nodes that the forward's results depend on."""
    before, softmaxes = [first], set()
    for node in before:
        for user in (x for x in _readers(node) if x in needed and x not in before):
            if user.target in _SOFTMAXES and user.args[1] in (-1, node.meta["val"].ndim - 1):
                softmaxes.add(user)
            elif _is_elementwise(user, node):
                before.append(user)
            else:
                return None
    if len(softmaxes) != 1:
        return None
    after = [softmax := softmaxes.pop()]
    while len(users := [x for x in _readers(after[-1]) if x in needed]) == 1 and users[0].args[0] is after[-1]:
        (user,) = users
        if user.target is aten.bmm.default and user.args[1] is not after[-1]:
            shapes = {str(x.meta["val"].shape[-2:]) for x in (first, softmax, after[-1])}
            return _Forward(first, before, after, user) if len(shapes) == 1 else None
        is_scaling = user.target is aten.mul.Tensor and user.args[1] is not after[-1]
        is_float = getattr(user.meta.get("val"), "dtype", None) in (torch.float16, torch.bfloat16, torch.float32)
        if not (is_float and (is_scaling or user.target in _IN_ORDER) and _count(user) == _count(first)):
            break
        after.append(user)
    return None


@dataclass
class _Backward:
    slopes: Node  # the matmul of the result's gradient and the values
    softmax: Node
    matmuls: dict[str, Node]  # by the gradient that each gives
    chain: list[Node]  # from `softmax` to the operand of those for queries and keys


def _backward_of(forward: _Forward, gradients: set[Node]) -> _Backward | None:
    """`gradients` are the nodes that depend on a tangent."""
    (query, key), (weights, value) = map(operands_of, (forward.first, forward.second))
    for slopes in _matmuls_of(value, 1, gradients):
        chain = [slopes]
        while chain[-1].target is not _SOFTMAX_BACKWARD and len(users := _readers(chain[-1])) == 1:
            chain += users
            if not (users[0].target is _SOFTMAX_BACKWARD or _is_linear(users[0], chain[-2], gradients)):
                break
        if (
            chain[-1].target is not _SOFTMAX_BACKWARD
            or without_aliases(operands_of(chain[-1])[1]) is not forward.after[0]
        ):
            continue
        if _factors(chain[:-1]) != _factors(forward.after):  # a hook or a custom backward changes the weights' gradient
            continue
        chain = chain[-1:]
        for node in chain:
            chain += [user for user in _readers(node) if _is_linear(user, node, gradients)]
        found = {
            "value": [x for x in _matmuls_of(weights, 0, gradients) if x.args[1] is slopes.args[0]],
            "key": [x for x in _matmuls_of(query, 0, gradients) if x.args[1] in chain],
            "query": [x for x in _matmuls_of(key, 1, gradients) if x.args[0] in chain],
        }
        if all(len(each) < 2 for each in found.values()):
            return _Backward(slopes, chain[0], {of: each[0] for of, each in found.items() if each}, chain)
    return None


def _is_linear(node: Node, source: Node, gradients: set[Node]) -> bool:
    """Such a step of a backward is zero wherever its gradient is, so skipping a masked tile loses nothing."""
    is_alone = gradients.intersection(node.all_input_nodes) == {source}
    return is_alone and _is_elementwise(node, source) and (node.target in _IN_ORDER or is_linear(node, gradients))


def _factors(chain: list[Node]) -> Counter[object]:
    """What a chain multiplies by. A step that does anything else counts as a factor of its own."""
    found: Counter[object] = Counter()
    for source, node in itertools.pairwise(chain):
        if node.target in (aten.mul.Tensor, aten.native_dropout_backward.default):
            others = [x for x in node.args if x is not source]
            found.update(without_aliases(x) if isinstance(x, Node) else f"{x:.9g}" for x in others)
        elif node.target not in _IN_ORDER:
            found[node] += 1
    return found


def _wide(anchor: Node, node: Any) -> Node:
    is_wide = node.meta["val"].dtype is torch.float32
    return node if is_wide else insert_before(anchor, aten._to_copy.default, node, dtype=torch.float32)


def _rewrite(forward: _Forward, backward: _Backward) -> None:
    softmax, second, start = forward.after[0], forward.second, min(backward.slopes, *backward.matmuls.values())
    scores: Any = softmax.args[0]
    grad = backward.slopes.args[0]
    operands = (*forward.first.args, second.args[1], forward.first, scores)
    call = insert_before(second, WRITTEN, *operands, softmax, forward.after[-1], softmax.target is _SOFTMAXES[1])
    out, top, inverse = (insert_before(second, operator.getitem, call, n) for n in range(3))
    replace(second, out)

    add = functools.partial(insert_before, start)
    level = add(aten.sum.dim_IntList, add(aten.mul.Tensor, _wide(start, grad), _wide(start, out)), [2])
    level = add(aten.view.default, level, sizes_of(start, top))
    again = add(aten.mul.Tensor, add(aten.exp.default, add(aten.sub.Tensor, _wide(start, scores), top)), inverse)
    copies = {softmax: add(aten._to_copy.default, again, dtype=softmax.meta["val"].dtype)}
    for node in forward.after[1:]:
        copies[node] = add(node.target, copies[node.all_input_nodes[0]], *node.args[1:], **node.kwargs)
    if start is not backward.slopes:  # the values' gradient names it too
        start.prepend(operands_of(backward.slopes)[1])
        start.prepend(backward.slopes)

    add = functools.partial(insert_before, old := backward.softmax)
    slope = add(aten.mul.Tensor, again, add(aten.sub.Tensor, _wide(old, old.args[0]), level))
    slope = laid_out_like(old, add(aten._to_copy.default, slope, dtype=old.meta["val"].dtype), old)
    replace(old, slope)
    chain = [slope, *backward.chain[1:]]

    def gradient(anchor: Node, term: Any, of: str) -> Node:
        return insert_before(anchor, WRITTEN_BACKWARD, *operands, grad, backward.slopes, term, of)

    for of, matmul in backward.matmuls.items():
        replace(matmul, gradient(matmul, copies[forward.after[-1]] if of == "value" else matmul.args[of == "key"], of))
    for node in chain:
        for user in (x for x in _readers(node) if x not in chain and x.target is not WRITTEN_BACKWARD):
            user.replace_input_with(node, laid_out_like(node, gradient(user, node, "bias"), user))


def _recompute(forward: _Forward, sure: set[Node]) -> None:
    """The backward reads the operands where they lay before a matmul's copies, and makes the scores again."""
    inside = [*forward.before, *forward.after]
    others = [source for node in inside[1:] for source in node.all_input_nodes if source not in inside]
    _, queries, keys = forward.first.meta["val"].shape
    recompute_formulas(others, queries, keys, sure)
    found = [*forward.before, *(user for node in forward.before for user in node.users if user.target in ALIASES)]
    for node in found:
        tags.recompute(node)
    for operand in (*forward.first.all_input_nodes, forward.second.all_input_nodes[-1]):
        while operand.target in MOVES:
            tags.recompute(operand)
            operand = operand.all_input_nodes[0]


def fuse_written_attention(joint: GraphModule, targets: Targets, outputs: int) -> None:
    graph = joint.graph
    if not any(graph.find_nodes(op="call_function", target=softmax) for softmax in _SOFTMAXES):
        return
    needed = {x for x in graph.output_node().args[0][:outputs] if isinstance(x, Node)}  # type: ignore[index, union-attr]
    for node in reversed(graph.nodes):
        if node in needed or (node.op == "call_function" and node.is_impure() and not tags.traced_in_backward(node)):
            needed.update((node, *node.all_input_nodes))
    returned = set(graph.output_node().all_input_nodes)
    gradients = _descendants(filter(tags.is_tangent, graph.find_nodes(op="placeholder")), graph.nodes)
    found = []
    for first in graph.find_nodes(op="call_function", target=aten.bmm.default):
        if (
            first in needed
            and (forward := _forward_from(first, needed))
            and returned.isdisjoint(forward.before + forward.after)
        ):
            query, key, weights, value = (x.meta["val"] for x in operands_of(first) + operands_of(forward.second))
            if suits_tensor_cores(targets, query, key, weights, value) and has_narrow_heads(
                query.shape[2], value.shape[2]
            ):
                found += [(forward, backward)] if (backward := _backward_of(forward, gradients)) else []
    sure = made_from_sizes(joint) if found else set()
    for forward, backward in found:
        for operand in (*forward.first.all_input_nodes, forward.second.all_input_nodes[-1]):
            cast_before_repeating(operand)
        _recompute(forward, sure)
        _rewrite(forward, backward)
