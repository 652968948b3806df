"""Attention's masks in an ATen graph: which can be proved needless, and what the backward makes again of the others."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from castiron.compat import joint as tags
from castiron.compat.symbolic import SYMBOLIC, has_example, typical
from castiron.frontend.lower import Lowerer
from castiron.frontend.rewriting import operands_of
from castiron.frontend.values import Value
from castiron.ir.attention import Score
from castiron.ir.attention_mask import as_formula, key_range, mask_of
from castiron.ir.dtype import DType
from castiron.ir.formulas import TRUE
from castiron.ir.graph import Empty
from castiron.ir.index import minimum
from castiron.ir.layout import axes
from castiron.ir.scalar import select
from castiron.jit import recompute_costs
from castiron.jit.aten import lowering_targets
from castiron.options import Options


def _value_sources(node: Node) -> list[Node]:
    """The tensors whose elements a node reads."""
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
    reads_none = name.startswith("new_") or name.endswith("_like")
    return [] if reads_none else [x for x in node.all_input_nodes if not isinstance(x.meta.get("val"), SYMBOLIC)]


def made_from_sizes(gm: GraphModule) -> set[Node]:
    """The tensors that depend on no data."""
    found: set[Node] = set()
    for node in gm.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.Tensor) and (node.op == "get_attr" or recompute_costs.fuses(node)):
            numbers = (x.meta["val"] for x in node.all_input_nodes if isinstance(x.meta.get("val"), SYMBOLIC))
            is_sure = not recompute_costs.is_random(node) and all(map(has_example, (*value.shape, *numbers)))
            found.update([node] * (is_sure and found.issuperset(_value_sources(node))))
    return found


def _ancestors(roots: Iterable[Node]) -> list[Node]:
    found = list(dict.fromkeys(roots))
    for node in found:
        found += [source for source in _value_sources(node) if source not in found]
    return sorted(found)


def _lowered(gm: GraphModule, masks: Sequence[Node], lowerer: Lowerer) -> list[Value]:
    graph, inside = Graph(), _ancestors(masks)
    outside = list(dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in inside))
    copies = {node: graph.placeholder(node.name) for node in outside}
    for node in outside:
        copies[node].meta["val"] = node.meta["val"]
    for node in inside:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[mask] for mask in masks])

    def blank(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return lowerer.sizes.convert(example)
        meta = lowerer.sizes.meta(example)
        return Value(Empty(meta.node_shape, meta.dtype, meta.device), meta)

    return list(lowerer.run(GraphModule(gm, graph), [blank(node.meta["val"]) for node in outside]))


def plain_masks(gm: GraphModule, calls: Sequence[Node], options: Options) -> Iterator[tuple[Node, bool]]:
    """Each call whose mask is proved to hide nothing, or just the future, and whether it is the latter."""
    sure = made_from_sizes(gm) if any(call.args[3] for call in calls) else set()
    masks = {call: operands_of(call)[3] for call in calls if call.args[3] in sure}
    if not masks:
        return
    lowerer = Lowerer(options, lowering_targets(gm))
    examples = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    lowerer.sizes.bind(examples, {})
    for call, mask in zip(masks, _lowered(gm, list(masks.values()), lowerer), strict=True):
        query, key = (lowerer.sizes.meta(x.meta["val"]).shape for x in operands_of(call)[:2])
        at, raw = axes((*query[:3], key[2])), Score(0, DType.F32)
        score = select(mask.at(at), raw, -torch.inf) if mask.dtype is DType.BOOL else raw + mask.at(at).to(DType.F32)
        found = mask_of(as_formula(score, *at[2:]), at[3], key[2], lambda _: False)
        start, stop, rest = key_range(found.visible, at[3], key[2])
        if found.is_hard and found.plain == raw and (start, rest) == (0, TRUE):
            if stop in (key[2], minimum(key[2], at[2] + 1)):
                yield call, stop != key[2]


def recompute_formulas(roots: Iterable[Node], queries: Any, keys: Any, sure: set[Node]) -> None:
    """Has the backward make square tensors again, and what depends on no data, so that it too sees their formulas."""
    sides = sorted(map(typical, (queries, keys)))
    found = list(roots)
    for node in found:
        sizes = [typical(size) for size in getattr(node.meta.get("val"), "shape", ())]
        is_square = all(sizes.count(side) >= sides.count(side) for side in sides)
        is_cheap = recompute_costs.fuses(node) and recompute_costs.recompute_cost(node) is not None
        if node.op == "call_function" and (
            node in sure or (is_square and is_cheap and not recompute_costs.is_random(node))
        ):
            tags.recompute(node)
            found += [source for source in _value_sources(node) if source not in found]
