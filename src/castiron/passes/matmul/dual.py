"""Dual matmul: two of one left operand whose results meet element by element, as in a gated MLP.

One kernel then accumulates a tile of each and runs their joint epilogue, so that neither result need reach memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Graph, Node
from castiron.ir.scalar import Load
from castiron.passes.matmul.costs import pays_to_pair
from castiron.passes.matmul.epilogue import epilogue_ops, readers_in, result_bytes
from castiron.passes.matmul.info import MatmulInfo
from castiron.schedule.inlining import size_in_bytes


def pair_of(first: MatmulInfo, second: MatmulInfo, readers: Mapping[Node, Sequence[Node | None]]) -> MatmulInfo:
    nodes, chain = (first.node, second.node), tuple(dict.fromkeys(first.epilogue + second.epilogue))
    problem = replace(
        first.problem,
        n=2 * first.problem.n,
        paired=True,
        epilogue_ops=epilogue_ops(chain) // 2,
        result_bytes=result_bytes(nodes, chain, readers) / 2,
    )
    # After library calls, both would be read and one would be written.
    saved = (first.saved_bytes or second.saved_bytes) and size_in_bytes(first.library_result or first.node) * 3
    return replace(first, problem=problem, epilogue=chain, saved_bytes=saved, partner=replace(second, problem=problem))


def with_pairs(graph: Graph, matmuls: Sequence[MatmulInfo]) -> list[MatmulInfo]:
    readers = readers_in(graph) if len(matmuls) > 1 else {}
    found: dict[Node, MatmulInfo] = {}
    single: dict[object, MatmulInfo] = {}
    for matmul in matmuls:
        node, problem = matmul.node, matmul.problem
        found[node] = matmul
        if not matmul.has_dot or not isinstance(node.right, Load) or node.right.children:
            continue
        kind = (
            replace(problem, epilogue_ops=0, result_bytes=0),
            matmul.has_library,
            matmul.has_8bit_library,
            matmul.layout,
            matmul.order,
        )
        key = node.left, node.space, node.right.position, node.right.dtype, *kind
        first, single[key] = single.get(key), matmul
        if first and not set(first.epilogue).isdisjoint(matmul.epilogue):
            if pays_to_pair(pair := pair_of(first, matmul, readers), first, matmul):
                found[first.node] = pair
                del found[node], single[key]
    return list(found.values())
