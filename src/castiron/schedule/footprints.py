"""What a node reads from memory, once the nodes that aren't materialised are inlined into it."""

from collections.abc import Callable
from dataclasses import dataclass

from castiron.ir.builder import bind_axes
from castiron.ir.graph import Computed, Node
from castiron.ir.index import Index, Var, leaves, recombine, substitute
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Holds, Load, Position, Scalar, walk


@dataclass(frozen=True)
class Access:
    """An index that comes from data appears in `position` as a variable that is none of the reader's axes."""

    node: Node
    position: Shape


@dataclass(frozen=True)
class Footprint:
    """Written over the axes of the reader's space."""

    accesses: tuple[Access, ...]
    indices: tuple[Index, ...]  # those that are used as values or tested


def plain_position(position: tuple[Index | Scalar, ...], shape: Shape) -> Shape:
    return tuple(Var(f"data{d}", shape[d]) if isinstance(i, Scalar) else i for d, i in enumerate(position))


class Footprints:
    def __init__(self, is_materialised: Callable[[Node], bool]) -> None:
        self._is_materialised = is_materialised
        self._known: dict[Node, Footprint] = {}

    def __getitem__(self, node: Node) -> Footprint:
        if node not in self._known:
            assert isinstance(node, Computed)
            self._known[node] = self.find(node)
        return self._known[node]

    def find(self, node: Computed) -> Footprint:
        accesses: list[Access] = []
        indices: list[Index] = []
        for part in walk(*node.scalars):
            if isinstance(part, Position | Holds):
                indices.append(part.index)
            elif isinstance(part, Load):
                source, position = part.node, plain_position(part.position, part.node.shape)
                if self._is_materialised(source):
                    accesses.append(Access(source, position))
                    continue
                inner = self[source]
                if position != axes(source.shape):
                    inner = _moved(inner, source.shape, position)
                accesses += inner.accesses
                indices += inner.indices
        return Footprint(tuple(dict.fromkeys(accesses)), tuple(dict.fromkeys(indices)))


def _moved(footprint: Footprint, shape: Shape, position: Shape) -> Footprint:
    values = bind_axes(shape, position)

    def move(index: Index) -> Index:
        # Renaming keeps an inner lookup's variable apart from an outer one's.
        inner = [(v, Var(v.name + "'", v.extent)) for v in leaves(index) if isinstance(v, Var) and v not in values]
        return recombine(substitute(index, dict([*values.items(), *inner])))

    accesses = (Access(access.node, tuple(map(move, access.position))) for access in footprint.accesses)
    return Footprint(tuple(accesses), tuple(map(move, footprint.indices)))
