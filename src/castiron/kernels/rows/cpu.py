"""Rows by columns on a CPU: plain loops around one SIMD lane, with a row's values carried between stages in cache."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from castiron.ir.builder import symbols_in
from castiron.ir.graph import Map, Node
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
from castiron.ir.kernel import Kernel, Memory, Prefetch, Scratch, Value
from castiron.ir.layout import Shape, dense_strides, offset, unflatten
from castiron.kernels.emitter import Point
from castiron.kernels.rows.kernel import ALONG_ROWS, RowKernel, Shared, Stretch, Totals, neutral, work
from castiron.kernels.rows.nest import Loops, Nest, count, flatten
from castiron.schedule.footprints import Footprints
from castiron.schedule.members import Member, Role

_TASK_WORK = 1 << 18  # additions; less than this isn't worth waking a thread for
_HEAVY = 16  # additions for each element, beyond which a sweep waits for arithmetic and not for memory
_AHEAD = 2048  # bytes; about as far as a sweep gets while memory answers
_SUM_BLOCK = 256  # tiles that are added one after another before they join the total, which bounds the rounding error

Visit = Callable[[Point, Totals], None]


class CpuRows(RowKernel):
    together = 1  # rows that one sweep takes

    def __init__(self, shared: Shared, nest: Nest) -> None:
        super().__init__(shared, nest, aligned=False)
        long_elements = sum(stream.bytes for stream in nest.streams if stream.element_bytes == 8)
        mostly_long = 2 * long_elements > sum(stream.bytes for stream in nest.streams)
        self.width = self.target.vector_bytes // (8 if mostly_long else 4)
        self.lane = self.writer.lane("lane", self.width)
        self.transposed = False
        if len(self.with_role(Role.MAP)) == len(self.members):
            self._choose_columns()
        self.across = self.is_across(least=self.width // 2 + 1)
        if self.across:
            self.nest = replace(self.nest, rows=self._lane_last(self.nest.rows))
        self.points = max(1024, _TASK_WORK // (8 + work(member.node for member in self.job.members)))
        self.parts: Index = 1
        self.part_size: Index = 0
        self.cut: Var | None = None  # the column loop that tasks share out
        self.carried = self._carried()
        self.rooms: dict[Node, Scratch] = {}

    def _choose_columns(self) -> None:
        loops = self.nest.widest
        long_enough = tuple(loop for loop in loops if 2 * estimate(loop.extent) > self.width)
        self.nest = self.nest.with_lane(self.nest.best_lane(long_enough or loops))
        # A large access that runs along a row loop: go through the tensor in squares that stay in cache.
        along = self.nest.best_lane(self.nest.rows)
        if along and 4 * self.nest.contiguous_bytes(along) > max(stream.bytes for stream in self.nest.streams):
            self.transposed = True
            self.nest = replace(self.nest, rows=self._lane_last(self.nest.rows))

    def _lane_last(self, loops: Loops) -> Loops:
        lane = self.nest.best_lane(loops)
        return tuple(sorted(loops, key=lambda loop: loop == lane))

    def _carried(self) -> dict[Node, Scratch]:
        """Room for a row of each member that a later stage reads, unless computing it again is better."""
        footprints = Footprints(lambda node: node in self.members or not isinstance(node, Map))
        carried: dict[Node, Scratch] = {}
        for reader in self.job.members:
            for access in footprints[reader.node].accesses:
                member = self.members.get(access.node)
                if member and member.stage < reader.stage and not member.is_row_value and not member.gathered:
                    size = member.width * (self.width if self.across else 1)
                    if member.node not in carried and estimate(size) * member.node.dtype.size <= self.target.l2_bytes:
                        carried[member.node] = self.writer.scratch(member.node.dtype, size)
        return carried

    def column_lane(self, width: Index) -> Var | None:
        return None if self.across else self.lane

    def room_for(self, member: Member) -> tuple[Memory, Shape]:
        node, dims = member.node, member.row_dims(count(self.nest.rows))
        if dims is None or self.across:
            return super().room_for(member)
        one_row = [1 if dim in dims else size for dim, size in enumerate(node.shape)]
        if node not in self.rooms:
            self.rooms[node] = self.writer.scratch(node.dtype, product(one_row))
        return self.rooms[node], tuple(0 if dim in dims else step for dim, step in enumerate(dense_strides(one_row)))

    def _carried_offset(self, member: Member) -> Index:
        column = flatten(self.nest.columns[member.width])
        return column * self.width + self.lane if self.across else column

    def keep(self, member: Member, value: Value, position: Shape, point: Point) -> None:
        super().keep(member, value, position, point)
        if member.node in self.carried:
            at, columns = self._carried_offset(member), self.nest.columns[member.width]
            self.writer.write(self.carried[member.node], point.place(at), value, self.emitter.mask(point, columns))

    def recall(self, node: Node, position: Shape, point: Point) -> Value | None:
        if node in self.carried:
            return self.emitter.read(self.carried[node], self._carried_offset(self.members[node]), point, stable=False)
        return super().recall(node, position, point)

    def _stored_at(self, member: Member) -> Index:
        return offset(self.nest.positions[member.node], self.memory(member.node)[1])

    def streams_past_cache(self, member: Member) -> bool:
        slot, columns = self.slots[member.node], self.nest.columns[member.width]
        if slot is None or not columns or not isinstance(member.node, Map):
            return False
        if self.across or self.transposed or self.job.in_place or member.gathered:
            return False
        lane = self._lane_last(columns)[-1]
        straight = coefficient(self._stored_at(member), lane) == 1
        whole_lines = (
            exact_quotient(lane.extent * member.node.dtype.size, 64) is not None or estimate(lane.extent) >= 4096
        )
        # Where a kernel's traffic overflows the cache, an ordinary store would first read each line from memory.
        overflows = sum(stream.bytes for stream in self.nest.streams) >= self.target.llc_bytes
        is_large = estimate(member.points) * member.node.dtype.size >= self.target.llc_bytes // 4
        return straight and whole_lines and overflows and is_large

    def build(self) -> Kernel:
        rows, widest = self.nest.rows, self.nest.widest
        extents = [loop.extent for loop in rows]
        at_once = self.width if self.across else self.together
        if rows:
            extents[-1] = ceildiv(extents[-1], at_once)
        total, row_points = product(extents), count(widest) * at_once
        if widest and not self.whole_rows:
            self.cut = max(widest, key=lambda loop: estimate(loop.extent))
            if parts := self.parts_of(Role.SPLIT):
                self.parts, self.part_size = parts, ceildiv(self.cut.extent, parts * 4 * self.width) * 4 * self.width
            elif len(widest) == 1:
                self.part_size = (
                    64 if self.transposed else 2048 if self.with_role(Role.COLUMNS) else self.points // 64 * 64
                )
                self.parts = (
                    1 if interval(self.cut.extent)[1] <= self.part_size else ceildiv(self.cut.extent, self.part_size)
                )
            row_points = row_points if self.parts == 1 else minimum(self.part_size, self.cut.extent)
        if blocks := self.parts_of(Role.COLUMNS):
            block_size = ceildiv(total, blocks)
        else:
            block_size = 1 if self.with_role(Role.SPLIT) else maximum(self.points // maximum(row_points, 1), 1)
            blocks = ceildiv(total, block_size)
        task = Var("task", blocks * self.parts)
        self.block, self.part = (0, 0) if task.extent == 1 else (task // self.parts, task % self.parts)

        for member in self.with_role(Role.COLUMNS):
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
            self.run_row(Point(places, limits))
        return self.writer.finish(self.shared.name, task)

    def _clear(self, member: Member) -> None:
        self.columns([member], Point(), lambda point, _: self.store(member, neutral(member.node), point))

    def sweep(self, members: Sequence[Member], row: Point) -> Mapping[Node, Value]:
        totals = self.columns(members, row, lambda point, totals: self.visit(members, point, totals))
        return {node: totals.result(node, None if self.across else self.lane) for node in totals.registers}

    def visit(self, members: Sequence[Member], point: Point, totals: Totals) -> None:
        """One branch passes over a point at which no member writes, as at most points of a compaction."""
        flags = {self.emitter.written(m.node, self.nest.positions[m.node], point).flag for m in members}
        flag = flags.pop() if len(flags) == 1 else None
        with self.writer.when(self.writer.mask((), None if self.writer.lanes_of(flag) else flag)):
            super().visit(members, point, totals)

    def new_totals(self, reductions: Sequence[Member]) -> Totals:
        return Totals(self.writer, reductions, [self.lane])

    def columns(self, members: Sequence[Member], row: Point, visit: Visit) -> Totals:
        loops = self.nest.columns[members[0].width]
        if not self.across and all(member.role is not Role.SCATTER for member in members):
            loops = self._lane_last(loops)
        totals = self.new_totals([member for member in members if member.role in ALONG_ROWS])
        if not loops:
            only_lane = Var("only", 1)
            visit(row.inside({}, {} if self.across or not totals.registers else {only_lane: (-self.lane,)}), totals)
            return totals
        with ExitStack() as stack:
            for loop in loops[:-1]:
                stretch = self._stretch(loop)
                index = stack.enter_context(self.writer.loop("c", 0, stretch.length, stretch.most))
                row = row.inside({loop: stretch.start + index})
            if self.across or self._hops(members):
                self._tiles(members, row, visit, totals, loops[-1], self._stretch(loops[-1]), step=1, copies=1)
            else:
                self._vectors(members, row, visit, totals, loops[-1])
        return totals

    def _hops(self, members: Sequence[Member]) -> bool:
        """Whether a sweep does little but gather or scatter, which is fastest one column at a time."""
        plain = all(member.role in (Role.MAP, Role.SCATTER) for member in members)
        light = work((member.node for member in members), self.members) < _HEAVY
        return plain and light and any(member.follows_data for member in members)

    def _stretch(self, loop: Var) -> Stretch:
        return self.stretch(loop.extent, self.parts if loop == self.cut else 1, self.part_size)

    def _vectors(self, members: Sequence[Member], row: Point, visit: Visit, totals: Totals, loop: Var) -> None:
        """Whole vectors first, then what is left at the two ends."""
        width, whole = self.width, self._stretch(loop)
        start, length, most = whole.start, whole.length, whole.most
        cost = work((member.node for member in members), self.members)
        heavy = 2 * cost >= _HEAVY
        copies = 2 if (totals.registers or heavy) and cost < 2 * _HEAVY and estimate(most) >= 8 * width else 1
        copies = max(copies // self.together, 1)
        head: Index = 0
        if streamed := next(filter(self.streams_past_cache, members), None):  # such stores need aligned addresses
            head = minimum(self.aligning_steps(self._stored_at(streamed), loop, row, start, width), length)
            head = head if head == 0 else self.writer.bind("head", most + 1, head)

        body = Stretch(start + head, length - head, most)
        self._tiles(members, row, visit, totals, loop, body, width, copies, fetches=heavy or bool(streamed))
        step = width * copies
        if head == 0 and exact_quotient(loop.extent, step) is not None:
            return
        done = head + (length - head) // step * step
        left = ceildiv(length - done, width)
        if head == 0 and nonnegative(length - width) and self.may_repeat(members):
            # A last vector that overlaps the one before it needs no masked access, which some processors are slow at.
            with self.writer.loop("tail", 0, left, copies) as tail:
                first = done + tail * width
                column = minimum(first, length - width) + self.lane
                visit(replace(row.inside({loop: start + column}), repeats=(first - 1 - column,)), totals)
            return
        with self.writer.loop("edge", 0, left + int(head != 0), copies + 1) as edge:
            is_tail = 1 if head == 0 else minimum(edge, 1)
            column = is_tail * (done + (edge - int(head != 0)) * width) + self.lane
            end = head + is_tail * (length - head)
            visit(row.inside({loop: start + column}, {loop: (end - 1 - column,)}), totals)

    def may_repeat(self, members: Sequence[Member]) -> bool:
        """Whether doing a column twice does no harm, given that sums leave the repeat out."""
        return not self.job.in_place and all(isinstance(m.node, Map) or m.role in ALONG_ROWS for m in members)

    def fetch_ahead(self, point: Point, loop: Var, columns: int) -> None:
        """Memory is idle during a sweep that computes much, so ask for what later stages and rows will need.

        The point is `columns` into its round of the loop, which asks once for each cache line.
        """
        if not self.nest.rows:
            return
        overflows = any(map(self.streams_past_cache, self.job.members))
        for stream in self.nest.streams:
            bypasses = stream.is_write and overflows
            large, starts_line = stream.bytes >= self.target.l2_bytes, columns * stream.element_bytes % 64 == 0
            if large and starts_line and coefficient(stream.offset, loop) == 1 and not bypasses:
                rows = max(_AHEAD // (max(estimate(loop.extent), 1) * stream.element_bytes), self.together)
                rows -= stream.is_write
                ahead = rows * (coefficient(stream.offset, self.nest.rows[-1]) or 0)
                ahead = ahead if self.whole_rows else _AHEAD // stream.element_bytes
                at = substitute(point.place(stream.offset + ahead), {self.lane: 0})
                if leaves(stream.offset) <= {*point.places, *symbols_in(stream.offset)}:
                    self.writer.append(Prefetch(self.emitter.argument(stream.slot), at, overflows and self.whole_rows))

    def _tiles(
        self,
        members: Sequence[Member],
        row: Point,
        visit: Visit,
        totals: Totals,
        loop: Var,
        stretch: Stretch,
        step: int,
        copies: int,
        fetches: bool = False,
    ) -> None:
        rounds, most = stretch.length // (step * copies), stretch.most // (step * copies)
        if most == 0:
            return
        reductions = [member for member in members if member.role in ALONG_ROWS]
        with self._blocks(rounds, most, any(member.node.dtype.is_float for member in reductions)) as (first, last):
            sums = [self.new_totals(reductions) for _ in range(copies)]
            with self.writer.loop("c", first, last, most) as index:
                for copy, running in enumerate(sums):
                    column = (index * copies + copy) * step + (0 if step == 1 else self.lane)
                    point = row.inside({loop: stretch.start + column})
                    if fetches:
                        self.fetch_ahead(point, loop, copy * step)
                    visit(point, running)
            for running in sums:
                totals.absorb(running)

    @contextmanager
    def _blocks(self, rounds: Index, most: Index, rounding_matters: bool) -> Iterator[tuple[Index, Index]]:
        if not rounding_matters or interval(most)[1] <= 2 * _SUM_BLOCK:
            yield 0, rounds
            return
        with self.writer.loop("block", 0, ceildiv(rounds, _SUM_BLOCK), ceildiv(most, _SUM_BLOCK)) as block:
            yield block * _SUM_BLOCK, minimum((block + 1) * _SUM_BLOCK, rounds)
