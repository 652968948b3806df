"""Fuses the matmuls on a GPU where that pays, and has the tuner choose a plan for each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from castiron.ir.graph import Graph, Map, Node
from castiron.ir.program import Program
from castiron.ir.scalar import Load, walk
from castiron.ir.target import Target
from castiron.options import Options
from castiron.passes.matmul.analysis import matmuls_in
from castiron.passes.matmul.costs import default_plan, expected_time, pays_to_fuse, pays_to_sum, plans_for, trusts_model
from castiron.passes.matmul.dual import with_pairs
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.gradients import with_late_factors, with_wide_gradients
from castiron.passes.matmul.horizontal_fusion import fuse_horizontally, fusible_groups
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.plans import Plan, with_plans
from castiron.passes.matmul.sums import sums_in, with_sums
from castiron.passes.subgraph import subgraph
from castiron.schedule.layouts import preferred_strides
from castiron.tune.site import HOPELESS, TIMED, Site
from castiron.tune.tuner import choose


def shortlist(costs: Mapping[Plan, float], default: Plan, count: int = TIMED) -> list[Plan]:
    """The library first, since the others are checked against it, then the default and the likeliest others."""
    tried: dict[Plan, Plan] = {}
    for plan in sorted(costs, key=lambda plan: (plan != default, plan.kind == "tiled", costs[plan])):
        tried.setdefault(replace(plan, split_k=min(plan.split_k, 2)), plan)  # one split-K for each tiling
    limit = HOPELESS * min(costs[plan] for plan in tried.values())
    likely = [plan for plan in tried.values() if costs[plan] <= limit or plan.kind != "tiled" or plan == default]
    return sorted(
        likely[: count + sum(bool(plan.function) for plan in costs)], key=lambda plan: plan != Plan("library")
    )


def _moved(matmul: MatmulInfo, moved: Mapping[Node, Any]) -> MatmulInfo:
    partner, result = matmul.partner and _moved(matmul.partner, moved), matmul.library_result
    return replace(matmul, node=moved[matmul.node], library_result=result and moved[result], partner=partner)


def site_of(graph: Graph, matmul: MatmulInfo, finish: Callable[[Graph], Program]) -> Site[Plan]:
    """`finish` is the rest of the compiler, with which candidates are tried."""

    @functools.cache
    def alone() -> tuple[Graph, MatmulInfo]:
        """With its epilogue, and a prologue that dequantises its weights."""
        computed = (*(member.node for member in matmul.members), *matmul.epilogue, *matmul.more)
        inside, rights, readers = set(computed), [member.node.right for member in matmul.members], readers_in(graph)
        pending = [part.node for part in walk(*rights) if isinstance(part, Load) and matmul.problem.expansion > 1]
        pending += [x for node in matmul.more for x in node.sources if x.numel == matmul.problem.n]  # such as a mean
        for node in pending:
            if isinstance(node, Map) and node not in inside:
                inside.add(node)
                pending += node.sources
        results = (node for node in computed if not inside.issuperset(readers[node]))
        part, moved = subgraph(graph, inside, results, preferred_strides(graph))
        return part, _moved(matmul, moved)

    def program(plan: Plan) -> Program:
        part, moved = alone()
        return finish(with_plans(part, [(moved, plan)]))

    def timed() -> list[Plan]:
        shapes = (node.shape for member in (matmul.node, *matmul.epilogue) for node in (member, *member.sources))
        return shortlist(costs, default) if all(isinstance(size, int) for shape in shapes for size in shape) else []

    times = {plan: expected_time(matmul, plan) for plan in plans_for(matmul)}
    costs, default = dict(sorted(times.items(), key=lambda x: (not x[0].is_library, x[1]))), default_plan(matmul)
    reason = "chosen by the cost model" if trusts_model(matmul) else "kept, as the model isn't fitted here"
    return Site(matmul.name, matmul.node.device, matmul.target, costs, default, reason, timed, program)


def select_matmuls(
    graph: Graph, options: Options, targets: Mapping[str, Target], finish: Callable[[Graph], Program]
) -> Graph:
    graph = with_late_factors(with_wide_gradients(graph, targets), targets) if graph.is_backward else graph
    matmuls = list(matmuls_in(graph, options, targets))
    if sums := [found for found in sums_in(graph, matmuls) if pays_to_sum([x for x, _ in found.matmuls])]:
        graph = with_sums(graph, sums)
        matmuls = list(matmuls_in(graph, options, targets))
    if groups := list(fusible_groups(graph, matmuls, pays_to_fuse)):
        graph = fuse_horizontally(graph, groups)
        matmuls = list(matmuls_in(graph, options, targets))
    alike: dict[tuple[object, ...], list[MatmulInfo]] = defaultdict(list)
    for x in with_pairs(graph, matmuls):
        alike[x.name, x.problem, x.has_library, x.has_8bit_library, x.saved_bytes, x.node.space].append(x)
    decisions = choose([site_of(graph, same[0], finish) for same in alike.values()], options)
    chosen, origins = [], dict(graph.origins)
    for same, (plan, why) in zip(alike.values(), decisions, strict=True):
        chosen += [(matmul, plan) for matmul in same]
        nodes = (node for matmul in same for x in matmul.members for node in (x.node, x.library_result))
        origins |= {node: replace(origins[node], why=why) for node in nodes if node and node in origins}
    return with_plans(replace(graph, origins=origins), chosen)
