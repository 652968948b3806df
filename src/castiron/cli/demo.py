"""`castiron demo` compiles a small transformer, checks it against eager PyTorch, and times both."""

from argparse import Namespace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from castiron.cli.outcome import Outcome
from castiron.cli.programs import check_device
from castiron.jit.backend import backend, check_torch

LAYERS, WIDTH, HEADS, VOCABULARY, BATCH, TOKENS = 4, 128, 4, 1000, 4, 128


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(_rotate(q, angles), _rotate(k, angles), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.RMSNorm(WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        frequencies = torch.logspace(0, -4, WIDTH // HEADS // 2).repeat(2)
        self.register_buffer("angles", torch.arange(TOKENS)[:, None] * frequencies)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.angles)
        return F.linear(self.norm(x), self.embedding.weight).log_softmax(-1)


@torch.no_grad()
def demo(arguments: Namespace) -> Outcome:
    check_torch()
    from castiron.cli.timing import compare
    from castiron.jit.machine import check_tools

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    check_device(device)
    check_tools([device])
    torch.manual_seed(0)
    model, tokens = Transformer().to(device), torch.randint(VOCABULARY, (BATCH, TOKENS), device=device)
    print(f"A transformer of {LAYERS} layers and width {WIDTH}, on {BATCH} x {TOKENS} tokens, on {device}.", flush=True)
    fast = torch.compile(model, backend=backend, fullgraph=True)
    return compare({"eager": lambda: partial(model, tokens), "castiron": lambda: partial(fast, tokens)})
