"""Ranks the plans for a product by the cost model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron.ir.index import estimate, interval, product
from castiron.kernels.matmul import gpu_costs as costs
from castiron.kernels.matmul.contraction import sort_axes
from castiron.passes.library import is_plain, padded_size
from castiron.tune.plans import MOST_UNROLLED, Plan
from castiron.tune.sites import Site

_SPLITS = (2, 3, 4, 6, 8, 16, 32, 64, 127, 256, 512)
_CALL = 0.7  # microseconds against a library call, which takes the host far longer than a launch does
_FUSING = 1.0  # and for a reduction, which shares kernels with its neighbours and can fetch its weights early
_FITTED = ("sm_90",)  # elsewhere the model only ranks tilings, and isn't trusted against the library


def _part(problem: costs.Problem, splits: int) -> costs.Problem:
    """The product that makes the parts of a sum. The epilogue moves to the kernel that adds them."""
    if splits == 1:
        return problem
    depth = -(-problem.depth // splits)
    return replace(problem, batch=problem.batch * splits, depth=depth, is_matrix=False, work=0, result_bytes=4)


def plans_for(site: Site) -> Iterator[Plan]:
    node, problem = site.node, site.problem
    yield from (Plan("library", function=name) for name in site.functions)
    if site.has_library or site.has_byte_library:
        yield Plan("library")
    if site.has_library:
        is_odd = is_plain(node) and not problem.aligned and any(padded_size(x) != x for x in node.space[-3:])
        if is_odd and problem.dtype.size == 2:
            yield Plan("padded library")
    if not site.has_dot or 1 in sort_axes(node).sizes[1:3]:
        yield Plan("reduction")
    # Parts of the sum take memory for each result, and only help while there are few results.
    can_split = interval(node.numel)[1] <= 1 << 22 and not problem.paired
    most = min(problem.depth // 256, estimate(node.extents[-1]) // 64) if can_split else 1
    most = min(most, MOST_UNROLLED) if estimate(node.numel) > 1 << 15 else most
    for splits in (1, *(splits for splits in _SPLITS if splits <= most)) if site.has_dot else ():
        for tiling in list(costs.tilings(_part(problem, splits), site.target)) or [costs.GENERAL]:
            yield Plan("tiled", tiling, splits)


def expected_time(site: Site, plan: Plan, model: costs.Model = costs.MODEL) -> float:
    """In microseconds, with the epilogue. Only timing can tell about a user's function, or a library for bytes."""
    problem, target, calls = site.problem, site.target, len(site.members)
    if plan.function or (plan.is_library and site.has_byte_library):
        return math.inf
    if plan.tiling:
        partials = 4 * plan.splits * problem.batch * problem.rows * problem.columns
        adding = (
            0 if plan.splits == 1 else costs.pass_time(partials, target, model) + model.launch * (plan.splits >= 128)
        )
        return costs.tiled_time(_part(problem, plan.splits), plan.tiling, target, model) + adding
    if plan.kind == "reduction":
        return costs.reduction_time(problem, site.layout[problem.rows == 1] == "k", target, model)
    each = replace(problem, expands=1, columns=problem.columns // calls, result_bytes=max(problem.dtype.size, 2))
    expanded = problem.batch * problem.columns * problem.depth * problem.dtype.size if problem.expands > 1 else 0
    passes: list[float] = [site.saved_bytes, expanded]
    if plan.kind == "padded library":
        each, passes = replace(each, aligned=True), [*passes, *[calls * each.bytes / 2] * 4]
    apart = sum(costs.pass_time(moved, target, model) for moved in passes if moved)
    return calls * costs.library_time(each, target, model) + apart


def candidates(site: Site) -> Iterator[tuple[float, Plan]]:
    """Each plan that works, with the microseconds that it is expected to take."""
    return ((expected_time(site, plan), plan) for plan in plans_for(site))


def burden(candidate: tuple[float, Plan]) -> float:
    time, plan = candidate
    return time + _CALL * plan.is_library - _FUSING * (plan.kind == "reduction")


def _is_modelled(site: Site) -> bool:
    static = all(isinstance(size, int) for size in site.node.space)
    return static and site.target.arch in _FITTED and site.problem.dtype.size <= 2 and site.problem.aligned


def is_weighed(site: Site) -> bool:
    """Whether generated kernels compete by the model. The library stays unless that is known to hold."""
    small = interval(product(site.node.space))[1] < 1 << 23  # there the call costs more than the work
    expands = site.problem.expands > 1 and site.problem.rows <= 64
    return not site.has_library or _is_modelled(site) or small or expands


def by_model(site: Site) -> Plan:
    """The same on every run."""
    any_kind = is_weighed(site)
    return min((each for each in candidates(site) if any_kind or each[1].is_library), key=burden)[1]


def pays_to_pair(pair: Site, *apart: Site) -> bool:
    """A pair may still go to the library, but its sums can't be split."""
    return is_weighed(pair) and _least(pair) <= sum(map(_least, apart))


def _least(site: Site) -> float:
    return min(map(burden, candidates(site)))


def pays_to_merge(family: Sequence[Site]) -> bool:
    first, widths = family[0], [site.problem.columns for site in family]
    if first.has_library and not _is_modelled(first):
        return False
    problem = replace(first.problem, columns=sum(widths), grain=math.gcd(*widths))
    return _least(replace(first, problem=problem, has_library=False)) < sum(map(_least, family))
