"""A Contract on a GPU: each task sums one tile of the result, and finishes it while it is still in registers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.ir.builder import bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract
from castiron.ir.index import Atom, Index, Var, ceildiv, estimate, leaves, minimum, product, substitute, tighten
from castiron.ir.kernel import Dot, Kernel, Mask, Register, Value
from castiron.ir.layout import Shape
from castiron.ir.matmul import Matmul, MatmulConfig, Side
from castiron.ir.scalar import Guard, Holds
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.gpu_parts import spread
from castiron.kernels.matmul.contraction import Contraction, memory_steps, sort_axes
from castiron.kernels.matmul.operands import Operand, dot_dtype, operands_of
from castiron.kernels.matmul.tma import with_tma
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
    """Which tile a task takes. Tasks that run together share operands, and what is read again stays in the cache."""
    if estimate(across) * column_bytes > cache // 4:
        if estimate(down) * row_bytes <= cache // 4:
            return number % down, number // down
        for band in (8, 12, 6, 10, 7, 9, 5, 4):
            if down % band == 0:
                return number // (band * across) * band + number % band, number // band % across
            if across % band == 0:
                return number // band % down, number // (band * down) * band + number % band
    return number // across, number % across


class ProductKernel:
    """`anchors` are one product or a pair. `origin` may rename sizes. The emitter's writer is empty."""

    def __init__(
        self, emitter: Emitter, anchors: Sequence[Member], tiling: MatmulConfig, origin: Point, target: Target
    ) -> None:
        self._emitter, self._writer = emitter, emitter.writer
        tiling = replace(tiling, block_n=tiling.block_n // len(anchors))
        self._tiling, self._origin, self._target = tiling, origin, target
        self._contraction = contraction_of(anchors[0])
        self._node = self._contraction.node
        self._operands = operands_of(self._node)
        self._partners = [contraction_of(anchor).node for anchor in anchors[1:]]
        rows, self._depth_lane, columns = map(
            self._writer.lane, "mkn", (tiling.block_m, tiling.block_k, tiling.block_n)
        )
        self._lanes = rows, columns
        self._sides: list[Side] = []

    def build(self, name: str, wide: bool) -> Kernel:
        tiling, writer, target = self._tiling, self._writer, self._target
        batch, rows, columns, _ = map(self._origin.place, self._contraction.sizes)
        counts = ceildiv(rows, tiling.block_m), ceildiv(columns, tiling.block_n)
        tiles = batch * product(counts)
        task = Var("task", minimum(tiles, tiling.persistent * target.processors) if tiling.persistent else tiles)
        if task.extent == tiles:
            self._write_tile(task, counts)
        else:
            stride = tiling.persistent * target.processors
            with writer.loop("turn", 0, ceildiv(tiles - task, stride), ceildiv(tiles, stride)) as turn:
                self._write_tile(writer.bind("number", tiles, turn * stride + task), counts)
        kernel = writer.finish(name, task, wide=wide, warps=tiling.warps)
        return (
            with_tma(kernel, self._sides, writes=tiling.persistent == 1) if tiling.persistent and not wide else kernel
        )

    def _write_tile(self, number: Index, counts: tuple[Index, Index]) -> None:
        writer, sizes = self._writer, self._contraction.sizes
        _, rows, columns, depth = map(self._origin.place, sizes)
        strips = [
            estimate(depth * x.extent) * y.core.dtype.size for x, y in zip(self._lanes, self._operands, strict=True)
        ]
        strips[1] *= 1 + len(self._partners)
        tile = _tile_order(number % product(counts), *counts, strips[0], strips[1], self._target.llc_bytes)
        b, m, n = map(_logical, "BMN", sizes)
        point = self._origin.inside({b: number // product(counts)} if isinstance(b, Var) else {})
        for var, size, lane, count, which in zip((m, n), (rows, columns), self._lanes, counts, tile, strict=True):
            if isinstance(var, Var):
                start = 0 if count == 1 else writer.bind("tile", count, which) * lane.extent
                point = point.inside({var: start + lane}, {var: (size - 1 - start - lane,)})
                self._sides.append(Side(lane, start, size))
        results = self._sums(b, m, n, point)
        for var, lane in zip((m, n), self._lanes, strict=True):
            if not isinstance(var, Var):  # the tile only repeats one row or column
                results = [writer.fold("max", result, lane) for result in results]
        position = self._contraction.position(b, m, n)[: len(self._node.shape)]
        self._emitter.finish(position, results[0], point, *results[1:])

    def _sums(self, b: Index, m: Index, n: Index, point: Point) -> list[Register]:
        writer, node, lane, tiling = self._writer, self._node, self._depth_lane, self._tiling
        # A tile of the sum stays within its innermost axis, unless that is too short to fill one.
        extents = self._contraction.extents(self._contraction.depth)
        nested = len(extents) > 1 and estimate(extents[-1]) >= tiling.block_k
        outer, inner = (product(extents[:-1]), extents[-1]) if nested else (1, product(extents))
        j, k, rounds = _logical("J", outer), Var("K", inner), ceildiv(point.place(inner), tiling.block_k)
        position = self._contraction.position(b, m, n, j * inner + k)

        totals = [writer.declare(writer.constant(0, node.dtype), self._lanes) for _ in (node, *self._partners)]
        exact, partners = not isinstance(node, Matmul) or node.exact, [(x, operands_of(x)[1]) for x in self._partners]
        for right, chosen in _pieces(writer, self._operands[1], point, bind_axes(node.space, position)):
            with writer.when(chosen), writer.loop("step", 0, point.place(outer) * rounds, stages=tiling.stages) as step:
                start = (step % rounds if nested else step) * tiling.block_k
                self._sides.append(Side(lane, start, point.place(inner)))
                here = point.inside({k: start + lane} | ({j: step // rounds} if isinstance(j, Var) else {}))
                here = replace(here, bounds=(inner - 1 - k,))
                operands = (node, self._operands[0]), (node, right), *partners
                left, *rights = [_load(self._emitter, *operand, position, here, lane) for operand in operands]
                for total, loaded in zip(totals, rights, strict=True):
                    _accumulate(writer, total, (left, loaded), lane, exact)
        return totals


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


def _accumulate(
    writer: Writer, total: Register, loaded: Sequence[tuple[Value, Value | None]], depth_lane: Var, exact: bool
) -> None:
    dtype = dot_dtype(loaded[0][0].dtype, loaded[1][0].dtype, total.dtype)
    assert dtype is not None, "an integer product that no Dot takes is a Reduce"
    left, right = (
        spread(writer, writer.cast(value, dtype) if dtype is total.dtype else value, lane, depth_lane)
        for (value, _), lane in zip(loaded, total.lanes, strict=True)
    )
    scales = [scale for _, scale in loaded if scale is not None]
    start = writer.declare(writer.constant(0, total.dtype), total.lanes) if scales else total
    summed = writer.register(total.dtype, total.lanes)
    writer.append(Dot(summed, left, right, start, depth_lane, exact or bool(scales)))
    if scales:
        scale = scales[0] if len(scales) == 1 else writer.compute("mul", *scales)
        writer.assign(total, writer.compute("fma", summed, scale, total))
    else:
        writer.assign(total, summed)


def _load(
    emitter: Emitter, node: Contract, operand: Operand, position: Shape, point: Point, depth_lane: Var
) -> tuple[Value, Value | None]:
    """A tile that is zero outside the operand's bounds, and a scale that is the same along the tile's depth."""
    writer, axes = emitter.writer, bind_axes(node.space, position)
    point = replace(point, bounds=(*point.bounds, *(substitute(bound, axes) for bound in operand.bounds)))
    value = emitter.scalar(node, operand.core, position, point)
    scale = None if operand.scale is None else emitter.scalar(node, operand.scale, position, point)
    zeroed = operand.is_load
    if scale is not None and depth_lane in writer.lanes_of(scale):
        value, scale, zeroed = writer.compute("mul", writer.cast(value, DType.F32), scale), None, False
    if not zeroed:
        inside = writer.test(emitter.mask(point, ()))
        value = writer.compute("select", inside, value, writer.constant(0, value.dtype))
    return value, scale
