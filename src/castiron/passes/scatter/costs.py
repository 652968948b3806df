"""Modelled microseconds of row scatters, by atomics and by sorted segments, for indices that are spread evenly."""

from collections.abc import Container, Sequence

from castiron.ir.graph import Map, Node
from castiron.ir.index import estimate, round_up
from castiron.ir.scalar import Load, walk
from castiron.ir.target import Target
from castiron.kernels.gpu_parts import power_of_two
from castiron.passes.scatter.analysis import RowScatter, varies_with
from castiron.schedule.inlining import size_in_bytes

# These are estimates.
_ATOMIC_BYTES = 1.5  # of memory traffic that take as long as one byte of atomics that hit the cache
_USABLE_CACHE = 0.5  # of the last level, for rows that are visited at random
_SORT_LAUNCHES, _SORT_SECTORS = 8, 3  # the sectors are for each item: its counter, its row's start and its place
_SEGMENT_LAUNCHES = 3
_MARGIN = 0.8  # sorting must win clearly, since it takes more memory and more kernels to compile
_TASK_COLUMNS, _STEP_ITEMS = 256, 4  # that a thread block of the Segments kernel has, and loads at once
_ROW_WAITS = 3  # loads that a row waits for besides its steps: its limits, its first ids, and its epilogue's operands
_CHUNK_WAVES = 4  # of thread blocks, if every row is long
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 1024


def chunk_length(scatter: RowScatter, target: Target) -> int:
    """The most items that one thread block sums. Short chunks balance the load, and each costs a row of zeros."""
    blocks = _CHUNK_WAVES * target.processors * target.sm_blocks
    wanted = power_of_two(estimate(scatter.destinations.items) * _tiles(scatter) / blocks)
    return min(max(wanted, _SHORTEST_CHUNK), _LONGEST_CHUNK)


def sorting_pays(scatters: Sequence[RowScatter], shared: Container[Node], target: Target) -> list[bool]:
    """For scatters with the same destinations, which should use one sort between them."""
    savings = [_MARGIN * atomics_time(x, target) - segments_time(x, shared, target) for x in scatters]
    pays = sum(saving for saving in savings if saving > 0) > sort_time(scatters[0], target)
    return [pays and saving > 0 for saving in savings]


def sort_time(scatter: RowScatter, target: Target) -> float:
    sectors = _SORT_SECTORS * estimate(scatter.destinations.items)
    return _SORT_LAUNCHES * target.launch_time + _moving(_ATOMIC_BYTES * sectors * target.sector_bytes, target)


def atomics_time(scatter: RowScatter, target: Target) -> float:
    written, result = _bytes_of_rows(scatter, scatter.update.dtype.size, target), size_in_bytes(scatter.update)
    traffic = _read(scatter, target) + 2 * written * _miss_rate(result, target)
    filling = target.launch_time + _moving(result, target) if isinstance(scatter.update.base, Map) else 0
    return filling + target.launch_time + _moving(max(traffic, _ATOMIC_BYTES * written), target)


def segments_time(scatter: RowScatter, shared: Container[Node], target: Target) -> float:
    base, result = scatter.update.base, size_in_bytes(scatter.update)
    # Atomics leave alone the rows of a base that is in memory already.
    passing = result if isinstance(base, Map) else 2 * result
    if scatter.only_counts:
        return _moving(passing, target)
    items, rows, chunk = (
        estimate(scatter.destinations.items),
        estimate(scatter.destinations.rows),
        chunk_length(scatter, target),
    )
    stored = {x.node for x in _row_loads(scatter) if isinstance(x.node, Map) and x.node not in shared}
    traffic = _read(scatter, target) + passing + sum(map(size_in_bytes, stored))
    waits = _tiles(scatter) * ((rows + items / chunk) * _ROW_WAITS + items / _STEP_ITEMS)
    waiting = waits * target.memory_latency / (target.processors * target.sm_blocks)
    # With skewed indices, each of the two kernels may end with a whole chunk.
    stragglers = 2 * chunk / _STEP_ITEMS * target.memory_latency
    return _SEGMENT_LAUNCHES * target.launch_time + max(_moving(traffic, target), waiting) + stragglers


def _tiles(scatter: RowScatter) -> int:
    return -(-estimate(scatter.columns) // _TASK_COLUMNS)


def _moving(traffic: float, target: Target) -> float:
    return traffic / (target.processors * target.memory_rate)


def _miss_rate(size: int, target: Target) -> float:
    return max(1 - _USABLE_CACHE * target.llc_bytes / max(size, 1), 0)


def _bytes_of_rows(scatter: RowScatter, element: int, target: Target) -> int:
    return estimate(scatter.destinations.items) * round_up(estimate(scatter.columns) * element, target.sector_bytes)


def _row_loads(scatter: RowScatter) -> list[Load]:
    loads = (part for part in walk(scatter.term) if isinstance(part, Load))
    return [x for x in loads if varies_with(x, scatter.item) and varies_with(x, scatter.column)]


def _read(scatter: RowScatter, target: Target) -> float:
    """Bytes from memory. A gather finds some of its rows in the cache."""
    return sum(
        _bytes_of_rows(scatter, x.dtype.size, target) * (_miss_rate(size_in_bytes(x.node), target) if x.children else 1)
        for x in _row_loads(scatter)
    )
