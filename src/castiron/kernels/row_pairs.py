"""Wide rows with column sums on a CPU, two at a time.

Their weights and sums overflow the first cache, so each sweep fetches those from the second. A pair shares that.
"""

from collections.abc import Sequence
from dataclasses import replace

from castiron.ir.graph import Node
from castiron.ir.index import Index, Var, estimate, exact_quotient
from castiron.ir.kernel import Value
from castiron.ir.program import Variant
from castiron.kernels.emitter import Point
from castiron.kernels.nest import Nest, count, find_nest
from castiron.kernels.rows import Shared, Totals, combiner
from castiron.kernels.rows_cpu import CpuRows
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member, Role

_WIDTHS = range(4096, 16384 + 1)  # where pairs were measured to gain; rows of 2,048 don't


def cpu_rows(shared: Shared) -> tuple[Variant, ...]:
    nest = find_nest(shared.job)
    single = CpuRows(shared, nest)
    kernel = (_RowPairs(shared, nest) if _suits_pairs(single) else single).build()
    return (Variant(kernel, kernel.sizes),)


def _suits_pairs(kernel: CpuRows) -> bool:
    nest, members = kernel.nest, kernel.job.members
    plain = {member.role for member in members} - {Role.MAP} == {Role.REDUCE, Role.COLUMNS}
    if not plain or kernel.carried or kernel.job.in_place or any(member.gathered for member in members):
        return False
    is_even = len(nest.rows) == 1 and exact_quotient(nest.rows[0].extent, 2) is not None
    return is_even and estimate(count(nest.widest)) in _WIDTHS


class _BothTotals(Totals):
    def __init__(self, writer: Writer, members: Sequence[Member], lane: Var) -> None:
        super().__init__(writer, members, [lane])
        self.second = Totals(writer, members, [lane])

    def absorb(self, other: Totals, lane: Var | None = None) -> None:
        assert isinstance(other, _BothTotals)
        super().absorb(other, lane)
        self.second.absorb(other.second, lane)


class _RowPairs(CpuRows):
    together = 2

    def __init__(self, shared: Shared, nest: Nest) -> None:
        super().__init__(shared, nest)
        self._waiting: dict[Node, Value] = {}  # what the first row adds to a column

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        if (first := self._waiting.pop(member.node, None)) is None:
            self._waiting[member.node] = value
        else:
            super().add_to_column(member, self.writer.compute(combiner(member.node), first, value), point)

    def new_totals(self, reductions: Sequence[Member]) -> Totals:
        return _BothTotals(self.writer, reductions, self.lane)

    def _both(self, point: Point) -> tuple[Point, Point]:
        """From a point in a pair's first row."""
        (loop,) = self.nest.rows
        return point, replace(point.inside({loop: point.places[loop] + 1}), repeats=point.repeats)

    def fetch_ahead(self, point: Point, loop: Var, columns: int) -> None:
        for each in self._both(point) if self.nest.rows[0] in point.places else ():  # clearing the sums has no row
            super().fetch_ahead(each, loop, columns)

    def run_row(self, row: Point) -> None:
        """`row` has the number of the pair."""
        (loop,) = self.nest.rows
        rows = self._both(row.inside({loop: 2 * row.places[loop]}))
        values: tuple[dict[Node, Value], ...] = {}, {}
        for stage in sorted({member.stage for member in self.job.members}):
            sweeps: dict[Index, list[Member]] = {}
            for member in (member for member in self.job.members if member.stage == stage):
                if member.is_row_value and member.role is Role.MAP:
                    for each, found in zip(rows, values, strict=True):
                        self.row_values = found
                        found[member.node] = self.emitter.body(member.node, self.nest.positions[member.node], each)
                else:
                    sweeps.setdefault(member.width, []).append(member)
            for members in sweeps.values():
                self._sweep_both(members, rows[0], values)
        for each, found in zip(rows, values, strict=True):
            for node in (node for node in found if self.slots[node] is not None):
                self.store(self.members[node], found[node], each)

    def _sweep_both(self, members: Sequence[Member], first: Point, values: Sequence[dict[Node, Value]]) -> None:
        def apart(totals: Totals) -> tuple[Totals, Totals]:
            assert isinstance(totals, _BothTotals)
            return totals, totals.second

        def visit(point: Point, totals: Totals) -> None:
            for each, sums, found in zip(self._both(point), apart(totals), values, strict=True):
                self.row_values = found
                self.visit(members, each, sums)

        for found, sums in zip(values, apart(self.columns(members, first, visit)), strict=True):
            found |= {node: sums.result(node, self.lane) for node in sums.registers}
