"""Chooses how a CPU computes a product: which operand goes in vectors, what is packed, and the size of every block.

The kernel multiplies *rows*, whose elements are broadcast, by *columns*, which lie across the lanes. Either operand may
play either part. So a linear layer can pack its few activations and stream its weights from where they are.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from castiron.ir.index import Var
from castiron.ir.kernel import TILE, TILE_DEPTH
from castiron.ir.target import Target
from castiron.kernels.matmul.cpu_problem import Problem, Side

# Costs are in units of one vector multiply-add. These are for moving one vector's worth of an operand.
_STREAM, _COPY, _TRANSPOSE, _COPY_ACROSS, _GATHER = 3, 8, 10, 12, 30
_PACK_COLUMNS = {"across": _COPY, "depth": _TRANSPOSE, None: _GATHER}
_TILES = 12  # AMX, for one word of the depth
_REVISIT = 7  # a vector of sums, for each block of the depth
_FOLD = 8
_UNEVEN = 0.04
_FORK = 10_000  # a parallel region
_LATENCY = 8.3  # multiply-adds that must be independent to keep the units busy


@dataclass(frozen=True)
class Plan:
    rows: Side
    columns: Side
    dots: bool  # lanes run along the depth instead, and each sum ends with a fold
    pack_rows: bool
    pack_columns: bool
    tile: tuple[int, int]  # the rows and columns whose sums stay in registers
    block: tuple[int, int, int]  # the rows and columns of a task, and how much of the depth it takes at a time
    splits: int  # tasks that share the depth
    amx: bool = False
    why: str = ""

    @property
    def columns_first(self) -> bool:
        """Weights in panels come from memory one panel at a time, while a group of rows stays in the cache."""
        return bool(self.columns.panel) and not self.pack_columns and not self.dots and self.tile[0] < self.block[0]

    def __str__(self) -> str:
        form = "AMX products" if self.amx else "dot products" if self.dots else "outer products"
        packed = " and ".join(["rows"] * self.pack_rows + ["columns"] * self.pack_columns) or "nothing"
        blocks = "x".join(map(str, self.block))
        return f"{form} in {self.tile[0]}x{self.tile[1]} tiles, blocks of {blocks}, {packed} packed"


def _up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def choose(problem: Problem, target: Target, sizes: dict[Var, int], may_split: bool) -> Plan:
    """The cheapest plan, if each logical variable has about the extent that `sizes` gives it."""
    search = _Search(problem, target, sizes, may_split)
    orders = [(problem.left, problem.right), (problem.right, problem.left)][: 1 if problem.right.panel else 2]
    forms = search.outer, search.dots, search.amx
    found = (plan for rows, columns in orders for form in forms for plan in form(rows, columns))
    (least, best), *others = sorted(found, key=lambda priced: priced[0])
    why = [f"{best}: the cheapest of {len(others) + 1} plans in the cost model"]
    why += [f"{plan}: {cost / least - 1:.1%} dearer" for cost, plan in others[:2]]
    return replace(best, why="\n".join(why))


class _Search:
    def __init__(self, problem: Problem, target: Target, sizes: dict[Var, int], may_split: bool) -> None:
        self.problem, self.target, self.sizes, self.may_split = problem, target, sizes, may_split
        self.depth = -(-sizes[problem.term] // problem.per_word)
        self.registers = 32 if target.features & {"avx512", "neon"} else 16
        fused = "fma" in target.features if problem.dtype.is_float else problem.per_word == 4
        self.registers -= not fused
        self.extra = int(problem.per_word == 4)  # the row of dot products that corrects for making others unsigned

    def outer(self, rows: Side, columns: Side) -> Iterator[tuple[float, Plan]]:
        """Plans that add up outer products: a broadcast element of each row times a few vectors of columns."""
        lanes, height, width = self.problem.lanes, self.sizes[rows.var], self.sizes[columns.var]
        pack_rows = rows.step is None or (rows.step > 64 and height > 8 and width > 2 * lanes)
        row_cost = {"depth": _COPY, "across": _COPY_ACROSS, None: _GATHER}[rows.runs] if pack_rows else _STREAM
        row_cost += _GATHER * (not pack_rows and (rows.step or 0) > 64)
        narrow = columns.step is not None and columns.step <= 4 * lanes and columns.var.extent % lanes == 0
        for vectors in range(1, 5):
            in_panels = columns.panel is not None and columns.panel % (vectors * lanes) == 0
            if columns.panel and columns.panel % lanes == 0 and not in_panels:
                continue  # packing them again gains nothing
            few = columns.runs == "across" and height <= 8 and not columns.panel
            pack_columns = not (in_panels or few or (columns.runs == "across" and narrow and not columns.panel))
            column_cost = _PACK_COLUMNS[columns.runs] if pack_columns else _STREAM
            most = min((self.registers - 1) // vectors - 1, 12 if pack_rows else 8, height)
            least = max(most - 2, 1) if isinstance(rows.var.extent, int) else most  # a guess at a size divides nothing
            count = min(range(least, most + 1), key=lambda n: _up(height, n) / n * _round(n, vectors))
            plan = Plan(rows, columns, False, pack_rows, pack_columns, (count, vectors * lanes), (0, 0, 0), 1)
            # Columns that lie far apart are read a few at a time, as that many long streams.
            streams = 8 if few and not narrow else None
            yield from self._blocks(plan, _round(count, vectors), row_cost, column_cost, _REVISIT, streams)

    def dots(self, rows: Side, columns: Side) -> Iterator[tuple[float, Plan]]:
        """Plans for a few rows, which read both operands along the depth as they are."""
        lanes, height, width = self.problem.lanes, self.sizes[rows.var], self.sizes[columns.var]
        if height <= min(width, 2 * lanes):
            count = -(-height // -(-height // 4))
            across = min(8 if count + self.extra == 1 else (self.registers - 1) // (count + 1 + self.extra), 8, width)
            loads = sum(n * (side.runs != "depth") * _GATHER for n, side in ((count, rows), (across, columns)))
            plan = Plan(rows, columns, True, False, False, (count, across), (0, 0, 0), 1)
            step = (_round(count, across) + loads) / lanes * _up(self.depth, lanes) / self.depth
            yield from self._blocks(plan, step, 0.1, _STREAM, _FOLD * lanes, 2048)

    def amx(self, rows: Side, columns: Side) -> Iterator[tuple[float, Plan]]:
        """Plans for Intel's matrix unit, which takes its rows along the depth and its columns across it."""
        if "amx" in self.target.features and self.problem.op in ("dot4", "dot2_bf16"):
            plan = Plan(rows, columns, False, True, True, (TILE, TILE), (0, 0, 0), 1, amx=True)
            row_cost = {"depth": _COPY, "across": _TRANSPOSE, None: _GATHER}[rows.runs]
            step = _TILES * _up(self.depth, TILE_DEPTH) / self.depth
            yield from self._blocks(plan, step, row_cost, _PACK_COLUMNS[columns.runs], _REVISIT, None)

    def _blocks(
        self, plan: Plan, step: float, row_cost: float, column_cost: float, revisit: int, deepest: int | None
    ) -> Iterator[tuple[float, Plan]]:
        """`step` is the cost of a tile for one step of the depth. Blocks that have a `deepest` needn't fit a cache."""
        problem, cores, lanes = self.problem, self.target.processors, self.problem.lanes
        height, width, batch = (self.sizes[var] for var in (plan.rows.var, plan.columns.var, problem.batch))
        tile_rows, tile_columns = plan.tile
        unit = lanes if plan.dots else problem.stretch
        transposed = plan.columns.var != problem.inner
        room = self.target.l2_bytes * 3 // 4 // problem.dtype.size
        room //= 2 if plan.columns.panel and not plan.pack_columns else 1  # the next block is on its way in
        best: tuple[float, tuple[int, int, int], int] = (math.inf, (0, 0, 0), 0)
        for splits in (1, 2 * cores) if self.may_split and self.depth >= 512 * cores else (1,):
            depth = -(-self.depth // splits)
            for across in self._lengths(plan.columns, math.lcm(tile_columns, lanes), 4096 if deepest else 512):
                # AMX is so fast that rows which meet a second panel of columns must still be in the first cache.
                usual = 768 if not plan.amx else 384 if across > TILE else 2048
                limit = max(min(deepest or min(room // across, usual), problem.longest) // unit, 1) * unit
                rounds = -(-depth // limit)
                for down in self._lengths(
                    plan.rows, lanes if transposed and not plan.amx else tile_rows, max(4 * room // across, 48)
                ):
                    tall, wide = min(down, height), min(across, width)
                    tiles = _up(tall, tile_rows) / tile_rows * _up(wide, min(tile_columns, lanes)) / tile_columns
                    tiles *= 1.03 if wide % tile_columns else 1
                    cost = depth * (tiles * step + (tall * row_cost + _up(wide, lanes) * column_cost) / lanes)
                    cost += (
                        tall * _up(wide, lanes) / lanes * (rounds * revisit + 5 * transposed + 8 * (splits > 1)) + 200
                    )
                    tasks = batch * splits * -(-height // down) * -(-width // across)
                    # Cores never run at quite one speed, which small tasks even out.
                    cost = cost * (-(-tasks // cores) + _UNEVEN * (tasks > 1)) + _FORK * ((tasks > 1) + (splits > 1))
                    if cost < best[0]:
                        best = cost, (down, across, _up(-(-depth // rounds), unit)), splits
        yield best[0], replace(plan, block=best[1], splits=best[2])

    def _lengths(self, side: Side, unit: int, longest: int) -> list[int]:
        """Lengths of blocks that share a side out evenly."""
        size, cores = self.sizes[side.var], self.target.processors
        least = -(-size // longest)
        counts = {least, *(_up(least, cores) * times for times in (1, 2, 3, 4, 6, 8)), *(least << n for n in range(6))}
        # A size that isn't known may turn out much larger than it has been.
        shortest = 1 if isinstance(side.var.extent, int) else min(size, 128)
        return sorted({_up(max(-(-size // count), shortest), unit) for count in counts}, reverse=True)


def _round(rows: int, vectors: int) -> float:
    """The cost of one round of the innermost loop."""
    return max(rows * vectors, 1.25 * (rows + vectors), _LATENCY) + 0.05 * rows + 0.15 * vectors
