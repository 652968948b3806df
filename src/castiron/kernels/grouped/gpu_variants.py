"""The launches of a Grouped product on a GPU, and their variants by the number of rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from castiron.ir.dtype import DType
from castiron.ir.graph import Node
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, estimate, interval
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter
from castiron.kernels.gpu_parts import fits_32_bits, reading_first
from castiron.kernels.grouped.gpu import Product, Tiles, by_planes, deal_rows, dot_dtype
from castiron.kernels.grouped.operands import Operands
from castiron.kernels.grouped.routing import MOST_SEARCHED, Alone, Routing, Searching, Sorted, sort_rows
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job, Slot

_GENERAL = Tiles(16, 64, 32, 4, 2)


def _alone(node: Grouped, rows: int, tiles: Tiles, target: Target) -> Tiles:
    """Each of a multiprocessor's four schedulers gets only a few warps, and the busiest sets the time."""
    columns, rounds = rows * estimate(node.space[3]), estimate(node.depth) / tiles.depth

    def busiest(tiles: Tiles) -> float:
        each = tiles.columns // tiles.warps
        length = rounds if tiles.rows == 1 else math.ceil(rounds / tiles.rows)
        return math.ceil(columns * tiles.rows / each / (4 * target.processors)) * each * length

    whole = replace(tiles, rows=1, columns=16, warps=1)  # it waits for no other warp
    costs = {whole: 1.0, replace(tiles, rows=2, columns=32, warps=2, chains=2): 1.1}  # for each weight
    return min(costs, key=lambda each: costs[each] * busiest(each))


def _ladder(node: Grouped, target: Target, planes: bool) -> Iterator[tuple[Index | None, Routing, Tiles]]:
    """For rows up to each limit, how tasks find theirs and how large a tile is."""
    if planes:
        few, some, many = Tiles(8, 64, 256, 2, 3), Tiles(32, 128, 128, 4, 4), Tiles(64, 128, 128, 4, 3, 16)
        most = Tiles(128, 256, 128, 8, 3, 32) if "wgmma" in target.features else many
    else:
        depth = 128 // dot_dtype(node).size
        few, some, many = Tiles(16, 64, depth, 2, 4), Tiles(32, 64, depth, 4, 4), Tiles(64, 128, depth, 4, 3)
        most = Tiles(128, 128, depth, 8, 3) if dot_dtype(node).size == 2 else many
    for rows in (4, 8):
        yield rows, Alone(), _alone(node, rows, few, target)
    if planes:
        yield 16, Searching(16), Tiles(4, 32, 256, 2, 3, chains=2)
    for rows in (32, MOST_SEARCHED):
        yield rows, Searching(rows), few
    yield 24 * node.groups, Sorted(), some
    yield 128 * node.groups, Sorted(), many
    yield None, Sorted(), most


class _Variants:
    def __init__(self, job: Job, node: Grouped, name: str) -> None:
        self._job, self._node, self._name = job, node, name
        self.failures: list[tuple[Node, Failure]] = []
        self._narrow = fits_32_bits(job, node.numel, node.shape[0] * node.depth, margin=1 << 24)

    def operands(self, aligned: bool) -> Operands:
        return Operands(self._node, Emitter(self._job, Writer(), self.failures, aligned, gpu=True))

    def make(
        self, suffix: str, write: Callable[[Operands], Var], warps: int, when: tuple[Index, ...], usual: bool
    ) -> Variant:
        """The usual variant wants aligned memory, and counts in 32 bits if the example does."""
        operands = self.operands(usual)
        narrow = all(estimate(condition) >= 0 for condition in self._narrow) if usual else not self._narrow
        kernel = operands.writer.finish(self._name + suffix, write(operands), wide=not narrow, warps=warps)
        when = tuple(x for x in (*when, *self._narrow * narrow) if interval(x)[0] < 0)
        return Variant(kernel, kernel.sizes, when, likely=usual)

    def product(self, routing: Routing, tiles: Tiles, when: tuple[Index, ...], usual: bool) -> Variant:
        def write(operands: Operands) -> Var:
            planes = usual and by_planes(operands)
            return Product(operands, routing, tiles, planes, dealt=isinstance(routing, Sorted)).write()

        variant = self.make("", write, tiles.warps, when, usual)
        kernel = variant.kernel if self._job.in_place or isinstance(routing, Sorted) else reading_first(variant.kernel)
        # The blocks must be dealt out to an empty card. Beside an earlier kernel they would crowd where it left room.
        return replace(variant, kernel=replace(kernel, starts_early=False))


def build(job: Job, node: Grouped, target: Target, name: str) -> Routine:
    variants, rows = _Variants(job, node, name), node.shape[0]
    planes, (fewest, most) = by_planes(variants.operands(True)), interval(rows)
    products: list[Variant] = []
    passed = 0.0
    for limit, routing, tiles in _ladder(node, target, planes):
        when: tuple[Index, ...] = () if limit is None else (limit - rows,)
        if isinstance(routing, Sorted):
            when += (rows - MOST_SEARCHED - 1,)
        low, high = (most, most) if limit is None else interval(limit)
        if max(fewest, passed + 1) <= min(most, high):
            likely = not any(x.likely for x in products) and all(estimate(x) >= 0 for x in when)
            products.append(replace(variants.product(routing, tiles, when, usual=True), likely=likely))
        passed = max(passed, low)
    if fewest <= MOST_SEARCHED:
        products.append(variants.product(Searching(MOST_SEARCHED), _GENERAL, (MOST_SEARCHED - rows,), usual=False))
    if most <= MOST_SEARCHED:
        return Routine((tuple(products),), tuple(variants.failures))

    products.append(variants.product(Sorted(), _GENERAL, (), usual=False))
    launches: list[tuple[Variant, ...]] = [
        (replace(variants.make("_sort", sort_rows, 16, (), usual=False), likely=True),)
    ]
    temporaries = [Slot(DType.I32, (rows,), (1,)), Slot(DType.I32, (node.groups + 1,), (1,))]
    if planes:
        launches.append(tuple(variants.make("_deal", deal_rows, 4, (), usual) for usual in (True, False)))
        temporaries.append(Slot(DType.BF16, (rows // node.share, node.depth), (node.depth, 1)))
    return Routine((*launches, tuple(products)), tuple(variants.failures), tuple(temporaries))
