"""Attention on a GPU. A task keeps a tile of rows in registers, and multiplies it by one tile of keys after another."""

import math
from dataclasses import dataclass

from castiron.ir.attention import Attention
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, interval, minimum, product
from castiron.ir.kernel import Dot, Register, Value
from castiron.ir.scalar import position
from castiron.ir.target import Target
from castiron.kernels.attention.parts import Parts
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.gpu_parts import spread
from castiron.kernels.matmul.contraction import inlined
from castiron.kernels.matmul.operands import take_apart


@dataclass(frozen=True)
class Tiles:
    rows: int
    keys: int
    warps: int
    stages: int


def _covering(size: Index) -> int:
    """The extent of a lane that holds all of `size`, and that a Dot accepts."""
    return max(16, 1 << (int(interval(size)[1]) - 1).bit_length())


def choose_tiles(node: Attention, target: Target) -> Tiles:
    size = max(2, *(take_apart(inlined(x)).core.dtype.size for x in (node.value, *node.keys, *node.queries)))
    rows = estimate(product(node.shape[axis] for axis in node.row_axes))
    depth, width = sum(map(_covering, node.depths)), _covering(node.width)
    if size > 2:  # without tensor cores, larger tiles spill
        return Tiles(16 if rows <= 16 or width > 64 else 32, 32 if depth + width <= 256 else 16, 4, 1)
    # Hopper was measured to be faster with more, smaller tasks, whose products overlap each other's softmax.
    plenty = estimate(product(node.shape[:-1])) >= 256 * target.processors and "wgmma" not in target.features
    tall = (
        128 if rows >= 512 and plenty and len(node.depths) == 1 and width <= 128 else min(64, _covering(max(rows, 1)))
    )
    warps = 8 if tall * width > 8192 else 4
    for keys, stages in ((64, 3), (64, 2), (32, 2)):
        # Each stage may also hold a tile of a mask.
        if 2 * (stages * keys * (depth + width + tall) + tall * (depth + keys)) <= target.shared_bytes:
            return Tiles(tall, keys, warps, stages if interval(node.length)[1] > keys else 1)
    return Tiles(min(tall, 32), 16, 4, 1)


