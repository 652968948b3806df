"""Outlines a group from its graph. Groups that differ only in which tensors they work on become equal Jobs."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace

from castiron.ir.builder import Builder, with_sources
from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Input, Node, Update
from castiron.ir.layout import Shape
from castiron.schedule.groups import Group, Schedule
from castiron.schedule.members import Member
from castiron.schedule.placement import Placement


@dataclass(frozen=True)
class Slot:
    dtype: DType
    shape: Shape
    strides: Shape


@dataclass(frozen=True)
class Job:
    """All that a kernel's code depends on. Its members load from Inputs, whose `argument` is a slot.

    The slot of an Update already holds the base, unless an earlier member puts it there.
    """

    members: tuple[Member, ...]
    stores: tuple[int | None, ...]  # for each member, its slot if anything outside the group reads it
    slots: tuple[Slot, ...]
    in_place: bool  # a slot that is written may be the memory of one that is read, at the same element

    @property
    def device(self) -> str:
        return self.members[0].node.device


@dataclass(frozen=True)
class Instance:
    job: Job
    nodes: tuple[Node, ...]  # for each slot, the graph's node whose memory it is
    originals: Mapping[Node, Node]  # the graph's node for each one that the job computes


def make_jobs(placement: Placement, schedule: Schedule, in_place: Container[Group]) -> dict[Group, Instance]:
    """For each group that is a kernel. Those `in_place` write over something that they read."""
    stored = {*placement.outputs, *(value for _, value in placement.writes)}
    for group in schedule.groups:
        inside = set(group.nodes)
        stored.update(x for node in inside for x in schedule.dependences.sources(node) if x not in inside)
    maker = _JobMaker(placement)
    return {group: maker.make(group, stored, group in in_place) for group in schedule.groups if group.members}


class _JobMaker:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._materialised = set(placement.nodes)
        self._builder = Builder()  # shared by all jobs, so that equal nodes are the same object

    def make(self, group: Group, stored: Container[Node], in_place: bool) -> Instance:
        members = {member.node for member in group.members}
        slots: list[Node] = []
        moved: dict[Node, Node] = {}
        originals: dict[Node, Node] = {}

        def cut(node: Node) -> Node:
            if node in moved:
                return moved[node]
            if node in self._materialised and node not in members:
                new: Node = Input(node.shape, node.dtype, node.device, len(slots), self._placement.strides[node])
                slots.append(node)
            elif isinstance(node, Update):
                base = self._placement.bases[node]
                unread = self._builder.add(Input(node.shape, node.dtype, node.device, -1, ()))
                update = with_sources(node, {source: cut(source) for source in node.loaded})
                new = replace(update, base=cut(base) if base in members else unread)
            else:
                new = with_sources(node, {source: cut(source) for source in node.sources})
            known = self._builder.add(new)
            # A copy may equal what it copies, but the two have different places in the kernel.
            moved[node] = new if isinstance(known, Computed) and known in originals else known
            if isinstance(known, Computed):
                originals[moved[node]] = node
            return moved[node]

        cut_members = tuple(replace(member, node=cut(member.node)) for member in group.members)  # type: ignore[arg-type]
        stores: dict[Node, int | None] = {}
        for member in reversed(group.members):
            if member.node not in stores and (member.node in stored or self._starts_outside(member.node, members)):
                stores[member.node] = len(slots)
                slots.append(member.node)
            if (base := self._placement.bases.get(member.node)) in members and member.node in stores:
                stores[base] = stores[member.node]
        layouts = tuple(Slot(node.dtype, node.shape, self._placement.strides[node]) for node in slots)
        job = Job(cut_members, tuple(stores.get(member.node) for member in group.members), layouts, in_place)
        return Instance(job, tuple(slots), originals)

    def _starts_outside(self, node: Node, members: Container[Node]) -> bool:
        """Whether a node is an Update of a value that is in memory before the kernel starts."""
        base = self._placement.bases.get(node)
        return base is not None and (base not in members or self._starts_outside(base, members))
