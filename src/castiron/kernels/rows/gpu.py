"""Rows by columns on a GPU: a block has a tile of rows, and holds them in registers if they are short enough."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Computed, Node
from castiron.ir.index import (
    Index,
    Var,
    ceildiv,
    coefficient,
    estimate,
    exact_quotient,
    interval,
    leaves,
    maximum,
    minimum,
    substitute,
)
from castiron.ir.kernel import Kernel, Value
from castiron.ir.layout import unflatten
from castiron.ir.program import Variant
from castiron.kernels.emitter import Point
from castiron.kernels.gpu_parts import reading_first
from castiron.kernels.rows.gpu_tiling import (
    VECTOR,
    Case,
    cases,
    eighth,
    power_of_two,
    rows_side_by_side,
    tiling_for,
)
from castiron.kernels.rows.kernel import ALONG_ROWS, RowKernel, Shared, Totals, combiner, neutral
from castiron.kernels.rows.nest import Loops, Nest, count, find_nest
from castiron.kernels.rows.online_reductions import EarlySum, Statistics, combined, early_sums
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member, Role


def gpu_rows(shared: Shared) -> tuple[Variant, ...]:
    nest = find_nest(shared.job)
    if all(member.role is Role.MAP for member in shared.job.members):
        nest = _choose_columns(nest)
    variants = []
    for case in cases(shared.job, nest, any(member.role.needs_whole_rows for member in shared.job.members)):
        kernel = _GpuRows(shared, nest, case).build()
        values = {eighth(size): size // VECTOR for size in case.multiples}
        variants.append(Variant(kernel, tuple(values.get(s, s) for s in kernel.sizes), case.when, case.likely))
    return tuple(variants)


def _choose_columns(nest: Nest) -> Nest:
    """Tiles of two dimensions where they fit well. Otherwise one flat range, which keeps contiguous accesses wide."""
    lane = nest.best_lane(nest.widest)
    if lane is None:
        return nest
    tiled, width = nest.with_lane(lane), estimate(lane.extent)
    if rows_side_by_side(tiled) > 1:
        along = tiled.best_lane(tiled.rows)
        return replace(tiled, rows=tuple(sorted(tiled.rows, key=lambda loop: loop == along)))
    fits = isinstance(lane.extent, int) and width % VECTOR == 0 and 4 * width > 3 * power_of_two(width)
    return tiled if fits or width >= 4096 else nest


def _spread(point: Point, loops: Loops, flat: Index, limit: Index) -> Point:
    """The point whose loops together stand at `flat`, and are real where `limit` is at least zero."""
    places = dict(zip(loops, unflatten(flat, [point.place(loop.extent) for loop in loops]), strict=True))
    return point.inside(places, dict.fromkeys(loops, (limit,)))  # type: ignore[arg-type]


class _OneTile(Totals):
    """Totals that get a single tile. The neutral value joins after the fold, so it costs nothing for each element."""

    def __init__(self, writer: Writer, members: Iterable[Member], lanes: Sequence[Var]) -> None:
        super().__init__(writer, (), lanes)
        self._lanes = lanes

    def add(self, node: Computed, value: Value) -> None:
        self.registers[node] = self._writer.declare(value, self._lanes)

    def result(self, node: Computed, lane: Var | None) -> Value:
        return self._writer.compute(combiner(node), neutral(node), super().result(node, lane))


class _GpuRows(RowKernel):
    def __init__(self, shared: Shared, nest: Nest, case: Case) -> None:
        super().__init__(shared, nest, case.aligned)
        self.case = case
        self.origin = Point(case.scaled)
        self.in_order = shared.deterministic and bool(self.with_role(Role.SCATTER))
        self.across = bool(nest.rows) and (self.in_order or self.is_across(least=1))
        self.tiling = tiling_for(self, case, self.across, self.in_order)
        self.parts: Index = 1
        self.part_size: Index = 0
        self.held: dict[Index, list[tuple[Point, Var | None]]] = {}
        self.column_totals: Totals | None = None
        self.early: dict[Node, tuple[EarlySum, Statistics]] = {}

        def lane(name: str, extent: int) -> Var | None:
            return self.writer.lane(name, extent) if extent > 1 else None

        self.row_lane = None if self.across else lane("row", self.tiling.rows)
        self.edge_lane = lane("edge", 2 * VECTOR)
        self.lanes = {width: lane(f"column{n}", self._tile(width)) for n, width in enumerate(nest.columns)}
        self.row_lane = lane("row", self.tiling.rows) if self.across else self.row_lane

    def column_lane(self, width: Index) -> Var | None:
        return self.lanes[width]

    def _longest(self, width: Index) -> float:
        return self.case.longest.get(width, interval(count(self.nest.columns[width]))[1])

    def _tile(self, width: Index) -> int:
        return power_of_two(min(self._longest(width), self.tiling.columns))

    def _blocks(self) -> Index:
        rows = self.tiling.rows * self.tiling.turns
        return self.origin.place(self.parts_of(Role.COLUMNS) or ceildiv(count(self.nest.rows), rows))

    def build(self) -> Kernel:
        nest, tile = self.nest, self.tiling.rows
        rows, columns = self.origin.place(count(nest.rows)), self.origin.place(count(nest.widest))
        if parts := self.parts_of(Role.SPLIT):
            self.parts = self.origin.place(parts)
            self.part_size = ceildiv(columns, self.parts * self.tiling.columns) * self.tiling.columns
        elif not self.whole_rows:
            self.part_size = self._tile(next(iter(nest.columns)))
            self.parts = ceildiv(columns, self.part_size)
        blocks = self._blocks()
        task = Var("task", blocks * self.parts)
        self.block, self.part = (0, 0) if task.extent == 1 else (task // self.parts, task % self.parts)

        def run_tile(number: Index) -> None:
            self.held = {}
            row = number * tile + (self.row_lane or 0)
            self.run_row(_spread(self.origin, nest.rows, row, rows - 1 - row))

        if sums := self.with_role(Role.COLUMNS):
            self._start_columns(sums)
            # Blocks take turns, so that at any moment they read neighbouring memory.
            tiles = ceildiv(rows, tile)
            turns = ceildiv(tiles - self.block, blocks)
            with self.writer.loop("turn", 0, turns, ceildiv(tiles, blocks), self.tiling.stages) as turn:
                run_tile(turn * blocks + self.block)
                if self.column_totals is None:
                    self.writer.barrier()
            self._finish_columns(sums)
        else:
            with self.writer.loop("turn", 0, self.tiling.turns) as turn:
                run_tile(self.block * self.tiling.turns + turn)
        kernel = self.writer.finish(self.shared.name, task, wide=self.case.wide, warps=self.tiling.warps)
        has_registers = tile * self.tiling.columns <= 8 * 32 * self.tiling.warps
        return reading_first(kernel) if has_registers and not self.job.in_place else kernel

    def streams_past_cache(self, member: Member) -> bool:
        """Long rows that are yet to be read again need the cache more than the results do."""
        is_large = estimate(member.points) * member.node.dtype.size > self.target.llc_bytes
        return is_large and member.stage > 0 and not member.gathered and not self._is_held(member.width)

    def _is_held(self, width: Index) -> bool:
        """Whether one tile covers all the columns that the task has."""
        return self._longest(width) <= self._tile(width) or self.part_size == self._tile(width)

    def _start_columns(self, sums: Sequence[Member]) -> None:
        widths = {member.width for member in sums}
        if len(widths) == 1 and self._is_held(sums[0].width):
            lanes = [lane for lane in (self.row_lane, self.lanes[sums[0].width]) if lane]
            self.column_totals = Totals(self.writer, sums, lanes)
            return
        for member in sums:
            for point in self._body_tiles(member.width, self.origin, 0, self._length(member.width)):
                self.store(member, neutral(member.node), point)
        self.writer.barrier()

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        if self.column_totals:
            self.column_totals.add(member.node, value)
            return
        if self.row_lane:
            value = self.writer.fold(combiner(member.node), value, self.row_lane)
        columns = self.nest.columns[member.width]
        super().add_to_column(member, value, Point(point.places, {loop: point.limits[loop] for loop in columns}))

    def _finish_columns(self, sums: Sequence[Member]) -> None:
        for member in sums if self.column_totals else ():
            assert self.column_totals
            for point in self._body_tiles(member.width, self.origin, 0, self._length(member.width)):
                self.store(member, self.column_totals.result(member.node, self.row_lane), point)

    def _length(self, width: Index) -> Index:
        """How many columns are left from the task's first, up to as many as it may have."""
        left = self.origin.place(count(self.nest.columns[width])) - self.part * self.part_size
        return left if self.parts == 1 or self._is_held(width) else minimum(left, self.part_size)

    def _body_tiles(self, width: Index, row: Point, first: Index, length: Index) -> Iterator[Point]:
        loops, tile, start = self.nest.columns[width], self._tile(width), self.part * self.part_size + first
        most = ceildiv(self.origin.place(count(loops)), tile)
        tiles = 1 if self._is_held(width) else ceildiv(length, tile)
        with self.writer.loop("tile", 0, tiles, most, self._tile_stages()) as number:
            column = number * tile + (self.lanes[width] or 0)
            yield _spread(row, loops, start + column, length - 1 - column)

    def _tile_stages(self) -> int:
        """Reads may only move ahead of the writes of earlier tiles if those go elsewhere."""
        plain = all(m.role in (Role.MAP, *ALONG_ROWS) and not m.gathered for m in self.job.members)
        return self.tiling.stages if plain and not self.job.in_place else 1

    def _peels(self, width: Index, row: Point) -> bool:
        """Whether rows start at odd addresses, and are long enough to do their ragged ends apart from the rest."""
        loops = self.nest.columns[width]
        if len(loops) != 1 or self.row_lane or not self.case.aligned or self.with_role(Role.COLUMNS):
            return False
        largest = max(self.nest.streams, key=lambda stream: (stream.bytes, stream.is_write), default=None)
        if largest is None or self._tile(width) < 1024 or coefficient(largest.offset, loops[0]) != 1:
            return False
        start = substitute(largest.offset, {loops[0]: 0})
        if not {leaf for leaf in leaves(start) if isinstance(leaf, Var)}.issubset(self.nest.rows):
            return False
        step = 16 // largest.element_bytes
        return any(exact_quotient(row.place(index), step) is None for index in (start, loops[0].extent))

    def _tiles(self, width: Index, row: Point) -> Iterator[tuple[Point, Var | None]]:
        """Each tile of columns with its lane. Inside a loop, the tile stands for every round of it."""
        length = self._length(width)
        if not self._peels(width, row):
            yield from ((point, self.lanes[width]) for point in self._body_tiles(width, row, 0, length))
            return
        assert self.edge_lane
        loops, start = self.nest.columns[width], self.part * self.part_size
        length = length if self.parts == 1 else minimum(length, self.part_size)
        largest = max(self.nest.streams, key=lambda stream: (stream.bytes, stream.is_write))
        head = self.aligning_steps(largest.offset, loops[0], row, start, VECTOR)
        body = maximum(length - head, 0) // VECTOR * VECTOR
        yield from ((point, self.lanes[width]) for point in self._body_tiles(width, row, head, body))
        is_tail = self.edge_lane // VECTOR
        column = self.edge_lane % VECTOR + is_tail * (head + body)
        yield _spread(row, loops, start + column, minimum(length, head + is_tail * length) - 1 - column), self.edge_lane

    def sweep(self, members: Sequence[Member], row: Point) -> Mapping[Node, Value]:
        width = members[0].width
        if any(member.node in self.early for member in members):
            return {m.node: self._early_result(m, row) for m in members if m.node in self.early}
        reductions = [member for member in members if member.role in ALONG_ROWS]
        self.emitter.reuse = functools.partial(self._reuse, members[0])
        if self._is_held(width) and width not in self.held:
            self.held[width] = list(self._tiles(width, row))
        rows = [self.row_lane] if self.row_lane else []
        lanes = [self.lanes[width], *([self.edge_lane] if self._peels(width, row) else [])]
        totals = _OneTile if self._is_held(width) else Totals
        sums = {lane: totals(self.writer, reductions, [*rows, lane] if lane else rows) for lane in lanes}
        ahead = self._early_sums(members[0])
        for early in ahead:
            self.early[early.member.node] = (
                early,
                early.kind(self.writer, early.member.node, rows, [*filter(None, lanes)]),
            )
        for point, lane in self.held.get(width) or self._tiles(width, row):
            real = self.writer.test(self.emitter.mask(point, self.nest.columns[width]))
            for early in ahead:
                assert lane
                node = early.member.node
                value = self.emitter.scalar(node, early.value, self.nest.positions[node], point)
                self.early[node][1].add(value, real, lane)
            self.visit(members, point, sums[lane])
            if self.in_order:
                self.writer.barrier()
        return {
            m.node: combined(self.writer, combiner(m.node), [sums[n].result(m.node, n) for n in lanes])
            for m in reductions
        }

    def _reuse(self, current: Member, source: Node) -> bool | None:
        """The last sweep along a long row makes room in the cache for the rows that are yet to be read again."""
        is_last = 0 < current.stage == max(member.stage for member in self.job.members)
        return False if is_last and source.numel == current.points and not self._is_held(current.width) else None

    def _early_sums(self, current: Member) -> list[EarlySum]:
        """A row that isn't held would be read again for the next stage, unless its sums can be gathered now."""
        if self._is_held(current.width) or self.lanes[current.width] is None:
            return []
        following = [m for m in self.job.members if (m.stage, m.width) == (current.stage + 1, current.width)]
        return early_sums(following, self.members, self.slots)

    def _early_result(self, member: Member, row: Point) -> Value:
        early, statistics = self.early[member.node]
        centre = self.emitter.scalar(member.node, early.centre, self.nest.positions[member.node], row)
        return statistics.sum_about(centre, row.place(count(self.nest.columns[member.width])))
