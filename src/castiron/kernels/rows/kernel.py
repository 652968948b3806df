"""The kernel for a group of rows by columns: the part that is the same on every target.

A task takes a block of rows, and of those all the columns or one stretch. For each row it runs the stages in turn, and
a stage is one sweep along the columns. A subclass says how rows and sweeps become loops and lanes.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from castiron.ir.graph import Computed, Node, Reduce, Scan, Update
from castiron.ir.index import Index, Var, ceildiv
from castiron.ir.jagged import Segments
from castiron.ir.kernel import Memory, Register, Value
from castiron.ir.layout import Shape, dense_strides, offset
from castiron.ir.partial import Partial
from castiron.ir.scalar import Const, identity
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.rows.nest import Loops, Nest, Sweep
from castiron.kernels.writer import Writer
from castiron.schedule.members import Member, Role

ALONG_ROWS = (Role.REDUCE, Role.SPLIT)
Item = TypeVar("Item")


def combiner(node: Computed) -> str:
    assert isinstance(node, Reduce | Partial | Scan | Segments)
    return node.op


def neutral(node: Computed) -> Const:
    value = identity(combiner(node), node.dtype)
    assert isinstance(value, Const)
    return value


class Accumulators:
    """The accumulators of some reductions."""

    def __init__(self, writer: Writer, members: Iterable[Member], lanes: Sequence[Var]) -> None:
        self._writer = writer
        self.registers: dict[Computed, Register] = {m.node: writer.declare(neutral(m.node), lanes) for m in members}

    def add(self, node: Computed, value: Value) -> None:
        total = self.registers[node]
        self._writer.assign(total, self._writer.compute(combiner(node), total, value))

    def result(self, node: Computed, lane: Var | None) -> Value:
        total = self.registers[node]
        return self._writer.fold(combiner(node), total, lane) if lane else total


class RowKernel(ABC):
    """It takes `together` rows through each sweep. `streaming` numbers the members whose stores bypass the cache."""

    def __init__(self, nest: Nest, emitter: Emitter, streaming: Iterable[int], together: int = 1) -> None:
        self.job, self.nest, self.emitter, self.writer = nest.job, nest, emitter, emitter.writer
        self.emitter.recall = self.recall
        self.members, self.slots = nest.members, nest.slots
        self.streamed = {nest.job.members[number].node for number in streaming}
        self.values_by_row: list[dict[Node, Value]] = [{} for _ in range(together)]
        self.row_values = self.values_by_row[0]  # those of the row in hand
        self.block: Index = 0  # which block of rows the task has
        self.part: Index = 0  # and which stretch of columns

    def aligning_steps(self, access: Index, loop: Var, point: Point, start: Index, multiple: int) -> Index:
        """How far along `loop` from `start` the offset `access` first is a multiple."""
        at = point.inside({loop: start}).place(access)
        return ceildiv(at, multiple) * multiple - at

    @abstractmethod
    def sweep(self, members: Sweep, row: Point) -> None:
        """Visits every column that the task has, and adds the results of the reductions to `values_by_row`."""

    @abstractmethod
    def sweep_alone(self, member: Member, row: Point) -> None:
        """Does a scan or a sort."""

    def in_turn(self, items: Sequence[Item]) -> Iterator[Item]:
        """One item for each of the rows that are taken together, while that row is in hand."""
        for self.row_values, item in zip(self.values_by_row, items, strict=True):  # noqa: B020
            yield item

    def run_rows(self, *rows: Point) -> None:
        for singles, sweeps in self.nest.stages:
            for member in singles:
                for row in self.in_turn(rows):
                    if member.role.sweeps_alone:
                        self.sweep_alone(member, row)
                    else:
                        position = self.nest.positions[member.node]
                        self.row_values[member.node] = self.emitter.body(member.node, position, row)
            for members in sweeps:
                self.sweep(members, rows[0])
            if any(member.gathered for members in (singles, *sweeps) for member in members):
                self.writer.barrier()
        # These go last, so that one which replaces an input is never read back as the old value.
        stored = [node for node in self.row_values if self.slots[node] is not None]
        if stored and self.job.in_place:
            self.writer.barrier()
        for row in self.in_turn(rows):
            for node in stored:
                self.store(self.members[node], self.row_values[node], row)

    def visit(self, members: Sequence[Member], point: Point, totals: Accumulators) -> None:
        """Computes the members at one tile of columns. Every read comes before the first write."""
        values = [self._compute(member, point) for member in members]
        places = [self.emitter.destination(m.node, self.nest.positions[m.node], point) for m in members]
        if self.job.in_place and any(self.slots[member.node] is not None for member in members):
            self.writer.barrier()
        for member, value, (position, guarded) in zip(members, values, places, strict=True):
            if member.role in ALONG_ROWS:
                totals.add(member.node, self.only_real(member, value, point, self.nest.columns[member.width]))
            elif member.role is Role.COLUMNS:
                self.add_tile_to_columns(member, value, point)
            else:
                self.keep(member, value, position, guarded)
            if member.gathered:  # later stages may want other columns than this point's
                point.members.pop(member.node, None)

    def _compute(self, member: Member, point: Point) -> Value:
        value = self.emitter.body(member.node, self.nest.positions[member.node], point)
        if member.role is Role.MAP and not isinstance(member.node, Update):
            point.members[member.node] = value
        return value

    def only_real(self, member: Member, value: Value, point: Point, loops: Loops) -> Value:
        mask = self.emitter.mask(point, loops)
        real = self.writer.test(self.writer.mask([*mask.bounds, *(-1 - bound for bound in point.repeats)], mask.flag))
        return self.writer.compute("select", real, value, neutral(member.node))

    def memory(self, node: Node) -> tuple[Memory, Shape]:
        """Where a member is kept whole, and its strides there. The base of an Update shares the Update's."""
        for member in self.job.members:
            if isinstance(member.node, Update) and member.node.base is node:
                return self.memory(member.node)
        if (slot := self.slots[node]) is not None:
            return self.emitter.argument(slot), self.job.slots[slot].strides
        return self.buffer_for(self.members[node])

    def buffer_for(self, member: Member) -> tuple[Memory, Shape]:
        """Memory for a member that only this kernel reads."""
        node = member.node
        return self.emitter.temporary(node, node.dtype, *node.shape), dense_strides(node.shape)

    def keep(self, member: Member, value: Value, position: Shape, point: Point) -> None:
        """Writes one tile of a member, if anything needs it in memory."""
        if member.gathered or self.slots[member.node] is not None:
            memory, strides = self.memory(member.node)
            self.emitter.write(member, memory, offset(position, strides), value, point, member.node in self.streamed)

    def partial_offset(self, member: Member) -> Index:
        part = self.block if member.role is Role.COLUMNS else self.part
        kept = self.nest.positions[member.node][: len(member.node.shape) - 1]
        return offset((part, *kept), self.memory(member.node)[1])

    def store(self, member: Member, value: Value, point: Point) -> None:
        """Writes a value of the whole row, or a Partial."""
        memory, strides = self.memory(member.node)
        position = self.nest.positions[member.node][: len(strides)]
        at = self.partial_offset(member) if member.role in (Role.SPLIT, Role.COLUMNS) else offset(position, strides)
        self.emitter.write(member, memory, at, value, point)

    def add_tile_to_columns(self, member: Member, value: Value, point: Point) -> None:
        self.add_to_column(member, self.only_real(member, value, point, self.nest.rows), point)

    def add_to_column(self, member: Member, value: Value, point: Point) -> None:
        at, mask = point.place(self.partial_offset(member)), self.emitter.mask(point)
        self.writer.write(self.memory(member.node)[0], at, value, mask, op=combiner(member.node))

    def recall(self, node: Node, position: Shape, point: Point) -> Value | None:
        """The value of a member of an earlier stage."""
        if node in self.row_values:
            return self.row_values[node]
        if node in self.members and self.members[node].gathered:
            memory, strides = self.memory(node)
            return self.emitter.read(memory, offset(position, strides), point, stable=False)
        return None
