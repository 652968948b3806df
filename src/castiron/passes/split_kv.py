"""Split-KV, as in flash decoding: attention with few queries is parallelised over chunks of its keys."""

from collections.abc import Mapping
from dataclasses import replace

from castiron.ir.attention import Attention
from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Graph, Node
from castiron.ir.index import ceildiv, estimate, product
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.scalar import Scalar, apply, guard, holds, position, rewrite, select
from castiron.ir.target import Target

# Guesses.
_MOST_QUERIES = 64  # with more, tiles of queries give enough parallelism
_DECODING_QUERIES, _GROWN_CACHE = 16, 1024  # so few, over a symbolic length, are planned for at least that many keys
_LEAST_CHUNKS = 4  # fewer aren't worth the launch that combines them


def split_kv(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Attention):
            return None
        chunk = _chunk_size(node, targets[node.device])
        return _split(builder, node, chunk, targets[node.device]) if chunk else None

    return transform(graph, rule) if any(isinstance(node, Attention) for node in graph.nodes) else graph


def _chunk_size(node: Attention, target: Target) -> int | None:
    """How many keys each task takes, where a task for each tile of rows would leave most of the machine idle."""
    rows, length = estimate(product(node.shape[axis] for axis in node.row_axes)), estimate(node.length)
    if not node.softmax or node.tiles or not 0 < rows <= _MOST_QUERIES:
        return None
    tasks = max(estimate(product(node.shape[:-1])) // rows, 1)
    least, wanted = target.heuristics.kv_chunk, target.heuristics.kv_tasks * target.processors
    if not isinstance(node.length, int) and rows <= _DECODING_QUERIES:  # a KV cache grows
        length = max(length, _GROWN_CACHE)
    if 2 * tasks > wanted or length < _LEAST_CHUNKS * least:
        return None
    return -(-length * tasks // (wanted * least)) * least


def _split(builder: Builder, node: Attention, chunk: int, target: Target) -> Node:
    """Attends to each chunk of the keys alone, and then rescales and combines the results, as online softmax does."""
    parts, rows, width = ceildiv(node.length, chunk), node.shape[:-1], node.width
    shape = (parts, *rows, width)
    part, *at = axes((*shape, chunk, width, *node.head_dims))
    first = part * chunk
    key = first + at[len(rows) + 1]
    places = bind_axes(node.space, (*at[: len(rows)], 0, key, *at[len(rows) + 2 :]))

    def moved(scalar: Scalar) -> Scalar:
        return rewrite(scalar, places)

    def guarded(scalar: Scalar) -> Scalar:
        return guard(holds(node.length - 1 - key), moved(scalar), 0)

    even = node.sees_all and node.length % chunk == 0
    partial = replace(
        node,
        shape=shape,
        length=chunk,
        queries=tuple(map(moved, node.queries)),
        keys=tuple(map(guarded, node.keys)),
        value=guarded(node.value),
        weight=guarded(node.weight) if node.weight.children else node.weight,
        score=guarded(node.score),
        start=node.start if node.start == position(0) else moved(node.start) - position(first),
        stop=position(chunk) if even else apply("min", moved(node.stop), position(node.length)) - position(first),
        empty=0.0,
        result="values",
    )
    values, maxima, totals = map(builder.add, (partial, *partial.statistics))

    per_channel = target.heuristics.kv_combines_per_channel
    each = node.shape if per_channel else rows
    for x in (values, maxima, totals) if per_channel else ():
        builder.layouts[x] = dense_strides(x.shape, (*range(1, len(rows) + 1), 0, len(rows) + 1))

    def statistic(of: Node, at: Shape, part: Shape) -> Scalar:
        return load(of, (*part, *at[: len(rows)], 0))

    top = builder.reduce("max", each, [parts], lambda at, part: statistic(maxima, at, part))

    def weight(at: Shape, part: Shape) -> Scalar:
        largest = load(top, at[: len(each)])
        shift = select(largest.eq(node.dtype.lowest), 0, largest)
        return apply("exp", statistic(maxima, at, part) - shift) * statistic(totals, at, part)

    total = builder.reduce("add", each, [parts], weight)
    if node.result != "values":
        return builder.map(node.shape, lambda at: load(top if node.result == "max" else total, at[: len(each)]))
    sums = builder.reduce("add", node.shape, [parts], lambda at, part: weight(at, part) * load(values, part + at))

    def result(at: Shape) -> Scalar:
        divisor = load(total, at[: len(each)])
        return select(divisor.eq(0), node.empty, load(sums, at) / divisor)

    return builder.map(node.shape, result)
