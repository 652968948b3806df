"""Greedy fusion, in one pass over the graph. Each node joins the neighbours with which it saves most memory traffic."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from castiron.ir.builder import bind_axes, defined_symbols, symbols_in
from castiron.ir.graph import Call, Check, Computed, Node, Result, Size, Template
from castiron.ir.index import Index, Symbol, Var, estimate, recombine, substitute
from castiron.ir.layout import offset
from castiron.ir.matmul import Matmul
from castiron.ir.target import Target
from castiron.schedule.dependences import Dependences
from castiron.schedule.fusion import assign_stages, reorderings
from castiron.schedule.inlining import size_in_bytes
from castiron.schedule.members import Member, Role, first_member
from castiron.schedule.placement import Placement

# These two bound a kernel's compile time.
_MOST_MEMBERS = 32
_MOST_ACCESSES = 96
# Guesses, for fusing work that has no producer-consumer relation.
_NEARBY = 48  # nodes; work from further away would keep its results alive for long
_LEAST_SHARED = 4  # sharing a read is worth a fusion if it has at least one element for every so many points
_LAUNCH_BOUND = 1 << 21  # points; siblings of no more are fused just to save a launch
_MUCH_LARGER = 4  # times the points of a group; loops so large don't leave their memory's order to fuse with it
_READERS_TRIED, _SIBLINGS_TRIED = 4, 3  # the latest ones, which keeps fusion linear in the graph's size


@dataclass(eq=False)
class Group:
    """One step of the schedule: members that share a kernel, or else a Call, a Size or a Check."""

    position: int
    members: list[Member] = field(default_factory=list)
    host: Node | None = None
    needs: set[Group] = field(default_factory=set)
    feeds: set[Group] = field(default_factory=set)

    @property
    def nodes(self) -> list[Node]:
        return [self.host] if self.host else [member.node for member in self.members]


@dataclass(frozen=True, eq=False)
class Schedule:
    groups: Sequence[Group]  # in the order in which they run
    dependences: Dependences
    refusals: Mapping[Group, Mapping[Node, str]]  # why a group wasn't fused with the producer of a value that it reads


def fuse(placement: Placement, targets: Mapping[str, Target], deterministic: bool) -> Schedule:
    dependences = Dependences(placement)
    grouper = _Grouper(placement, dependences, targets, deterministic)
    groups = grouper.form()
    return Schedule(groups, dependences, {group: grouper.refusals(group) for group in groups})


class _Grouper:
    def __init__(
        self, placement: Placement, dependences: Dependences, targets: Mapping[str, Target], deterministic: bool
    ) -> None:
        self._placement, self._targets, self._deterministic = placement, targets, deterministic
        self._numbers = {node: n for n, node in enumerate(placement.nodes)}
        self._dependences, self._footprints = dependences, dependences.footprints
        self._private_bases = {u: base for u, base in placement.bases.items() if base in placement.private}
        self._group_of: dict[Node, Group] = {}
        self._streams: dict[tuple[Node, Index], list[Node]] = defaultdict(list)  # who reads what, in which order
        self._first_results: dict[object, Node] = {}  # by a Template's computation
        self._settled_by: dict[Symbol, Group] = {}
        self._refusals: dict[tuple[Node, Node], str | None] = {}

    def form(self) -> list[Group]:
        for position, node in enumerate(self._placement.nodes):
            if isinstance(node, Result):
                self._group_of[node] = self._group_of[node.call]
            elif isinstance(node, Call | Size | Check):
                group = self._start(Group(position, host=node), node)
                settled = symbols_in(node) if isinstance(node, Check) else defined_symbols(node)
                self._settled_by |= dict.fromkeys(settled, group)
            elif isinstance(node, Computed):
                target = self._targets[node.device]
                member = first_member(node, self._placement.strides, target, self._deterministic)
                members = assign_stages([member], self._footprints, {}, target)
                assert not isinstance(members, str)
                self._start(Group(position, members), node)
                for neighbour in self._neighbours(member):
                    a, b = self._group_of[neighbour], self._group_of[node]
                    self._refusals[neighbour, node] = self._try_to_fuse(a, b, target)
        return sorted(set(self._group_of.values()), key=lambda group: group.position)

    def refusals(self, group: Group) -> dict[Node, str]:
        """For each node of another kernel that a group reads, why it wasn't fused with its first reader there."""
        pairs = ((source, node) for node in reversed(group.nodes) for source in self._dependences.sources(node))
        return {a: why for a, b in pairs if (why := self._refusals.get((a, b))) and self._group_of[a] is not group}

    def _start(self, group: Group, node: Node) -> Group:
        group.needs = {self._group_of[source] for source in self._dependences.sources(node) if source in self._group_of}
        if self._settled_by:
            group.needs |= {self._settled_by[s] for s in self._dependences.symbols(node) if s in self._settled_by}
        for needed in group.needs:
            needed.feeds.add(group)
        self._group_of[node] = group
        return group

    def _neighbours(self, member: Member) -> Iterator[Node]:
        """To fuse with: producers, then a template's other results, or readers of the same data and siblings."""
        node = member.node
        producers = [s for s in dict.fromkeys(self._dependences.sources(node)) if isinstance(s, Computed)]
        yield from sorted(producers, key=lambda source: (-size_in_bytes(source), -self._matmul_number(source)))
        if isinstance(node, Template):
            yield self._first_results.setdefault(node.computation, node)
            return
        points = estimate(member.points)
        for access in self._footprints[node].accesses:
            if _LEAST_SHARED * estimate(access.node.numel) >= points:
                readers = self._streams[access.node, self._stream(member, access.node, access.position)]
                yield from (reader for reader in reversed(readers[-_READERS_TRIED:]) if self._is_near(reader, node))
                readers.append(node)
        if points <= _LAUNCH_BOUND:
            for producer in producers:
                siblings = sorted(self._group_of[producer].feeds, key=lambda group: -group.position)
                for sibling in siblings[:_SIBLINGS_TRIED]:
                    other = sibling.members[0] if sibling.members else None
                    if other and (other.role, other.extents) == (member.role, member.extents):
                        yield from [other.node] if self._is_near(other.node, node) else []

    def _matmul_number(self, node: Node) -> int:
        """Where two matmuls' results meet, the later was planned with that epilogue."""
        found = (x.node for x in self._group_of[node].members if isinstance(x.node, Matmul) and len(x.node.shape) == 2)
        return max((self._numbers[matmul] for matmul in found), default=0)

    def _is_near(self, a: Node, b: Node) -> bool:
        is_epilogue = any(member.role is Role.TEMPLATE for member in self._group_of[a].members)
        return not is_epilogue and a.device == b.device and abs(self._numbers[a] - self._numbers[b]) <= _NEARBY

    def _stream(self, member: Member, source: Node, position: tuple[Index, ...]) -> Index:
        """A read's offset in terms of the number of the point, which makes it comparable between members."""
        at, point = offset(position, self._placement.strides[source]), Var("point", member.points)
        if at == member.flat:
            return point
        return recombine(substitute(at, bind_axes(member.node.space, member.position(point))))

    def _try_to_fuse(self, a: Group, b: Group, target: Target) -> str | None:
        """Gives the reason, if they stay apart."""
        if a is b:
            return None
        if len(a.members) + len(b.members) > _MOST_MEMBERS:
            return f"together they would hold more than {_MOST_MEMBERS} values, which is slow to compile"
        early, late = sorted((a, b), key=lambda group: group.position)
        if all(group.position < early.position for group in late.needs if group is not early):
            position = early.position
        elif all(group.position > late.position for group in early.feeds if group is not late):
            position = late.position
        else:
            return "other work must run after the producer and before the consumer"
        members = self._fused_members(early.members, late.members, target)
        if isinstance(members, str):
            return members
        early.position, early.members = position, members
        for group in late.needs:
            group.feeds = group.feeds - {late} | {early}
        for group in late.feeds:
            group.needs = group.needs - {late} | {early}
        early.needs = (early.needs | late.needs) - {early, late}
        early.feeds = (early.feeds | late.feeds) - {early, late}
        self._group_of |= {member.node: early for member in members}
        return None

    def _fused_members(self, a: list[Member], b: list[Member], target: Target) -> list[Member] | str:
        nodes = {member.node for member in a + b}
        if len({access for node in nodes for access in self._footprints[node].accesses}) > _MOST_ACCESSES:
            return f"together they would make more than {_MOST_ACCESSES} loads, which is slow to compile"
        if any(self._placement.bases.get(node) in nodes and node not in self._private_bases for node in nodes):
            return "the consumer updates a value that is needed elsewhere too, and may have to copy it first"

        def candidates() -> Iterator[list[Member]]:
            yield a + b
            for kept, moving in ((a, b), (b, a)):
                if _MUCH_LARGER * max(estimate(member.points) for member in kept) > estimate(moving[0].points):
                    yield from (kept + moved for moved in reorderings(moving, kept, self._footprints))

        for members in candidates():
            members.sort(key=lambda member: self._numbers[member.node])
            found = assign_stages(members, self._footprints, self._private_bases, target)
            if not isinstance(found, str):
                break
        return found
