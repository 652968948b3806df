"""Builds Graphs, keeping one node for each distinct value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from castiron.ir.dtype import DType
from castiron.ir.graph import (
    HOST,
    Call,
    Check,
    Computed,
    Empty,
    Graph,
    Map,
    Node,
    Origin,
    Reduce,
    Size,
    Stored,
    Update,
    Window,
    fields_of,
)
from castiron.ir.index import Atom, Expr, Index, Symbol, Var, calls, is_size, leaves, recombine, substitute, weight
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Apply, Const, Holds, Load, Position, Scalar, identity, rewrite, walk

N = TypeVar("N", bound=Node)
_MOST_DIVISIONS = 24  # for one element's position; it bounds compile time, and by then a copy is likely faster


def bind_axes(space: Shape, position: Sequence[Index]) -> dict[Atom, Index]:
    return {axis: index for axis, index in zip(axes(space), position, strict=True) if isinstance(axis, Var)}


def in_place_of(read: Load, body: Scalar) -> Scalar:
    """`body` is over the axes of the node that is read. This is its value at the position, which isn't from data."""
    assert not read.children
    return rewrite(body, bind_axes(read.node.shape, read.indices))


def is_unwieldy(position: Iterable[Index]) -> bool:
    """A reshape of a permuted tensor repeats each index, so a chain of them grows exponentially. It is cut here."""
    moving = (index for index in position if not is_size(index))
    return sum(not is_size(call) for index in moving for call in calls(index)) > _MOST_DIVISIONS


def load(node: Node, position: Sequence[Index | Scalar]) -> Scalar:
    """An element of a node, looking through views and uniform values."""
    plain = [index for index in position if not isinstance(index, Scalar)]
    if isinstance(node, Map) and len(plain) == len(position):
        body = node.body
        if isinstance(body, Const) or (isinstance(body, Apply) and all(isinstance(x, Const) for x in body.operands)):
            return body
        if isinstance(body, Load) and node.is_view:
            values = bind_axes(node.shape, plain)
            inner = tuple(recombine(substitute(index, values)) for index in body.indices)
            if not is_unwieldy(inner) or not any(map(weight, body.indices)):
                return Load(body.node, inner)
    return Load(node, tuple(position))


def with_sources(node: N, sources: Mapping[Node, Node]) -> N:
    """A new node that reads others in place of its sources."""

    def moved_load(part: Scalar) -> Scalar:
        return Load(sources.get(part.node, part.node), part.position) if isinstance(part, Load) else part

    def moved(value: Any) -> Any:
        if isinstance(value, Node):
            return sources.get(value, value)
        if isinstance(value, Scalar):
            return rewrite(value, rule=moved_load)
        if isinstance(value, Stored):
            return Stored(moved(value.node), value.strides)
        return tuple(map(moved, value)) if isinstance(value, tuple) else value

    return type(node)(**{name: moved(value) for name, value in fields_of(node).items()})


def symbols_in(value: Any) -> set[Symbol]:
    """The symbols that a node's own fields mention. Also takes tuples, indices, scalars and windows."""
    found: set[Symbol] = set()
    pending = list(fields_of(value).values()) if isinstance(value, Node) else [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Expr):
            found.update(leaf for leaf in leaves(item) if isinstance(leaf, Symbol))
        elif isinstance(item, tuple):
            pending.extend(item)
        elif isinstance(item, Stored):
            pending.extend((item.node.shape, item.strides))
        elif isinstance(item, Window):
            pending.extend((item.shape, item.strides, item.offset))
        elif isinstance(item, Scalar):
            for part in walk(item):
                if isinstance(part, Load):
                    pending.extend(index for index in part.position if not isinstance(index, Scalar))
                elif isinstance(part, Position | Holds):
                    pending.append(part.index)
    return found


def defined_symbols(node: Node) -> tuple[Symbol, ...]:
    return node.defines if isinstance(node, Call) else (node.symbol,) if isinstance(node, Size) else ()


def has_effect(node: Node) -> bool:
    return isinstance(node, Check) or (isinstance(node, Call) and not node.pure)


