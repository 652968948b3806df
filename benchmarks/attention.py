"""Times the generated attention kernel against PyTorch's, forward only, in microseconds on the GPU."""

import argparse
import functools

import results
import torch
import torch.nn.functional as F
from measure import kernel_seconds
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    kept = results.Results(parser.parse_args(), "cuda")
    for shape in SHAPES:
        runs = contenders(shape)
        for run in runs.values():
            run()
        times = {name: kernel_seconds(run, 20) for name, run in runs.items()}
        print(shape, ", ".join(f"{name} {time * 1e6:.1f}" for name, time in times.items()), flush=True)
        kept.add({"shape": shape[:4], "causal": shape[4], "times": times})


if __name__ == "__main__":
    main()
