"""Attention on a CPU for a few rows, where the time goes into reading keys and values. Nothing is packed."""

from castiron.ir.attention import Attention
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, minimum
from castiron.ir.kernel import Register, Scratch, Value
from castiron.ir.target import Target
from castiron.kernels.attention.parts import Parts
from castiron.kernels.emitter import Emitter, Point

MOST_ROWS = 8
_BLOCK = 64  # keys, whose values stay in the nearest cache


class FewRows:
    def __init__(self, node: Attention, emitter: Emitter, target: Target) -> None:
        self.node, self.writer, self.parts = node, emitter.writer, Parts(node, emitter)
        assert isinstance(self.parts.rows, int)
        self.rows, self.lanes = self.parts.rows, target.vector_bytes // node.dtype.size
        self.lane = self.writer.lane("lane", self.lanes)
        self.vectors = max(1, min(4, 10 // self.rows))  # of each row's sums that are in registers at a time
        self.depth = ceildiv(node.depths[0], self.lanes) * self.lanes
        self.width = ceildiv(node.width, self.vectors * self.lanes) * self.vectors * self.lanes
        sizes = (self.depth, _BLOCK, self.width, 1, 1, 1)
        scratches = (self.writer.scratch(node.dtype, self.rows * size) for size in sizes)
        self.queries, self.scores, self.sums, self.tops, self.totals, self.fades = scratches

    def write(self) -> Var:
        """Writes the kernel's statements, and gives its task."""
        node, writer, parts = self.node, self.writer, self.parts
        task = Var("task", parts.batch)
        self.point = parts.in_batch(task)
        start, stop = self._start()
        with writer.loop("block", 0, ceildiv(stop - start, _BLOCK), ceildiv(node.length, _BLOCK)) as block:
            base = start + block * _BLOCK
            count = minimum(_BLOCK, stop - base)
            self._multiply(base, count)
            with writer.loop("row", 0, self.rows) as row:
                self._soften(row, base, count)
            self._add_values(base, count)
        with writer.loop("row", 0, self.rows) as row:
            point, total = parts.at_row(self.point, row, False), self._read(self.totals, row)
            with writer.loop("vector", 0, ceildiv(node.width, self.lanes)) as vector:
                at = vector * self.lanes + self.lane
                parts.finish(point, at, parts.normalised(self._read(self.sums, row * self.width + at), total))
            parts.finish_statistics(point, self._read(self.tops, row), total)
        return task

    def _read(self, memory: Scratch, place: Index) -> Value:
        return self.writer.read(memory, place, stable=False)

    def _vector(self, value: float) -> Register:
        return self.writer.declare(self.writer.constant(value, self.node.dtype), (self.lane,))

    def _start(self) -> tuple[Index, Index]:
        """Copies the queries, clears the sums, and gives the range of keys that any row sees."""
        node, writer, parts = self.node, self.writer, self.parts
        start, stop = writer.declare(writer.number(node.length)), writer.declare(writer.number(0))
        with writer.loop("row", 0, self.rows) as row:
            point = parts.at_row(self.point, row, False)
            with writer.loop("vector", 0, self.depth // self.lanes) as vector:
                at = vector * self.lanes + self.lane
                query = parts.load(node.queries[0], point, parts.along[0], at)
                writer.write(self.queries, row * self.depth + at, writer.cast(query, node.dtype))
            with writer.loop("vector", 0, self.width // self.lanes) as vector:
                writer.write(self.sums, row * self.width + vector * self.lanes + self.lane, self._vector(0))
            writer.write(self.tops, row, writer.constant(node.dtype.lowest, node.dtype))
            writer.write(self.totals, row, writer.constant(0, node.dtype))
            for op, end, own in zip(("min", "max"), (start, stop), parts.limits(point), strict=True):
                writer.assign(end, writer.compute(op, end, own))
        return (0, node.length) if node.sees_all else (parts.index(start, node.length), parts.index(stop, node.length))

    def _key(self, key: Index) -> Point:
        return self.parts.at(self.point, self.parts.key, key, False)

    def _multiply(self, base: Index, count: Index) -> None:
        node, writer, parts = self.node, self.writer, self.parts
        with writer.loop("key", 0, count, _BLOCK) as key:
            sums = [self._vector(0) for _ in range(self.rows)]
            with writer.loop("vector", 0, self.depth // self.lanes) as vector:
                at = vector * self.lanes + self.lane
                factor = writer.cast(parts.load(node.keys[0], self._key(base + key), parts.along[0], at), node.dtype)
                for row, total in enumerate(sums):
                    query = self._read(self.queries, row * self.depth + at)
                    writer.assign(total, writer.compute("fma", query, factor, total))
            for row, total in enumerate(sums):
                writer.write(self.scores, row * _BLOCK + key, writer.fold("add", total, self.lane))

    def _soften(self, row: Index, base: Index, count: Index) -> None:
        writer, parts = self.writer, self.parts
        point, old = parts.at_row(self.point, row, False), self._read(self.tops, row)
        start, stop = (
            writer.cast(parts.clamped(writer.compute("sub", end, writer.number(base)), writer.number(count)), DType.I32)
            for end in parts.limits(point)
        )
        tops, vectors = writer.declare(old, (self.lane,)), ceildiv(count, self.lanes)
        with writer.loop("vector", 0, vectors, _BLOCK // self.lanes) as vector:
            key = vector * self.lanes + self.lane
            number = writer.number(key, DType.I32)
            seen = writer.compute("and", writer.compute("le", start, number), writer.compute("lt", number, stop))
            product = writer.read(self.scores, row * _BLOCK + key, writer.mask([count - 1 - key]), stable=False)
            score = parts.score(parts.at(point, parts.key, base + key), [product], seen)
            writer.write(self.scores, row * _BLOCK + key, score)
            writer.assign(tops, writer.compute("max", tops, score))
        top, totals = writer.fold("max", tops, self.lane), self._vector(0)
        shift = parts.shift(top)
        with writer.loop("vector", 0, vectors, _BLOCK // self.lanes) as vector:
            place = row * _BLOCK + vector * self.lanes + self.lane
            weight = writer.compute("exp", writer.compute("sub", self._read(self.scores, place), shift))
            writer.write(self.scores, place, weight)
            writer.assign(totals, writer.compute("add", totals, weight))
        fade = writer.compute("exp", writer.compute("sub", old, shift))
        total = writer.compute("fma", self._read(self.totals, row), fade, writer.fold("add", totals, self.lane))
        for memory, value in ((self.tops, top), (self.totals, total), (self.fades, fade)):
            writer.write(memory, row, value)

    def _add_values(self, base: Index, count: Index) -> None:
        node, writer, parts, step = self.node, self.writer, self.parts, self.vectors * self.lanes
        with writer.loop("group", 0, self.width // step) as group:
            channels = [group * step + n * self.lanes + self.lane for n in range(self.vectors)]
            sums = [[self._vector(0) for _ in channels] for _ in range(self.rows)]
            with writer.loop("key", 0, count, _BLOCK) as key:
                point = self._key(base + key)
                values = [writer.cast(parts.load(node.value, point, parts.channel, at), node.dtype) for at in channels]
                for row, totals in enumerate(sums):
                    weight = self._read(self.scores, row * _BLOCK + key)
                    for total, value in zip(totals, values, strict=True):
                        writer.assign(total, writer.compute("fma", weight, value, total))
            for row, totals in enumerate(sums):
                for total, at in zip(totals, channels, strict=True):
                    old = self._read(self.sums, row * self.width + at)
                    writer.write(
                        self.sums, row * self.width + at, writer.compute("fma", old, self._read(self.fades, row), total)
                    )
