#!/usr/bin/env python3
"""Start a model as a server does: one compile for any number of tokens, cut at attention, and 83 sizes captured.

    python benchmarks/serving.py --with castiron,inductor

The layers have the sizes of Llama-3.2-1B. Attention is a stand-in that costs one copy, and runs between the graphs.
`capture` is three calls at each size, `memory` what PyTorch reserved during those, and the rest microseconds a call.
"""

import argparse
import statistics

import results
import torch
import torch.nn.functional as F
from measure import seconds
from torch import nn

import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)

SIZES = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)]
TIMED = (1, 8, 64, 1024)
CONTENDERS = {
    "castiron": {"backend": "castiron", "options": {"split_at": ["bench::attention"], "capture_sizes": SIZES}},
    "castiron-no-graphs": {"backend": "castiron"},
    "inductor": {"mode": "reduce-overhead"},  # which cuts at the operator's tag
}

LIBRARY = torch.library.Library("bench", "DEF")
LIBRARY.define("attention(Tensor qkv, int width) -> Tensor", tags=(torch.Tag.cudagraph_unsafe,))
LIBRARY.impl("attention", lambda qkv, width: qkv[:, :width].clone(), "CompositeExplicitAutograd")


class Layer(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        sizes = (width, width * 3 // 2), (width, width), (width, 8 * width), (4 * width, width)
        self.qkv, self.out, self.gate_up, self.down = (nn.Linear(*pair, bias=False) for pair in sizes)

    def forward(self, x):
        x = x + self.out(torch.ops.bench.attention(self.qkv(self.attention_norm(x)), x.shape[1]))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


@torch.no_grad()
def start(name: str, model: nn.Module, tokens: torch.Tensor):
    """Prints how the start went, and gives that and a function that runs one size."""
    torch.compiler.reset()
    fast, device = torch.compile(model, fullgraph=True, **CONTENDERS[name]), tokens.device.type
    inputs = {size: tokens[:size].clone() for size in SIZES}
    for size in SIZES[1:]:
        torch._dynamo.mark_dynamic(inputs[size], 0)
    compiling = seconds(lambda: (fast(inputs[SIZES[-1]]), fast(inputs[1])), device)  # Dynamo traces 1 apart
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    capturing = sum(seconds(lambda size=size: fast(inputs[size]), device, 3) * 3 for size in reversed(SIZES))
    memory = (torch.cuda.memory_reserved() - before) / 1e6
    error = max(float((fast(x) - model(x)).norm() / model(x).norm()) for x in map(inputs.get, TIMED))
    print(f"{name}: compile {compiling:.1f} s, capture {capturing:.2f} s, memory {memory:.0f} MB, error {error:.0e}")
    row = {"contender": name, "compile": compiling, "capture": capturing, "memory": memory, "error": error}
    return row, lambda size: fast(inputs[size])


@torch.no_grad()
def time_calls(run, device: str) -> dict[int, float]:
    times = {}
    for size in TIMED:
        times[size] = statistics.median(seconds(lambda size=size: run(size), device, 10) for _ in range(7))
        print(f"  {size:5} tokens {times[size] * 1e6:9.0f} us", flush=True)
    return times


def make(device: str, layers: int, width: int) -> tuple[nn.Module, torch.Tensor]:
    with torch.device(device):
        model = nn.Sequential(*(Layer(width) for _ in range(layers))).bfloat16()
        return model, torch.randn(SIZES[-1], width).bfloat16()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--with", dest="contenders", default="castiron,inductor", help=", ".join(CONTENDERS))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    results.add_arguments(parser)
    options = parser.parse_args()
    kept = results.Results(options, options.device)
    model, tokens = make(options.device, options.layers, options.width)
    for name in options.contenders.split(","):
        row, run = start(name, model, tokens)
        kept.add(row | {"times": time_calls(run, options.device)})
        del run  # or its graphs would count in the next one's memory


if __name__ == "__main__":
    main()
