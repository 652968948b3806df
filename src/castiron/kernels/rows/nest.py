"""Finds the fewest loops over which a job's offsets need no division."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from castiron.ir.builder import bind_axes
from castiron.ir.graph import Input, Node, Update
from castiron.ir.index import (
    Atom,
    Index,
    Var,
    calls,
    coefficient,
    estimate,
    exact_quotient,
    leaves,
    product,
    recombine,
    substitute,
)
from castiron.ir.layout import Shape, axes, dense_strides, offset, unflatten
from castiron.ir.partial import Partial
from castiron.schedule.footprints import Footprints, plain_position
from castiron.schedule.fusion import rows_of
from castiron.schedule.jobs import Job
from castiron.schedule.layouts import steps
from castiron.schedule.members import Member, Role

Loops = tuple[Var, ...]
Sweep = tuple[Member, ...]  # the members that share one pass along a row
_Use = tuple[Index, int | None, bool]  # an index that is computed, the slot that it addresses, and whether to write

_SMALL_OPERAND = 64  # times fewer elements than the job has points; a guess


def count(loops: Sequence[Var]) -> Index:
    return product(loop.extent for loop in loops)


def flatten(loops: Sequence[Var]) -> Index:
    return offset(loops, dense_strides([loop.extent for loop in loops]))


@dataclass(frozen=True)
class Stream:
    """One read or write of memory."""

    slot: int
    offset: Index
    bytes: int  # roughly how many it touches in all
    element_bytes: int
    is_write: bool


@dataclass(frozen=True)
class Nest:
    """A job as loops over rows and columns."""

    job: Job
    rows: Loops  # outermost first
    columns: Mapping[Index, Loops]  # by the members' width
    positions: Mapping[Node, Shape]  # each member's axes, in terms of the loops
    streams: tuple[Stream, ...]
    batch: Loops  # the outer row loops, within which sums down columns start again

    @cached_property
    def members(self) -> dict[Node, Member]:
        return {member.node: member for member in self.job.members}

    @cached_property
    def slots(self) -> dict[Node, int | None]:
        return dict(zip(self.members, self.job.stores, strict=True))

    @cached_property
    def stages(self) -> list[tuple[list[Member], list[Sweep]]]:
        """For each stage, the members that are computed one by one, and then those that share each sweep."""
        found = []
        for stage in sorted({member.stage for member in self.job.members}):
            singles: list[Member] = []
            sweeps: dict[Index, list[Member]] = {}
            for member in (member for member in self.job.members if member.stage == stage):
                is_single = member.role.sweeps_alone or (member.is_row_value and member.role is Role.MAP)
                (singles if is_single else sweeps.setdefault(member.width, [])).append(member)
            found.append((singles, list(map(tuple, sweeps.values()))))
        return found

    def with_role(self, *roles: Role) -> list[Member]:
        return [member for member in self.job.members if member.role in roles]

    def parts_of(self, role: Role) -> Index | None:
        return next((x.node.parts for x in self.with_role(role) if isinstance(x.node, Partial)), None)

    @property
    def whole_rows(self) -> bool:
        return any(member.role.needs_whole_rows for member in self.job.members)

    @property
    def is_pointwise(self) -> bool:
        return all(member.role is Role.MAP for member in self.job.members)

    @property
    def bytes(self) -> int:
        return sum(stream.bytes for stream in self.streams)

    @property
    def element_bytes(self) -> int:
        """Of the largest stream."""
        return max(self.streams, key=lambda stream: stream.bytes).element_bytes if self.streams else 4

    @property
    def can_go_across(self) -> bool:
        """Whether neighbouring rows, rather than columns, may lie side by side in the fastest lane."""
        reduces = self.whole_rows or bool(self.with_role(Role.SPLIT))
        return bool(self.rows) and reduces and not self.with_role(Role.COLUMNS, Role.SORT)

    def prefers_across(self, least: int) -> bool:
        """Where rows have under `least` columns, or more of the traffic is contiguous that way."""
        row, column = self.best_lane(self.rows), self.best_lane(self.widest)
        if row is None or not self.can_go_across:
            return False
        if column is None or estimate(column.extent) < min(least, estimate(row.extent)):
            return True
        return self.contiguous_bytes(row) > self.contiguous_bytes(column)

    @property
    def contiguous_rows(self) -> Var | None:
        """The row loop along which a large access runs, as in a transpose. Large is a quarter of the largest."""
        along, largest = self.best_lane(self.rows), max((stream.bytes for stream in self.streams), default=0)
        return along if along and 4 * self.contiguous_bytes(along) > largest else None

    def lane_last(self, loops: Loops) -> Loops:
        lane = self.best_lane(loops)
        return tuple(sorted(loops, key=lambda loop: loop == lane))

    def contiguous_bytes(self, loop: Var) -> int:
        """How much of the traffic runs straight along a loop. Writes count for a little more."""
        return sum(s.bytes + s.is_write for s in self.streams if coefficient(s.offset, loop) in (1, -1))

    def best_lane(self, loops: Loops) -> Var | None:
        return max(reversed(loops), key=self.contiguous_bytes, default=None)

    @property
    def widest(self) -> Loops:
        return max(self.columns.values(), key=lambda loops: estimate(count(loops)))

    def with_lane(self, lane: Var | None) -> "Nest":
        """For a pointwise job: one loop is the columns, and the others are the rows.

        The rows follow the largest read, since hardware copes better with scattered writes than scattered reads.
        """
        ((width, loops),) = self.columns.items()
        rows = tuple(loop for loop in loops if loop != lane)
        whole = [stream for stream in self.streams if leaves(stream.offset).issuperset(loops)]
        if whole:
            step = dict(zip(rows, steps(max(whole, key=lambda s: (not s.is_write, s.bytes)).offset, rows), strict=True))
            rows = tuple(sorted(rows, key=lambda loop: -step[loop]))
        nest = replace(self, rows=rows, columns={width: (lane,) if lane else ()})
        return replace(nest, rows=nest.lane_last(rows)) if nest.contiguous_rows else nest


def _traffic(member: Member, slot: int | None, job: Job, footprints: Footprints) -> list[_Use]:
    node, footprint = member.node, footprints[member.node]
    found: list[_Use] = [(index, None, False) for index in footprint.indices]
    for access in footprint.accesses:
        if isinstance(access.node, Input):
            found.append((offset(access.position, access.node.strides), access.node.argument, False))
    if slot is not None and member.role not in (Role.COLUMNS, Role.SPLIT):
        at = plain_position(node.target, node.shape) if isinstance(node, Update) else axes(node.shape)
        found.append((offset(at, job.slots[slot].strides), slot, True))
    return found


def _find_split(index: Index, loops: Sequence[Var], least: int) -> tuple[Var, Index, Index] | None:
    for call in calls(index):
        if call.op in ("//", "%") and isinstance(call.a, Var) and call.a in loops:
            times = exact_quotient(call.a.extent, call.b)
            if times is not None and (call.op == "%" or estimate(call.b) >= least):
                return call.a, times, call.b
    return None


def _unflattened(extents: Shape, groups: Sequence[Loops]) -> Shape:
    """Where whole dimensions make up the last group, the others don't mention it, whatever the algebra could show."""
    *outer, last = groups
    loops = sum(outer, ())
    for n in range(1, len(extents)) if loops else ():
        if (product(extents[:n]), product(extents[n:])) == (count(loops), count(last)):
            return (*_unflattened(extents[:n], outer), *unflatten(flatten(last), extents[n:]))
    return unflatten(flatten(loops + last), extents)


