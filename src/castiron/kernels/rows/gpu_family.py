"""The configurations of a GPU kernel of rows by columns, their costs, and the rules that give the default.

The numbers in the rules were tuned by hand on sm_90, against the workloads of benchmarks/. None was searched, so at
other sizes and on other GPUs each is a guess, which max-autotune can overrule.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import combinations, product

from castiron.ir.index import estimate, exact_quotient, leaves
from castiron.ir.program import Variant
from castiron.ir.target import Target
from castiron.kernels.costs import BASE_REGISTERS, kernel_time, work
from castiron.kernels.emitter import Point
from castiron.kernels.family import Family, variations
from castiron.kernels.gpu_parts import column_tile, fitting_tile, power_of_two
from castiron.kernels.rows.gpu import GpuRowKernel, GpuRowsConfig, longest
from castiron.kernels.rows.gpu_variants import SMALL, VECTOR, RowsCase, cases, large_reads, longest_held_row
from castiron.kernels.rows.kernel import ALONG_ROWS
from castiron.kernels.rows.nest import Nest, count, find_nest
from castiron.kernels.rows.online_reductions import online_sums
from castiron.kernels.sort.family import GPU_SORTS, sort_work
from castiron.kernels.variants import Shared
from castiron.schedule.members import Role

_LEAST_TILE = 256  # points; sharing fewer among thread blocks takes longer than it saves
_LONG = 4096  # columns; the masked end of so long a row costs little, and it takes several tiles
_PEEL_FROM = 1024  # columns; in smaller tiles the code for the two ends costs more than wide loads gain
_BROADCAST = 16  # times fewer bytes than the largest access
_PIPELINE_BYTES = 40 << 10  # of shared memory for loads in flight, which leaves room for several blocks on an SM
_OTHER_SHARED_BYTES = 10 << 10  # for Triton's conversions of layout; an estimate


class GpuRows(Family[GpuRowsConfig]):
    name = "rows"

    @cached_property
    def nest(self) -> Nest:
        """Pointwise, it has two dimensions where tiles fit well. Otherwise one flat range keeps the accesses wide."""
        is_plain = all(member.role in (Role.MAP, Role.COLUMNS) for member in self.job.members)
        nest = find_nest(self.job, _LEAST_TILE * is_plain)
        if not nest.is_pointwise or (lane := nest.best_lane(nest.widest)) is None:
            return nest
        tiled, width = nest.with_lane(lane), estimate(lane.extent)
        fits = isinstance(lane.extent, int) and width % VECTOR == 0 and 4 * width > 3 * power_of_two(width)
        fits |= width % VECTOR == 0 and width > VECTOR and _column_operands(tiled) > 1
        return tiled if _contiguous_rows(tiled) > 1 or fits or width >= _LONG else nest

    @cached_property
    def _cases(self) -> list[RowsCase]:
        return list(cases(self.nest, self.target))

    @cached_property
    def _example(self) -> RowsCase:
        return next(case for case in self._cases if case.likely)

    @property
    def _in_order(self) -> bool:
        """Whether a row's columns must be taken one at a time."""
        return self.options.deterministic and bool(self.nest.with_role(Role.SCATTER))

    def launches(self, config: GpuRowsConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        configs = ((config if case is self._example else self._rule(case), case) for case in self._cases)
        yield (GpuRowKernel(shared, self.nest, *each, self.target, self._in_order).build() for each in configs)

    def default(self) -> GpuRowsConfig:
        return self._rule(self._example)

    def _rule(self, case: RowsCase) -> GpuRowsConfig:
        nest, job = self.nest, self.job
        across = bool(nest.rows) and (self._in_order or nest.prefers_across(least=1))
        tiling = self._tiling(case, across)
        # Long rows that are yet to be read again need L2 more than the results do.
        streaming = (
            number
            for number, x in enumerate(job.members)
            if x.stage and not x.gathered and longest(nest, case, x.width) > tiling.columns
            if estimate(x.points) * x.node.dtype.size > self.target.llc_bytes
        )
        has_registers = tiling.rows * tiling.columns <= VECTOR * self.target.warp_size * tiling.warps
        return replace(
            tiling,
            across=across,
            hoist_loads=has_registers,
            peel_from=_PEEL_FROM,
            streaming=tuple(streaming),
            sorts=GPU_SORTS[: bool(nest.with_role(Role.SORT))],
        )

    def _tiling(self, case: RowsCase, across: bool) -> GpuRowsConfig:
        nest, processors, place = self.nest, self.target.processors, Point(case.scaled).place
        held = nest.whole_rows and not across and all(width in case.longest for width in nest.columns)
        rows, width, size = estimate(count(nest.rows)), estimate(count(nest.widest)), nest.element_bytes
        if not isinstance(count(nest.rows), int) and (case.grown or not case.likely):
            rows = max(rows, SMALL)
        if not isinstance(count(nest.widest), int) and case.grown:
            width = max(width, 256 if nest.rows else 8 * SMALL)
        if self._in_order:
            return GpuRowsConfig(min(power_of_two(rows), 128), 1, 4)
        if held:
            width = max(case.longest.values())
        elif nest.whole_rows and not across and case.aligned:  # other variants take the short rows
            width = max(width, longest_held_row(nest, self.target))
        blocks = nest.parts_of(Role.COLUMNS)
        if blocks and not nest.whole_rows:
            columns = column_tile(rows, width, self.target)
            tile = min(2048 // columns, power_of_two(rows // max(estimate(count(nest.batch) * blocks), 1)))
            return self._pipelined(GpuRowsConfig(tile, columns, 4))
        points = 2048 if rows * width > 2 * SMALL else 1024
        fills_gpu = rows * width >= points * processors
        can_cut_rows = nest.is_pointwise and _contiguous_rows(nest) == 1 and not _mixes_columns(nest)
        if can_cut_rows and fills_gpu and _column_operands(nest) > 1:
            # Each thread loads those for itself, where a tile has fewer columns than threads. Else they are shared out.
            columns = fitting_tile(width, 2 * self.target.warp_size)
            return GpuRowsConfig(min(points // columns, power_of_two(rows)), columns, 4)
        if not held and not across and width > _LONG and nest.with_role(*ALONG_ROWS):
            parts = estimate(nest.parts_of(Role.SPLIT) or 1)
            tiling = _long_row_tiling(rows * parts, width // parts, self._reads_again, size, self._sums, processors)
            return tiling if len(large_reads(nest)) <= 2 else replace(tiling, stages=1)
        side = _contiguous_rows(nest) if across or not nest.whole_rows else 1
        tiling = _usual_tiling(rows, width, held, across, side, size, self.target)
        if blocks:
            resident = -(-estimate(blocks) // processors)
            return self._pipelined(self._resident(tiling, resident), resident) if held else replace(tiling, rows=1)
        is_misaligned = exact_quotient(place(count(nest.widest)) * size, self.target.vector_bytes) is None
        return _misaligned_tiling(tiling, size, self.target.warp_size) if held and is_misaligned else tiling

    def _resident(self, tiling: GpuRowsConfig, resident: int) -> GpuRowsConfig:
        """Blocks that sum down columns last the whole kernel, so any that don't fit in the registers run afterwards."""
        target, threads = self.target, self.target.warp_size * tiling.warps
        tiles = len(self.nest.with_role(Role.COLUMNS)) + len(large_reads(self.nest)) + 1
        registers = target.sm_registers // (resident * threads) - BASE_REGISTERS
        while tiling.rows > 1 and tiling.rows * tiling.columns // threads > max(registers // tiles, VECTOR):
            tiling = replace(tiling, rows=tiling.rows // 2)
        return tiling

    def _pipelined(self, tiling: GpuRowsConfig, resident: int | None = None) -> GpuRowsConfig:
        """A block that takes tile after tile loads the next ones early, if an SM's `resident` blocks have room."""
        room = max(_PIPELINE_BYTES, self.target.shared_bytes // resident - _OTHER_SHARED_BYTES if resident else 0)
        in_flight = tiling.rows * tiling.columns * sum(stream.element_bytes for stream in large_reads(self.nest))
        alone = not self.job.in_place and not any(member.gathered for member in self.job.members)
        one_width = len({member.width for member in self.nest.with_role(Role.COLUMNS)}) <= 1  # else sums are in memory
        return replace(tiling, stages=3) if 3 * in_flight <= room and alone and one_width else tiling

    @property
    def _reads_again(self) -> bool:
        """Whether a later stage writes whole rows, for which it must read them once more."""
        return any(m.stage and not m.is_row_value and self.nest.slots[m.node] is not None for m in self.job.members)

    @cached_property
    def _sums(self) -> int:
        """How many tiles of accumulators the first sweep along a long row keeps in registers."""
        first, second = ([member for member in self.job.members if member.stage == stage] for stage in (0, 1))
        return sum(x.role in ALONG_ROWS for x in first) + sum(x.kind.tiles for x in online_sums(second, self.nest))

    def configs(self) -> Iterable[GpuRowsConfig]:
        default, nest, tiles = self.default(), self.nest, []
        most_rows = max(power_of_two(estimate(count(nest.rows))), default.rows)
        widest = 1 if self._in_order else max(longest(nest, self._example, width) for width in nest.columns)
        most_points = self.target.sm_registers // 2
        most_columns = power_of_two(min(widest, most_points))
        sums_columns, scales = bool(nest.with_role(Role.COLUMNS)), (1, 0.5, 2, 0.25, 4)
        for taller, wider, warps in product(scales, scales, (1, 2, 4, 8, 16, 32)):
            rows = min(power_of_two(default.rows * taller), most_rows)
            columns = min(power_of_two(default.columns * wider), most_columns)
            threads = self.target.warp_size * warps
            if rows * columns <= min(most_points, 64 * threads) and (warps == 1 or threads <= rows * columns):
                tile = GpuRowsConfig(rows, columns, warps)
                # Only a loop has a pipeline. That over tiles of rows may have one if the column sums stay in registers.
                loops = (columns >= widest or not nest.whole_rows) if sums_columns else columns < widest
                for stages in {1, self._pipelined(tile).stages if loops and not nest.is_pointwise else 1}:
                    tiles.append({"rows": rows, "columns": columns, "warps": warps, "stages": stages})
        others: list[dict[str, object]] = [{"sorts": (sort,)} for sort in GPU_SORTS if default.sorts]
        others += [{"streaming": ()}]
        others += [{"hoist_loads": not default.hoist_loads}]
        others += [{"across": not default.across}] * (nest.can_go_across and not self._in_order)
        others += [{"row_tiles": 3 - default.row_tiles}] * (not sums_columns and most_rows > default.rows)
        return variations(default, tiles, others)

    def cost(self, config: GpuRowsConfig) -> float:
        nest, warp, size = self.nest, self.target.warp_size, self.nest.element_bytes
        rows, width = max(estimate(count(nest.rows)), 1), max(estimate(count(nest.widest)), 1)
        columns = min(config.columns, power_of_two(width))
        row_tiles, column_tiles, points = -(-rows // config.rows), -(-width // columns), config.rows * columns
        parts = estimate(nest.parts_of(Role.SPLIT) or (1 if nest.whole_rows else column_tiles))
        blocks = parts * estimate(
            count(nest.batch) * (nest.parts_of(Role.COLUMNS) or 0) or -(-row_tiles // config.row_tiles)
        )
        sweeps = 1 + (self._reads_again and column_tiles > parts)
        # Each stream moves whole sectors, however little of them a tile covers along its contiguous dimension.
        traffic = float(nest.bytes) * (1 + (sweeps - 1) / 4)  # the second sweep mostly hits L2
        sides = (nest.rows, config.rows, config.across), (nest.widest, columns, not config.across)
        for loops, run, is_fastest in sides:
            if lane := nest.best_lane(loops):
                waste = max(self.target.sector_bytes / (run * size) - 1, 0) if run < estimate(lane.extent) else 0
                traffic += nest.contiguous_bytes(lane) * (waste + (not is_fastest) / 4)
        each = self._work + len(nest.streams) + sum(sort_work(width, sort, gpu=True) for sort in config.sorts)
        shuffles = len(nest.with_role(*ALONG_ROWS, Role.SCAN)) * 2 * math.log2(min(columns, warp * config.warps))
        per_tile = column_tiles * points / warp * each + parts * max(config.rows, config.warps) * shuffles
        trips = sweeps * (row_tiles * column_tiles / blocks + config.stages - 1) / config.stages
        held = points / (warp * config.warps) * (len(large_reads(nest)) + self._sums)
        misses = trips + (not config.hoist_loads) / 4
        return kernel_time(self.target, blocks, traffic, row_tiles * per_tile, misses, config.warps, held)

    @cached_property
    def _work(self) -> int:
        return work(member.node for member in self.job.members)


def _column_operands(nest: Nest) -> int:
    """How many reads are the same in many rows, as a norm's statistics and weights are for channels-last images."""
    largest, columns = max((stream.bytes for stream in nest.streams), default=0), set(nest.widest)
    small = (stream for stream in nest.streams if _BROADCAST * stream.bytes <= largest and not stream.is_write)
    return sum(
        not columns.isdisjoint(leaves(x.offset)) and nest.rows[-1] not in leaves(x.offset) for x in small if nest.rows
    )


def _mixes_columns(nest: Nest) -> bool:
    """Whether a row is read at several places, as in a rotary embedding. One thread block then loads it only once."""
    gaps = (a.offset - b.offset for a, b in combinations(large_reads(nest), 2) if a.slot == b.slot)
    return any(isinstance(gap, int) and 0 < abs(gap) < estimate(count(nest.widest)) for gap in gaps)


def _contiguous_rows(nest: Nest) -> int:
    return estimate(along.extent) if (along := nest.contiguous_rows) else 1


def _usual_tiling(
    rows: int, width: int, held: bool, across: bool, side: int, element_bytes: int, target: Target
) -> GpuRowsConfig:
    """`side` is how many rows lie next to each other in memory, if more than one do."""
    per_thread = max(2 * target.vector_bytes // element_bytes, VECTOR)  # two wide loads in flight
    processors, warp = target.processors, target.warp_size
    tile = 4 * warp * per_thread
    if across and width <= 64 and rows >= tile * processors // 2:
        # With every thread along the rows, each does its own sums and waits for no other.
        return GpuRowsConfig(tile // 2, power_of_two(width) if width <= 4 else 2, 4)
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
    warps = max(points // (warp * per_thread), min(points // (4 * warp), 4), 1)
    return GpuRowsConfig(row_tile, columns, min(warps, 16 if 2 * points < target.sm_registers else 32))


def _misaligned_tiling(tiling: GpuRowsConfig, element_bytes: int, warp: int) -> GpuRowsConfig:
    """Triton lays warps side by side along a row that it reads element by element, and they must then share sums.

    Along the shortest rows every element has shuffles of its own, and four to a thread are enough.
    """
    if tiling.columns <= 8 and element_bytes >= 4:
        return replace(tiling, rows=min(tiling.rows, 4 * warp * tiling.warps // tiling.columns))
    if not 64 < tiling.columns <= 512 or tiling.rows == 1:
        return tiling
    turns = 2 if tiling.rows * tiling.columns > 1024 else 1  # more at once would take too many registers
    return replace(tiling, rows=tiling.rows // turns, warps=1, row_tiles=turns)


def _long_row_tiling(
    rows: int, width: int, read_again: bool, element_bytes: int, sums: int, processors: int
) -> GpuRowsConfig:
    """For rows that take many tiles. Few large thread blocks keep what they will read again in the cache."""
    if read_again or rows < 4 * processors:
        columns = min(power_of_two(width), 16384 if element_bytes <= 2 and sums <= 2 else 8192)
        columns = 4096 if width * element_bytes <= 128 << 10 and rows >= 4 * processors else columns
        return GpuRowsConfig(1, columns, min(columns // 256, 32))
    return GpuRowsConfig(1, 2048, 4, stages=3 if element_bytes <= 4 else 1)
