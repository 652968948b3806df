"""Prints what the passes between a Graph and a Program decide. Nodes are named as in the graph's text."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from castiron.ir.graph import Graph, Node
from castiron.ir.text import node_names, show, show_node
from castiron.kernels.routine import Routine
from castiron.plan.buffer_reuse import Sharing
from castiron.schedule.groups import Group, Schedule
from castiron.schedule.jobs import Instance
from castiron.schedule.placement import Placement


def _names(graph: Graph, placement: Placement) -> dict[Node, str]:
    return node_names(replace(graph, nodes=tuple(dict.fromkeys((*graph.nodes, *placement.nodes)))))


def show_placement(graph: Graph, placement: Placement) -> str:
    names = _names(graph, placement)
    return "\n".join(f"{show_node(x, names)}  # strides {list(placement.strides[x])}" for x in placement.nodes)


def show_schedule(graph: Graph, placement: Placement, schedule: Schedule) -> str:
    names = _names(graph, placement)

    def lines(number: int, group: Group) -> Iterator[str]:
        yield f"group {number}:" + (f" {show_node(group.host, names)}" if group.host else "")
        for x in group.members:
            yield f"  stage {x.stage}, {x.role.name.lower()}, axes {list(x.order)}: {show_node(x.node, names)}"
        yield from (f"  # not fused with {names[node]}: {why}" for node, why in schedule.refusals[group].items())

    return "\n".join(line for pair in enumerate(schedule.groups) for line in lines(*pair))


def show_sharing(graph: Graph, placement: Placement, sharing: Sharing) -> str:
    names = _names(graph, placement)
    shared = (storage.nodes for storage in dict.fromkeys(sharing.storages.values()) if len(storage.nodes) > 1)
    lines = [f"one buffer for {', '.join(names[node] for node in nodes)}" for nodes in shared]
    for step, copies in sorted(sharing.copies.items()):
        lines += (f"before group {step}, copy {names[source]} to {names[to]}" for to, source in copies)
    return "\n".join(lines)


def show_instances(graph: Graph, placement: Placement, schedule: Schedule, instances: Mapping[Group, Instance]) -> str:
    names, lines = _names(graph, placement), []
    numbers = {job: n for n, job in enumerate(dict.fromkeys(instance.job for instance in instances.values()))}
    for n, group in enumerate(schedule.groups):
        if instance := instances.get(group):
            lines.append(f"group {n}: job {numbers[instance.job]}({', '.join(names[x] for x in instance.nodes)})")
    return "\n".join(lines)


def show_routines(routines: Iterable[Routine]) -> str:
    return "\n\n".join(show(kernel) for routine in routines for kernel in routine.kernels)
