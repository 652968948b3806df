"""Moves sizes that come from data next to each other, so that the host waits for them once."""

from dataclasses import replace

from castiron.ir.builder import defined_symbols, symbols_in
from castiron.ir.graph import Call, Check, Graph, Node, Size
from castiron.ir.index import Symbol

_REACH = 128  # nodes; work that moved up further would keep its results alive for long; a guess


def batch_read_backs(graph: Graph) -> Graph:
    if sum(isinstance(node, Size) for node in graph.nodes) < 2:
        return graph
    ordered: dict[Node, None] = {}
    for number, node in enumerate(graph.nodes):
        if isinstance(node, Size) and node not in ordered:
            ordered |= dict.fromkeys(_companions(node, graph.nodes[number + 1 : number + _REACH], ordered))
        ordered[node] = None
    return replace(graph, nodes=tuple(ordered))


def _companions(size: Size, upcoming: tuple[Node, ...], done: dict[Node, None]) -> list[Node]:
    """The work for later sizes that can come before this one, and then all those sizes."""
    unsettled: set[Symbol] = {size.symbol}
    free: dict[Node, None] = {}
    for node in upcoming:
        if node in done:
            continue
        available = all(source in done or source in free for source in node.sources)
        if available and not isinstance(node, Call | Check) and unsettled.isdisjoint(_symbols(node)):
            free[node] = None
        unsettled.update(symbols_in(node) if isinstance(node, Check) else defined_symbols(node))
    sizes = [node for node in free if isinstance(node, Size)]
    needed = {source for node in sizes for source in node.sources}
    for node in reversed(free):
        if node in needed:
            needed.update(node.sources)
    return [*(node for node in free if node in needed), size, *sizes]


def _symbols(node: Node) -> set[Symbol]:
    return (symbols_in(node) | symbols_in(tuple(x.shape for x in node.sources))) - set(defined_symbols(node))
