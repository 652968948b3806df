"""A persistent matmul with warp specialisation, as Hopper needs to run an epilogue beside a K loop."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, minimum, nonnegative, product, total
from castiron.ir.matmul import MatmulConfig, SpecialisedLoop, TmaLoad
from castiron.ir.target import Target
from castiron.kernels.column_sums import ColumnSums, partials_of
from castiron.kernels.emitter import Emitter, Epilogue, Point
from castiron.kernels.matmul.contraction import summands
from castiron.kernels.matmul.gpu_staging import GpuStaging
from castiron.kernels.matmul.tma import with_tma
from castiron.kernels.subtiles import Subtiles
from castiron.schedule.members import Member


class SpecialisedStaging(GpuStaging):
    """Each tile of rows makes its own part of a sum down the columns."""

    def __init__(self, emitter: Emitter, anchors: Sequence[Member], config: MatmulConfig, target: Target) -> None:
        super().__init__(emitter, anchors, config, target)
        self._subtiles = Subtiles(emitter, self._lanes[1], config, target)
        parts = next((self._origin.place(node.parts) for node in partials_of(emitter)), self._counts[0])
        self._has_all_parts = nonnegative(parts - self._counts[0])
        self._counts = parts, self._counts[1]  # a part with no rows still needs its zeros
        self._tiles = self._sizes[0] * product(self._counts)
        self.task = Var("task", minimum(self._tiles, self._blocks))

    def _parts_in_turns(self) -> Index:
        return 0

    def output_tiles(self) -> Iterator[Point]:
        for tile in self._tiles_in_turns():
            self._subtiles.start(functools.partial(self._epilogues, tile), len(self._nodes))
            yield tile

    def _subtile(self, tile: Point, within: Index) -> Point:
        columns, size = self._logical[2], self._sizes[2]
        assert isinstance(columns, Var)
        at = tile.places[columns] - self._lanes[1] + within
        return tile.inside({columns: at}, {columns: (size - 1 - at,)})

    def _epilogues(self, tile: Point, emitter: Emitter, within: Index, totals: Sequence[ir.Value]) -> list[Epilogue]:
        position = self._contraction.position(*self._logical)[: len(self._nodes[0].shape)]
        return [emitter.epilogue(position, totals[0], self._subtile(tile, within), *totals[1:])]

    def epilogue(self, tile: Point, totals: Sequence[ir.Value]) -> None:
        emitter, down, across, (_, rows, columns) = self._emitter, self._lanes[0], self._subtiles.lane, self._logical
        assert isinstance(rows, Var) and isinstance(columns, Var)
        for number, (epilogue,) in enumerate(self._subtiles.finish(totals)):
            emitter.store(epilogue)
            if partials_of(emitter):
                point = self._subtile(tile, number * across.extent + across)
                sums = ColumnSums(emitter, down, across, folds_tiles=True)
                sums.add((epilogue.values, self.writer.test(emitter.mask(point, [rows]))))
                part = (point.places[rows] - down) // down.extent
                sums.store_columns(part, columns, replace(point, limits={columns: point.limits[columns]}))

    def specialised(self, kernel: ir.Kernel) -> ir.Kernel | None:
        """None if a producer can't load the operands, all in the same way."""
        kernel = with_tma(kernel, self.sides, writes=False)
        everything = list(ir.statements(kernel.body))
        loads = {x.result: x.descriptor for x in everything if isinstance(x, TmaLoad)}
        operands = [(x.left, x.right) for x in everything if isinstance(x, ir.Dot)]
        if not self._has_all_parts or any(x not in loads for pair in operands for x in pair):
            return None
        if len({(loads[left].inner.lane, loads[right].inner.lane) for left, right in operands}) != 1:
            return None
        *before, loop = kernel.body
        if not isinstance(loop, ir.For):  # no block has a second tile
            before, loop = [], ir.For(Var("turn", 1), 0, 1, kernel.body)
        each = (self._rounds(replace(self._contraction, node=term)) for term in summands(self._nodes[0]))
        steps = total(self._origin.place(outer) * rounds for outer, _, rounds in each)
        fields, config = (loop.var, loop.start, loop.stop, loop.body), self._config
        turns = SpecialisedLoop(*fields, consumers=config.consumers, buffers=config.stages, steps=steps)
        return replace(kernel, body=(*before, turns))
