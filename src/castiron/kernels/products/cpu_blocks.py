"""Writes one task of a product on a CPU: packing, the loops over tiles, and handing the sums on."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, maximum, minimum, product, substitute
from castiron.ir.kernel import Register, Scratch, Value
from castiron.ir.layout import unflatten
from castiron.ir.scalar import Const
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.products.cpu_plan import Plan
from castiron.kernels.products.cpu_problem import Problem, Side

Limits = dict[Var, tuple[Index, ...]]
_LINE = 64  # bytes
_UNROLLED = 4  # steps of the depth in one round of the innermost loop
# dot4 wants unsigned rows, so each of their bytes gets 128 more. One more row, of this alone, finds what that adds.
_BIAS = Const(0x80808080 - (1 << 32), DType.I32)


class Blocks:
    """`sink` gets each vector of finished sums, its point, and which of the splits of the depth it is the sum of."""

    def __init__(
        self, problem: Problem, plan: Plan, emitter: Emitter, sink: Callable[[Value, Point, Index], None]
    ) -> None:
        self.problem, self.plan, self.emitter, self.sink = problem, plan, emitter, sink
        self.writer = writer = emitter.writer
        self.lanes, self.lane = problem.lanes, writer.lane("lane", problem.lanes)
        self.m, self.n, self.k = plan.rows.var, plan.columns.var, Var("word", problem.depth)
        self.position = problem.position
        (self.tall, self.wide), (down, across, self.deep) = plan.tile, plan.block

        counts = (problem.batch.extent, plan.splits, ceildiv(self.m.extent, down), ceildiv(self.n.extent, across))
        self.task = Var("task", product(counts))
        self.batch, self.split, row, column = (
            0 if count == 1 else writer.bind("block", count, index)
            for count, index in zip(counts, unflatten(self.task, counts), strict=True)
        )
        self.top, self.left = row * down, column * across
        self.height, self.width = minimum(down, self.m.extent - self.top), minimum(across, self.n.extent - self.left)

        # Rows are finished, and packed if they run across, a group at a time.
        self.transposed = self.n != problem.inner
        self.group = math.lcm(self.tall, self.lanes) if self.transposed else self.tall
        if plan.columns_first or self.transposed or (plan.pack_rows and plan.rows.runs != "depth"):
            self.group *= -(-min(96 if plan.columns_first else 48, down) // self.group)
        self.rounds = maximum(ceildiv(self.k.extent, self.deep * plan.splits), 1)
        self.pitch = across + self.lanes  # of `sums`; a power of two would crowd a few sets of the cache
        kept = self.group if self.rounds == 1 else ceildiv(down, self.group) * self.group
        self.sums = writer.scratch(problem.sum_dtype, kept * self.pitch)
        self.spaced = (-(-self.deep // self.lanes) + 1) * self.lanes  # the depth of packed panels, with room to overrun
        self.row_pitch = -(-self.tall // self.lanes) * self.lanes
        self.rows = writer.scratch(problem.word_dtype, self.group // self.tall * self.row_pitch * self.spaced)
        self.columns = writer.scratch(problem.word_dtype, across * self.spaced)

    def write(self) -> None:
        writer, plan = self.writer, self.plan
        with writer.loop("round", 0, self.rounds) as self.round:
            self.start = (self.split * self.rounds + self.round) * self.deep
            self.depth = minimum(self.deep, self.k.extent - self.start)
            if plan.pack_columns and plan.columns.runs == "depth":
                self._pack_transposing()
            elif plan.pack_columns:
                self._pack_across(plan.columns, self.columns, self.left, self.width, plan.block[1], self.wide)
            with self._steps("group", self.height, plan.block[0], self.group) as first:
                count = minimum(self.group, self.height - first)
                if plan.pack_rows and plan.rows.runs != "depth":
                    self._pack_across(plan.rows, self.rows, self.top + first, count, self.group, self.tall)
                kept = 0 if self.rounds == 1 else first
                self._multiply(self.top + first, count, kept)
                with writer.when(writer.mask([self.round + 1 - self.rounds])):
                    self._finish(self.top + first, count, kept * self.pitch)

    @contextmanager
    def _steps(self, name: str, length: Index, longest: int, step: int) -> Iterator[Index]:
        """0, step, 2 * step and so on below `length`, which is at most `longest`."""
        most = -(-longest // step)
        stop = ceildiv(length, step)
        with self.writer.loop(name, 0, stop, min(stop, most) if isinstance(stop, int) else most) as count:
            yield count * step

    @contextmanager
    def _along_depth(self, side: Side) -> Iterator[tuple[Index, Callable[[Index], Value]]]:
        """Loops over this block of the depth by vectors, and gives where each starts and a way to load it.

        A vector may run past the end of its stretch, so each must be stored before the next.
        """
        stretch, lanes, lane = self.problem.stretch, self.lanes, self.lane
        ragged = stretch % lanes != 0 and not side.even
        stretch = lanes if side.even else stretch
        with self._steps("stretch", self.depth, self.deep, stretch) as outer:
            with self._steps("vector", stretch, stretch, lanes) as inner:
                k = outer + inner
                if ragged:
                    yield k, lambda at: self._load_stretch(side, at, (self.start + outer) // stretch, inner + lane)
                else:
                    whole = self.k.extent % lanes == 0 and self.deep % lanes == 0
                    limits = None if whole else self._within(self.k, self.start + k + lane)
                    yield k, lambda at: self._load(side, at, k + lane, limits)

    def _within(self, var: Var, index: Index) -> Limits:
        return {var: (var.extent - 1 - index,)}

    def _clamped(self, var: Var, index: Index) -> Index:
        """Past the edge, a tile repeats the last row or column. Those sums are never used."""
        inside = minimum(index, var.extent - 1)
        return inside if inside == index or isinstance(inside, int) else self.writer.bind("edge", var.extent, inside)

    def _load(self, side: Side, at: Index, k: Index, limits: Limits | None = None) -> Value:
        """Word `k` of this block. Past a limit of the depth it is zero, whatever a prologue would make of it."""
        problem, writer = self.problem, self.writer
        node, term, bits = problem.contraction.node, problem.term, 32 // problem.per_word
        word: Value | None = None
        for part in range(problem.per_word):
            place, found = self.start + k + part * problem.depth, dict(limits or {})
            bounds = found.pop(self.k, ())
            if part and term.extent % problem.per_word != 0:
                bounds += (term.extent - 1 - place,)
            point = Point({problem.batch: self.batch, side.var: at, term: place}, found | {term: bounds})
            value = self.emitter.scalar(node, side.scalar, self.position, point)
            if problem.op == "dot2_bf16":
                value = writer.cast(writer.cast(value, DType.U16, "bitcast"), DType.I32)
            else:
                value = writer.cast(writer.cast(value, node.dtype), problem.dtype)
            value = writer.compute("select", writer.test(writer.mask(bounds)), value, writer.constant(0, value.dtype))
            if part + 1 < problem.per_word:
                value = writer.compute("and", value, writer.constant((1 << bits) - 1, DType.I32))
            if word is not None:
                value = writer.compute(
                    "or", word, writer.compute("shl", value, writer.constant(part * bits, DType.I32))
                )
            word = value
        assert word is not None
        return writer.compute("xor", word, _BIAS) if problem.per_word == 4 and side is self.plan.rows else word

    def _load_stretch(self, side: Side, at: Index, number: Index, place: Index) -> Value:
        """With a variable of its own for the place within a stretch, the index algebra sees that it is contiguous."""
        problem, node = self.problem, self.problem.contraction.node
        outer, inner = Var("stretch", problem.depth // problem.stretch), Var("place", problem.stretch)
        point = Point(
            {problem.batch: self.batch, side.var: at, outer: number, inner: place}, self._within(inner, place)
        )
        position = tuple(substitute(index, {problem.term: outer * problem.stretch + inner}) for index in self.position)
        value = self.emitter.scalar(node, side.scalar, position, point)
        return self.writer.cast(self.writer.cast(value, node.dtype), problem.dtype)

    def _prefetch(self, side: Side, at: Index, k: Index, further: Index = 0) -> None:
        if side.source:
            (memory, start), problem = side.source, self.problem
            for part in range(problem.per_word):
                term = self.start + k + part * problem.depth
                place = substitute(start, {problem.batch: self.batch, side.var: at, problem.term: term})
                self.writer.append(ir.Prefetch(self.emitter.argument(memory.argument), place + further))

    def _pack_across(self, side: Side, packed: Scratch, first: Index, count: Index, most: int, width: int) -> None:
        """Into panels of `width`, each of which has a whole number of vectors for each step of the depth."""
        writer, pitch = self.writer, -(-width // self.lanes) * self.lanes

        def copy(whole: bool) -> None:
            with self._steps("k", self.depth, self.deep, 1) as k, self._steps("panel", count, most, width) as panel:
                self._prefetch(side, first + panel, k + 16)
                for part in range(0, pitch, self.lanes):
                    at = first + panel + part + self.lane
                    value = self._load(side, at, k, None if whole else self._within(side.var, at))
                    place = (panel // width * self.spaced + k) * pitch + part + self.lane
                    writer.write(packed, place, writer.declare(value, (self.lane,)))

        spare = side.var.extent - first - (ceildiv(count, width) - 1) * width - pitch
        if pitch == width and side.var.extent % width == 0 and first % width == 0:
            spare = 0
        for whole, bound in ((True, spare), (False, -1 - spare)):
            if (mask := writer.mask([bound])).bounds != (-1,):
                with writer.when(mask):
                    copy(whole)

    def _transpose(self, values: Sequence[Value]) -> tuple[Register, ...]:
        rows = tuple(self.writer.declare(value, (self.lane,)) for value in values)
        results = tuple(self.writer.register(row.dtype, (self.lane,)) for row in rows)
        self.writer.append(ir.Transpose(results, rows))
        return results

    def _pack_transposing(self) -> None:
        with self._steps("column", self.width, self.plan.block[1], self.lanes) as column:
            places = [self._clamped(self.n, self.left + column + each) for each in range(self.lanes)]
            start = column // self.wide * self.spaced * self.wide + column % self.wide + self.lane
            with self._along_depth(self.plan.columns) as (k, load):
                values = [load(at) for at in places]
                for each in range(self.lanes):
                    self._prefetch(self.plan.columns, self.left + column + self.lanes + each, k)
                for step, vector in enumerate(self._transpose(values)):
                    self.writer.write(self.columns, start + (k + step) * self.wide, vector)

    def _multiply(self, top: Index, count: Index, kept: Index) -> None:
        """A group of rows, times all the block's columns. Its sums start at row `kept`."""
        plan = self.plan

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

    def _panel(self, top: Index) -> list[Index]:
        return [self._clamped(self.m, top + each) for each in range(self.tall)]

    def _packed_row(self, row: Index, each: int) -> Index:
        """Where a row that is packed along the depth starts. Panels that take turns share their room."""
        return (row * self.plan.columns_first + each) * self.spaced

    def _pack_along_depth(self, top: Index, row: Index) -> None:
        if self.plan.pack_rows and self.plan.rows.runs == "depth":
            rows = self._panel(top + row)
            with self._along_depth(self.plan.rows) as (k, load):
                for each, at in enumerate(rows):
                    self.writer.write(self.rows, self._packed_row(row, each) + k + self.lane, load(at))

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
            a = row(each) if each < self.tall else _BIAS
            for total, b in zip(row_totals, values, strict=True):
                self.writer.assign(
                    total, compute(op, a, b, total) if op else compute("add", compute("mul", a, b), total)
                )

    def _unbiased(self, totals: list[list[Register]]) -> Iterator[tuple[int, int, Value]]:
        for row in range(self.tall):
            for column, total in enumerate(totals[row]):
                biased = len(totals) > self.tall
                yield row, column, self.writer.compute("sub", total, totals[-1][column]) if biased else total

    def _keep(self, place: Index, value: Value) -> None:
        writer = self.writer
        value = writer.cast(value, self.sums.dtype)
        if self.rounds != 1:
            earlier = writer.read(self.sums, place, writer.mask([self.round - 1]), stable=False)
            value = writer.compute("add", value, earlier)
        writer.write(self.sums, place, value)

    def _zeros(self, count: int) -> list[list[Register]]:
        zero = self.writer.constant(0, self.problem.dtype)
        return [
            [self.writer.declare(zero, (self.lane,)) for _ in range(count)]
            for _ in range(self.tall + (self.problem.per_word == 4))
        ]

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
        padded = (plan.columns.panel or 1) % self.wide == 0 or self.n.extent % self.wide == 0
        totals = self._zeros(vectors)
        with writer.loop("k", 0, self.depth, self.deep, stages=_UNROLLED) as k:
            if plan.pack_columns:
                start = column * self.spaced + k * self.wide
                values = [writer.read(self.columns, start + part, stable=False) for part in parts]
            else:
                places = [self.left + column + part for part in parts]
                values = [
                    self._load(plan.columns, at, k, None if padded else self._within(self.n, at)) for at in places
                ]
            self._add_products(totals, lambda each: element(each, k), values)
            if plan.columns_first:
                self._fetch_next_weights(in_group, column, k)
            else:
                self._fetch_next_operands(row, column, vectors, k)
        for each, part, total in self._unbiased(totals):
            self._keep(sums + each * self.pitch + parts[part], total)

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
        totals = self._zeros(self.wide)

        def add(k: Index, limits: Limits | None) -> None:
            values = [self._load(plan.columns, at, k + self.lane, limits) for at in columns]
            self._add_products(totals, lambda each: self._load(plan.rows, rows[each], k + self.lane, limits), values)
            for at in columns if self.tall > 1 and not limits else ():
                self._prefetch(plan.columns, at, k + 128)

        with self._steps("k", self.depth - lanes + 1, self.deep, lanes) as k:
            add(k, None)
        if self.k.extent % lanes != 0:
            k = self.depth // lanes * lanes
            with writer.when(writer.mask([self.depth - 1 - k, self.depth])):
                add(k, self._within(self.k, self.start + k + self.lane))
        for each, column, total in self._unbiased(totals):
            self._keep(sums + each * self.pitch + places[column], writer.fold("add", total, self.lane))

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
                for each, vector in enumerate(
                    self._transpose([writer.read(self.sums, p, stable=False) for p in places])
                ):
                    writer.write(turned, each * self.group + row + lane, vector)
            with self._steps("each", minimum(lanes, self.width - column), lanes, 1) as at:
                with self._steps("row", count, self.group, lanes) as row:
                    hand_on(turned, at * self.group + row + lane, top + row + lane, self.left + column + at)
