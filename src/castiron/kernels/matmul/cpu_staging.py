"""How a CPU stages a matmul: the cache blocking of one task, and what its micro-kernels prefetch."""

import math
from collections.abc import Iterator, Sequence

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, maximum, minimum, product, round_up
from castiron.ir.kernel import Argument, MicroKernel, Register, Value
from castiron.ir.layout import dense_strides, offset, unflatten
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.cpu_costs import CpuMatmulConfig
from castiron.kernels.matmul.cpu_packing import BIAS, Packer, within
from castiron.kernels.matmul.cpu_problem import Problem
from castiron.kernels.matmul.program import Staging, Step

_AHEAD = 384  # words; about as far as an inner product gets while memory answers
_GROUP = 48  # rows; a guess at what stays in L2, and twice as many where no packed columns are there
_UNROLL = 4  # hides the K loop's own instructions behind the multiply-adds


def partial_sum(
    problem: Problem, config: CpuMatmulConfig, emitter: Emitter, point: Point, split: Index
) -> tuple[Argument, Index]:
    """Where split-K keeps one part of the point's sum."""
    shape = (config.split_k, problem.batch.extent, problem.outer.extent, problem.inner.extent)
    at = offset((split, problem.batch, problem.outer, problem.inner), dense_strides(shape))
    return emitter.temporary("parts", problem.sum_dtype, *shape), point.place(at)


def finish(problem: Problem, emitter: Emitter, total: Value, point: Point) -> None:
    node = problem.contraction.node
    emitter.finish(problem.position[: len(node.shape)], emitter.writer.cast(total, node.dtype), point)


