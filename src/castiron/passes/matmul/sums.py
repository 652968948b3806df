"""Sums of matmuls: dq Wq + dk Wk + dv Wv, or LoRA's x W + (x A) B, become one matmul with their Ks end to end.

Nothing is copied, since the operands choose among the old ones by K. The terms then share an accumulator, and their sum
is rounded once.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from castiron.ir.builder import Builder, bind_axes, in_place_of, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Graph, Map, Node
from castiron.ir.index import Index, estimate, recombine
from castiron.ir.layout import Shape, axes, dense_strides, offset, unflatten
from castiron.ir.scalar import Apply, Const, Load, Scalar, rewrite, walk
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.horizontal_fusion import concatenated
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import is_plain

_MOST = 6  # matmuls in one sum, which covers queries, keys and values with their adapters; each has a K loop of its own
_DEEPEST = 24  # Maps; it bounds compile time


@dataclass
class MatmulSum:
    """`root` is the sum of the matmuls, each times a constant, and of the other terms, which are over its axes."""

    root: Map
    matmuls: list[tuple[MatmulInfo, float]] = field(default_factory=list)
    others: list[Scalar] = field(default_factory=list)
    inside: set[Node] = field(default_factory=set)  # the Maps that it takes the place of


def is_moderate(factor: float) -> bool:
    """Whether it hardly matters to the range of bfloat16 if a value is multiplied by it sooner or later."""
    return 2**-16 < abs(factor) < 2**16


def _flat(position: Shape, shape: Shape) -> Index:
    return recombine(offset(position, dense_strides(shape)))


def _gather(
    found: MatmulSum,
    scalar: Scalar,
    scale: float,
    matmuls: Mapping[Node, MatmulInfo],
    readers: Mapping[Node, Sequence[Node | None]],
) -> None:
    """Looks through additions, constant factors and roundings, into the nodes that nothing else reads."""
    before, root = (len(found.matmuls), len(found.others)), found.root
    match scalar:
        case Apply("cast", [inner]) if inner.dtype.is_float and scalar.dtype in (DType.F16, DType.BF16, DType.F32):
            _gather(found, inner, scale, matmuls, readers)
        case Apply("add", operands):
            for operand in operands:
                _gather(found, operand, scale, matmuls, readers)
        case Apply("mul", [inner, Const(factor)] | [Const(factor), inner]) if is_moderate(factor):
            _gather(found, inner, scale * factor, matmuls, readers)
        case Load(node) if not scalar.children and len(readers[node]) == 1 and node not in found.inside:
            is_aligned = _flat(scalar.indices, node.shape) == _flat(axes(root.shape), root.shape)
            if is_aligned and node.numel == root.numel and len(found.inside) < _DEEPEST:
                found.inside.add(node)
                if node in matmuls:
                    found.matmuls.append((matmuls[node], scale))
                elif isinstance(node, Map):
                    _gather(found, in_place_of(scalar, node.body), scale, matmuls, readers)
    if len(found.matmuls) == before[0]:  # a term with no matmul keeps its own roundings
        term = scalar.to(DType.F32)
        found.others[before[1] :] = [term if scale == 1 else term * scale]


def _kind(matmul: MatmulInfo) -> object:
    return matmul.node.shape, matmul.node.left.dtype, matmul.layout, matmul.order


def _may_be_summed(matmul: MatmulInfo) -> bool:
    node, problem = matmul.node, matmul.problem
    is_simple = is_plain(node) and problem.is_matrix and problem.aligned and problem.expansion == 1
    return is_simple and len(node.shape) == 2 and node.left.dtype.size == 2 and isinstance(node.extents[0], int)


def sums_in(graph: Graph, matmuls: Sequence[MatmulInfo]) -> Iterator[MatmulSum]:
    """The largest that don't overlap."""
    infos: dict[Node, MatmulInfo] = {x.node: x for x in matmuls if _may_be_summed(x)}
    readers, taken = readers_in(graph) if len(infos) > 1 else {}, set[Node]()
    for node in reversed(graph.nodes if readers else ()):
        if not isinstance(node, Map) or node in taken or not node.dtype.is_float or node.dtype is DType.F64:
            continue
        if getattr(_without_cast(node.body), "op", "") != "add":
            continue
        _gather(found := MatmulSum(node), node.body, 1.0, infos, readers)
        # A factor moves to an operand, which only bfloat16 has the range for.
        scales = all(scale == 1 or x.node.left.dtype is DType.BF16 for x, scale in found.matmuls)
        if 1 < len(found.matmuls) <= _MOST and scales and len({_kind(x) for x, _ in found.matmuls}) == 1:
            taken |= found.inside
            yield found


