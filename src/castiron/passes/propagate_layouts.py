"""Propagates layout constraints, inserting as few copies as it can.

Whatever is computed from a LayoutConstraint keeps its layout, in place of eager's. So the channels stay innermost from
a network's first convolution to its last, and only its input and its weights are copied.
"""

from dataclasses import replace

from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Computed, Graph, Map, Node, Reduce, Update
from castiron.ir.index import estimate
from castiron.ir.layout import Shape, axes, dense_strides, offset, stride_order
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import Load
from castiron.schedule.layouts import preferred_strides, reading_order, steps

_SMALL_OPERAND = 64  # times fewer elements than its reader; a guess


def propagate_layouts(graph: Graph) -> Graph:
    if not any(isinstance(node, LayoutConstraint) for node in graph.nodes):
        return graph
    strides = preferred_strides(graph)
    promised = {output.node: output.strides for output in graph.outputs if output.strides is not None}
    promised |= {value: target.strides for target, value in graph.writes}
    moved: set[Node] = set()
    needless: set[Node] = set()
    materialised: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, LayoutConstraint):
            strides[node] = dense_strides(node.shape, node.order)
            source = node.body.node if isinstance(node.body, Load) and not node.body.children else None
            if source and _lies_in_order(node, promised.get(source) or strides[source]):
                needless.add(node)
            materialised.append(source if source and node in needless else node)
            moved.add(node)
        elif any(source in moved and _decides_layout(source, node) for source in node.sources):
            _follow(node, strides, moved)

    layouts = dict(graph.layouts)
    layouts.update((node, strides[node]) for node in moved - needless if isinstance(node, Computed))
    effects = (*graph.effects, *(node for node in materialised if isinstance(node, Map)))
    upcoming = iter(graph.nodes)

    def drop(builder: Builder, node: Node) -> Node | None:
        return (
            builder.map(node.shape, lambda _: node.body)
            if next(upcoming) in needless and isinstance(node, Map)
            else None
        )

    return transform(replace(graph, layouts=layouts, effects=effects), drop)


def _lies_in_order(node: LayoutConstraint, strides: Shape) -> bool:
    """Whether the node is a view of memory that already meets the constraint, given that memory's strides."""
    assert isinstance(node.body, Load)
    at = offset(node.body.indices, strides)
    found = steps(at, axes(node.shape))
    ordered = [found[dim] for dim in node.order if node.shape[dim] != 1]
    return ordered == sorted(ordered, reverse=True) and ordered[-1:] in ([], [1])


def _decides_layout(source: Node, reader: Node) -> bool:
    """A small operand, such as a mean that is broadcast, has no say in the layout."""
    return not isinstance(reader, Map | Reduce) or _SMALL_OPERAND * estimate(source.numel) >= estimate(reader.numel)


def _follow(node: Node, strides: dict[Node, Shape], moved: set[Node]) -> None:
    if isinstance(node, Map | Reduce):
        if len(node.shape) > 2:
            order = [axis for axis in reading_order(node, strides) if axis < len(node.shape)]
            strides[node] = dense_strides(node.shape, order)
            moved.add(node)
    elif isinstance(node, Update):
        like = next(source for source in node.sources if source in moved)
        if len(like.shape) == len(node.shape):
            order = list(stride_order(strides[like]))
            while isinstance(node, Update):  # all of a chain works in the same memory
                strides[node] = dense_strides(node.shape, order)
                moved.add(node)
                node = node.base
    elif not isinstance(node, Computed) or any(isinstance(source, LayoutConstraint) for source in node.sources):
        moved.add(node)  # a convolution, whose lowering has laid it out
