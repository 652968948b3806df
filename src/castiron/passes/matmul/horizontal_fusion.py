"""Horizontal fusion: makes one matmul of several that share their left operand, as queries, keys and values do.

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
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import is_plain, library_epilogue

_MOST = 4  # weights in one matmul; a guess, which covers queries, keys and values
_N_MULTIPLE = 64  # of each weight's width, so that tiles up to that wide never straddle two


def _may_be_view(node: Node, readers: Mapping[Node, Sequence[Node | None]]) -> bool:
    """Whether nothing needs it in memory with strides of its own."""
    for reader in readers[node]:
        if reader is None or (isinstance(reader, Map) and reader.is_view and not _may_be_view(reader, readers)):
            return False
        if isinstance(reader, Call) and any(x.node is node and x.strides is not None for x in reader.operands):
            return False
    return True


def fusible_groups(
    graph: Graph, matmuls: Sequence[MatmulInfo], pays: Callable[[Sequence[MatmulInfo], Sequence[Node]], bool]
) -> Iterator[list[MatmulInfo]]:
    """Matmuls to fuse. One whose result need never be stored is better off keeping its epilogue.

    `pays` also gets the results that would have to be copied out of the fused one.
    """
    readers = readers_in(graph) if matmuls else {}
    groups: dict[object, list[MatmulInfo]] = defaultdict(list)
    for matmul in matmuls:
        node = matmul.node
        if (
            len(node.shape) != 2
            or not isinstance(node.shape[1], int)
            or node.shape[1] % _N_MULTIPLE
            or not is_plain(node)
        ):
            continue
        if (
            not matmul.epilogue
            or list(readers[node]) != [last := matmul.epilogue[0]]
            or not library_epilogue(node, last)
        ):
            continue
        if set(matmul.epilogue).issuperset(readers[last]):
            continue
        weights = [source for source in last.sources if source is not node]
        from_inputs = isinstance(node.right, Load) and all(isinstance(x, Input) for x in (node.right.node, *weights))
        if from_inputs:
            groups[node.left, node.shape[0], node.extents].append(matmul)
    for group in groups.values():
        copied = [x.epilogue[0] for x in group if not _may_be_view(x.epilogue[0], readers)]
        if 0 < len(copied) < len(group) - 1 < _MOST and pays(group, copied):
            yield group
            continue
        views = [x for x in group if x.epilogue[0] not in copied]
        yield from (some for n in range(0, len(views) - 1, _MOST) if pays(some := views[n : n + _MOST], ()))


def concatenated(widths: Sequence[Index], column: Index, piece: Callable[[int, Index], Scalar]) -> Scalar:
    starts = list(accumulate(widths, initial=0))
    result = piece(len(widths) - 1, column - starts[-2])
    for n in reversed(range(len(widths) - 1)):
        result = guard(holds(starts[n + 1] - 1 - column), piece(n, column - starts[n]), result)
    return result


def _fused(builder: Builder, group: Sequence[MatmulInfo], first: Contract) -> dict[Node, Node]:
    """A view for each member's epilogue. `first` is the first member, with its sources rebuilt."""
    nodes = [matmul.node for matmul in group]
    widths = [node.shape[1] for node in nodes]
    shape = (first.shape[0], sum(widths))
    row, column, k = axes(shape + first.extents)
    right = concatenated(widths, column, lambda n, j: rewrite(nodes[n].right, bind_axes(nodes[n].space, (row, j, k))))
    total = builder.add(Contract(shape, first.dtype, first.device, first.extents, first.left, right))

    def finished(n: int, j: Index) -> Scalar:
        def from_total(part: Scalar) -> Scalar:
            return Load(total, (row, column)) if isinstance(part, Load) and part.node is nodes[n] else part

        return rewrite(group[n].epilogue[0].body, bind_axes(nodes[n].shape, (row, j)), from_total)

    whole = builder.map(shape, lambda _: concatenated(widths, column, finished))

    def view(shape: Shape, start: Index) -> Node:
        return builder.map(shape, lambda at: load(whole, (at[0], at[1] + start)))

    return {
        matmul.epilogue[0]: view(matmul.node.shape, start)
        for matmul, start in zip(group, accumulate(widths, initial=0), strict=False)
    }


def fuse_horizontally(graph: Graph, groups: Sequence[Sequence[MatmulInfo]]) -> Graph:
    heads = {group[0].node: group for group in groups}
    views: dict[Node, Node] = {}
    originals = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if isinstance(original, Contract) and isinstance(node, Contract) and original in heads:
            views.update(_fused(builder, heads[original], node))
        if isinstance(node, Map) and isinstance(body := node.body, Load):  # a view of a view is one view
            return (
                builder.map(node.shape, lambda _: load(body.node, body.position))
                if body.node in views.values()
                else None
            )
        return views.get(original)

    return transform(graph, rule)
