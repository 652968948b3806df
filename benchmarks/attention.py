"""Times attention on a GPU in bfloat16, forward and backward, by its kernels' microseconds.

castiron gets each mask as a dense tensor that the program builds, and keys repeated for each head, as transformers
gives them. cuDNN gets no mask but its own causal one. `generated` is castiron with no library.
"""

import argparse
import functools

import results
import torch
import torch.nn.functional as F
from measure import kernel_seconds
from torch.nn.attention import SDPBackend, sdpa_kernel

from castiron.jit.compile import compile_captured
from castiron.options import Options

# Of a query's position, a key's, and each token's document, which is 0 for padding.
MASKS = {
    "none": lambda i, j, document: (i >= 0) & (j >= 0),
    "causal": lambda i, j, document: j <= i,
    "window of 512": lambda i, j, document: (j <= i) & (j > i - 512),
    "padding": lambda i, j, document: (document != 0)[:, None, None, :] & (i >= 0),
    "four documents": lambda i, j, document: (document[:, None, :, None] == document[:, None, None, :]) & (j <= i),
}
# Batch, heads, heads of keys, positions and the width of a head, then the mask.
CASES = [
    ((4, 32, 8, 2048, 64), "causal"),
    ((2, 32, 8, 4096, 128), "causal"),
    ((1, 8, 4, 3000, 256), "causal"),
    ((64, 12, 12, 197, 64), "none"),
    ((4, 32, 8, 2048, 64), "window of 512"),
    ((4, 32, 8, 2048, 64), "four documents"),
    ((2, 32, 8, 4096, 128), "window of 512"),
    ((32, 12, 12, 512, 64), "padding"),
]
TILE = 64


def mask_of(name, document):
    places = torch.arange(document.shape[1], device=document.device)
    return MASKS[name](places[:, None], places, document)


def attend(q, k, v, document, name):
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask_of(name, document)).transpose(1, 2).flatten(2)


def by_cudnn(q, k, v, document, name):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=name not in ("none", "padding"), enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


def tiles_in(name, document):
    length = document.shape[1]
    mask = mask_of(name, document).expand(len(document), 1, length, length)
    return F.max_pool2d(mask.half(), TILE, ceil_mode=True).float().sum().item()


def contenders(shape, name, device="cuda"):
    """Each one's forward and backward, and the share of cuDNN's tiles that the mask leaves."""
    batch, heads, shared, length, width = shape
    blank = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    qkv = [blank(batch, length, count, width).transpose(1, 2).requires_grad_() for count in (heads, shared, shared)]
    places, grad = torch.arange(length, device=device), blank(batch, length, heads * width)
    ends = torch.linspace(length / 8, length, batch, device=device)[:, None]
    document = (places < ends).long() if name == "padding" else (1 + places * 4 // length).repeat(batch, 1)
    expected = attend(*qkv, document, name)
    expected = expected, *torch.autograd.grad(expected, qkv, grad)
    torch.compiler.reset()
    functions = {"cuDNN": by_cudnn}
    for label, libraries in (("generated", False), ("castiron", True))[: 1 + (name in ("none", "causal"))]:
        backend = functools.partial(compile_captured, options=Options(libraries=libraries))
        functions[label] = torch.compile(attend, backend=backend, dynamic=False)
    runs = {}
    for label, function in functions.items():
        forward = functools.partial(function, *qkv, document, name)
        out = forward()
        runs[label] = forward, functools.partial(torch.autograd.grad, out, qkv, grad, retain_graph=True)
        for found, wanted in zip((out, *runs[label][1]()), expected, strict=True):
            assert label == "cuDNN" or (found - wanted).float().norm() < 0.01 * wanted.float().norm(), (shape, name)
    return runs, tiles_in(name, document) / tiles_in("none" if name in ("none", "padding") else "causal", document)


def timed(runs):
    return {label: [kernel_seconds(run, 5) for run in pair] for label, pair in runs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    results.add_arguments(parser)
    kept = results.Results(parser.parse_args(), "cuda")
    for shape, name in CASES:
        runs, share = contenders(shape, name)
        times = timed(runs)
        figures = (
            f"{label} {forward * 1e6:.0f} / {backward * 1e6:.0f}" for label, (forward, backward) in times.items()
        )
        print(shape, name, f"{share:.0%} of the tiles:", ", ".join(figures), flush=True)
        kept.add({"shape": shape, "mask": name, "share": share, "times": times})


if __name__ == "__main__":
    main()
