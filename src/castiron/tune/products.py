"""Decides how each Contract on a GPU is computed."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

from castiron.ir.graph import Graph
from castiron.ir.program import Program
from castiron.ir.target import Target
from castiron.options import Options
from castiron.passes.matrices import lay_out_operands
from castiron.tune.choices import add_choices, read_choices
from castiron.tune.merging import find_families, merge
from castiron.tune.models import by_model, candidates, is_weighed, pays_to_merge
from castiron.tune.pairing import with_pairs
from castiron.tune.plans import Plan, with_plans
from castiron.tune.sites import Site, sites_in

log = logging.getLogger("castiron.tune")

_MARGIN = 0.98  # in favour of the model's own plan, so that noise doesn't decide
_SHOWN = 7  # candidates that the report lists


def _decide(site: Site, pinned: str | None, times: Mapping[str, float]) -> tuple[Plan, str]:
    """The plan, and for the report a line on it and on each of its nearest rivals."""
    expected = {str(plan): (time, plan) for time, plan in candidates(site)}
    plan, reason = (
        by_model(site),
        "chosen by the cost model" if is_weighed(site) else "kept, as the model isn't fitted here",
    )
    if pinned in expected:
        plan, reason = expected[pinned][1], "pinned"
    elif pinned is not None:
        log.warning("%s can't use the plan %r, so the cost model chooses one", site.name, pinned)
    elif timed := {
        name: time * (_MARGIN if name == str(plan) else 1) for name, time in times.items() if name in expected
    }:
        plan, reason = expected[min(timed, key=timed.__getitem__)][1], "chosen by timing"

    def rank(name: str) -> tuple[object, ...]:
        return name != str(plan), times.get(name, math.inf), not expected[name][1].is_library, expected[name][0]

    def line(name: str) -> str:
        figures = {"measured": times.get(name, math.inf), "modelled": expected[name][0]}
        return f"{name}: {', '.join(f'{x:.1f} us {how}' for how, x in figures.items() if x < math.inf) or 'not timed'}"

    first, *others = map(line, sorted(expected, key=rank)[:_SHOWN])
    return plan, "\n".join([f"{first} ({reason}, for {site.name})", *others])


def _can_time(site: Site) -> bool:
    """An export lowers on the CPU, whatever its target is."""
    shapes = (node.shape for member in (site.node, *site.epilogue) for node in (member, *member.sources))
    return site.node.device != "cpu" and all(isinstance(size, int) for shape in shapes for size in shape)


def choose_products(
    graph: Graph, options: Options, targets: Mapping[str, Target], finish: Callable[[Graph], Program]
) -> Graph:
    """`finish` is the rest of the compiler, with which plans are tried."""
    graph = lay_out_operands(graph, targets)
    sites = list(sites_in(graph, options, targets))
    if families := [family for family in find_families(graph, sites) if pays_to_merge(family)]:
        graph = merge(graph, families)
        sites = list(sites_in(graph, options, targets))
    sites = with_pairs(graph, sites)
    pinned = read_choices(options.choices) if options.choices else {}
    # Plans sum in different orders, so a choice by timing would give other bits in another process.
    tunes, times = options.mode.startswith("max-autotune") and not options.deterministic, {}
    if tunes and (untimed := [site for site in sites if site.name not in pinned and _can_time(site)]):
        from castiron.tune.search import search

        times = search(graph, untimed, finish)

    alike: dict[tuple[object, ...], list[Site]] = defaultdict(list)
    for site in sites:
        alike[site.name, site.problem, site.has_library, site.saved_bytes, site.node.space].append(site)
    chosen, origins = [], dict(graph.origins)
    for same in alike.values():
        plan, why = _decide(same[0], pinned.get(same[0].name), times.get(same[0].name, {}))
        chosen += [(site, plan) for site in same]
        nodes = (node for site in same for x in site.members for node in (x.node, x.ending) if node in origins)
        origins |= {node: replace(origins[node], why=why) for node in nodes if node}
    if tunes and options.choices:
        add_choices(options.choices, {site.name: str(plan) for site, plan in chosen if site.name in times})
    return with_plans(replace(graph, origins=origins), chosen)
