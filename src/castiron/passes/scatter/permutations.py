"""A scatter in the order that a sort gave never writes one place twice, so it needs no atomics and no fixed order."""

from dataclasses import replace

from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Graph, Node, Sort, Update
from castiron.ir.index import Index, Var
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Load, Scalar


def mark_permutations(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        return builder.add(replace(node, distinct=True)) if isinstance(node, Update) and _permutes(node) else None

    return transform(graph, rule) if any(isinstance(x, Update) and _permutes(x) for x in graph.nodes) else graph


def _permutes(node: Update) -> bool:
    moving = {axis for axis in axes(node.extents) if isinstance(axis, Var)}
    return node.may_collide and moving <= set(map(_revealed, node.target))


def _revealed(index: Index | Scalar) -> Index | Scalar:
    """What a coordinate is a one-to-one function of. A sort's positions aren't negative, so they never wrap."""
    match index:
        case Load(Sort(positions=True), (place,)):
            return place
        case Apply("select", (test, _, Load(Sort(positions=True), (place,)) as order)) if test == (order < 0):
            return place
    return index
