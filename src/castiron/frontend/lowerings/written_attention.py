"""Attention that is written out, in training. jit/written_attention.py finds it."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from castiron.frontend.attention_operators import WRITTEN, WRITTEN_BACKWARD
from castiron.frontend.context import Context
from castiron.frontend.heads import Heads
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value
from castiron.ir.attention import MODIFIED, Score
from castiron.ir.attention_gradient import Of
from castiron.ir.builder import in_place_of
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Node
from castiron.ir.index import product, recombine
from castiron.ir.layout import Shape
from castiron.ir.scalar import Load, Scalar, rewrite, select

_DEEPEST = 32  # Maps between a square tensor and those that it is a function of


def _as_function(x: Scalar, arguments: Mapping[Scalar, Scalar]) -> Scalar:
    """With the Maps that lead to these loads written out, and the loads replaced. All else stays in memory."""
    ends = {argument.node for argument in arguments if isinstance(argument, Load)}

    @functools.cache
    def leads_there(node: Node, depth: int = 0) -> bool:
        goes_on = isinstance(node, Map) and depth < _DEEPEST
        return node in ends or (goes_on and any(leads_there(source, depth + 1) for source in node.sources))

    @functools.cache
    def rule(part: Scalar) -> Scalar:
        if not isinstance(part, Load) or part.children:
            return part
        part = Load(part.node, tuple(map(recombine, part.indices)))
        if part in arguments:
            return arguments[part].to(part.dtype)
        is_open = isinstance(part.node, Map) and leads_there(part.node)
        return rewrite(in_place_of(part, part.node.body), rule=rule) if is_open and isinstance(part.node, Map) else part

    return rewrite(x, rule=rule)


def _heads(ctx: Context, query: Value, key: Value, value: Value, products: Value, scores: Value, **more: Any) -> Heads:
    """The matmuls' one batch is taken apart as the softmax has it, which is how masks are broadcast."""
    batch: Shape = (product(scores.shape[:-3]), product(scores.shape[:-2][-1:]))
    key = ctx.map((key.shape[0], key.shape[2], key.shape[1]), lambda at: key[at[0], at[2], at[1]])
    query, key, value, products = (reshaped(ctx, x, (*batch, *x.shape[1:])) for x in (query, key, value, products))
    scores = reshaped(ctx, scores, products.shape)

    def score(raw: Scalar, at: At) -> Scalar:
        return _as_function(scores[at], {products[at]: raw}).to(raw.dtype)

    return Heads(ctx, query, key, value, score, **more)


@lowers(WRITTEN)
def written_attention(ctx: Context, *args: Any) -> list[Value]:
    *operands, softmax, weights, safe = args

    def dropout(power: Scalar, at: At) -> Scalar:
        before, after = (reshaped(ctx, x, heads.pairs)[at] for x in (softmax, weights))
        return _as_function(after, {before: power}).to(power.dtype)

    heads = _heads(ctx, *operands, dropout=dropout)
    out, top, total = (
        reshaped(ctx, x, like.shape) for x, like in zip(heads.forward(0 if safe else math.nan), ctx.outs, strict=True)
    )

    def unless_empty(value: Scalar, at: At) -> Scalar:
        return select(total[at].eq(0), 0, value) if safe else value

    statistics = (lambda at: unless_empty(top[at], at)), (lambda at: unless_empty(1 / total[at], at))
    return [ctx.result(out.__getitem__), *(ctx.result(each, ctx.outs[1]) for each in statistics)]


@lowers(WRITTEN_BACKWARD)
def written_attention_backward(ctx: Context, *args: Any) -> Value:
    *operands, grad, slopes, term = args[:-1]
    of: Of = args[-1]
    heads = _heads(ctx, *operands)

    def formula(at: At) -> Scalar:
        named = zip((operands[3], slopes, operands[4]), (0, 1, MODIFIED), strict=True)
        arguments = {reshaped(ctx, x, heads.pairs)[at]: Score(number, DType.F32) for x, number in named}
        return _as_function(reshaped(ctx, term, heads.pairs)[at], arguments).to(DType.F32)

    result = heads.gradient(of, reshaped(ctx, grad, (*heads.pairs[:2], *grad.shape[1:])), formula)
    result = ctx.cast(result, ctx.out.dtype)
    if of == "key":
        each = result
        result = ctx.map((*each.shape[:2], each.shape[3], each.shape[2]), lambda at: each[*at[:2], at[3], at[2]])
    return reshaped(ctx, result, ctx.out.shape)
