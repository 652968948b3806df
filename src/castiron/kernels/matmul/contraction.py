"""Sees a Contract as a batched matmul, by which of its axes each operand moves along."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from castiron.ir.builder import bind_axes, in_place_of
from castiron.ir.graph import Contract, Input, Map, Node
from castiron.ir.index import Index, Var, leaves, product, substitute
from castiron.ir.layout import Shape, axes, offset, unflatten
from castiron.ir.scalar import Guard, Holds, Load, Position, Scalar, rewrite, walk
from castiron.schedule.layouts import steps

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Contraction:
    """Each group lists axes of `node.space`, outermost first. Axes of size one are in none."""

    node: Contract
    batch: Axes  # both operands move along these
    rows: Axes  # `left` does, or neither
    columns: Axes  # `right` does
    summed: Axes  # K

    def extents(self, group: Axes) -> Shape:
        return tuple(self.node.space[axis] for axis in group)

    @property
    def sizes(self) -> tuple[Index, Index, Index, Index]:
        """B, M, N and K."""
        b, m, n, k = (product(self.extents(group)) for group in (self.batch, self.rows, self.columns, self.summed))
        return b, m, n, k

    def position(self, b: Index, m: Index, n: Index, k: Index = 0) -> Shape:
        """In `node.space`. The first `len(node.shape)` entries are the position in the result."""
        found: dict[int, Index] = {}
        for group, flat in ((self.batch, b), (self.rows, m), (self.columns, n), (self.summed, k)):
            found |= zip(group, unflatten(flat, self.extents(group)), strict=True)
        return tuple(found.get(axis, 0) for axis in range(len(self.node.space)))


def variables(scalar: Scalar) -> set[Var]:
    """The axes that a scalar depends on."""
    indices: list[Index] = []
    for part in walk(scalar):
        if isinstance(part, Load):
            indices += part.indices
        elif isinstance(part, Position | Holds):
            indices.append(part.index)
    return {leaf for index in indices for leaf in leaves(index) if isinstance(leaf, Var)}


def inlined(scalar: Scalar) -> Scalar:
    """A scalar of a Job, with the bodies of the Maps that it loads in their place."""

    def look_through(part: Scalar) -> Scalar:
        if isinstance(part, Load) and isinstance(part.node, Map) and not part.children:
            return in_place_of(part, inlined(part.node.body))
        return part

    return rewrite(scalar, rule=look_through)


def _along_k(node: Contract, start: int, size: int, *scalars: Scalar) -> Contract:
    *kept, k = axes((*node.shape, size))
    left, right = (rewrite(scalar, bind_axes(node.space, (*kept, start + k))) for scalar in scalars)
    return replace(node, extents=(size,), left=left, right=right)


def summands(node: Contract) -> list[Contract]:
    """The matmuls that it is the sum of: several, if both operands are matrices laid end to end along K."""
    match node.left, node.right, node.extents:
        case Guard(Holds(bound)) as left, Guard() as right, [int(whole)] if left.condition == right.condition:
            if isinstance(size := bound + axes(node.space)[-1] + 1, int) and 1 < size < whole - 1:
                rest = _along_k(node, size, whole - size, left.otherwise, right.otherwise)
                return [_along_k(node, 0, size, left.then, right.then), *summands(rest)]
    return [node]


def plain_memory(scalar: Scalar, space: Shape, position: Shape) -> tuple[Input, Index] | None:
    """The input and the offset in it, if the scalar is a plain load."""
    load = inlined(scalar)
    if not isinstance(load, Load) or not isinstance(load.node, Input) or load.children:
        return None
    values = bind_axes(space, position)
    at = [substitute(index, values) for index in load.indices]
    return load.node, offset(at, load.node.strides)


def memory_steps(scalar: Scalar, space: Shape, strides: Mapping[Node, Shape] | None = None) -> list[int]:
    """Roughly how far the operand's main load moves along each axis. Without `strides`, it is a scalar of a Job."""
    best: Index = 0
    for part in walk(inlined(scalar) if strides is None else scalar):
        if isinstance(part, Load) and (strides is not None or isinstance(part.node, Input)):
            own = part.node.strides if isinstance(part.node, Input) else (strides or {})[part.node]
            at = offset(part.indices, own)
            best = max(best, at, key=lambda index: sum(isinstance(leaf, Var) for leaf in leaves(index)))
    return steps(best, axes(space))


def sort_axes(node: Contract, order: Sequence[int] | None = None, k_steps: Sequence[int] = ()) -> Contraction:
    """`order` is that of the result's dimensions in memory. `k_steps`, from `memory_steps`, orders the sum."""
    left, right = variables(node.left), variables(node.right)
    space = axes(node.space)
    kept = [axis for axis in order or range(len(node.shape)) if space[axis] != 0]
    summed = [axis for axis in range(len(node.shape), len(space)) if space[axis] != 0]
    batch = tuple(axis for axis in kept if space[axis] in left and space[axis] in right)
    rows = tuple(axis for axis in kept if space[axis] not in right)
    columns = tuple(axis for axis in kept if axis not in batch + rows)
    return Contraction(node, batch, rows, columns, tuple(sorted(summed, key=lambda n: -k_steps[n] if k_steps else 0)))
