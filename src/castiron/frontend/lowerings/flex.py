"""flex_attention. Its score and mask functions become the scalar expressions of an Attention.

As in eager, the mask function decides what is seen. The keys that can be skipped are found from it, and not from the
block mask's lists.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from castiron.frontend.context import Context
from castiron.frontend.lowerings.attention import Heads, is_used
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element, flatten
from castiron.ir.attention import Score, with_scores
from castiron.ir.builder import in_place_of
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Node
from castiron.ir.index import Index, nonnegative
from castiron.ir.scalar import Apply, Const, Load, Position, Scalar, apply, const, position, rewrite, select

Function = Callable[..., Scalar]


class _NotScalar(Exception):
    """The function does more than compute with its arguments and look things up."""


def _direct(part: Scalar) -> Scalar:
    """Makes a look-up at a plain position a plain load, which needs no check and can be a vector."""
    match part:
        case Apply("cast", (Apply("cast", (Position() as place,), DType.I32),), DType.I64):
            return place
        case Apply("lt", (Position(index), Const(0))) if nonnegative(index):
            return const(False, DType.BOOL)
        case Apply("lt", (Const(number, dtype), Const(0))) if dtype.is_integer and number >= 0:
            return const(False, DType.BOOL)
        case Apply("select", (Const() as known, then, otherwise)):
            return select(known, then, otherwise)
        case Load(node, at):
            return Load(node, tuple(map(_unchecked, at, node.shape)))
    return part


def _unchecked(place: Index | Scalar, size: Index) -> Index | Scalar:
    """A position that is surely in range needs no check."""
    if isinstance(place, Position) and nonnegative(place.index) and nonnegative(size - 1 - place.index):
        return place.index
    return place


def _as_function(ctx: Context, gm: GraphModule, count: int, buffers: Sequence[Any]) -> Function:
    """The graph's first result, given its first `count` arguments as scalars."""
    metas = [ctx.sizes.meta(node.meta["val"]) for node in gm.graph.find_nodes(op="placeholder")[:count]]
    stand_ins = [ctx.builder.add(Map((), meta.dtype, ctx.device, Score(n, meta.dtype))) for n, meta in enumerate(metas)]
    origin, first = ctx.builder.origin, len(ctx.builder.nodes)
    returned = list(flatten(ctx.lowerer.run(gm, [*map(Value, stand_ins, metas), *buffers])))
    ctx.builder.origin, ctx.builder.device = origin, ctx.device
    if not isinstance(returned[0], Value) or returned[0].shape or any(other is not None for other in returned[1:]):
        raise _NotScalar
    bodies: dict[Node, Scalar | None] = {node: node.body for node in stand_ins}

    def opened(part: Scalar) -> Scalar:
        if not isinstance(part, Load) or (body := body_of(part.node)) is None:
            return part
        if part.children:
            raise _NotScalar
        return in_place_of(part, body)

    def body_of(node: Node) -> Scalar | None:
        """None for a node that doesn't depend on the arguments."""
        if node not in bodies:
            depends = node in made and any(body_of(source) is not None for source in node.sources)
            if depends and not isinstance(node, Map):
                raise _NotScalar
            bodies[node] = rewrite(node.body, rule=opened) if depends and isinstance(node, Map) else None
        return bodies[node]

    # A node that an earlier function built may be found again, so those count too.
    made = set(ctx.builder.nodes[min(first, *map(ctx.builder.nodes.index, stand_ins)) :])
    result = opened(returned[0][()])
    ctx.lowerer.forget_checks(node for node in made if body_of(node) is not None)
    return lambda *args: rewrite(with_scores(result, lambda n: args[n].to(metas[n].dtype)), rule=_direct)


def _heads(ctx: Context, tensors: Sequence[Value], scorer: GraphModule, block_mask: Any, *settings: Any) -> Heads:
    scale: Operand = settings[0]
    score_buffers, mask_buffers = (*settings[2:], (), ())[:2]
    if any(0 in tensor.shape for tensor in tensors):
        raise _NotScalar
    modify, mask = _as_function(ctx, scorer, 5, score_buffers), _as_function(ctx, block_mask[-1], 4, mask_buffers)

    def visible(at: At) -> Scalar:
        return mask(*map(position, at)).to(DType.BOOL)

    def score(raw: Scalar, at: At) -> Scalar:
        modified = modify(raw * element(scale, (), raw.dtype), *map(position, at))
        return select(visible(at), modified.to(raw.dtype), raw.dtype.lowest)

    return Heads(ctx, tensors[0], tensors[1], tensors[2], score, visible)


@lowers("higher_order::flex_attention")
def flex_attention(ctx: Context, query: Value, key: Value, value: Value, *rest: Any) -> Any:
    try:
        heads = _heads(ctx, (query, key, value), *rest)
    except _NotScalar:
        return NotImplemented
    sums, row_max, row_sum = heads.forward()
    if not is_used(ctx, 1) and not is_used(ctx, 2):
        return ctx.result(sums.__getitem__), None, None
    logarithm = ctx.result(lambda at: (row_max[*at, 0] + apply("log", row_sum[*at, 0])) / math.log(2), ctx.outs[1])
    return ctx.result(sums.__getitem__), logarithm, ctx.result(lambda at: row_max[*at, 0] / math.log(2), ctx.outs[2])


@lowers("higher_order::flex_attention_backward")
def flex_attention_backward(ctx: Context, *args: Any) -> Any:
    out, logarithms, grad, logarithm_grads, scorer, joint, block_mask, *settings = args[3:]
    try:
        heads = _heads(ctx, args[:3], scorer, block_mask, *settings)
        differentiate = _as_function(ctx, joint, 6, (*settings, ())[2])
    except _NotScalar:
        return NotImplemented
    scale: Operand = settings[0]

    def chain(raw: Scalar, slope: Scalar, at: At) -> Scalar:
        assert heads.visible is not None
        factor = element(scale, (), raw.dtype)
        return select(
            heads.visible(at), differentiate(raw * factor, *map(position, at), slope).to(raw.dtype) * factor, 0
        )

    grads = heads.backward(
        grad or ctx.full(out.shape, 0, out.dtype),
        out,
        lambda at: logarithms[at].to(heads.dtype) * math.log(2),
        chain,
        logarithm_grads and (lambda at: logarithm_grads[at].to(heads.dtype) / math.log(2)),
    )
    return *grads, [None] * len(ctx.fake[3])
