"""Finds the nodes that must be computed chunk by chunk, if a matmul's result is never to be whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from castiron.ir.graph import Computed, Contract, Graph, Map, Node, Reduce
from castiron.ir.index import Index, product
from castiron.ir.layout import Shape, axes, dense_strides, offset
from castiron.ir.scalar import Load, Scalar, walk
from castiron.passes.matmul.library import library_epilogue

Readers = Mapping[Node, Sequence[Node | None]]


@dataclass(frozen=True)
class Region:
    root: Contract
    wide: Sequence[Computed]  # the root, and the values of its size that are computed with it
    row_axes: Mapping[Computed, slice]  # every node in order, with the axes of its space that count the root's rows
    results: Sequence[Computed]  # those that something else reads

    def sums_rows(self, node: Computed) -> bool:
        return _sums_rows(node, self.row_axes[node])


def _sums_rows(node: Node, rows: slice) -> bool:
    return rows.start == len(node.shape)


def _row_number(position: Sequence[Index | Scalar], shape: Shape) -> Index | None:
    plain = [index for index in position if not isinstance(index, Scalar)]
    return offset(plain, dense_strides(shape)) if len(plain) == len(position) else None


def _row_axes(node: Computed, rows: Index, known: Mapping[Computed, slice]) -> slice | None:
    """The leading axes of its shape, or of those that it sums, if each point reads only its own row of `known`."""
    loads = (part for part in walk(*node.scalars) if isinstance(part, Load))
    reads = [(x, known[x.node]) for x in loads if isinstance(x.node, Computed) and x.node in known]
    if any(_sums_rows(read.node, part) for read, part in reads):
        return None
    space, kept = node.space, len(node.shape)
    is_sum = isinstance(node, Contract) or (isinstance(node, Reduce) and node.op == "add")
    parts = [slice(0, stop) for stop in range(1, kept + 1)]
    parts += [slice(kept, stop) for stop in range(kept + 1, len(space) + 1) if is_sum]
    for part in parts:
        if product(space[part]) == rows:
            own = _row_number(axes(space)[part], space[part])
            if all(_row_number(read.position[theirs], read.node.shape[theirs]) == own for read, theirs in reads):
                return part
    return None


def _descendants(graph: Graph, roots: set[Node]) -> set[Node]:
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.sources):
            found.add(node)
    return found


def region_of(graph: Graph, root: Contract, readers: Readers) -> Region | None:
    """None unless a maximum is taken of the rows, as in a softmax, and no row depends on another."""
    wide: list[Computed] = [root]
    for node in wide:
        near = (*(x for x in readers[node] if type(x) is Map), *(node.sources if type(node) is Map else ()))
        wide += [x for x in near if isinstance(x, Map | Contract) and x.numel == root.numel and x not in wide]
    needing = {reader for node in wide for reader in readers[node]}
    if None in needing or not any(isinstance(x, Reduce) and x.op == "max" for x in needing):
        return None
    inside, below = {*wide, *filter(None, needing)}, _descendants(graph, set(wide))
    for later in reversed(graph.nodes):
        inside.update(below.intersection(later.sources) if later in inside else ())
    row_axes: dict[Computed, slice] = {}
    for member in graph.nodes:
        if member in inside:
            if not isinstance(member, Computed) or type(member) not in (Map, Reduce, Contract):
                return None
            if (part := _row_axes(member, root.shape[0], row_axes)) is None:
                return None
            row_axes[member] = part
            if isinstance(member, Contract) and not _sums_rows(member, part):  # its cast is made by the same call
                inside.update(x for x in readers[member] if x and library_epilogue(member, x))
    results = [x for x in row_axes if x in graph.effects or not inside.issuperset(readers[x])]
    return Region(root, wide, row_axes, results) if set(wide).isdisjoint(results) else None


def gathered_together(graph: Graph, region: Region) -> tuple[Node, ...] | None:
    """The graph's nodes, with the region's side by side. None if that would move a call or a check."""
    end = graph.nodes.index(list(region.row_axes)[-1]) + 1
    below = _descendants(graph, set(region.wide))
    before = [node for node in graph.nodes[:end] if node not in below]
    delayed = [node for node in graph.nodes[:end] if node in below and node not in region.row_axes]
    if not all(isinstance(node, Computed) for node in delayed):
        return None
    return (*before, *region.row_axes, *delayed, *graph.nodes[end:])
