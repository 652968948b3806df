"""What the staging of a grouped matmul is on every target: a task has a strip of one group's columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from castiron.ir.index import Index, Var
from castiron.ir.kernel import Value
from castiron.kernels.grouped.operands import At, Operands, below
from castiron.kernels.matmul.program import Staging


@dataclass(frozen=True)
class Tile:
    group: At
    row: At
    rows: Var  # the lane
    bias: Value


class GroupedStaging(Staging[Tile]):
    task: Var
    strip: Index
    columns: Var  # a lane for the strip's columns
    results: Var  # and one for its results, which are half as many if pairs are gated

    def __init__(self, operands: Operands) -> None:
        self.operands, self.writer, self.node = operands, operands.writer, operands.node

    def routes(self) -> Iterator[tuple[At, At, Var]]:
        """The group, and some of its rows along a lane, inside the loops and conditions that find them."""
        raise NotImplementedError

    def column(self, place: Index) -> At:
        return below(self.strip * self.columns.extent + place, self.node.space[3])

    def output_tiles(self) -> Iterator[Tile]:
        for group, row, rows in self.routes():
            yield Tile(group, row, rows, self.operands.bias(group, self.column(self.columns)))

    def epilogue(self, tile: Tile, totals: Sequence[Value]) -> None:
        value = self.writer.combine("add", [*totals, tile.bias])
        sums = self.writer.deinterleave(value, self.columns, self.results) if self.node.gate else (value,)
        result = below(self.strip * self.results.extent + self.results, self.node.shape[1])
        self.operands.finish(tile.row, result, *sums)
