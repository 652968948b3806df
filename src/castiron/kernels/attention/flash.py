"""The tile program of flash attention. A task multiplies a tile of query rows by one block of keys after another."""

import math
from typing import cast

from castiron.ir.attention import MODIFIED, Score, scale_of
from castiron.ir.dtype import DType
from castiron.ir.index import Var, ceildiv
from castiron.ir.kernel import Register, Value
from castiron.ir.scalar import rewrite
from castiron.kernels.attention.staging import Staging, Visible
from castiron.kernels.attention.sweeps import Sweep, Sweeps
from castiron.kernels.emitter import Point
from castiron.kernels.loops import standing_at


class FlashAttention:
    def __init__(self, staging: Staging) -> None:
        self.staging, self.config, self.operands = staging, staging.config, staging.operands
        self.node, self.writer, self.row, self.key = staging.node, staging.writer, staging.row, staging.key
        # In 16 bits, a plain scale joins that of exp2 in one multiply-add. The rows' maxima are then in base two.
        node, scale = self.node, scale_of(self.node.score)
        is_plain = node.softmax and node.value.dtype.size == 2 and (node.hidden is None or not node.hidden.children)
        self.scale = scale * math.log2(math.e) if scale and is_plain else None

    def write(self) -> Var:
        """Writes the kernel's statements, and gives its task."""
        node, writer, operands, staging = self.node, self.writer, self.operands, self.staging
        count = ceildiv(operands.rows, self.config.block_m)
        task = Var("task", operands.batch * count)
        # Later rows of a causal attention take longest, so they go first.
        batch, rank = staging.place(task, count)
        first = 0 if count == 1 else writer.bind("tile", count, count - 1 - rank) * self.config.block_m
        point = operands.at_row(batch, first + self.row, operands.rows % staging.row_unit != 0)
        staging.begin(operands.rows - first)
        queries = zip(node.queries, operands.along, staging.along, strict=True)
        self.queries = [staging.operand(operands.load(x, point, var, d), self.row, d) for x, var, d in queries]
        self.sums = writer.declare(self._constant(0), (self.row, staging.channel))
        self.row_max = writer.declare(self._constant(node.dtype.lowest), (self.row,))
        self.row_sum = writer.declare(self._constant(0), (self.row,))
        corner = operands.at_row(batch, first, False)
        sweeps = Sweeps(operands, point, corner, self.row, self.config.block_n)
        for sweep in sweeps.all() if staging.peels else sweeps.in_one(staging.key_unit):
            self._sweep(point, sweep)
        staging.end()
        results = {
            "values": self._normalised() if node.softmax else self.sums,
            "max": writer.compute("mul", self.row_max, self._constant(math.log(2))) if self.scale else self.row_max,
            "sum": self.row_sum,
        }
        if not node.row_axes and self.row.extent != 1:  # the tile only repeats one row
            results = {name: writer.fold("max", value, self.row) for name, value in results.items()}
        operands.finish(point, staging.channel, results)
        return task

    def _constant(self, value: float) -> Value:
        return self.writer.constant(value, self.node.dtype)

    def _sweep(self, rows: Point, sweep: Sweep) -> None:
        node, writer, operands, staging, size = self.node, self.writer, self.operands, self.staging, self.config.block_n
        if sweep.is_tail:  # which comes last
            self.key = staging.key = staging.tail
        start, stop, score = sweep.start, sweep.stop, node.masked_score if sweep.is_masked else node.score
        score = (
            score if self.scale is None else rewrite(score, rule=lambda x: Score(0, x.dtype) if x == node.score else x)
        )
        with writer.loop(
            "step", sweep.first, sweep.end, ceildiv(node.length, size), sweep.stages(self.config.stages)
        ) as count:
            step = sweep.place(count)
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
                scores, seen = dict(enumerate(products)), self._seen(visible)
                weights, sums = operands.value(score, point, scores), cast(Value, self.sums)
                if node.softmax:
                    weights = writer.spread(operands.unless_hidden(weights, seen), self.row, self.key)
                    weights, sums = self._online_softmax(weights, values.dtype)
                weights = operands.value(node.weight, point, scores | {MODIFIED: weights})
                weights = weights if node.softmax else operands.unless_hidden(weights, seen, 0)
                weights = writer.spread(weights, self.row, self.key)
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
        largest: Value = writer.fold("max", scores, self.key)
        row_max = compute(
            "max", self.row_max, compute("mul", largest, self._constant(self.scale)) if self.scale else largest
        )
        # A row that has seen only -inf must not turn into NaN.
        is_empty = compute("eq", row_max, self._constant(row_max.dtype.lowest))
        shift = compute("select", is_empty, self._constant(0), row_max)

        def power(value: Value) -> Value:
            exponent = compute("sub", value, shift)
            if self.scale:
                return compute("exp2", exponent)
            if dtype.size > 2:
                return compute("exp", exponent)
            return compute("exp2", compute("mul", exponent, self._constant(math.log2(math.e))))

        if self.scale:
            weights = compute("exp2", compute("fma", scores, self._constant(self.scale), compute("neg", shift)))
        else:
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
        return self.operands.dot(left, right, total, (self.row, across, along), micro=self.staging.micro_kernel(along))
