"""Splits both statistics of a few long rows in one launch: mean and variance, or a softmax's maximum and sum.

Each tile of a row is summed about its own mean or maximum, and the sums are corrected to the row's afterwards. That is
Chan's parallel variance, and the online softmax.
"""

import math
from collections.abc import Callable, Collection, Mapping

from castiron.backends import backend_for, wants
from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Graph, Map, Node, Reduce, Scan, Sort
from castiron.ir.index import Index, ceildiv, estimate, minimum, nonnegative, product
from castiron.ir.layout import Shape, axes, dense_strides, offset
from castiron.ir.scalar import Load, Scalar, apply, guard, holds, identity, position, rewrite, select
from castiron.ir.target import Target
from castiron.passes.split_reductions import SHORT_RUN, innermost_run
from castiron.schedule.centred import centred_sum, statistics_in_centre
from castiron.schedule.layouts import preferred_strides, reading_order

_LONG = 32768  # elements; an estimate of how many one thread block normalises in the time of a second launch
_TILE = 4096  # elements; so many fit in a thread block's registers
_CHUNK = 1024  # elements for a block that finishes the statistics itself; they wait in registers meanwhile
_SMALL = 1 << 21  # elements; a guess at where one further launch stops counting
_SMS_PER_ROW = 8  # with so many to spare, rows are split even if they could stay whole; a guess


def _is_finite(x: Scalar) -> Scalar:
    return apply("abs", x) < math.inf


class _Tiles:
    """A Reduce in two steps, the first of which needs no centre. Reductions of one space then share that step's kernel.

    `order` has the node's axes, outermost in memory first. A tile has the innermost ones, and a chunk of the next.
    """

    def __init__(self, builder: Builder, node: Reduce, order: tuple[int, ...]) -> None:
        self._builder, self._node = builder, node
        self._order = [axis for axis in order if axis >= len(node.shape)]
        sizes = [node.space[axis] for axis in self._order]
        self._cut = next(n for n in range(len(sizes)) if estimate(product(sizes[n + 1 :])) <= _TILE)
        outer, self._length, inner = sizes[: self._cut], sizes[self._cut], sizes[self._cut + 1 :]
        self._chunk = _TILE // max(estimate(product(inner)), 1)
        if inner and isinstance(self._length, int):
            self._chunk = max(n for n in range(1, self._chunk + 1) if self._length % n == 0)
        self._parts, self._extents = (*outer, ceildiv(self._length, self._chunk)), (self._chunk, *inner)

    def _left(self, tile: Shape) -> Index:
        """How much of the axis that is cut lies in this tile and beyond."""
        return self._length - tile[-1] * self._chunk

    def _each(self, op: str, scalar: Scalar, term: Callable[[Scalar, Shape], Scalar] = lambda x, tile: x) -> Node:
        """A result for each tile. `term` gets the scalar's value, and the position of that result."""
        node, rank = self._node, len(self._node.shape)

        def element(tile: Shape, within: Shape) -> Scalar:
            columns = (*tile[rank:-1], tile[-1] * self._chunk + within[0], *within[1:])
            placed = dict(zip(self._order, columns, strict=True))
            at = (*tile[:rank], *(placed[axis] for axis in sorted(placed)))
            value = term(rewrite(scalar, bind_axes(node.space, at)), tile)
            if self._length % self._chunk == 0:
                return value
            return guard(holds(self._left(tile) - 1 - within[0]), value, identity(op, value.dtype))

        return self._builder.reduce(op, node.shape + self._parts, self._extents, element)

    def reduce(self) -> Node:
        node = self._node
        if (found := centred_sum(node)) is None:
            results = self._each(node.op, node.body)
            return self._builder.reduce(node.op, node.shape, self._parts, lambda row, part: load(results, row + part))
        share = (self._exponentials if found.function == "exp" else self._squares)(found.value)
        return self._builder.reduce("add", node.shape, self._parts, lambda row, part: share(row + part, found.centre))

    def _exponentials(self, value: Scalar) -> Callable[[Shape, Scalar], Scalar]:
        maxima = self._each("max", value)
        totals = self._each("add", value, lambda x, tile: apply("exp", x - load(maxima, tile)))

        def share(tile: Shape, centre: Scalar) -> Scalar:
            largest = load(maxima, tile)  # one that isn't finite decides the result alone
            return select(_is_finite(largest), load(totals, tile), 1) * apply("exp", largest - centre)

        return share

    def _squares(self, value: Scalar) -> Callable[[Shape, Scalar], Scalar]:
        sums = self._each("add", value)

        def count(tile: Shape) -> Scalar:
            return position(minimum(self._left(tile), self._chunk) * product(self._extents[1:])).to(value.dtype)

        def mean(tile: Shape) -> Scalar:
            return select(_is_finite(load(sums, tile)), load(sums, tile) / count(tile), 0)

        squares = self._each("add", value, lambda x, tile: (x - mean(tile)) * (x - mean(tile)))

        def share(tile: Shape, centre: Scalar) -> Scalar:
            own, off = load(squares, tile), mean(tile) - centre
            # An infinite value stays infinitely far from any centre but an infinite one.
            return select(_is_finite(own), apply("fma", count(tile) * off, off, own), own - apply("abs", centre))

        return share


