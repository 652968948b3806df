"""A gate such as SwiGLU, and its backward, as the epilogue of a grouped matmul.

An epilogue sees one point of each result. So for a gate, which reads two columns, the matmul gives each as a result of
its own. The backward of a gate writes two halves from the same columns, and for that the matmul gives those twice.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import get_args

from castiron.ir.builder import Builder, bind_axes, in_place_of, load, transform, with_sources
from castiron.ir.graph import Graph, Map, Node, Template
from castiron.ir.layout import Shape, axes
from castiron.ir.ragged import Pairing, RaggedM, paired_column
from castiron.ir.scalar import Load, Scalar, rewrite, walk
from castiron.passes.matmul.epilogue import LONGEST_EPILOGUE, readers_in

_Readers = Mapping[Node, Sequence[Node | None]]


def fuse_gates(graph: Graph) -> Graph:
    matmuls = [node for node in graph.nodes if isinstance(node, RaggedM)]
    readers = readers_in(graph) if matmuls else {}
    instead: dict[Node, Node] = {}  # a node's new form, which may read new nodes
    results: dict[Node, list[Node]] = {}  # a matmul's further results, which go just after it
    for matmul in matmuls:
        chain = _epilogue(matmul, readers)
        maps = [x for node in chain for x in readers[node] if type(x) is Map and not x.is_view and x not in instead]
        if gate := _gate(matmul, chain, maps):
            instead |= {matmul: gate.whole} | {x: replace(x, body=gate.from_parts(x.body)) for x in gate.readers}
            results[matmul] = [gate.part(matmul, part) for part in range(2)]
            continue
        twice = replace(matmul, shape=(matmul.shape[0], 2 * matmul.columns))
        for joined in (x for x in maps if x.shape == twice.shape):
            if (body := _from_twice(joined, matmul, twice, _with_private_sources(chain, readers))) is not None:
                instead[joined], results[matmul] = replace(joined, body=body), [twice]
    originals, moved = iter(graph.nodes), dict[Node, Node]()

    def added(builder: Builder, node: Node) -> Node:
        if node not in moved:
            new = instead.get(node, node)
            moved[node] = builder.add(with_sources(new, {source: added(builder, source) for source in new.sources}))
        return moved[node]

    def rule(builder: Builder, node: Node) -> Node:
        if (original := next(originals)) not in instead:
            moved[original] = builder.add(node)
        for result in (original, *results.get(original, ())):
            added(builder, result)
        return moved[original]

    return transform(graph, rule) if instead else graph


def _loads(body: Scalar, nodes: Container[Node]) -> list[Load]:
    return [part for part in walk(body) if isinstance(part, Load) and part.node in nodes]


def _epilogue(matmul: RaggedM, readers: _Readers) -> list[Node]:
    """The matmul, and the Maps that follow it element by element."""
    chain: list[Node] = [matmul]
    for source in chain:
        for reader in readers[source]:
            if type(reader) is Map and reader.shape == matmul.shape and reader not in chain:
                is_pointwise = all(x.position == axes(matmul.shape) for x in _loads(reader.body, [source]))
                chain += [reader] * (is_pointwise and len(chain) < LONGEST_EPILOGUE)
    return chain


def _place(shape: Shape, pairing: Pairing, part: int) -> Shape:
    """A position in a matrix, over the axes of one that is half as wide."""
    row, pair = axes((shape[0], shape[1] // 2))
    return row, paired_column(pairing, shape[1] // 2, pair, part)


def _at_part(node: Map, pairing: Pairing, part: int) -> Scalar:
    return rewrite(node.body, bind_axes(node.shape, _place(node.shape, pairing, part)))


class _Gate:
    """Its `readers` are half as wide as the matmul, and read its epilogue only at the two columns of their own pair."""

    def __init__(self, matmul: RaggedM, chain: Sequence[Node], maps: Sequence[Map], pairing: Pairing) -> None:
        self._chain, self._pairing, self._shape = chain, pairing, (matmul.shape[0], matmul.columns // 2)
        self._places: dict[object, int] = {_place(matmul.shape, pairing, part): part for part in range(2)}
        self._parts: dict[tuple[Node, int], Node] = {}
        self.whole = replace(matmul, pairing=pairing)
        read = {
            x: {self._places.get(y.position) for y in _loads(x.body, chain)} for x in maps if x.shape == self._shape
        }
        self.readers = [x for x, parts in read.items() if None not in parts]
        self.reads_both = {part for x in self.readers for part in read[x]} == {0, 1}

    def part(self, node: Node, part: int) -> Node:
        if (node, part) not in self._parts:
            if isinstance(node, Map):
                body = self.from_parts(_at_part(node, self._pairing, part))
                self._parts[node, part] = Map(self._shape, node.dtype, node.device, body)
            else:
                self._parts[node, part] = replace(self.whole, shape=self._shape, part=part)
        return self._parts[node, part]

    def from_parts(self, body: Scalar) -> Scalar:
        def rule(read: Scalar) -> Scalar:
            if isinstance(read, Load) and read.node in self._chain and read.position in self._places:
                return load(self.part(read.node, self._places[read.position]), axes(self._shape))
            return read

        return rewrite(body, rule=rule)


def _gate(matmul: RaggedM, chain: Sequence[Node], maps: Sequence[Map]) -> _Gate | None:
    if matmul.columns % 2 != 0 or matmul.columns == 2:
        return None
    gates = (_Gate(matmul, chain, maps, pairing) for pairing in get_args(Pairing))
    return next((gate for gate in gates if gate.reads_both), None)


def _with_private_sources(chain: Sequence[Node], readers: _Readers) -> list[Node]:
    """The chain, and the Maps of its shape that only it reads, such as a recomputed activation."""
    found = list(chain)
    for node in found:
        for source in node.sources if isinstance(node, Map) else ():
            is_private = source not in found and all(reader in found for reader in readers[source])
            if is_private and type(source) is Map and source.shape == node.shape and len(found) < LONGEST_EPILOGUE:
                found += [source] * (not any(isinstance(x, Template) for x in source.sources))
    return found


def _from_twice(joined: Map, matmul: RaggedM, twice: RaggedM, chain: Container[Node]) -> Scalar | None:
    """The chain is written into the body, since the members of an epilogue have as many points as its result."""

    def inlined(read: Scalar) -> Scalar:
        if isinstance(read, Load) and isinstance(read.node, Map) and read.node in chain and not read.children:
            return rewrite(in_place_of(read, read.node.body), rule=inlined)
        return read

    def repeated(read: Scalar) -> Scalar:
        return Load(twice, axes(twice.shape)) if isinstance(read, Load) and read.node is matmul else read

    whole = replace(joined, body=rewrite(joined.body, rule=inlined))
    reads = [x for part in range(2) for x in _loads(_at_part(whole, "halves", part), chain)]
    is_aligned = all(x.node is matmul and x.position == axes(matmul.shape) for x in reads)
    return rewrite(whole.body, rule=repeated) if is_aligned else None
