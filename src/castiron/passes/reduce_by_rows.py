"""Takes the reduction of a whole tensor row by row first, where a kernel of whole rows makes that tensor.

The first step then joins that kernel, as the maximum that scales a norm's result for float8 joins the norm.
"""

from collections.abc import Mapping

from castiron.backends import backend_for
from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Graph, Map, Node, Reduce
from castiron.ir.index import Index, estimate, product
from castiron.ir.scalar import rewrite
from castiron.ir.target import Target
from castiron.schedule.layouts import preferred_strides, reading_order

_MOST_SEARCHED = 32  # nodes, in looking for a statistic of the rows; it bounds compile time


def _rows_of_producer(node: Reduce) -> Index | None:
    """Those of the nearest reduction with as many points, from which Maps alone lead to the node."""
    pending = list(node.sources)
    for source in pending:
        if isinstance(source, Reduce) and source.numel != 1 and product(source.space) == product(node.space):
            return source.numel
        if isinstance(source, Map) and len(pending) < _MOST_SEARCHED:
            pending += [each for each in source.sources if each not in pending]
    return None


def _row_axes(node: Reduce, target: Target) -> int | None:
    """How many of the reduced axes make up the producer's rows, if it is only the whole tensor that must be split."""
    backend, extents = backend_for(target), node.extents
    if estimate(backend.row_parts(product(extents), 1, False)) == 1 or (rows := _rows_of_producer(node)) is None:
        return None
    count = next((n for n in range(1, len(extents)) if product(extents[:n]) == rows), None)
    return count if count and estimate(backend.row_parts(product(extents[count:]), rows, False)) == 1 else None


def reduce_by_rows(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    whole = [x for x in graph.nodes if isinstance(x, Reduce) and x.numel == 1 and targets[x.device].is_simt]
    found = {node: count for node in whole if (count := _row_axes(node, targets[node.device]))}
    strides, originals = preferred_strides(graph) if found else {}, iter(graph.nodes)
    counts: dict[Node, int] = {x: n for x, n in found.items() if list(at := reading_order(x, strides)) == sorted(at)}

    def rule(builder: Builder, node: Node) -> Node | None:
        if not (count := counts.get(next(originals))):
            return None
        assert isinstance(node, Reduce)
        rows, columns, first = node.extents[:count], node.extents[count:], (0,) * len(node.shape)
        each = builder.reduce(
            node.op, rows, columns, lambda row, column: rewrite(node.body, bind_axes(node.space, first + row + column))
        )
        return builder.reduce(node.op, node.shape, rows, lambda _, row: load(each, row))

    return transform(graph, rule) if counts else graph
