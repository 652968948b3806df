"""Prepacks frozen weights for a CPU's matmuls, and turns 3x3 convolutions into Winograd's, which multiply less."""

import math
import struct
from collections.abc import Callable, Container, Mapping, Sequence
from fractions import Fraction
from functools import reduce

from castiron.backends import wants
from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Constant, Contract, Graph, Input, Node
from castiron.ir.index import Index, Var, ceildiv, estimate, product
from castiron.ir.layout import Shape, axes, dense_strides, stride_order
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import Load, Scalar, apply, guard, holds, rewrite
from castiron.ir.target import Target
from castiron.kernels.matmul.contraction import Contraction, sort_axes
from castiron.passes.hoist_constants import constant_nodes

# Where the polynomials are evaluated, for each side of a tile. These round far better than 0, 1, -1, 2 and -2.
_POINTS = {2: ("0", "1", "-1"), 4: ("0", "5/8", "-5/8", "3/2", "-3/2")}
# These four are estimates.
_STREAMED_ROWS = 4  # up to this many are as fast without a packed copy, which doubles the weights' memory
_FEWEST_ROWS = 20  # a matmul with fewer takes as long, since it waits for its weights
_TRANSFORM = 14  # the cost of one term of a transform, in multiplications of a matmul
_WINOGRAD_GAIN = 0.85  # of the direct cost, which it must beat, since its model is rough

Matrix = list[list[Fraction]]


def prepack_weights(graph: Graph, weights: Container[int], targets: Mapping[str, Target]) -> Graph:
    """`weights` are the arguments that never change, so what is computed from them alone is computed once."""
    constant = constant_nodes(graph, weights)
    upcoming = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node | None:
        old = next(upcoming)
        if not isinstance(old, Contract) or old in constant or not wants("prepack_weights", targets[old.device]):
            return None
        assert isinstance(node, Contract)
        if not isinstance(old.right, Load) or old.right.children or old.right.node not in constant:
            return None
        is_float32 = {node.dtype, node.left.dtype, node.right.dtype} == {DType.F32}
        if not is_float32 or not _stays_as_large(old.right.node):
            return None
        order = stride_order(graph.layouts[old]) if old in graph.layouts else None
        contraction, target = sort_axes(node, order), targets[old.device]
        width = target.vector_bytes // 2
        _, rows, columns, size_k = contraction.sizes
        if contraction.batch or not isinstance(columns, int) or not isinstance(size_k, int) or columns < width:
            return None
        if found := _winograd(builder, contraction, width):
            return found
        if estimate(rows) <= _STREAMED_ROWS and len(contraction.summed) == 1:
            return None
        wider = width * 3 // 2  # three vectors, where there are the registers for them
        return _in_panels(builder, contraction, wider if "avx512" in target.features and not columns % wider else width)

    return transform(graph, rule)


def _stays_as_large(node: Node) -> bool:
    """False for weights that are expanded from fewer bytes, which is best left to the matmul's prologue."""
    pending, seen = [node], set()
    while pending:
        if (source := pending.pop()) not in seen:
            seen.add(source)
            pending += source.sources
    stored = sum(estimate(x.numel) * x.dtype.size for x in seen if isinstance(x, Input | Constant))
    return stored >= estimate(node.numel) * node.dtype.size


def _stored(builder: Builder, shape: Shape, element: Callable[[Shape], Scalar]) -> Node:
    return builder.add(
        LayoutConstraint(shape, DType.F32, builder.device, element(axes(shape)), tuple(range(len(shape))))
    )


def _at(node: Contract, scalar: Scalar, position: Sequence[Index]) -> Scalar:
    return rewrite(scalar, bind_axes(node.space, position))


