"""The kernel for a group of rows by columns: the part that is the same on every target.

A task takes a block of rows, and of those all the columns or one stretch. For each row it runs the stages in turn, and
a stage is one sweep along the columns. A subclass says how rows and sweeps become loops and lanes.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from castiron.ir.graph import Computed, Node, Reduce, Scan, Update
from castiron.ir.index import Index, Var, ceildiv, estimate, maximum, minimum
from castiron.ir.jagged import Segments
from castiron.ir.kernel import Argument, Memory, Register, Value
from castiron.ir.layout import Shape, dense_strides, offset
from castiron.ir.partial import Partial
from castiron.ir.program import Failure
from castiron.ir.scalar import OPERATIONS, Apply, Const, Load, identity, walk
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.rows.nest import Loops, Nest
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Member, Role

ALONG_ROWS = (Role.REDUCE, Role.SPLIT)


@dataclass
class Shared:
    """What all the variants of one job have in common."""

    job: Job
    target: Target
    deterministic: bool
    name: str
    sweeps: Mapping[Role, Callable[[Any, Member, Point], None]]  # for the roles that sweep alone; each gets the kernel
    failures: list[tuple[Node, Failure]] = field(default_factory=list)
    temporaries: dict[Node, Slot] = field(default_factory=dict)


def work(nodes: Iterable[Computed], members: Iterable[Node] = ()) -> int:
    """Roughly the additions that one point of these nodes costs, not counting other members."""
    pending, total = list(nodes), 0
    seen = {*pending, *members}
    while pending:
        for part in walk(*pending.pop().scalars):
            if isinstance(part, Apply):
                total += OPERATIONS[part.op].cost if part.op in OPERATIONS else 1
            elif isinstance(part, Load) and isinstance(part.node, Computed) and part.node not in seen:
                seen.add(part.node)
                pending.append(part.node)
    return total


def combiner(node: Computed) -> str:
    assert isinstance(node, Reduce | Partial | Scan | Segments)
    return node.op


def neutral(node: Computed) -> Const:
    value = identity(combiner(node), node.dtype)
    assert isinstance(value, Const)
    return value


class Totals:
    """The running results of some reductions."""

    def __init__(self, writer: Writer, members: Iterable[Member], lanes: Sequence[Var]) -> None:
        self._writer = writer
        self.registers: dict[Computed, Register] = {m.node: writer.declare(neutral(m.node), lanes) for m in members}

    def add(self, node: Computed, value: Value) -> None:
        total = self.registers[node]
        self._writer.assign(total, self._writer.compute(combiner(node), total, value))

    def absorb(self, other: "Totals", lane: Var | None = None) -> None:
        for node in other.registers:
            self.add(node, other.result(node, lane))

    def result(self, node: Computed, lane: Var | None) -> Value:
        total = self.registers[node]
        return self._writer.fold(combiner(node), total, lane) if lane else total


@dataclass(frozen=True)
class Stretch:
    """`length` columns from `start`, of which there are never more than `most`."""

    start: Index
    length: Index
    most: Index


class RowKernel:
    def __init__(self, shared: Shared, nest: Nest, aligned: bool) -> None:
        self.shared, self.job, self.target, self.nest = shared, shared.job, shared.target, nest
        self.writer = Writer()
        self.emitter = Emitter(self.job, self.writer, shared.failures, aligned, self.target.is_gpu)
        self.emitter.recall = self.recall
        self.members: dict[Node, Member] = {member.node: member for member in self.job.members}
        self.slots = dict(zip(self.members, self.job.stores, strict=True))
        self.row_values: dict[Node, Value] = {}
        self.block: Index = 0  # which block of rows the task has
        self.part: Index = 0  # and which stretch of columns

    def with_role(self, *roles: Role) -> list[Member]:
        return [member for member in self.job.members if member.role in roles]

    @property
    def whole_rows(self) -> bool:
        return any(member.role.needs_whole_rows for member in self.job.members)

    def parts_of(self, role: Role) -> Index | None:
        return next((member.node.shape[0] for member in self.with_role(role)), None)

    def stretch(self, extent: Index, parts: Index, size: Index) -> Stretch:
        """This task's share of a loop that is cut into `parts` of `size`."""
        if parts == 1:
            return Stretch(0, extent, extent)
        start = self.part * size
        return Stretch(start, maximum(minimum(size, extent - start), 0), size)

    def aligning_steps(self, access: Index, loop: Var, point: Point, start: Index, multiple: int) -> Index:
        """How far along `loop` from `start` the offset `access` first is a multiple."""
        at = point.inside({loop: start}).place(access)
        return ceildiv(at, multiple) * multiple - at

    def sweep(self, members: Sequence[Member], row: Point) -> Mapping[Node, Value]:
        """Visits every column that the task has, and gives the results of the reductions among the members."""
        raise NotImplementedError

    def stages(self) -> Iterator[tuple[list[Member], list[list[Member]]]]:
        """For each stage, the members that are computed one by one, and then those that share each sweep."""
        for stage in sorted({member.stage for member in self.job.members}):
            singles: list[Member] = []
            sweeps: dict[Index, list[Member]] = {}
            for member in (member for member in self.job.members if member.stage == stage):
                is_single = member.role.sweeps_alone or (member.is_row_value and member.role is Role.MAP)
                (singles if is_single else sweeps.setdefault(member.width, [])).append(member)
            yield singles, list(sweeps.values())

    def run_row(self, row: Point) -> None:
        for singles, sweeps in self.stages():
            for member in singles:
                if member.role.sweeps_alone:
                    self.shared.sweeps[member.role](self, member, row)
                else:
                    self.row_values[member.node] = self.emitter.body(member.node, self.nest.positions[member.node], row)
            for members in sweeps:
                self.row_values |= self.sweep(members, row)
            if any(member.gathered for members in (singles, *sweeps) for member in members):
                self.writer.barrier()
        # These go last, so that one which replaces an input is never read back as the old value.
        stored = [node for node in self.row_values if self.slots[node] is not None]
        if stored and self.job.in_place:
            self.writer.barrier()
        for node in stored:
            self.store(self.members[node], self.row_values[node], row)

    def visit(self, members: Sequence[Member], point: Point, totals: Totals) -> None:
        """Computes the members at one tile of columns. Every read comes before the first write."""
        values = [self._compute(member, point) for member in members]
        places = [self.emitter.destination(m.node, self.nest.positions[m.node], point) for m in members]
        if self.job.in_place and any(self.slots[member.node] is not None for member in members):
            self.writer.barrier()
        for member, value, (position, guarded) in zip(members, values, places, strict=True):
            if member.role in ALONG_ROWS:
                totals.add(member.node, self.only_real(member, value, point, self.nest.columns[member.width]))
            elif member.role is Role.COLUMNS:
                self.add_to_column(member, self.only_real(member, value, point, self.nest.rows), point)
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
        return self.room_for(self.members[node])

    def room_for(self, member: Member) -> tuple[Memory, Shape]:
        """Memory for a member that only this kernel reads."""
        return self.temporary(member.node), dense_strides(member.node.shape)

    def temporary(self, node: Node) -> Argument:
        """A contiguous buffer like `node`, which lasts for this launch."""
        self.shared.temporaries.setdefault(node, Slot(node.dtype, node.shape, dense_strides(node.shape)))
        return Argument(len(self.job.slots) + list(self.shared.temporaries).index(node), node.dtype, True)

    def column_lane(self, width: Index) -> Var | None:
        """The lane that runs along the columns, if one does."""
        raise NotImplementedError

    def keep(self, member: Member, value: Value, position: Shape, point: Point) -> None:
        """Writes one tile of a member, if anything needs it in memory."""
        if member.gathered or self.slots[member.node] is not None:
            memory, strides = self.memory(member.node)
            self.emitter.write(member, memory, offset(position, strides), value, point, self.streams_past_cache(member))

    def streams_past_cache(self, member: Member) -> bool:
        return False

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

    def is_across(self, least: int) -> bool:
        """Whether neighbouring rows, rather than columns, should lie side by side in the fastest lane."""
        row, column = self.nest.best_lane(self.nest.rows), self.nest.best_lane(self.nest.widest)
        if (
            row is None
            or self.with_role(Role.COLUMNS, Role.SORT)
            or not (self.whole_rows or self.with_role(Role.SPLIT))
        ):
            return False
        if column is None or estimate(column.extent) < min(least, estimate(row.extent)):
            return True
        return self.nest.contiguous_bytes(row) > self.nest.contiguous_bytes(column)
