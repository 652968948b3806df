"""Rows by columns on a CPU: plain loops around one SIMD lane, with a row's values kept between stages in cache."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from castiron.ir.builder import symbols_in
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Node, Scan
from castiron.ir.index import (
    Atom,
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
    nonnegative,
    product,
    substitute,
)
from castiron.ir.kernel import Memory, Prefetch, Scratch, Value
from castiron.ir.layout import Shape, dense_strides, offset, unflatten
from castiron.ir.program import Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.rows.kernel import ALONG_ROWS, Accumulators, RowKernel, combiner, neutral
from castiron.kernels.rows.nest import Nest, Sweep, count, flatten
from castiron.kernels.rows.scan_sort import scan, sort
from castiron.kernels.sort.cpu import CpuSorter
from castiron.kernels.sort.merge_sort import SortConfig
from castiron.kernels.variants import Shared
from castiron.schedule.jobs import Job
from castiron.schedule.members import Member, Role

MOST_UNROLL = 4
_SUM_BLOCK = 256  # vectors that are added one after another before they join the total, to bound the rounding error

Visit = Callable[[Point, Sequence[Accumulators]], None]


@dataclass(frozen=True)
class LoopConfig:
    vectorize: bool = True  # or else one column at a time, which a sweep with reductions can't be
    unroll: int = 1  # vectors in an iteration, each with accumulators of its own; it divides MOST_UNROLL
    prefetch: int = 0  # bytes ahead


@dataclass(frozen=True)
class CpuRowsConfig:
    lanes: int
    across: bool  # the lanes run across neighbouring rows, and not along one
    task_points: int  # a task takes rows until it has about so many elements
    task_columns: int  # and, unless it needs whole rows, so many columns; a multiple of MOST_UNROLL * lanes
    together: int = 1  # rows that each sweep takes at once (unroll and jam)
    buffered: tuple[int, ...] = ()  # the members that later stages read from a row buffer, and don't compute again
    streaming: tuple[int, ...] = ()  # the members that are written with non-temporal stores
    loops: tuple[LoopConfig, ...] = ()  # for each of `loops_of`
    sorts: tuple[SortConfig, ...] = ()


def loops_of(nest: Nest) -> list[Sweep]:
    """Every loop along the columns: the sweeps, the scans, and those that clear the partial sums of columns."""
    alone = ((member,) for member in nest.with_role(Role.SCAN, Role.COLUMNS))
    return list(dict.fromkeys([*(sweep for _, sweeps in nest.stages for sweep in sweeps), *alone]))


def split_columns(nest: Nest, config: CpuRowsConfig) -> tuple[Var | None, Index, Index]:
    """The column loop that tasks share out, into how many parts, and of what size."""
    if not nest.widest or nest.whole_rows:
        return None, 1, 0
    cut, step = max(nest.widest, key=lambda loop: estimate(loop.extent)), MOST_UNROLL * config.lanes
    if parts := nest.parts_of(Role.SPLIT):
        return cut, parts, ceildiv(cut.extent, parts * step) * step
    is_whole = len(nest.widest) > 1 or interval(cut.extent)[1] <= config.task_columns
    return cut, 1 if is_whole else ceildiv(cut.extent, config.task_columns), config.task_columns


def may_repeat(job: Job, members: Sequence[Member]) -> bool:
    """Whether doing an element twice does no harm, given that sums leave the repeat out."""
    return not job.in_place and all(isinstance(m.node, Map) or m.role in ALONG_ROWS for m in members)


@dataclass(frozen=True)
class _Stretch:
    """`length` columns from `start`, of which there are never more than `most`."""

    start: Index
    length: Index
    most: Index


class CpuRowKernel(RowKernel):
    def __init__(self, shared: Shared, nest: Nest, config: CpuRowsConfig, target: Target) -> None:
        nest = replace(nest, rows=nest.lane_last(nest.rows)) if config.across else nest
        super().__init__(nest, Emitter(shared), config.streaming, config.together)
        self.config, self.target, self.width, self.across = config, target, config.lanes, config.across
        self.loops = dict(zip(loops_of(nest), config.loops, strict=True))
        self.lane = self.writer.lane("lane", self.width)
        self.cut, self.parts, self.part_size = split_columns(nest, config)
        self.buffers = {
            member.node: self.writer.scratch(member.node.dtype, member.width * (self.width if self.across else 1))
            for member in (self.job.members[number] for number in config.buffered)
        }
        self.gathered: dict[Node, Scratch] = {}
        self._waiting: dict[Node, Value] = {}  # what the first of a pair of rows adds to a column

    def buffer_for(self, member: Member) -> tuple[Memory, Shape]:
        node, dims = member.node, member.row_dims(count(self.nest.rows))
        if dims is None or self.across:
            return super().buffer_for(member)
        one_row = [1 if dim in dims else size for dim, size in enumerate(node.shape)]
        if node not in self.gathered:
            self.gathered[node] = self.writer.scratch(node.dtype, product(one_row))
        return self.gathered[node], tuple(0 if dim in dims else step for dim, step in enumerate(dense_strides(one_row)))

    def _buffer_offset(self, member: Member) -> Index:
        column = flatten(self.nest.columns[member.width])
        return column * self.width + self.lane if self.across else column

    def keep(self, member: Member, value: Value, position: Shape, point: Point) -> None:
        super().keep(member, value, position, point)
        if member.node in self.buffers:
            at, columns = self._buffer_offset(member), self.nest.columns[member.width]
            self.writer.write(self.buffers[member.node], point.place(at), value, self.emitter.mask(point, columns))

    def recall(self, node: Node, position: Shape, point: Point) -> Value | None:
        if node in self.buffers:
            return self.emitter.read(self.buffers[node], self._buffer_offset(self.members[node]), point, stable=False)
        return super().recall(node, position, point)

    def _stored_at(self, member: Member) -> Index:
        return offset(self.nest.positions[member.node], self.memory(member.node)[1])

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        if (first := self._waiting.pop(member.node, None)) is not None:
            super().add_to_column(member, self.writer.compute(combiner(member.node), first, value), point)
        elif self.config.together > 1:
            self._waiting[member.node] = value
        else:
            super().add_to_column(member, value, point)

    def build(self) -> Variant:
        rows, together = self.nest.rows, self.config.together
        extents = [loop.extent for loop in rows]
        at_once = self.width if self.across else together
        if rows:
            extents[-1] = ceildiv(extents[-1], at_once)
        total, row_points = product(extents), count(self.nest.widest) * at_once
        if self.cut and self.parts != 1:
            row_points = minimum(self.part_size, self.cut.extent)
        if blocks := self.nest.parts_of(Role.COLUMNS):
            block_size = ceildiv(total, blocks)
        else:
            wanted = maximum(self.config.task_points // maximum(row_points, 1), 1)
            block_size = 1 if self.nest.with_role(Role.SPLIT) else wanted
            blocks = ceildiv(total, block_size)
        task = Var("task", blocks * self.parts)
        self.block, self.part = (0, 0) if task.extent == 1 else (task // self.parts, task % self.parts)

        for member in self.nest.with_role(Role.COLUMNS):
            self._clear(member)
        first = self.block * block_size
        with self.writer.loop("row", first, minimum(first + block_size, total), total) as row:
            places: dict[Atom, Index] = {}
            for loop, extent, index in zip(rows, extents, unflatten(row, extents), strict=True):
                places[loop] = index if isinstance(index, int | Var) else self.writer.bind("r", extent, index)
            limits = {}
            if self.across:
                places[rows[-1]] = places[rows[-1]] * self.width + self.lane
                limits[rows[-1]] = (rows[-1].extent - 1 - places[rows[-1]],)
            elif together > 1:
                places[rows[-1]] *= together
            self.run_rows(*self._each_row(Point(places, limits)))
        return self.emitter.variant(task)

    def _each_row(self, point: Point) -> list[Point]:
        """From a point in the first of the rows that are taken together. A group that is cut short repeats its last."""
        if self.config.together == 1:
            return [point]
        if (loop := self.nest.rows[-1]) not in point.places:  # the sums of columns are cleared before any row
            return []
        rows = [point.places[loop] + number for number in range(1, self.config.together)]
        if exact_quotient(loop.extent, self.config.together) is None:
            rows = [minimum(row, loop.extent - 1) for row in rows]
        return [point, *(replace(point.inside({loop: row}), repeats=point.repeats) for row in rows)]

    def _clear(self, member: Member) -> None:
        self._columns((member,), Point(), lambda point, _: self.store(member, neutral(member.node), point))

    def sweep(self, members: Sweep, row: Point) -> None:
        def visit(point: Point, totals: Sequence[Accumulators]) -> None:
            for each, sums in zip(self.in_turn(self._each_row(point)), totals, strict=True):
                # One branch passes over a point at which no member writes, as at most points of a compaction.
                flags = {self.emitter.written(m.node, self.nest.positions[m.node], each).flag for m in members}
                flag = flags.pop() if len(flags) == 1 else None
                with self.writer.when(self.writer.mask((), None if self.writer.lanes_of(flag) else flag)):
                    self.visit(members, each, sums)

        for sums in self.in_turn(self._columns(members, row, visit)):
            self.row_values |= {node: sums.result(node, None if self.across else self.lane) for node in sums.registers}

    def sweep_alone(self, member: Member, row: Point) -> None:
        if not isinstance(node := member.node, Scan):
            config = self.config.sorts[self.nest.with_role(Role.SORT).index(member)]
            return sort(self, member, row, self.lane, CpuSorter, config, self.writer.scratch)
        # A product of neighbours can overflow or vanish where no running product does.
        in_order = self.across or not self.loops[member,].vectorize or (node.dtype, node.op) == (DType.F64, "mul")
        # Eager keeps a running sum or product in float64.
        dtype = DType.F64 if node.dtype is DType.F32 and node.op in ("add", "mul") else node.dtype
        return scan(self, member, row, None if in_order else self.lane, dtype, masked=False)

    def _accumulators(self, members: Sweep) -> list[Accumulators]:
        reductions = [member for member in members if member.role in ALONG_ROWS]
        return [Accumulators(self.writer, reductions, [self.lane]) for _ in range(self.config.together)]

    def _columns(self, members: Sweep, row: Point, visit: Visit) -> list[Accumulators]:
        loops, totals = self.nest.columns[members[0].width], self._accumulators(members)
        if not self.across and all(member.role is not Role.SCATTER for member in members):
            loops = self.nest.lane_last(loops)
        if not loops:
            one_lane = not self.across and totals[0].registers
            visit(row.inside({}, {Var("only", 1): (-self.lane,)} if one_lane else {}), totals)
            return totals
        with ExitStack() as stack:
            for loop in loops[:-1]:
                stretch = self._stretch(loop)
                index = stack.enter_context(self.writer.loop("c", 0, stretch.length, stretch.most))
                row = row.inside({loop: stretch.start + index})
            if self.across or not self.loops[members].vectorize:
                self._tiles(members, row, visit, totals, loops[-1], self._stretch(loops[-1]), LoopConfig(False))
            else:
                self._vectors(members, row, visit, totals, loops[-1])
        return totals

    def _stretch(self, loop: Var) -> _Stretch:
        """This task's share of a loop."""
        if loop != self.cut or self.parts == 1:
            return _Stretch(0, loop.extent, loop.extent)
        start = self.part * self.part_size
        return _Stretch(start, maximum(minimum(self.part_size, loop.extent - start), 0), self.part_size)

    def _vectors(self, members: Sweep, row: Point, visit: Visit, totals: list[Accumulators], loop: Var) -> None:
        """Whole vectors first, then what is left at the two ends."""
        width, whole, config = self.width, self._stretch(loop), self.loops[members]
        start, length, most = whole.start, whole.length, whole.most
        head: Index = 0
        if streamed := next((m for m in members if m.node in self.streamed), None):  # such stores must be aligned
            head = minimum(self.aligning_steps(self._stored_at(streamed), loop, row, start, width), length)
            head = head if head == 0 else self.writer.bind("head", most + 1, head)

        self._tiles(members, row, visit, totals, loop, _Stretch(start + head, length - head, most), config)
        step = width * config.unroll
        if head == 0 and exact_quotient(loop.extent, step) is not None:
            return
        done = head + (length - head) // step * step
        left = ceildiv(length - done, width)
        if head == 0 and nonnegative(length - width) and may_repeat(self.job, members):
            # A last vector that overlaps the one before it needs no masked access, which some processors are slow at.
            with self.writer.loop("tail", 0, left, config.unroll) as tail:
                first = done + tail * width
                column = minimum(first, length - width) + self.lane
                visit(replace(row.inside({loop: start + column}), repeats=(first - 1 - column,)), totals)
            return
        with self.writer.loop("edge", 0, left + int(head != 0), config.unroll + 1) as edge:
            is_tail = 1 if head == 0 else minimum(edge, 1)
            column = is_tail * (done + (edge - int(head != 0)) * width) + self.lane
            end = head + is_tail * (length - head)
            visit(row.inside({loop: start + column}, {loop: (end - 1 - column,)}), totals)

    def _prefetch(self, point: Point, loop: Var, columns: int, distance: int) -> None:
        """Memory is idle during a sweep that computes much, so ask for what later stages and rows will need.

        The point is `columns` into its iteration, which asks once for each cache line.
        """
        whole_rows, bypasses = self.nest.whole_rows, bool(self.streamed)
        for stream in self.nest.streams:
            misses = stream.bytes >= self.target.l2_bytes and not (stream.is_write and bypasses)
            starts_line = columns * stream.element_bytes % self.target.cache_line == 0
            if misses and starts_line and coefficient(stream.offset, loop) == 1:
                rows = max(distance // (max(estimate(loop.extent), 1) * stream.element_bytes), self.config.together)
                ahead = (rows - stream.is_write) * (coefficient(stream.offset, self.nest.rows[-1]) or 0)
                ahead = ahead if whole_rows else distance // stream.element_bytes
                at = substitute(point.place(stream.offset + ahead), {self.lane: 0})
                if leaves(stream.offset) <= {*point.places, *symbols_in(stream.offset)}:
                    self.writer.append(Prefetch(self.emitter.argument(stream.slot), at, bypasses and whole_rows))

    def _tiles(
        self,
        members: Sweep,
        row: Point,
        visit: Visit,
        totals: list[Accumulators],
        loop: Var,
        stretch: _Stretch,
        how: LoopConfig,
    ) -> None:
        step, lane = (self.width, self.lane) if how.vectorize else (1, 0)
        rounds, most = stretch.length // (step * how.unroll), stretch.most // (step * how.unroll)
        if most == 0:
            return
        with self._blocks(rounds, most, any(node.dtype.is_float for node in totals[0].registers)) as (first, last):
            copies = [self._accumulators(members) for _ in range(how.unroll)]
            with self.writer.loop("c", first, last, most) as index:
                for copy, running in enumerate(copies):
                    point = row.inside({loop: stretch.start + (index * how.unroll + copy) * step + lane})
                    for each in self._each_row(point) if how.prefetch and self.nest.rows else ():
                        self._prefetch(each, loop, copy * step, how.prefetch)
                    visit(point, running)
            for running in copies:
                for total, sums in zip(totals, running, strict=True):
                    for node, value in sums.registers.items():
                        total.add(node, value)

    @contextmanager
    def _blocks(self, rounds: Index, most: Index, rounding_matters: bool) -> Iterator[tuple[Index, Index]]:
        if not rounding_matters or interval(most)[1] <= 2 * _SUM_BLOCK:
            yield 0, rounds
            return
        with self.writer.loop("block", 0, ceildiv(rounds, _SUM_BLOCK), ceildiv(most, _SUM_BLOCK)) as block:
            yield block * _SUM_BLOCK, minimum((block + 1) * _SUM_BLOCK, rounds)
