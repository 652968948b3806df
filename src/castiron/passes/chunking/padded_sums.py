"""Sums down the columns of the padded copy that a library call reads, as for the bias of an odd vocabulary."""

from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Node, Reduce, Update
from castiron.ir.layout import axes
from castiron.ir.scalar import Load
from castiron.passes.matmul.library import padded_size


def _padded_from(node: Node) -> Node | None:
    """The matrix of which it is a copy with longer rows."""
    if not isinstance(node, Update) or node.op or node.mask is not None or not isinstance(node.body, Load):
        return None
    source = node.body.node
    is_copy = node.extents == source.shape and node.target == node.body.position == axes(source.shape)
    is_padded = len(source.shape) == 2 and source.shape != node.shape == (source.shape[0], padded_size(source.shape[1]))
    return source if is_copy and is_padded else None


def sum_padded_columns(graph: Graph) -> Graph:
    """Its rows end at a whole vector, so they take wide loads, and the matrix itself needn't be stored."""
    copies: dict[Node, Node] = {}

    def rule(builder: Builder, node: Node) -> Node | None:
        if source := _padded_from(node):
            copies[source] = builder.add(node)
            return copies[source]
        if type(node) is not Reduce or len(node.loaded) != 1 or (copy := copies.get(node.loaded[0])) is None:
            return None
        matrix, dtype = node.loaded[0], node.dtype
        if len(node.shape) != 1 or node.space != matrix.shape[::-1]:
            return None
        if node.body != Load(matrix, axes(node.space)[::-1]).to(dtype):
            return None
        sums = builder.reduce(node.op, copy.shape[1:], node.extents, lambda at, row: load(copy, row + at).to(dtype))
        return builder.map(node.shape, lambda at: load(sums, at))

    return transform(graph, rule) if any(map(_padded_from, graph.nodes)) else graph
