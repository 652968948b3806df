"""Cuts an output head and its loss into chunks of rows, so that the logits are never whole in memory."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Contract, Empty, Graph, Map, Node, Reduce, fields_of
from castiron.ir.index import Index, estimate
from castiron.ir.layout import axes, dense_strides, offset, unflatten
from castiron.ir.scalar import Load, Scalar, rewrite
from castiron.ir.target import Target
from castiron.passes.chunking.costs import Head, chunk_count, sums_in_float32
from castiron.passes.chunking.gathers import hoist_gathers
from castiron.passes.chunking.region import Region, gathered_together, region_of
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.library import is_plain, library_epilogue, padded_size

_ROW_MULTIPLE = 128  # of every chunk but the last, so that a matmul's tiles are whole


def chunk_rows(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    # The last goes first, since a rewrite keeps the nodes that come before its root.
    for root in reversed(graph.nodes):
        if type(root) is Contract and len(root.shape) == 2 and is_plain(root):
            if chunk_count(_head(root, 0), targets[root.device]) > 1:
                graph = _chunked(graph, root, targets) or graph
    return graph


def _head(root: Contract, accumulated: int) -> Head:
    rows, columns, depth = map(estimate, root.space)
    return Head(rows, columns, depth, root.left.dtype.size, accumulated)


def _chunked(graph: Graph, root: Contract, targets: Mapping[str, Target]) -> Graph | None:
    if not (region := region_of(graph, root, readers_in(graph))):
        return None
    graph = hoist_gathers(graph, region)
    if not (region := region_of(graph, root, readers_in(graph))) or not (nodes := gathered_together(graph, region)):
        return None
    accumulated = sum(estimate(node.numel) for node in region.results if region.sums_rows(node))
    if (count := chunk_count(_head(root, accumulated), targets[root.device])) == 1:
        return None
    originals, results = iter(nodes), dict[Node, Node]()

    def rule(builder: Builder, _: Node) -> Node | None:
        if (original := next(originals)) in region.row_axes and not results:
            results.update(_Chunker(builder, graph, region, count).write())
        return results.get(original)

    return transform(replace(graph, nodes=nodes), rule)


def _chunks(rows: Index, count: int) -> Iterator[tuple[Index, Index]]:
    """The first row and the size of each. At run time, few rows may leave all but the last empty."""
    size = rows // (count * _ROW_MULTIPLE) * _ROW_MULTIPLE
    yield from ((n * size, size) for n in range(count - 1) if size != 0)
    yield (count - 1) * size, size + rows % (count * _ROW_MULTIPLE)


def _apart_from_statistics(region: Region) -> set[Node]:
    """The Maps that read the rows' statistics from the whole results, and so get a kernel of their own.

    They are the logits' gradient, if it is summed for a bias. A kernel that takes long rows whole would do that slowly.
    The sum of an odd number of columns is apart anyway, as it reads the library's padded copy.
    """
    columns = region.root.shape[1]
    if padded_size(columns) != columns and region.root.left.dtype.size == 2:
        return set()
    reductions = [node for node in region.row_axes if isinstance(node, Reduce)]
    if not any(region.sums_rows(node) and node.numel != 1 for node in reductions):
        return set()
    early: set[Node] = {node for node in reductions if not region.sums_rows(node)}
    for node in reversed(list(region.row_axes)):
        early.update(node.sources if node in early else ())
    return {node for node in region.wide if node not in early}


def _casts_of_sums(graph: Graph, region: Region) -> dict[Node, Node]:
    """The matmuls over the rows whose only reader rounds them to bfloat16, with that reader."""
    readers, casts = readers_in(graph), dict[Node, Node]()
    for node in region.results:
        if isinstance(node, Contract) and region.sums_rows(node) and len(readers[node]) == 1:
            if (cast := readers[node][0]) and cast.dtype is DType.BF16 and library_epilogue(node, cast) == (None,):
                casts[node] = cast
    return casts


class _Chunker:
    def __init__(self, builder: Builder, graph: Graph, region: Region, count: int) -> None:
        self._builder, self._graph, self._region, self._count = builder, graph, region, count
        self._casts = {} if sums_in_float32(count) else _casts_of_sums(graph, region)
        self._totals: dict[Computed, Node] = {}  # the results so far, with their rows as one dimension
        self._apart = _apart_from_statistics(region)

    def write(self) -> dict[Node, Node]:
        """The node that replaces each result."""
        region, order = self._region, self._order()
        for start, size in _chunks(region.root.shape[0], self._count):
            parts: dict[Node, Node] = {}
            for node in order:
                self._builder.origin = self._graph.origins.get(node)
                parts[node] = self._part(node, start, size, parts)
                if node in region.results:
                    self._totals[node] = self._with_part(node, start, parts[node])
        return {self._casts.get(node, node): self._whole(node) for node in region.results}

    def _order(self) -> list[Computed]:
        """By depth, so that a gather from the logits comes before the reductions along them. Column sums are last."""
        region = self._region
        depths: dict[Node, int] = {}
        for node in region.row_axes:
            depths[node] = 1 + max((depths.get(source, 0) for source in node.sources), default=0)
        last = {node for node in region.row_axes if isinstance(node, Reduce) and region.sums_rows(node)}
        return sorted(region.row_axes, key=lambda node: (node in last, depths[node], not isinstance(node, Map)))

    def _part(self, node: Computed, start: Index, size: Index, parts: Mapping[Node, Node]) -> Node:
        row_axes, rows = self._region.row_axes, self._region.row_axes[node]
        space = (*node.space[: rows.start], size, *node.space[rows.stop :])
        at, kept = axes(space), len(node.shape) if self._region.sums_rows(node) else 1 + len(node.shape[rows.stop :])
        row = at[rows.start]
        position = (*at[: rows.start], *unflatten(start + row, node.space[rows]), *at[rows.start + 1 :])

        def in_chunk(part: Scalar) -> Scalar:
            if isinstance(part, Load) and isinstance(part.node, Computed) and part.node in row_axes:
                columns = part.position[row_axes[part.node].stop :]
                if node in self._apart and part.node in self._totals:
                    return Load(self._totals[part.node], (start + row, *columns))
                return Load(parts[part.node], (row, *columns))
            return part

        fields = fields_of(node)
        scalars = {k: x for k, x in fields.items() if isinstance(x, Scalar)}
        fields |= {k: rewrite(x, bind_axes(node.space, position), in_chunk) for k, x in scalars.items()}
        fields |= {"shape": space[:kept]} | ({"extents": space[kept:]} if "extents" in fields else {})
        new = self._builder.add(type(node)(**fields))
        self._builder.layouts[new] = dense_strides(new.shape)
        return new

    def _with_part(self, node: Computed, start: Index, part: Node) -> Node:
        builder, total = self._builder, self._totals.get(node)
        if self._region.sums_rows(node):
            term = builder.map(part.shape, lambda at: load(part, at).to(self._casts.get(node, node).dtype))
            return builder.update(total, term.shape, lambda at: at, lambda at: load(term, at), "add") if total else term
        total = total or builder.add(Empty((self._region.root.shape[0], *part.shape[1:]), node.dtype, node.device))
        return builder.update(total, part.shape, lambda at: (start + at[0], *at[1:]), lambda at: load(part, at))

    def _whole(self, node: Computed) -> Node:
        total, rows = self._totals[node], self._region.row_axes[node]
        if self._region.sums_rows(node):
            return total
        strides = dense_strides(node.shape[rows])
        return self._builder.map(node.shape, lambda at: load(total, (offset(at[rows], strides), *at[rows.stop :])))
