"""Keeps scaled_dot_product_attention whole on a GPU, so that its kernel can be chosen once its mask is understood."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from castiron.compat import attention
from castiron.compat.joint import surely_positive
from castiron.compat.symbolic import has_example, hint, typical
from castiron.frontend.attention_operators import ATTENTION
from castiron.ir.attention import WIDEST_GPU_HEAD
from castiron.ir.layout import same_strides, stride_order
from castiron.ir.target import Target
from castiron.options import Options

Targets = Callable[[str], Target]  # by device


def suits_tensor_cores(targets: Targets, *operands: Tensor) -> bool:
    """Only then is a generated kernel quicker than matmuls that store the scores."""
    first = operands[0]
    is_half = first.dtype in (torch.float16, torch.bfloat16) and all(x.dtype is first.dtype for x in operands)
    is_known = all(has_example(size) and surely_positive(size) for x in operands for size in x.shape)
    return is_half and is_known and first.device.type in ("cpu", "cuda") and targets(str(first.device)).is_simt


def has_narrow_heads(*widths: int) -> bool:
    """A kernel's tiles depend on them, so symbolic ones are specialised."""
    return all(typical(width) <= WIDEST_GPU_HEAD for width in widths) and all(int(width) > 1 for width in widths)


def deferring_attention(options: Options, targets: Targets) -> contextlib.AbstractContextManager[None]:
    def stand_in(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        operands = query, key, value
        if any(x.ndim != 4 for x in operands) or not suits_tensor_cores(targets, *operands):
            return None
        if not 0 <= dropout_p < 1 or (dropout_p and options.eager_random):
            return None
        if attn_mask is not None and (attn_mask.ndim > 4 or attn_mask.device != query.device):
            return None
        eager = attention.eager_result(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        sizes = eager.shape[:3], key.shape[:3], query.shape[0]
        if sizes != (tuple(map(hint, query.shape[:3])), value.shape[:3], key.shape[0]) or not has_narrow_heads(
            key.shape[3], value.shape[3]
        ):
            return None  # one is broadcast
        if hint(query.shape[1]) != hint(key.shape[1]) and int(query.shape[1]) % int(key.shape[1]):
            return None
        pairs = (*query.shape[:3], key.shape[2])
        kept = (
            torch.ops.aten.bernoulli.p(query.new_empty(pairs, dtype=torch.bool), 1 - dropout_p) if dropout_p else None
        )
        out: Tensor = ATTENTION(*operands, attn_mask, kept, dropout_p, is_causal, scale)[0]
        if same_strides(eager.shape, [*map(typical, out.stride())], eager.stride()):
            return out
        order = stride_order(eager.stride())
        return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])

    return attention.standing_in(stand_in)
