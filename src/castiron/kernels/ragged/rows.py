"""The two launches of a matmul with groups of rows.

The first lists the tiles of rows, each within one group, and runs the epilogue on zeros for any rows past the last end.
The second has room for the most tiles that any groups could need, and multiplies those that are listed.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, coefficient, estimate, minimum
from castiron.ir.kernel import Argument, Value
from castiron.ir.matmul import MatmulConfig, Side
from castiron.ir.ragged import RaggedM
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Epilogue, Point
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.matmul.contraction import plain_memory
from castiron.kernels.ragged.staging import RaggedStaging, Tile

SHORTEST_TILE = 16  # rows
LISTING = MatmulConfig(SHORTEST_TILE, 128, 16, 4, 1, 1)
_ENTRY = 4  # numbers for each tile: its group, the tiles of earlier groups, and where its group starts and stops
_LISTED = 4  # tiles that a block lists at a time


class RaggedMStaging(RaggedStaging):
    def __init__(self, emitter: Emitter, node: RaggedM, config: MatmulConfig, target: Target) -> None:
        self._results = [member.node for member in emitter.job.members if isinstance(member.node, RaggedM)]
        self._pairing = node.pairing if any(x.part is not None for x in self._results) else None
        super().__init__(emitter, node, config, target, 2 if self._pairing == "halves" else 1)
        self._pair = self.writer.lane("pair", config.block_n // 2) if self._pairing == "interleaved" else self.n

    def _most_tiles(self, height: int) -> Index:
        return minimum(self.rows // height + self.groups, self.rows)

    @property
    def _table(self) -> Argument:
        """How many tiles there are, and then their entries."""
        return self.emitter.temporary("tiles", DType.I32, 1 + self._most_tiles(SHORTEST_TILE) * _ENTRY)

    def list_tiles(self, height: int) -> Var:
        """The whole of the first launch, for tiles of so many rows. Its own configuration is LISTING."""
        writer, compute, most, groups = self.writer, self.writer.compute, self._most_tiles(height), self.groups
        assert isinstance(groups, int)
        task, zero = Var("task", self._blocks), writer.constant(0, DType.I32)
        some, every = writer.lane("some", _LISTED), writer.lane("every", power_of_two(max(groups, 2)))
        starts, stops = (writer.cast(self.end(every + n, self.rows), DType.I32) for n in (-1, 0))
        sizes = writer.where([groups - 1 - every], compute("max", compute("sub", stops, starts), zero))
        counts = writer.number(ceildiv(writer.variable("size", self.rows + 1, sizes), height), DType.I32)
        passed = writer.fold("add", counts, every, running=True)
        earlier, total = compute("sub", passed, counts), writer.fold("add", counts, every)
        writer.write(self._table, 0, compute("min", total, writer.number(most, DType.I32)), writer.mask([-task]))
        for number in self.turns(task, ceildiv(most, _LISTED), ceildiv(most, _LISTED)):
            tile = writer.number(at := number * _LISTED + some, DType.I32)
            is_own = compute("and", compute("le", earlier, tile), compute("lt", tile, passed))
            for n, field in enumerate((writer.number(every, DType.I32), earlier, starts, stops)):
                value = writer.fold("add", compute("select", is_own, field, zero), every)
                writer.write(self._table, 1 + at * _ENTRY + n, value, writer.mask([most - 1 - at]))
        last = writer.variable("last", self.rows + 1, self.end(groups - 1, self.rows))
        count, room = (ceildiv(self.rows - first, self.m.extent) * self.across for first in (last, 0))
        for number in self.turns(task, count, room):
            row = writer.variable("first", self.rows, last + number // self.across * self.m.extent)
            column = writer.variable("across", self.across, number % self.across) * self.n.extent
            zeros = [writer.declare(writer.constant(0, DType.F32), (self.m, self.n))] * self.parts
            self.epilogue(Tile(0, row, column, self.rows, 0, 0), zeros)
        return task

    def output_tiles(self) -> Iterator[Tile]:
        writer, rows, height, across = self.writer, self.rows, self.config.block_m, self.across
        most = self._most_tiles(height)
        count = writer.variable("count", most + 1, writer.read(self._table, 0))
        for number in self.numbers(count * across, most * across):
            fields = {"group": self.groups, "earlier": most, "start": rows, "stop": rows + 1}
            group, earlier, start, stop = (
                writer.variable(name, extent, writer.read(self._table, 1 + number // across * _ENTRY + n))
                for n, (name, extent) in enumerate(fields.items())
            )
            own = writer.variable("own", most * across, number - earlier * across)
            down = writer.variable("rows", rows + 1, stop - start)
            row, column = self.in_bands(own, ceildiv(down, height), most)
            yield Tile(group, writer.variable("first", rows, start + row), column, stop, 0, self.size_k)

    def operand_point(self, tile: Tile, k: Index) -> Point:
        """TMA can't stop at a group's edge. The rows and columns beyond it are multiplied too, and never stored."""
        node, (g, m, n, var), columns = self.node, self.logical, self.width * self.parts
        point = replace(self.point(tile, self.n).inside({var: k + self.k}), bounds=(self.size_k - 1 - var,))
        if not self.config.persistent:
            return point
        _, at = plain_memory(node.right, node.space, node.place(*self.logical)) or (None, 0)
        pitch = coefficient(at, n) or 1
        is_stacked = pitch != 1 and coefficient(at, g) == pitch * columns  # all groups' columns are one matrix
        first, size = (tile.group * columns, self.groups * columns) if is_stacked else (0, columns)
        down = Side(self.m, tile.row, self.rows)
        across = Side(self.n, first + tile.column, size - columns + self.width)  # for each part, from its own base
        stacked = Side(self.k, tile.group * self.size_k + k, self.groups * self.size_k)
        self.sides += down, across, Side(self.k, k, self.size_k), stacked
        return replace(point, limits={m: (down.bound,), n: (across.bound,)})

    def epilogues(self, emitter: Emitter, tile: Tile, column: Index, totals: Sequence[Value]) -> list[Epilogue]:
        """Each result of the job is at one part of each pair of columns, or at all of them once or twice."""
        point, (_, m, n, _), found = self.point(tile, column), self.logical, []
        if parts := [x for x in self._results if x.part is not None]:
            pair, there, values = n, point, totals
            if self._pairing == "interleaved":
                pair, place = Var("P", self.width // 2), tile.column // 2 + self._pair
                there = point.inside({pair: place}, {n: (), pair: (pair.extent - 1 - place,)})
                values = self.writer.deinterleave(totals[0], self.n, self._pair)
            first, *more = (values[x.part or 0] for x in parts)
            found.append(emitter.epilogue((m, pair), first, there, *more, points=parts[0].numel))
        for result in (x for x in self._results if x.part is None):
            for run in range(estimate(result.shape[1] // self.width)):
                position = m, n + run * self.width
                found.append(emitter.epilogue(position, totals[run % self.parts], point, points=result.numel))
        return found
