"""Runs a toy model through vLLM's own compilation, and prints what happened as JSON.

usage: toy.py COMPILATION_CONFIG [piecewise]
"""

# ruff: noqa: E402
import importlib.metadata
import json
import logging
import sys

# vLLM chooses its CPU platform by its own version number, and the wheel on PyPI is the one for GPUs.
_version = importlib.metadata.version
importlib.metadata.version = lambda name: _version(name) + "+cpu" * (name == "vllm")

import torch
from torch import nn
from vllm.compilation.counter import compilation_counter
from vllm.compilation.decorators import support_torch_compile
from vllm.config import CompilationConfig, CompilationMode, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform

WIDTH, LAYERS = 32, 4


@torch.library.custom_op("toy::attention", mutates_args=["out"])
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_((q @ k.T).softmax(-1) @ v)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        attended = torch.empty_like(x)
        torch.ops.toy.attention(q, k, v, attended)
        return x + nn.functional.silu(self.out(attended))


@support_torch_compile
class Toy(nn.Module):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = ""):
        super().__init__()
        self.embedding, self.layers = nn.Embedding(50, WIDTH), nn.Sequential(*(Layer() for _ in range(LAYERS)))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.layers(self.embedding(ids))


class Compiles(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += "launches" in record.getMessage()


def main(settings, piecewise=False):
    compiles, log = Compiles(), logging.getLogger("castiron.compile")
    log.addHandler(compiles)
    log.setLevel(logging.INFO)
    config = VllmConfig(compilation_config=CompilationConfig(**json.loads(settings)))
    compilation = config.compilation_config
    if piecewise:  # as on a GPU: on a CPU vLLM has just turned it off
        compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, current_platform.get_compile_backend()
        compilation.splitting_ops = ["toy::attention"]
    torch.manual_seed(0)
    with set_current_vllm_config(config), torch.inference_mode(), set_forward_context(None, config):
        model = Toy(vllm_config=config).requires_grad_(False)
        for tokens in (16, 1, 2, 4, 7, 33):
            ids = torch.randint(50, (tokens,))
            torch.testing.assert_close(model(ids), model.layers(model.embedding(ids)), rtol=1e-4, atol=1e-4)
    told = {
        "platform": type(current_platform).__name__,
        "backend": compilation.backend,
        "custom_ops": compilation.custom_ops[:1],
        "compiles": compiles.count,
        "pieces": compilation_counter.num_piecewise_capturable_graphs_seen,
    }
    print(json.dumps(told))


if __name__ == "__main__":
    main(*sys.argv[1:])
