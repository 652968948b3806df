"""Scaled dot-product attention in all of PyTorch's variants, forward and backward."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from castiron.compat.operators import argument_names
from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Meta, Operand, Value, element
from castiron.ir.attention import WIDEST_GPU_HEAD, Attention, AttentionCandidates, Score, mentions
from castiron.ir.dtype import DType
from castiron.ir.index import Index, estimate
from castiron.ir.layout import Shape, axes, dense_strides, stride_order
from castiron.ir.scalar import Load, Scalar, apply, const, guard, holds, position, select

_SHORT = 128  # keys; with so few, finding the masked ones costs more than skipping them saves
_DECODING = 16  # queries
_FEW_KEYS = 256


@dataclass(frozen=True)
class Heads:
    """One attention. Tensors are [batch, head, position, channel], and pairs are at [batch, head, query, key]."""

    ctx: Context
    query: Value
    key: Value
    value: Value
    score: Callable[[Scalar, At], Scalar]  # from a query times a key
    visible: Callable[[At], Scalar] | None = None  # false only where the score is -inf
    diagonal: Index | None = None  # a query sees the keys up to its own position plus this

    @property
    def pairs(self) -> Shape:
        return (*self.query.shape[:3], self.key.shape[2])

    @property
    def group(self) -> Index:
        """How many query heads share one key head (grouped-query attention)."""
        return self.query.shape[1] // self.key.shape[1]

    @property
    def dtype(self) -> DType:
        return self.query.dtype.widened

    def _range(self, at: At, dim: int) -> tuple[Scalar, Scalar]:
        """The range along `dim` in which pairs may be unmasked."""
        size, other, visible = self.pairs[dim], at[5 - dim], self.visible
        start, stop = position(0), position(size)
        if self.diagonal is not None:
            start, stop = (
                (start, position(other + self.diagonal + 1)) if dim == 3 else (position(other - self.diagonal), stop)
            )
        if visible is None or estimate(size) <= _SHORT:
            return start, stop
        everywhere = axes(self.pairs)
        varies = [mentions(axis, visible(everywhere)) for axis in everywhere]
        if not varies[dim] or varies[1]:  # a mask for each head is as large as the scores
            return start, stop
        shape = [extent if moves else 1 for extent, moves in zip(self.pairs, varies, strict=True)]
        first = self.ctx.reduce("min", shape, [dim], lambda p: select(visible(p), position(p[dim]), position(size)))
        last = self.ctx.reduce("max", shape, [dim], lambda p: select(visible(p), position(p[dim] + 1), 0))
        return apply("max", start, first.at(at)), apply("min", stop, last.at(at))

    def _sums(
        self,
        along: int,
        factors: list[tuple[Value, Value]],
        values: Value,
        weight: Callable[[At], Scalar],
        softmax: bool,
    ) -> Attention:
        """Weighted `values`, summed over the queries (2) or the keys (3).

        Each factor is a tensor like the queries and one like the keys, and their product is a Score.
        """
        width, head_dims = values.shape[3], tuple(like_query.shape[3] for like_query, _ in factors)
        shape = (self.pairs[0], self.key.shape[1], self.group, self.pairs[5 - along], width)
        batch, head, member, own, _, other, channel, *ks = axes((*shape, self.pairs[along], width, *head_dims))
        at = (batch, head * self.group + member, *((own, other) if along == 3 else (other, own)))
        queries = tuple(x.at((*at[:3], k)) for (x, _), k in zip(factors, ks, strict=True))
        keys = tuple(x.at((batch, head, at[3], k)) for (_, x), k in zip(factors, ks, strict=True))
        value = values.at((batch, head if along == 3 else at[1], other, channel))
        scalars = (*((queries, keys) if along == 3 else (keys, queries)), value, weight(at), *self._range(at, along))
        return Attention(shape, self.dtype, self.ctx.device, self.pairs[along], width, head_dims, *scalars, softmax)

    def _by_heads(self, node: Attention) -> Value:
        """As [batch, head, position, channel]."""
        node, shape = self.ctx.builder.add(node), node.shape
        heads_inside = stride_order(self.ctx.out.strides)[-2] == 1
        self.ctx.builder.layouts[node] = dense_strides(shape, (0, 3, 1, 2, 4) if heads_inside else None)
        result = (*self.pairs[:2], *shape[3:])
        return self.ctx.map(result, lambda at: Value(node)[at[0], at[1] // self.group, at[1] % self.group, *at[2:]])

    def forward(self) -> tuple[Value, ...]:
        """The weighted values, then each row's largest score and its sum of exp(score - largest), as one channel."""

        def score(at: At) -> Scalar:
            return self.score(Score(0, self.dtype), at)

        node = self._sums(3, [(self.query, self.key)], self.value, score, True)
        return tuple(map(self._by_heads, (node, *node.statistics)))

    def backward(
        self,
        grad: Value,
        out: Value,
        logarithm: Callable[[At], Scalar],
        chain: Callable[[Scalar, Scalar, At], Scalar],
        logarithm_grad: Callable[[At], Scalar] | None = None,
    ) -> tuple[Value, Value, Value]:
        """The gradients of query, key and value. `chain` takes a score's gradient to that of its product."""
        ctx, raw = self.ctx, Score(0, self.dtype)
        level = ctx.reduce("add", out.shape, [3], lambda at: grad.wide(at) * out.wide(at), keep=False)

        def weight(at: At) -> Scalar:
            shift = logarithm(at[:3])
            return apply("exp", self.score(raw, at) - select(shift.eq(self.dtype.lowest), 0, shift))

        def slope(at: At) -> Scalar:
            mean = level[at[:3]] if logarithm_grad is None else level[at[:3]] - logarithm_grad(at[:3])
            return chain(raw, weight(at) * (Score(1, self.dtype) - mean), at)

        def shared(each: Value, like: Value) -> Value:
            def term(at: At, copy: At) -> Scalar:
                return each[at[0] + copy[0], at[1] * self.group + copy[1], *at[2:]]

            copies = (each.shape[0] - like.shape[0] + 1, self.group)  # its batch is the queries', or 1
            return Value(ctx.builder.reduce("add", like.shape, copies, term))

        factors = [(self.query, self.key), (grad, self.value)]
        return (
            self._by_heads(self._sums(3, factors, self.key, slope, False)),
            shared(self._by_heads(self._sums(2, factors, self.query, slope, False)), self.key),
            shared(self._by_heads(self._sums(2, factors[:1], grad, weight, False)), self.value),
        )


