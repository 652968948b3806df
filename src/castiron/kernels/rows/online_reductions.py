"""Online softmax and one-pass variance: sums about a centre that is only known later, in the first sweep of a row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Node
from castiron.ir.index import Index, Var, nonnegative
from castiron.ir.kernel import Register, Value
from castiron.ir.scalar import Load, Scalar, walk
from castiron.kernels.rows.nest import Nest
from castiron.kernels.writer import Writer
from castiron.schedule.centred import centred_sum
from castiron.schedule.members import Member, Role


class Statistics:
    """Of the values in a row's tiles. Each of `lanes` gives the tiles of one part of the row."""

    tiles = 1  # how many it keeps in registers

    def __init__(self, writer: Writer, node: Node, rows: Sequence[Var], lanes: Sequence[Var]) -> None:
        self.writer, self.dtype, self.rows, self.lanes = writer, node.dtype, rows, lanes
        self.zero, self.one = writer.constant(0, node.dtype), writer.constant(1, node.dtype)

    def add(self, x: Value, real: Value, lane: Var) -> None:
        raise NotImplementedError

    def sum_about(self, centre: Value, count: Index) -> Value:
        raise NotImplementedError

    def _sums(self) -> dict[Var, Register]:
        return {lane: self.writer.declare(self.zero, [*self.rows, lane]) for lane in self.lanes}

    def _is_finite(self, x: Value) -> Value:
        return self.writer.compute("lt", self.writer.compute("abs", x), self.writer.constant(math.inf, self.dtype))


class _OnlineSoftmax(Statistics):
    def __init__(self, writer: Writer, node: Node, rows: Sequence[Var], lanes: Sequence[Var]) -> None:
        super().__init__(writer, node, rows, lanes)
        self._lowest = writer.constant(-math.inf, node.dtype)
        self._peaks = {lane: writer.declare(self._lowest, rows) for lane in lanes}
        self._totals = self._sums()

    def add(self, x: Value, real: Value, lane: Var) -> None:
        writer, do, before, total = self.writer, self.writer.compute, self._peaks[lane], self._totals[lane]
        x = do("select", real, x, self._lowest)
        peak = do("max", before, writer.fold("max", x, lane))
        # An infinite peak decides the result alone, and subtracting it would only make NaNs.
        shift = do("select", self._is_finite(peak), peak, self.zero)
        writer.assign(total, do("fma", total, self._term(before, shift), self._term(x, shift)))
        writer.assign(before, peak)

    def _term(self, x: Value, shift: Value) -> Value:
        """Scaling the exponent rounds it no more than the subtraction did, and base two takes half the instructions."""
        do = self.writer.compute
        return do("exp2", do("mul", do("sub", x, shift), self.writer.constant(math.log2(math.e), x.dtype)))

    def sum_about(self, centre: Value, count: Index) -> Value:
        writer, do = self.writer, self.writer.compute

        def part(lane: Var, peak: Value) -> Value:
            total = writer.fold("add", self._totals[lane], lane)
            known = do("select", self._is_finite(peak), total, self.one)
            return do("mul", known, do("exp", do("sub", peak, centre)))

        return writer.combine("add", (part(lane, peak) for lane, peak in self._peaks.items()))


class _ShiftedSquares(Statistics):
    """Sums about the mean of the first tile. That is never far from the row's, compared with the row's spread."""

    tiles = 2

    def __init__(self, writer: Writer, node: Node, rows: Sequence[Var], lanes: Sequence[Var]) -> None:
        super().__init__(writer, node, rows, lanes)
        self._is_first = writer.declare(writer.constant(True, DType.BOOL))
        self._shift = writer.declare(self.zero, rows)
        self._distances, self._squares = self._sums(), self._sums()

    def add(self, x: Value, real: Value, lane: Var) -> None:
        writer, do = self.writer, self.writer.compute
        with writer.when(writer.mask((), self._is_first)):
            total, count = (writer.fold("add", do("select", real, y, self.zero), lane) for y in (x, self.one))
            mean = do("div", total, count)
            writer.assign(self._shift, do("select", self._is_finite(mean), mean, self.zero))
            writer.assign(self._is_first, writer.constant(False, DType.BOOL))
        distance = do("select", real, do("sub", x, self._shift), self.zero)
        writer.assign(self._distances[lane], do("add", self._distances[lane], distance))
        writer.assign(self._squares[lane], do("fma", distance, distance, self._squares[lane]))

    def sum_about(self, centre: Value, count: Index) -> Value:
        writer, do = self.writer, self.writer.compute
        distances, squares = (
            writer.combine("add", (writer.fold("add", total, lane) for lane, total in sums.items()))
            for sums in (self._distances, self._squares)
        )
        off, many = do("sub", self._shift, centre), writer.cast(writer.number(count), self.dtype)
        total = do("fma", do("fma", many, off, do("add", distances, distances)), off, squares)
        # An infinite value stays infinitely far from any centre but an infinite one.
        infinite = do("sub", squares, do("abs", centre))
        return do("select", self._is_finite(squares), do("max", total, self.zero), infinite)


@dataclass(frozen=True)
class OnlineSum:
    """A member that sums a function of `value - centre`. Both are written over the member's own axes."""

    member: Member
    kind: type[Statistics]
    value: Scalar
    centre: Scalar


def _is_ready(scalar: Scalar, stage: int, members: Mapping[Node, Member]) -> bool:
    """Whether a scalar can be computed during a stage."""
    pending = [part.node for part in walk(scalar) if isinstance(part, Load)]
    while pending:
        node = pending.pop()
        if member := members.get(node):
            if member.stage + (member.role is not Role.MAP or member.gathered) > stage:
                return False
        if isinstance(node, Computed) and not (member and (member.gathered or member.is_row_value)):  # computed again
            pending += node.loaded
    return True


def _online_sum(member: Member, members: Mapping[Node, Member]) -> OnlineSum | None:
    found = centred_sum(member.node)
    if found is None or not nonnegative(member.width - 1) or not _is_ready(found.value, member.stage - 1, members):
        return None
    return OnlineSum(member, _OnlineSoftmax if found.function == "exp" else _ShiftedSquares, found.value, found.centre)


def online_sums(sweep: Sequence[Member], nest: Nest) -> list[OnlineSum]:
    """The sums that replace a whole sweep if they are accumulated in the one before it, or none."""
    needed = [m for m in sweep if m.role is not Role.MAP or m.gathered or nest.slots[m.node] is not None]
    found = [online for member in needed if (online := _online_sum(member, nest.members))]
    return found if len(found) == len(needed) else []
