"""A sum of a few gathered rows, as of a token's experts, is written out term by term.

All its loads are then in flight together, and it fuses with what follows as any Map does.
"""

from functools import reduce

from castiron.ir.builder import Builder, bind_axes, transform
from castiron.ir.graph import Graph, Map, Node, Reduce, Update
from castiron.ir.index import estimate
from castiron.ir.layout import axes
from castiron.ir.ragged import RaggedM
from castiron.ir.scalar import Scalar, rewrite

_MOST_TERMS = 8
_MOST_SEARCHED = 16  # nodes; it bounds the time of this analysis


def unroll_sums(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Reduce) or not _sums_shares(node):
            return None
        places = ((*axes(node.shape), n) for n in range(estimate(node.extents[0])))
        terms = [rewrite(node.body, bind_axes(node.space, at)) for at in places]
        return builder.map(node.shape, lambda _: reduce(Scalar.__add__, terms) + 0)

    return transform(graph, rule) if any(isinstance(node, RaggedM) for node in graph.nodes) else graph


def _sums_shares(node: Reduce) -> bool:
    count = node.extents[0] if len(node.extents) == 1 else None
    if node.op != "add" or not isinstance(count, int) or count > _MOST_TERMS or not node.dtype.is_float:
        return False
    found = list(node.sources)
    for source in found:
        found += source.sources if len(found) < _MOST_SEARCHED and isinstance(source, Map | Update) else ()
    return any(
        isinstance(x, RaggedM) and x.numel == node.numel * count and x.shape[-1:] == node.shape[-1:] for x in found
    )
