"""Splits reductions that would otherwise run across memory, or leave most of the machine idle, into two steps."""

import functools
from collections.abc import Container, Mapping

from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Node, Reduce
from castiron.ir.index import Index, ceildiv, estimate, maximum, minimum, product
from castiron.ir.layout import Shape
from castiron.ir.partial import Partial
from castiron.ir.scalar import apply
from castiron.ir.target import Target
from castiron.schedule.layouts import preferred_strides, reading_order

_FEW_PARTS = 16  # each reader can combine so few for itself, which saves a launch
_SERIAL = 1024  # rows that a CPU adds one after another, which bounds the rounding error


def _column_parts(length: Index, kept: Index, whole_rows: bool, target: Target) -> Index:
    """Enough blocks of rows to fill the machine, while the partial results stay small beside the data."""
    if target.is_gpu and not whole_rows:  # tasks then share out the columns too
        return maximum(minimum(ceildiv(length, 8), 5 * target.processors // maximum(ceildiv(kept, 256), 1)), 1)
    if target.is_gpu:
        waves = minimum(maximum(4096 // maximum(kept, 1), 1), 4)
        return maximum(minimum(ceildiv(length, 8), waves * target.processors), 1)
    enough = minimum(ceildiv(length, 64), max(16, 2 * target.processors))
    return maximum(enough, maximum(ceildiv(length, _SERIAL), 1))


def row_parts(length: Index, rows: Index, across: bool, target: Target) -> Index:
    tile = (32 if target.is_gpu else 8) if across else 1  # neighbouring rows share a task if they are side by side
    tasks = maximum(ceildiv(rows, tile), 1)
    least, wanted = (4096, 4 * target.processors) if target.is_gpu else (32768, max(16, 4 * target.processors))
    size = estimate(length) * tile
    if size <= (8 if target.is_gpu and not across else 4) * least:
        return 1
    if estimate(tasks) * (4 if target.is_gpu else 8) > wanted:
        return 1
    if target.is_gpu and not across and size <= _FEW_PARTS * 8 * least and estimate(tasks) <= _FEW_PARTS:
        return min(-(-size // least), _FEW_PARTS)
    return maximum(minimum(ceildiv(length * tile, least), ceildiv(wanted, tasks)), 1)


def _plan(
    node: Reduce, order: tuple[int, ...], row_spaces: Container[Shape], target: Target
) -> tuple[Index, bool] | None:
    reduced = [axis >= len(node.shape) for axis in order if node.space[axis] != 1]
    length = product(node.extents)
    if not reduced:
        return None
    if not reduced[-1] and reduced == sorted(reduced, reverse=True):
        parts = _column_parts(length, node.numel, (length, node.numel) in row_spaces, target)
        return (parts, True) if estimate(length) >= 128 else None
    parts = row_parts(length, node.numel, not reduced[-1], target)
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
        if isinstance(parts, int) and parts <= _FEW_PARTS and not by_columns:
            return builder.map(
                node.shape,
                lambda at: functools.reduce(
                    functools.partial(apply, node.op), (load(partial, (n, *at)) for n in range(parts))
                ),
            )
        return builder.reduce(node.op, node.shape, [parts], lambda at, part: load(partial, (*part, *at)))

    return transform(graph, split) if any(plans) else graph
