"""How a CPU's task reads the operands of a matmul, and packs them into panels as BLIS does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, minimum, round_up, substitute
from castiron.ir.kernel import Scratch, Value
from castiron.ir.scalar import Const
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.lowering.words import word_of
from castiron.kernels.matmul.cpu_costs import CpuMatmulConfig
from castiron.kernels.matmul.cpu_problem import Problem, Side

Limits = dict[Var, tuple[Index, ...]]
# VNNI wants one operand unsigned, so each byte of the columns gets 128 more.
BIAS = Const(0x80808080 - (1 << 32), DType.I32)
_AMX_STREAMS = 8  # rows that are copied side by side, since memory delivers several streams faster than one


def within(var: Var, index: Index) -> Limits:
    return {var: (var.extent - 1 - index,)}


class Packer:
    """K is counted in words, and from `start`, where the present block of `count` words begins."""

    def __init__(self, problem: Problem, config: CpuMatmulConfig, emitter: Emitter, lane: Var, batch: Index) -> None:
        self.problem, self.config, self.emitter, self.writer = problem, config, emitter, emitter.writer
        self.lanes, self.lane, self.batch, self.position = problem.lanes, lane, batch, problem.position
        self.rows, self.columns = problem.sides(config.swap)
        self.k, self.is_biased = Var("word", problem.k_words), problem.per_word == 4 and config.form != "amx"
        self.spaced = (-(-config.kc // self.lanes) + 1) * self.lanes  # the K of a packed panel, with room to overrun
        self.start: Index = 0
        self.count: Index = 0

    def load(self, side: Side, at: Index, k: Index, limits: Limits | None = None) -> Value:
        """Word `k` of a row or column. Past a limit of K it is zero, whatever a prologue would make of it."""
        word = (self._whole_word if side.words else self._from_terms)(side, at, k, limits or {})
        return self.writer.compute("xor", word, BIAS) if self.is_biased and side is self.columns else word

    def _whole_word(self, side: Side, at: Index, k: Index, limits: Limits) -> Value:
        assert side.words
        (memory, first), point = side.words, Point({self.problem.batch: self.batch, side.var: at}, limits)
        place = point.place(first) + self.start + k
        return self.writer.read(ir.Words(memory.argument, DType.I32), place, self.emitter.mask(point))

    def _from_terms(self, side: Side, at: Index, k: Index, limits: Limits) -> Value:
        problem, writer, term, terms = self.problem, self.writer, self.problem.term, []
        for part in range(problem.per_word):
            place, found = problem.term_of(self.start + k, part), dict(limits)
            bounds = found.pop(self.k, ())
            if part and term.extent % problem.per_word != 0:
                bounds += (term.extent - 1 - place,)
            point = Point({problem.batch: self.batch, side.var: at, term: place}, found | {term: bounds})
            terms.append(writer.where(bounds, self._term(side, self.position, point)))
        return word_of(writer, terms) if problem.packed else terms[0]

    def _term(self, side: Side, position: tuple[Index, ...], point: Point) -> Value:
        node, cast = self.problem.contraction.node, self.writer.cast
        value = self.emitter.scalar(node, side.scalar, position, point)
        if self.problem.packed is DType.BF16:
            return cast(cast(value, DType.U16, "bitcast"), DType.I32)
        return cast(cast(value, node.dtype), self.problem.dtype)

    def prefetch(self, side: Side, at: Index, k: Index, further: Index = 0, far: bool = False) -> None:
        if side.source:
            (memory, start), problem = side.source, self.problem
            for part in range(1 if side.words else problem.per_word):
                term = problem.term_of(self.start + k, part)
                place = substitute(start, {problem.batch: self.batch, side.var: at, problem.term: term})
                self.writer.append(ir.Prefetch(self.emitter.argument(memory.argument), place + further, far))

    @contextmanager
    def _along_k(self, side: Side) -> Iterator[tuple[Index, Callable[[Index], Value]]]:
        """Loops over this block of K by vectors, and gives where each starts and a way to load it.

        A vector may run past the end of its contiguous run, so each must be stored before the next.
        """
        problem, lanes, lane = self.problem, self.lanes, self.lane
        run = lanes if side.even else problem.run
        with self.writer.steps("run", self.count, self.config.kc, run) as outer:
            with self.writer.steps("vector", run, run, lanes) as inner:
                k = outer + inner
                if run % lanes:
                    yield k, lambda at: self._load_run(side, at, (self.start + outer) // run, inner + lane)
                else:
                    whole = self.k.extent % lanes == 0 and self.config.kc % lanes == 0
                    limits = None if whole else within(self.k, self.start + k + lane)
                    yield k, lambda at: self.load(side, at, k + lane, limits)

    def _load_run(self, side: Side, at: Index, number: Index, place: Index) -> Value:
        """With a variable of its own for the place within a run, the index algebra sees that it is contiguous."""
        problem = self.problem
        outer, inner = Var("run", problem.k_words // problem.run), Var("place", problem.run)
        point = Point({problem.batch: self.batch, side.var: at, outer: number, inner: place}, within(inner, place))
        position = tuple(substitute(index, {problem.term: outer * problem.run + inner}) for index in self.position)
        return self._term(side, position, point)

    def padding(self, k: Index) -> Limits:
        """AMX multiplies whole vectors of K, so what lies past its end must be zero."""
        return within(self.k, self.start + k) if self.config.form == "amx" and self.k.extent % self.lanes != 0 else {}

    def _clamped(self, side: Side, index: Index) -> Index:
        """Past the edge, a panel repeats the last row or column. Those results are never used."""
        inside = minimum(index, side.var.extent - 1)
        return inside if inside == index else self.writer.variable("edge", side.var.extent, inside)

    def pack_across(self, side: Side, packed: Scratch, first: Index, count: Index, most: int, width: int) -> None:
        """Into panels of `width`, each of which has a whole number of vectors for each step of K."""
        writer, pitch = self.writer, round_up(width, self.lanes)
        size_k = round_up(self.count, self.lanes) if self.config.form == "amx" else self.count
        spare = side.var.extent - first - (ceildiv(count, width) - 1) * width - pitch
        if pitch == width and side.var.extent % width == 0 and first % width == 0:
            spare = 0
        for whole, mask in ((True, writer.mask([spare])), (False, writer.mask([-1 - spare]))):
            if mask.bounds == (-1,):
                continue
            with writer.when(mask), writer.steps("k", size_k, self.config.kc, 1) as k:
                with writer.steps("panel", count, most, width) as panel:
                    self.prefetch(side, first + panel, k + 16)
                    for part in range(0, pitch, self.lanes):
                        at = first + panel + part + self.lane
                        value = self.load(side, at, k, self.padding(k) | ({} if whole else within(side.var, at)))
                        place = (panel // width * self.spaced + k) * pitch + part + self.lane
                        writer.write(packed, place, writer.declare(value, (self.lane,)))

    def pack_transposing(self, packed: Scratch, first: Index, count: Index) -> None:
        """The same for columns that are contiguous along K."""
        side, wide = self.columns, self.config.nr
        with self.writer.steps("column", count, self.config.nc, self.lanes) as column:
            places = [self._clamped(side, first + column + each) for each in range(self.lanes)]
            start = column // wide * self.spaced * wide + column % wide + self.lane
            with self._along_k(side) as (k, load):
                values = [load(at) for at in places]
                for each in range(self.lanes):
                    self.prefetch(side, first + column + self.lanes + each, k)
                for step, vector in enumerate(self.writer.transpose(values, self.lane)):
                    self.writer.write(packed, start + (k + step) * wide, vector)

    def pack_rows(self, packed: Scratch, row: Index, top: Index) -> None:
        """A panel of rows from `top`, each contiguous along K, to where packed row `row` starts."""
        writer, side, tall, is_amx = self.writer, self.rows, self.config.mr, self.config.form == "amx"
        streams = tall if not is_amx else _AMX_STREAMS if side.words else 1  # other loads are slow to compile
        with writer.steps("row", tall, tall, streams) as first:
            rows = {first + each: self._clamped(side, top + first + each) for each in range(streams)}
            with self._along_k(side) as (k, load):
                for each, at in rows.items():
                    if is_amx:  # other micro-kernels prefetch for themselves
                        self.prefetch(side, top + each + streams, k, far=True)
                    writer.write(packed, (row + each) * self.spaced + k + self.lane, load(at))
