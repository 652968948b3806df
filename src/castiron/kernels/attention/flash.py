"""The tile program of flash attention. A task multiplies a tile of query rows by one block of keys after another."""

import math

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, minimum
from castiron.ir.kernel import Register, Value
from castiron.ir.scalar import position
from castiron.kernels.attention.staging import Staging, Visible
from castiron.kernels.emitter import Point
from castiron.kernels.loops import standing_at


class FlashAttention:
    def __init__(self, staging: Staging) -> None:
        self.staging, self.config, self.operands = staging, staging.config, staging.operands
        self.node, self.writer, self.row, self.key = staging.node, staging.writer, staging.row, staging.key

    def write(self) -> Var:
        """Writes the kernel's statements, and gives its task."""
        node, writer, operands, staging = self.node, self.writer, self.operands, self.staging
        count = ceildiv(operands.rows, self.config.block_m)
        task = Var("task", operands.batch * count)
        # Later rows of a causal attention take longest, so they go first.
        first = 0 if count == 1 else writer.bind("tile", count, count - 1 - task % count) * self.config.block_m
        point = operands.at_row(task // count, first + self.row, operands.rows % staging.row_unit != 0)
        staging.begin(operands.rows - first)
        queries = zip(node.queries, operands.along, staging.along, strict=True)
        self.queries = [staging.operand(operands.load(x, point, var, d), self.row, d) for x, var, d in queries]
        self.sums = writer.declare(self._constant(0), (self.row, staging.channel))
        self.row_max = writer.declare(self._constant(node.dtype.lowest), (self.row,))
        self.row_sum = writer.declare(self._constant(0), (self.row,))
        self._all_keys(point)
        staging.end()
        results = {
            "values": self._normalised() if node.softmax else self.sums,
            "max": self.row_max,
            "sum": self.row_sum,
        }
        if not node.row_axes and self.row.extent != 1:  # the tile only repeats one row
            results = {name: writer.fold("max", value, self.row) for name, value in results.items()}
        operands.finish(point, staging.channel, results)
        return task

    def _constant(self, value: float) -> Value:
        return self.writer.constant(value, self.node.dtype)

    def _all_keys(self, point: Point) -> None:
        """Skips the blocks that no row sees. Those that every row sees need no mask."""
        node, writer, operands, step = self.node, self.writer, self.operands, self.config.block_n
        if node.sees_all:
            whole = node.length // step if self.staging.peels else 0
            self._sweep(point, 0, whole)
            stop = None if node.length % self.staging.key_unit == 0 else writer.number(node.length)
            self._sweep(point, whole, ceildiv(node.length, step), stop=stop)
            return
        start, stop = operands.limits(point)
        end = ceildiv(self._limit("max", stop), step)
        if node.start == position(0) and self.staging.peels:
            whole = (
                self._limit("min", writer.where(operands.emitter.mask(point), stop, writer.number(node.length))) // step
            )
            whole = operands.named("whole", node.length // step + 1, minimum(whole, end))
            self._sweep(point, 0, whole)
            self._sweep(point, whole, end, stop=stop)
        else:
            self._sweep(point, self._limit("min", start) // step, end, start, stop)

    def _limit(self, op: str, value: Value) -> Index:
        varies = self.row in self.writer.lanes_of(value)
        return self.operands.index(self.writer.fold(op, value, self.row) if varies else value, self.node.length)

    def _sweep(
        self, rows: Point, first: Index, end: Index, start: Value | None = None, stop: Value | None = None
    ) -> None:
        node, writer, operands, staging, size = self.node, self.writer, self.operands, self.staging, self.config.block_n
        if first == end:
            return
        with writer.loop("step", first, end, ceildiv(node.length, size), self.config.stages) as step:
            staging.begin_step(node.length - step * size)
            key = step * size + self.key
            point = standing_at(rows, [operands.key], key, () if stop is None else (node.length - 1 - key,))
            # The rows' limits must not reach the keys, or a key would take on their lane.
            at = Point(point.places, {var: bounds for var, bounds in point.limits.items() if var == operands.key})
            scalars = zip((*node.keys, node.value), (*operands.along, operands.channel), strict=True)
            *keys, values = (
                staging.operand(operands.load(scalar, at, var, lane), self.key, lane)
                for (scalar, var), lane in zip(scalars, (*staging.along, staging.channel), strict=True)
            )
            for visible in staging.row_tiles(step * size, start, stop):
                pairs = zip(self.queries, keys, staging.along, strict=True)
                products = [self._dot(query, key, self._constant(0), self.key, lane) for query, key, lane in pairs]
                weights: Value = writer.spread(operands.score(point, products, self._seen(visible)), self.row, self.key)
                sums: Value = self.sums
                if node.softmax:
                    weights, sums = self._online_softmax(weights, values.dtype)
                if values.dtype in (DType.F16, DType.BF16):
                    weights = writer.cast(weights, values.dtype)
                writer.assign(self.sums, self._dot(weights, values, sums, staging.channel, self.key))

    def _seen(self, visible: Visible) -> Value | None:
        if visible is None:
            return None
        (number, start, stop), compute = visible, self.writer.compute
        seen = compute("lt", number, stop)
        return seen if start is None else compute("and", seen, compute("le", start, number))

    def _online_softmax(self, scores: Value, dtype: DType) -> tuple[Value, Value]:
        """This block's weights, and the sums so far, both relative to the largest score so far."""
        writer, compute = self.writer, self.writer.compute
        row_max = compute("max", self.row_max, writer.fold("max", scores, self.key))
        # A row that has seen only -inf must not turn into NaN.
        is_empty = compute("eq", row_max, self._constant(row_max.dtype.lowest))
        shift = compute("select", is_empty, self._constant(0), row_max)

        def power(value: Value) -> Value:
            exponent = compute("sub", value, shift)
            if dtype.size > 2:
                return compute("exp", exponent)
            return compute("exp2", compute("mul", exponent, self._constant(math.log2(math.e))))

        weights = power(scores)
        added, rescale = writer.fold("add", weights, self.key), power(self.row_max)
        writer.assign(self.row_sum, compute("fma", self.row_sum, rescale, added))
        writer.assign(self.row_max, row_max)
        return weights, compute("mul", self.sums, rescale)

    def _normalised(self) -> Value:
        compute = self.writer.compute
        value = compute("mul", self.sums, compute("div", self._constant(1), self.row_sum))
        return compute("select", compute("eq", self.row_sum, self._constant(0)), self._constant(self.node.empty), value)

    def _dot(self, left: Value, right: Value, total: Value, across: Var, along: Var) -> Register:
        writer, dtype = self.writer, self.node.dtype
        if left.dtype is not right.dtype or left.dtype not in (DType.F16, DType.BF16):
            left, right = writer.cast(left, dtype), writer.cast(right, dtype)
        return writer.dot(left, right, total, (self.row, across, along), micro=self.staging.micro_kernel(along))
