"""Random MXFP4 experts, and tokens for them."""

import torch


def layer(count=4, hidden=96, inner=160, dtype=torch.bfloat16):
    def matrices(columns, depth):
        blocks = torch.randint(0, 256, (count, columns, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 127, blocks.shape[:3], dtype=torch.uint8)
        return blocks, scales, torch.randn(count, columns).to(dtype)

    return *matrices(2 * inner, hidden), *matrices(hidden, inner)


def tokens(number, count=4, top=2, hidden=96, dtype=torch.bfloat16):
    logits, experts = torch.randn(number, count).topk(top)
    return torch.randn(number, hidden).to(dtype), experts, logits.softmax(1).to(dtype)
