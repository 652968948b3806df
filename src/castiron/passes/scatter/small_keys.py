"""A stable counting sort in place of a long Sort whose keys are provably few, such as the experts that tokens chose.

Each chunk of the list counts its keys. One scan of the counts gives the place at which a chunk's keys of one value
start, and each key adds the number of its equals before it in the chunk. Nothing is atomic.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import repeat

from castiron.ir.builder import Builder, in_place_of, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Empty, Graph, Map, Node, Scan, Sort, Update
from castiron.ir.index import Index, ceildiv, estimate
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Load, Scalar, apply, guard, holds, position, rewrite
from castiron.ir.target import Target
from castiron.kernels.gpu_parts import power_of_two
from castiron.passes.scatter.analysis import varies_with
from castiron.passes.scatter.counting_sort import counting_type, within
from castiron.plan.value_ranges import ValueRanges

_MOST_BUCKETS = 1024  # each compares every key with its own value
_SHORTEST_CHUNK, _LONGEST_CHUNK = 64, 512  # each key is compared with those of its chunk
_MOST_INLINED = 32  # Maps between a sort and its histogram; it bounds the time of this analysis


def sort_by_counting(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    sorts = [x for x in graph.nodes if isinstance(x, Sort) and targets[x.device].is_simt and _is_long_list(x)]
    if not sorts:
        return graph
    ranges, buckets = ValueRanges(graph.nodes), dict[Node, int]()
    for sort in sorts:
        low, high = ranges.of(sort.body)
        if isinstance(low, int) and isinstance(high, int) and 0 <= low <= high < _MOST_BUCKETS:
            buckets[sort] = high + 1
    originals, counted = iter(graph.nodes), dict[Node, _Counts]()  # by the sorted keys

    def rule(builder: Builder, node: Node) -> Node | None:
        if (original := next(originals)) in buckets and isinstance(node, Sort):
            counts = _Counts(builder, node, buckets[original])
            result = counts.sorted()
            counted.update({} if node.positions else {result: counts})
            return result
        found = (counts.histogram(node, keys) for keys, counts in counted.items() if isinstance(node, Update))
        return next(filter(None, found), None)

    return transform(graph, rule) if buckets else graph


def _is_long_list(node: Sort) -> bool:
    is_list = len(node.shape) == 1 and node.body.dtype.is_integer and not node.descending
    return is_list and estimate(node.shape[0]) > 4 * _SHORTEST_CHUNK


class _Counts:
    def __init__(self, builder: Builder, sort: Sort, buckets: int) -> None:
        self._builder, self._sort, self._buckets, (self._length,) = builder, sort, buckets, sort.shape
        self._chunk = min(max(power_of_two(4 * buckets), _SHORTEST_CHUNK), _LONGEST_CHUNK)
        self._chunks = chunks = ceildiv(self._length, self._chunk)
        self._keys = builder.map(sort.shape, lambda _: sort.body)

        def is_in_bucket(at: Shape, place: Shape) -> Scalar:
            return self._key(at[1], *place).eq(position(at[0]).to(DType.I32)).to(DType.I32)

        counts, (cell,) = (
            builder.reduce("add", [buckets, chunks], [self._chunk], is_in_bucket),
            axes([buckets * chunks]),
        )
        count = load(counts, [cell // chunks, cell % chunks]).to(counting_type(self._length))
        self._ends = builder.add(Scan((buckets * chunks,), count.dtype, sort.device, "add", count))

    def _key(self, chunk: Index, place: Index) -> Scalar:
        """Past the end of the list, it is past the last bucket."""
        at = chunk * self._chunk + place
        return guard(holds(self._length - 1 - at), load(self._keys, [at]).to(DType.I32), self._buckets)

    def _start(self, bucket: Scalar, chunk: Index) -> Scalar:
        cell = bucket * position(self._chunks) + position(chunk)
        return guard(cell > 0, load(self._ends, [within(cell - 1, self._ends.shape[0])]), 0)

    def sorted(self) -> Node:
        builder, sort, length, extents = self._builder, self._sort, self._length, (self._chunks, self._chunk)

        def is_earlier_equal(at: Shape, other: Shape) -> Scalar:
            return (self._key(at[0], *other).eq(self._key(*at)) & holds(at[1] - 1 - other[0])).to(DType.I32)

        ranks, at = builder.reduce("add", extents, extents[1:], is_earlier_equal), axes(extents)
        key, item = self._key(*at), at[0] * self._chunk + at[1]
        start = self._start(apply("min", key, self._buckets - 1).to(DType.I64), at[0])
        target = within(start + load(ranks, at).to(start.dtype), length)
        value = position(item) if sort.positions else key.to(sort.dtype)
        exists = None if self._chunks * self._chunk == length else holds(length - 1 - item)
        base = builder.add(Empty(sort.shape, sort.dtype, sort.device))
        return builder.add(
            Update(sort.shape, sort.dtype, sort.device, base, extents, (target,), value, mask=exists, distinct=True)
        )

    def histogram(self, update: Update, keys: Node) -> Node | None:
        """If it adds up integers that follow from the sorted keys alone, the same with one term for each bucket."""
        is_sum = update.op == "add" and update.dtype.is_integer and update.mask is None
        if not is_sum or update.extents != keys.shape or len(update.target) != 1 or not update.may_collide:
            return None
        (item,), (bucket,), room = axes(keys.shape), axes([self._buckets]), repeat(True, _MOST_INLINED)

        def inlined(part: Scalar) -> Scalar:
            if not isinstance(part, Load) or not isinstance(part.node, Map) or part.children or not next(room, False):
                return part
            return rewrite(in_place_of(part, part.node.body), rule=inlined)

        def for_key(scalar: Scalar, key: Index) -> Scalar:
            return rewrite(scalar, rule=lambda x: position(key).to(x.dtype) if x == Load(keys, (item,)) else x)

        found = [rewrite(x, rule=inlined) for x in update.scalars]
        if any(varies_with(for_key(x, 0), item) for x in found):
            return None
        term, target = (for_key(x, bucket) for x in found)
        count = self._start(position(bucket + 1), 0) - self._start(position(bucket), 0)
        fewer = replace(update, extents=(self._buckets,), target=(target,), mask=count > 0)
        return self._builder.add(replace(fewer, body=term * count.to(term.dtype)))
