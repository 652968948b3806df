"""Decides between the generated kernel and the vendor's, for each attention that was lowered both ways."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from castiron.ir.attention import AttentionCandidates
from castiron.ir.builder import transform
from castiron.ir.graph import Graph, Map, Node, Result
from castiron.ir.program import Program
from castiron.ir.target import Target
from castiron.options import Options
from castiron.schedule.layouts import preferred_strides
from castiron.tune.deciding import Decider
from castiron.tune.trials import Trial, alone

_UNMODELLED = {"library": math.inf, "generated": math.inf}


def _parts(node: AttentionCandidates) -> set[Node]:
    """What computes it either way, from the memory of its operands."""
    assert isinstance(node.library, Result)
    operands = list(node.library.call.sources)
    for operand in operands:
        operands += operand.sources if isinstance(operand, Map) and operand.is_view else ()
    given = {operand for operand in operands if not isinstance(operand, Map) or not operand.is_view}
    found: list[Node] = [node]
    for part in found:
        found += [source for source in part.sources if source not in given and source not in found]
    return set(found)


def _with_plans(graph: Graph, plans: Mapping[str, str]) -> Graph:
    """`plans` has one for the label of each attention."""
    return transform(
        graph, lambda _, node: getattr(node, plans[node.label]) if isinstance(node, AttentionCandidates) else None
    )


def choose_attention(
    graph: Graph, options: Options, targets: Mapping[str, Target], finish: Callable[[Graph], Program]
) -> Graph:
    """`finish` is the rest of the compiler, with which plans are tried."""
    nodes = [node for node in graph.nodes if isinstance(node, AttentionCandidates)]
    if not nodes:
        return graph
    sites = {f"{targets[node.device].arch} {node.label}": node for node in nodes}
    decider, strides, trials = Decider(options), preferred_strides(graph), []
    for name, node in sites.items():
        if decider.wants_timed(name):
            part, _ = alone(graph, _parts(node), [node], strides)
            plans = {plan: (time, _with_plans(part, {node.label: plan})) for plan, time in _UNMODELLED.items()}
            trials.append(Trial(name, targets[node.device], part, plans))
    decider.time(trials, finish)
    found = {x.label: decider.decide(name, _UNMODELLED, x.default, "chosen by rule") for name, x in sites.items()}
    decider.save()
    origins = dict(graph.origins)
    for node in nodes:
        own = (part for part in _parts(node) if part in origins and origins[part] == origins.get(node))
        origins |= {part: replace(origins[part], why=found[node.label][1]) for part in own}
    return _with_plans(replace(graph, origins=origins), {label: plan for label, (plan, _) in found.items()})
