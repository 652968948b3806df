"""One task of a product on a CPU with Intel's matrix unit, AMX."""

from castiron.ir.index import Index
from castiron.ir.kernel import Matrix, MultiplyTiles
from castiron.kernels.matmul.cpu_blocks import Blocks

_STREAMS = 8  # rows that are copied side by side, since memory delivers several streams faster than one


class TileBlocks(Blocks):
    def _multiply(self, top: Index, count: Index, kept: Index) -> None:
        with self._steps("panel", count, self.group, self.tall) as row:
            (self._turn_rows if self.plan.rows.runs == "across" else self._copy_rows)(top + row)
            for column, vectors in self._column_panels():
                sums = Matrix(self.sums, (kept + row) * self.pitch + column, self.pitch)
                operands = Matrix(self.rows, 0, self.spaced), Matrix(self.columns, column * self.spaced, self.wide)
                adds = self.writer.mask([self.round - 1])
                self.writer.append(MultiplyTiles(sums, *operands, self.depth, vectors * self.lanes, adds))

    def _copy_rows(self, top: Index) -> None:
        side = self.plan.rows
        streams = _STREAMS if side.words else 1  # other loads are slow to compile
        with self._steps("row", self.tall, self.tall, streams) as first:
            rows = {first + each: self._clamped(self.m, top + first + each) for each in range(streams)}
            with self._along_depth(side) as (k, load):
                for row, at in rows.items():
                    self._prefetch(side, top + row + streams, k, far=True)
                    self.writer.write(self.rows, row * self.spaced + k + self.lane, load(at))

    def _turn_rows(self, top: Index) -> None:
        side, lanes = self.plan.rows, self.lanes
        with (
            self._steps("k", self.depth, self.deep, lanes) as k,
            self._steps("row", self.tall, self.tall, lanes) as row,
        ):
            at = top + row + self.lane
            limits = {} if self.m.extent % self.tall == 0 else self._within(self.m, at)
            values = [self._load(side, at, k + step, limits | self._padding(k + step)) for step in range(lanes)]
            for each, vector in enumerate(self.writer.transpose(values, self.lane)):
                self.writer.write(self.rows, (row + each) * self.spaced + k + self.lane, vector)
