"""How an attention kernel reads its queries, keys, values and score function, and stores its result."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from castiron.ir.attention import MODIFIED, Attention, Scored, with_scores
from castiron.ir.dtype import DType
from castiron.ir.graph import Empty
from castiron.ir.index import Index, Var, product
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import axes
from castiron.ir.scalar import Load, Scalar
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import standing_at
from castiron.kernels.matmul.contraction import inlined
from castiron.kernels.matmul.operands import take_apart

Anchor = TypeVar("Anchor", bound=Scored)


class ScoredOperands(Generic[Anchor]):
    """The logical variables are the node's own axes."""

    def __init__(self, node: Anchor, emitter: Emitter) -> None:
        self.node, self.emitter, self.writer, self.axes = node, emitter, emitter.writer, axes(node.space)
        self._scores = {number: Empty((), node.dtype, node.device) for number in (0, 1, MODIFIED)}

    def named(self, name: str, extent: Index, index: Index) -> Index:
        """An index below `extent` as a variable, which keeps the expressions that use it short."""
        return index if isinstance(index, int | Var) else self.writer.bind(name, extent, index)

    def load(self, scalar: Scalar, point: Point, var: Index, index: Index) -> Value:
        """A query, a key or a value, which runs along `var`. It is zero past that end, and past the point's limits."""
        operand = take_apart(inlined(scalar))
        operand = operand if operand.scale is None else replace(operand, core=scalar, bounds=(), scale=None)
        extent = var.extent if isinstance(var, Var) else 1
        point = replace(standing_at(point, [var], index), bounds=(*operand.bounds, extent - 1 - index))
        value = self.emitter.scalar(self.node, operand.core, self.axes, point)
        return value if operand.is_load else self.writer.where(self.emitter.mask(point), value)

    def limits(self, point: Point) -> tuple[Value, Value]:
        """The range of each row, as int64 within the steps that there are."""
        writer, length = self.writer, self.writer.number(self.node.steps)
        ends = (self.emitter.scalar(self.node, end, self.axes, point) for end in (self.node.start, self.node.stop))
        start, stop = (writer.clamp(end, self.node.steps) for end in ends)
        used = writer.compute("and", writer.test(self.emitter.mask(point)), writer.compute("lt", start, stop))
        return writer.compute("select", used, start, length), writer.compute("select", used, stop, writer.number(0))

    def index(self, value: Value, high: Index) -> Index:
        """An integer from 0 to `high`, for the limits of a loop."""
        return self.writer.bind("limit", high + 1, value if isinstance(value, Register) else self.writer.declare(value))

    def value(self, scalar: Scalar, point: Point, scores: Mapping[int, Value]) -> Value:
        point = point.inside({})
        point.members.update({self._scores[number]: value for number, value in scores.items()})
        loads = {number: Load(node, ()) for number, node in self._scores.items()}
        return self.emitter.scalar(self.node, with_scores(scalar, loads), self.axes, point)

    def unless_hidden(self, value: Value, seen: Value | None, hidden: float = -math.inf) -> Value:
        return (
            value
            if seen is None
            else self.writer.compute("select", seen, value, self.writer.constant(hidden, value.dtype))
        )

    def dot(self, left: Value, right: Value, total: Value, lanes: tuple[Var, Var, Var], **how: Any) -> Register:
        if left.dtype is not right.dtype or left.dtype not in (DType.F16, DType.BF16):
            left, right = (self.writer.cast(operand, self.node.dtype) for operand in (left, right))
        return self.writer.dot(left, right, total, lanes, **how)


class Operands(ScoredOperands[Attention]):
    """Rows that share their keys are numbered as one run."""

    def __init__(self, node: Attention, emitter: Emitter) -> None:
        super().__init__(node, emitter)
        rank, shared = len(node.shape), node.row_axes
        self.key, self.channel, *self.along = self.axes[rank:]
        moving = [(n, axis) for n, axis in enumerate(self.axes[: rank - 1]) if isinstance(axis, Var)]
        self._rows, self._batch = ([axis for n, axis in moving if (n in shared) is kind] for kind in (True, False))
        self.rows, self.batch = (product(axis.extent for axis in group) for group in (self._rows, self._batch))

    def at_row(self, batch: Index, row: Index, may_overrun: bool) -> Point:
        places = standing_at(Point(), self._batch, batch).places
        point = Point({axis: self.named("batch", axis.extent, places[axis]) for axis in self._batch})
        return standing_at(point, self._rows, row, (self.rows - 1 - row,) * may_overrun)

    def finish(self, point: Point, channel: Index, results: dict[str, Value]) -> None:
        if self.node.width == 1 and (lanes := self.writer.lanes_of(channel)):  # the one channel there is, and zeros
            results["values"] = self.writer.fold("add", self.writer.where([-channel], results["values"]), lanes[0])
        nodes = [member.node for member in self.emitter.job.members if isinstance(member.node, Attention)]
        for shape in dict.fromkeys(node.shape for node in nodes):
            value, *more = (results[node.result] for node in nodes if node.shape == shape)
            at = standing_at(point, [axes(shape)[-1]], channel, (shape[-1] - 1 - channel,)) if shape[-1] != 1 else point
            self.emitter.finish(axes(shape), value, at, *more, points=product(shape))
