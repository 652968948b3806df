"""Cuts a part out of a graph, so that the ways to compute it can be timed."""

from collections.abc import Container, Iterable, Mapping

from castiron.ir.builder import Builder, with_sources
from castiron.ir.graph import Graph, Input, Node, Stored, Window
from castiron.ir.layout import Shape


def subgraph(
    graph: Graph, inside: Container[Node], results: Iterable[Node], strides: Mapping[Node, Shape]
) -> tuple[Graph, dict[Node, Node]]:
    """A graph of just the nodes `inside`, whose other sources are its arguments, and where each node went."""
    builder, inputs, results = Builder(), 0, list(results)
    moved: dict[Node, Node] = {}
    for node in (node for node in graph.nodes if node in inside):
        for source in (source for source in node.sources if source not in moved):
            moved[source] = builder.add(Input(source.shape, source.dtype, source.device, inputs, strides[source]))
            inputs += 1
        moved[node] = builder.add(with_sources(node, moved))
    builder.layouts = {moved[node]: layout for node, layout in graph.layouts.items() if node in inside}
    outputs = tuple(Stored(moved[node], strides[node]) for node in results)
    returns = tuple(Window(n, node.dtype, node.shape, strides[node]) for n, node in enumerate(results))
    return builder.finish(Graph((), inputs, (), outputs, returns)), moved
