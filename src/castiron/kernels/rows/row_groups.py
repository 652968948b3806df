"""Rows that a CPU takes several at a time.

The weights and column sums of wide rows overflow the first cache, so each sweep fetches those from the second, and a
pair shares that. A short row is one chain of results that wait for each other, and several such chains overlap.
"""

from collections.abc import Sequence
from dataclasses import replace

from castiron.ir.graph import Node
from castiron.ir.index import Var, estimate, exact_quotient, minimum
from castiron.ir.kernel import Value
from castiron.ir.program import Variant
from castiron.kernels.emitter import Point
from castiron.kernels.rows.cpu import CpuRows
from castiron.kernels.rows.kernel import Shared, Totals, combiner
from castiron.kernels.rows.nest import Nest, count, find_nest
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member, Role

_WIDE = range(4096, 16384 + 1)  # where pairs were measured to gain; rows of 2,048 don't
_SHORT = {1: 256, 2: 256, 4: 64}  # by the size of an element; longer rows wait for memory


def cpu_rows(shared: Shared) -> tuple[Variant, ...]:
    nest = find_nest(shared.job)
    single = CpuRows(shared, nest)
    together = _rows_together(single)
    kernel = (_RowGroups(shared, nest, together) if together > 1 else single).build()
    return (Variant(kernel, kernel.sizes),)


def _rows_together(kernel: CpuRows) -> int:
    nest, members = kernel.nest, kernel.job.members
    if not nest.rows or kernel.across or kernel.carried or kernel.job.in_place or any(x.gathered for x in members):
        return 1
    roles, rows, width = {x.role for x in members} - {Role.MAP}, nest.rows[-1].extent, estimate(count(nest.widest))
    if roles == {Role.REDUCE, Role.COLUMNS}:
        return 2 if len(nest.rows) == 1 and exact_quotient(rows, 2) is not None and width in _WIDE else 1
    is_chain = roles == {Role.REDUCE} and any(x.stage and not x.is_row_value for x in members)
    size = max(nest.streams, key=lambda stream: stream.bytes).element_bytes if nest.streams else 4
    is_worth_it = width <= _SHORT.get(size, 0) and estimate(rows) >= 8 and estimate(count(nest.rows)) >= 256
    return 4 if is_chain and is_worth_it and kernel.may_repeat(members) else 1


class _EachTotals(Totals):
    """Its own are the first row's."""

    def __init__(self, writer: Writer, members: Sequence[Member], lane: Var, rows: int) -> None:
        super().__init__(writer, members, [lane])
        self.later = [Totals(writer, members, [lane]) for _ in range(rows - 1)]

    def absorb(self, other: Totals, lane: Var | None = None) -> None:
        super().absorb(other, lane)
        for own, theirs in zip(self.later, _apart(other)[1:], strict=True):
            own.absorb(theirs, lane)


def _apart(totals: Totals) -> list[Totals]:
    assert isinstance(totals, _EachTotals)
    return [totals, *totals.later]


class _RowGroups(CpuRows):
    def __init__(self, shared: Shared, nest: Nest, together: int) -> None:
        super().__init__(shared, nest)
        self.together = together
        self._waiting: dict[Node, Value] = {}  # what the first of a pair adds to a column

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        if (first := self._waiting.pop(member.node, None)) is None:
            self._waiting[member.node] = value
        else:
            super().add_to_column(member, self.writer.compute(combiner(member.node), first, value), point)

    def new_totals(self, reductions: Sequence[Member]) -> Totals:
        return _EachTotals(self.writer, reductions, self.lane, self.together)

    def _each(self, point: Point) -> list[Point]:
        """From a point in a group's first row. A group that is cut short does its last row again."""
        loop = self.nest.rows[-1]
        rows = [point.places[loop] + number for number in range(1, self.together)]
        if exact_quotient(loop.extent, self.together) is None:
            rows = [minimum(row, loop.extent - 1) for row in rows]
        return [point, *(replace(point.inside({loop: row}), repeats=point.repeats) for row in rows)]

    def fetch_ahead(self, point: Point, loop: Var, columns: int) -> None:
        for each in self._each(point) if self.nest.rows[-1] in point.places else ():  # clearing the sums has no row
            super().fetch_ahead(each, loop, columns)

    def run_row(self, row: Point) -> None:
        """`row` has the number of the group."""
        loop = self.nest.rows[-1]
        rows = self._each(row.inside({loop: self.together * row.places[loop]}))
        values: list[dict[Node, Value]] = [{} for _ in rows]
        for singles, sweeps in self.stages():
            for member in singles:
                for each, found in zip(rows, values, strict=True):
                    self.row_values = found
                    found[member.node] = self.emitter.body(member.node, self.nest.positions[member.node], each)
            for members in sweeps:
                self._sweep_all(members, rows[0], values)
        for each, found in zip(rows, values, strict=True):
            for node in (node for node in found if self.slots[node] is not None):
                self.store(self.members[node], found[node], each)

    def _sweep_all(self, members: Sequence[Member], first: Point, values: Sequence[dict[Node, Value]]) -> None:
        def visit(point: Point, totals: Totals) -> None:
            for each, sums, found in zip(self._each(point), _apart(totals), values, strict=True):
                self.row_values = found
                self.visit(members, each, sums)

        for found, sums in zip(values, _apart(self.columns(members, first, visit)), strict=True):
            found |= {node: sums.result(node, self.lane) for node in sums.registers}
