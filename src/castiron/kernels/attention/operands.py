"""How an attention kernel reads its queries, keys, values and score function, and stores its result."""

from collections.abc import Sequence
from dataclasses import replace

from castiron.ir.attention import Attention, with_scores
from castiron.ir.dtype import DType
from castiron.ir.graph import Empty
from castiron.ir.index import Atom, Index, Var, product
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import Shape, axes, unflatten
from castiron.ir.scalar import Load, Scalar
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.contraction import inlined
from castiron.kernels.matmul.operands import take_apart


def _placed(variables: Sequence[Index], indices: Sequence[Index]) -> dict[Atom, Index]:
    return {var: index for var, index in zip(variables, indices, strict=True) if isinstance(var, Var)}


class Operands:
    """The logical variables are the node's own axes. Rows that share their keys are numbered as one run."""

    def __init__(self, node: Attention, emitter: Emitter) -> None:
        self.node, self.emitter, self.writer = node, emitter, emitter.writer
        self.axes, rank, shared = axes(node.space), len(node.shape), node.row_axes
        self.column, self.key, self.channel, *self.along = self.axes[rank - 1 :]
        self._rows = [self.axes[n] for n in shared]
        self._batch = [self.axes[n] for n in range(rank - 1) if n not in shared]
        self._row_sizes = [node.shape[n] for n in shared]
        self._batch_sizes = [node.shape[n] for n in range(rank - 1) if n not in shared]
        self.rows, self.batch = product(self._row_sizes), product(self._batch_sizes)
        self._products = [Empty((), node.dtype, node.device) for _ in node.queries]
        self._score = with_scores(node.score, lambda number: Load(self._products[number], ()))

    def named(self, name: str, extent: Index, index: Index) -> Index:
        """An index below `extent` as a variable, which keeps the expressions that use it short."""
        return index if isinstance(index, int | Var) else self.writer.bind(name, extent, index)

    def in_batch(self, number: Index) -> Point:
        indices = unflatten(number, self._batch_sizes)
        named = [self.named("batch", size, index) for size, index in zip(self._batch_sizes, indices, strict=True)]
        return Point(_placed(self._batch, named))

    def at_row(self, point: Point, row: Index, may_overrun: bool = True) -> Point:
        places = _placed(self._rows, unflatten(row, self._row_sizes))
        return point.inside(places, {var: (self.rows - 1 - row,) for var in places if may_overrun})  # type: ignore[misc]

    def at(self, point: Point, var: Index, index: Index, may_overrun: bool = True) -> Point:
        """The point with one more of the axes placed."""
        if not isinstance(var, Var):
            return point.inside({})
        return point.inside({var: index}, {var: (var.extent - 1 - index,)} if may_overrun else {})

    def load(self, scalar: Scalar, point: Point, var: Index, index: Index) -> Value:
        """A query, a key or a value, which runs along `var`. It is zero past that end, and past the point's limits."""
        operand = take_apart(inlined(scalar))
        operand = operand if operand.scale is None else replace(operand, core=scalar, bounds=(), scale=None)
        writer, extent = self.writer, var.extent if isinstance(var, Var) else 1
        point = replace(self.at(point, var, index, False), bounds=(*operand.bounds, extent - 1 - index))
        value = self.emitter.scalar(self.node, operand.core, self.axes, point)
        if operand.is_load:
            return value
        return writer.compute("select", writer.test(self.emitter.mask(point)), value, writer.constant(0, value.dtype))

    def limits(self, point: Point) -> tuple[Value, Value]:
        """The range of keys of each row, as int64 within the keys that there are."""
        writer, length = self.writer, self.writer.number(self.node.length)
        ends = (self.emitter.scalar(self.node, end, self.axes, point) for end in (self.node.start, self.node.stop))
        start, stop = (self.clamped(end, length) for end in ends)
        real = writer.test(self.emitter.mask(point))
        used = writer.compute("and", real, writer.compute("lt", start, stop))
        zero = writer.constant(0, DType.I64)
        return writer.compute("select", used, start, length), writer.compute("select", used, stop, zero)

    def clamped(self, value: Value, high: Value) -> Value:
        return self.writer.compute("min", self.writer.compute("max", value, self.writer.constant(0, value.dtype)), high)

    def index(self, value: Value, high: Index) -> Index:
        """An integer from 0 to `high`, for the limits of a loop."""
        return self.writer.bind("limit", high + 1, value if isinstance(value, Register) else self.writer.declare(value))

    def score(self, point: Point, products: Sequence[Value], seen: Value | None = None) -> Value:
        point = point.inside({})
        point.members.update(zip(self._products, products, strict=True))
        value = self.emitter.scalar(self.node, self._score, self.axes, point)
        hidden = self.writer.constant(self.node.dtype.lowest if self.node.softmax else 0, self.node.dtype)
        return value if seen is None else self.writer.compute("select", seen, value, hidden)

    def finish(self, point: Point, channel: Index, value: Value) -> None:
        if isinstance(self.column, Var):
            point = point.inside({self.column: channel}, {self.column: (self.node.width - 1 - channel,)})
        elif lanes := self.writer.lanes_of(channel):  # the one channel there is, and zeros
            first = self.writer.test(self.writer.mask([-channel]))
            value = self.writer.compute("select", first, value, self.writer.constant(0, value.dtype))
            value = self.writer.fold("add", value, lanes[0])
        self.emitter.finish(self._position(self.column), value, point)

    def finish_statistics(self, point: Point, top: Value, total: Value) -> None:
        for column, value in enumerate((top, total) if self.node.has_statistics else ()):
            self.emitter.finish(self._position(self.node.width + column), value, point)

    def _position(self, column: Index) -> Shape:
        return (*self.axes[: len(self.node.shape) - 1], column)
