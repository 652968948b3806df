"""Decides which nodes share memory: where an update happens in place, and where a value goes straight into an input.

Everything is functional until here. Memory is shared only where it is shown that nothing reads the old value later, nor
at another index in the same kernel. Anywhere else there is a copy.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import accumulate

from castiron.ir.graph import Computed, Constant, Empty, Input, Map, Node, Reduce, Result, Update
from castiron.ir.index import nonnegative
from castiron.ir.layout import axes, is_dense, offset, same_strides
from castiron.ir.scalar import Scalar
from castiron.schedule.groups import Group, Schedule
from castiron.schedule.inlining import size_in_bytes
from castiron.schedule.members import Member, Role
from castiron.schedule.placement import Placement

_LARGE = 1 << 24  # bytes; a guess at where an output is worth writing over a dead operand, to lower peak memory
_HUGE = 1 << 27  # bytes; the same for a temporary, which has the memory for less time
_WORTH_DONATING = 0.025  # of peak memory; a kernel that may work in place can't load ahead


@dataclass(eq=False)
class Storage:
    """Memory that its nodes use one after another."""

    nodes: list[Node]
    last: int  # the step that last touches it
    ends_in: Node | int | None = None  # the input or the output that it must finally be
    replaces: Input | None = None  # whose memory it takes, in a call that donates that


@dataclass
class Sharing:
    storages: dict[Node, Storage] = field(default_factory=dict)
    copies: dict[int, list[tuple[Node, Node]]] = field(default_factory=dict)  # before each step: (to, from)
    in_place: set[Group] = field(default_factory=set)  # kernels that write over something that they read


def reuse_buffers(placement: Placement, schedule: Schedule, donated: Container[int] = ()) -> Sharing:
    """`donated` has the arguments whose memory a call may be able to take over."""
    sharer = _Sharer(placement, schedule)
    if donated:
        sharer.replace_donated(donated)
    return sharer.sharing


def _is_from_library(node: Node) -> bool:
    """Other calls may return memory that isn't theirs to give."""
    return isinstance(node, Result) and node.call.operator.kind == "library" and node.overwrites is None


