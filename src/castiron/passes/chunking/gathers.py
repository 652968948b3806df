"""Reads each label's logit before the softmax, so that the kernel of the softmax may overwrite the logits."""

from dataclasses import replace

from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Contract, Graph, Map, Node, Reduce
from castiron.ir.index import Var
from castiron.ir.layout import axes
from castiron.ir.scalar import Guard, Load, Scalar, guard, rewrite, walk
from castiron.passes.chunking.region import Region


def _is_gather(part: Scalar, wide: set[Node]) -> bool:
    return isinstance(part, Load) and part.node in wide and part.children == part.position[-1:]


def _follows_matmul(node: Map) -> bool:
    return any(isinstance(source, Contract) for source in node.sources)


def _at_column(read: Load, wide: set[Node]) -> Scalar:
    """The same element, computed from that of the earliest node from which it follows element by element."""
    node, column = read.node, axes(read.node.shape)[-1]
    if not isinstance(node, Map) or _follows_matmul(node) or not isinstance(column, Var):
        return read
    label = read.position[-1]

    def in_first_column(part: Scalar) -> Scalar:
        return Load(part.node, (*part.position[:-1], 0)) if isinstance(part, Load) and part.node in wide else part

    def gathered(part: Scalar) -> Scalar:
        if isinstance(part, Load) and part.node in wide:
            return _at_column(Load(part.node, (*part.position[:-1], label)), wide)
        return part

    loads = [part for part in walk(node.body) if isinstance(part, Load) and part.node in wide]
    body = rewrite(node.body, rule=in_first_column)
    if rewrite(body, {column: 0}) != body or {part.position[-1] for part in loads} != {column}:
        return read
    return rewrite(body, bind_axes(node.shape, read.indices), gathered)


def _hoisted(builder: Builder, node: Map | Reduce, wide: set[Node]) -> Scalar:
    """The node's body, with each gather as a Map of its own. A guard around them all, as for ignored labels, stays."""
    body = node.body
    condition, value = (body.condition, body.then) if isinstance(body, Guard) else (None, body)
    value = rewrite(value, rule=lambda x: _at_column(x, wide) if isinstance(x, Load) and _is_gather(x, wide) else x)
    if any(isinstance(part, Guard) and any(_is_gather(x, wide) for x in walk(part)) for part in walk(value)):
        return body

    def stored(part: Scalar) -> Scalar:
        if not _is_gather(part, wide):
            return part
        picked = builder.map(node.space, lambda _: part if condition is None else guard(condition, part, 0))
        return load(picked, axes(node.space))

    value = rewrite(value, rule=stored)
    return guard(body.condition, value, body.otherwise) if isinstance(body, Guard) else value


def hoist_gathers(graph: Graph, region: Region) -> Graph:
    originals, wide = iter(graph.nodes), set[Node]()

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if original in region.wide:
            wide.add(node := builder.add(node))
            return node
        if original in region.row_axes and isinstance(node, Map | Reduce):
            if any(_is_gather(part, wide) for part in walk(node.body)):
                return builder.add(replace(node, body=_hoisted(builder, node, wide)))
        return None

    return transform(graph, rule)
