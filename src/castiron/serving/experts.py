"""The mixture of experts of gpt-oss as one operator, on weights that stay in MXFP4."""

import torch
from torch import Tensor

from castiron.ir.grouped import BLOCK

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def mxfp4_experts(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """For each token, the weighted sum of its experts' gated feed-forward networks.

    `x` is [tokens, hidden]. `experts` (integers) and `weights` are [tokens, top]. The rest are as in a gpt-oss
    checkpoint: blocks are uint8 [expert, column, K / 32, 16], scales are uint8 [expert, column, K / 32], and
    biases are [expert, column]. castiron compiles it to its own kernels. Anywhere else, and wherever a gradient is
    needed, it is `reference`.
    """
    tensors = x, experts, weights, gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return reference(*tensors, alpha, limit)
    return torch.ops.castiron.mxfp4_experts(*tensors, alpha, limit)


def decode(blocks: Tensor, scales: Tensor) -> Tensor:
    """Float32 weights of the shape [..., K]."""
    values = torch.tensor([*_MAGNITUDES, *(-value for value in _MAGNITUDES)], device=blocks.device, dtype=torch.float32)
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2)
    return (values[codes.int()] * (scales.int() << 23).view(torch.float32).unsqueeze(-1)).flatten(-2)


def reference(
    x: Tensor,
    experts: Tensor,
    weights: Tensor,
    gate_up_blocks: Tensor,
    gate_up_scales: Tensor,
    gate_up_bias: Tensor,
    down_blocks: Tensor,
    down_scales: Tensor,
    down_bias: Tensor,
    alpha: float,
    limit: float,
) -> Tensor:
    """What the operator means, in plain PyTorch. It decodes one expert at a time."""
    _check(x, experts, weights, gate_up_blocks, gate_up_scales, gate_up_bias, down_blocks, down_scales, down_bias)
    shares = x.new_zeros(*experts.shape, x.shape[1])
    with torch.autocast(x.device.type, enabled=False):
        for expert in experts.unique().tolist():
            if not 0 <= expert < len(down_blocks):
                raise RuntimeError(f"a token's expert is out of range: {expert}, and there are {len(down_blocks)}")
            token, place = torch.where(experts == expert)
            sums = x[token].float() @ decode(gate_up_blocks[expert], gate_up_scales[expert]).T
            sums = sums + gate_up_bias[expert].float()
            gate, up = sums[:, ::2].clamp(max=limit), sums[:, 1::2].clamp(-limit, limit)
            hidden = (gate * torch.sigmoid(alpha * gate) * (up + 1)).to(x.dtype)
            sums = hidden.float() @ decode(down_blocks[expert], down_scales[expert]).T + down_bias[expert].float()
            shares[token, place] = (sums * weights[token, place, None].float()).to(x.dtype)
        return shares.float().sum(1).to(x.dtype)


def _check(x: Tensor, experts: Tensor, weights: Tensor, *parameters: Tensor) -> None:
    if x.dim() != 2 or experts.dim() != 2 or parameters[3].dim() != 4:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in (x, experts, parameters[3]))
        raise ValueError(f"mxfp4_experts needs x, experts and down_blocks of 2, 2 and 4 dimensions, and got {shapes}.")
    # Taking these as numbers makes a compile specific to them. Only the number of tokens may vary.
    top, count, hidden, inner = map(int, (experts.shape[1], *parameters[3].shape[:2], parameters[3].shape[2] * BLOCK))
    if hidden % BLOCK or 0 in (count, hidden, inner):
        raise ValueError(
            f"mxfp4_experts needs at least one expert, and sizes that are positive multiples of {BLOCK}. "
            f"down_blocks has {count} experts of {hidden} by {inner}."
        )
    tokens = x.shape[0]
    wanted: dict[str, tuple[tuple[int, ...], tuple[torch.dtype, ...]]] = {
        "x": ((tokens, hidden), _FLOATS),
        "experts": ((tokens, top), (torch.int64, torch.int32)),
        "weights": ((tokens, top), _FLOATS),
    }
    for name, columns, k in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        wanted[f"{name}_blocks"] = (count, columns, k // BLOCK, BLOCK // 2), (torch.uint8,)
        wanted[f"{name}_scales"] = (count, columns, k // BLOCK), (torch.uint8,)
        wanted[f"{name}_bias"] = (count, columns), _FLOATS
    for (name, (shape, dtypes)), tensor in zip(wanted.items(), (x, experts, weights, *parameters), strict=True):
        if tensor.dtype not in dtypes:
            raise TypeError(f"mxfp4_experts needs {name} to be {' or '.join(map(str, dtypes))}, not {tensor.dtype}.")
        if tensor.shape != shape:
            raise ValueError(f"mxfp4_experts needs {name} to have the shape {list(shape)}, not {list(tensor.shape)}.")
        if tensor.device != x.device:
            raise ValueError(f"mxfp4_experts has x on {x.device}, but {name} on {tensor.device}.")


def _fake(x: Tensor, *arguments: Tensor) -> Tensor:
    _check(x, *arguments[:8])
    return x.new_empty(x.shape)


torch.library.custom_op("castiron::mxfp4_experts", reference, mutates_args=()).register_fake(_fake)
