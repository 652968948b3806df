"""Rewrites a scatter of rows as a counting sort of its items by destination, and a reduction of each segment.

A row of the result is reduced by one thread block and written once. So that no block has much to do whatever the data,
the sorted items are also cut into chunks. A row that is longer than a chunk stops at the first cut in it. Each chunk
that starts in such a row reduces its part of that, and these parts meet by atomics, in a carry that the row adds.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from functools import cache

from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Node, Update
from castiron.ir.index import Index, ceildiv
from castiron.ir.jagged import Segments
from castiron.ir.layout import Shape, axes, dense_strides, offset
from castiron.ir.scalar import (
    Apply,
    Load,
    Scalar,
    apply,
    guard,
    identity,
    position,
    select,
)
from castiron.ir.target import Target
from castiron.passes.scatter.analysis import Destinations, RowScatter, as_row_scatter, varies_with
from castiron.passes.scatter.costs import chunk_length, sorting_pays
from castiron.passes.scatter.counting_sort import CountingSort, counting_type, within


def scatter_by_segments(graph: Graph, targets: Mapping[str, Target], deterministic: bool) -> Graph:
    """A segment's items come in any order, so deterministic mode keeps its serial scatters."""
    updates = [x for x in graph.nodes if isinstance(x, Update) and x.may_collide and targets[x.device].has_atomics]
    if deterministic or not updates:
        return graph
    readers = Counter(source for node in graph.nodes for source in node.sources)
    shared = {node for node, count in readers.items() if count > 1} | {output.node for output in graph.outputs}
    if not (chosen := _chosen(updates, shared, targets)):
        return graph
    originals, sort = iter(graph.nodes), cache(CountingSort)

    def rule(builder: Builder, node: Node) -> Node:
        original = next(originals)
        scatter = as_row_scatter(node, shared) if original in chosen and isinstance(node, Update) else None
        if scatter:
            new = _Rewriter(builder, scatter, sort(builder, scatter.destinations), targets[node.device]).result()
        else:
            new = builder.add(node)
        if original in shared:
            shared.add(new)
        return new

    return transform(graph, rule)


def _chosen(updates: list[Update], shared: Container[Node], targets: Mapping[str, Target]) -> set[Node]:
    alike: dict[Destinations, list[RowScatter]] = defaultdict(list)
    for update in updates:
        if scatter := as_row_scatter(update, shared):
            alike[scatter.destinations].append(scatter)
    return {
        scatter.update
        for destinations, scatters in alike.items()
        for scatter, pays in zip(scatters, sorting_pays(scatters, shared, targets[destinations.device]), strict=True)
        if pays
    }


class _Rewriter:
    def __init__(self, builder: Builder, scatter: RowScatter, sort: CountingSort, target: Target) -> None:
        self._builder, self._scatter, self._update = builder, scatter, scatter.update
        self._sorted, self._chunk = sort, chunk_length(scatter, target)
        self._chunks = ceildiv(self._sorted.items, self._chunk)

    def result(self) -> Node:
        update, split = self._update, len(self._scatter.destinations.shape)
        at = axes(update.shape)
        row, column = (
            offset(at[part], dense_strides(update.shape[part])) for part in (slice(split), slice(split, None))
        )
        start, stop = self._sorted.limits(row)
        if not self._scatter.only_counts:
            total = self._total(row, column)
        else:
            total = (stop - start).to(update.dtype) if update.op == "add" else self._scatter.term
        base = load(update.base, at)
        if (
            update.op
            and base == identity(update.op, update.dtype)
            and (update.op == "add" or not self._scatter.only_counts)
        ):
            return self._builder.map(update.shape, lambda _: total)
        combined = apply(update.op, base, total) if update.op else total
        return self._builder.map(update.shape, lambda _: select(start < stop, combined, base))

    @property
    def _op(self) -> str:
        assert self._update.op
        return self._update.op

    def _first_cut(self, start: Scalar) -> Scalar:
        """The number of the first chunk that starts there or later."""
        return apply("shr", start + (self._chunk - 1), self._chunk.bit_length() - 1)

    def _total(self, row: Index, column: Index) -> Scalar:
        rows, carries = self._sorted.rows, self._carries()
        start, stop = self._sorted.limits(axes([rows])[0])
        own = self._segments(
            rows, start, select(stop - start > self._chunk, self._first_cut(start) * self._chunk, stop)
        )
        start, stop = self._sorted.limits(row)
        carry = load(carries, [within(self._first_cut(start), self._chunks), column])
        nothing = identity(self._op, own.dtype)
        return apply(self._op, load(own, [row, column]), guard(stop - start > self._chunk, carry, nothing))

    def _carries(self) -> Node:
        """For each long row, at its first cut: its items from there on, combined."""
        builder, shape = self._builder, (self._chunks, self._scatter.columns)
        chunk = axes(shape)[0]
        cut, rows = position(chunk * self._chunk), self._sorted.rows
        row = load(self._sorted.rows_at(self._chunks, self._chunk), [chunk])
        start, stop = self._sorted.limits(within(row, rows))
        is_long = (stop - start > self._chunk) & (row < position(rows))
        stops = builder.map(shape[:1], lambda _: select(is_long, stop, 0))
        owners = builder.map(shape[:1], lambda _: self._first_cut(start))
        parts = self._segments(self._chunks, cut, apply("min", load(stops, [chunk]), cut + self._chunk))
        return builder.update(
            builder.map(shape, lambda _: identity(self._op, parts.dtype)),
            shape,
            lambda at: (within(load(owners, at[:1]), self._chunks), at[1]),
            lambda at: load(parts, at),
            self._op,
            lambda at: load(stops, at[:1]) > 0,
        )

    def _segments(self, count: Index, start: Scalar, stop: Scalar) -> Node:
        shape: Shape = (count, self._scatter.columns)
        place = axes((*shape, self._sorted.items))[-1]
        term, update = self._sorted_term(self._scatter.term, place, {}), self._update
        return self._builder.add(
            Segments(shape, update.dtype, update.device, self._sorted.items, self._op, start, stop, term)
        )

    def _sorted_term(self, part: Scalar, place: Index, done: dict[Scalar, Scalar]) -> Scalar:
        """A part of the term, for the item at a place in sorted order.

        What is the same for all columns, such as a gather's index or an edge's weight, is permuted once by the sort.
        """
        item, column = self._scatter.item, self._scatter.column
        if part in done or not varies_with(part, item):
            return done.get(part, part)
        if not varies_with(part, column):
            new = load(self._sorted.permuted(part), [place])
        elif isinstance(part, Apply):
            new = Apply(part.op, tuple(self._sorted_term(x, place, done) for x in part.operands), part.dtype)
        elif isinstance(part, Load) and part.children:
            new = Load(
                part.node,
                tuple(self._sorted_index(i, n, place) for i, n in zip(part.position, part.node.shape, strict=True)),
            )
        else:
            view = self._builder.map([self._sorted.items, self._scatter.columns], lambda _: part)
            new = load(view, [self._sorted_index(item, self._sorted.items, place), column])
        done[part] = new
        return new

    def _sorted_index(self, index: Index | Scalar, size: Index, place: Index) -> Index | Scalar:
        if not varies_with(index, self._scatter.item):
            return index
        checked = self._sorted.checked(index, size) if isinstance(index, Scalar) else position(index)
        return within(load(self._sorted.permuted(checked.to(counting_type(size))), [place]), size)
