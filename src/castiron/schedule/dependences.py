"""What each materialised node needs before it can be computed."""

from castiron.ir.builder import symbols_in
from castiron.ir.graph import Computed, Map, Node, Update
from castiron.ir.index import Symbol
from castiron.schedule.footprints import Footprints
from castiron.schedule.placement import Placement


class Dependences:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._materialised = placement, frozenset(placement.nodes)
        self.footprints = Footprints(self._materialised.__contains__)
        self._symbols: dict[Node, set[Symbol]] = {}

    def sources(self, node: Node) -> list[Node]:
        """The nodes whose memory this one reads, an Update's base among them."""
        if not isinstance(node, Computed):
            return [place.node for place in self._placement.operands.get(node, ())]
        base = [self._placement.bases[node]] if isinstance(node, Update) else []
        return [*base, *(access.node for access in self.footprints[node].accesses)]

    def symbols(self, node: Node) -> set[Symbol]:
        """The symbols that must be known to compute a node."""
        if node not in self._symbols:
            found = symbols_in(node) | symbols_in(self._placement.strides.get(node, ()))
            for source in node.sources:
                inlined = isinstance(source, Map) and source not in self._materialised
                found |= self.symbols(source) if inlined else symbols_in(source.shape)
            self._symbols[node] = found
        return self._symbols[node]
