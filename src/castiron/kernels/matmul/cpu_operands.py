"""The block of a product that one task on a CPU has, and how it reads and packs its operands."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, minimum, product, substitute
from castiron.ir.kernel import Scratch, Value
from castiron.ir.layout import unflatten
from castiron.ir.scalar import Const
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.cpu_plan import Plan
from castiron.kernels.matmul.cpu_problem import Problem, Side

Limits = dict[Var, tuple[Index, ...]]
# dot4 wants unsigned rows, so each of their bytes gets 128 more. A product with this alone finds what that adds.
BIAS = Const(0x80808080 - (1 << 32), DType.I32)


class Operands:
    def __init__(self, problem: Problem, plan: Plan, emitter: Emitter) -> None:
        self.problem, self.plan, self.emitter = problem, plan, emitter
        self.writer = writer = emitter.writer
        self.lanes, self.lane = problem.lanes, writer.lane("lane", problem.lanes)
        self.m, self.n, self.k = plan.rows.var, plan.columns.var, Var("word", problem.depth)
        self.position, self.is_biased = problem.position, problem.per_word == 4 and not plan.amx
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
        self.spaced = (-(-self.deep // self.lanes) + 1) * self.lanes  # the depth of packed panels, with room to overrun
        self.row_pitch = -(-self.tall // self.lanes) * self.lanes
        self.rows = writer.scratch(problem.word_dtype, self.group // self.tall * self.row_pitch * self.spaced)
        self.columns = writer.scratch(problem.word_dtype, across * self.spaced)
        self.start: Index = 0  # the words of the depth that are being multiplied
        self.depth: Index = 0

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

    def _padding(self, k: Index) -> Limits:
        """AMX multiplies whole vectors of the depth, so what lies past its end must be zero."""
        return self._within(self.k, self.start + k) if self.plan.amx and self.k.extent % self.lanes != 0 else {}

    def _clamped(self, var: Var, index: Index) -> Index:
        """Past the edge, a tile repeats the last row or column. Those sums are never used."""
        inside = minimum(index, var.extent - 1)
        return inside if inside == index or isinstance(inside, int) else self.writer.bind("edge", var.extent, inside)

    def _load(self, side: Side, at: Index, k: Index, limits: Limits | None = None) -> Value:
        """Word `k` of this block. Past a limit of the depth it is zero, whatever a prologue would make of it."""
        word = (self._whole_word if side.words else self._from_parts)(side, at, k, limits or {})
        return self.writer.compute("xor", word, BIAS) if self.is_biased and side is self.plan.rows else word

    def _whole_word(self, side: Side, at: Index, k: Index, limits: Limits) -> Value:
        assert side.words
        (memory, first), point = side.words, Point({self.problem.batch: self.batch, side.var: at}, limits)
        place = point.place(first) + self.start + k
        return self.writer.read(ir.Words(memory.argument, DType.I32), place, self.emitter.mask(point))

    def _from_parts(self, side: Side, at: Index, k: Index, limits: Limits) -> Value:
        problem, writer = self.problem, self.writer
        node, term, bits = problem.contraction.node, problem.term, 32 // problem.per_word
        word: Value | None = None
        for part in range(problem.per_word):
            place, found = problem.term_of(self.start + k, part), dict(limits)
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
        return word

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

    def _prefetch(self, side: Side, at: Index, k: Index, further: Index = 0, far: bool = False) -> None:
        if side.source:
            (memory, start), problem = side.source, self.problem
            for part in range(1 if side.words else problem.per_word):
                term = problem.term_of(self.start + k, part)
                place = substitute(start, {problem.batch: self.batch, side.var: at, problem.term: term})
                self.writer.append(ir.Prefetch(self.emitter.argument(memory.argument), place + further, far))

    def _pack_across(self, side: Side, packed: Scratch, first: Index, count: Index, most: int, width: int) -> None:
        """Into panels of `width`, each of which has a whole number of vectors for each step of the depth."""
        writer, pitch = self.writer, -(-width // self.lanes) * self.lanes

        def copy(whole: bool) -> None:
            depth = ceildiv(self.depth, self.lanes) * self.lanes if self.plan.amx else self.depth
            with self._steps("k", depth, self.deep, 1) as k, self._steps("panel", count, most, width) as panel:
                self._prefetch(side, first + panel, k + 16)
                for part in range(0, pitch, self.lanes):
                    at = first + panel + part + self.lane
                    value = self._load(side, at, k, self._padding(k) | ({} if whole else self._within(side.var, at)))
                    place = (panel // width * self.spaced + k) * pitch + part + self.lane
                    writer.write(packed, place, writer.declare(value, (self.lane,)))

        spare = side.var.extent - first - (ceildiv(count, width) - 1) * width - pitch
        if pitch == width and side.var.extent % width == 0 and first % width == 0:
            spare = 0
        for whole, bound in ((True, spare), (False, -1 - spare)):
            if (mask := writer.mask([bound])).bounds != (-1,):
                with writer.when(mask):
                    copy(whole)

    def _pack_transposing(self) -> None:
        with self._steps("column", self.width, self.plan.block[1], self.lanes) as column:
            places = [self._clamped(self.n, self.left + column + each) for each in range(self.lanes)]
            start = column // self.wide * self.spaced * self.wide + column % self.wide + self.lane
            with self._along_depth(self.plan.columns) as (k, load):
                values = [load(at) for at in places]
                for each in range(self.lanes):
                    self._prefetch(self.plan.columns, self.left + column + self.lanes + each, k)
                for step, vector in enumerate(self.writer.transpose(values, self.lane)):
                    self.writer.write(self.columns, start + (k + step) * self.wide, vector)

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

    def _column_vectors(self, column: Index, parts: Sequence[Index], k: Index) -> list[Value]:
        if self.plan.pack_columns:
            start = column * self.spaced + k * self.wide
            return [self.writer.read(self.columns, start + part, stable=False) for part in parts]
        padded = (self.plan.columns.panel or 1) % self.wide == 0 or self.n.extent % self.wide == 0
        places = [self.left + column + part for part in parts]
        return [self._load(self.plan.columns, at, k, None if padded else self._within(self.n, at)) for at in places]
