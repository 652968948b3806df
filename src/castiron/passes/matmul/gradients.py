"""Roundings to 16 bits that a backward's matmuls do without, since each would cost a pass over memory."""

from collections.abc import Mapping
from dataclasses import replace

from castiron.backends import wants
from castiron.ir.builder import Builder, in_place_of, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Graph, Map, Node
from castiron.ir.index import estimate
from castiron.ir.layout import axes, dense_strides, same_strides
from castiron.ir.scalar import Apply, Const, Load, Scalar
from castiron.ir.target import Target
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.library import is_plain
from castiron.passes.matmul.sums import is_moderate


def _cast_from(node: Node) -> Node | None:
    match node:
        case Map(body=Apply("cast", [Load(source, at)])) if source.shape == node.shape and at == axes(node.shape):
            return source
    return None


def with_wide_gradients(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    """Under autocast, a weight's gradient comes straight from the matmul's float32 sums."""
    readers, originals, wide = readers_in(graph), iter(graph.nodes), set[Node]()
    for output in graph.outputs:
        node = output.node
        total = (narrow := _cast_from(node)) and _cast_from(narrow)
        if narrow and isinstance(total, Contract) and wants("select_matmuls", targets[node.device]) and is_plain(total):
            is_dense = output.strides is None or same_strides(node.shape, output.strides, dense_strides(node.shape))
            is_alone = all(len(readers[x]) == 1 for x in (total, narrow, node))
            if is_dense and is_alone and node.dtype is total.dtype and narrow.dtype is total.left.dtype:
                wide.add(node)

    def rule(builder: Builder, node: Node) -> Node | None:
        return node.sources[0].sources[0] if next(originals) in wide else None

    return transform(graph, rule) if wide else graph


def _factored(scalar: Scalar) -> tuple[Scalar, float] | None:
    """If it is a bfloat16 element times a constant, those two."""
    match scalar:
        case Apply("cast", [Apply("mul", [Apply("cast", [Load() as inner]), Const(factor)])]):
            if scalar.dtype is inner.dtype is DType.BF16 and not inner.children and is_moderate(factor):
                return inner, factor
    return None


def with_late_factors(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    """A constant factor, such as LoRA's, moves from an operand to the results where those are smaller."""
    readers, originals, scaled = readers_in(graph), iter(graph.nodes), set[Node]()
    for node in graph.nodes:
        if isinstance(node, Map) and _factored(node.body) and wants("select_matmuls", targets[node.device]):
            matmuls = [x for x in readers[node] if isinstance(x, Contract) and is_plain(x)]
            if (
                len(matmuls) == len(readers[node])
                and sum(estimate(x.numel) for x in matmuls) < estimate(node.numel) / 2
            ):
                scaled.add(node)

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if not isinstance(node, Contract) or not isinstance(original, Contract) or scaled.isdisjoint(original.sources):
            return None
        operands, factor = list(node.scalars), 1.0
        for side, (old, new) in enumerate(zip(original.scalars, node.scalars, strict=True)):
            if isinstance(old, Load) and old.node in scaled and isinstance(new, Load) and isinstance(new.node, Map):
                operands[side], own = _factored(in_place_of(new, new.node.body)) or (new, 1.0)
                factor *= own
        total = builder.add(replace(node, left=operands[0], right=operands[1]))
        return builder.map(node.shape, lambda at: load(total, at) * factor)

    return transform(graph, rule) if scaled else graph
