"""Decides which Maps are materialised, and which are inlined: recomputed wherever they are read."""

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

from castiron.ir.attention import Attention
from castiron.ir.builder import is_unwieldy
from castiron.ir.graph import Computed, Constant, Graph, Input, Map, Node, Reduce, Template
from castiron.ir.index import estimate, product, weight
from castiron.ir.matmul import Matmul
from castiron.ir.partial import Partial
from castiron.ir.ragged import Ragged
from castiron.ir.scalar import OPERATIONS, Apply, Guard, Load, Scalar, walk
from castiron.ir.target import Target
from castiron.schedule.footprints import Footprint, Footprints

# Beyond these a kernel is slow to compile, and its expression too deep to walk.
_MOST_OPERATIONS = 200
_MOST_LOADS = 32
_MOST_SEARCHED = 16  # nodes, in looking for a kernel to fuse with; it bounds compile time
# Guesses at where recomputing costs more than storing and loading. Work is counted as in `OPERATIONS`.
_MOST_WORK, _MOST_RELOADS = 6, 3  # of one element that is read a few times
_READ_ONCE = 1.5  # reads of each element; up to this, nothing is worth storing
_BROADCAST = 16  # reads of each element by each reader; from this on, storing saves work but no traffic
_MOSTLY_READ = 0.5  # reads of each element, for a gather to be worth storing all of its source
_SMALL_SOURCE = 4  # a source with this many times fewer elements stays in cache, and costs no traffic
_TINY_SOURCE = 4096  # one with this many times fewer is loaded once for many elements
_LARGE_TILE = 128 * 128  # results
_SHORTEST_CACHED_ROW = 32  # elements


@dataclass(frozen=True)
class _Cost:
    """Of one element, with all that would be inlined into it."""

    work: int
    operations: int
    loads: int
    sources: frozenset[Node]
    divides: bool = False  # whether any load has more than sums and products in its position


def _cost(node: Map, inlined: Mapping[Node, _Cost]) -> _Cost:
    work = operations = loads = 0
    sources: set[Node] = set()
    divides = False
    for part in walk(node.body):
        if isinstance(part, Apply):
            operations += 1
            work += OPERATIONS[part.op].cost if part.op in OPERATIONS else int(part.op == "select")
        elif isinstance(part, Load):
            inner = inlined.get(part.node) or _Cost(0, 0, 1, frozenset((part.node,)))
            work, operations, loads = work + inner.work, operations + inner.operations + 1, loads + inner.loads
            sources |= inner.sources
            divides = divides or inner.divides or any(map(weight, part.indices))
    return _Cost(work, operations, loads, frozenset(sources), divides)


def size_in_bytes(node: Node) -> int:
    return estimate(node.numel) * node.dtype.size


def _readers(graph: Graph) -> dict[Node, list[Computed]]:
    """Who loads each node, once for each distinct load. A view's readers count in its place."""
    readers: dict[Node, list[Computed]] = defaultdict(list)
    for node in reversed(graph.nodes):
        if isinstance(node, Computed):
            instead = readers[node] if isinstance(node, Map) and node.is_view else None
            for part in walk(*node.scalars):
                if isinstance(part, Load):
                    readers[part.node] += instead or [node]
    return readers


def _is_gathered_cat(node: Map, readers: list[Computed]) -> bool:
    """Inlined under a gather, a concatenation would branch unpredictably on which part each element lies in."""
    if not isinstance(node.body, Guard) or not node.shape:
        return False
    parts = walk(*(scalar for reader in readers for scalar in reader.scalars))
    return any(isinstance(part, Load) and part.node is node and isinstance(part.position[-1], Scalar) for part in parts)


def _is_reduced_from_cache(node: Map, cost: _Cost, readers: list[Computed], target: Target) -> bool:
    """A row that combines several rows and is then reduced is cheaper to reload from L1 than to recompute."""
    width = node.shape[-1:]
    reduced = any(isinstance(reader, Reduce) and reader.extents == width for reader in readers)
    longest = target.l1_bytes // 8  # float32 in half of it
    return (
        reduced
        and _SHORTEST_CACHED_ROW <= estimate(width[0]) <= longest
        and sum(s.shape[-1:] == width for s in cost.sources) > 1
    )


def _is_few_queries(node: Map, reader: Computed, target: Target) -> bool:
    most = target.heuristics.inlined_query_rows
    if not most or not isinstance(reader, Attention):
        return False
    if estimate(product(reader.shape[axis] for axis in reader.row_axes)) > most:
        return False
    return any(isinstance(query, Load) and query.node is node for query in reader.queries)


def _fuses_with_a_source(node: Map, cost: _Cost) -> bool:
    """Whether a source is made by a kernel with a point for each of its elements, as a norm's statistic is."""
    pending = [source for source in cost.sources if isinstance(source, Computed)]
    for source in pending:
        if node.numel in (source.numel, product(source.space)):
            return True
        if isinstance(source, Map) and len(pending) < _MOST_SEARCHED:
            pending += [each for each in source.sources if isinstance(each, Computed) and each.numel == source.numel]
    return False


