"""Attention on a CPU, for many rows. They lie across the lanes, so that a softmax needs no fold."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from castiron.ir.attention import Attention
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, minimum
from castiron.ir.kernel import Register, Scratch, Value
from castiron.ir.scalar import Scalar
from castiron.ir.target import Target
from castiron.kernels.attention.parts import Parts
from castiron.kernels.emitter import Emitter, Point

_VECTORS = 2  # of rows in a tile
_BLOCK = 128  # keys, at most


def rounded_up(size: Index, unit: int) -> Index:
    return ceildiv(size, unit) * unit


class ManyRows:
    """A task has several tiles of rows, which share each block of keys and values that it packs."""

    def __init__(self, node: Attention, emitter: Emitter, target: Target, group: int = 0) -> None:
        """`group` keys or channels have their sums in registers at once. Depths are padded to it, if it is given."""
        self.node, self.writer, self.parts = node, emitter.writer, Parts(node, emitter)
        self.lanes = lanes = target.vector_bytes // node.dtype.size
        self.lane = self.writer.lane("lane", lanes)
        self.tall = _VECTORS * lanes
        self.group = group or (8 if target.features & {"avx512", "neon"} else 6)
        self.block = min(16 * self.group, _BLOCK)
        tiles = -(-max(estimate(self.parts.rows), 1) // self.tall)
        wanted = -(-4 * target.processors // max(estimate(self.parts.batch), 1))
        self.tiles = -(-tiles // max(-(-tiles // 12), min(wanted, -(-tiles // 4))))
        if not isinstance(self.parts.rows, int):
            self.tiles = max(self.tiles, 4)

        def scratch(size: Index) -> Scratch:
            return self.writer.scratch(node.dtype, size)

        self.depths = [rounded_up(depth, group or lanes) for depth in node.depths]
        self.width = rounded_up(rounded_up(node.width, self.group), lanes)
        rows = self.tiles * self.tall
        self.queries = [scratch(rows * depth) for depth in self.depths]  # [tile, channel, row]
        self.keys = [scratch(self.block * depth) for depth in self.depths]  # [key, channel]
        self.values = scratch(self.block * self.width)
        self.scores = [scratch(self.block * self.tall) for _ in self.depths]  # [key, row]
        self.sums, self.tops, self.totals = scratch(rows * self.width), scratch(rows), scratch(rows)
        self.turned = scratch(lanes * (sum(self.depths) + self.width))  # [row, channel], for one vector of rows

    def write(self) -> Var:
        """Writes the kernel's statements, and gives its task."""
        node, writer, parts, step = self.node, self.writer, self.parts, self.tiles * self.tall
        count = ceildiv(parts.rows, step)
        task = Var("task", parts.batch * count)
        self.point = parts.in_batch(task // count)
        self.first = 0 if count == 1 else writer.bind("rows", count, task % count) * step
        self.used = minimum(self.tiles, ceildiv(parts.rows - self.first, self.tall))
        start, stop = self._start()
        blocks = ceildiv(node.length, self.block)
        with writer.loop("block", start // self.block, ceildiv(stop, self.block), blocks) as block:
            base = block * self.block
            self._pack(base)
            with writer.loop("tile", 0, self.used, self.tiles) as tile:
                self._attend(tile, base)
        self._finish()
        return task

    def _read(self, memory: Scratch, place: Index) -> Value:
        return self.writer.read(memory, place, stable=False)

    def _write(self, memory: Scratch, place: Index, value: Value) -> None:
        self.writer.write(memory, place + self.lane, self.writer.cast(value, self.node.dtype))

    @contextmanager
    def _vectors(self, size: Index) -> Iterator[Index]:
        with self.writer.loop("vector", 0, ceildiv(size, self.lanes)) as vector:
            yield vector * self.lanes

    @contextmanager
    def _row_vectors(self) -> Iterator[tuple[Index, Index]]:
        """Each tile, and the first row of each of its vectors."""
        with self.writer.loop("tile", 0, self.used, self.tiles) as tile, self._vectors(self.tall) as part:
            yield tile, part

    def _turn(self, read: Callable[[int], Value]) -> Iterator[tuple[int, Register]]:
        return enumerate(self.writer.transpose(map(read, range(self.lanes)), self.lane))

    def _rows_at(self, tile: Index, part: Index) -> Point:
        overruns = self.parts.rows % self.tall != 0
        return self.parts.at_row(self.point, self.first + tile * self.tall + part + self.lane, overruns)

    def _copy(self, scalar: Scalar, point: Point, var: Index, memory: Scratch, place: Index, size: Index) -> None:
        with self._vectors(size) as at:
            self._write(memory, place + at, self.parts.load(scalar, point, var, at + self.lane))

    def _start(self) -> tuple[Index, Index]:
        """Packs the queries, clears the sums, and gives the range of keys that any row sees."""
        node, writer, parts = self.node, self.writer, self.parts
        start, stop = writer.declare(writer.number(node.length)), writer.declare(writer.number(0))
        with self._row_vectors() as (tile, part):
            for scalar, var, depth, packed in zip(node.queries, parts.along, self.depths, self.queries, strict=True):
                with writer.loop("row", 0, self.lanes) as each:
                    row = minimum(self.first + tile * self.tall + part + each, parts.rows - 1)
                    point = parts.at_row(self.point, parts.named("row", parts.rows, row), False)
                    self._copy(scalar, point, var, self.turned, each * depth, depth)
                with self._vectors(depth) as at:
                    for n, column in self._turn(lambda n: self._read(self.turned, n * depth + at + self.lane)):  # noqa: B023
                        self._write(packed, (tile * depth + at + n) * self.tall + part, column)
            with writer.loop("channel", 0, self.width) as channel:
                self._write(self.sums, (tile * self.width + channel) * self.tall + part, writer.constant(0, node.dtype))
            self._write(self.tops, tile * self.tall + part, writer.constant(node.dtype.lowest, node.dtype))
            self._write(self.totals, tile * self.tall + part, writer.constant(0, node.dtype))
            if not node.sees_all:
                for op, end, ends in zip(
                    ("min", "max"), (start, stop), parts.limits(self._rows_at(tile, part)), strict=True
                ):
                    writer.assign(end, writer.compute(op, end, writer.fold(op, ends, self.lane)))
        return (0, node.length) if node.sees_all else (parts.index(start, node.length), parts.index(stop, node.length))

    def _pack(self, base: Index) -> None:
        """Past the last key, a group repeats it."""
        node, parts = self.node, self.parts
        count = minimum(self.block, rounded_up(node.length - base, self.group))
        with self.writer.loop("key", 0, count, self.block) as key:
            real = parts.named("key", node.length, minimum(base + key, node.length - 1))
            point = parts.at(self.point, parts.key, real, False)
            for scalar, var, depth, packed in zip(node.keys, parts.along, self.depths, self.keys, strict=True):
                self._copy(scalar, point, var, packed, key * depth, depth)
            self._copy(node.value, point, parts.channel, self.values, key * self.width, self.width)

    def _attend(self, tile: Index, base: Index) -> None:
        node, writer, parts = self.node, self.writer, self.parts
        offsets = range(0, self.tall, self.lanes)
        rows = [self._rows_at(tile, part) for part in offsets]
        first: Index = 0
        end, ranges = minimum(self.block, node.length - base), []
        if not node.sees_all:

            def within(limit: Value) -> Value:
                inside = parts.clamped(writer.compute("sub", limit, writer.number(base)), writer.number(self.block))
                return writer.cast(inside, DType.I32)

            ranges = [tuple(map(within, parts.limits(point))) for point in rows]
            first, end = (
                parts.index(writer.fold(op, writer.compute(op, *ends), self.lane), self.block)
                for op, ends in zip(("min", "max"), zip(*ranges, strict=True), strict=True)
            )
        with writer.when(writer.mask([] if node.sees_all else [end - 1 - first])):
            with writer.loop("group", first // self.group, ceildiv(end, self.group), self.block // self.group) as group:
                for which in range(len(self.depths)):
                    self._multiply(which, tile, group * self.group)
            tops = [writer.declare(self._read(self.tops, tile * self.tall + part + self.lane)) for part in offsets]
            with writer.loop("key", first, end, self.block) as key:
                for n, (part, point) in enumerate(zip(offsets, rows, strict=True)):
                    place, seen, number = key * self.tall + part, None, writer.number(key, DType.I32)
                    if ranges:
                        ends = writer.compute("le", ranges[n][0], number), writer.compute("lt", number, ranges[n][1])
                        seen = writer.compute("and", *ends)
                    products = [self._read(scores, place + self.lane) for scores in self.scores]
                    score = parts.score(parts.at(point, parts.key, base + key, False), products, seen)
                    self._write(self.scores[0], place, score)
                    if node.softmax:
                        writer.assign(tops[n], writer.compute("max", tops[n], score))
            self._add_values(tile, first, end, self._soften(tile, first, end, tops) if node.softmax else None)

    def _outer_products(
        self, sums: list[list[Register]], vectors: Scratch, start: Index, scalars: Scratch, places: Sequence[Index]
    ) -> None:
        rows = [self._read(vectors, start + part * self.lanes + self.lane) for part in range(_VECTORS)]
        for place, totals in zip(places, sums, strict=True):
            factor = self._read(scalars, place)
            for total, row in zip(totals, rows, strict=True):
                self.writer.assign(total, self.writer.compute("fma", factor, row, total))

    def _keep(self, sums: list[list[Register]], memory: Scratch, start: Index) -> None:
        for n, total in enumerate(total for totals in sums for total in totals):
            self._write(memory, start + n * self.lanes, total)

    def _multiply(self, number: int, tile: Index, key: Index) -> None:
        writer, depth, zero = self.writer, self.depths[number], self.writer.constant(0, self.node.dtype)
        sums = [[writer.declare(zero, (self.lane,)) for _ in range(_VECTORS)] for _ in range(self.group)]
        with writer.loop("channel", 0, self.node.depths[number], stages=2) as at:
            places = [(key + n) * depth + at for n in range(self.group)]
            self._outer_products(sums, self.queries[number], (tile * depth + at) * self.tall, self.keys[number], places)
        self._keep(sums, self.scores[number], key * self.tall)

    def _soften(self, tile: Index, first: Index, end: Index, tops: Sequence[Value]) -> list[Value]:
        """Turns the scores into weights, and gives the factor by which the sums so far shrink."""
        writer, fades = self.writer, []
        shifts = list(map(self.parts.shift, tops))
        totals = [writer.declare(writer.constant(0, self.node.dtype), (self.lane,)) for _ in tops]
        with writer.loop("key", first, end, self.block) as key:
            for n, (shift, total) in enumerate(zip(shifts, totals, strict=True)):
                place = key * self.tall + n * self.lanes
                weight = writer.compute(
                    "exp", writer.compute("sub", self._read(self.scores[0], place + self.lane), shift)
                )
                self._write(self.scores[0], place, weight)
                writer.assign(total, writer.compute("add", total, weight))
        for n, (top, shift, total) in enumerate(zip(tops, shifts, totals, strict=True)):
            place = tile * self.tall + n * self.lanes
            fades.append(writer.compute("exp", writer.compute("sub", self._read(self.tops, place + self.lane), shift)))
            self._write(
                self.totals, place, writer.compute("fma", self._read(self.totals, place + self.lane), fades[n], total)
            )
            self._write(self.tops, place, top)
        return fades

    def _add_values(self, tile: Index, first: Index, end: Index, fades: Sequence[Value] | None) -> None:
        writer, zero = self.writer, self.writer.constant(0, self.node.dtype)
        with writer.loop("group", 0, ceildiv(self.node.width, self.group)) as group:
            channel = group * self.group
            sums = [[writer.declare(zero, (self.lane,)) for _ in range(_VECTORS)] for _ in range(self.group)]
            with writer.loop("key", first, end, self.block, stages=2) as key:
                places = [key * self.width + channel + n for n in range(self.group)]
                self._outer_products(sums, self.scores[0], key * self.tall, self.values, places)
            for n, totals in enumerate(sums):
                self._add_channel(tile, channel + n, totals, fades)

    def _add_channel(self, tile: Index, channel: Index, totals: Sequence[Value], fades: Sequence[Value] | None) -> None:
        for n, total in enumerate(totals):
            place = (tile * self.width + channel) * self.tall + n * self.lanes
            old, compute = self._read(self.sums, place + self.lane), self.writer.compute
            self._write(self.sums, place, compute("fma", old, fades[n], total) if fades else compute("add", old, total))

    def _finish(self) -> None:
        node, writer, parts = self.node, self.writer, self.parts
        with self._row_vectors() as (tile, part):
            own = tile * self.tall + part
            total = self._read(self.totals, own + self.lane)
            with self._vectors(node.width) as at:

                def result(n: int) -> Value:
                    sums = self._read(self.sums, (tile * self.width + at + n) * self.tall + part + self.lane)
                    return parts.normalised(sums, total) if node.softmax else sums

                for n, row in self._turn(result):
                    self._write(self.turned, n * self.width + at, row)
            with writer.loop("row", 0, minimum(self.lanes, parts.rows - self.first - own), self.lanes) as each:
                point = parts.at_row(self.point, parts.named("row", parts.rows, self.first + own + each), False)
                with self._vectors(node.width) as at:
                    parts.finish(point, at + self.lane, self._read(self.turned, each * self.width + at + self.lane))
                parts.finish_statistics(point, self._read(self.tops, own + each), self._read(self.totals, own + each))