class _Sharer:
    def __init__(self, placement: Placement, schedule: Schedule) -> None:
        self._groups, self._placement, self._dependences = schedule.groups, placement, schedule.dependences
        self.sharing = Sharing()
        self._storages = self.sharing.storages
        self._steps: dict[Node, int] = {}
        self._find_lifetimes()
        # These have no choice, so they go first. Any other then sees where the whole chain that it starts must end.
        for node in placement.nodes:
            if isinstance(node, Update) and placement.bases[node] in placement.private:
                self._merge(self._storages[placement.bases[node]], self._storages[node])
        for node in placement.nodes:
            if isinstance(node, Update) and placement.bases[node] not in placement.private:
                self._overwrite(node, placement.bases[node])
            elif isinstance(node, Result) and node.overwrites is not None:
                self._overwrite(node, placement.operands[node.call][node.overwrites].node)
        for target, value in placement.writes:
            self._write_back(target, value)
        for node in placement.outputs:
            self._reuse_for_output(node)
        for group in self._groups:
            for member in group.members:
                self._reuse_for_rows(member, group)

    def _find_lifetimes(self) -> None:
        placement, end = self._placement, len(self._groups)
        for step, group in enumerate(self._groups):
            self._steps |= dict.fromkeys(group.nodes, step)
        for node in placement.nodes:
            step = self._steps.setdefault(node, self._steps[node.call] if isinstance(node, Result) else -1)
            self._storages[node] = Storage([node], step)
        for step, group in enumerate(self._groups):
            for node in group.nodes:
                for source in self._dependences.sources(node):
                    self._storages[source].last = step
        for number, node in enumerate(placement.outputs):
            self._storages[node].last, self._storages[node].ends_in = end, number
        for target, value in placement.writes:
            self._storages[target].ends_in = self._storages[value].ends_in = target
            self._storages[value].last = end

    def _merge(self, old: Storage, new: Storage) -> None:
        old.nodes += new.nodes
        old.last = max(old.last, new.last)
        old.ends_in = new.ends_in if old.ends_in is None else old.ends_in
        self._storages |= dict.fromkeys(new.nodes, old)

    def _overwrite(self, node: Node, base: Node) -> None:
        old, new, step = self._storages[base], self._storages[node], self._steps[node]
        owner = old.nodes[0]
        if isinstance(owner, Input):
            allowed = old.ends_in is owner and new.ends_in in (None, owner)
        else:
            allowed = not isinstance(owner, Constant)
        if allowed and old.last == step and self._alike(node, base) and self._reads_only_what_it_writes(node, old):
            self._merge(old, new)
        else:
            self.sharing.copies.setdefault(step, []).append((node, base))

    def _alike(self, a: Node, b: Node) -> bool:
        return a.shape == b.shape and same_strides(a.shape, self._placement.strides[a], self._placement.strides[b])

    def _reads_only_what_it_writes(self, node: Node, old: Storage) -> bool:
        group = self._groups[self._steps[node]]
        if group.host:
            return sum(self._storages[source] is old for source in self._dependences.sources(group.host)) == 1
        assert isinstance(node, Update)
        others = [other for other in group.nodes if other is not node]
        if any(self._storages[source] is old for other in others for source in self._dependences.sources(other)):
            return False
        reads = [a for a in self._dependences.footprints[node].accesses if self._storages[a.node] is old]
        if any(isinstance(index, Scalar) for index in node.target) and reads:
            return False
        if any(access.position != node.target for access in reads):
            return False
        if reads:
            self.sharing.in_place.add(group)
        return True

    def _write_back(self, target: Input, value: Node) -> None:
        old, new = self._storages[target], self._storages[value]
        if old is new:
            return
        first = new.nodes[0]
        step = self._steps[first]
        made_by_a_call = isinstance(first, Result) and first.overwrites is None
        if not made_by_a_call and (old.last < step or (old.last == step >= 0 and self._replaces(first, old))):
            if old.last == step:
                self.sharing.in_place.add(self._groups[step])
            self._merge(old, new)
        else:
            self.sharing.copies.setdefault(len(self._groups), []).append((target, value))

    def _reuse_for_output(self, output: Node) -> None:
        """A large result of an epilogue may replace what it adds to, as the gradient of tied weights does."""
        new, step = self._storages[output], self._steps[output]
        if not isinstance(output, Map) or new.nodes != [output] or size_in_bytes(output) < _LARGE:
            return
        if all(member.role is not Role.TEMPLATE for member in self._groups[step].members):
            return  # other kernels lose speed when they work in place
        for source in self._dependences.sources(output):
            old = self._storages[source]
            is_spent = old.last == step > self._steps[source] and old.ends_in is None
            is_ours = isinstance(old.nodes[0], Computed | Empty) and source.dtype is output.dtype
            if is_spent and is_ours and self._alike(output, source) and self._replaces(output, old):
                self.sharing.in_place.add(self._groups[step])
                self._merge(old, new)
                return

    def _reuse_for_rows(self, member: Member, group: Group) -> None:
        """A huge result may replace the rows that were reduced to make it, as the logits' gradient does the logits."""
        node, step = member.node, self._steps[member.node]
        new = self._storages[node]
        if not member.stage or size_in_bytes(node) < _HUGE or new.ends_in is not None:
            return
        for source in self._read_by(group):
            old = self._storages[source]
            is_spent = old.last == step > self._steps[source] and old.ends_in is None
            is_ours = all(isinstance(x, Computed | Empty) or _is_from_library(x) for x in old.nodes)
            is_later = all(isinstance(x, Empty) or self._steps[x] > self._steps[source] for x in new.nodes)
            if is_spent and is_ours and is_later and self._fills(member, source) and self._is_in_step(node, old):
                self.sharing.in_place.add(group)
                self._merge(old, new)
                return

    def replace_donated(self, donated: Container[int]) -> None:
        """At the peak of memory, a large temporary may replace an argument, as the logits' gradient does the logits."""
        storages, changes = dict.fromkeys(self._storages.values()), [0] * (len(self._groups) + 2)
        for storage in storages:
            changes[max(self._steps[storage.nodes[0]], 0)] += (size := size_in_bytes(storage.nodes[0]))
            changes[max(storage.last, 0) + 1] -= size
        live = list(accumulate(changes))
        peak = live.index(max(live))
        for old in storages:
            given = old.nodes[0]
            if not isinstance(given, Input) or given.argument not in donated or old.ends_in is not None:
                continue
            if old.last < peak or size_in_bytes(given) < _WORTH_DONATING * live[peak]:
                continue
            group = self._groups[old.last]
            for member in group.members if given in self._read_by(group) else ():
                new = self._storages[member.node]
                is_free = new.ends_in is None and new.replaces is None and self._steps[new.nodes[0]] <= peak
                if (
                    is_free
                    and new.last > old.last
                    and self._fills(member, given)
                    and self._is_in_step(member.node, old)
                ):
                    self.sharing.in_place.add(group)
                    new.replaces = given
                    break

    def _read_by(self, group: Group) -> list[Node]:
        return [x.node for member in group.members for x in self._dependences.footprints[member.node].accesses]

    def _fills(self, member: Member, given: Node) -> bool:
        """Whether the member takes the place of its elements, and is the only one so far to write where they lie."""
        node, strides, chain = member.node, self._placement.strides[member.node], self._storages[member.node].nodes
        theirs = self._placement.strides[given]
        if node.dtype is not given.dtype:
            return False
        if isinstance(node, Map) and node.shape != given.shape:
            is_reshape = node.numel == given.numel and is_dense(given.shape, theirs)
            fits = is_reshape and member.flat == offset(axes(node.shape), strides)
        elif isinstance(node, Update):
            fits = isinstance(chain[0], Empty) and given.shape in (node.extents, node.shape)
            fits = fits and node.target == axes(node.extents) and same_strides(given.shape, strides, theirs)
        else:
            fits = isinstance(node, Map) and same_strides(given.shape, strides, theirs)

        def is_padding(other: Node) -> bool:
            pairs = zip(other.target, node.space, strict=True) if isinstance(other, Update) else ()
            return any(not isinstance(index, Scalar) and nonnegative(index - size) for index, size in pairs)

        writers = (x for x in chain if x is not node and self._steps[x] <= self._steps[node])
        return fits and all(isinstance(x, Empty) or (isinstance(node, Update) and is_padding(x)) for x in writers)

    def _replaces(self, node: Node, old: Storage) -> bool:
        return isinstance(node, Map | Reduce) and self._is_in_step(node, old)

    def _is_in_step(self, node: Node, old: Storage) -> bool:
        """Whether a kernel reads each element of `old` only at the point where it writes `node` over it."""
        group = self._groups[self._steps[node]]
        writer = next(member for member in group.members if member.node is node)
        if not writer.is_row_value and (writer.gathered or any(m.stage > writer.stage for m in group.members)):
            return False
        return all(self._reads_in_step(member, writer, old) for member in group.members)

    def _reads_in_step(self, reader: Member, writer: Member, old: Storage) -> bool:
        if self._storages[reader.node] is old:
            return False
        reads = [a for a in self._dependences.footprints[reader.node].accesses if self._storages[a.node] is old]
        if reads and reader.role is Role.TEMPLATE:
            return False
        point = reader.flat // reader.width if writer.is_row_value else reader.flat
        in_step = writer.is_row_value or reader.width == writer.width
        if isinstance(writer.node, Map) and writer.node.shape != old.nodes[0].shape:  # it counts points as they lie
            return all(in_step and offset(x.position, self._placement.strides[x.node]) == point for x in reads)
        return all(in_step and writer.number(access.position) == point for access in reads)
