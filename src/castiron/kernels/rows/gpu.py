"""Rows by columns on a GPU: a thread block has a tile of rows, and holds them in registers if they are short enough."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Node, Sort, Update
from castiron.ir.index import (
    Index,
    Var,
    ceildiv,
    coefficient,
    exact_quotient,
    interval,
    leaves,
    maximum,
    minimum,
    substitute,
)
from castiron.ir.kernel import Memory, Value
from castiron.ir.program import Variant
from castiron.ir.target import Target
from castiron.kernels.column_sums import ColumnSums
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.gpu_parts import power_of_two, reading_first
from castiron.kernels.loops import standing_at
from castiron.kernels.rows.gpu_variants import VECTOR, RowsCase
from castiron.kernels.rows.kernel import ALONG_ROWS, Accumulators, RowKernel, combiner, neutral
from castiron.kernels.rows.nest import Nest, Sweep, count, flatten
from castiron.kernels.rows.online_reductions import OnlineSum, Statistics, online_sums
from castiron.kernels.rows.scan_sort import scan, sort
from castiron.kernels.sort.gpu import GpuSorter
from castiron.kernels.sort.merge_sort import SortConfig
from castiron.kernels.variants import Shared
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member, Role

_READS_PER_WRITE = 16  # bytes; a kernel that writes less than that is likely to stream weights, which no kernel made


@dataclass(frozen=True)
class GpuRowsConfig:
    rows: int  # in a tile
    columns: int  # the most that a tile has
    warps: int
    stages: int = 1  # of the software pipeline
    row_tiles: int = 1  # that a thread block takes, one after another
    across: bool = False  # neighbouring threads take neighbouring rows, and not columns
    hoist_loads: bool = False
    peel_from: int = 0  # with tiles of so many columns, a misaligned row's two ends are done apart from the rest
    streaming: tuple[int, ...] = ()  # the members whose stores are evicted first
    sorts: tuple[SortConfig, ...] = ()


def longest(nest: Nest, case: RowsCase, width: Index) -> float:
    return case.longest.get(width, interval(count(nest.columns[width]))[1])


class _OneTile(Accumulators):
    """For a single tile. The neutral value joins after the fold, so it costs nothing for each element."""

    def __init__(self, writer: Writer, members: Iterable[Member], lanes: Sequence[Var]) -> None:
        super().__init__(writer, (), lanes)
        self._lanes = lanes

    def add(self, node: Computed, value: Value) -> None:
        self.registers[node] = self._writer.declare(value, self._lanes)

    def result(self, node: Computed, lane: Var | None) -> Value:
        return self._writer.compute(combiner(node), neutral(node), super().result(node, lane))


class GpuRowKernel(RowKernel):
    def __init__(
        self, shared: Shared, nest: Nest, config: GpuRowsConfig, case: RowsCase, target: Target, in_order: bool
    ) -> None:
        super().__init__(nest, Emitter(shared, case), config.streaming)
        self.config, self.case, self.target, self.in_order = config, case, target, in_order
        self.origin = Point(case.scaled)
        self.parts: Index = 1
        self.part_size: Index = 0
        self.held: dict[Index, list[tuple[Point, Var | None]]] = {}
        self.column_sums: ColumnSums | None = None
        self.online: dict[Node, tuple[OnlineSum, Statistics]] = {}

        def lane(name: str, extent: int) -> Var | None:
            return self.writer.lane(name, extent) if extent > 1 else None

        self.row_lane = None if config.across else lane("row", self.config.rows)
        self.edge_lane = lane("edge", 2 * VECTOR)
        self.lanes = {width: lane(f"column{n}", self._tile(width)) for n, width in enumerate(nest.columns)}
        self.row_lane = lane("row", self.config.rows) if config.across else self.row_lane

    def _tile(self, width: Index) -> int:
        return power_of_two(min(longest(self.nest, self.case, width), self.config.columns))

    def _blocks(self) -> Index:
        rows = self.config.rows * self.config.row_tiles
        return self.origin.place(self.nest.parts_of(Role.COLUMNS) or ceildiv(count(self.nest.rows), rows))

    def _ordered(self, number: Index, total: Index, most: Index) -> Index:
        """A large kernel goes backwards. What a matmul wrote last is still in L2, and the next starts at the front."""
        nest, written = self.nest, sum(stream.bytes for stream in self.nest.streams if stream.is_write)
        is_large = nest.bytes > self.target.llc_bytes // 2 and _READS_PER_WRITE * written > nest.bytes
        if not is_large or any(isinstance(member.node, Update) for member in self.job.members):
            return number
        return self.writer.variable("backwards", most, total - 1 - number)

    def build(self) -> Variant:
        nest, tile = self.nest, self.config.rows
        inner = nest.rows[len(nest.batch) :]
        batch, rows, columns = (self.origin.place(count(loops)) for loops in (nest.batch, inner, nest.widest))
        if parts := self.nest.parts_of(Role.SPLIT):
            self.parts = self.origin.place(parts)
            self.part_size = ceildiv(columns, self.parts * self.config.columns) * self.config.columns
        elif not self.nest.whole_rows:
            self.part_size = self._tile(next(iter(nest.columns)))
            self.parts = ceildiv(columns, self.part_size)
        blocks = self._blocks()
        task = Var("task", batch * blocks * self.parts)
        order = self._ordered(task, task.extent, task.extent)
        self.block, self.part = (0, 0) if task.extent == 1 else (order // self.parts, order % self.parts)
        if nest.batch:
            self.origin, self.block = standing_at(self.origin, nest.batch, self.block // blocks), self.block % blocks

        def run_tile(number: Index) -> None:
            self.held = {}
            row = number * tile + (self.row_lane or 0)
            self.run_rows(standing_at(self.origin, inner, row, (rows - 1 - row,)))

        if sums := self.nest.with_role(Role.COLUMNS):
            self._start_columns(sums)
            # Blocks take turns, so that at any moment they read neighbouring memory.
            tiles = ceildiv(rows, tile)
            turns = ceildiv(tiles - self.block, blocks)
            with self.writer.loop("turn", 0, turns, ceildiv(tiles, blocks), self.config.stages) as turn:
                run_tile(self._ordered(turn, turns, ceildiv(tiles, blocks)) * blocks + self.block)
                if self.column_sums is None:
                    self.writer.barrier()
            self._finish_columns(sums)
        else:
            with self.writer.loop("turn", 0, self.config.row_tiles) as turn:
                run_tile(self.block * self.config.row_tiles + turn)
        variant = self.emitter.variant(task, warps=self.config.warps)
        return replace(variant, kernel=reading_first(variant.kernel)) if self.config.hoist_loads else variant

    def _is_held(self, width: Index) -> bool:
        """Whether one tile covers all the columns that the task has."""
        return longest(self.nest, self.case, width) <= self._tile(width) or self.part_size == self._tile(width)

    def _start_columns(self, sums: Sequence[Member]) -> None:
        widths = {member.width for member in sums}
        if len(widths) == 1 and self._is_held(sums[0].width):
            self.column_sums = ColumnSums(self.emitter, self.row_lane, self.lanes[sums[0].width])
            return
        for member in sums:
            for point in self._body_tiles(member.width, self.origin, 0, self._length(member.width)):
                self.store(member, neutral(member.node), point)
        self.writer.barrier()

    def add_tile_to_columns(self, member: Member, value: Value, point: Point) -> None:
        if self.column_sums is None:
            return super().add_tile_to_columns(member, value, point)
        return self.column_sums.add(({member.node: value}, self.writer.test(self.emitter.mask(point, self.nest.rows))))

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        if self.row_lane:
            value = self.writer.fold(combiner(member.node), value, self.row_lane)
        columns = self.nest.columns[member.width]
        super().add_to_column(member, value, Point(point.places, {loop: point.limits[loop] for loop in columns}))

    def _finish_columns(self, sums: Sequence[Member]) -> None:
        if self.column_sums:
            for point in self._body_tiles(sums[0].width, self.origin, 0, self._length(sums[0].width)):
                self.column_sums.store(self.block, self.nest.positions, point)

    def _length(self, width: Index) -> Index:
        """How many columns are left from the task's first, up to as many as it may have."""
        left = self.origin.place(count(self.nest.columns[width])) - self.part * self.part_size
        return left if self.parts == 1 or self._is_held(width) else minimum(left, self.part_size)

    def _body_tiles(
        self, width: Index, row: Point, first: Index, length: Index, backwards: bool = False
    ) -> Iterator[Point]:
        loops, tile, start = self.nest.columns[width], self._tile(width), self.part * self.part_size + first
        most = ceildiv(self.origin.place(count(loops)), tile)
        tiles = 1 if self._is_held(width) else ceildiv(length, tile)
        with self.writer.loop("tile", 0, tiles, most, self._tile_stages()) as number:
            place = self.writer.variable("from_end", most, tiles - 1 - number) if backwards else number
            column = place * tile + (self.lanes[width] or 0)
            yield standing_at(row, loops, start + column, (length - 1 - column,))

    def _tile_stages(self) -> int:
        """Reads may only move ahead of the writes of earlier tiles if those go elsewhere."""
        plain = all(m.role in (Role.MAP, *ALONG_ROWS) and not m.gathered for m in self.job.members)
        return self.config.stages if plain and not self.job.in_place else 1

    def _peels(self, width: Index, row: Point) -> bool:
        """Whether rows are misaligned, and long enough to do their two ends apart from the rest."""
        loops = self.nest.columns[width]
        if len(loops) != 1 or self.row_lane or not self.case.aligned or self.nest.with_role(Role.COLUMNS):
            return False
        largest = max(self.nest.streams, key=lambda stream: (stream.bytes, stream.is_write), default=None)
        if largest is None or self._tile(width) < self.config.peel_from or coefficient(largest.offset, loops[0]) != 1:
            return False
        start = substitute(largest.offset, {loops[0]: 0})
        if not {leaf for leaf in leaves(start) if isinstance(leaf, Var)}.issubset(self.nest.rows):
            return False
        step = self.target.vector_bytes // largest.element_bytes
        return any(exact_quotient(row.place(index), step) is None for index in (start, loops[0].extent))

    def _tiles(self, width: Index, row: Point, backwards: bool = False) -> Iterator[tuple[Point, Var | None]]:
        """Each tile of columns with its lane. Inside a loop, the tile stands for every iteration."""
        length = self._length(width)
        if not self._peels(width, row):
            yield from ((point, self.lanes[width]) for point in self._body_tiles(width, row, 0, length, backwards))
            return
        assert self.edge_lane
        loops, start = self.nest.columns[width], self.part * self.part_size
        length = length if self.parts == 1 else minimum(length, self.part_size)
        largest = max(self.nest.streams, key=lambda stream: (stream.bytes, stream.is_write))
        head = self.aligning_steps(largest.offset, loops[0], row, start, VECTOR)
        body = maximum(length - head, 0) // VECTOR * VECTOR
        yield from ((point, self.lanes[width]) for point in self._body_tiles(width, row, head, body, backwards))
        is_tail = self.edge_lane // VECTOR
        column = self.edge_lane % VECTOR + is_tail * (head + body)
        limit = minimum(length, head + is_tail * length) - 1 - column
        yield standing_at(row, loops, start + column, (limit,)), self.edge_lane

    def sweep(self, members: Sweep, row: Point) -> None:
        width = members[0].width
        if any(member.node in self.online for member in members):
            self.row_values |= {m.node: self._online_result(m, row) for m in members if m.node in self.online}
            return
        reductions = [member for member in members if member.role in ALONG_ROWS]
        self.emitter.reuse = functools.partial(self._reuse, members[0])
        if self._is_held(width) and width not in self.held:
            self.held[width] = list(self._tiles(width, row))
        rows = [self.row_lane] if self.row_lane else []
        lanes = [self.lanes[width], *([self.edge_lane] if self._peels(width, row) else [])]
        totals = _OneTile if self._is_held(width) else Accumulators
        sums = {lane: totals(self.writer, reductions, [*rows, lane] if lane else rows) for lane in lanes}
        ahead = self._online_sums(members[0])
        for online in ahead:
            statistics = online.kind(self.writer, online.member.node, rows, [*filter(None, lanes)])
            self.online[online.member.node] = online, statistics
        # The end of a long row is the likeliest part to be still in the cache.
        backwards = self._is_last(members[0]) and all(member.role is Role.MAP for member in members)
        for point, lane in self.held.get(width) or self._tiles(width, row, backwards):
            real = self.writer.test(self.emitter.mask(point, self.nest.columns[width]))
            for online in ahead:
                assert lane
                node = online.member.node
                value = self.emitter.scalar(node, online.value, self.nest.positions[node], point)
                self.online[node][1].add(value, real, lane)
            self.visit(members, point, sums[lane])
            if self.in_order:
                self.writer.barrier()
        for node in (member.node for member in reductions):
            self.row_values[node] = self.writer.combine(combiner(node), [sums[n].result(node, n) for n in lanes])

    def sweep_alone(self, member: Member, row: Point) -> None:
        node, lane = member.node, self.lanes[member.width]
        if not isinstance(node, Sort):
            return scan(self, member, row, lane, node.dtype, masked=True)

        def memory(dtype: DType, _: Index) -> Memory:
            return self.emitter.temporary((node, dtype), dtype, 2 * node.numel)

        number = row.place(flatten(self.nest.rows))
        return sort(self, member, row, lane, GpuSorter, self.config.sorts[0], memory, number)

    def _reuse(self, current: Member, source: Node) -> bool | None:
        """The last sweep along a long row makes room in the cache for the rows that are yet to be read again."""
        return False if self._is_last(current) and source.numel == current.points else None

    def _is_last(self, current: Member) -> bool:
        """Whether it is in the last of several sweeps along a row that isn't held."""
        return 0 < current.stage == max(member.stage for member in self.job.members) and not self._is_held(
            current.width
        )

    def _online_sums(self, current: Member) -> list[OnlineSum]:
        """A row that isn't held would be read again for the next stage, unless its sums can be accumulated online."""
        if self._is_held(current.width) or self.lanes[current.width] is None:
            return []
        following = [m for m in self.job.members if (m.stage, m.width) == (current.stage + 1, current.width)]
        return online_sums(following, self.nest)

    def _online_result(self, member: Member, row: Point) -> Value:
        online, statistics = self.online[member.node]
        centre = self.emitter.scalar(member.node, online.centre, self.nest.positions[member.node], row)
        return statistics.sum_about(centre, row.place(count(self.nest.columns[member.width])))
