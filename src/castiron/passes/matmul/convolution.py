"""What a convolution's plan depends on beyond a matmul's: its windows, and sums in its epilogue."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.convolution import Convolution
from castiron.ir.graph import Contract, Map, Node, Reduce
from castiron.ir.index import estimate, product
from castiron.passes.matmul.epilogue import epilogue_ops
from castiron.passes.matmul.info import MatmulInfo

_USUAL_BATCH = 32  # a symbolic batch is planned for as at least this, since small tiles lose most at large sizes


def _without_later_work(node: Node, chain: Sequence[Map], numbers: Mapping[Node, int]) -> tuple[Map, ...]:
    """Drops what must wait for a kernel that comes after the node, as a norm does for its statistics."""

    @functools.cache
    def waits(source: Node) -> bool:
        if numbers[source] <= numbers[node] or not source.sources:
            return False
        return not isinstance(source, Map) or any(map(waits, source.sources))

    return tuple(member for member in chain if not waits(member))


def window_reuse(node: Contract) -> float:
    """How often a convolution's windows take each element of the image."""
    if not isinstance(node, Convolution):
        return 1
    each = zip(map(estimate, node.taps), node.strides, strict=True)
    return math.prod(
        taps * stride if node.computes == "input gradient" else max(taps / stride, 1) for taps, stride in each
    )


def with_convolution(
    matmul: MatmulInfo, readers: Mapping[Node, Sequence[Node | None]], numbers: Mapping[Node, int]
) -> MatmulInfo:
    """Statistics of its channels can be a part of its epilogue, where a library call would need a pass for them."""
    node, problem, chain = matmul.node, matmul.problem, _without_later_work(matmul.node, matmul.epilogue, numbers)
    assert isinstance(node, Convolution)
    inside = {node, *chain}
    reductions = dict.fromkeys(x for member in (node, *chain) for x in readers[member] if isinstance(x, Reduce))
    can_sum = problem.batch == 1 and node.computes != "weight gradient"
    sums = tuple(x for x in reductions if can_sum and x.numel == problem.n and product(x.space) == node.numel)
    more: list[Node] = list(sums)
    for member in itertools.chain(chain, more):
        known = {*inside, *more}
        more += [x for x in member.sources if isinstance(x, Map) and x not in known and known.issuperset(readers[x])]
    read = {x for member in (*chain, *more) for x in member.sources if x.numel == node.numel} - {*inside, *more}
    size, last = node.left.dtype.size, matmul.library_result or node
    # A later kernel would rather widen a value again than read it wide.
    stored: list[Node] = [x for x in chain if x.dtype.size <= size and not {*inside, *more}.issuperset(readers[x])]
    stored = stored or [last]
    moved = sum(x.dtype.size for x in read) + size * len(stored)
    # That pass reads the library's result, and moves all else that the epilogue would.
    again = moved + size * (last not in stored) - size * (len(reductions) > len(sums))
    saved = estimate(node.numel) * again if sums or inside - {node, last} else 0
    idle = math.prod(node.strides) if node.computes == "input gradient" else 1
    channels = estimate(node.shape[2] if node.computes == "weight gradient" else node.extents[-1])
    problem = replace(problem, convolution=node.computes, idle=idle, channels=max(channels, 1))
    problem = replace(problem, column_sums=len(sums), result_bytes=moved, epilogue_ops=epilogue_ops(chain))
    if not isinstance(images := node.shape[0], int) and (times := _USUAL_BATCH // max(estimate(images), 1)) > 1:
        problem, saved = replace(problem, m=problem.m * times), saved * times
    return replace(
        matmul, problem=problem, epilogue=chain, saved_bytes=saved, more=tuple(more), named_for=matmul.problem
    )