class Flash:
    def __init__(self, node: Attention, emitter: Emitter, tiles: Tiles, wide: bool) -> None:
        self.counter = DType.I64 if wide else DType.I32
        self.node, self.tiles, self.writer = node, tiles, emitter.writer
        self.parts = Parts(node, emitter)
        lane = self.writer.lane
        self.row, self.key = lane("m", tiles.rows), lane("n", tiles.keys)
        self.along = [lane(f"d{n}", _covering(depth)) for n, depth in enumerate(node.depths)]
        self.channel = lane("c", _covering(node.width))

    def write(self) -> Var:
        """Writes the kernel's statements, and gives its task."""
        node, writer, parts, step = self.node, self.writer, self.parts, self.tiles.keys
        count = ceildiv(parts.rows, self.tiles.rows)
        task = Var("task", parts.batch * count)
        # Later rows of a causal attention take longest, so they go first.
        tile = 0 if count == 1 else writer.bind("tile", count, count - 1 - task % count)
        point = parts.at_row(parts.in_batch(task // count), tile * self.tiles.rows + self.row)
        self.queries = [parts.load(x, point, *at) for x, *at in zip(node.queries, parts.along, self.along, strict=True)]
        zero = writer.constant(0, node.dtype)
        self.sums = writer.declare(zero, (self.row, self.channel))
        self.top = writer.declare(writer.constant(node.dtype.lowest, node.dtype), (self.row,))
        self.total = writer.declare(zero, (self.row,))

        if node.sees_all:
            whole = node.length // step
            self._sweep(point, 0, whole)
            self._sweep(point, whole, ceildiv(node.length, step), stop=writer.number(node.length))
        else:
            start, stop = parts.limits(point)
            end = ceildiv(self._limit("max", stop), step)
            if node.start == position(0):  # tiles that every row sees need no mask
                real = writer.test(parts.emitter.mask(point))
                whole = self._limit("min", writer.compute("select", real, stop, writer.number(node.length))) // step
                whole = parts.named("whole", node.length // step + 1, minimum(whole, end))
                self._sweep(point, 0, whole)
                self._sweep(point, whole, end, stop=stop)
            else:
                self._sweep(point, self._limit("min", start) // step, end, start, stop)

        result = parts.normalised(self.sums, self.total) if node.softmax else self.sums
        values = result, self.top, self.total
        if not node.row_axes:  # the tile only repeats one row
            values = tuple(writer.fold("max", value, self.row) for value in values)  # type: ignore[assignment]
        parts.finish(point, self.channel, values[0])
        parts.finish_statistics(point, *values[1:])
        return task

    def _limit(self, op: str, value: Value) -> Index:
        varies = self.row in self.writer.lanes_of(value)
        return self.parts.index(self.writer.fold(op, value, self.row) if varies else value, self.node.length)

    def _sweep(
        self, rows: Point, first: Index, end: Index, start: Value | None = None, stop: Value | None = None
    ) -> None:
        node, writer, parts, counter = self.node, self.writer, self.parts, self.counter
        if first == end:
            return
        with writer.loop("step", first, end, ceildiv(node.length, self.tiles.keys), self.tiles.stages) as step:
            key = step * self.tiles.keys + self.key
            point = parts.at(rows, parts.key, key, stop is not None)
            # The rows' limits must not reach the keys, or a key would take on their lane.
            keys = Point(point.places, {var: bounds for var, bounds in point.limits.items() if var == parts.key})
            products = [
                self._dot(query, parts.load(scalar, keys, var, lane), lane, self.key)
                for query, scalar, var, lane in zip(self.queries, node.keys, parts.along, self.along, strict=True)
            ]
            number = writer.number(key, counter)
            seen = None if stop is None else writer.compute("lt", number, writer.cast(stop, counter))
            if seen is not None and start is not None:
                seen = writer.compute("and", seen, writer.compute("le", writer.cast(start, counter), number))
            weights: Value = spread(writer, parts.score(point, products, seen), self.row, self.key)
            sums: Value = self.sums
            values = parts.load(node.value, keys, parts.channel, self.channel)
            if node.softmax:
                weights, sums = self._soften(weights, values.dtype)
            if values.dtype in (DType.F16, DType.BF16):
                weights = writer.cast(weights, values.dtype)
            writer.assign(self.sums, self._dot(weights, values, self.key, self.channel, sums))

    def _soften(self, scores: Value, dtype: DType) -> tuple[Value, Value]:
        """This tile's weights, and the sums so far, both relative to the largest score so far."""
        writer = self.writer
        top = writer.compute("max", self.top, writer.fold("max", scores, self.key))
        shift = self.parts.shift(top)

        def power(value: Value) -> Value:
            exponent = writer.compute("sub", value, shift)
            if dtype.size > 2:
                return writer.compute("exp", exponent)
            return writer.compute(
                "exp2", writer.compute("mul", exponent, writer.constant(math.log2(math.e), top.dtype))
            )

        weights, fade = power(scores), power(self.top)
        writer.assign(self.total, writer.compute("fma", self.total, fade, writer.fold("add", weights, self.key)))
        writer.assign(self.top, top)
        return weights, writer.compute("mul", self.sums, fade)

    def _dot(self, left: Value, right: Value, along: Var, across: Var, total: Value | None = None) -> Register:
        writer, dtype = self.writer, self.node.dtype
        if left.dtype is not right.dtype or left.dtype not in (DType.F16, DType.BF16):
            left, right = writer.cast(left, dtype), writer.cast(right, dtype)
        operands = spread(writer, left, self.row, along), spread(writer, right, across, along)
        total = spread(writer, writer.constant(0, dtype) if total is None else total, self.row, across)
        result = writer.register(dtype, total.lanes)
        writer.append(Dot(result, *operands, total, along))
        return result
