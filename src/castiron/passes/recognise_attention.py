"""Finds attention that is written out as a matmul, a softmax and another matmul.

Everything between the first matmul and the softmax is kept as it is, roundings and masks included. A row of -inf
still gives NaN, or zeros after a safe softmax. Only the order of the sums differs, and the moment of the division.

Where PyTorch finds no kernel for a scaled_dot_product_attention in 16 bits, it writes one out in float32. On a GPU that
gets back the tensor cores, with the roundings of PyTorch's own kernels.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

from castiron.backends import backend_for
from castiron.ir.attention import MODIFIED, Attention, Score, mentions
from castiron.ir.builder import Builder, bind_axes, in_place_of, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Graph, Map, Node, Reduce
from castiron.ir.index import Index
from castiron.ir.layout import axes
from castiron.ir.scalar import Apply, Const, Guard, Load, Scalar, holds, position, rewrite, select, walk
from castiron.ir.target import Target

_LONGEST = 24  # nodes between the two matmuls; it bounds the search
_LARGEST_FACTOR = 1e9  # a scale beyond this or its inverse might overflow if it moved past the matmul
_HALVES = (DType.F16, DType.BF16)


def recognise_attention(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    if not any(isinstance(node, Reduce) and node.op == "max" for node in graph.nodes):
        return graph
    readers: dict[Node, set[Node | None]] = defaultdict(set)
    for node in graph.nodes:
        for source in node.sources:
            readers[source].add(node)
    for node in (*(output.node for output in graph.outputs), *(value for _, value in graph.writes), *graph.effects):
        readers[node].add(None)
    found = {}
    for first in graph.nodes:
        if _is_matmul(first) and (path := _only_path(first, readers)):
            second, between = path
            rounded = all(isinstance(x, Map) and x.dtype in _HALVES for x in readers[second])
            if _match(first, second, between, rounded, targets[first.device]):
                found[second] = first, between, rounded
    moved: dict[Node, Node] = {}
    upcoming = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node:
        old, new = next(upcoming), None
        if old in found:
            first, between, rounded = found[old]
            new = _match(moved[first], node, {moved[each] for each in between}, rounded, targets[node.device])
        moved[old] = _zero_without_keys(builder, builder.add(new)) if new else builder.add(node)
        return moved[old]

    return transform(graph, rule) if found else graph


def _zero_without_keys(builder: Builder, node: Attention) -> Node:
    """A kernel takes a row with no keys for one of -inf, where the second matmul would be a sum of nothing."""
    return builder.map(node.shape, lambda at: select(holds(node.length - 1), Load(node, at), 0))


def _is_matmul(node: Node | None) -> bool:
    return isinstance(node, Contract) and len(node.extents) == 1 and node.dtype.is_float and bool(node.shape)


def _only_path(first: Node, readers: Mapping[Node, set[Node | None]]) -> tuple[Node, set[Node]] | None:
    """The one matmul that all uses of `first` end in, and the nodes on the way. Nothing else needs the scores then."""
    between: set[Node] = set()
    ends, pending = set(), [first]
    while pending:
        for reader in readers[pending.pop()] - between:
            if isinstance(reader, Map | Reduce) and len(between) < _LONGEST:
                between.add(reader)
                pending.append(reader)
            elif reader is not None and _is_matmul(reader):
                ends.add(reader)
            else:
                return None
    return (ends.pop(), between) if len(ends) == 1 else None


def _opened(scalar: Scalar, between: set[Node]) -> Scalar:
    """With the Maps among these nodes written out."""

    def look_through(part: Scalar) -> Scalar:
        if isinstance(part, Load) and isinstance(part.node, Map) and part.node in between and not part.children:
            return in_place_of(part, _opened(part.node.body, between))
        return part

    return rewrite(scalar, rule=look_through)


def _reduces(load: Scalar, op: str, term: Scalar, key: Index, between: set[Node]) -> bool:
    """Whether this is `term` combined over all the keys."""
    if not isinstance(load, Load) or not isinstance(load.node, Reduce) or load.children or mentions(key, load):
        return False
    node = load.node
    if node.op != op or node.extents != (getattr(key, "extent", 1),):
        return False
    return rewrite(_opened(node.body, between), bind_axes(node.space, (*load.indices, key))) == term


def _softmax(weight: Scalar, key: Index, between: set[Node], narrowest: int) -> tuple[Scalar, float] | None:
    """The scores of which `weight` is the softmax, and what a row of -inf gives.

    A kernel divides last, so it can't round the weights. That shows unless other values are as narrow, in bytes.
    """
    while isinstance(weight, Apply) and weight.op == "cast" and weight.dtype.is_float:
        if weight.dtype.size < narrowest:
            return None
        (weight,) = weight.operands
    tested, empty = None, math.nan
    match weight:
        case Apply("select", (Apply("eq", (largest, Const(lowest))), Const(0), inner)) if lowest == -math.inf:
            weight, tested, empty = inner, largest, 0.0
    match weight:
        case Apply("mul", (Apply("exp", (Apply("sub", (score, top)),)) as power, Apply("div", (Const(1), total)))):
            if _reduces(top, "max", score, key, between) and _reduces(total, "add", power, key, between):
                return (score, empty) if tested is None or tested == top else None
    return None


def _narrowed(scalar: Scalar) -> tuple[Scalar, float]:
    """The 16-bit value that was widened to make this one, if there is any, and the number that it was multiplied by."""
    inner, factor = scalar, 1.0
    while inner.dtype is DType.F32:
        match inner:
            case Load(Map() as node) if not inner.children:
                inner = _opened(inner, {node})
            case Apply("mul", (inner, Const(number))) if 1 / _LARGEST_FACTOR < abs(number) < _LARGEST_FACTOR:
                factor *= number
            case Apply("cast", (source,)) if source.dtype in _HALVES:
                return source, factor
            case _:
                break
    return scalar, 1.0


def _match(first: Node, second: Node, between: set[Node], rounded: bool, target: Target) -> Attention | None:
    """`rounded` says that the result is only ever seen in 16 bits."""
    assert isinstance(first, Contract) and isinstance(second, Contract)
    *_, column, key = axes(second.space)
    weight, value = _opened(second.left, between), second.right
    if first.numel * second.shape[-1] != second.numel * second.extents[0] or mentions(column, weight):
        return None
    softmax = _softmax(weight, key, between, 2 if rounded else max(value.dtype.size, 2))
    if softmax is None or not first.dtype is second.dtype is softmax[0].dtype:
        return None
    score, empty = softmax
    loads = [
        part for part in walk(score, value) if isinstance(part, Load) and (part.node is first or part.node in between)
    ]
    if len(loads) != 1 or loads[0].node is not first or loads[0].children or loads[0] in walk(value):
        return None
    if any(isinstance(part, Guard) and loads[0] in walk(part) for part in walk(score)):
        return None  # as in padded scores; a kernel would read queries and keys where there are none

    width, (length,), (head_dim,) = second.shape[-1], second.extents, first.extents
    *_, key_axis, channel, along = axes((*second.shape, length, width, head_dim))
    assert key_axis == key
    at = bind_axes(first.space, (*loads[0].indices, along))
    query, keys = sorted((rewrite(side, at) for side in first.scalars), key=lambda side: mentions(key, side))
    dot: Scalar = Score(0, first.dtype)
    backend = backend_for(target)
    if backend.has_tensor_cores and rounded and empty == 0 and value.dtype is DType.F32:
        (query, query_factor), (keys, key_factor), (value, value_factor) = map(_narrowed, (query, keys, value))
        dot *= query_factor * key_factor
        if value_factor != 1:
            return None
    if mentions(key, query) or not backend.fused_attention_pays(
        {query.dtype, keys.dtype, value.dtype}, (width, head_dim)
    ):
        return None
    return Attention(
        second.shape,
        second.dtype,
        second.device,
        length,
        width,
        (head_dim,),
        (query,),
        (keys,),
        rewrite(value, bind_axes(second.space, (*axes(second.shape)[:-1], channel, key))),
        Score(MODIFIED, second.dtype),
        score=rewrite(score, rule=lambda part: dot if part == loads[0] else part),
        start=position(0),
        stop=position(length),
        empty=empty,
    )
