"""Makes one product of several that share their left operand, such as attention's queries, keys and values.

The weights are not copied: the right operand chooses among them by column, and each old result is a view of the new.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate

from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Call, Contract, Graph, Input, Map, Node
from castiron.ir.index import Index
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Load, Scalar, guard, holds, rewrite
from castiron.passes.library import ending, is_plain
from castiron.tune.sites import Site, readers_in

_MOST = 4
_GRAIN = 64  # columns


def _may_be_view(node: Node, readers: Mapping[Node, Sequence[Node | None]]) -> bool:
    """Whether nothing needs it in memory with strides of its own."""
    for reader in readers[node]:
        if reader is None or (isinstance(reader, Map) and reader.is_view and not _may_be_view(reader, readers)):
            return False
        if isinstance(reader, Call) and any(x.node is node and x.strides is not None for x in reader.operands):
            return False
    return True


def find_families(graph: Graph, sites: Sequence[Site]) -> Iterator[list[Site]]:
    """Sites that can be merged. One whose result need never be stored is better off keeping its epilogue."""
    readers = readers_in(graph) if sites else {}
    families: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        node = site.node
        if len(node.shape) != 2 or not isinstance(node.shape[1], int) or node.shape[1] % _GRAIN or not is_plain(node):
            continue
        if not site.epilogue or list(readers[node]) != [last := site.epilogue[0]] or not ending(node, last):
            continue
        if set(site.epilogue).issuperset(readers[last]):
            continue
        weights = [source for source in last.sources if source is not node]
        from_inputs = isinstance(node.right, Load) and all(isinstance(x, Input) for x in (node.right.node, *weights))
        if from_inputs and _may_be_view(last, readers):
            families[node.left, node.shape[0], node.extents].append(site)
    for family in families.values():
        yield from (family[n : n + _MOST] for n in range(0, len(family) - 1, _MOST))


def _side_by_side(widths: Sequence[Index], column: Index, piece: Callable[[int, Index], Scalar]) -> Scalar:
    starts = list(accumulate(widths, initial=0))
    result = piece(len(widths) - 1, column - starts[-2])
    for n in reversed(range(len(widths) - 1)):
        result = guard(holds(starts[n + 1] - 1 - column), piece(n, column - starts[n]), result)
    return result


def _merged(builder: Builder, family: Sequence[Site], first: Contract) -> dict[Node, Node]:
    """A view for each member's epilogue. `first` is the first member, with its sources rebuilt."""
    nodes = [site.node for site in family]
    widths = [node.shape[1] for node in nodes]
    shape = (first.shape[0], sum(widths))
    row, column, k = axes(shape + first.extents)
    right = _side_by_side(widths, column, lambda n, j: rewrite(nodes[n].right, bind_axes(nodes[n].space, (row, j, k))))
    total = builder.add(Contract(shape, first.dtype, first.device, first.extents, first.left, right))

    def finished(n: int, j: Index) -> Scalar:
        def from_total(part: Scalar) -> Scalar:
            return Load(total, (row, column)) if isinstance(part, Load) and part.node is nodes[n] else part

        return rewrite(family[n].epilogue[0].body, bind_axes(nodes[n].shape, (row, j)), from_total)

    whole = builder.map(shape, lambda _: _side_by_side(widths, column, finished))

    def view(shape: Shape, start: Index) -> Node:
        return builder.map(shape, lambda at: load(whole, (at[0], at[1] + start)))

    return {
        site.epilogue[0]: view(site.node.shape, start)
        for site, start in zip(family, accumulate(widths, initial=0), strict=False)
    }


def merge(graph: Graph, families: Sequence[Sequence[Site]]) -> Graph:
    heads = {family[0].node: family for family in families}
    views: dict[Node, Node] = {}
    originals = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if isinstance(original, Contract) and isinstance(node, Contract) and original in heads:
            views.update(_merged(builder, heads[original], node))
        if isinstance(node, Map) and isinstance(body := node.body, Load):  # a view of a view is one view
            return (
                builder.map(node.shape, lambda _: load(body.node, body.position))
                if body.node in views.values()
                else None
            )
        return views.get(original)

    return transform(graph, rule)
