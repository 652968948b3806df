"""Fits the GPU's cost model for matmuls to measurements.

    python benchmarks/fit_matmul.py measure times.json    # on the GPU: times the likeliest plans, and checks
    python benchmarks/fit_matmul.py fit times.json        # anywhere: prints the constants for gpu_costs.Model
    python benchmarks/fit_matmul.py check times.json

Some shapes are left out of the fit. For those, `check` says how far the pick of the model as it stands is from the
fastest plan.
"""

import argparse
import functools
import json
import math
import random
import statistics
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.cache.store import open_store
from castiron.frontend.lower import lower_graph
from castiron.jit.machine import target_for
from castiron.kernels.matmul.gpu_costs import MODEL
from castiron.options import Options
from castiron.passes.assign_layouts import assign_layouts
from castiron.passes.matmul.analysis import matmuls_in
from castiron.passes.matmul.costs import expected_time, plans_for, total_cost
from castiron.passes.matmul.dual import pair_of
from castiron.passes.matmul.epilogue import readers_in
from castiron.passes.matmul.select import shortlist, site_of
from castiron.passes.matmul.sums import sums_in, with_sums
from castiron.passes.pad_channels import pad_channels
from castiron.pipeline import write_program
from castiron.targets.cuda.features import named_target
from castiron.tune.search import measure

aten = torch.ops.aten

