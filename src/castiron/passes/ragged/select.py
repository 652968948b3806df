"""Chooses between a generated grouped matmul and PyTorch's, which fuses nothing. The rule was measured on sm_90."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.builder import Builder, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Graph, Map, Node
from castiron.ir.index import estimate
from castiron.ir.ragged import Candidates, Ragged, RaggedM
from castiron.ir.target import Target
from castiron.kernels.ragged.tilings import SOME_ROWS, problem_of
from castiron.passes.matmul.epilogue import LONGEST_EPILOGUE, readers_in

_Readers = Mapping[Node, Sequence[Node | None]]
# From this on, the library is as fast or faster. Below, its tiles lose more time between their K loops.
_LONG_K = 2048


def select_grouped_matmuls(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    if not (choices := [node for node in graph.nodes if isinstance(node, Candidates)]):
        return graph
    readers, origins, generates = readers_in(graph), dict(graph.origins), {}
    for node in choices:
        generated, library = node.sources
        matmul = _matmul_of(generated)
        generates[node], why = _decide(matmul, _feeds_another(node, readers), targets[node.device])
        explained = (matmul, generated, library, *library.sources)
        origins |= {x: replace(origins[x], why=why) for x in explained if x in origins}
    originals = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(original := next(originals), Candidates) or not isinstance(node, Candidates):
            return None
        return builder.map(node.shape, lambda _: node.generated if generates[original] else node.library)

    return transform(replace(graph, origins=origins), rule)


def _matmul_of(result: Node) -> Ragged:
    while not isinstance(result, Ragged):
        (result,) = result.sources
    return result


def _decide(node: Ragged, has_epilogue: bool, target: Target) -> tuple[bool, str]:
    """Whether to generate it, and the text that `explain` shows."""
    if node.left.dtype is not DType.BF16 or not target.features & {"wgmma", "tcgen05"}:
        return True, "generated, as PyTorch would read the groups back and call a matmul for each"
    if "wgmma" not in target.features:
        return False, "library, as generated kernels haven't been measured on this GPU"
    if not isinstance(node, RaggedM):
        return False, "library, as the generated kernel for groups along K hasn't run on this GPU"
    if has_epilogue:
        return True, "generated, to fuse its activation"
    problem = problem_of(node, estimate(node.length))
    if problem.m <= SOME_ROWS:
        return True, "generated, as its groups have few rows"
    if problem.k < _LONG_K:
        return True, "generated, as its sums are short"
    return False, "library, as its sums are long and there is nothing to fuse"


def _feeds_another(result: Node, readers: _Readers) -> bool:
    """Whether Maps lead from it to a later grouped matmul, which needs them in memory."""
    chain = [result]
    for node in chain:
        found = (x for x in readers[node] if type(x) is Map and x not in chain and x.shape[:1] == result.shape[:1])
        chain += list(found)[: LONGEST_EPILOGUE - len(chain)]
    return any(isinstance(reader, RaggedM) for node in chain[1:] for reader in readers[node])
