"""How a GPU stages a matmul: a thread block keeps one output tile in registers, and Triton pipelines its reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.builder import bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract
from castiron.ir.index import Atom, Index, Var, ceildiv, estimate, leaves, minimum, product, substitute, tighten
from castiron.ir.kernel import Mask, Register, Value
from castiron.ir.layout import Shape
from castiron.ir.matmul import Matmul, MatmulConfig, Side
from castiron.ir.scalar import Guard, Holds
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.contraction import Contraction, memory_steps, sort_axes
from castiron.kernels.matmul.operands import Operand, dot_dtype, operands_of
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
        self._operands = operands_of(self._nodes[0])
        extents = config.block_m, config.block_k, config.block_n // len(anchors)
        m, self._k, n = map(self.writer.lane, "mkn", extents)
        self._lanes, self._logical = (m, n), tuple(map(_logical, "BMN", self._contraction.sizes))
        self.sides: list[Side] = []  # where the lanes stand, for TMA descriptors
        batch, rows, columns, _ = self._sizes = tuple(map(self._origin.place, self._contraction.sizes))
        self._counts = ceildiv(rows, m.extent), ceildiv(columns, n.extent)
        self._tiles, self._blocks = batch * product(self._counts), config.persistent * target.processors
        self.task = Var("task", minimum(self._tiles, self._blocks) if config.persistent else self._tiles)

    def output_tiles(self) -> Iterator[Point]:
        writer, task, tiles, blocks = self.writer, self.task, self._tiles, self._blocks
        if task.extent == tiles:
            yield self._tile(task)
            return
        with writer.loop("turn", 0, ceildiv(tiles - task, blocks), ceildiv(tiles, blocks)) as turn:  # persistent
            yield self._tile(writer.bind("number", tiles, turn * blocks + task))

    def _tile(self, number: Index) -> Point:
        (b, *logical), (_, *sizes, size_k), counts = self._logical, self._sizes, self._counts
        left, right = (
            estimate(size_k * x.extent) * y.core.dtype.size for x, y in zip(self._lanes, self._operands, strict=True)
        )
        tile = _tile_order(number % product(counts), *counts, left, right * len(self._nodes), self._target.llc_bytes)
        point = self._origin.inside({b: number // product(counts)} if isinstance(b, Var) else {})
        for var, size, lane, count, which in zip(logical, sizes, self._lanes, counts, tile, strict=True):
            if isinstance(var, Var):
                start = 0 if count == 1 else self.writer.bind("tile", count, which) * lane.extent
                point = point.inside({var: start + lane}, {var: (size - 1 - start - lane,)})
                self.sides.append(Side(lane, start, size))
        return point

    def accumulators(self, tile: Point) -> list[Register]:
        return [self.writer.declare(self.writer.constant(0, node.dtype), self._lanes) for node in self._nodes]

    def steps(self, tile: Point) -> Iterator[Step]:
        writer, (node, *partners), lane, config = self.writer, self._nodes, self._k, self._config
        # A block of K stays within its innermost axis, unless that is too short to fill one.
        extents = self._contraction.extents(self._contraction.summed)
        nested = len(extents) > 1 and estimate(extents[-1]) >= config.block_k
        outer, inner = (product(extents[:-1]), extents[-1]) if nested else (1, product(extents))
        j, k, rounds = _logical("J", outer), Var("K", inner), ceildiv(tile.place(inner), config.block_k)
        position = self._contraction.position(*self._logical, j * inner + k)  # type: ignore[call-arg]
        for right, chosen in _pieces(writer, self._operands[1], tile, bind_axes(node.space, position)):
            with writer.when(chosen), writer.loop("step", 0, tile.place(outer) * rounds, stages=config.stages) as step:
                start = (step % rounds if nested else step) * config.block_k
                self.sides.append(Side(lane, start, tile.place(inner)))
                here = tile.inside({k: start + lane} | ({j: step // rounds} if isinstance(j, Var) else {}))
                here = replace(here, bounds=(inner - 1 - k,))
                operands = (node, self._operands[0]), (node, right), *((x, operands_of(x)[1]) for x in partners)
                values, scales = zip(*(_load(self._emitter, *x, position, here, lane) for x in operands), strict=True)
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
        self._emitter.finish(position, totals[0], tile, *totals[1:])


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


def _load(
    emitter: Emitter, node: Contract, operand: Operand, position: Shape, point: Point, k_lane: Var
) -> tuple[Value, Value | None]:
    """A tile that is zero outside the operand's bounds, and a scale that is the same along the tile's K."""
    writer, axes = emitter.writer, bind_axes(node.space, position)
    point = replace(point, bounds=(*point.bounds, *(substitute(bound, axes) for bound in operand.bounds)))
    value = emitter.scalar(node, operand.core, position, point)
    scale = None if operand.scale is None else emitter.scalar(node, operand.scale, position, point)
    zeroed = operand.is_load
    if scale is not None and k_lane in writer.lanes_of(scale):
        value, scale, zeroed = writer.compute("mul", writer.cast(value, DType.F32), scale), None, False
    return value if zeroed else writer.where(emitter.mask(point, ()), value), scale