def is_used(ctx: Context, result: int) -> bool:
    return any(
        user.target is not operator.getitem or (user.args[1] == result and user.users) for user in ctx.node.users
    )


def _named(ctx: Context) -> dict[str, Any]:
    """The arguments by their names in the schema. Those left at their defaults are missing."""
    args, kwargs = ctx.local_arguments
    return dict(zip(argument_names(ctx.op), args, strict=False)) | kwargs


def _scale(given: dict[str, Any]) -> Scalar:
    query: Value = given["query"]
    scale: Operand | None = given.get("scale")
    if scale is None and isinstance(query.shape[3], int):
        scale = query.shape[3] ** -0.5
    if scale is None:
        return 1 / apply("sqrt", position(query.shape[3]).to(query.dtype.widened))
    return element(scale, (), query.dtype.widened)


def _heads(ctx: Context, given: dict[str, Any]) -> Heads | None:
    """None for cases that only PyTorch's kernels support."""
    query, key, value = (given[name] for name in ("query", "key", "value"))
    if given.get("dropout_p") or given.get("return_debug_mask") or 0 in query.shape + key.shape + value.shape:
        return None
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[1] != value.shape[1]:
        return None
    ctx.require_shape(value.shape[:3], key.shape[:3])
    mask: Value | None = given.get("attn_mask") or given.get("attn_bias")
    scale = _scale(given)

    def score(raw: Scalar, at: At) -> Scalar:
        return raw * scale if mask is None else raw * scale + mask.at(at).to(raw.dtype)

    def visible(at: At) -> Scalar:
        assert mask is not None
        return mask.wide(at).ne(mask.dtype.lowest)

    # FlashAttention alone lines the last query up with the last key, and not the first with the first.
    from_the_end = "flash" in ctx.name and "for_cpu" not in ctx.name
    diagonal = (key.shape[2] - query.shape[2] if from_the_end else 0) if given.get("is_causal") else None
    return Heads(ctx, query, key, value, score, visible if mask else None, diagonal)


def _leave_to_pytorch(ctx: Context) -> Any:
    if ctx.device == "cpu" or not ctx.options.libraries:
        return NotImplemented
    return call_eager(ctx, ctx.args, ctx.kwargs, "library")


def _fits_registers(heads: Heads) -> bool:
    return all(isinstance(x.shape[3], int) and x.shape[3] <= WIDEST_GPU_HEAD for x in (heads.key, heads.value))


def _against_generating(ctx: Context, heads: Heads) -> str | None:
    """Why the vendor's kernel is the better one on a GPU, if it is."""
    widths = [x.shape[3] for x in (heads.key, heads.value)]
    if not _fits_registers(heads):
        return "a thread block can't keep such heads in registers"
    if is_used(ctx, 1):
        return "its backward needs results that only it gives"
    if estimate(heads.pairs[2]) <= _DECODING:
        return None
    # On Hopper the generated kernel was measured to beat FlashAttention 2, and to match cuDNN over few keys.
    is_hopper = ctx.target.capability // 10 == 9
    if not is_hopper or heads.query.dtype.size != 2 or max(map(estimate, widths)) > 128:
        return "the generated one isn't measured for this GPU, dtype and width"
    is_slower = "cudnn" in ctx.name and estimate(heads.pairs[3]) > _FEW_KEYS
    return f"cuDNN is faster over more than {_FEW_KEYS} keys" if is_slower else None


