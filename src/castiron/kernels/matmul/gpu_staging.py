"""How a GPU stages a matmul: a thread block keeps one output tile in registers, and Triton pipelines its reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.builder import bind_axes
from castiron.ir.graph import Contract
from castiron.ir.index import Atom, Index, Var, ceildiv, estimate, leaves, minimum, product, substitute, tighten
from castiron.ir.kernel import Mask, Register, Value
from castiron.ir.layout import Shape
from castiron.ir.matmul import Matmul, MatmulConfig, Side
from castiron.ir.scalar import Guard, Holds
from castiron.ir.target import Target
from castiron.kernels.column_sums import ColumnSums, partials_of
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.contraction import Contraction, memory_steps, sort_axes, summands
from castiron.kernels.matmul.operands import Operand, dot_dtype, load_operand, operands_of
from castiron.kernels.matmul.program import Staging, Step
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member


def contraction_of(anchor: Member) -> Contraction:
    """With its sum in the order of the left operand's memory."""
    node = anchor.node
    assert isinstance(node, Contract)
    return sort_axes(node, anchor.order, memory_steps(node.left, node.space))


def _logical(name: str, extent: Index) -> Index:
    return 0 if extent == 1 else Var(name, extent)


def _tile_order(number: Index, down: Index, across: Index, row_bytes: int, column_bytes: int, cache: int) -> Shape:
    """Grouped ordering (swizzling): blocks that run together share operands, and those stay in a quarter of L2."""
    if estimate(across) * column_bytes > cache // 4:
        if estimate(down) * row_bytes <= cache // 4:
            return number % down, number // down
        for band in (8, 12, 6, 10, 7, 9, 5, 4):
            if down % band == 0:
                return number // (band * across) * band + number % band, number // band % across
            if across % band == 0:
                return number // band % down, number // (band * down) * band + number % band
    return number // across, number % across


