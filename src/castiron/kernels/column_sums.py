"""A thread block's share of reductions down columns, in registers. Row kernels and templates' epilogues both use it."""

from collections.abc import Mapping, Sequence

from castiron.ir.graph import Node
from castiron.ir.index import Index, Var
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import Shape, offset
from castiron.ir.partial import Moments, Partial
from castiron.ir.scalar import Const, identity
from castiron.kernels.emitter import Emitter, Point
from castiron.schedule.members import Role

_State = Sequence[Value]  # a total, or else the count, the sum and the sum of squares about the mean


def partials_of(emitter: Emitter) -> list[Partial]:
    return [x.node for x in emitter.job.members if x.role is Role.COLUMNS and isinstance(x.node, Partial)]


class ColumnSums:
    """`down` is the lane along a tile's rows, and `across` that along its columns.

    With `folds_tiles` each tile is folded as it comes, which saves registers. Otherwise there is one fold, at the end.
    """

    def __init__(self, emitter: Emitter, down: Var | None, across: Var | None, folds_tiles: bool = False) -> None:
        self._emitter, self._writer, self._down, self._folds_tiles = emitter, emitter.writer, down, folds_tiles
        rows = [down] if down and not folds_tiles else []
        lanes = [*rows, across] if across else rows
        self._totals: dict[Partial, Sequence[Register]] = {
            node: [
                self._writer.declare(self._neutral(node), each)
                for each in ((rows, lanes, lanes) if isinstance(node, Moments) else (lanes,))
            ]
            for node in partials_of(emitter)
        }

    def _neutral(self, node: Partial) -> Const:
        value = identity(node.op, node.dtype)
        assert isinstance(value, Const)
        return value

    def add(self, *tiles: tuple[Mapping[Node, Value], Value]) -> None:
        """Each tile has some members' values, and says which of its rows exist."""
        writer, reals = self._writer, [real for _, real in tiles]
        for node, totals in self._totals.items():
            if node in tiles[0][0]:
                values = [writer.compute("select", real, each[node], self._neutral(node)) for each, real in tiles]
                new = self._moments(values, reals) if isinstance(node, Moments) else [writer.combine(node.op, values)]
                merged = self._merged(node, totals, self._folded(node, new) if self._folds_tiles else new)
                for total, value in zip(totals, merged, strict=True):
                    writer.assign(total, value)

    def _moments(self, values: Sequence[Value], reals: Sequence[Value]) -> _State:
        writer, do, dtype = self._writer, self._writer.compute, values[0].dtype
        counts, squares = [writer.cast(real, dtype) for real in reals], writer.constant(0, dtype)
        count, total = writer.combine("add", counts), writer.combine("add", values)
        for value, real in zip(values, reals, strict=True) if len(values) > 1 else ():
            gap = do("select", real, do("sub", value, self._mean(count, total)), writer.constant(0, dtype))
            squares = do("fma", gap, gap, squares)
        return [count, total, squares]

    def _mean(self, count: Value, total: Value) -> Value:
        do, one = self._writer.compute, self._writer.constant(1, count.dtype)
        return do("mul", total, do("div", one, do("max", count, one)))  # the division is the same along a row

    def _merged(self, node: Partial, old: _State, new: _State) -> _State:
        do = self._writer.compute
        if not isinstance(node, Moments):
            return [do(node.op, old[0], new[0])]
        # Chan's update. For a single value it is Youngs and Cramer's, whose mean is the value itself.
        count, total = do("add", old[0], new[0]), do("add", old[1], new[1])
        is_single = isinstance(new[2], Const)
        gap = do("sub", new[1] if is_single else self._mean(*new[:2]), self._mean(*old[:2]))
        weighted = do("mul", gap, self._mean(count, do("mul", old[0], new[0])))
        return [count, total, do("fma", weighted, gap, old[2] if is_single else do("add", old[2], new[2]))]

    def _folded(self, node: Partial, state: _State) -> _State:
        writer, do, down = self._writer, self._writer.compute, self._down
        if down is None:
            return state
        if not isinstance(node, Moments):
            return [writer.fold(node.op, state[0], down)]
        count, total = (writer.fold("add", value, down) for value in state[:2])
        gap = do("sub", state[1] if isinstance(state[2], Const) else self._mean(*state[:2]), self._mean(count, total))
        return [count, total, writer.fold("add", do("fma", do("mul", gap, state[0]), gap, state[2]), down)]

    def store(self, part: Index, positions: Mapping[Node, Shape], point: Point) -> None:
        """`positions` has each member's, of which only the axes that it keeps count."""
        emitter = self._emitter
        for member, slot in zip(emitter.job.members, emitter.job.stores, strict=True):
            if isinstance(node := member.node, Partial) and node in self._totals:
                assert slot is not None
                totals, kept = self._totals[node], positions[node][: len(node.shape) - 1]
                for n, value in enumerate(totals if self._folds_tiles else self._folded(node, totals)):
                    at = offset((n * node.parts + part, *kept), emitter.job.slots[slot].strides)
                    emitter.write(member, emitter.argument(slot), at, value, point)

    def store_columns(self, part: Index, column: Index, point: Point) -> None:
        """For an epilogue, where `column` numbers the columns."""
        members = (member for member in self._emitter.job.members if member.role is Role.COLUMNS)
        self.store(part, {member.node: member.position(column) for member in members}, point)
