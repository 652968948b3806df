"""Decompositions of the fused inference operators of nn.MultiheadAttention and nn.TransformerEncoderLayer.

They are applied while AOTAutograd traces, and not by a lowering, because their parts need guards on sizes.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDING = 1  # PyTorch's number for a mask of [batch, key]


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Whatever its dtype, the mask hides a key wherever it isn't zero."""
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_weights else weights


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_gain: Tensor,
    first_shift: Tensor,
    second_gain: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(y: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return multi_head_attention(y, y, y, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        # On a GPU, eager's GELU is that of cuBLASLt.
        up = F.linear(y, up_weight, up_bias)
        active = F.gelu(up, approximate="tanh" if y.is_cuda else "none") if use_gelu else up.relu()
        return F.linear(active, down_weight, down_bias)

    for block, gain, shift in ((attend, first_gain, first_shift), (feed_forward, second_gain, second_shift)):
        if norm_first:
            x = x + block(F.layer_norm(x, [width], gain, shift, eps))
        else:
            x = F.layer_norm(x + block(x), [width], gain, shift, eps)
    return x


LAYERS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten._native_multi_head_attention.default: multi_head_attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
