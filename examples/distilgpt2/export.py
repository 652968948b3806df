"""Exports distilgpt2 with a KV cache, builds generate.c against it, and compares its text with PyTorch's.

python examples/distilgpt2/export.py out/
"""

import argparse
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import castiron

NAME = "distilbert/distilgpt2"
LONGEST = 256


class Layer(torch.nn.Module):
    """A buffer that forward writes becomes a session's state. It isn't persistent, so it stays out of the weights."""

    def __init__(self, block):
        super().__init__()
        self.block, self.head = block, (block.attn.num_heads, block.attn.head_dim)
        self.register_buffer("keys", torch.zeros(1, self.head[0], LONGEST, self.head[1]), persistent=False)
        self.register_buffer("values", torch.zeros_like(self.keys), persistent=False)

    def forward(self, x, positions, visible):
        block = self.block
        q, k, v = (
            part.unflatten(-1, self.head).transpose(1, 2) for part in block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
        )
        self.keys.index_copy_(2, positions, k)
        self.values.index_copy_(2, positions, v)
        attended = torch.nn.functional.scaled_dot_product_attention(q, self.keys, self.values, visible)
        x = x + block.attn.c_proj(attended.transpose(1, 2).flatten(2))
        return x + block.mlp(block.ln_2(x))


class Generator(torch.nn.Module):
    """Takes the next tokens and their positions, and gives the likeliest token to follow."""

    def __init__(self, model):
        super().__init__()
        self.tokens, self.places, self.norm = model.transformer.wte, model.transformer.wpe, model.transformer.ln_f
        self.layers = torch.nn.ModuleList(map(Layer, model.transformer.h))

    def forward(self, ids, positions):
        x, visible = (self.tokens(ids) + self.places(positions))[None], torch.arange(LONGEST) <= positions[:, None]
        for layer in self.layers:
            x = layer(x, positions, visible)
        return torch.nn.functional.linear(self.norm(x[:, -1]), self.tokens.weight).argmax(-1)


def main(folder, **settings):
    model, folder = AutoModelForCausalLM.from_pretrained(NAME).eval(), Path(folder).absolute()
    generator, count = Generator(model).eval(), {0: torch.export.Dim("count", min=1, max=LONGEST)}
    # Two entry points over the same weights and cache, each with kernels for its own shape.
    entries = {
        "prefill": torch.export.export(generator, (torch.arange(16), torch.arange(16)), dynamic_shapes=(count, count)),
        "decode": torch.export.export(generator, (torch.arange(1), torch.arange(1))),
    }
    castiron.export(entries, None, folder, name="gpt2", **settings)
    source, program = Path(__file__).with_name("generate.c"), folder / "generate"
    subprocess.run(
        ["cc", source, "-I", folder, "-L", folder, "-lgpt2", "-Wl,-rpath,$ORIGIN", "-o", program], check=True
    )

    tokenizer = AutoTokenizer.from_pretrained(NAME)
    prompt = tokenizer("The best way to look after a cast iron pan is", return_tensors="pt")
    words = [program, "30", *map(str, prompt.input_ids[0].tolist())]
    generated = [int(token) for token in subprocess.run(words, capture_output=True, check=True).stdout.split()]
    expected = model.generate(**prompt, max_new_tokens=30, do_sample=False, pad_token_id=tokenizer.eos_token_id)[0]
    print(tokenizer.decode(prompt.input_ids[0].tolist() + generated).strip())
    assert generated == expected[prompt.input_ids.numel() :].tolist(), "PyTorch generated something else"
    print("C and PyTorch agree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    main(**vars(parser.parse_args()))
