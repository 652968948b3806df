"""Decides how each Contract on a GPU is computed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from castiron.ir.graph import Graph, Map, Node
from castiron.ir.program import Program
from castiron.ir.scalar import Load, walk
from castiron.ir.target import Target
from castiron.options import Options
from castiron.schedule.layouts import preferred_strides
from castiron.tune.deciding import Decider
from castiron.tune.merging import find_families, merge
from castiron.tune.models import by_model, candidates, is_weighed, pays_to_merge
from castiron.tune.pairing import with_pairs
from castiron.tune.plans import Plan, with_plans
from castiron.tune.sites import Site, readers_in, sites_in
from castiron.tune.trials import Trial, alone

_TRIED = 7  # plans for each product
_HOPELESS = 2.0  # times the best, by the model

Expected = tuple[float, Plan]  # with the microseconds that the model gives it


def shortlist(site: Site, count: int = _TRIED) -> list[Expected]:
    """The library first, since the others are checked against it, then the model's choice and the likeliest others."""
    tried: dict[object, Expected] = {}
    first = by_model(site)
    for expected, plan in sorted(candidates(site), key=lambda x: (x[1] != first, x[1].kind == "tiled", x[0])):
        tried.setdefault(replace(plan, splits=min(plan.splits, 2)), (expected, plan))  # one split for each tiling
    limit = _HOPELESS * min(expected for expected, _ in tried.values())
    likely = [x for x in tried.values() if x[0] <= limit or x[1].kind != "tiled" or x[1] == first]
    return sorted(likely[: count + len(site.functions)], key=lambda x: x[1] != Plan("library"))


def trial_of(graph: Graph, site: Site, plans: Sequence[Expected]) -> Trial:
    """`graph` has nothing but the site."""
    planned = {str(plan): (expected, with_plans(graph, [(site, plan)])) for expected, plan in plans}
    return Trial(site.name, site.target, graph, planned, (site.has_library, site.has_byte_library, site.functions))


def _moved(site: Site, moved: Mapping[Node, Any]) -> Site:
    partner = site.partner and _moved(site.partner, moved)
    return replace(site, node=moved[site.node], ending=site.ending and moved[site.ending], partner=partner)


def _trials(graph: Graph, sites: Collection[Site]) -> Iterator[Trial]:
    """Each product with its prologue and its epilogue."""
    strides, readers = (preferred_strides(graph), readers_in(graph)) if sites else ({}, {})
    for site in sites:
        computed = (*(member.node for member in site.members), *site.epilogue)
        inside, rights = set(computed), [member.node.right for member in site.members]
        pending = [part.node for part in walk(*rights) if isinstance(part, Load) and site.problem.expands > 1]
        for node in pending:
            if isinstance(node, Map) and node not in inside:
                inside.add(node)
                pending += node.sources
        part, moved = alone(graph, inside, (x for x in computed if not inside.issuperset(readers[x])), strides)
        yield trial_of(part, _moved(site, moved), shortlist(site))


def _decide(site: Site, decider: Decider) -> tuple[Plan, str]:
    rivals = sorted(candidates(site), key=lambda each: (not each[1].is_library, each[0]))
    reason = "chosen by the cost model" if is_weighed(site) else "kept, as the model isn't fitted here"
    name, why = decider.decide(site.name, {str(plan): time for time, plan in rivals}, str(by_model(site)), reason)
    return next(plan for _, plan in rivals if str(plan) == name), why


def _can_time(site: Site) -> bool:
    """An export lowers on the CPU, whatever its target is."""
    shapes = (node.shape for member in (site.node, *site.epilogue) for node in (member, *member.sources))
    return site.node.device != "cpu" and all(isinstance(size, int) for shape in shapes for size in shape)


def choose_products(
    graph: Graph, options: Options, targets: Mapping[str, Target], finish: Callable[[Graph], Program]
) -> Graph:
    """`finish` is the rest of the compiler, with which plans are tried."""
    sites = list(sites_in(graph, options, targets))
    if families := [family for family in find_families(graph, sites) if pays_to_merge(family)]:
        graph = merge(graph, families)
        sites = list(sites_in(graph, options, targets))
    sites = with_pairs(graph, sites)
    decider = Decider(options)
    timed = {site.name: site for site in sites if decider.wants_timed(site.name) and _can_time(site)}
    decider.time(list(_trials(graph, timed.values())), finish)

    alike: dict[tuple[object, ...], list[Site]] = defaultdict(list)
    for site in sites:
        libraries = site.has_library, site.has_byte_library
        alike[site.name, site.problem, libraries, site.saved_bytes, site.node.space].append(site)
    chosen, origins = [], dict(graph.origins)
    for same in alike.values():
        plan, why = _decide(same[0], decider)
        chosen += [(site, plan) for site in same]
        nodes = (node for site in same for x in site.members for node in (x.node, x.ending) if node in origins)
        origins |= {node: replace(origins[node], why=why) for node in nodes if node}
    decider.save()
    return with_plans(replace(graph, origins=origins), chosen)
