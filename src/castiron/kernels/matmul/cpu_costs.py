"""The configurations of a matmul on a CPU, and a model of their costs.

The kernel multiplies *rows*, whose elements are broadcast, by *columns*, which lie across the SIMD lanes. Either
operand may play either part. So a linear layer can pack its few activations and stream its weights where they lie.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from castiron.ir.dtype import DType
from castiron.ir.index import Var, round_up
from castiron.ir.kernel import AMX_K, AMX_ROWS
from castiron.ir.target import Target
from castiron.kernels.matmul.cpu_problem import Problem, Side

# The model's unit is one vector multiply-add. Its numbers are estimates for recent x86 cores, and no fit.
_STREAM, _COPY, _TRANSPOSE, _COPY_ACROSS, _GATHER = 3, 8, 10, 12, 30  # for moving one vector of an operand
_PACK_COLUMNS = {"across": _COPY, "k": _TRANSPOSE, None: _GATHER}
_AMX_STEP = 12  # for one word of K
_REVISIT = 7  # a vector of accumulators, for each block of K
_FOLD = 8  # a horizontal sum, for each lane
_UNEVEN = 0.04  # of a task: cores never run at quite one speed, which small tasks even out
_FORK = 10_000  # a parallel region
_LATENCY = 8.3  # multiply-adds that must be independent to keep two units of four cycles busy


@dataclass(frozen=True)
class CpuMatmulConfig:
    """In the terms of BLIS."""

    form: Literal["outer", "inner", "amx"]  # the micro-kernel: outer products, or inner ones with vectors along K
    mr: int  # the register tile
    nr: int
    mc: int = 0  # the block of a task, and how many words of K it takes at a time
    nc: int = 0
    kc: int = 0
    split_k: int = 1
    pack_a: bool = False  # the rows
    pack_b: bool = False  # the columns
    swap: bool = False  # the right operand gives the rows


Priced = Iterator[tuple[float, CpuMatmulConfig]]


def _step_cost(rows: int, vectors: int) -> float:
    """Of a micro-kernel, for one step of K."""
    return max(rows * vectors, 1.25 * (rows + vectors), _LATENCY) + 0.05 * rows + 0.15 * vectors


def priced_configs(problem: Problem, target: Target, sizes: Mapping[Var, int], may_split: bool) -> Priced:
    """If each logical variable has about the extent that `sizes` gives it."""
    for swap in (False,) if problem.right.panel else (False, True):
        search = _Search(problem, target, sizes, may_split, swap)
        for form in (search.outer, search.inner, search.amx):
            yield from form()


class _Search:
    def __init__(self, problem: Problem, target: Target, sizes: Mapping[Var, int], may_split: bool, swap: bool) -> None:
        self.problem, self.target, self.sizes, self.may_split, self.swap = problem, target, sizes, may_split, swap
        self.rows, self.columns = problem.sides(swap)
        self.height, self.width = sizes[self.rows.var], sizes[self.columns.var]
        self.k_words = -(-sizes[problem.term] // problem.per_word)
        fused = "fma" in target.features if problem.dtype.is_float else problem.per_word == 4
        self.registers = target.vector_registers - 1 - (not fused)  # less those for a broadcast and for a product

    def outer(self) -> Priced:
        lanes, rows, columns, height = self.problem.lanes, self.rows, self.columns, self.height
        is_far = (rows.step or 0) > 64  # then each step of K is on another line, and soon on another page
        pack_a = rows.step is None or (is_far and height > 8 and self.width > 2 * lanes)
        row_cost = {"k": _COPY, "across": _COPY_ACROSS, None: _GATHER}[rows.contiguous] if pack_a else _STREAM
        row_cost += _GATHER * (not pack_a and is_far)
        narrow = columns.step is not None and columns.step <= 4 * lanes and columns.var.extent % lanes == 0
        is_across = columns.contiguous == "across" and not columns.panel
        few = is_across and height <= 8  # one panel of rows, so that each column is read once
        for vectors in range(1, 5):
            in_panels = columns.panel is not None and columns.panel % (vectors * lanes) == 0
            if columns.panel and columns.panel % lanes == 0 and not in_panels:
                continue  # packing them again gains nothing
            pack_b = not (in_panels or few or (is_across and narrow))
            # Rows that aren't packed each take a general register.
            most = min(self.registers // vectors - 1, 12 if pack_a else 8, height)
            least = max(most - 2, 1) if isinstance(rows.var.extent, int) else most  # a guess at a size divides nothing
            count = min(range(least, most + 1), key=lambda n: round_up(height, n) / n * _step_cost(n, vectors))
            config = CpuMatmulConfig("outer", count, vectors * lanes, pack_a=pack_a, pack_b=pack_b)
            column_cost = _PACK_COLUMNS[columns.contiguous] if pack_b else _STREAM
            streams = 8 if few and not narrow else None  # columns that lie far apart are that many long streams
            yield from self._blocks(config, _step_cost(count, vectors), row_cost, column_cost, _REVISIT, streams)

    def inner(self) -> Priced:
        """For a few rows. Both operands are read along K as they are."""
        lanes, height = self.problem.lanes, self.height
        if height <= min(self.width, 2 * lanes):
            count = -(-height // -(-height // 4))
            across = min(self.registers // (count + 1) if count > 1 else 8, 8, self.width)
            sides = (count, self.rows), (across, self.columns)
            loads = sum(n * (side.contiguous != "k") * _GATHER for n, side in sides)
            step = (_step_cost(count, across) + loads) / lanes * round_up(self.k_words, lanes) / self.k_words
            yield from self._blocks(CpuMatmulConfig("inner", count, across), step, 0.1, _STREAM, _FOLD * lanes, 2048)

    def amx(self) -> Priced:
        """Intel's matrix unit takes its rows along K and its columns across it."""
        if "amx" in self.target.features and self.problem.packed in (DType.I8, DType.BF16):
            config = CpuMatmulConfig("amx", AMX_ROWS, AMX_ROWS, pack_a=True, pack_b=True)
            row_cost = {"k": _COPY, "across": _TRANSPOSE, None: _GATHER}[self.rows.contiguous]
            step = _AMX_STEP * round_up(self.k_words, AMX_K) / self.k_words
            yield from self._blocks(config, step, row_cost, _PACK_COLUMNS[self.columns.contiguous], _REVISIT, None)

    def _blocks(
        self, config: CpuMatmulConfig, step: float, row_cost: float, column_cost: float, revisit: int, kc: int | None
    ) -> Priced:
        """The best `mc` for each `nc`. `step` is a register tile's cost for a word. With a `kc`, nothing is cached."""
        problem, cores, lanes, mr, nr = self.problem, self.target.processors, self.problem.lanes, config.mr, config.nr
        height, width, is_amx = self.height, self.width, config.form == "amx"
        unit = lanes if config.form == "inner" else problem.run
        transposes = self.columns.var != problem.inner
        room = self.target.l2_bytes * 3 // 4 // problem.dtype.size
        room //= 2 if self.columns.panel and not config.pack_b else 1  # the next block is on its way in

        def cost(mc: int, nc: int, size_k: int, rounds: int, splits: int) -> float:
            tall, wide = min(mc, height), min(nc, width)
            tiles = round_up(tall, mr) / mr * round_up(wide, min(nr, lanes)) / nr * (1.03 if wide % nr else 1)
            task = size_k * (tiles * step + (tall * row_cost + round_up(wide, lanes) * column_cost) / lanes)
            task += tall * round_up(wide, lanes) / lanes * (rounds * revisit + 5 * transposes + 8 * (splits > 1)) + 200
            tasks = self.sizes[problem.batch] * splits * -(-height // mc) * -(-width // nc)
            return task * (-(-tasks // cores) + _UNEVEN * (tasks > 1)) + _FORK * ((tasks > 1) + (splits > 1))

        for splits in (1, 2 * cores) if self.may_split and self.k_words >= 512 * cores else (1,):
            size_k = -(-self.k_words // splits)
            for nc in self._lengths(self.columns, math.lcm(nr, lanes), 4096 if kc else 512):
                # A panel of rows should stay in L1. For AMX that only matters if it meets a second panel of columns.
                usual = 768 if not is_amx else 384 if nc > AMX_ROWS else 2048
                rounds = -(-size_k // (max(min(kc or min(room // nc, usual), problem.longest) // unit, 1) * unit))
                heights = self._lengths(self.rows, lanes if transposes and not is_amx else mr, max(4 * room // nc, 48))
                least, mc = min(((cost(mc, nc, size_k, rounds, splits), mc) for mc in heights), key=lambda x: x[0])
                block_k = round_up(-(-size_k // rounds), unit)
                yield least, replace(config, mc=mc, nc=nc, kc=block_k, split_k=splits, swap=self.swap)

    def _lengths(self, side: Side, unit: int, longest: int) -> list[int]:
        """Lengths of blocks that share a side out evenly."""
        size, cores = self.sizes[side.var], self.target.processors
        least = -(-size // longest)
        counts = {
            least,
            *(round_up(least, cores) * times for times in (1, 2, 3, 4, 6, 8)),
            *(least << n for n in range(6)),
        }
        shortest = 1 if isinstance(side.var.extent, int) else min(size, 128)  # a symbolic size may grow much larger
        return sorted({round_up(max(-(-size // count), shortest), unit) for count in counts}, reverse=True)