def _without_cast(scalar: Scalar) -> Scalar:
    return scalar.operands[0] if isinstance(scalar, Apply) and scalar.op == "cast" else scalar


def _scaled(builder: Builder, node: Contract, scale: float) -> Contract:
    """With the factor in its smaller operand."""
    if scale == 1:
        return node
    (m, n), (k,), (row, column, along) = node.shape, node.extents, axes(node.space)

    def times(scalar: Scalar, shape: Shape, place: Callable[[Shape], Shape]) -> Node:
        return builder.map(
            shape, lambda at: (rewrite(scalar, bind_axes(node.space, place(at))).to(DType.F32) * scale).to(scalar.dtype)
        )

    if estimate(m) < estimate(n):
        return replace(node, left=load(times(node.left, (m, k), lambda at: (at[0], 0, at[1])), (row, along)))
    return replace(node, right=load(times(node.right, (n, k), lambda at: (0, *at)), (column, along)))


def _summed(builder: Builder, found: MatmulSum, moved: Mapping[Node, Node]) -> Node:
    root, rebuilt = found.root, [(moved[matmul.node], scale) for matmul, scale in found.matmuls]
    nodes = [_scaled(builder, node, scale) for node, scale in rebuilt if isinstance(node, Contract)]
    nodes.sort(key=lambda node: -estimate(node.extents[0]))  # a short term can then reuse a long one's shared memory
    shape, lengths = nodes[0].shape, [node.extents[0] for node in nodes]
    *kept, k = axes((*shape, sum(lengths)))

    def operand(side: int) -> Scalar:
        return concatenated(
            lengths, k, lambda n, j: rewrite(nodes[n].scalars[side], bind_axes(nodes[n].space, (*kept, j)))
        )

    def from_new(part: Scalar) -> Scalar:
        return Load(moved[part.node], part.position) if isinstance(part, Load) else part

    builder.origin = builder.origins.get(rebuilt[0][0])
    total = builder.add(Contract(shape, nodes[0].dtype, root.device, (sum(lengths),), operand(0), operand(1)))
    builder.layouts[total] = dense_strides(shape, found.matmuls[0][0].order)
    others = [rewrite(term, rule=from_new) for term in found.others]
    biases = [x for x in others if all(y.node.numel != root.numel for y in walk(x) if isinstance(y, Load))]

    at = unflatten(_flat(axes(root.shape), root.shape), shape)
    narrow = builder.map(root.shape, lambda _: sum(biases, load(total, at)).to(nodes[0].left.dtype))
    rest = [term for term in others if term not in biases]
    if not rest and narrow.dtype is root.dtype:
        return narrow
    return builder.map(root.shape, lambda at: sum(rest, load(narrow, at).to(DType.F32)).to(root.dtype))


def with_sums(graph: Graph, sums: Sequence[MatmulSum]) -> Graph:
    roots: dict[Node, MatmulSum] = {found.root: found for found in sums}
    moved: dict[Node, Node] = {}
    originals = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node:
        original = next(originals)
        moved[original] = _summed(builder, roots[original], moved) if original in roots else builder.add(node)
        return moved[original]

    return transform(graph, rule)