def _vendor_is_faster(ctx: Context, heads: Heads) -> bool:
    if ctx.device == "cpu" or not ctx.options.libraries:
        return False
    reason = _against_generating(ctx, heads)
    why = f"library: {reason}" if reason else "generated: at these sizes it is as fast as the library, and it fuses"
    ctx.builder.origin = ctx.builder.origin and replace(ctx.builder.origin, why=why)
    return reason is not None


def _is_tuned(ctx: Context, heads: Heads, given: dict[str, Any]) -> bool:
    """Whether autotuning or a choices file may pick between the generated kernel and the library's."""
    options, shapes = ctx.options, (x.shape for x in given.values() if isinstance(x, Value))
    if ctx.device == "cpu" or not options.libraries or not (options.mode.startswith("max-autotune") or options.choices):
        return False
    is_static = all(isinstance(size, int) for shape in shapes for size in shape)
    return is_static and _fits_registers(heads) and not any(is_used(ctx, n) for n in range(1, len(ctx.outs)))


def _both_ways(ctx: Context, heads: Heads, given: dict[str, Any]) -> Value:
    default = "library" if _vendor_is_faster(ctx, heads) else "generated"
    call = call_eager(ctx, ctx.args, ctx.kwargs, "library", pure=True)  # it has no dropout, so it may be dropped
    ways = {"library": call[0], "generated": ctx.result(heads.forward()[0].__getitem__)}
    # The label is part of the format of pinned choices.
    tensors = (f"{name}={'x'.join(map(str, x.shape))}" for name, x in given.items() if isinstance(x, Value))
    kind = ctx.name.partition("_product_")[2].partition(".")[0]
    label = " ".join([heads.query.dtype.label, kind, *tensors, *["causal"] * (heads.diagonal is not None)])
    out, library, generated = ctx.out, *(way.node for way in ways.values())
    body = Load(ways[default].node, axes(out.shape))
    return Value(
        ctx.builder.add(AttentionCandidates(out.shape, out.dtype, ctx.device, body, library, generated, default, label))
    )


_VARIANTS = [
    f"_scaled_dot_product_{name}"
    for name in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
]


@lowers(*(f"{variant}.default" for variant in _VARIANTS))
def attention(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    given = _named(ctx)
    if len({given[name].dtype for name in ("query", "key", "value")}) > 1 or not given["query"].dtype.is_float:
        raise InvalidArguments
    heads = _heads(ctx, given)
    if heads is not None and _is_tuned(ctx, heads, given):
        return [_both_ways(ctx, heads, given), *[None] * (len(ctx.outs) - 1)]
    if heads is None or _vendor_is_faster(ctx, heads):
        return _leave_to_pytorch(ctx)
    sums, row_max, row_sum = heads.forward()

    def logarithm(at: At) -> Scalar:
        """The logsumexp. Some variants pad it, or give it a fourth dimension."""
        total = row_sum[*at[:3], 0]
        value = select(total.eq(0), 0, row_max[*at[:3], 0] + apply("log", total))
        return guard(holds(heads.pairs[2] - 1 - at[2]), value, const(0, value.dtype))

    results: list[Any] = [ctx.result(sums.__getitem__)]
    for number, out in enumerate(ctx.outs[1:], 1):
        if not isinstance(out, Meta) or not is_used(ctx, number):
            results.append(None)
        else:  # the others hold the state of a dropout that didn't happen
            results.append(ctx.result(logarithm, out) if number == 1 else ctx.full(out.shape, 0, DType.I64))
    return results


@lowers(*(f"{variant}_backward.default" for variant in _VARIANTS))
def attention_backward(ctx: Context, grad: Value, *args: Any, **kwargs: Any) -> Any:
    given = _named(ctx)
    heads = _heads(ctx, given)
    if heads is None or (ctx.device != "cpu" and ctx.options.libraries) or any(given.get("grad_input_mask", ())[3:]):
        return _leave_to_pytorch(ctx)
    logarithms, scale = given["logsumexp"], _scale(given)

    def logarithm(at: At) -> Scalar:
        return logarithms[*at, *[0] * (logarithms.ndim - 3)].to(heads.dtype)

    grads = heads.backward(grad, given["out"], logarithm, lambda raw, slope, at: slope * scale)
    return [*grads, None][: len(ctx.outs)]
