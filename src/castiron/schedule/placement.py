"""Finds a node with the right strides for everything that must be in memory, adding copies where there is none."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from castiron.ir.builder import load
from castiron.ir.graph import Call, Computed, Empty, Graph, Input, Map, Node, Origin, Result, Size, Stored, Update
from castiron.ir.index import Expr, Index, Var, coefficient, nonnegative, substitute
from castiron.ir.layout import Shape, axes, offset, same_strides
from castiron.ir.scalar import Load, Scalar
from castiron.ir.target import Target
from castiron.schedule.inlining import maps_to_materialise
from castiron.schedule.layouts import preferred_strides


@dataclass(frozen=True)
class Place:
    """A strided view of the memory of a node."""

    node: Node
    shape: Shape
    strides: Shape
    offset: Index = 0


def _is_view(node: Node) -> bool:
    return isinstance(node, Map) and node.is_view


@dataclass(frozen=True, eq=False)
class Placement:
    """What is materialised, and with which strides."""

    nodes: Sequence[Node]  # the graph's nodes that aren't inlined, and the copies, in order
    strides: Mapping[Node, Shape]
    origins: Mapping[Node, Origin]
    outputs: tuple[Node, ...]  # the node that holds each of the graph's outputs
    writes: tuple[tuple[Input, Node], ...]
    operands: Mapping[Node, tuple[Place, ...]]  # of each Call and Size
    bases: Mapping[Node, Node]  # the node in whose memory each Update works
    private: Set[Node]  # the bases that nothing else reads


def place(graph: Graph, targets: Mapping[str, Target]) -> Placement:
    p = _Placer(graph, targets)
    return Placement(p.nodes, p.strides, p.origins, p.outputs, p.writes, p.operands, p.bases, p.private)


class _Placer:
    def __init__(self, graph: Graph, targets: Mapping[str, Target]) -> None:
        self.strides = preferred_strides(graph)
        self.origins: dict[Node, Origin] = dict(graph.origins)
        self._fixed: set[Node] = set()  # someone relies on these being in memory, with the strides they now have
        self._owned: set[Node] = set()  # these end up as an output, in an input, or under an Update
        self._copies: dict[Node | None, list[Node]] = {}  # by the node that they come just before
        self._reader: Node | None = None  # whose needs are being met
        self._operands: dict[Stored, Place] = {}

        self.writes = tuple((target, self._own(value, target.strides, False)) for target, value in graph.writes)
        self.outputs = tuple(self._own(output.node, output.strides, True) for output in graph.outputs)
        self.operands: dict[Node, tuple[Place, ...]] = {}
        overwritten = {(r.call, r.overwrites): r for r in graph.nodes if isinstance(r, Result)}
        for node in graph.nodes:
            self._reader = node
            if isinstance(node, Call):
                self.operands[node] = tuple(
                    self._whole(operand.node, overwritten[node, n].strides)
                    if (node, n) in overwritten
                    else self._operand(operand)
                    for n, operand in enumerate(node.operands)
                )
            elif isinstance(node, Size):
                self.operands[node] = (self._operand(Stored(node.value, ())),)
        self._fixed.update(graph.effects)

        self.bases: dict[Node, Node] = {}
        self.private: set[Node] = set()
        uses = Counter(source for node in graph.nodes for source in node.sources)
        for node in reversed(graph.nodes):
            self._reader = node
            if isinstance(node, Update):
                self._find_base(node, uses[node.base] > 1)

        materialised = maps_to_materialise(graph, self._fixed, targets)
        self.nodes: list[Node] = []
        for node in graph.nodes:
            self.nodes += self._copies.get(node, [])
            self.nodes += [node] if node in materialised or not isinstance(node, Map) else []
        self.nodes += self._copies.get(None, [])

    def _copy(self, node: Node, strides: Shape) -> Node:
        # A dimension that is broadcast in memory is written once.
        shape = tuple(
            1 if stride == 0 and size != 0 else size for size, stride in zip(node.shape, strides, strict=True)
        )
        copy = Map(shape, node.dtype, node.device, load(node, axes(shape)))
        self._copies.setdefault(self._reader, []).append(copy)
        self.strides[copy] = strides
        self._fixed.add(copy)
        if node in self.origins:
            self.origins[copy] = self.origins[node]
        return copy

    def _take(self, node: Node, strides: Shape) -> bool:
        """Whether the node itself can be in memory with these strides, which it then is."""
        if not same_strides(node.shape, self.strides[node], strides):
            broadcast = any(stride == 0 and size != 1 for size, stride in zip(node.shape, strides, strict=True))
            if node in self._fixed or broadcast or not isinstance(node, Computed | Empty):
                return False
        self.strides[node] = strides
        self._fixed.add(node)
        return True

    def _own(self, node: Node, strides: Shape | None, may_be_result: bool) -> Node:
        strides = self.strides[node] if strides is None else strides
        made_here = isinstance(node, Computed | Empty) or (
            isinstance(node, Result) and (may_be_result or node.overwrites is not None)
        )
        if not made_here or node in self._owned or not self._take(node, strides):
            node = self._copy(node, strides)
        self._owned.add(node)
        return node

    def _whole(self, node: Node, strides: Shape) -> Place:
        return Place(node if self._take(node, strides) else self._copy(node, strides), node.shape, strides)

    def _operand(self, operand: Stored) -> Place:
        if operand not in self._operands:
            node = operand.node
            strides = self.strides[node] if operand.strides is None else operand.strides
            self._operands[operand] = self._window(operand) or self._whole(node, strides)
        return self._operands[operand]

    def _window(self, operand: Stored) -> Place | None:
        """A view as strides over its source, if it is that simple and they are the strides wanted."""
        view = operand.node
        if not isinstance(view, Map) or not isinstance(view.body, Load) or not view.is_view:
            return None
        source = view.body.node
        at = offset([i for i in view.body.position if not isinstance(i, Scalar)], self.strides[source])
        strides: list[Index] = []
        for axis in axes(view.shape):
            stride = coefficient(at, axis) if isinstance(axis, Var) else 1
            if stride is None or (isinstance(stride, Expr) and stride.varies) or not nonnegative(stride):
                return None
            strides.append(stride)
        if operand.strides is not None and not same_strides(view.shape, strides, operand.strides):
            return None
        self._fixed.add(source)
        start = substitute(at, {axis: 0 for axis in axes(view.shape) if isinstance(axis, Var)})
        return Place(source, view.shape, operand.strides or tuple(strides), start)

    def _find_base(self, update: Update, shared: bool) -> None:
        base, strides = update.base, self.strides[update]
        shared = shared or base in self._fixed or base in update.loaded
        if isinstance(base, Map) and (_is_view(base) or (shared and not base.sources)):
            base, shared = self._copy(base, strides), False
        if not shared and isinstance(base, Computed | Empty):
            self.strides[base] = strides
            self.private.add(base)
        else:
            self._take(base, strides)
        self._fixed.add(base)
        self.bases[update] = base
