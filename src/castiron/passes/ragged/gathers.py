"""A grouped matmul gathers its rows itself, unless something else needs them in memory.

Warp specialisation needs TMA, which can't gather, and gains more than the copy costs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.builder import Builder, in_place_of, transform, with_sources
from castiron.ir.graph import Graph, Map, Node
from castiron.ir.index import estimate
from castiron.ir.layout import axes
from castiron.ir.ragged import RaggedM
from castiron.ir.scalar import Apply, Load, Scalar
from castiron.ir.target import Target
from castiron.kernels.ragged.tilings import is_specialised
from castiron.passes.matmul.epilogue import readers_in
from castiron.plan.value_ranges import FALSE, ValueRanges


def fuse_gathers(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    every = (node for node in graph.nodes if isinstance(node, RaggedM))
    if not (matmuls := [x for x in every if not is_specialised(x, estimate(x.length), targets[x.device])]):
        return graph
    readers, ranges = readers_in(graph), ValueRanges(graph.nodes)
    fused: dict[Node, Node] = {
        node: replace(node, left=gather) for node in matmuls if (gather := _gather(node, readers, ranges)) is not None
    }
    originals, moved = iter(graph.nodes), dict[Node, Node]()

    def rule(builder: Builder, node: Node) -> Node:
        original = next(originals)
        moved[original] = builder.add(with_sources(fused[original], moved) if original in fused else node)
        return moved[original]

    return transform(graph, rule) if fused else graph


def _gather(node: RaggedM, readers: Mapping[Node, Sequence[Node | None]], ranges: ValueRanges) -> Scalar | None:
    """The left operand as a load of whole rows at positions from data, past any mask that provably hides nothing."""
    found, (row, *_, k) = node.left, axes(node.space)
    while isinstance(found, Load) and type(found.node) is Map and not found.children:
        if len(others := readers[found.node]) > 1 and not all(isinstance(x, RaggedM) for x in others):
            return None
        found = in_place_of(found, found.node.body)
        if isinstance(found, Apply) and found.op == "select" and ranges.of(found.operands[0]) == FALSE:
            found = found.operands[2]
    if not isinstance(found, Load) or not found.children or found.position[-1] != k:
        return None
    return found if all(node.at(index, m=row) == index for index in found.children) else None