class Builder:
    """Set `origin` and `device` before adding the nodes of an operator."""

    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.device = HOST
        self.nodes: list[Node] = []
        self.layouts: dict[Node, Shape] = {}
        self.origins: dict[Node, Origin] = {}
        self._known: dict[object, Any] = {}

    def add(self, node: N) -> N:
        """The node, or an equal one that was added before."""
        unique = isinstance(node, Empty) or (isinstance(node, Call) and not node.pure)
        known: N = node if unique else self._known.setdefault((type(node), *fields_of(node).values()), node)
        if known is node:
            self.nodes.append(node)
            if self.origin:
                self.origins[node] = self.origin
        return known

    def map(self, shape: Sequence[Index], element: Callable[[Shape], Scalar]) -> Node:
        shape = tuple(shape)
        body = element(axes(shape))
        if isinstance(body, Load) and body.node.shape == shape and body.position == axes(shape):
            return body.node
        if 0 in shape:
            return self.add(Empty(shape, body.dtype, self.device))
        return self.add(Map(shape, body.dtype, self.device, body))

    def reduce(
        self, op: str, shape: Sequence[Index], extents: Sequence[Index], element: Callable[[Shape, Shape], Scalar]
    ) -> Node:
        """`element` gets the position in the result, and the position among the values that are combined."""
        shape, extents = tuple(shape), tuple(extents)
        space = axes(shape + extents)
        body = element(space[: len(shape)], space[len(shape) :])
        if body.dtype is DType.BOOL:
            op = {"add": "max", "mul": "min"}.get(op, op)
        if 0 in shape + extents:
            return self.map(shape, lambda _: identity(op, body.dtype))
        if all(size == 1 for size in extents):
            return self.map(shape, lambda _: body)
        return self.add(Reduce(shape, body.dtype, self.device, extents, op, body))

    def update(
        self,
        base: Node,
        extents: Sequence[Index],
        target: Callable[[Shape], Sequence[Index | Scalar]],
        element: Callable[[Shape], Scalar],
        op: str | None = None,
        mask: Callable[[Shape], Scalar] | None = None,
    ) -> Node:
        extents = tuple(extents)
        if 0 in extents:
            return base
        if base.dtype is DType.BOOL and op:
            op = {"add": "max", "mul": "min"}.get(op, op)
        at = axes(extents)
        parts = tuple(target(at)), element(at), op, mask(at) if mask else None
        return self.add(Update(base.shape, base.dtype, base.device, base, extents, *parts))

    def finish(self, graph: Graph) -> Graph:
        """`graph` with the nodes that it needs, which were built here, and their layouts and origins."""
        effects = tuple(dict.fromkeys((*graph.effects, *filter(has_effect, self.nodes))))
        roots = [
            *(output.node for output in graph.outputs),
            *(node for pair in graph.writes for node in pair),
            *effects,
        ]
        nodes = _needed(self.nodes, roots, symbols_in((graph.returns, graph.outputs)))
        return replace(
            graph,
            nodes=nodes,
            effects=effects,
            layouts={node: self.layouts[node] for node in nodes if node in self.layouts},
            origins={node: self.origins[node] for node in nodes if node in self.origins},
        )


def _needed(nodes: Sequence[Node], roots: Iterable[Node], symbols: set[Symbol]) -> tuple[Node, ...]:
    live = set(roots)
    tracks_symbols = any(defined_symbols(node) for node in nodes)
    for node in reversed(nodes):
        if node in live or not symbols.isdisjoint(defined_symbols(node)):
            live.add(node)
            live.update(node.sources)
            if tracks_symbols:
                symbols |= symbols_in(node)
    return tuple(node for node in nodes if node in live)


def transform(graph: Graph, rule: Callable[[Builder, Node], Node | None]) -> Graph:
    """Rebuild a graph in order. `rule` sees each node with its sources already rebuilt, and may give a replacement."""
    builder = Builder()
    moved: dict[Node, Node] = {}
    for old in graph.nodes:
        builder.origin, builder.device = graph.origins.get(old), old.device
        node = with_sources(old, moved) if any(moved[source] is not source for source in old.sources) else old
        moved[old] = new = rule(builder, node) or builder.add(node)
        if old in graph.layouts and isinstance(new, Computed):
            builder.layouts.setdefault(new, graph.layouts[old])
    outputs = tuple(Stored(moved[output.node], output.strides) for output in graph.outputs)
    writes = tuple((target, moved[value]) for target, value in graph.writes)
    effects = tuple(moved[node] for node in graph.effects)
    return builder.finish(replace(graph, outputs=outputs, writes=writes, effects=effects))