class CpuStaging(Staging[Point]):
    def __init__(self, problem: Problem, config: CpuMatmulConfig, emitter: Emitter, target: Target) -> None:
        self.problem, self.config, self.emitter = problem, config, emitter
        self.line = target.cache_line // problem.dtype.size
        self.writer = writer = emitter.writer
        rows, columns = self.rows, self.columns = problem.sides(config.swap)
        is_outer = config.form == "outer"
        # Weights in panels come from memory one panel at a time, while a group of rows stays in the cache.
        self.columns_outer = bool(columns.panel) and not config.pack_b and is_outer and config.mr < config.mc
        self.packs_across = config.pack_a and rows.contiguous != "k" and is_outer
        # Rows are taken a group at a time. Transposing the results, or packing across, needs whole vectors of them.
        transposes = columns.var != problem.inner
        self.group = math.lcm(config.mr, problem.lanes) if transposes else config.mr
        if self.columns_outer or transposes or self.packs_across:
            self.group *= -(-min(_GROUP << self.columns_outer, config.mc) // self.group)
        extents = {"m": round_up(config.mc, self.group), "k": config.kc, "n": config.nc}
        lanes = {name: writer.lane(name, extents[name]) for name in ("mnk" if config.form == "inner" else "mkn")}
        self.m, self.n, self.k, self.vector = *map(lanes.__getitem__, "mnk"), writer.lane("lane", problem.lanes)
        blocks = ceildiv(rows.var.extent, config.mc), ceildiv(columns.var.extent, config.nc)
        counts = (problem.batch.extent, config.split_k, *blocks)
        self.task = Var("task", product(counts))
        places = zip(counts, unflatten(self.task, counts), strict=True)
        batch, self.split, row, column = (0 if n == 1 else writer.bind("block", n, index) for n, index in places)
        self.top, self.left = row * config.mc, column * config.nc
        self.height = minimum(config.mc, rows.var.extent - self.top)
        self.width = minimum(config.nc, columns.var.extent - self.left)
        self.rounds = maximum(ceildiv(problem.k_words, config.kc * config.split_k), 1)
        self.packer = Packer(problem, config, emitter, self.vector, batch)
        self.row_pitch = round_up(config.mr, problem.lanes)
        self.a = writer.scratch(problem.word_dtype, self.group // config.mr * self.row_pitch * self.packer.spaced)
        self.b = writer.scratch(problem.word_dtype, config.nc * self.packer.spaced)

    def output_tiles(self) -> Iterator[Point]:
        """Each group of rows, once for each block of K. The last finishes it while it is still in the cache."""
        places = {self.problem.batch: self.packer.batch, self.rows.var: self.top + self.m}
        point = Point({**places, self.columns.var: self.left + self.n})  # type: ignore[dict-item]
        self.writer.limit(self.n, self.width)
        self._limit_rows(0, self.height, self.m.extent)
        self.across_rounds = None if self.rounds == 1 else self.writer.stage(self.problem.sum_dtype, self.m, self.n)
        with self.writer.loop("round", 0, self.rounds) as number:
            self._start_round(number)
            with self.writer.steps("group", self.height, self.config.mc, self.group) as first:
                self.tile = first, minimum(self.group, self.height - first), self.group
                self._limit_rows(*self.tile)
                yield point

    def accumulators(self, tile: Point) -> list[Register]:
        return [self.across_rounds or self.writer.stage(self.problem.sum_dtype, self.m, self.n)]

    def epilogue(self, tile: Point, totals: Sequence[Value]) -> None:
        self._limit_rows(*self.tile)
        point = tile.inside({}, {x: (x.extent - 1 - tile.places[x],) for x in (self.rows.var, self.columns.var)})
        with self.writer.when(self.writer.mask([self.round + 1 - self.rounds])):
            if self.config.split_k == 1:
                finish(self.problem, self.emitter, totals[0], point)
            else:
                place = partial_sum(self.problem, self.config, self.emitter, point, self.split)
                self.writer.write(*place, totals[0], self.emitter.mask(point))

    def _limit_rows(self, first: Index, count: Index, most: Index) -> None:
        self.writer.limit(self.m, count, first, most)

    def _start_round(self, number: Index) -> None:
        config, packer, self.round = self.config, self.packer, number
        packer.start = (self.split * self.rounds + number) * config.kc
        packer.count = minimum(config.kc, self.problem.k_words - packer.start)
        self.writer.limit(self.k, packer.count)
        if config.pack_b and self.columns.contiguous == "k":
            packer.pack_transposing(self.b, self.left, self.width)
        elif config.pack_b:
            packer.pack_across(self.columns, self.b, self.left, self.width, config.nc, config.nr)

    def steps(self, tile: Point) -> Iterator[Step]:
        first, count, most = self.tile
        writer, config, packer, tall, row = self.writer, self.config, self.packer, self.config.mr, self.m - first
        if not config.pack_a:
            yield self._step(packer.load(self.rows, self.top + self.m, self.k), row)
            return
        if self.packs_across:
            packer.pack_across(self.rows, self.a, self.top + first, count, self.group, tall)
            place = (row // tall * packer.spaced + self.k) * self.row_pitch + row % tall
        elif self.columns_outer:
            with writer.steps("panel", count, most, tall) as panel:
                packer.pack_rows(self.a, panel, self.top + first + panel)
            place = row * packer.spaced + self.k
        else:  # each panel meets all the columns while it is in L1, and the next takes its room
            with writer.steps("panel", count, most, tall) as panel:
                self._limit_rows(first + panel, tall, tall)
                if config.form == "amx" and self.rows.contiguous == "across":  # AMX needs them transposed
                    writer.limit(self.k, round_up(packer.count, self.problem.lanes))
                    limits = within(self.rows.var, at := self.top + self.m) | packer.padding(self.k)
                    left: Value = writer.stage(packer.load(self.rows, at, self.k, limits), self.m, self.k)
                else:
                    packer.pack_rows(self.a, 0, self.top + first + panel)
                    left = writer.read(self.a, (row - panel) * packer.spaced + self.k, stable=False)
                yield self._step(left, row)
            return
        self._limit_rows(first, round_up(count, tall), most)
        yield self._step(writer.read(self.a, place, stable=False), row)

    def _step(self, left: Value, row: Index) -> Step:
        """`row` counts within the group."""
        writer, config, packer, packed = self.writer, self.config, self.packer, self.problem.packed
        size, wide, lanes = self.columns.var.extent, config.nr, self.problem.lanes
        if config.pack_b:
            right = writer.read(self.b, (self.n // wide * packer.spaced + self.k) * wide + self.n % wide, stable=False)
        else:
            padded = config.form == "inner" or (self.columns.panel or 1) % wide == 0 or size % wide == 0
            at = self.left + self.n
            right = packer.load(self.columns, at, self.k, None if padded else within(self.columns.var, at))
        bias = None
        if packer.is_biased:
            added = writer.fold("add", writer.compute("dot4", BIAS, left, writer.constant(0, DType.I32)), self.k)
            bias = writer.compute("neg", added)
        if config.form == "inner":
            packer.prefetch(self.columns, self.left + self.n, self.k + _AHEAD, far=True)
        elif config.form == "outer":
            self._prefetch_weights(row) if self.columns_outer else self._prefetch_operands()
        # A narrower last panel saves at most one of 24, beyond which it isn't worth its compile time.
        last = round_up(size % wide, lanes) if isinstance(size, int) else wide - lanes
        last *= estimate(size) < 24 * wide
        options = {
            "micro": MicroKernel(config.mr, wide, _UNROLL, self.columns_outer, last, config.form == "amx"),
            "packed": packed and (packed, DType.U8 if packer.is_biased else packed),
            "accumulates": writer.mask([self.round - 1]),
        }
        return Step(left, [right], (self.m, self.n, self.k), options, offset=bias)

    def _prefetch_operands(self) -> None:
        config, tall = self.config, self.config.mr
        if self.rows.contiguous == "k":  # each panel of columns fetches one or two of the next rows
            count = min(-(-tall * config.nr // config.nc), 2)
            for each in range(count):
                ahead = tall + (self.n // config.nr * count + each) % tall
                self.packer.prefetch(self.rows, self.top + self.m + ahead, self.k)
        for part in () if config.pack_b else range(0, config.nr, self.line):
            self.packer.prefetch(self.columns, self.left + self.n + part, self.k + min(config.kc, 128))

    def _prefetch_weights(self, row: Index) -> None:
        """Only the first panel of rows would wait for a panel of weights, so each fetches its share of the next."""
        writer, config, wide = self.writer, self.config, self.config.nr
        share = -(-(self.columns.panel or 1) // (self.group // config.mr))  # elements, for each step of K
        ends_round = writer.bind("ends", 2, minimum((self.n + wide) // maximum(self.width, 1), 1))
        is_last = (self.round + 1) // self.rounds
        # After a round's last panel comes the next round's first, or that of the next task.
        following = (1 - ends_round * (1 - is_last)) * (self.n // wide + 1)
        following = writer.bind("next", config.nc // wide + 2, following) * wide
        k = ends_round * ((1 - is_last) * config.kc - is_last * self.packer.start)
        for part in range(0, share, self.line):
            further = (row // config.mr * config.kc + self.k) * share + part
            self.packer.prefetch(self.columns, self.left + following, k, further)
