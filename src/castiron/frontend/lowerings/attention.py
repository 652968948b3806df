"""Scaled dot-product attention in all of PyTorch's variants, forward and backward."""

import math
import operator
from dataclasses import replace
from typing import Any

from castiron.compat.operators import argument_names
from castiron.frontend.attention_operators import ATTENTION, BACKWARD
from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.heads import Heads
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Meta, Operand, Value, element
from castiron.ir.attention import WIDEST_GPU_HEAD, AttentionCandidates
from castiron.ir.dtype import DType
from castiron.ir.index import estimate
from castiron.ir.layout import axes
from castiron.ir.scalar import Load, Scalar, apply, const, guard, holds, position, select

_DECODING = 16  # queries
FEW_KEYS = 256  # up to which the generated kernels are as fast as cuDNN's on Hopper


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
    kept: Value | None = given.get("kept")
    if (
        (given.get("dropout_p") and not kept)
        or given.get("return_debug_mask")
        or 0 in query.shape + key.shape + value.shape
    ):
        return None
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[1] != value.shape[1]:
        return None
    ctx.require_shape(value.shape[:3], key.shape[:3])
    mask: Value | None = given.get("attn_mask") or given.get("attn_bias")
    scale = _scale(given)

    # FlashAttention alone lines the last query up with the last key, and not the first with the first.
    diagonal = key.shape[2] - query.shape[2] if "flash" in ctx.name and "for_cpu" not in ctx.name else 0

    def score(raw: Scalar, at: At) -> Scalar:
        value = raw * scale
        if mask is not None:
            each = mask.at(at)
            value = select(each, value, -math.inf) if mask.dtype is DType.BOOL else value + each.to(raw.dtype)
        return select(holds(at[2] + diagonal - at[3]), value, -math.inf) if given.get("is_causal") else value

    def dropout(weight: Scalar, at: At) -> Scalar:
        return weight if kept is None else select(kept.at(at), weight * (1 / (1 - given["dropout_p"])), 0)

    return Heads(ctx, query, key, value, score, dropout)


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
    is_slower = "cudnn" in ctx.name and estimate(heads.pairs[3]) > FEW_KEYS
    return f"cuDNN is faster over more than {FEW_KEYS} keys" if is_slower else None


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
    label = " ".join([heads.query.dtype.label, kind, *tensors, *["causal"] * bool(given.get("is_causal"))])
    out, library, generated = ctx.out, *(way.node for way in ways.values())
    body = Load(ways[default].node, axes(out.shape))
    return Value(
        ctx.builder.add(AttentionCandidates(out.shape, out.dtype, ctx.device, body, library, generated, default, label))
    )


def _logsumexp(row_max: Value, row_sum: Value, at: At) -> Scalar:
    total = row_sum[*at, 0]
    return select(total.eq(0), 0, row_max[*at, 0] + apply("log", total))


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
        """Some variants pad the logsumexp, or give it a fourth dimension."""
        value = _logsumexp(row_max, row_sum, at[:3])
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
    return [*_gradients(heads, given, grad)[:3], None][: len(ctx.outs)]


def _gradients(heads: Heads, given: dict[str, Any], grad: Value) -> list[Value]:
    ctx, logarithms, rest, scale = heads.ctx, given["logsumexp"], given.get("rest"), _scale(given)

    def exponent(score: Scalar, at: At) -> Scalar:
        shift = logarithms[*at[:3], *[0] * (logarithms.ndim - 3)].to(heads.dtype)
        if ctx.op is not BACKWARD:  # some of PyTorch's kernels give -inf for a row that sees nothing
            shift = select(shift.eq(-math.inf), 0, shift)
        return score - shift if rest is None else score - shift - rest[at[:3]]

    queries, keys, *others = heads.backward(grad, given["out"], exponent)
    return [ctx.map(x.shape, lambda at: x[at] * scale) for x in (queries, keys)] + others  # noqa: B023


@lowers(ATTENTION)
def generated_attention(ctx: Context, *args: Any) -> list[Value]:
    heads = _heads(ctx, _named(ctx))
    assert heads is not None
    sums, row_max, row_sum = heads.forward()

    def rest(at: At) -> Scalar:
        total = row_sum[*at, 0]
        return select(total.eq(0), 0, row_max[*at, 0] - _logsumexp(row_max, row_sum, at) + apply("log", total))

    statistics = (lambda at: _logsumexp(row_max, row_sum, at)), rest
    return [ctx.result(sums.__getitem__), *(ctx.result(each, ctx.outs[1]) for each in statistics)]


@lowers(BACKWARD)
def generated_attention_backward(ctx: Context, *args: Any) -> list[Value]:
    heads = _heads(ctx, given := _named(ctx))
    assert heads is not None
    return _gradients(heads, given, given["grad"])
