"""The operators that stand for attention on a GPU between tracing and lowering, with their meanings in PyTorch.

`attention` is scaled_dot_product_attention before PyTorch has picked a kernel for it. The `written_` ones replace the
last matmuls of attention that is written out. They take its square tensors only for their formulas.
"""

import math
from typing import Any

import torch
from torch import Tensor

from castiron.compat.symbolic import typical

_ATTENTION = "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? kept"
_SETTINGS = "float dropout_p, bool is_causal, float? scale"
_WRITTEN = "Tensor query, Tensor key, Tensor value, Tensor products, Tensor scores"
_LIBRARY = torch.library.Library("castiron", "FRAGMENT")
_LIBRARY.define(f"attention({_ATTENTION}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(
    f"attention_backward({_ATTENTION}, {_SETTINGS}, Tensor grad, Tensor out, Tensor logsumexp, Tensor? rest)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
_LIBRARY.define(f"written_attention({_WRITTEN}, Tensor softmax, Tensor weights, bool safe) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(f"written_attention_backward({_WRITTEN}, Tensor grad, Tensor slopes, Tensor term, str of) -> Tensor")
_OPS = torch.ops.castiron
ATTENTION, BACKWARD = _OPS.attention.default, _OPS.attention_backward.default
WRITTEN, WRITTEN_BACKWARD = _OPS.written_attention.default, _OPS.written_attention_backward.default


def order_of(x: Tensor) -> list[int]:
    """The dimensions from outermost to innermost, with the channels last."""
    return [*sorted(range(3), key=lambda dim: -(typical(x.stride(dim)) or math.inf)), 3]


def _like(x: Tensor, width: Any = None) -> Tensor:
    shape = (*x.shape[:3], x.shape[3] if width is None else width)
    return torch.empty_permuted(shape, order_of(x), dtype=x.dtype, device=x.device)


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    return x.float().repeat_interleave(query.shape[1] // x.shape[1], 1)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    scores = query.float() @ _for_each_head(key, query).mT * scale
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -math.inf)
    return scores if mask is None else scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask


def _attention(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The result, each row's logsumexp, and what rounding took from that. Beside finfo.min, that is all of the sum."""
    query, key, value, mask, kept, dropout_p, is_causal, scale = args
    scores = _scores(query, key, mask, is_causal, query.shape[3] ** -0.5 if scale is None else scale)
    top = scores.amax(-1).nan_to_num(math.nan, math.inf, 0)
    total = (scores - top[..., None]).exp().sum(-1)
    logarithm = total.where(total != 0, 1).log()
    weights = (scores - top[..., None] - logarithm[..., None]).exp()
    weights = weights if kept is None else weights * kept / (1 - dropout_p)
    out = _like(query, value.shape[3]).copy_(weights @ _for_each_head(value, query))
    return out, top + logarithm, top - (top + logarithm) + logarithm


def _attention_backward(*args: Any) -> tuple[Tensor, ...]:
    """The gradients of query, key, value and the scores."""
    query, key, value, mask, kept, dropout_p, is_causal, scale, grad, out, logsumexp, rest = args
    scale, factor = query.shape[3] ** -0.5 if scale is None else scale, 1 if kept is None else kept / (1 - dropout_p)
    exponents = _scores(query, key, mask, is_causal, scale) - logsumexp[..., None]
    weights, grad = (exponents if rest is None else exponents - rest[..., None]).exp(), grad.float()
    slopes = weights * (grad @ _for_each_head(value, query).mT * factor - (grad * out).sum(-1, keepdim=True))
    sums = slopes @ _for_each_head(key, query) * scale, slopes.mT @ query.float() * scale, (weights * factor).mT @ grad
    pairs = zip((query, key, value), sums, strict=True)
    return *(_like(x).copy_(each.unflatten(1, (x.shape[1], -1)).sum(2)) for x, each in pairs), slopes


def _written(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The second matmul, and each row's largest score and the reciprocal of its sum."""
    _, _, value, _, scores, _, weights, safe = args
    top = scores.float().amax(-1, keepdim=True)
    inverse = 1 / (scores - top).exp().sum(-1, keepdim=True)
    if safe:
        top, inverse = (x.masked_fill(top == -math.inf, 0) for x in (top, inverse))
    return weights.bmm(value), top, inverse


def _written_backward(*args: Any) -> Tensor:
    query, key, _, _, _, grad, _, term, of = args
    if of == "bias":
        return term.clone(memory_format=torch.contiguous_format)
    return term.bmm(key.mT) if of == "query" else query.mT.bmm(term) if of == "key" else term.mT.bmm(grad)


def _fake_attention(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return _like(query, value.shape[3]), *(query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2))


def _fake_backward(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *map(_like, (query, key, value)), query.new_empty((*query.shape[:3], key.shape[2]), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.settings = inputs[5:]
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 8
    *operands, out, logsumexp, rest = ctx.saved_tensors
    mask = operands[3]
    rest = rest if mask is not None and mask.is_floating_point() else None
    *grads, slopes = BACKWARD(*operands, *ctx.settings, grad, out, logsumexp, rest)
    return *grads, slopes.sum_to_size(mask.shape).to(mask.dtype) if ctx.needs_input_grad[3] else None, *[None] * 4


for _op, _meaning, _fake in (
    (ATTENTION, _attention, _fake_attention),
    (BACKWARD, _attention_backward, _fake_backward),
    (WRITTEN, _written, _written),
    (WRITTEN_BACKWARD, _written_backward, _written_backward),
):
    _LIBRARY.impl(_op, _meaning, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_LIBRARY)
torch.library.register_autograd(ATTENTION, _differentiate, setup_context=_save, lib=_LIBRARY)