def _in_panels(builder: Builder, contraction: Contraction, width: int) -> Node:
    node, (_, _, columns, _) = contraction.node, contraction.sizes

    def weight(at: Shape) -> Scalar:
        column = at[0] * width + at[-1]
        position = (*contraction.position(0, 0, column)[: len(node.shape)], *at[1:-1])
        return guard(holds(columns - 1 - column), _at(node, node.right, position), 0)

    panels = _stored(builder, (ceildiv(columns, width), *node.extents, width), weight)
    space = axes(node.space)
    strides = dense_strides(contraction.extents(contraction.columns))
    column = sum(space[axis] * stride for axis, stride in zip(contraction.columns, strides, strict=True))
    right = load(panels, (column // width, *space[len(node.shape) :], column % width))
    return builder.add(Contract(node.shape, node.dtype, node.device, node.extents, node.left, right))


def _matrices(side: int) -> tuple[Matrix, Matrix, Matrix]:
    """What turns a filter, a tile of the image, and their products into and out of values at the points."""
    points = [Fraction(point) for point in _POINTS[side]]

    def with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
        terms = [Fraction(1)] + [Fraction(0)] * len(points)
        for root in roots:
            terms = [lower - root * term for lower, term in zip([Fraction(0), *terms], terms, strict=False)]
        return terms

    others = [[other for other in points if other != point] for point in points]
    scales = [math.prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)]
    filters = [[point**power / scale for power in range(3)] for point, scale in zip(points, scales, strict=True)]
    # The last row or column of each is for the point at infinity.
    results = [[*(point**power for point in points), Fraction(power == side - 1)] for power in range(side)]
    return [*filters, [Fraction(0), Fraction(0), Fraction(1)]], [*map(with_roots, [*others, points])], results


def _slides_with(node: Contract, tap: int, candidates: Sequence[int]) -> int | None:
    """The axis of the result that moves the image just as `tap` does."""
    space = axes(node.space)
    for axis in candidates:
        a, b = space[axis], space[tap]
        if isinstance(a, Var) and isinstance(b, Var) and rewrite(node.left, {a: a + b, b: 0}) == node.left:
            return axis
    return None


def _winograd(builder: Builder, contraction: Contraction, width: int) -> Node | None:
    node, (_, _, outputs, _) = contraction.node, contraction.sizes
    if len(contraction.summed) != 3 or contraction.extents(contraction.summed)[:2] != (3, 3):
        return None
    down, across = (_slides_with(node, tap, contraction.rows) for tap in contraction.summed[:2])
    if down is None or across is None or down == across or len(contraction.columns) != 1:
        return None
    rest = tuple(axis for axis in contraction.rows if axis not in (down, across))
    height, length, inputs = node.space[down], node.space[across], node.space[contraction.summed[2]]
    images = product(contraction.extents(rest))
    if not isinstance(height, int) or not isinstance(length, int) or len(rest) > 1:
        return None

    def cost(side: int) -> int:
        tiles, points = estimate(images * ceildiv(height, side) * ceildiv(length, side)), (side + 2) ** 2
        transforms = (
            tiles * (side + 2) * _TRANSFORM * (inputs * (points + side * (side + 2)) + outputs * 2 * side * (side + 1))
        )
        return estimate(points * max(tiles, _FEWEST_ROWS) * inputs * outputs + transforms // 4)

    side = min(_POINTS, key=cost)
    if cost(side) > _WINOGRAD_GAIN * estimate(product(node.space)):
        return None
    size, rows, columns = side + 2, ceildiv(height, side), ceildiv(length, side)

    def combination(matrix: Matrix) -> Callable[[Index, Callable[[int], Scalar]], Scalar]:
        data = struct.pack(f"<{len(matrix) * len(matrix[0])}f", *(float(x) for row in matrix for x in row))
        table = builder.add(Constant((len(matrix), len(matrix[0])), DType.F32, builder.device, data))
        return lambda row, term: reduce(
            lambda total, n: apply("fma", load(table, (row, n)), term(n), total),
            range(1, len(matrix[0])),
            load(table, (row, 0)) * term(0),
        )

    of_filter, of_image, of_sums = map(combination, _matrices(side))

    def operand(scalar: Scalar, places: Mapping[int, Index]) -> Scalar:
        return _at(node, scalar, [places.get(axis, 0) for axis in range(len(node.space))])

    def pixel(image: Index, y: Index, x: Index, channel: Index) -> Scalar:
        places = {**dict.fromkeys(rest, image), down: y, across: x, contraction.summed[2]: channel}
        return guard(holds(height + 1 - y, length + 1 - x), operand(node.left, places), 0)

    def weight(at: Shape) -> Scalar:
        i, j, panel, channel, lane = at
        output = panel * width + lane

        def tap(p: int, q: int) -> Scalar:
            places = dict(zip((*contraction.columns, *contraction.summed), (output, p, q, channel), strict=True))
            return guard(holds(outputs - 1 - output), operand(node.right, places), 0)

        return of_filter(i, lambda p: of_filter(j, lambda q: tap(p, q)))

    filters = _stored(builder, (size, size, ceildiv(outputs, width), inputs, width), weight)
    # Each transform goes along one dimension, then the other. The image's second is the matmul's prologue.
    strips = _stored(
        builder,
        (images, rows * side + 2, columns, size, inputs),
        lambda at: of_image(at[3], lambda q: pixel(at[0], at[1], at[2] * side + q, at[4])),
    )
    shape = (size, size, images, rows, columns, outputs)
    i, j, image, row, column, output, channel = axes((*shape, inputs))
    left = of_image(i, lambda p: load(strips, (image, row * side + p, column, j, channel)))
    right = load(filters, (i, j, output // width, channel, output % width))
    sums = builder.add(Contract(shape, DType.F32, builder.device, (inputs,), left, right))
    builder.layouts[sums] = dense_strides(shape, (2, 3, 4, 0, 1, 5))
    halfway = _stored(
        builder,
        (images, rows, columns, side, size, outputs),
        lambda at: of_sums(at[3], lambda p: load(sums, (p, at[4], *at[:3], at[5]))),
    )

    def result(at: Shape) -> Scalar:
        image, y, x = at[rest[0]] if rest else 0, at[down], at[across]
        tile = (image, y // side, x // side, y % side)
        return of_sums(x % side, lambda q: load(halfway, (*tile, q, at[contraction.columns[0]])))

    return builder.map(node.shape, result)
