"""Keeps the bounds and division checks of an operator whose result is only partly used.

A bad index is an error in eager even if the program then slices its element away, but a fused kernel computes only
what is read.
"""

import math
from collections.abc import Iterable, Sequence

from castiron.ir.graph import Computed, Map, Node
from castiron.ir.index import Index, Var, estimate, interval, leaves
from castiron.ir.layout import axes
from castiron.ir.scalar import Ensure, Holds, Load, Position, Scalar, walk


def _deciding(node: Map) -> list[Scalar]:
    """The values that decide whether the node's checks pass."""
    parts = list(walk(node.body))
    conditions = [part.condition for part in parts if isinstance(part, Ensure)]
    return conditions + [index for part in parts if isinstance(part, Load) for index in part.children]


def has_checks(node: Node) -> bool:
    return isinstance(node, Map) and bool(_deciding(node))


def _checked_dims(node: Map) -> set[int]:
    used: set[object] = set()
    for part in walk(*_deciding(node)):
        indices = (
            part.position if isinstance(part, Load) else [part.index] if isinstance(part, Position | Holds) else []
        )
        used.update(leaf for index in indices if not isinstance(index, Scalar) for leaf in leaves(index))
    return {dim for dim, axis in enumerate(axes(node.shape)) if axis in used}


def _skips_some(index: Index | Scalar, size: Index, partial: set[Index]) -> bool:
    """Whether a position plainly misses a part of its dimension. `partial` are the loops that are cut short."""
    if isinstance(index, Scalar) or size == 1:
        return False
    loops = [leaf for leaf in leaves(index) if isinstance(leaf, Var)]
    points = math.prod(estimate(loop.extent) for loop in set(loops))
    return points < estimate(size) or interval(index)[0] > 0 or not partial.isdisjoint(loops)


def partly_used(nodes: Sequence[Node], roots: Iterable[Node], checking: set[Node]) -> list[Node]:
    """The nodes of `checking` that must be computed in full for all their checks to run."""
    whole: dict[Node, set[int]] = {}  # for each node that is read, the dimensions along which all of it is
    whole.update((root, set(range(len(root.shape)))) for root in roots)
    found: list[Node] = []
    for node in reversed(nodes):
        everything = set(range(len(node.shape)))
        if isinstance(node, Map) and node in checking and not (node in whole and _checked_dims(node) <= whole[node]):
            found.append(node)
            whole[node] = everything
        if node not in whole:
            continue
        loaded = node.loaded if isinstance(node, Computed) else ()
        whole.update((source, set(range(len(source.shape)))) for source in node.sources if source not in loaded)
        partial = {axes(node.shape)[dim] for dim in everything - whole[node]} if isinstance(node, Map) else set()
        for part in walk(*node.scalars) if isinstance(node, Computed) else ():
            if isinstance(part, Load):
                pairs = enumerate(zip(part.position, part.node.shape, strict=True))
                whole.setdefault(part.node, set()).update(n for n, pair in pairs if not _skips_some(*pair, partial))
    return found
