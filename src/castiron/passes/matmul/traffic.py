"""The bytes that a matmul's epilogue moves, and those that it would move in a kernel after a library call."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from castiron.ir.graph import Call, Graph, Map, Node, Reduce
from castiron.ir.index import estimate
from castiron.ir.target import Target
from castiron.passes.matmul.epilogue import epilogue_ops
from castiron.passes.matmul.info import MatmulInfo
from castiron.schedule.inlining import maps_to_materialise


class Traffic:
    """It foresees which Maps will be inlined, and looks through those."""

    def __init__(self, graph: Graph, targets: Mapping[str, Target], readers: Mapping[Node, Sequence[Node | None]]):
        required = {x for x in graph.nodes if any(y is None or isinstance(y, Call) for y in readers[x])}
        materialised = maps_to_materialise(graph, required, targets)
        self._readers, self._inlined = readers, {x for x in graph.nodes if isinstance(x, Map)} - materialised

    def _sources(self, *nodes: Node) -> list[Node]:
        """With the inlined ones, and theirs."""
        found = list(dict.fromkeys(source for node in nodes for source in node.sources))
        for node in found:
            found += [x for x in node.sources if x not in found] if node in self._inlined else []
        return found

    def _consumers(self, node: Node) -> set[Node | None]:
        found = list(self._readers[node])
        for reader in found:
            found += [x for x in self._readers[reader] if x not in found] if reader in self._inlined else []
        return set(found) - self._inlined

    def _in_step(self, node: Node, chain: Sequence[Map]) -> list[Map]:
        """Drops the Maps that also read the results at other places, as a rotary embedding does."""
        inside, nearby = {node, *chain}, {*chain, *self._sources(*chain)}
        strays = [x for x in nearby - inside if not inside.isdisjoint(x.sources)]
        for stray in strays:
            strays += [x for x in self._readers[stray] if x in nearby and x is not None and x not in strays]
        return [x for x in chain if x not in strays]

    def counted(self, matmul: MatmulInfo, chain: Sequence[Map]) -> MatmulInfo:
        """`chain` has the Maps of its epilogue that need no later kernel."""
        node, last = matmul.node, matmul.library_result or matmul.node
        members = [x for x in (*self._in_step(node, chain), *matmul.more) if x not in self._inlined]
        inside, sources = {node, *members}, self._sources(*members)
        read = {x for x in sources if x.numel == node.numel} - inside - self._inlined
        consumers = {x: self._consumers(x) - inside for x in inside if x.numel == node.numel}
        stored = {x for x, found in consumers.items() if found}
        # A row kernel that follows would take the Maps in.
        feeds_rows = any(isinstance(y, Reduce) for x in stored for y in consumers[x])
        apart = 0 if feeds_rows or inside <= {node, last} else _size({last} | stored) + _size(read)
        maps = [x for x in dict.fromkeys((*members, *sources)) if isinstance(x, Map) and x.numel == node.numel]
        problem = replace(
            matmul.problem,
            result_bytes=max(_size(read) + _size(stored), 1),
            epilogue_ops=epilogue_ops([x for x in maps if x in inside or x in self._inlined]),
        )
        saved, first = apart * estimate(node.numel), matmul.named_for or matmul.problem
        return replace(matmul, problem=problem, saved_bytes=saved, named_for=first)


def _size(nodes: set[Node]) -> int:
    return sum(node.dtype.size for node in nodes)
