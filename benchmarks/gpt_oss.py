#!/usr/bin/env python3
"""Decoding with gpt-oss-20b at batch 1, on random weights: MXFP4 under castiron beside bfloat16 under Inductor.

    python benchmarks/gpt_oss.py [--with castiron,inductor,...] [--layers 24]

The model is transformers' own, and a step goes from one token to the next with 512 before it. Each contender runs in a
process with empty caches, and then in another with the caches that the first left. `compile` and `warm` are the first
call in each, and `capture` is the next three, in which CUDA graphs are recorded.

`castiron` and `inductor` compile the whole step with mode="reduce-overhead". That takes Inductor minutes, so the other
contenders have it compile each kind of layer once, and capture the whole step in one CUDA graph. They use transformers'
"grouped_mm" experts, its "batched_mm" ones, or those with Inductor's coordinate descent tuning.

So that bfloat16 needs 11 GB and not 42, every fourth layer's experts are in the same memory, which is still far more
than a cache holds. The error is from eager, with each layer held to four experts: a near tie would go either way.
"""

import argparse
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import results
import torch
from experts import EXPERTS, TOP, WIDTH, captured, random_matrices, widened
from measure import caches_in
from transformers import GptOssConfig, GptOssForCausalLM

from castiron.serving.gpt_oss import Mxfp4Experts

# transformers' name for the experts, and Inductor's options if it compiles layer by layer.
CONTENDERS = {
    "castiron": ("eager", None),
    "inductor": ("grouped_mm", None),
    "inductor-grouped": ("grouped_mm", {}),
    "inductor-batched": ("batched_mm", {}),
    "inductor-tuned": ("batched_mm", {"coordinate_descent_tuning": True}),
}
CONTEXT, STEPS = 1024, 64


class Cache:
    """Keys and values in fixed memory. A layer with a sliding window keeps them in a ring."""

    def __init__(self, config, device):
        self.lengths = {"full_attention": CONTEXT, "sliding_attention": config.sliding_window}
        shapes = [(1, config.num_key_value_heads, self.lengths[kind], config.head_dim) for kind in config.layer_types]
        self.layers = [[torch.randn(shape, device=device).bfloat16() for _ in "kv"] for shape in shapes]
        self.position = torch.full((1, 1), CONTEXT // 2, device=device)
        for tensor in (self.position, *(tensor for pair in self.layers for tensor in pair)):
            torch._dynamo.mark_static_address(tensor)

    def update(self, keys, values, layer, *args, **kwargs):
        kept = zip(layer, (keys, values), strict=True)
        return [past.index_copy_(2, self.position[0] % past.shape[2], new) for past, new in kept]

    def masks(self):
        def mask(length):
            return torch.where(torch.arange(length, device=self.position.device) <= self.position, 0, -torch.inf)

        return {kind: mask(length).bfloat16()[None, None] for kind, length in self.lengths.items()}


def random_model(contender, layers, device):
    config = GptOssConfig(
        num_hidden_layers=layers, num_local_experts=EXPERTS, hidden_size=WIDTH, intermediate_size=WIDTH
    )
    config._experts_implementation = CONTENDERS[contender][0]
    with torch.device("meta"):
        model = GptOssForCausalLM(config)
    state = {
        name: torch.empty(x.shape, dtype=torch.bfloat16, device=device).normal_("norm" in name, 0.02)
        for name, x in model.state_dict().items()
        if ".experts." not in name
    }
    for number, layer in enumerate(model.model.layers):
        prefix, tensors = f"model.layers.{number}.mlp.experts.", {}
        for name, columns in (("gate_up_proj", 2 * WIDTH), ("down_proj", WIDTH)):
            blocks, scales, bias = random_matrices(columns, device)
            if contender == "castiron":
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
            else:
                shared = state.get(f"model.layers.{number - 4}.mlp.experts.{name}")
                state[prefix + name] = widened(blocks, scales).contiguous() if shared is None else shared.detach()
                state[f"{prefix}{name}_bias"] = bias
        if tensors:
            layer.mlp.experts = Mxfp4Experts(tensors, layer.mlp.experts.alpha, layer.mlp.experts.limit)
    model.load_state_dict(state, strict=False, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    return model.eval().requires_grad_(False)


def decoder(model, device):
    cache = Cache(model.config, device)
    for layer, tensors in zip(model.model.layers, cache.layers, strict=True):
        layer.self_attn.layer_idx = tensors  # it is only handed to the cache; a number would make every layer differ
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def step(token):
        inputs = {"attention_mask": cache.masks(), "position_ids": cache.position, keyword: cache}
        logits = model(token, **inputs, use_cache=False).logits[:, -1]
        cache.position.add_(1)
        return logits.argmax(-1, keepdim=True), logits

    return step, cache


def by_layers(eager, model, cache, options):
    for module in (*model.model.layers, model.model.rotary_emb, model.model.norm, model.lm_head):
        module.forward = torch.compile(module.forward, options=options or None, dynamic=False, fullgraph=True)
    cache.masks = torch.compile(cache.masks)
    given, outputs, replays = torch.ones_like(cache.position), [], []

    def run():
        outputs[:] = eager(given)

    def step(token):
        given.copy_(token)
        if outputs and token.is_cuda and not replays:
            replays.append(captured(run))
        (replays[0] if replays else run)()
        return outputs

    return step


@torch.no_grad()
def measure(contender, layers, device):
    gpu, model = device == "cuda", random_model(contender, layers, device)
    eager, cache = decoder(model, device)
    if (options := CONTENDERS[contender][1]) is None:
        step = torch.compile(eager, backend=contender, mode="reduce-overhead", fullgraph=True)
    else:
        step = by_layers(eager, model, cache, options)
    first = torch.ones(1, 1, dtype=torch.int64, device=device)

    def seconds(steps):
        token, start = first, time.perf_counter()
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            token = step(token)[0].clone()
        token.item()
        took = time.perf_counter() - start
        cache.position.fill_(CONTEXT // 2)
        return took

    if gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    found = {"compile": seconds(1), "capture": seconds(3)}
    found["tokens"] = STEPS / statistics.median(seconds(STEPS) for _ in range(3))
    found["memory"] = torch.cuda.max_memory_reserved() / 1e9 if gpu else 0
    for layer in model.model.layers:
        layer.mlp.router.bias[TOP:] = -100
    got = step(first)[1].float()
    cache.position.fill_(CONTEXT // 2)
    with torch.compiler.set_stance("force_eager"):
        want = eager(first)[1].float()
    return found | {"error": ((got - want).norm() / want.norm()).item()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--with", dest="contenders", default=",".join(CONTENDERS))
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--child", choices=CONTENDERS, help=argparse.SUPPRESS)
    results.add_arguments(parser)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.child, args.layers, args.device)))
        return
    kept = results.Results(args, args.device)
    print("                 compile  capture     warm  tokens/s      GB  error from eager")
    for contender in args.contenders.split(","):
        with tempfile.TemporaryDirectory() as folder:
            caches = caches_in(folder)
            command = [sys.executable, __file__, *sys.argv[1:], "--child", contender]
            runs = [subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, check=True) for _ in "cw"]
        cold, warm = (json.loads(run.stdout.splitlines()[-1]) for run in runs)
        kept.add({"contender": contender, **cold, "warm": warm["compile"]})
        print(
            f"{contender:16} {cold['compile']:6.1f}s {cold['capture']:7.2f}s {warm['compile']:7.1f}s "
            f"{cold['tokens']:9.1f} {cold['memory']:7.1f}  {cold['error']:.1e}"
        )


if __name__ == "__main__":
    main()
