"""The variants that a GPU kernel of rows by columns comes in, and the size of its tiles."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from castiron.ir.index import Atom, Index, Symbol, estimate, exact_quotient, interval, terms_of
from castiron.kernels.emitter import Point
from castiron.kernels.gpu_parts import fits_32_bits
from castiron.kernels.rows.kernel import ALONG_ROWS, RowKernel
from castiron.kernels.rows.nest import Nest, Stream, count
from castiron.kernels.rows.online_reductions import early_sums
from castiron.schedule.jobs import Job
from castiron.schedule.members import Role

VECTOR = 8  # elements; enough for a 16-byte access to any type of two bytes or more
_HELD = 32768  # values that a block can keep in registers
_LEAST_TILE = 256  # points; sharing fewer among blocks takes longer than it saves
_SMALL = 1 << 19  # points; a kernel with fewer waits for latency, and not for bandwidth


def power_of_two(n: float) -> int:
    """The least one that is n or more."""
    return 1 << (max(int(n), 1) - 1).bit_length()


@dataclass(frozen=True)
class Case:
    """What one variant may assume."""

    aligned: bool
    wide: bool
    multiples: tuple[Symbol, ...]  # sizes that VECTOR divides
    longest: Mapping[Index, int]  # a limit for each width, where there is one
    when: tuple[Index, ...]
    likely: bool
    grown: bool = False  # it is for sizes far above the example's

    @property
    def scaled(self) -> dict[Atom, Index]:
        """Writing a size as 8*n shows its factor to the index algebra and to Triton alike."""
        return {size: eighth(size) * VECTOR for size in self.multiples}


def eighth(size: Symbol) -> Symbol:
    return Symbol(f"{size.name}_{VECTOR}", min(size.low or 0, 1), None, estimate(size) // VECTOR)


def _sizes_that_misalign(nest: Nest) -> tuple[Symbol, ...]:
    """Sizes that are multiples of VECTOR in the example, and which accesses need to be so to be aligned."""
    largest = max((stream.bytes for stream in nest.streams), default=0)
    indices = [count(nest.widest), *(stream.offset for stream in nest.streams if 4 * stream.bytes >= largest)]
    found: dict[Symbol, None] = {}
    for index in indices:
        for monomial, factor in terms_of(index).items():
            sizes = [a for a in monomial if isinstance(a, Symbol) and a.hint and a.hint % VECTOR == 0]
            if factor % VECTOR and sizes and found.keys().isdisjoint(sizes):
                found[max(sizes, key=estimate)] = None
    return tuple(found)


def _large_reads(nest: Nest) -> list[Stream]:
    largest = max((stream.bytes // stream.element_bytes for stream in nest.streams), default=0)
    return [s for s in nest.streams if not s.is_write and 2 * (s.bytes // s.element_bytes) > largest]


def _longest_held_row(job: Job, nest: Nest) -> int:
    plain = all(member.role in (Role.MAP, Role.REDUCE) and member.node.dtype.size <= 4 for member in job.members)
    return _HELD if plain and len(_large_reads(nest)) <= 1 else _HELD // 2


def _ladder(free: Sequence[Index], longest: int) -> list[dict[Index, int]]:
    """Limits for widths that aren't known: a close one for the example, and coarser ones for all other sizes."""
    widest = max(map(estimate, free))
    scales = {power_of_two(widest), *(4**n for n in range(1, 8))}
    return [
        {width: power_of_two(estimate(width) * scale / power_of_two(widest)) for width in free}
        for scale in sorted(scales)
        if scale <= longest
    ]


