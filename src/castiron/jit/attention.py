"""Chooses each attention's kernel, in an inference graph or a joint one, once its mask and its heads are understood."""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.attention import trace_with_gradients
from castiron.compat.joint import same_layout, storage_of
from castiron.compat.symbolic import typical
from castiron.frontend.attention_operators import ATTENTION, BACKWARD
from castiron.frontend.lowerings.attention import FEW_KEYS
from castiron.frontend.rewriting import ALIASES, insert_before, laid_out_like, operands_of, replace
from castiron.jit.attention_masks import made_from_sizes, plain_masks, recompute_formulas
from castiron.jit.attention_tracing import Targets
from castiron.jit.repeated_heads import cast_before_repeating, share_heads
from castiron.jit.written_attention import fuse_written_attention
from castiron.options import Options

aten = torch.ops.aten
_MASK, _KEPT, _CAUSAL, _SCALE, _GRAD, _REST = 3, 4, 6, 7, 8, 11  # among the operators' arguments


def plan_attention(gm: GraphModule, options: Options, targets: Targets, outputs: int | None = None) -> None:
    """`outputs` counts the results of a joint graph's forward. Its fake mode must be active."""
    calls = gm.graph.find_nodes(op="call_function", target=ATTENTION)
    if outputs is not None:
        fuse_written_attention(gm, targets, outputs)
    if not calls:
        return
    for call, is_causal in list(plain_masks(gm, calls, options)):
        for node in (call, *_backwards(call)):
            node.update_arg(_MASK, None)
            node.update_arg(_CAUSAL, is_causal or node.args[_CAUSAL])
            if node is not call:
                node.update_arg(_REST, None)
    sure = made_from_sizes(gm) if outputs is not None else set()
    for call in calls:
        for operand in dict.fromkeys(operands_of(call)[:3]):
            cast_before_repeating(operand)
        share_heads(call, backwards := _backwards(call))
        _without_copy(_results(call).get(0))
        formulas = [x for x in call.args[_MASK : _KEPT + 1] if isinstance(x, Node)]
        if formulas and backwards:
            query, key = (x.meta["val"] for x in operands_of(call)[:2])
            recompute_formulas(formulas, query.shape[2], key.shape[2], sure)
        elif not formulas and options.libraries and len(backwards) < 2:
            if not backwards or not _trains_faster_generated(call, targets):
                _to_library(call, *backwards)
    gm.graph.eliminate_dead_code()
    gm.recompile()


def _results(call: Node) -> dict[Any, Node]:
    return {user.args[1]: user for user in call.users if user.target is operator.getitem}


def _backwards(call: Node) -> list[Node]:
    found = [x for x in [_results(call).get(1)] if x]
    for node in found:
        found += [user for user in node.users if user.target in ALIASES]
    return [user for node in found for user in node.users if user.target is BACKWARD]


def _without_copy(out: Node | None) -> None:
    """Where PyTorch would lay the result out by heads, a model copies it back to how the kernel writes it anyway."""
    returned = {storage_of(node) for node in out.graph.output_node().all_input_nodes} if out else set()
    views = {out: out} if out else {}  # each node that only moves the result, and the same as a view of it
    for node in (pending := list(views)):
        for user in list(node.users):
            is_same = user.target in (aten.clone.default, aten.view.default) and _same_shape(user, node)
            if is_same or user.target in (aten.permute.default, aten.transpose.int):
                views[user] = views[node] if is_same else insert_before(user, user.target, views[node], *user.args[1:])
                pending.append(user)
    for node, view in views.items():
        if node.target is aten.clone.default and same_layout(node.meta["val"], view.meta["val"]):
            if storage_of(node) not in returned:
                node.replace_all_uses_with(view)


def _same_shape(a: Node, b: Node) -> bool:
    return str(a.meta["val"].shape) == str(b.meta["val"].shape)


def _trains_faster_generated(call: Node, targets: Targets) -> bool:
    """Over few keys, cuDNN's passes before and after its backward take what its main kernel gains."""
    key, value = (x.meta["val"] for x in operands_of(call)[1:3])
    is_hopper = "wgmma" in targets(str(key.device)).features
    return is_hopper and typical(key.shape[2]) <= FEW_KEYS and typical(max(key.shape[3], value.shape[3])) <= 64


def _to_library(call: Node, backward: Node | None = None) -> None:
    """Replaces both by the kernels that PyTorch picks with no mask, if it has any."""
    operands: list[Any] = [*call.args[:3], *(backward.args[_GRAD : _GRAD + 1] if backward else ())]
    query, key, value, *grad = (node.meta["val"] for node in operands)
    old = [_results(call).get(0), *(_results(backward).get(n) for n in range(3) if backward)]
    if backward and getattr(_results(backward).get(3), "users", None):
        return
    settings = {
        "is_causal": call.args[_CAUSAL],
        "scale": call.args[_SCALE],
        "enable_gqa": bool(query.shape[1] != key.shape[1]),
    }
    traced = trace_with_gradients((query, key, value), next(iter(grad), None), **settings).graph
    if not any("_scaled_dot_product_" in str(node.target) for node in traced.nodes):
        return
    *inner, output = traced.nodes
    copies, late = dict(zip(inner, operands, strict=False)), set(inner[3 : len(operands)])
    for node in inner[len(operands) :]:
        late.update([node] * (not late.isdisjoint(node.all_input_nodes)))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = insert_before(backward if backward and node in late else call, node.target, *args, **kwargs)
    for before, after in zip(old, output.args[0], strict=True):
        if before:
            replace(before, laid_out_like(before, copies[after], before))
