"""Layout assignment: gives each value eager's order of dimensions, or the one that layout constraints ask for.

Each constraint's order is carried through the graph in both directions, which gives the values around it a second
candidate. A minimum cut then chooses between the two, so that the fewest elements are read across their layout. So the
channels stay innermost from a network's first convolution to its last. A forward's cut takes in its backward, so what
it saves lies as suits both.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Call, Computed, Contract, Graph, Input, Map, Node, Reduce, Stored, Update, Window
from castiron.ir.index import Var, calls, estimate, leaves, product, total
from castiron.ir.layout import Shape, axes, dense_strides, offset, stride_order
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import Load, Scalar, walk
from castiron.kernels.matmul.contraction import variables
from castiron.schedule.layouts import order_by_steps, preferred_strides, reading_order, steps
from castiron.schedule.min_cut import FlowNetwork

Order = tuple[int, ...]  # axes, outermost first

_SMALL_OPERAND = 64  # times fewer elements than its reader has points; such a one stays in cache, and has no say
_COPY = 2  # what a copy of an element costs, where reading it across its layout costs 1


@dataclass(frozen=True, eq=False)
class _Edge:
    """A load. An Update that writes a slice counts as a loop over its own dimensions."""

    reader: Computed
    source: Node
    space: Shape
    position: Shape

    @cached_property
    def elements(self) -> int:
        return min(estimate(self.source.numel), estimate(product(self.space)))

    def steps(self, strides: Shape) -> list[int]:
        return steps(offset(self.position, strides), axes(self.space))

    def source_order(self, order: Order) -> Order:
        """The source's dimensions, as the reader's loops go through them."""
        depth = {axis: order.index(n) for n, axis in enumerate(axes(self.space)) if isinstance(axis, Var)}
        keys = [max((depth.get(leaf, -1) for leaf in leaves(index)), default=-1) for index in self.position]  # type: ignore[arg-type]
        return tuple(sorted(range(len(keys)), key=keys.__getitem__))

    def cost(self, order: Order, strides: Shape) -> int:
        if isinstance(self.reader, Contract):  # it takes a matrix either way round, but needs a matrix
            return _COPY * self.elements * any(calls(offset(self.position, strides)))
        found = self.steps(strides)
        innermost = next((found[axis] for axis in reversed(order) if self.space[axis] != 1), 0)
        if innermost <= min(filter(None, found), default=0):
            return 0
        return self.elements * (_COPY if isinstance(self.reader, LayoutConstraint) else 1)


def _rough_position(load: Load) -> Shape:
    """An index that is computed, as in resampling, counts as moving with the axes that it depends on."""
    return tuple(total(variables(index)) if isinstance(index, Scalar) else index for index in load.position)


def _edges(graph: Graph) -> Iterator[_Edge]:
    for node in graph.nodes:
        if isinstance(node, Update):
            yield _Edge(node, node.base, node.shape, axes(node.shape))
        is_slice = isinstance(node, Update) and len(node.extents) == len(node.shape)
        if isinstance(node, Computed) and (is_slice or isinstance(node, Map | Reduce) or type(node) is Contract):
            points = 0 if isinstance(node, Contract) else estimate(product(node.space))
            loads = {part.node: part for part in walk(*node.scalars) if isinstance(part, Load)}
            for source, load in loads.items():
                if _SMALL_OPERAND * estimate(source.numel) >= points and len(source.shape) > 1:
                    yield _Edge(node, source, node.space, _rough_position(load))


def _strides(node: Node, order: Order) -> Shape:
    """The order of a Reduce is that of its loops, and so has the reduced axes too."""
    return dense_strides(node.shape, [axis for axis in order if axis < len(node.shape)])


def _saved_values(graph: Graph) -> dict[Node, Node]:
    """For the backward's inputs, the forward's values."""
    values = {argument: graph.outputs[n].node for n, argument in graph.saved.items()}
    nodes = graph.backward.nodes if graph.backward else ()
    return {node: values[node.argument] for node in nodes if isinstance(node, Input) and node.argument in values}


class _Assignment:
    def __init__(self, graph: Graph) -> None:
        graphs = [graph, graph.backward] if graph.backward else [graph]
        nodes, saved = [node for each in graphs for node in each.nodes], _saved_values(graph)
        self.fixed: dict[Node, Shape] = {}
        self.strides: dict[Node, Shape] = {}
        for each in graphs:
            self.fixed |= (fixed := _required_strides(each))
            self.strides |= preferred_strides(replace(each, layouts={**each.layouts, **fixed})) | fixed
        # What reads a constraint, as a convolution does, was laid out by its lowering.
        seeds: set[Node] = {node for node in nodes if isinstance(node, LayoutConstraint)}
        for node in nodes:
            if not isinstance(node, Map | Reduce | Update) and not seeds.isdisjoint(node.sources):
                seeds.add(node)
        self._free = {x for x in nodes if isinstance(x, Map | Reduce | Update) and x not in self.fixed} - seeds
        self._second: dict[Node, Order] = {node: stride_order(self.strides[node]) for node in seeds}
        self._edges: list[_Edge] = []
        for each in graphs:  # a saved value gets its second candidate from the forward, if that has one for it
            self._edges += (replace(x, source=saved[x.source]) if x.source in saved else x for x in _edges(each))
            while self._spread():
                pass

    def _spread(self) -> bool:
        known, second = len(self._second), self._second
        for edge in self._edges:
            if edge.source in second and edge.reader in self._free and edge.reader not in second:
                second[edge.reader] = order_by_steps(edge.steps(self._options(edge.source)[1]))
        for edge in reversed(self._edges):
            if edge.reader in second and edge.source in self._free and edge.source not in second:
                # A Reduce's loops follow what it reads, and a matmul takes its operands either way round.
                if not isinstance(edge.source, Reduce) and not isinstance(edge.reader, Contract):
                    second[edge.source] = edge.source_order(second[edge.reader])
        return len(second) > known

    def _has_choice(self, node: Node) -> bool:
        return node in self._free and node in self._second

    def _options(self, node: Node) -> tuple[Shape, Shape]:
        first = self.strides[node]
        return first, _strides(node, self._second[node]) if self._has_choice(node) else first

    def _loop_orders(self, node: Computed) -> tuple[Order, Order]:
        first = reading_order(node, self.strides) if isinstance(node, Reduce) else stride_order(self.strides[node])
        return first, self._second[node] if self._has_choice(node) else first

    def changes(self) -> dict[Node, Shape]:
        """The values that take their second candidate. Eager's order is the source's side of the cut."""
        network, leaning = FlowNetwork(), defaultdict[Node, int](int)  # what the second candidate costs more
        for edge in self._edges:
            reader, source = edge.reader, edge.source
            if self._has_choice(reader) or self._has_choice(source):
                orders, layouts = self._loop_orders(reader), self._options(source)
                (neither, only_source), (only_reader, both) = ([edge.cost(x, y) for y in layouts] for x in orders)
                leaning[reader] += only_reader - neither
                leaning[source] += both - only_reader
                # A cut can only charge for differing. Where that would be cheaper than agreeing, it counts as equal.
                if (differing := only_source + only_reader - neither - both) > 0:
                    network.connect(reader, source, differing)
        for node, more in leaning.items():
            if more > 0:
                network.from_source(node, more)
            elif more < 0:
                network.connect(node, network, -more)
        network.to_sink(network)
        eager = network.source_side()
        return {node: self._options(node)[1] for node in self._second if node in self._free and node not in eager}


def _required_strides(graph: Graph) -> dict[Node, Shape]:
    outputs = (output for n, output in enumerate(graph.outputs) if n not in graph.saved)
    stored = [*(x for node in graph.nodes if isinstance(node, Call) for x in node.operands), *outputs]
    found = {item.node: item.strides for item in stored if item.strides is not None and isinstance(item.node, Computed)}
    found |= {value: target.strides for target, value in graph.writes if isinstance(value, Computed)}
    return found | {x: dense_strides(x.shape, x.order) for x in graph.nodes if isinstance(x, LayoutConstraint)}


def _lies_in_order(node: LayoutConstraint, strides: Shape) -> bool:
    """Whether the node is a view of memory that already meets the constraint, given that memory's strides."""
    assert isinstance(node.body, Load)
    found = steps(offset(node.body.indices, strides), axes(node.shape))
    ordered = [found[dim] for dim in node.order if node.shape[dim] != 1]
    return ordered == sorted(ordered, reverse=True) and ordered[-1:] in ([], [1])


