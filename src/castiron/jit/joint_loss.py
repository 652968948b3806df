"""Makes the gradients of a large output head in the forward, so that its logits needn't be saved.

The backward of a loss is linear in the one number that comes from upstream. So the forward runs it on 1 as far as the
head's gradients, and the backward scales those. `passes/chunking` then finds all the uses of the logits in one graph.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch.fx import GraphModule, Node

from castiron.compat import joint as tags
from castiron.compat.symbolic import typical
from castiron.frontend.rewriting import insert_before, replace
from castiron.ir.target import Target
from castiron.jit.linearity import Factors, scalar_factors
from castiron.jit.recompute_costs import elements, fuses, is_random, is_view
from castiron.passes.chunking.costs import Head, chunk_count, sums_in_float32

aten = torch.ops.aten

_MATMULS = (aten.mm.default, aten.addmm.default)
_SOFTMAXES = (aten._log_softmax.default, aten.logsumexp.default)
_SUMS = (aten.mm.default, aten.sum.dim_IntList, aten.sum.default)


def gradients_in_forward(joint: GraphModule, targets: Mapping[str, Target]) -> None:
    for head in list(joint.graph.nodes):
        if head.target in _MATMULS and not tags.traced_in_backward(head) and _chunks(head, [], targets) > 1:
            joint.graph.eliminate_dead_code()
            factors = scalar_factors(joint)
            if (gradients := _gradients_of(head, factors)) and (count := _chunks(head, gradients, targets)) > 1:
                _move(head, gradients, factors, count)


def _sums_rows(gradient: Node, head: Node) -> bool:
    return typical(head.meta["val"].shape[1]) in map(typical, gradient.meta["val"].shape)


def _chunks(head: Node, gradients: Sequence[Node], targets: Mapping[str, Target]) -> int:
    logits, right = head.meta["val"], head.all_input_nodes[-1].meta["val"]
    rows, columns, depth = map(typical, (*logits.shape, right.shape[0]))
    accumulated = sum(elements(node) for node in gradients if _sums_rows(node, head))
    target = targets.get(str(logits.device))
    return chunk_count(Head(rows, columns, depth, logits.itemsize, accumulated), target) if target else 1


def _is_movable(node: Node) -> bool:
    return node.op == "get_attr" or (fuses(node) and not is_random(node) and not node.is_impure())


def _gradients_of(head: Node, factors: Factors) -> list[Node]:
    """The sums of the logits' gradient, if the logits serve only a loss and the sums are proportional to one number."""
    wide = [head]
    for node in wide:
        wide += [user for user in node.users if user not in wide and _is_like(user, head)]
    ends = list(dict.fromkeys(user for node in wide for user in node.users if user not in wide))
    if not any(node.target in _SOFTMAXES for node in (*wide, *ends)) or any(map(tags.checkpointed, wide)):
        return []
    gradients = [node for node in ends if node in factors and not _feeds(node, set(wide))]
    if not all(_is_movable(node) for node in (*wide[1:], *ends) if node not in gradients):
        return []
    found = {factors[node] for node in gradients}
    return gradients if len(found) == 1 and None not in found and all(x.target in _SUMS for x in gradients) else []


def _is_like(node: Node, head: Node) -> bool:
    is_tensor = isinstance(node.meta.get("val"), torch.Tensor)
    return is_tensor and node.target not in _MATMULS and elements(node) == elements(head)


def _feeds(node: Node, wide: set[Node]) -> bool:
    """Whether it is only a step on the way to the logits' gradient, as a sum along the rows is."""
    last, found = max(wide), [node]
    for source in found:
        found += [user for user in source.users if user <= last and user not in found]
    return not wide.isdisjoint(found)


def _move(head: Node, gradients: Sequence[Node], factors: Factors, count: int) -> None:
    graph, factor = head.graph, factors[gradients[0]]
    assert factor is not None
    start = next(x for x in graph.nodes if x.op != "placeholder" and (tags.traced_in_backward(x) or x in factors))
    moved = list(gradients)
    for node in moved:
        moved += [x for x in node.all_input_nodes if x >= start and x is not factor and x not in moved]
    sources = {source for node in moved for source in node.all_input_nodes} - {factor}
    if any(factors.get(x, factor) is not factor for x in sources) or not all(map(_is_movable, moved[len(gradients) :])):
        return
    anchor, one = max(source for source in sources if source < start).next, factor.meta["val"]
    copies = {factor: insert_before(anchor, aten.ones.default, list(one.shape), dtype=one.dtype, device=one.device)}
    for node in sorted(moved):
        with graph.inserting_before(anchor):
            copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
    for copy in copies.values():
        tags.release_from_backward(copy)
    for node in gradients:
        if _sums_rows(node, head) and (sums_in_float32(count) or node.target is not aten.mm.default):
            _widen(copies[node])
        _replace_by_product(node, copies[node], factor)
    graph.eliminate_dead_code()


def _widen(total: Node) -> None:
    """What is summed over the chunks stays in float32 until it has been scaled."""
    if total.meta["val"].dtype is torch.bfloat16:
        if total.target is aten.mm.default:
            total.target, total.args = aten.mm.dtype, (*total.args, torch.float32)
        else:
            total.update_kwarg("dtype", torch.float32)
        total.meta["val"] = total.meta["val"].float()
        total.meta.pop("tensor_meta", None)


def _replace_by_product(gradient: Node, unit: Node, factor: Node) -> None:
    add, dtype = partial(insert_before, gradient), gradient.meta["val"].dtype
    wide = add(aten._to_copy.default, unit, dtype=torch.promote_types(dtype, torch.float32))
    product = add(aten.mul.Tensor, wide, add(aten.view.default, factor, []))
    chain = [wide, product, add(aten._to_copy.default, product, dtype=dtype)]
    replace(gradient, chain[-1])
    # The result is made as late as it can be, when the activations that were beside it are free.
    for node in chain:
        chain += [x for x in node.users if x not in chain and (is_view(x) or x.target is aten._to_copy.default)]
    for node in reversed(chain):
        if node.users:
            min(node.users).prepend(node)