class GpuStaging(Staging[Point]):
    """`anchors` are one matmul, or the two of a dual one."""

    def __init__(self, emitter: Emitter, anchors: Sequence[Member], config: MatmulConfig, target: Target) -> None:
        self._emitter, self.writer = emitter, emitter.writer
        self._config, self._origin, self._target = config, Point(emitter.case.scaled), target
        self._contraction = contraction_of(anchors[0])
        self._nodes = [self._contraction.node, *(contraction_of(anchor).node for anchor in anchors[1:])]
        self._operands = operands_of(summands(self._nodes[0])[0])
        self._parts = self._parts_in_turns()
        # A thread has a few rows of a tensor core's tile, so sums down columns need few shuffles if it is transposed.
        extents = {"m": config.block_m, "k": config.block_k, "n": config.block_n // len(anchors)}
        lanes = {name: self.writer.lane(name, extents[name]) for name in ("mkn" if self._parts == 0 else "nkm")}
        m, self._k, n = (lanes[name] for name in "mkn")
        self._lanes, self._logical = (m, n), tuple(map(_logical, "BMN", self._contraction.sizes))
        self.sides: list[Side] = []  # where the lanes stand, for TMA descriptors
        batch, rows, columns, _ = self._sizes = tuple(map(self._origin.place, self._contraction.sizes))
        self._counts = ceildiv(rows, m.extent), ceildiv(columns, n.extent)
        self._tiles, self._blocks = batch * product(self._counts), config.persistent * target.processors
        self._sums: ColumnSums | None = None
        tasks = minimum(self._tiles, self._blocks) if config.persistent else self._tiles
        self.task = Var("task", self._parts * self._counts[1] if self._parts != 0 else tasks)

    def _parts_in_turns(self) -> Index:
        """How many parts the sums down columns have, if a block is to add up several tiles for each."""
        return next((self._origin.place(node.parts) for node in partials_of(self._emitter)), 0)

    def output_tiles(self) -> Iterator[Point]:
        if self._parts != 0:
            yield from self._tiles_of_a_part()
        elif self.task.extent == self._tiles:
            yield self._tile(self.task)
        else:
            yield from self._tiles_in_turns()

    def _tiles_in_turns(self) -> Iterator[Point]:
        """In a persistent kernel."""
        writer, task, tiles, blocks = self.writer, self.task, self._tiles, self._blocks
        with writer.loop("turn", 0, ceildiv(tiles - task, blocks), ceildiv(tiles, blocks)) as turn:
            yield self._tile(writer.bind("number", tiles, turn * blocks + task))

    def _tiles_of_a_part(self) -> Iterator[Point]:
        """Where the epilogue sums down columns, a block keeps to its columns and takes turns at the rows."""
        (down, across), parts = self._counts, self._parts
        part, columns = self.task // across, self._along(1, self._origin, self.task % across)
        self._sums = ColumnSums(self._emitter, *self._lanes, folds_tiles=True)
        turns = 1 if parts == down else ceildiv(down - part, parts)
        with self.writer.loop("turn", 0, turns, ceildiv(down, parts)) as turn:
            yield self._along(0, columns, turn * parts + part)
        self._sums.store_columns(part, self._logical[2], columns)

    def _tile(self, number: Index) -> Point:
        b, size_k, counts = self._logical[0], self._sizes[3], self._counts
        left, right = (
            estimate(size_k * x.extent) * y.core.dtype.size for x, y in zip(self._lanes, self._operands, strict=True)
        )
        tile = _tile_order(number % product(counts), *counts, left, right * len(self._nodes), self._target.llc_bytes)
        point = self._origin.inside({b: number // product(counts)} if isinstance(b, Var) else {})
        return self._along(1, self._along(0, point, tile[0]), tile[1])

    def _along(self, side: int, point: Point, which: Index) -> Point:
        """The point at a tile of the rows, for side 0, or of the columns."""
        var, size, lane, count = self._logical[1 + side], self._sizes[1 + side], self._lanes[side], self._counts[side]
        if not isinstance(var, Var):
            return point
        start = 0 if count == 1 else self.writer.bind("tile", count, which) * lane.extent
        self.sides.append(Side(lane, start, size))
        return point.inside({var: start + lane}, {var: (size - 1 - start - lane,)})

    def accumulators(self, tile: Point) -> list[Register]:
        return [self.writer.declare(self.writer.constant(0, node.dtype), self._lanes) for node in self._nodes]

    def steps(self, tile: Point) -> Iterator[Step]:
        node, *partners = self._nodes
        for term in summands(node):
            yield from self._steps_of(replace(self._contraction, node=term), partners, tile)

    def _rounds(self, contraction: Contraction) -> tuple[Index, Index, Index]:
        """K as outer by inner, and the blocks of the inner. One stays within the last axis, unless that is shorter."""
        extents = contraction.extents(contraction.summed)
        nested = len(extents) > 1 and estimate(extents[-1]) >= self._config.block_k
        outer, inner = (product(extents[:-1]), extents[-1]) if nested else (1, product(extents))
        return outer, inner, ceildiv(self._origin.place(inner), self._config.block_k)

    def _steps_of(self, contraction: Contraction, partners: Sequence[Contract], tile: Point) -> Iterator[Step]:
        writer, node, lane, config = self.writer, contraction.node, self._k, self._config
        (outer, inner, rounds), (first, second) = self._rounds(contraction), operands_of(node)
        j, k = _logical("J", outer), Var("K", inner)
        position = contraction.position(*self._logical, j * inner + k)  # type: ignore[call-arg]
        for right, chosen in _pieces(writer, second, tile, bind_axes(node.space, position)):
            with writer.when(chosen), writer.loop("step", 0, tile.place(outer) * rounds, stages=config.stages) as step:
                start = (step if outer == 1 else step % rounds) * config.block_k
                self.sides.append(Side(lane, start, tile.place(inner)))
                here = tile.inside({k: start + lane} | ({j: step // rounds} if isinstance(j, Var) else {}))
                here = replace(here, bounds=(inner - 1 - k,))
                operands = (node, first), (node, right), *((x, operands_of(x)[1]) for x in partners)
                values, scales = zip(
                    *(load_operand(self._emitter, *x, position, here, lane) for x in operands), strict=True
                )
                dtype = dot_dtype(values[0].dtype, values[1].dtype, node.dtype)
                assert dtype is not None, "an integer matmul that no Dot takes is a Reduce"
                left, *rights = (writer.cast(value, dtype) if dtype is node.dtype else value for value in values)
                options = {"exact": not isinstance(node, Matmul) or node.exact}
                factors = [[x for x in (scales[0], scale) if x is not None] for scale in scales[1:]]
                yield Step(left, rights, (*self._lanes, lane), options, factors)

    def epilogue(self, tile: Point, totals: Sequence[Value]) -> None:
        for var, lane in zip(self._logical[1:], self._lanes, strict=True):
            if not isinstance(var, Var):  # the tile only repeats one row or column
                totals = [self.writer.fold("max", total, lane) for total in totals]
        position = self._contraction.position(*self._logical)[: len(self._nodes[0].shape)]
        epilogue = self._emitter.epilogue(position, totals[0], tile, *totals[1:])
        self._emitter.store(epilogue)
        if self._sums:
            rows = [var for var in self._logical[1:2] if isinstance(var, Var)]
            self._sums.add((epilogue.values, self.writer.test(self._emitter.mask(tile, rows))))


def _pieces(
    writer: Writer, operand: Operand, point: Point, axes: Mapping[Atom, Index]
) -> Iterator[tuple[Operand, Mask]]:
    """Where the operand is several matrices side by side and no tile straddles two, each gets a loop of its own."""
    passed: list[Index] = []
    while isinstance(core := operand.core, Guard) and isinstance(core.condition, Holds):
        logical = substitute(core.condition.index, axes)
        bound = tighten(point.place(logical))
        if writer.lanes_of(bound) or any(isinstance(x, Var) and x not in point.places for x in leaves(logical)):
            break
        yield replace(operand, core=core.then), writer.mask([*passed, bound])
        operand = replace(operand, core=core.otherwise)
        passed.append(-1 - bound)
    yield operand, writer.mask(passed)
