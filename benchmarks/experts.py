#!/usr/bin/env python3
"""MXFP4 experts under castiron, beside bfloat16 `_grouped_mm` under Inductor, at the sizes of gpt-oss-20b.

    python benchmarks/experts.py [--tokens 1,16,4096] [--device cpu]

It starts from the router's choices, and times everything after them, in a chain of layers whose weights are too many
to stay in the cache. On a GPU each contender's chain is one CUDA graph. castiron compiles once for all counts of tokens
above one, and Inductor for each. The share of copy bandwidth counts the codes and scales of the experts that were
chosen, against the bytes that a large copy reads and writes in a second. Errors are from the operator's reference.
"""

import argparse
import functools
import statistics
import time
import types

import results
import torch
from torch.nn.functional import grouped_mm

import castiron
import castiron.jit.backend
from castiron.serving.experts import decode
from castiron.serving.gpt_oss import column_major

EXPERTS, TOP, WIDTH = 32, 4, 2880
EXPERT_BYTES = 3 * WIDTH * WIDTH * 17 // 32


def random_matrices(columns, device):
    """Blocks, scales and biases, laid out as `load_gpt_oss` leaves them."""
    blocks = torch.randint(0, 256, (EXPERTS, columns, WIDTH // 32, 16), dtype=torch.uint8, device=device)
    scales = torch.randint(118, 122, blocks.shape[:3], dtype=torch.uint8, device=device)
    return blocks, column_major(scales), torch.randn(EXPERTS, columns, dtype=torch.bfloat16, device=device) / 8


def widened(blocks, scales):
    """As [expert, depth, column], with the depth along memory."""
    return torch.stack([decode(*pair).bfloat16() for pair in zip(blocks, scales, strict=True)]).mT


def bfloat16_experts(x, experts, weights, gate_up, gate_up_bias, down, down_bias):
    chosen, order = experts.flatten().sort()
    ends = (chosen[:, None] <= torch.arange(EXPERTS, device=x.device)).sum(0, dtype=torch.int32)
    sums = grouped_mm(x[order // TOP], gate_up, offs=ends) + gate_up_bias[chosen]
    gate, up = sums[:, ::2].clamp(max=7), sums[:, 1::2].clamp(-7, 7)
    shares = grouped_mm(gate * torch.sigmoid(1.702 * gate) * (up + 1), down, offs=ends)
    place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device)).view(-1, TOP)
    return ((shares[place] + down_bias[experts]) * weights[..., None]).sum(1)


def chain(function, x, choices, layers):
    for number, (experts, weights) in enumerate(choices):
        x = function(x, experts, weights, *layers[number % len(layers)])
    return x


def captured(run):
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return graph.replay


def stopwatch(run, device, calls=4):
    """A function that gives the seconds that `run` takes."""

    def on_cpu():
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    def on_gpu():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()
        start.record()
        for _ in range(calls):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    for _ in range(1 if device == "cpu" else 4):
        run()
    return on_cpu if device == "cpu" else on_gpu


def random_tokens(count, device):
    """The tokens, and each layer's choices for them."""
    layers = 1 if device == "cpu" else 24 if count <= 16 else 4
    best = [torch.randn(count, EXPERTS, device=device).topk(TOP) for _ in range(layers)]
    return torch.randn(count, WIDTH, device=device).bfloat16(), [
        (x.indices, x.values.softmax(1).bfloat16()) for x in best
    ]


def medians(stopwatches, rounds):
    """The contenders take turns, so that they share the GPU's clock and temperature."""
    return [
        statistics.median(times) for times in zip(*([x() for x in stopwatches] for _ in range(rounds)), strict=True)
    ]


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


@torch.no_grad()
def layer(counts, device, kept):
    gpu = device == "cuda"
    packed = [(*random_matrices(2 * WIDTH, device), *random_matrices(WIDTH, device)) for _ in range(4 if gpu else 1)]
    plain = [(widened(*x[:2]), x[2], widened(*x[3:5]), x[5]) for x in packed]
    source, copy = (torch.ones(1 << (30 if gpu else 28), dtype=torch.uint8, device=device) for _ in range(2))
    copying = stopwatch(lambda: copy.copy_(source), device)  # in a CUDA graph, a copy is far slower
    ours = torch.compile(chain, backend="castiron", dynamic=True, options={"mode": "reduce-overhead", "strict": True})
    print("tokens experts  castiron  inductor  speed-up  copy GB/s  share of it  errors")
    for count in counts:
        theirs = types.FunctionType(bfloat16_experts.__code__.replace(), globals())  # compiled anew for each count
        x, choices = random_tokens(count, device)
        runs = [
            functools.partial(ours, castiron.mxfp4_experts, x, choices, packed),
            functools.partial(chain, torch.compile(theirs, dynamic=False), x, choices, plain),
        ]
        want = chain(castiron.mxfp4_experts, x, choices[:1], packed)
        errors = [error(run.func(run.args[0], x, choices[:1], run.args[3]), want) for run in runs]
        stopwatches = [stopwatch(runs[0], device), stopwatch(captured(runs[1]) if gpu else runs[1], device)]
        copied, *chains = medians([copying, *stopwatches], 9 if gpu else 3)
        mine, peer = (seconds / len(choices) for seconds in chains)
        bandwidth, touched = 2 * source.nbytes / copied, statistics.mean(len(chosen.unique()) for chosen, _ in choices)
        share = touched * EXPERT_BYTES / mine / bandwidth
        print(
            f"{count:6} {touched:7.1f} {mine * 1e6:7.1f}us {peer * 1e6:7.1f}us {peer / mine:8.2f}x "
            f"{bandwidth / 1e9:10.0f} {share:12.0%}  {errors[0]:.1e} {errors[1]:.1e}",
            flush=True,
        )
        row = {"tokens": count, "experts": touched, "castiron": mine, "inductor": peer}
        kept.add(row | {"speedup": peer / mine, "copy_share": share, "errors": errors})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--tokens", default="1,2,4,8,16,64,512,4096")
    results.add_arguments(parser)
    args = parser.parse_args()
    layer([int(count) for count in args.tokens.split(",")], args.device, results.Results(args, args.device))


if __name__ == "__main__":
    main()
