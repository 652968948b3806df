"""What the staging of ragged matmuls shares on a GPU. The host never learns the groups' sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, minimum
from castiron.ir.kernel import Register, Value
from castiron.ir.matmul import MatmulConfig, Side
from castiron.ir.ragged import Ragged
from castiron.ir.scalar import Scalar
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Epilogue, Point
from castiron.kernels.matmul.contraction import inlined
from castiron.kernels.matmul.operands import Operand
from castiron.kernels.matmul.program import Staging, Step
from castiron.kernels.subtiles import Subtiles

_BAND = 8  # tiles down; blocks that run together then share operands in L2


@dataclass(frozen=True)
class Tile:
    group: Index
    row: Index  # the first
    column: Index
    rows_end: Index
    k_start: Index
    k_end: Index


class RaggedStaging(Staging[Tile]):
    task: Var
    step_count: Index  # of a tile's K loop

    def __init__(self, emitter: Emitter, node: Ragged, config: MatmulConfig, target: Target, parts: int = 1) -> None:
        """With two `parts`, a tile has the same columns of each half."""
        self.emitter, self.writer, self.node, self.config, self.parts = emitter, emitter.writer, node, config, parts
        extents = {"m": config.block_m, "k": config.block_k, "n": config.block_n // parts}
        self.m, self.k, self.n = (self.writer.lane(*each) for each in extents.items())
        self._subtiles = Subtiles(emitter, self.n, config, target) if config.consumers else None
        self.groups, self.rows, columns, self.size_k = node.sizes
        self.width = columns // parts
        self.across, self._blocks = ceildiv(self.width, self.n.extent), config.persistent * target.processors
        self.logical = Var("G", self.groups), Var("M", self.rows), Var("N", self.width), Var("K", self.size_k)
        self.sides: list[Side] = []  # where the lanes stand, for TMA descriptors

    def numbers(self, count: Index, most: Index) -> Iterator[Index]:
        """The block's own tiles, of `count`."""
        writer, blocks = self.writer, self._blocks
        self.task = task = Var("task", minimum(most, blocks) if blocks else most)
        if not blocks:
            with writer.when(writer.mask([count - 1 - task])):
                yield task
            return
        yield from self.turns(task, count, most)

    def turns(self, task: Var, count: Index, most: Index) -> Iterator[Index]:
        """In a persistent kernel."""
        writer, blocks = self.writer, self._blocks
        with writer.loop("turn", 0, (count - task + blocks - 1) // blocks, ceildiv(most, blocks)) as turn:
            yield writer.variable("number", most, turn * blocks + task)

    def end(self, group: Index, length: Index) -> Value:
        """It is 0 before the first group. Whatever the data, it is from 0 to `length`."""
        node, var = self.node, self.logical[0]
        point = Point({var: group}, {var: (group, self.groups - 1 - group)})
        end = self.emitter.scalar(node, node.end, node.place(var, 0, 0, 0), point)
        return self.writer.where([group], self.writer.clamp(end, length))

    def in_bands(self, number: Index, down: Index, most: Index) -> tuple[Index, Index]:
        """The first row and column of a tile, in a matrix that is so many tiles `down`, of `most`."""
        writer, band, rest = self.writer, number // (_BAND * self.across), number % (_BAND * self.across)
        height = 1 + writer.variable("height", _BAND, minimum(down - band * _BAND, _BAND) - 1)
        row = writer.variable("down", most, band * _BAND + rest % height)
        return row * self.m.extent, writer.variable("across", self.across, rest // height) * self.n.extent

    def point(self, tile: Tile, column: Index) -> Point:
        """At the tile's rows, and at some of its columns."""
        g, m, n, _ = self.logical
        row, column = tile.row + self.m, tile.column + column
        limits = {m: (tile.rows_end - 1 - row,), n: (self.width - 1 - column,)}
        return Point({g: tile.group, m: row, n: column}, limits)

    def accumulators(self, tile: Tile) -> list[Register]:
        if self._subtiles:
            self._subtiles.start(lambda x, column, totals: self.epilogues(x, tile, column, totals), self.parts)
        zero = self.writer.constant(0, DType.F32)
        return [self.writer.declare(zero, (self.m, self.n)) for _ in range(self.parts)]

    def operand_point(self, tile: Tile, k: Index) -> Point:
        """Where the operands are read for the block of K that starts there. It notes their `sides`."""
        raise NotImplementedError

    def steps(self, tile: Tile) -> Iterator[Step]:
        writer, node, (g, m, n, k), size = self.writer, self.node, self.logical, self.config.block_k
        self.step_count = writer.variable(
            "steps", ceildiv(self.size_k, size) + 1, ceildiv(tile.k_end - tile.k_start, size)
        )
        with writer.loop("step", 0, self.step_count, ceildiv(self.size_k, size), self.config.stages) as step:
            point = self.operand_point(tile, step * size)

            def factor(scalar: Scalar, column: Index) -> Value:
                value = self.emitter.scalar(node, scalar, node.place(g, m, column, k), point)
                return value if Operand(inlined(scalar)).is_load else writer.where(self.emitter.mask(point, ()), value)

            left, rights = factor(node.left, 0), [factor(node.right, n + x * self.width) for x in range(self.parts)]
            yield Step(left, rights, (self.m, self.n, self.k), scales=[()] * self.parts)

    def epilogues(self, emitter: Emitter, tile: Tile, column: Index, totals: Sequence[Value]) -> list[Epilogue]:
        """For some of a tile's columns, counted from its first."""
        raise NotImplementedError

    def epilogue(self, tile: Tile, totals: Sequence[Value]) -> None:
        whole = () if self._subtiles else [self.epilogues(self.emitter, tile, self.n, totals)]
        for epilogues in self._subtiles.finish(totals) if self._subtiles else whole:
            self.emitter.store(*epilogues)


class RaggedKStaging(RaggedStaging):
    def output_tiles(self) -> Iterator[Tile]:
        writer, down = self.writer, ceildiv(self.rows, self.m.extent)
        each = down * self.across
        for number in self.numbers(self.groups * each, self.groups * each):
            group = writer.variable("group", self.groups, number // each)
            start, stop = (self.end(group + n, self.size_k) for n in (-1, 0))
            limits = (writer.variable("edge", self.size_k + 1, x) for x in (start, writer.compute("max", start, stop)))
            yield Tile(group, *self.in_bands(number % each, down, down), self.rows, *limits)

    def operand_point(self, tile: Tile, k: Index) -> Point:
        """The blocks of K end with the group, so only the first overhangs, on the side where TMA can give zeros."""
        start, var = tile.k_end - self.step_count * self.k.extent + k, self.logical[3]
        self.sides += Side(self.k, start, self.size_k, tile.k_start), Side(self.n, tile.column, self.width)
        self.sides.append(Side(self.m, tile.row, self.rows))
        self.sides.append(Side(self.m, tile.group * self.rows + tile.row, self.groups * self.rows))  # of the result
        return replace(self.point(tile, self.n).inside({var: start + self.k}), bounds=(var - tile.k_start,))

    def epilogues(self, emitter: Emitter, tile: Tile, column: Index, totals: Sequence[Value]) -> list[Epilogue]:
        return [emitter.epilogue(self.logical[:3], totals[0], self.point(tile, column))]