def cases(job: Job, nest: Nest, holds_rows: bool) -> Iterator[Case]:
    """From the case of the example to the general one."""
    narrow = fits_32_bits(job, *(2 * member.points for member in job.members))
    wide = any(estimate(condition) < 0 for condition in narrow)
    longest = _longest_held_row(job, nest)
    known = {width: int(interval(width)[1]) for width in nest.columns if interval(width)[1] <= longest}
    free = [width for width in nest.columns if width not in known and not isinstance(width, int) and holds_rows]
    points = count(nest.rows) * count(nest.widest)
    may_grow = estimate(points) <= _SMALL // 2 and interval(points)[1] > _SMALL
    rungs: list[Mapping[Index, int]] = [*(_ladder(free, longest) if free else ()), {}]
    found_example = False
    for rung, multiples in itertools.product(rungs, dict.fromkeys((_sizes_that_misalign(nest), ()))):
        when = (
            *(() if wide else narrow),
            *(limit - width for width, limit in rung.items()),
            *(-(size % VECTOR) for size in multiples),
        )
        is_example = not found_example and all(estimate(condition) >= 0 for condition in when)
        found_example |= is_example
        if is_example and may_grow:
            yield Case(True, wide, multiples, {**known, **rung}, (*when, _SMALL - points), True)
        if all(interval(condition)[1] >= 0 for condition in when):
            yield Case(True, wide, multiples, {**known, **rung}, when, is_example and not may_grow, may_grow)
    yield Case(False, bool(narrow), (), known, (), False, may_grow)


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int  # the most that one tile has
    warps: int
    stages: int = 1
    turns: int = 1  # tiles of rows that a block takes, one after another


