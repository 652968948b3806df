"""Sums down the columns, such as a bias's gradient or a batch norm's statistics, as a part of an epilogue."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Map, Node, Reduce
from castiron.ir.index import estimate, product
from castiron.passes.matmul.epilogue import epilogue_ops
from castiron.passes.matmul.info import MatmulInfo


def _without_later_work(node: Node, chain: Sequence[Map], numbers: Mapping[Node, int]) -> tuple[Map, ...]:
    """Drops what must wait for a kernel that comes after the node, as a norm does for its statistics."""

    @functools.cache
    def waits(source: Node) -> bool:
        if numbers[source] <= numbers[node] or not source.sources:
            return False
        return not isinstance(source, Map) or any(map(waits, source.sources))

    return tuple(member for member in chain if not waits(member))


def with_reductions(
    matmul: MatmulInfo,
    readers: Mapping[Node, Sequence[Node | None]],
    numbers: Mapping[Node, int],
    can_sum: Callable[[Sequence[Reduce]], bool],
) -> MatmulInfo:
    """After a library call, the sums would need a pass. `can_sum` gets every reduction that reads the epilogue."""
    node, problem, chain = matmul.node, matmul.problem, _without_later_work(matmul.node, matmul.epilogue, numbers)
    inside = {node, *chain}
    reductions = dict.fromkeys(x for member in (node, *chain) for x in readers[member] if isinstance(x, Reduce))
    fitting = (x for x in reductions if x.numel == problem.n and product(x.space) == node.numel)
    sums = tuple(fitting) if can_sum(list(reductions)) else ()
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
    problem = replace(problem, column_sums=len(sums), result_bytes=moved, epilogue_ops=epilogue_ops(chain))
    return replace(
        matmul, problem=problem, epilogue=chain, saved_bytes=saved, more=tuple(more), named_for=matmul.problem
    )
