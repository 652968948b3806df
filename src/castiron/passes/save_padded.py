"""Saves a library's padded result for the backward as it lies, with no copy to the dense strides that were traced."""

from dataclasses import replace

from castiron.ir.builder import transform
from castiron.ir.graph import Graph, Map, Node, Result, Stored, Window
from castiron.ir.layout import axes
from castiron.ir.scalar import Load


def _padded_source(node: Node) -> Result | None:
    """The call's result of which the node is the leading rows and columns."""
    if type(node) is not Map or not isinstance(node.body, Load) or not isinstance(source := node.body.node, Result):
        return None
    is_corner = node.body.position == axes(node.shape) and node.dtype is source.dtype and node.shape != source.shape
    return source if is_corner and all(isinstance(stride, int) for stride in source.strides) else None


def save_padded(graph: Graph) -> Graph:
    sources: dict[object, Result] = {n: x for n in graph.saved if (x := _padded_source(graph.outputs[n].node))}
    if not sources:
        return graph
    outputs = tuple(Stored(sources[n], sources[n].strides) if n in sources else x for n, x in enumerate(graph.outputs))
    returns = tuple(
        replace(item, strides=sources[item.base].strides) if isinstance(item, Window) and item.base in sources else item
        for item in graph.returns
    )
    return transform(replace(graph, outputs=outputs, returns=returns, saved={}), lambda builder, node: None)
