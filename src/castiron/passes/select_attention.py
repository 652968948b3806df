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
from castiron.passes.subgraph import subgraph
from castiron.schedule.layouts import preferred_strides
from castiron.tune.site import Site
from castiron.tune.tuner import choose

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


def select_attention(
    graph: Graph, options: Options, targets: Mapping[str, Target], finish: Callable[[Graph], Program]
) -> Graph:
    """`finish` is the rest of the compiler, with which candidates are tried."""
    nodes = [node for node in graph.nodes if isinstance(node, AttentionCandidates)]
    if not nodes:
        return graph
    strides, distinct = preferred_strides(graph), {node.label: node for node in nodes}

    def site(node: AttentionCandidates) -> Site[str]:
        def program(plan: str) -> Program:
            return finish(_with_plans(subgraph(graph, _parts(node), [node], strides)[0], {node.label: plan}))

        target = targets[node.device]
        name = f"{target.arch} {node.label}"
        return Site(
            name, node.device, target, _UNMODELLED, node.default, "chosen by rule", lambda: [*_UNMODELLED], program
        )

    found = dict(zip(distinct, choose(list(map(site, distinct.values())), options), strict=True))
    origins = dict(graph.origins)
    for node in nodes:
        own = (part for part in _parts(node) if part in origins and origins[part] == origins.get(node))
        origins |= {part: replace(origins[part], why=found[node.label][1]) for part in own}
    return _with_plans(replace(graph, origins=origins), {label: plan for label, (plan, _) in found.items()})
