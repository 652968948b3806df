"""The order in which each node would best lie in memory, and in which its loops would best run."""

import math
from collections.abc import Mapping, Sequence

from castiron.ir.graph import Computed, Graph, Input, Map, Node, Result, Update
from castiron.ir.index import Atom, Index, Symbol, Var, estimate, evaluate, leaves, terms_of
from castiron.ir.layout import Shape, axes, dense_strides, is_dense, offset, stride_order
from castiron.ir.scalar import Load, Scalar, walk


def steps(index: Index, variables: Sequence[Index]) -> list[int]:
    """Roughly how far `index` moves for one step along each variable."""
    factors = terms_of(index)
    if all(len(monomial) < 2 and all(isinstance(atom, Var) for atom in monomial) for monomial in factors):
        return [abs(factors.get((var,), 0)) if isinstance(var, Var) else 0 for var in variables]
    origin: dict[Atom, int] = {leaf: estimate(leaf) if isinstance(leaf, Symbol) else 0 for leaf in leaves(index)}
    start = evaluate(index, origin)

    def step(var: Index) -> int:
        if not isinstance(var, Var) or var not in origin:
            return 0
        # Under a division, as in upsampling, the first steps may go nowhere.
        moves = (abs(evaluate(index, origin | {var: count}) - start) / count for count in (1, 2, 4, 8, 16))
        return math.ceil(next(filter(None, moves), 1))

    return [step(var) for var in variables]


def reading_order(node: Computed, strides: Mapping[Node, Shape]) -> tuple[int, ...]:
    """The axes of a node's space from outermost to innermost, as its widest load runs through memory."""
    space = axes(node.space)
    best: tuple[tuple[int, int], Index] = ((0, 0), 0)
    for part in walk(*node.scalars):
        if isinstance(part, Load):
            at = offset([0 if isinstance(i, Scalar) else i for i in part.position], strides[part.node])
            weight = (len(leaves(at).intersection(space)), estimate(part.node.numel) * part.dtype.size)
            best = max(best, (weight, at), key=lambda pair: pair[0])
    return order_by_steps(steps(best[1], space))


def order_by_steps(found: Sequence[int]) -> tuple[int, ...]:
    """An axis with a step of zero keeps its place, and the others are sorted around it, longest step first."""
    moving = iter(sorted((axis for axis, step in enumerate(found) if step), key=lambda axis: -found[axis]))
    return tuple(next(moving) if step else axis for axis, step in enumerate(found))


def preferred_strides(graph: Graph) -> dict[Node, Shape]:
    """Strides for every node: its own if it has some, else dense ones in eager's order or that of its sources."""
    written = {target for target, _ in graph.writes}
    strides: dict[Node, Shape] = {}
    for node in graph.nodes:
        hint = graph.layouts.get(node)
        if isinstance(node, Input | Result):
            strides[node] = node.strides
        elif isinstance(node, Update) and (node.base in written or isinstance(node.base, Update)):
            strides[node] = strides[node.base]  # so that it can happen in place
        elif sum(size != 1 for size in node.shape) < 2 or not isinstance(node, Computed):
            strides[node] = dense_strides(node.shape)
        elif hint is not None:
            strides[node] = hint if is_dense(node.shape, hint) else dense_strides(node.shape, stride_order(hint))
        elif isinstance(node, Map):
            strides[node] = dense_strides(node.shape, reading_order(node, strides))
        else:
            strides[node] = dense_strides(node.shape)
    return strides