# By their kind. A matmul has M, N and K. A convolution has images, their side, channels in and out, the filter's side,
# the stride and perhaps groups.
_RESNET = "128x56x64x64x3x1 128x28x128x128x3x1 128x14x256x256x3x1 128x7x512x512x3x1 128x28x256x256x3x2"
_NARROWING = "128x56x256x64x1x1 128x28x512x128x1x1 128x14x1024x256x1x1 128x7x2048x512x1x1 64x56x144x24x1x1"
_WIDENING = "128x56x64x256x1x1 128x28x128x512x1x1 128x14x256x1024x1x1 128x7x512x2048x1x1 64x112x16x96x1x1"
_GROUPED = "64x56x128x128x3x1x32 64x14x512x512x3x1x32 64x28x128x128x3x1x8 16x32x768x768x3x1x16"
_LARGE = "16x64x256x256x3x1 16x16x1024x1024x3x1 64x112x32x64x3x1"
_STEMS = "128x224x3x64x7x2 128x224x3x32x3x2 64x224x3x64x3x1"
FITTED = {
    "batched": "128x128x128 256x64x1024 512x512x64",
    "batched input": "1x64x1024",
    "conv": "1x28x128x128x3x1 4x64x320x320x3x1 8x56x64x64x3x1 32x7x512x512x3x1 32x7x2048x512x1x1 32x14x256x256x3x1"
    " 32x14x1024x256x1x1 32x28x128x128x3x1 32x28x512x128x1x1 32x56x64x64x3x1 32x56x128x128x3x2"
    " 32x56x256x64x1x1 32x224x3x64x7x2 64x14x512x512x3x1 128x112x32x16x1x1 128x112x16x96x1x1 128x56x24x144x1x1"
    f" 128x56x96x24x1x1 128x14x96x576x1x1 128x14x384x64x1x1 128x224x3x32x3x2 16x16x2048x512x3x1 {_GROUPED}",
    "conv input": f"{_LARGE} {_GROUPED} 128x56x64x256x1x1 64x28x240x40x1x1",
    "conv input residual": _NARROWING,
    "conv input statistics": f"{_RESNET} {_WIDENING}",
    "conv statistics": f"{_RESNET} {_NARROWING} {_WIDENING} {_STEMS} {_LARGE} 128x56x256x512x1x2 64x14x112x672x1x1",
    "conv weight": f"{_RESNET} {_NARROWING} {_STEMS} {_LARGE} {_GROUPED} 128x56x64x256x1x1 64x112x16x96x1x1",
    "conv residual": "32x7x512x2048x1x1 32x14x256x1024x1x1 32x28x128x512x1x1 32x56x64x256x1x1",
    "fp8": "16x4096x4096 512x4096x2048 2048x2048x8192 4096x8192x4096",
    "gated": "1x8192x2048 4x14336x4096 8x11008x4096 32x8192x2048 128x14336x4096 512x8192x2048 4096x5632x2048",
    "gelu": "16x3072x768 128x3072x768 1576x3072x768 2048x8192x2048 4096x3072x768 8192x3072x768 16384x4096x1024"
    " 200704x384x96 50176x768x192 12544x1536x384",
    "gelu saved": "12608x3072x768 2048x4096x1024",
    "gelu gradient": "12608x3072x768 2048x4096x1024",
    "gated saved": "8192x8192x2048",
    "gated gradient": "8192x8192x2048 4096x2816x1024",
    "summed": "12608x768x768 8192x2048x2048",
    "wide residual": "12608x768x768 12608x768x3072",
    "wide weight": "768x768x12608 2304x768x12608 3072x768x12608 8192x2048x8192 512x2048x8192",
    "input": "1x3072x768 32x32x1048576 64x64x262144 2048x1024x1024 8192x768x3072",
    "int8": "16x4096x4096 512x8192x2048 2048x11008x4096 4096x4096x4096",
    "int8 weights": "8x4096x4096 64x8192x2048",
    "linear": "1x2048x2048 1x2048x8192 2x2304x768 4x4096x14336 4x14336x4096 8x3072x2048 16x1024x1024 32x4096x4096"
    " 48x6144x4096 64x2048x8192 128x768x768 256x4096x1024 512x1024x4096 1024x1024x1024 2048x4096x4096"
    " 4096x768x768 4096x2304x768 8192x2304x768",
    "plain": "1x3072x2048 1x4096x11008 1x5120x2880 1x32000x4096 1x50304x2880",
    "residual": "8x4096x11008 16x2048x8192 128x4096x4096 1024x1024x4096 2048x2048x2048 4096x768x3072 8192x768x768"
    " 200704x96x384 50176x192x768 12544x384x1536",
    "weight": "128x256x65536 768x768x8192 768x3072x8192",
}
LEFT_OUT = {
    "linear": "1x4096x4096 3x5120x5120 12x1536x6144 24x8192x1024 96x3584x3584 384x1280x1280 1500x1280x5120"
    " 6000x1024x1024",
    "gelu": "200x4096x1024 3152x4096x1024 12000x1536x384",
    "gated": "2x18944x3584 20x5632x2048 1024x4864x896",
    "residual": "6x3584x18944 700x1024x1024 6144x1152x4608",
    "input": "48x48x500000 4096x2048x512",
    "weight": "256x512x16384 1024x1024x4096",
    "batched": "384x384x96",
    "int8 weights": "4x5120x5120",
    "int8": "1024x3072x3072",
    "fp8": "64x8192x3072 3072x3072x3072",
    "conv": "16x40x192x192x3x1 2x32x640x640x3x1 8x80x96x96x3x2 24x20x768x192x1x1 1x112x64x128x3x1",
    "conv residual": "16x40x96x384x1x1",
    "conv input": "32x40x192x96x3x1",
    "conv input residual": "48x35x320x80x1x1",
    "conv input statistics": "48x17x160x640x1x1 32x40x96x96x3x1",
    "conv statistics": "48x35x80x320x1x1 96x17x768x192x1x1 32x40x160x160x3x1",
    "conv weight": "48x35x288x64x1x1 32x40x160x160x3x1",
}
EIGHT_BITS = {"int8": [torch.int8] * 2, "fp8": [torch.float8_e4m3fn] * 2, "int8 weights": [torch.bfloat16, torch.int8]}
KINDS = {
    "linear": lambda a, b, bias, more: F.linear(a, b, bias),
    "gelu": lambda a, b, bias, more: F.gelu(F.linear(a, b, bias)),
    "gated": lambda a, b, bias, more: F.silu(F.linear(a, b)) * F.linear(a, more),
    "residual": lambda a, b, bias, more: F.linear(a, b, bias) + more,
    "input": lambda a, b, bias, more: a @ b.view(b.shape[::-1]),  # the gradient of a linear layer's input
    "weight": lambda a, b, bias, more: a.view(a.shape[::-1]).t() @ b.view(b.shape[::-1]),
    "gelu saved": lambda a, b, bias, more: (hidden := F.linear(a, b, bias), F.gelu(hidden)),
    "gelu gradient": lambda a, b, bias, more: (x := aten.gelu_backward(a @ b.view(b.shape[::-1]), more), x.sum(0)),
    "gated saved": lambda a, b, bias, more: (x := F.linear(a, b), y := F.linear(a, more), F.silu(x) * y),
    "gated gradient": lambda a, b, gate, up: (
        aten.silu_backward((x := a @ b.view(b.shape[::-1])) * up, gate),
        x * F.silu(gate),
    ),
    "summed": lambda a, b, bias, more: functools.reduce(torch.add, map(torch.mm, a, b.view(b.mT.shape))),
    "wide residual": lambda a, b, bias, more: F.linear(a, b, bias) + more,
    "wide weight": lambda a, b, bias, more: aten.mm(a.view(a.shape[::-1]).t(), b.view(b.shape[::-1]), torch.float32),
    "batched": lambda a, b, bias, more: (a @ b.mT).relu(),
    "batched input": lambda a, b, bias, more: a @ b.view(b.mT.shape),
    "plain": lambda a, b, bias, more: F.linear(a, b),
    "int8 weights": lambda a, b, scale, more: torch.ops.aten._weight_int8pack_mm(a, b, scale),
    "int8": lambda a, b, scale, more: (torch._int_mm(a, b.t()) * scale.float()).bfloat16(),
    "fp8": lambda a, b, scale, more: F.silu(
        torch._scaled_mm(a, b.t(), scale[0].float(), scale[4].float(), out_dtype=torch.bfloat16, use_fast_accum=True)
    ),
}