def _with_saved_as_they_lie(graph: Graph, strides: Mapping[Node, Shape]) -> Graph:
    chosen: dict[object, Shape] = {
        n: strides[node] for n in graph.saved if not isinstance(node := graph.outputs[n].node, Input)
    }
    outputs = tuple(Stored(output.node, chosen.get(n, output.strides)) for n, output in enumerate(graph.outputs))
    returns = tuple(
        replace(item, strides=chosen[item.base]) if isinstance(item, Window) and item.base in chosen else item
        for item in graph.returns
    )
    return replace(graph, outputs=outputs, returns=returns, backward=None)


def assign_layouts(graph: Graph) -> Graph:
    constraints = [node for node in graph.nodes if isinstance(node, LayoutConstraint)]
    if not constraints:
        return graph
    free = graph.saved
    graph = replace(graph, saved={n: x for n, x in free.items() if len(graph.outputs[n].node.shape) > 2})  # images
    # A saved value starts from the strides that it was traced with, which may be those of a copy for a matmul.
    saved = (graph.outputs[n] for n in graph.saved)
    traced: dict[Node, Shape] = {x.node: x.strides for x in saved if type(x.node) is Map and x.strides}
    assignment = _Assignment(graph := replace(graph, layouts={**graph.layouts, **traced}))
    changes = assignment.changes()
    layouts = {**graph.layouts, **{node: changes[node] for node in graph.nodes if node in changes}}
    layouts.update((node, assignment.fixed[node]) for node in constraints)
    strides = preferred_strides(replace(graph, layouts=layouts)) | assignment.fixed
    needless: dict[Node, Node] = {}  # constraints that what they load already meets
    for node in constraints:
        if isinstance(node.body, Load) and not node.body.children and _lies_in_order(node, strides[node.body.node]):
            needless[node] = node.body.node
            del layouts[node]
    materialised = (needless.get(node, node) for node in constraints)
    effects = (*graph.effects, *(node for node in materialised if isinstance(node, Map)))
    upcoming = iter(graph.nodes)

    def drop(builder: Builder, node: Node) -> Node | None:
        is_needless = next(upcoming) in needless
        return builder.map(node.shape, lambda _: node.body) if is_needless and isinstance(node, Map) else None

    graph = replace(_with_saved_as_they_lie(graph, strides), layouts=layouts, effects=effects, saved=free)
    return transform(graph, drop)