def _position(member: Member, *groups: Loops) -> Shape:
    parts = _unflattened(member.extents, groups)
    return tuple(parts[member.order.index(axis)] for axis in sorted(member.order))


def find_nest(job: Job, least_run: int = 0) -> Nest:
    """No loop is cut for a small operand that stays the same for under `least_run` steps, as a group's mean does."""
    members = {member.node for member in job.members}
    footprints = Footprints(lambda node: isinstance(node, Input) or node in members)

    def single(name: str, extent: Index) -> Loops:
        return () if extent == 1 else (Var(name, extent),)

    batch = single("b", next((node.batch_size for node in members if isinstance(node, Partial)), 1))
    rows = (*batch, *single("r", exact_quotient(rows_of(job.members), count(batch)) or 0))
    columns = {width: single(f"c{n}", width) for n, width in enumerate(dict.fromkeys(m.width for m in job.members))}

    def positions() -> dict[Node, Shape]:
        return {m.node: _position(m, batch, rows[len(batch) :], columns[m.width]) for m in job.members}

    first = positions()
    traffic = [
        (recombine(substitute(index, bind_axes(member.node.space, first[member.node]))), target, is_write)
        for member, slot in zip(job.members, job.stores, strict=True)
        for index, target, is_write in _traffic(member, slot, job, footprints)
    ]
    points = max(estimate(member.points) for member in job.members)
    small = {n for n, slot in enumerate(job.slots) if _SMALL_OPERAND * estimate(product(slot.shape)) < points}

    def next_split() -> tuple[Var, Index, Index] | None:
        loops = [*rows, *sum(columns.values(), ())]
        splits = (_find_split(index, loops, least_run * (slot in small)) for index, slot, _ in traffic)
        return next(filter(None, splits), None)

    while found := next_split():
        old, times, size = found
        new = (Var(old.name + "a", times), Var(old.name + "b", size))
        values: dict[Atom, Index] = {old: flatten(new)}
        traffic = [(recombine(substitute(index, values)), slot, is_write) for index, slot, is_write in traffic]
        batch, rows = _replaced(batch, old, new), _replaced(rows, old, new)
        columns = {width: _replaced(loops, old, new) for width, loops in columns.items()}
    streams = [_stream(job, at, slot, is_write) for at, slot, is_write in dict.fromkeys(traffic) if slot is not None]
    return Nest(job, rows, columns, positions(), tuple(streams), batch)


def _replaced(loops: Loops, old: Var, new: Loops) -> Loops:
    return tuple(part for loop in loops for part in (new if loop == old else (loop,)))


def _stream(job: Job, at: Index, slot: int, is_write: bool) -> Stream:
    reach = product(leaf.extent for leaf in leaves(at) if isinstance(leaf, Var))
    size = job.slots[slot].dtype.size
    return Stream(slot, at, min(estimate(product(job.slots[slot].shape)), estimate(reach)) * size, size, is_write)