def _matmul(kind, device, m, n, k):
    last = torch.float32 if kind == "wide residual" else torch.bfloat16
    dtypes = [*EIGHT_BITS.get(kind, [torch.bfloat16] * 2), torch.bfloat16, last]
    batch = [48] if "batched" in kind else [3] if kind == "summed" else []
    third, fourth = (m, n) if kind == "gated gradient" else (n,), (n, k) if kind in ("gated", "gated saved") else (m, n)
    sizes = (*batch, m, k), (*batch, n, k), third, fourth
    return KINDS[kind], [torch.empty(x, dtype=dtype, device=device) for x, dtype in zip(sizes, dtypes, strict=True)]


def _convolution(kind, device, batch, side, inputs, outputs, taps, stride, groups=1):
    """With the epilogue of a batch norm and a ReLU: in inference, in a training step's forward, or in its backward."""
    geometry = [stride] * 2, [taps // 2] * 2, [1, 1], False, [0, 0], groups

    def forward(x, weight, y, more, other, scale, shift):
        result = torch.convolution(x, weight, None, *geometry)
        if kind == "conv statistics":
            return result, *torch.var_mean(result.float(), (0, 2, 3))
        result = (result.float() * scale + shift).bfloat16()
        return (result + y if kind == "conv residual" else result).relu()

    def backward(x, weight, y, more, other, scale, shift):
        wanted = [kind != "conv weight", kind == "conv weight", False]
        result = torch.ops.aten.convolution_backward(y, x, weight, None, *geometry, wanted)[wanted.index(True)]
        if kind in ("conv input", "conv weight"):
            return result
        mask = other if kind == "conv input residual" else x.float() * scale + shift
        result = torch.where(mask > 0, result + more if kind == "conv input residual" else result, 0)
        return result, result.float().sum((0, 2, 3)), (result.float() * (x.float() - shift)).sum((0, 2, 3))

    image, is_backward = (batch, inputs, side, side), "input" in kind or "weight" in kind
    sizes = image, (outputs, inputs // groups, taps, taps), (batch, outputs, *[side // stride] * 2), image, image
    tensors = [torch.empty(x, dtype=torch.bfloat16, device=device, memory_format=torch.channels_last) for x in sizes]
    factors = (torch.empty(inputs if is_backward else outputs, 1, 1, device=device) for _ in range(2))
    return backward if is_backward else forward, [*tensors, *factors]


def shapes_of(table):
    return [f"{kind} {sizes}" for kind, each in table.items() for sizes in each.split()]


def matmul_of(shape, device, target):
    kind, sizes = shape.rsplit(" ", 1)
    function, args = (_matmul if kind in KINDS else _convolution)(kind, device, *map(int, sizes.split("x")))
    graph = lower_graph(make_fx(function, tracing_mode="fake")(*args), args, Options(), {device: target})
    graph = assign_layouts(pad_channels(graph, {device: target}))
    graph = with_sums(graph, list(sums_in(graph, list(matmuls_in(graph, Options(), {device: target})))))
    matmul, *partner = matmuls_in(graph, Options(), {device: target})
    return graph, pair_of(matmul, *partner, readers_in(graph)) if partner else matmul


def plans_to_time(site, count):
    """The tuner's own, and some others with split-K, so that the model learns what it is wrong about."""
    chosen = shortlist(site.costs, site.default, count)
    limit = 1.5 * min(site.costs[plan] for plan in chosen)
    others = [plan for plan, cost in site.costs.items() if cost < limit and plan not in chosen and plan.split_k > 1]
    return chosen + random.Random(0).sample(others, min(len(others), count * 3 // 4))


def measure_all(shapes, plans):
    target = target_for("cuda:0")

    def finish(graph):
        return write_program(graph, Options(), {"cuda:0": target})

    sites = [site_of(*matmul_of(shape, "cuda:0", target), finish) for shape in shapes]
    found = measure([(site, plans_to_time(site, plans)) for site in sites], open_store())
    times = [
        [shape, {plan: round(time, 2) for plan, time in each.items()}]
        for shape, each in zip(shapes, found, strict=True)
    ]
    return {
        "gpu": torch.cuda.get_device_name(),
        "target": [target.arch, target.processors, target.llc_bytes],
        "times": times,
    }


def sample_of(shape, times, target):
    matmul = matmul_of(shape, "cpu", target)[1]
    return shape, matmul, {plan: times[str(plan)] for plan in plans_for(matmul) if str(plan) in times}


def fit(samples):
    """Changes one constant at a time, for as long as that lessens the error in the logarithms of the times.

    What a choice depends on is the error that plans of one matmul don't share, so that counts most.
    """

    def error(model):
        total = sum(math.log(value / getattr(MODEL, name)) ** 2 for name, value in asdict(model).items()) * 0.01
        for _, matmul, times in samples:
            times = {plan: time for plan, time in times.items() if expected_time(matmul, plan) < math.inf}
            best = min(times.values())
            errors = [
                (math.log(expected_time(matmul, x, model) / time), (best / time) ** 2) for x, time in times.items()
            ]
            shared = sum(each * weight for each, weight in errors) / sum(weight for _, weight in errors)
            total += sum(weight * (each - 0.5 * shared) ** 2 for each, weight in errors)
        return total

    best, least = MODEL, error(MODEL)
    for factor in [1.4] * 4 + [1.15] * 5 + [1.05] * 5 + [1.02] * 3:
        for name, value in asdict(best).items():
            for trial in (replace(best, **{name: float(f"{x:.3g}")}) for x in (value * factor, value / factor)):
                if (found := error(trial)) < least:
                    best, least = trial, found
                    break
    return best


def report(label, samples, model):
    """The model's pick among the plans that were timed, against the fastest of them."""
    losses = {
        shape: times[min(times, key=lambda plan: total_cost(plan, expected_time(matmul, plan, model)))]
        / min(times.values())
        for shape, matmul, times in samples
    }
    worst, mean = max(losses, key=losses.get), statistics.geometric_mean(losses.values())
    print(
        f"{label}, {len(losses)} shapes: the pick takes {mean:.3f} of the best, at worst {losses[worst]:.3f} ({worst})"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["measure", "fit", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--plans", type=int, default=8, help="how many to time for each shape")
    parser.add_argument("--left-out", action="store_true", help="measure only the shapes that the fit leaves out")
    args = parser.parse_args()
    if args.command == "measure":
        shapes = ([] if args.left_out else shapes_of(FITTED)) + shapes_of(LEFT_OUT)
        args.file.write_text(json.dumps(measure_all(shapes, args.plans)))
    data = json.loads(args.file.read_text())
    samples = [sample_of(shape, times, named_target(*data["target"])) for shape, times in data["times"] if times]
    fitted, left_out = ([x for x in samples if x[0] in shapes_of(table)] for table in (FITTED, LEFT_OUT))
    model = fit(fitted) if args.command == "fit" else MODEL
    print(f"{data['gpu']}\n{model}")
    if fitted:
        report("fitted", fitted, model)
    report("left out", left_out, model)


if __name__ == "__main__":
    main()