def _paired_statistics(nodes: Collection[Reduce]) -> set[Node]:
    """Those of these reductions that wait for a centre, and those of the same rows from which it comes."""
    pairs = ((node, source) for node in nodes for source in statistics_in_centre(node) if source in nodes)
    return {node for pair in pairs for node in pair}


def _long_statistics(graph: Graph, targets: Mapping[str, Target]) -> dict[Node, tuple[int, ...]]:
    """The paired statistics whose rows are better split across thread blocks, with the orders of their axes."""
    nodes = [
        node for node in graph.nodes if isinstance(node, Reduce) and wants("tile_statistics", targets[node.device])
    ]
    nodes = [node for node in nodes if estimate(product(node.extents)) >= _LONG]
    if not (paired := _paired_statistics(nodes)):
        return {}
    # Where rows can stay whole and other work runs along them too, one kernel for all of it is better.
    busy = {product(x.space) for x in graph.nodes if isinstance(x, Reduce | Scan | Sort) and x not in paired}
    strides = preferred_strides(graph)
    found: dict[Node, tuple[int, ...]] = {}
    for node in (node for node in nodes if node in paired):
        order, length, target = reading_order(node, strides), product(node.extents), targets[node.device]
        is_few = (
            isinstance(node.numel, int)
            and _SMS_PER_ROW * node.numel <= target.processors
            and node.numel * length not in busy
        )
        is_split = estimate(backend_for(target).row_parts(length, node.numel, False)) > 1
        is_along = innermost_run(node, order) > SHORT_RUN  # or else they are summed down columns
        if is_along and (is_few or is_split) and nonnegative(length - 1):
            found[node] = order
    return found


def tile_statistics(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    orders, originals = _long_statistics(graph, targets), iter(graph.nodes)
    small: dict[Node, Shape] = {}

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if original not in orders or not isinstance(node, Reduce):
            return None
        result, points = _Tiles(builder, node, orders[original]).reduce(), product(node.space)
        if isinstance(points, int) and points <= _SMALL and product(node.extents) % _CHUNK == 0:
            small[result] = node.extents
        return result

    graph = transform(graph, rule) if orders else graph
    return _finished_by_readers(graph, small) if small else graph


def _finished_by_readers(graph: Graph, statistics: Mapping[Node, Shape]) -> Graph:
    """Gives each chunk of a row its own copy of the second steps, which can then run in the kernel that reads them.

    `statistics` has those steps, each with the extents of its row.
    """
    originals = iter(graph.nodes)
    copies: dict[Node, tuple[Node, Shape]] = {}  # with a last axis that counts the chunks, and the row's extents

    def from_copies(body: Scalar, extents: Shape, chunk: Index) -> Scalar:
        def moved(part: Scalar) -> Scalar:
            if isinstance(part, Load) and part.node in copies and copies[part.node][1] == extents:
                return load(copies[part.node][0], (*part.position, chunk))
            return part

        return rewrite(body, rule=moved)

    def copy_of(builder: Builder, node: Map | Reduce, extents: Shape) -> Node:
        def element(at: Shape, within: Shape) -> Scalar:
            return from_copies(rewrite(node.body, bind_axes(node.space, at[:-1] + within)), extents, at[-1])

        shape = (*node.shape, product(extents) // _CHUNK)
        if isinstance(node, Map):
            return builder.map(shape, lambda at: element(at, ()))
        return builder.reduce(node.op, shape, node.extents, element)

    def rule(builder: Builder, node: Node) -> Node | None:
        extents, read = statistics.get(next(originals)), next((x for x in node.sources if x in copies), None)
        if isinstance(node, Map) and read and not extents:
            row = copies[read][1]
            if node.numel == read.numel * product(row):
                chunk = offset(axes(node.shape), dense_strides(node.shape)) % product(row) // _CHUNK
                return builder.map(node.shape, lambda _: from_copies(node.body, row, chunk))
            extents = row if node.numel == read.numel else None  # such as a mean, or a deviation's reciprocal
        if not extents or not isinstance(node, Map | Reduce):
            return None
        kept = builder.add(node)
        copies[kept] = copy_of(builder, node, extents), extents
        return kept

    return transform(graph, rule)
