"""Writes one task of a product on a CPU: the loops over tiles, and handing the sums on."""

from collections.abc import Callable, Iterator, Sequence

from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, estimate, maximum, minimum
from castiron.ir.kernel import Register, Scratch, Value
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.cpu_operands import BIAS, Limits, Operands
from castiron.kernels.matmul.cpu_plan import Plan
from castiron.kernels.matmul.cpu_problem import Problem

_LINE = 64  # bytes
_AHEAD = 384  # words; about as far as a dot product gets while memory answers
_UNROLLED = 4  # steps of the depth in one round of the innermost loop


class Blocks(Operands):
    """`sink` gets each vector of finished sums, its point, and which of the splits of the depth it is the sum of."""

    def __init__(
        self, problem: Problem, plan: Plan, emitter: Emitter, sink: Callable[[Value, Point, Index], None]
    ) -> None:
        super().__init__(problem, plan, emitter)
        self.sink, writer, (down, across, _) = sink, self.writer, plan.block
        self.rounds = maximum(ceildiv(self.k.extent, self.deep * plan.splits), 1)
        self.pitch = across + self.lanes  # of `sums`; a power of two would crowd a few sets of the cache
        kept = self.group if self.rounds == 1 else ceildiv(down, self.group) * self.group
        self.sums = writer.scratch(problem.sum_dtype, kept * self.pitch)
        self.excess = writer.scratch(DType.I32, across)  # what BIAS adds to each column's sums in this round

    def write(self) -> None:
        writer, plan = self.writer, self.plan
        with writer.loop("round", 0, self.rounds) as self.round:
            self.start = (self.split * self.rounds + self.round) * self.deep
            self.depth = minimum(self.deep, self.k.extent - self.start)
            if plan.pack_columns and plan.columns.runs == "depth":
                self._pack_transposing()
            elif plan.pack_columns:
                self._pack_across(plan.columns, self.columns, self.left, self.width, plan.block[1], self.wide)
            if self.is_biased and not plan.dots:
                self._find_excess()
            with self._steps("group", self.height, plan.block[0], self.group) as first:
                count = minimum(self.group, self.height - first)
                kept = 0 if self.rounds == 1 else first
                self._multiply(self.top + first, count, kept)
                with writer.when(writer.mask([self.round + 1 - self.rounds])):
                    self._finish(self.top + first, count, kept * self.pitch)

    def _multiply(self, top: Index, count: Index, kept: Index) -> None:
        """A group of rows, times all the block's columns. Its sums start at row `kept`."""
        plan = self.plan
        if plan.pack_rows and plan.rows.runs != "depth":
            self._pack_across(plan.rows, self.rows, top, count, self.group, self.tall)

        def panels() -> Iterator[Index]:
            with self._steps("panel", count, self.group, self.tall) as row:
                yield row

        def tile(row: Index, column: Index, vectors: int) -> None:
            self._outer_products(top, row, column, vectors, (kept + row) * self.pitch + column)

        if plan.dots:
            # Columns far apart are so many long streams, which the hardware fetches much faster than one.
            gap = ceildiv(self.width, self.wide)
            for row in panels():
                rows = self._panel(top + row)
                with self._steps("column", gap, plan.block[1] // self.wide, 1) as column:
                    self._dots(rows, [column + each * gap for each in range(self.wide)], (kept + row) * self.pitch)
        elif plan.columns_first:
            for row in panels():
                self._pack_along_depth(top, row)
            for column, vectors in self._column_panels():
                for row in panels():
                    tile(row, column, vectors)
        else:
            for row in panels():
                self._pack_along_depth(top, row)
                for column, vectors in self._column_panels():
                    tile(row, column, vectors)

    def _column_panels(self) -> Iterator[tuple[Index, int]]:
        """Where each starts, and its vectors. The last may need fewer, which matters if there are few panels."""
        size, lanes, whole = self.n.extent, self.lanes, self.wide // self.lanes
        last = -(-(size % self.wide) // lanes) if isinstance(size, int) else whole - 1
        spare = self.wide - last * lanes if 0 < last < whole and estimate(size) < 24 * self.wide else self.wide
        length = self.width + spare - self.wide
        with self._steps("column", length, self.plan.block[1], self.wide) as column:
            yield column, whole
        if spare < self.wide:
            column = ceildiv(length, self.wide) * self.wide
            with self.writer.when(self.writer.mask([self.width - 1 - column])):
                yield column, last

    def _add_products(self, totals: list[list[Register]], row: Callable[[int], Value], values: list[Value]) -> None:
        compute, op = self.writer.compute, self.problem.op
        for each, row_totals in enumerate(totals):
            a = row(each)
            for total, b in zip(row_totals, values, strict=True):
                self.writer.assign(
                    total, compute(op, a, b, total) if op else compute("add", compute("mul", a, b), total)
                )

    def _find_excess(self) -> None:
        for column, vectors in self._column_panels():
            parts = [part * self.lanes + self.lane for part in range(vectors)]
            totals = self._zeros(1, vectors)
            with self.writer.loop("k", 0, self.depth, self.deep) as k:
                self._add_products(totals, lambda _: BIAS, self._column_vectors(column, parts, k))
            for part, total in zip(parts, totals[0], strict=True):
                self.writer.write(self.excess, column + part, total)

    def _keep(self, place: Index, value: Value) -> None:
        writer = self.writer
        value = writer.cast(value, self.sums.dtype)
        if self.rounds != 1:
            earlier = writer.read(self.sums, place, writer.mask([self.round - 1]), stable=False)
            value = writer.compute("add", value, earlier)
        writer.write(self.sums, place, value)

    def _zeros(self, rows: int, count: int) -> list[list[Register]]:
        zero = self.writer.constant(0, self.problem.dtype)
        return [[self.writer.declare(zero, (self.lane,)) for _ in range(count)] for _ in range(rows)]

    def _outer_products(self, top: Index, in_group: Index, column: Index, vectors: int, sums: Index) -> None:
        writer, plan, row = self.writer, self.plan, top + in_group
        rows = self._panel(row)

        def element(each: int, k: Index) -> Value:
            if not plan.pack_rows:
                return self._load(plan.rows, rows[each], k)
            along = self._packed_row(in_group, each) + k
            across = (in_group // self.tall * self.spaced + k) * self.row_pitch + each
            return writer.read(self.rows, along if plan.rows.runs == "depth" else across, stable=False)

        parts = [part * self.lanes + self.lane for part in range(vectors)]
        totals = self._zeros(self.tall, vectors)
        with writer.loop("k", 0, self.depth, self.deep, stages=_UNROLLED) as k:
            self._add_products(totals, lambda each: element(each, k), self._column_vectors(column, parts, k))
            if plan.columns_first:
                self._fetch_next_weights(in_group, column, k)
            else:
                self._fetch_next_operands(row, column, vectors, k)
        for each, row_totals in enumerate(totals):
            for part, total in zip(parts, row_totals, strict=True):
                value: Value = total
                if self.is_biased:
                    value = writer.compute("sub", total, writer.read(self.excess, column + part, stable=False))
                self._keep(sums + each * self.pitch + part, value)

    def _fetch_next_operands(self, row: Index, column: Index, vectors: int, k: Index) -> None:
        plan = self.plan
        if plan.rows.runs == "depth":  # each panel of columns fetches one or two of the next rows
            count = min(-(-self.tall * self.wide // plan.block[1]), 2)
            for each in range(count):
                self._prefetch(plan.rows, row + self.tall + (column // self.wide * count + each) % self.tall, k)
        if not plan.pack_columns:
            for part in range(0, vectors * self.lanes, _LINE // self.problem.dtype.size):
                self._prefetch(plan.columns, self.left + column + part, k + min(self.deep, 128))

    def _fetch_next_weights(self, in_group: Index, column: Index, k: Index) -> None:
        """Only the first panel of rows would wait for a panel of weights, so each fetches its share of the next."""
        writer, panel = self.writer, self.plan.columns.panel or 1
        step = -(-panel // (self.group // self.tall))  # elements of the share, for each step of the depth
        ends_round = writer.bind("ends", 2, minimum((column + self.wide) // maximum(self.width, 1), 1))
        is_last = (self.round + 1) // self.rounds
        # After a round's last panel comes the next round's first, or that of the next task.
        following = (1 - ends_round * (1 - is_last)) * (column // self.wide + 1)
        following = writer.bind("next", self.plan.block[1] // self.wide + 2, following) * self.wide
        depth = ends_round * ((1 - is_last) * self.deep - is_last * self.start)
        for part in range(0, step, _LINE // self.problem.dtype.size):
            further = (in_group // self.tall * self.deep + k) * step + part
            self._prefetch(self.plan.columns, self.left + following, depth, further)

    def _dots(self, rows: Sequence[Index], places: Sequence[Index], sums: Index) -> None:
        writer, plan, lanes = self.writer, self.plan, self.lanes
        columns = [self._clamped(self.n, self.left + place) for place in places]
        totals = self._zeros(self.tall + self.is_biased, self.wide)

        def add(k: Index, limits: Limits | None) -> None:
            def row(each: int) -> Value:
                return self._load(plan.rows, rows[each], k + self.lane, limits) if each < self.tall else BIAS

            values = [self._load(plan.columns, at, k + self.lane, limits) for at in columns]
            self._add_products(totals, row, values)
            for at in () if limits else columns:
                self._prefetch(plan.columns, at, k + _AHEAD, far=True)

        with self._steps("k", self.depth - lanes + 1, self.deep, lanes) as k:
            add(k, None)
        if self.k.extent % lanes != 0:
            k = self.depth // lanes * lanes
            with writer.when(writer.mask([self.depth - 1 - k, self.depth])):
                add(k, self._within(self.k, self.start + k + self.lane))
        for each in range(self.tall):
            for place, total, excess in zip(places, totals[each], totals[-1], strict=True):
                value = writer.compute("sub", total, excess) if self.is_biased else total
                self._keep(sums + each * self.pitch + place, writer.fold("add", value, self.lane))

    def _finish(self, top: Index, count: Index, sums: Index) -> None:
        writer, lanes, lane, across = self.writer, self.lanes, self.lane, self.plan.block[1]

        def hand_on(memory: Scratch, place: Index, row: Index, column: Index) -> None:
            inner, at = (self.m, row) if self.transposed else (self.n, column)
            limits = self._within(inner, at) if inner.extent % lanes != 0 else {}
            point = Point({self.problem.batch: self.batch, self.m: row, self.n: column}, limits)
            self.sink(writer.read(memory, place, stable=False), point, self.split)

        if not self.transposed:
            with (
                self._steps("row", count, self.group, 1) as row,
                self._steps("column", self.width, across, lanes) as at,
            ):
                hand_on(self.sums, sums + row * self.pitch + at + lane, top + row, self.left + at + lane)
            return
        turned = writer.scratch(self.sums.dtype, lanes * self.group)
        with self._steps("column", self.width, across, lanes) as column:
            with self._steps("row", count, self.group, lanes) as row:
                places = [sums + (row + each) * self.pitch + column + lane for each in range(lanes)]
                vectors = [writer.read(self.sums, place, stable=False) for place in places]
                for each, vector in enumerate(writer.transpose(vectors, lane)):
                    writer.write(turned, each * self.group + row + lane, vector)
            with self._steps("each", minimum(lanes, self.width - column), lanes, 1) as at:
                with self._steps("row", count, self.group, lanes) as row:
                    hand_on(turned, at * self.group + row + lane, top + row + lane, self.left + column + at)
