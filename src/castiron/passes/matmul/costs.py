"""The candidate plans for a matmul, their modelled costs, and the default among them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron.ir.graph import Node
from castiron.ir.index import estimate, interval, product
from castiron.kernels.matmul import gpu_costs as costs
from castiron.kernels.matmul.contraction import sort_axes
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import is_plain, padded_size
from castiron.passes.matmul.library_8bit import slowdown
from castiron.passes.matmul.plans import MOST_UNROLLED, Plan
from castiron.schedule.inlining import size_in_bytes

_SPLIT_K = (2, 3, 4, 6, 8, 16, 32, 64, 127, 256, 512)  # from 128 parts on, adding them up takes two launches
# Microseconds that timing one matmul alone doesn't show. Both are estimates.
_CALL = 0.7  # against a library call, which takes the host far longer than a launch does
_FUSING = 1.0  # for a reduction, which shares kernels with its neighbours and can load its weights early
_SMALL = 1 << 23  # multiply-adds, below which the library's call costs more than the work; an estimate
_FEW_ROWS = 64  # up to which the weights' bytes decide the time, so that dequantising them in the kernel wins
_K_BLOCK = 64  # the usual block of K, to which each matmul of a sum is padded
_WORST_LOSS = 1.3  # against the library at some other M, for a gain at the example's; a guess
_MODEL_ERROR = 1.03  # on average, on the shapes left out of its fit
_FITTED = ("sm_90",)  # elsewhere the model only ranks tilings, and isn't trusted against the library


def _partial(problem: costs.Problem, split_k: int) -> costs.Problem:
    """The matmul that makes the partial results of split-K. The epilogue moves to the kernel that adds them."""
    if split_k == 1:
        return problem
    k = -(-problem.k // split_k)
    plain = replace(problem, epilogue_ops=0, result_bytes=4, column_sums=0, is_row_major=False)
    return replace(plain, batch=problem.batch * split_k, k=k, is_matrix=False, split_k=split_k)


def plans_for(matmul: MatmulInfo) -> Iterator[Plan]:
    node, problem = matmul.node, matmul.problem
    yield from (Plan("library", function=name) for name in matmul.functions)
    if matmul.has_library or matmul.has_8bit_library:
        yield Plan("library")
    if matmul.has_library:
        is_odd = is_plain(node) and not problem.aligned and any(padded_size(x) != x for x in node.space[-3:])
        if is_odd and problem.dtype.size == 2:
            yield Plan("padded library")
    if not matmul.has_dot or 1 in sort_axes(node).sizes[1:3]:
        yield Plan("reduction")
    # Split-K takes memory for each result, and only helps while there are few. These limits just prune the search.
    can_split = interval(node.numel)[1] <= 1 << 22 and not problem.paired and problem.summands == 1
    most = min(problem.k // 256, estimate(node.extents[-1]) // 64) if can_split else 1
    most = (
        min(most, MOST_UNROLLED)
        if estimate(node.numel) > 1 << 15 and problem.convolution != "weight gradient"
        else most
    )
    for split_k in (1, *(split_k for split_k in _SPLIT_K if split_k <= most)) if matmul.has_dot else ():
        for tiling in list(costs.tilings(_partial(problem, split_k), matmul.target)) or [costs.GENERAL]:
            yield Plan("tiled", tiling, split_k)


def expected_time(matmul: MatmulInfo, plan: Plan, model: costs.Model = costs.MODEL) -> float:
    """In microseconds, with the epilogue. Only timing can tell about a user's function."""
    problem, target, calls = matmul.problem, matmul.target, len(matmul.members)
    model = model.for_convolutions if problem.convolution else model
    if plan.function:
        return math.inf
    if matmul.has_8bit_library:
        return slowdown(matmul, plan.is_library) * expected_time(replace(matmul, has_8bit_library=False), plan, model)
    if plan.tiling:
        partials = 4 * plan.split_k * problem.batch * problem.m * problem.n
        adding = (
            0 if plan.split_k == 1 else costs.pass_time(partials, target, model) + model.launch * (plan.split_k >= 128)
        )
        return costs.tiled_time(_partial(problem, plan.split_k), plan.tiling, target, model) + adding
    if plan.kind == "reduction":
        return costs.reduction_time(problem, matmul.layout[problem.m == 1] == "k", target, model)
    each = replace(problem, expansion=1, n=problem.n // calls, result_bytes=max(problem.dtype.size, 2))
    expanded = problem.batch * problem.n * problem.k * problem.dtype.size if problem.expansion > 1 else 0
    passes: list[float] = [matmul.saved_bytes, expanded]
    if plan.kind == "padded library":
        each, passes = replace(each, aligned=True), [*passes, *[calls * each.bytes / 2] * 4]
    apart = sum(costs.pass_time(moved, target, model) for moved in passes if moved)
    return calls * costs.library_time(each, target, model) + apart * (model.sum_pass_cost if problem.column_sums else 1)


def total_cost(plan: Plan, time: float) -> float:
    return time + _CALL * plan.is_library - _FUSING * (plan.kind == "reduction")


def _cost(matmul: MatmulInfo, plan: Plan) -> float:
    return total_cost(plan, expected_time(matmul, plan))


def _suits_other_rows(matmul: MatmulInfo) -> bool:
    """Whether the variants for a symbolic M are near enough to the library at sizes far from the example's."""
    low, high = interval(matmul.node.shape[0])
    for rows in (x for x in (*costs.ROW_LIMITS, 8 * costs.ROW_LIMITS[-1]) if low <= x <= high):
        saved = matmul.saved_bytes * rows // max(matmul.problem.m, 1)
        other = replace(matmul, problem=replace(matmul.problem, m=rows), saved_bytes=saved)
        generated = Plan("tiled", costs.best_tiling(other.problem, other.target))
        if _cost(other, generated) > _WORST_LOSS * _cost(other, Plan("library")) + costs.MODEL.launch:
            return False
    return True


def _is_modelled(matmul: MatmulInfo) -> bool:
    problem, (rows, *others) = matmul.problem, matmul.node.space
    if matmul.target.arch not in _FITTED or problem.dtype.size > 2 or not problem.aligned:
        return False
    # Split-K suits only the length of K that it was chosen for. A convolution's M is large at any batch size.
    if not all(isinstance(size, int) for size in others):
        return False
    if isinstance(rows, int) or problem.convolution in ("output", "input gradient"):
        return True
    return problem.is_matrix and len(matmul.node.shape) == 2 and _suits_other_rows(matmul)


def trusts_model(matmul: MatmulInfo) -> bool:
    """Whether generated kernels compete by the model. The library stays unless that is known to hold."""
    small = interval(product(matmul.node.space))[1] < _SMALL
    dequantises = matmul.problem.expansion > 1 and matmul.problem.m <= _FEW_ROWS
    # With nothing to fuse, a gain at the example's M isn't worth the risk at others.
    is_worth = isinstance(matmul.node.shape[0], int) or matmul.saved_bytes > 0 or bool(matmul.problem.convolution)
    return not matmul.has_library or (is_worth and _is_modelled(matmul)) or small or dequantises


def default_plan(matmul: MatmulInfo) -> Plan:
    """The same on every run."""
    any_kind = trusts_model(matmul)
    allowed = (plan for plan in plans_for(matmul) if any_kind or plan.is_library)
    return min(allowed, key=lambda plan: _cost(matmul, plan))


def pays_to_pair(pair: MatmulInfo, *apart: MatmulInfo) -> bool:
    """A pair may still go to the library, but it can't use split-K. It wins a tie, since it stores less."""
    return trusts_model(pair) and _least(pair) <= _MODEL_ERROR * sum(map(_least, apart))


def _least(matmul: MatmulInfo) -> float:
    return _cost(matmul, default_plan(matmul))


def pays_to_fuse(group: Sequence[MatmulInfo], copied: Sequence[Node]) -> bool:
    first, widths = group[0], [matmul.problem.n for matmul in group]
    if first.has_library and not _is_modelled(first):
        return False
    problem = replace(first.problem, n=sum(widths), n_multiple=math.gcd(*widths), is_matrix=False)
    copying = sum(costs.pass_time(2 * size_in_bytes(node), first.target) for node in copied)
    return _least(replace(first, problem=problem, has_library=False)) + copying < sum(map(_least, group))


def pays_to_sum(terms: Sequence[MatmulInfo]) -> bool:
    """Apart, each term is stored, and read again by whatever adds them."""
    longest = max(terms, key=lambda x: x.problem.k)
    if longest.has_library and not _is_modelled(longest):
        return False
    apart = [replace(x, problem=replace(x.problem, epilogue_ops=0, result_bytes=2), saved_bytes=0) for x in terms]
    k = sum(x.problem.k + -x.problem.k % _K_BLOCK for x in terms)
    problem = replace(apart[0].problem, k=k, summands=len(terms))
    together = _least(replace(apart[0], problem=problem, has_library=False, functions=()))
    reading = costs.memory_time((len(terms) - 1) * problem.m * problem.n * problem.dtype.size, longest.target)
    return together < sum(map(_least, apart)) + reading
