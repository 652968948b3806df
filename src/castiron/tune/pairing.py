"""Finds two products of one operand whose results meet element by element, as a gate and what it gates do.

One kernel then sums a tile of each and finishes them together, so that neither need reach memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Graph, Node
from castiron.ir.scalar import Load
from castiron.schedule.inlining import size_in_bytes
from castiron.tune.models import pays_to_pair
from castiron.tune.sites import Site, readers_in, result_bytes, work_of


def pair_of(first: Site, second: Site, readers: Mapping[Node, Sequence[Node | None]]) -> Site:
    nodes, chain = (first.node, second.node), tuple(dict.fromkeys(first.epilogue + second.epilogue))
    problem = replace(
        first.problem,
        columns=2 * first.problem.columns,
        paired=True,
        work=work_of(chain) // 2,
        result_bytes=result_bytes(nodes, chain, readers) / 2,
    )
    saved = first.saved_bytes and size_in_bytes(first.ending or first.node) * 3  # both are read, and one is written
    return replace(first, problem=problem, epilogue=chain, saved_bytes=saved, partner=replace(second, problem=problem))


def with_pairs(graph: Graph, sites: Sequence[Site]) -> list[Site]:
    readers = readers_in(graph) if len(sites) > 1 else {}
    found: dict[Node, Site] = {}
    single: dict[object, Site] = {}
    for site in sites:
        node, problem = site.node, site.problem
        found[node] = site
        if not site.has_dot or not isinstance(node.right, Load) or node.right.children:
            continue
        kind = (
            replace(problem, work=0, result_bytes=0),
            site.has_library,
            site.has_byte_library,
            site.layout,
            site.order,
        )
        key = node.left, node.space, node.right.position, node.right.dtype, *kind
        first, single[key] = single.get(key), site
        if first and not set(first.epilogue).isdisjoint(site.epilogue):
            if pays_to_pair(pair := pair_of(first, site, readers), first, site):
                found[first.node] = pair
                del found[node], single[key]
    return list(found.values())
