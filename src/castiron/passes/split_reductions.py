"""Split reductions: one that would stride across memory, or leave most of the machine idle, becomes two steps."""

import functools
from collections.abc import Container, Mapping

from castiron.backends import backend_for
from castiron.backends.base import FEW_PARTS
from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Node, Reduce
from castiron.ir.index import Index, estimate, product
from castiron.ir.layout import Shape
from castiron.ir.partial import Partial
from castiron.ir.scalar import apply
from castiron.ir.target import Target
from castiron.schedule.layouts import preferred_strides, reading_order

_LEAST_ROWS = 128  # a reduction down fewer isn't worth a second launch; a guess


def _plan(
    node: Reduce, order: tuple[int, ...], row_spaces: Container[Shape], target: Target
) -> tuple[Index, bool] | None:
    reduced = [axis >= len(node.shape) for axis in order if node.space[axis] != 1]
    length = product(node.extents)
    if not reduced:
        return None
    if not reduced[-1] and reduced == sorted(reduced, reverse=True):
        parts = backend_for(target).column_parts(length, node.numel, (length, node.numel) in row_spaces)
        return (parts, True) if estimate(length) >= _LEAST_ROWS else None
    parts = backend_for(target).row_parts(length, node.numel, not reduced[-1])
    return (parts, False) if estimate(parts) > 1 else None


def split_reductions(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    strides = preferred_strides(graph)
    row_spaces = {(node.numel, product(node.extents)) for node in graph.nodes if isinstance(node, Reduce)}
    plans = [
        _plan(node, reading_order(node, strides), row_spaces, targets[node.device])
        if isinstance(node, Reduce)
        else None
        for node in graph.nodes
    ]
    upcoming = iter(plans)

    def split(builder: Builder, node: Node) -> Node | None:
        plan = next(upcoming)
        if plan is None or not isinstance(node, Reduce):
            return None
        parts, by_columns = plan
        shape = (parts, *node.shape)
        partial = builder.add(Partial(shape, node.dtype, node.device, node.extents, node.op, node.body, by_columns))
        if isinstance(parts, int) and parts <= FEW_PARTS and not by_columns:
            return builder.map(
                node.shape,
                lambda at: functools.reduce(
                    functools.partial(apply, node.op), (load(partial, (n, *at)) for n in range(parts))
                ),
            )
        return builder.reduce(node.op, node.shape, [parts], lambda at, part: load(partial, (*part, *at)))

    return transform(graph, split) if any(plans) else graph
