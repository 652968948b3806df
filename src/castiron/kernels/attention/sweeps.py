"""Which steps a tile of rows takes. Those that no row needs are skipped, and those that all rows see need no mask."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from castiron.ir.index import Index, Var, ceildiv, maximum, minimum
from castiron.ir.kernel import Value
from castiron.ir.scalar import position
from castiron.kernels.attention.operands import ScoredOperands
from castiron.kernels.emitter import Point
from castiron.kernels.loops import standing_at


@dataclass(frozen=True)
class Sweep:
    """A loop from `first` to below `end`. `place` gives the block of steps for each count."""

    first: Index
    end: Index
    is_masked: bool = False  # the node's `visible` may be false
    start: Value | None = None  # each row's range, where it may end within a block
    stop: Value | None = None
    place: Callable[[Index], Index] = lambda count: count
    is_tail: bool = False  # it is the one block that hangs over the last step
    is_listed: bool = False

    def stages(self, buffers: int) -> int:
        """Triton shares a loop's stages between the reads of a list and those that depend on them."""
        return 2 * buffers - 1 if self.is_listed else buffers


class Sweeps:
    """`rows` stands at the tile's rows, along the lane `row`, and `corner` at its first. A block has `size` steps.

    Rows past the end may compute anything, unless the kernel `sums_rows`.
    """

    def __init__(
        self,
        operands: ScoredOperands[Any],
        rows: Point,
        corner: Point,
        row: Var,
        size: int,
        sums_rows: bool = False,
    ) -> None:
        self._operands, self._node, self._writer = operands, operands.node, operands.writer
        self._rows, self._corner, self._row, self._size = rows, corner, row, size
        self._blocks = ceildiv(self._node.steps, size)
        self._is_ragged = sums_rows and bool(operands.emitter.mask(rows))

    def in_one(self, unit: int) -> Iterator[Sweep]:
        """For a kernel that finds the masks itself, and works on so many steps at a time."""
        if self._node.sees_all:
            yield Sweep(0, self._blocks, stop=self._last(unit))
            return
        start, stop = self._operands.limits(self._rows)
        yield Sweep(
            self._limit("min", start) // self._size, ceildiv(self._limit("max", stop), self._size), True, start, stop
        )

    def all(self) -> Iterator[Sweep]:
        node = self._node
        sweeps = (
            self._listed() if node.tiles else self._whole() if node.sees_all and not self._is_ragged else self._ranged()
        )
        return (sweep for sweep in sweeps if sweep.first != sweep.end)

    def _last(self, unit: int) -> Value | None:
        return None if self._node.steps % unit == 0 else self._writer.number(self._node.steps)

    def _whole(self) -> Iterator[Sweep]:
        whole = self._node.steps // self._size
        yield Sweep(0, whole)
        yield Sweep(whole, self._blocks, stop=self._last(self._size), is_tail=True)

    def _limit(self, op: str, value: Value) -> Index:
        varies = self._row in self._writer.lanes_of(value)
        return self._operands.index(self._writer.fold(op, value, self._row) if varies else value, self._node.steps)

    def _block(self, name: str, index: Index) -> Index:
        return self._operands.named(name, self._blocks + 1, index)

    def _ranged(self) -> Iterator[Sweep]:
        node, writer, size = self._node, self._writer, self._size
        start, stop = self._operands.limits(self._rows)
        counted = writer.mask() if self._is_ragged else self._operands.emitter.mask(self._rows)
        end = self._block("end", ceildiv(self._limit("max", stop), size))
        clear_end = minimum(self._limit("min", writer.where(counted, stop, writer.number(node.steps))) // size, end)
        if node.start == position(0):
            whole = self._block("whole", clear_end)
            yield Sweep(0, whole)
            yield Sweep(whole, end, stop=stop)
            return
        clear = self._block("clear", minimum(ceildiv(self._limit("max", writer.where(counted, start)), size), end))
        gap = self._block("gap", maximum(clear_end - clear, 0))
        first = self._block("first", minimum(self._limit("min", start) // size, clear))

        def around(count: Index) -> Index:
            return writer.variable("block", self._blocks, count + gap * minimum(maximum(count - clear + 1, 0), 1))

        yield Sweep(clear, clear + gap)
        yield Sweep(first, end - gap, False, start, stop, around)

    def _listed(self) -> Iterator[Sweep]:
        operands, writer, (*counts, order) = self._operands, self._writer, self._node.tiles
        clear, end = (operands.value(count, self._corner, {}) for count in counts)
        stop = self._last(self._size)
        if self._is_ragged:
            stop = writer.where(operands.emitter.mask(self._rows), writer.number(self._node.steps))
            is_whole = writer.fold("min", writer.test(operands.emitter.mask(self._rows)), self._row)
            clear = writer.compute("select", is_whole, clear, writer.constant(0, clear.dtype))

        def listed(count: Index) -> Index:
            at = standing_at(self._corner, [self._node.step_axis], count * self._size)
            return writer.variable("block", self._blocks, operands.value(order, at, {}))

        middle = operands.index(clear, self._blocks)
        yield Sweep(0, middle, place=listed, is_listed=True)
        yield Sweep(middle, operands.index(end, self._blocks), True, None, stop, listed, is_listed=True)
