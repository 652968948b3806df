"""A part of a graph, taken out so that its plans can be timed."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from castiron.ir.builder import Builder, with_sources
from castiron.ir.graph import Graph, Input, Node, Stored, Window
from castiron.ir.layout import Shape
from castiron.ir.target import Target


@dataclass(frozen=True)
class Trial:
    """Graphs that take the same arguments and give the same results. The others are checked against the first."""

    site: str
    target: Target
    graph: Graph  # before a plan is chosen
    plans: Mapping[str, tuple[float, Graph]]  # each with the microseconds that it is expected to take
    facts: tuple[object, ...] = ()  # what else than the site's name decides which plans there are

    @property
    def key(self) -> str:
        """The same on every rank, and in every process on such a card."""
        return repr((self.site, *self.facts, self.target.processors, self.target.llc_bytes))


def alone(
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
