"""Turns the statements on tiles into loops over SIMD vectors. Those with no lane but that one stay as they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, coefficient, estimate, leaves, substitute
from castiron.ir.scalar import const
from castiron.kernels.lowering.bufferize import Buffer, Dataflow, allocate, loop_units, results
from castiron.kernels.lowering.cursor import Tiles
from castiron.kernels.lowering.micro_kernels import MicroKernels
from castiron.kernels.lowering.nests import Nest, is_staging
from castiron.kernels.writer import Writer


def vectorize(kernel: ir.Kernel) -> ir.Kernel:
    assert kernel.vector
    writer = Writer.continuing(kernel, [kernel.vector])
    writer.statements.extend(_Vectorizer(kernel, writer, kernel.vector).block(kernel.body))
    return replace(writer.finish(kernel.name, kernel.task, wide=kernel.wide), sizes=kernel.sizes)


class _Vectorizer:
    def __init__(self, kernel: ir.Kernel, writer: Writer, vector: Var) -> None:
        self._writer, self._flow, width = writer, Dataflow(kernel), estimate(vector.extent)
        lanes = tuple(lane for lane in kernel.lanes if lane != vector)
        ranges = {lane: ir.Limit(lane, 0, lane.extent, lane.extent) for lane in lanes}
        self._tiles, self._units = Tiles(self._flow, lanes, vector, width, ranges), loop_units(kernel, width)
        self._out: list[ir.Statement] = []
        self._pending: list[ir.Statement] = []  # sinks that will share a nest
        self._prefetches: list[ir.Prefetch] = []
        self._recent: set[ir.Register] = set()  # stored in this block, under the Limits that still hold

    def block(self, body: Sequence[ir.Statement]) -> tuple[ir.Statement, ...]:
        tiles, flow = self._tiles, self._flow
        outer, self._out = (self._out, dict(tiles.ranges)), []
        for before, s, after in zip((None, *body), body, (*body[1:], None), strict=False):
            made, reads = results(s), flow.reads[id(s)]
            if isinstance(s, ir.Limit | ir.For | ir.If):
                self._flush()
                self._recent.clear()
            if isinstance(s, ir.Limit):
                tiles.ranges[s.lane] = s
            elif isinstance(s, ir.For | ir.If):
                self._out.append(replace(s, body=self.block(s.body)))
            elif flow.tiled.isdisjoint((*made, *reads)):
                is_pure = isinstance(s, ir.Compute | ir.Number | ir.Test | ir.Bind | ir.Barrier)
                if not is_pure or any(x in reads for each in self._pending for x in results(each)):
                    self._flush()
                self._out.append(s)
            elif isinstance(s, ir.Prefetch):
                self._prefetches.append(s)
            elif isinstance(s, ir.Dot):
                self._dot(s, after)
            elif isinstance(s, ir.Stage) and s.value is None:
                tiles.buffers[s.result] = self._buffer(s.result)
            elif not (isinstance(before, ir.Dot) and self._is_in_place(before, s)):
                if not isinstance(s, ir.Fold):
                    tiles.fused |= dict.fromkeys(made, s)
                if not made or isinstance(s, ir.Fold) or made[0] in flow.stored:
                    self._add(s)
        self._flush()
        done, (self._out, tiles.ranges) = tuple(self._out), outer
        return done

    def _lanes(self, s: ir.Statement) -> list[Var]:
        """Those that a sink loops over."""
        if isinstance(s, ir.Write | ir.Fail):
            found = {lane for x in self._flow.reads[id(s)] for lane in self._lanes_of(x)}
            return [lane for lane in self._tiles.lanes if lane in found]
        tile = s.value if isinstance(s, ir.Fold) else s.register if isinstance(s, ir.Assign) else results(s)[0]
        return list(tile.lanes)

    def _lanes_of(self, thing: Any) -> set[Var]:
        if isinstance(thing, Var) and thing in self._tiles.fused:
            return {lane for x in self._flow.reads[id(self._tiles.fused[thing])] for lane in self._lanes_of(x)}
        return set(getattr(thing, "lanes", [thing]))

    def _add(self, s: ir.Statement) -> None:
        folds = [each for each in self._pending if isinstance(each, ir.Fold)]
        alone = any(isinstance(x, ir.Stage) for x in (s, *self._pending))
        crosses = isinstance(s, ir.Fold) and any(fold.lane != s.lane for fold in folds)
        waits = bool(folds) and not {fold.result for fold in folds}.isdisjoint(self._tiles.inputs([s]))
        if self._pending and (alone or crosses or waits or self._lanes(s) != self._lanes(self._pending[0])):
            self._flush()
        self._pending.append(s)

    def _buffer(self, tile: ir.Register) -> Buffer:
        ranges = [self._tiles.ranges[lane] for lane in tile.lanes]
        return allocate(self._writer, tile, ranges, self._units)

    def _flush(self) -> None:
        sinks, self._pending = self._pending, []
        if sinks:
            self._nest(sinks)

    def _nest(self, sinks: Sequence[ir.Statement]) -> None:
        tiles, writer, lanes = self._tiles, self._writer.fragment(), self._lanes(sinks[0])
        inputs = {x: tiles.buffers[x] for x in tiles.inputs(sinks) if x in tiles.buffers}
        # A result takes the memory of an operand that dies here, so that a chain of tiles stays in L1.
        free = {(x.dtype, x.lanes): inputs[x] for x in inputs if x in self._recent and self._flow.dies_in(x, sinks)}
        stored = (x for s in sinks for x in results(s) if x in self._flow.stored)
        made = {x: free.pop(like) if (like := (x.dtype, x.lanes)) in free else self._buffer(x) for x in stored}
        self._recent.update(made)
        Nest(tiles, writer, sinks, made, self._vector_lane(sinks, lanes)).write(lanes, inputs)
        self._out += writer.statements
        tiles.buffers |= made
        for tile in made:
            tiles.fused.pop(tile, None)

    def _contiguous(self, offset: Index, lanes: Sequence[Var]) -> Var | None:
        """The last of the lanes along which an access runs through memory."""
        while binds := [s for x in leaves(offset) if isinstance(s := self._tiles.fused.get(x), ir.Bind)]:
            offset = substitute(offset, {s.var: 0 if isinstance(s.value, ir.Register) else s.value for s in binds})
        return next((lane for lane in reversed(lanes) if coefficient(offset, lane) == 1 and lane.extent != 1), None)

    def _vector_lane(self, sinks: Sequence[ir.Statement], lanes: Sequence[Var]) -> Var:
        """The one that memory is written along. A tile that is staged is read along memory, and then transposed."""
        if not is_staging(sinks):
            write = next((s for s in sinks if isinstance(s, ir.Write)), None)
            return (write and self._contiguous(write.offset, lanes)) or lanes[-1]
        sources = [self._tiles.fused[x] for x in self._tiles.inputs(sinks) if x in self._tiles.fused]
        parts = {x.lane: x.part for x in sources if isinstance(x, ir.Deinterleave)}
        read = next((x for x in sources if isinstance(x, ir.Read) and len(x.result.lanes) == len(lanes)), None)
        along = read and self._contiguous(read.offset, read.result.lanes)
        return parts.get(along, along) if along else lanes[-1]

    def _is_in_place(self, dot: ir.Dot, after: ir.Statement | None) -> bool:
        """Whether all that happens to a Dot's result is that it is assigned to its accumulator."""
        if not isinstance(after, ir.Assign) or after.value != dot.result or len(self._flow.sinks[dot.result]) > 1:
            return False
        operands = [self._tiles.fused[x] for x in (dot.left, dot.right) if x in self._tiles.fused]
        return after.register not in (dot.left, dot.right, *self._tiles.inputs(operands))

    def _dot(self, dot: ir.Dot, after: ir.Statement | None) -> None:
        self._flush()
        tiles, tile = self._tiles, dot.result
        if isinstance(after, ir.Assign) and self._is_in_place(dot, after):
            tile = after.register
        else:
            tiles.buffers[tile] = self._buffer(tile)
            self._recent.add(tile)
        if dot.micro and dot.micro.amx and dot.total != tile:  # AMX adds to what its result's memory holds
            start = tiles.fused.get(dot.total)
            if isinstance(start, ir.Declare) and start.value == const(0, tile.dtype):
                dot = replace(dot, accumulates=ir.Mask((-1,)))
            else:
                copy = ir.Assign(tile, dot.total)
                self._flow.reads[id(copy)] = [dot.total]
                self._nest([copy])
        writer, prefetches, self._prefetches = self._writer.fragment(), self._prefetches, []
        MicroKernels(tiles, writer, dot, tiles.buffers[tile], prefetches).write()
        self._out += writer.statements
