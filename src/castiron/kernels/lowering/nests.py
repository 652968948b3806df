"""The loop nest for elementwise statements and reductions over the same lanes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, minimum, round_up
from castiron.ir.scalar import Const, identity
from castiron.kernels.lowering.bufferize import Buffer
from castiron.kernels.lowering.cursor import Cursor, Tiles, is_multiple
from castiron.kernels.writer import Writer


def is_staging(sinks: Sequence[ir.Statement]) -> bool:
    """Whether all that they do is to copy one tile to scratch."""
    s, *others = sinks
    return not others and (isinstance(s, ir.Stage) or (isinstance(s, ir.Write) and isinstance(s.memory, ir.Scratch)))


class Nest:
    """Vectors run `along` one lane. `results` has the buffers of the tiles that the statements define."""

    def __init__(
        self, tiles: Tiles, writer: Writer, sinks: Sequence[ir.Statement], results: Mapping[Any, Buffer], along: Var
    ) -> None:
        self._tiles, self._writer, self._sinks, self._results, self._along = tiles, writer, sinks, results, along
        self._folds = [s for s in sinks if isinstance(s, ir.Fold)]

    def write(self, lanes: Sequence[Var], inputs: Mapping[Any, Buffer]) -> None:
        along, folded = self._along, self._folds[0].lane if self._folds else None
        if is_staging(self._sinks) and along != lanes[-1]:
            for cursor in self._loops(Cursor(self._tiles, self._writer), [x for x in lanes[:-1] if x != along]):
                self._stage_transposed(cursor, self._tiles.ranges[lanes[-1]])
            return
        # Tiles that lie along another lane are transposed, a strip at a time.
        crossed = {x: buffer for x, buffer in inputs.items() if along in buffer.strides and x.dtype.size >= 4}
        strip = next((x.contiguous for x in crossed.values() if x.contiguous not in (along, folded)), None)
        outer = [lane for lane in lanes if lane not in (along, folded, strip)]
        for cursor in self._loops(Cursor(self._tiles, self._writer), outer):
            turned = {x: buffer for x, buffer in crossed.items() if buffer.contiguous == strip}
            strips = self._transposing(cursor, strip, turned) if strip and not folded else self._loops(cursor, [strip])
            for each in strips:
                self._inner(each, folded)

    def _inner(self, cursor: Cursor, folded: Var | None) -> None:
        if folded is None:
            for (each,) in self._vectors(cursor, 1):
                self._visit(each, {})
        elif folded == self._along:
            totals = self._accumulators()
            for (each,) in self._vectors(cursor, 1):
                self._visit(each, totals)
            for fold, total in totals.items():
                self._keep(cursor, fold.result, self._writer.fold(fold.op, total, self._tiles.vector))
        else:  # two chains of dependent operations overlap
            count = self._tiles.ranges[self._along].count
            for vectors in self._vectors(cursor, 2 if is_multiple(count, 2 * self._tiles.width) else 1):
                chains = [(each, self._accumulators()) for each in vectors]
                for step in self._loops(cursor, [folded]):
                    for each, totals in chains:
                        self._visit(each.at(folded, step.places[folded]), totals)
                for each, totals in chains:
                    for fold, total in totals.items():
                        self._keep(each, fold.result, total)

    def _loops(self, cursor: Cursor, lanes: Sequence[Var | None]) -> Iterator[Cursor]:
        if not lanes or lanes[0] is None:
            yield cursor
            return
        own = self._tiles.ranges[lanes[0]]
        with self._writer.steps(own.lane.name + "_", own.count, own.most, own.unroll) as first:
            for step in range(own.unroll):
                yield from self._loops(cursor.at(own.lane, own.start + first + step), lanes[1:])

    def _vectors(self, cursor: Cursor, copies: int) -> Iterator[list[Cursor]]:
        own, width = self._tiles.ranges[self._along], self._tiles.width
        with self._writer.steps(own.lane.name + "_", own.count, own.most, copies * width) as first:
            places = [first + copy * width + self._tiles.vector for copy in range(copies)]
            is_whole = is_multiple(own.count, width)
            yield [cursor.at(own.lane, own.start + at, () if is_whole else (own.count - 1 - at,)) for at in places]

    def _transposing(self, cursor: Cursor, strip: Var, buffers: Mapping[Any, Buffer]) -> Iterator[Cursor]:
        writer, width, vector = self._writer, self._tiles.width, self._tiles.vector
        own, along = self._tiles.ranges[strip], self._tiles.ranges[self._along]
        strides = {strip: (pitch := round_up(along.most, width)), along.lane: 1}
        with writer.steps("strip", own.count, own.most, width) as first:
            starts, copies = {strip: own.start + first, along.lane: along.start}, {}
            for tile, buffer in buffers.items():
                copy = copies[tile] = Buffer(writer.scratch(tile.dtype, width * pitch), strides, starts)
                with writer.steps("square", along.count, along.most, width) as at:
                    corner = {**cursor.places, strip: own.start + first + vector, along.lane: along.start + at}
                    places: list[Index] = [buffer.offset(corner) + n * buffer.strides[along.lane] for n in range(width)]
                    for n, row in enumerate(writer.transpose((writer.read(buffer.memory, x) for x in places), vector)):
                        writer.write(copy.memory, n * pitch + at + vector, row)
            with writer.steps(strip.name + "_", minimum(width, own.count - first), width, 1) as at:
                yield replace(cursor.at(strip, own.start + first + at), buffers=copies)

    def _stage_transposed(self, cursor: Cursor, own: ir.Limit) -> None:
        """Whole squares are stored, which scratch has room for."""
        writer, vector, width, s = self._writer, self._tiles.vector, self._tiles.width, self._sinks[0]
        assert isinstance(s, ir.Stage | ir.Write)
        with writer.steps("strip", own.count, own.most, width) as first:
            for (each,) in self._vectors(cursor, 1):
                tails = [() if is_multiple(own.count, width) else (own.count - 1 - first - n,) for n in range(width)]
                rows = (each.at(own.lane, own.start + first + n, tail).value(s.value) for n, tail in enumerate(tails))
                for n, column in enumerate(writer.transpose(rows, vector)):
                    at = each.at(self._along, each.places[self._along] - vector + n)
                    at = at.at(own.lane, own.start + first + vector)
                    if isinstance(s, ir.Write):
                        writer.write(s.memory, at.index(s.offset), column)
                    else:
                        self._keep(at, s.result, column)

    def _accumulators(self) -> dict[ir.Fold, ir.Register]:
        return {fold: self._writer.declare(_neutral(fold), [self._tiles.vector]) for fold in self._folds}

    def _keep(self, cursor: Cursor, result: ir.Register, value: ir.Value) -> None:
        if buffer := self._results.get(result):
            self._writer.write(buffer.memory, buffer.offset(cursor.places), value)
        else:
            self._writer.append(ir.Declare(result, value))

    def _visit(self, cursor: Cursor, totals: Mapping[ir.Fold, ir.Register]) -> None:
        """Every read comes before the first write, since a result may take the memory of an operand."""
        writer, writes = self._writer, []
        for s in self._sinks:
            if isinstance(s, ir.Fail):
                writer.fail(s.code, cursor.mask(s.mask, cursor.within))
            elif isinstance(s, ir.Write):
                place, mask = cursor.index(s.offset), cursor.mask(s.mask, cursor.within)
                writes.append(replace(s, offset=place, value=cursor.value(s.value), mask=mask))
            elif isinstance(s, ir.Fold):
                term = writer.where(cursor.within[s.lane], cursor.value(s.value), _neutral(s))
                writer.assign(totals[s], writer.compute(s.op, totals[s], term))
            else:
                tile = s.register if isinstance(s, ir.Assign) else s.result  # type: ignore[union-attr]
                value = cursor.values[tile] = cursor.value(s.value if isinstance(s, ir.Assign) else tile)
                buffer = self._results.get(tile) or self._tiles.buffers[tile]
                writes.append(ir.Write(buffer.memory, buffer.offset(cursor.places), value))
        for write in writes:
            writer.append(write)


def _neutral(fold: ir.Fold) -> Const:
    return cast(Const, identity(fold.op, fold.result.dtype))
