"""The rules of a Placement and of a Schedule."""

from castiron.ir.graph import Call, Check, Computed, Node, Result, Size
from castiron.ir.verify.rules import require
from castiron.schedule.groups import Schedule
from castiron.schedule.placement import Placement


def verify_placement(placement: Placement) -> None:
    nodes = set(placement.nodes)
    require(len(nodes) == len(placement.nodes), "a node is placed twice")
    require(
        all(len(placement.strides[x]) == len(x.shape) for x in nodes), "there must be one stride for each dimension"
    )
    operands = (place.node for places in placement.operands.values() for place in places)
    needed = (*placement.outputs, *(value for _, value in placement.writes), *operands, *placement.bases.values())
    require(nodes.issuperset(needed), "a node that must be in memory is inlined")
    require(len(set(placement.outputs)) == len(placement.outputs), "two outputs share memory")


def verify_schedule(schedule: Schedule, placement: Placement) -> None:
    when: dict[Node, tuple[int, int, int]] = {}  # the group, the stage in it, and the place in that
    for number, group in enumerate(schedule.groups):
        require(bool(group.members) != bool(group.host), f"group {number} must be a kernel or a step of the host's")
        require(len({node.device for node in group.nodes}) == 1, f"group {number} is on several devices")
        stages = [member.stage for member in group.members] or [0]
        for n, (node, stage) in enumerate(zip(group.nodes, stages, strict=True)):
            require(node not in when, f"{node} is in two groups")
            when[node] = number, stage, n
    work = {node for node in placement.nodes if isinstance(node, Computed | Call | Size | Check)}
    require(work == when.keys(), "the groups must hold just the nodes that are materialised")
    for node, time in when.items():
        for source in schedule.dependences.sources(node):
            made = when.get(source.call if isinstance(source, Result) else source)
            require(made is None or made < time, f"{node} runs before its source {source}")