def _copies_its_tiles(node: Computed) -> bool:
    """Whether it is a large matmul, whose speed needs operands that go straight to shared memory."""
    tiling = node.tiling if isinstance(node, Matmul) and len(node.shape) == 2 else None
    return tiling is not None and tiling.block_m * tiling.block_n >= _LARGE_TILE


def _suits_a_prologue(node: Map, cost: _Cost, readers: list[Computed], target: Target) -> bool:
    """A prologue runs many times for each element, so it only pays for padding, or for expanding small weights."""
    is_read_once = len(set(readers)) == len(readers) and len({getattr(x, "computation", x) for x in readers}) == 1
    if is_read_once and _is_few_queries(node, readers[0], target):
        return True  # a thread block reads its queries once, which is quicker than a launch for them
    compact = sum(map(size_in_bytes, cost.sources)) < size_in_bytes(node)
    if not compact and any(map(_copies_its_tiles, readers)):
        return False
    if all(isinstance(source, Input | Constant) for source in cost.sources):
        return compact or cost.work == 0
    return compact and cost.work == 0


def _worth_a_launch(node: Map, cost: _Cost, readers: int, target: Target) -> bool:
    """For a small value that is broadcast, where materialising saves work but no traffic."""
    most = target.heuristics.recomputed_work
    if not target.heuristics.recomputes_per_task or estimate(node.numel) == 1:
        return cost.work > most
    return cost.work * readers > (0 if _fuses_with_a_source(node, cost) else most)


def _is_summed_first(node: Map, readers: list[Computed]) -> bool:
    """Whether sums over an image's pixels read it, and then one Map, as in the backward of a batch or group norm."""
    last, *others = readers
    of_tokens = node.shape[-1:], node.shape[:-1]
    sums = all(isinstance(reader, Partial | Reduce) and reader.extents not in of_tokens for reader in others)
    return isinstance(last, Map) and bool(others) and sums and len(node.shape) > 2


def _read_anyway(reader: Computed, inlined: Mapping[Node, _Cost]) -> set[Node]:
    return {each for x in reader.loaded for each in (inlined[x].sources if x in inlined else (x,))}


def _worth_materialising(
    node: Map, cost: _Cost, readers: list[Computed], inlined: Mapping[Node, _Cost], target: Target
) -> bool:
    if cost.operations > _MOST_OPERATIONS or cost.loads > _MOST_LOADS:
        return True
    if any(isinstance(reader, Template) for reader in readers):
        return any(isinstance(x, Ragged) for x in readers) or not _suits_a_prologue(node, cost, readers, target)
    # Materialising what follows a matmul or a reduction costs no launch, since it fuses into that kernel.
    follows = [s for s in cost.sources if isinstance(s, Template | Reduce) and s.numel == node.numel]
    follows = [source for source in follows if not (isinstance(source, Template) and source.is_accumulated)]
    if any(isinstance(source, Template) and source.dtype.size > node.dtype.size for source in follows):
        return True
    numel = estimate(node.numel)
    repeats = sum(estimate(product(reader.space)) for reader in readers) / max(numel, 1)  # of each element, if inlined
    if target.predicts_branches and repeats >= _MOSTLY_READ and _is_gathered_cat(node, readers):
        return True
    if repeats <= _READ_ONCE:
        return False
    if repeats >= _BROADCAST * len(readers):
        return cost.work > 0 if follows else _worth_a_launch(node, cost, len(readers), target)
    if _is_reduced_from_cache(node, cost, readers, target):
        return True
    large = {source for source in cost.sources if _SMALL_SOURCE * estimate(source.numel) > numel}
    loads = cost.loads - sum(_TINY_SOURCE * estimate(source.numel) <= numel for source in cost.sources)
    most_work = _MOST_WORK
    if _is_summed_first(node, readers):
        # The last reader runs in a later kernel than the sums, and what that loads anyway is free.
        large, loads = large - _read_anyway(readers[0], inlined), cost.loads - len(cost.sources - large)
        is_epilogue = any(getattr(x, "column_axis", None) for source in large for x in source.sources)
        most_work = _MOST_WORK if is_epilogue else target.heuristics.summed_work
    return cost.work > most_work or loads > _MOST_RELOADS or sum(x.dtype.size for x in large) > node.dtype.size


def _is_unwieldy(footprint: Footprint) -> bool:
    return is_unwieldy(footprint.indices) or any(is_unwieldy(access.position) for access in footprint.accesses)


def maps_to_materialise(graph: Graph, required: Container[Node], targets: Mapping[str, Target]) -> set[Node]:
    readers = _readers(graph)
    inlined: dict[Node, _Cost] = {}
    materialised: set[Node] = set()
    footprints = Footprints(lambda node: node not in inlined)
    for node in graph.nodes:
        dividing = [source for source in node.sources if source in inlined and inlined[source].divides]
        if dividing and isinstance(node, Map) and _is_unwieldy(footprints.find(node)):
            materialised.update(dividing)
            for source in dividing:
                del inlined[source]
        if isinstance(node, Map):
            cost = _cost(node, inlined)
            if node in required or (
                not node.is_view and _worth_materialising(node, cost, readers[node], inlined, targets[node.device])
            ):
                materialised.add(node)
            else:
                inlined[node] = cost
    return materialised
