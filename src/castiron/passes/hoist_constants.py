"""Constant folding for frozen weights: the work that depends on them alone moves to a graph that runs once."""

from collections.abc import Container
from dataclasses import replace

from castiron.ir.builder import Builder, symbols_in, transform
from castiron.ir.graph import Call, Computed, Constant, Empty, Graph, Input, Map, Node, Result, Stored, Window
from castiron.ir.layout import Shape
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.schedule.inlining import size_in_bytes
from castiron.schedule.layouts import preferred_strides

_SMALL = 1 << 16  # bytes; so small a result is stored even if it expands its sources; a guess


def constant_nodes(graph: Graph, weights: Container[int]) -> set[Node]:
    """The nodes that are the same in every call, if the arguments in `weights` are."""
    written = {target for target, _ in graph.writes}
    found: set[Node] = set()
    for node in graph.nodes:
        if isinstance(node, Input):
            constant = node.argument in weights and node not in written
        elif isinstance(node, Call):  # a user's operator may read anything at all
            constant = node.pure and not node.defines and getattr(node.operator, "kind", "") in ("library", "fallback")
        else:
            constant = isinstance(node, Computed | Constant | Empty | Result)
        if constant and found.issuperset(node.sources) and not symbols_in(node):
            found.add(node)
    return found


def _worth_storing(graph: Graph, constant: set[Node]) -> list[Node]:
    """The last constants before the work of each call. One that expands what it reads, as dequantising does, stays."""
    read: dict[Node, frozenset[Node]] = {}  # what would be read to compute a Map again
    for node in graph.nodes:
        if node in constant:
            sources = frozenset().union(*(read[source] for source in node.sources))
            read[node] = sources if isinstance(node, Map) else frozenset((node,))

    def is_stored(node: Node) -> bool:
        if not isinstance(node, Map) or (isinstance(node, LayoutConstraint) and read[node]):
            return isinstance(node, Computed | Result)
        compact = size_in_bytes(node) <= max(sum(map(size_in_bytes, read[node])), _SMALL)
        return compact and bool(read[node]) and not node.is_view

    needed = {output.node for output in graph.outputs} | {value for _, value in graph.writes}
    needed |= {node for node in graph.effects if not isinstance(node, Map)}
    stored = []
    for node in reversed(graph.nodes):
        if node in constant and node in needed and is_stored(node):
            stored.append(node)
        elif node in needed or node not in constant:
            needed.update(node.sources)
    return stored[::-1]


def hoist_constants(graph: Graph, weights: Container[int]) -> tuple[Graph | None, Graph]:
    """A graph with the same arguments that prepares some tensors, and the rest, which takes them as more arguments."""
    constant = constant_nodes(graph, weights)
    stored = _worth_storing(graph, constant)
    if not stored:
        return None, graph
    strides: dict[Node, Shape] = preferred_strides(graph)
    prepare = replace(
        graph,
        nodes=tuple(node for node in graph.nodes if node in constant),
        bindings=(),
        outputs=tuple(Stored(node, strides[node]) for node in stored),
        returns=tuple(Window(n, node.dtype, node.shape, strides[node]) for n, node in enumerate(stored)),
        writes=(),
        effects=(),
    )
    numbers = {node: graph.arguments + n for n, node in enumerate(stored)}
    upcoming = iter(graph.nodes)

    def as_argument(builder: Builder, node: Node) -> Node | None:
        old = next(upcoming)
        return (
            builder.add(Input(old.shape, old.dtype, old.device, numbers[old], strides[old])) if old in numbers else None
        )

    effects = tuple(node for node in graph.effects if node not in constant)
    rest = transform(replace(graph, arguments=graph.arguments + len(stored), effects=effects), as_argument)
    return transform(prepare, lambda builder, node: None), rest
