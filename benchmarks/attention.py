"""Times the generated attention kernel against PyTorch's, forward only, in microseconds on the GPU."""

import functools

import torch
import torch.nn.functional as F
from compare import kernel_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

from castiron.jit.compile import compile_captured
from castiron.options import Options

# Batch, heads, positions, the width of a head, and whether it is causal.
SHAPES = [(16, 12, 256, 64, False), (8, 12, 1024, 64, True), (1, 32, 2048, 128, True)]


def attend(projected, causal):
    q, k, v = projected.permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def by_pytorch(backend, *args):
    with sdpa_kernel(backend):
        return attend(*args)


def contenders(shape, device="cuda"):
    batch, heads, length, width, causal = shape
    args = torch.randn(batch, length, 3, heads, width, device=device, dtype=torch.bfloat16), causal
    generated = functools.partial(compile_captured, options=Options(libraries=False))
    runs = {
        "castiron": functools.partial(torch.compile(attend, backend=generated, dynamic=False), *args),
        "cuDNN": functools.partial(by_pytorch, SDPBackend.CUDNN_ATTENTION, *args),
        "FlashAttention 2": functools.partial(by_pytorch, SDPBackend.FLASH_ATTENTION, *args),
    }
    torch.testing.assert_close(runs["castiron"](), attend(*args), rtol=0.02, atol=0.02)
    return runs


def show(shape, runs):
    for run in runs.values():
        run()
    print(shape, ", ".join(f"{name} {kernel_seconds(run, 20) * 1e6:.1f}" for name, run in runs.items()), flush=True)


if __name__ == "__main__":
    for each in SHAPES:
        show(each, contenders(each))