def _choose_tiling(
    rows: int, width: int, held: bool, across: bool, side: int, element_bytes: int, processors: int
) -> Tiling:
    """`side` is how many rows lie next to each other in memory, if more than one do."""
    per_thread = max(32 // element_bytes, 8)
    tile = 128 * per_thread
    if across and width <= 64 and rows >= tile * processors // 2:
        # With every thread along the rows, each does its own sums and waits for no other.
        return Tiling(tile // 2, power_of_two(width) if width <= 4 else 2, 4)
    if across or side > 1:
        row_tile = min(power_of_two(side), 64 if side > 1 and not across else 32)
        while across and row_tile > 8 and rows < row_tile * processors:
            row_tile //= 2
        columns = min(power_of_two(width), (4096 if across or row_tile > 16 else tile) // row_tile)
        while row_tile * columns < tile and 4 * row_tile * processors <= rows:  # few columns leave room for more rows
            row_tile *= 2
    elif held:
        columns = power_of_two(width)
        row_tile = max(tile // columns, 1)
    else:
        columns = min(power_of_two(width), tile if width * rows >= tile * 2 * processors else 512)
        row_tile = max(tile // columns, 1)
    least = min(max(_LEAST_TILE // columns, 1), power_of_two(rows))
    while not across and side <= 1 and row_tile > least and rows < row_tile * 2 * processors:
        row_tile //= 2
    points = row_tile * columns
    warps = max(points // (32 * per_thread), min(points // 128, 4), 1)
    return Tiling(row_tile, columns, min(warps, 16 if points < _HELD else 32))


def _odd_row_tiling(tiling: Tiling, element_bytes: int) -> Tiling:
    """Triton lays warps side by side along a row that it reads element by element, and they must then share sums.

    Along the shortest rows every element has shuffles of its own, and four to a thread are enough.
    """
    if tiling.columns <= 8 and element_bytes >= 4:
        return replace(tiling, rows=min(tiling.rows, 4 * 32 * tiling.warps // tiling.columns))
    if not 64 < tiling.columns <= 512 or tiling.rows == 1:
        return tiling
    turns = 2 if tiling.rows * tiling.columns > 1024 else 1  # more at once would take too many registers
    return replace(tiling, rows=tiling.rows // turns, warps=1, turns=turns)


def _long_row_tiling(rows: int, width: int, read_again: bool, element_bytes: int, sums: int, processors: int) -> Tiling:
    """For rows that take many tiles. Few large blocks keep what they will read again in the cache."""
    if read_again or rows < 4 * processors:
        columns = min(power_of_two(width), 16384 if element_bytes <= 2 and sums <= 2 else 8192)
        columns = 4096 if width * element_bytes <= 128 << 10 and rows >= 4 * processors else columns
        return Tiling(1, columns, min(columns // 256, 32))
    return Tiling(1, 2048, 4, stages=3 if element_bytes <= 4 else 1)


def rows_side_by_side(nest: Nest) -> int:
    """How many rows lie next to each other in some large access."""
    along = nest.best_lane(nest.rows)
    largest = max((stream.bytes for stream in nest.streams), default=0)
    return estimate(along.extent) if along and 4 * nest.contiguous_bytes(along) > largest else 1


def _pipelined(tiling: Tiling, kernel: RowKernel) -> Tiling:
    """A block that takes tile after tile of rows asks for the next ones early, if they fit in shared memory."""
    in_flight = tiling.rows * tiling.columns * sum(stream.element_bytes for stream in _large_reads(kernel.nest))
    alone = not kernel.job.in_place and not any(member.gathered for member in kernel.job.members)
    one_width = len({member.width for member in kernel.with_role(Role.COLUMNS)}) == 1  # else sums are kept in memory
    return replace(tiling, stages=3) if 3 * in_flight <= 40 << 10 and alone and one_width else tiling


def _reads_again(kernel: RowKernel) -> bool:
    """Whether a later stage writes whole rows, for which it must read them once more."""
    return any(m.stage and not m.is_row_value and kernel.slots[m.node] is not None for m in kernel.job.members)


def _running_sums(kernel: RowKernel) -> int:
    """How many tiles the first sweep along a long row keeps in registers."""
    first, second = ([member for member in kernel.job.members if member.stage == stage] for stage in (0, 1))
    early = early_sums(second, kernel.members, kernel.slots)
    return sum(member.role in ALONG_ROWS for member in first) + sum(each.kind.tiles for each in early)


def tiling_for(kernel: RowKernel, case: Case, across: bool, in_order: bool) -> Tiling:
    """With `across`, rows lie along the fastest lane. With `in_order`, a row's columns are taken one at a time."""
    nest, processors, place = kernel.nest, kernel.target.processors, Point(case.scaled).place
    held = kernel.whole_rows and not across and all(width in case.longest for width in nest.columns)
    rows, width = estimate(count(nest.rows)), estimate(count(nest.widest))
    if not isinstance(count(nest.rows), int) and (case.grown or not case.likely):
        rows = max(rows, _SMALL)
    if not isinstance(count(nest.widest), int) and case.grown:
        width = max(width, 256 if nest.rows else 8 * _SMALL)
    if in_order:
        return Tiling(min(power_of_two(rows), 128), 1, 4)
    if held:
        width = max(case.longest.values())
    elif kernel.whole_rows and not across and case.aligned:  # other variants take the short rows
        width = max(width, _longest_held_row(kernel.job, nest))
    size = max(nest.streams, key=lambda stream: stream.bytes).element_bytes if nest.streams else 4
    blocks = kernel.parts_of(Role.COLUMNS)
    if blocks and not kernel.whole_rows:
        columns = min(power_of_two(width), 256)
        tile = min(2048 // columns, power_of_two(estimate(count(nest.rows) // place(blocks))))
        return _pipelined(Tiling(tile, columns, 4), kernel)
    if not held and not across and width > 4096 and kernel.with_role(*ALONG_ROWS):
        parts = estimate(kernel.parts_of(Role.SPLIT) or 1)
        again, sums = _reads_again(kernel), _running_sums(kernel)
        tiling = _long_row_tiling(rows * parts, width // parts, again, size, sums, processors)
        return tiling if len(_large_reads(nest)) <= 2 else replace(tiling, stages=1)
    side = rows_side_by_side(nest) if across or not kernel.whole_rows else 1
    tiling = _choose_tiling(rows, width, held, across, side, size, processors)
    if blocks:
        return _pipelined(tiling, kernel) if held else replace(tiling, rows=1)
    is_odd = exact_quotient(place(count(nest.widest)) * size, 16) is None
    return _odd_row_tiling(tiling, size) if held and is_odd else tiling
