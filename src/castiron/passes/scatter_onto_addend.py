"""Scatters straight onto the tensor that the result is added to, as for the gradient of tied embeddings."""

from dataclasses import replace

from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Map, Node, Update
from castiron.ir.index import estimate, product
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Const, Load, Scalar
from castiron.passes.matmul.epilogue import readers_in


def _is_sum_from_zero(node: Node) -> bool:
    if not isinstance(node, Update) or node.op != "add" or not node.may_collide or node.dtype.size < 4:
        return False
    start = load(node.base, axes(node.shape))
    is_sparse = estimate(product(node.extents)) <= estimate(node.numel)  # so few terms are rounded at the addend's size
    return is_sparse and isinstance(start, Const) and start.value == 0


def _terms(node: Node) -> tuple[Update, Scalar] | None:
    """The scatter and the other term, if the node is their sum."""
    if type(node) is Map and isinstance(node.body, Apply) and node.body.op == "add":
        for one, other in (node.body.operands, node.body.operands[::-1]):
            if isinstance(one, Load) and isinstance(one.node, Update) and _is_sum_from_zero(one.node):
                if one.node.shape == node.shape and one.position == axes(node.shape) and other != one:
                    return one.node, other
    return None


def scatter_onto_addend(graph: Graph) -> Graph:
    """This saves writing the zeros and reading them. Only an output is rewritten: another sum may never be stored."""
    sums = {output.node: terms[0] for output in graph.outputs if (terms := _terms(output.node))}
    readers, originals = readers_in(graph) if sums else {}, iter(graph.nodes)
    sums = {node: x for node, x in sums.items() if list(readers[x]) == [node] and x not in graph.effects}

    def rule(builder: Builder, node: Node) -> Node | None:
        if next(originals) not in sums or not (terms := _terms(node)):
            return None
        scatter, other = terms
        return builder.add(replace(scatter, base=builder.map(node.shape, lambda _: other)))

    return transform(graph, rule) if sums else graph
