"""flex_attention. Its score and mask functions become the scalar expressions of an Attention.

As in eager, the mask function decides what is seen. The keys that can be skipped are found from it, and not from the
block mask's lists.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from castiron.frontend.context import Context
from castiron.frontend.heads import Heads
from castiron.frontend.lowerings.attention import is_used
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Operand, Value, element, flatten
from castiron.ir.attention import MODIFIED, Score, with_scores
from castiron.ir.builder import in_place_of
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Node
from castiron.ir.scalar import Load, Scalar, apply, position, rewrite, select

Function = Callable[..., Scalar]


class _NotScalar(Exception):
    """The function does more than compute with its arguments and look things up."""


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
    return lambda *args: with_scores(result, {n: x.to(metas[n].dtype) for n, x in enumerate(args)})


def _heads(ctx: Context, tensors: Sequence[Value], scorer: GraphModule, block_mask: Any, *settings: Any) -> Heads:
    scale: Operand = settings[0]
    score_buffers, mask_buffers = (*settings[2:], (), ())[:2]
    if any(0 in tensor.shape for tensor in tensors):
        raise _NotScalar
    modify, mask = _as_function(ctx, scorer, 5, score_buffers), _as_function(ctx, block_mask[-1], 4, mask_buffers)

    def score(raw: Scalar, at: At) -> Scalar:
        modified = modify(raw * element(scale, (), raw.dtype), *map(position, at))
        return select(mask(*map(position, at)).to(DType.BOOL), modified.to(raw.dtype), raw.dtype.lowest)

    return Heads(ctx, tensors[0], tensors[1], tensors[2], score)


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

    def chain(slope: Scalar, at: At) -> Scalar:
        raw, factor = Score(0, slope.dtype), element(scale, (), slope.dtype)
        changed = differentiate(raw * factor, *map(position, at), slope).to(raw.dtype) * factor
        return select(Score(MODIFIED, raw.dtype).eq(-math.inf), 0, changed)

    def exponent(score: Scalar, at: At) -> Scalar:
        shift = logarithms[at[:3]].to(heads.dtype) * math.log(2)
        return score - select(shift.eq(-math.inf), 0, shift)

    grads = heads.backward(
        grad or ctx.full(out.shape, 0, out.dtype),
        out,
        exponent,
        chain,
        logarithm_grads and (lambda at: logarithm_grads[at].to(heads.dtype) / math.log(2)),
    )
    return *grads[:3], [None] * len(ctx.fake[3])
