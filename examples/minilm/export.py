"""Exports all-MiniLM-L6-v2, builds embed.c against it, and compares its embeddings with PyTorch's.

python examples/minilm/export.py out/
"""

import argparse
import subprocess
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

import castiron

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = ({0: torch.export.Dim("batch", min=1, max=256), 1: torch.export.Dim("length", min=1, max=256)},) * 2


class Embedder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = AutoModel.from_pretrained(NAME, add_pooling_layer=False).eval()

    def forward(self, input_ids, attention_mask):
        hidden = self.bert(input_ids, attention_mask).last_hidden_state
        return {"embeddings": torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1))}


def export(model, folder, **settings):
    example = torch.ones(2, 64, dtype=torch.int64)  # its sizes are the ones that the kernels are shaped for
    return castiron.export(model, (example, example), folder, SIZES, name="minilm", **settings)


def main(folder, **settings):
    model, folder = Embedder(), Path(folder).absolute()
    export(model, folder, **settings)
    source, program = Path(__file__).with_name("embed.c"), folder / "embed"
    subprocess.run(
        ["cc", source, "-I", folder, "-L", folder, "-lminilm", "-Wl,-rpath,$ORIGIN", "-o", program], check=True
    )

    sentences = ["A cast iron pan holds its heat.", "Heavy skillets stay hot for a long time.", "It is raining."]
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    lines = "".join(" ".join(map(str, ids)) + "\n" for ids in tokenizer(sentences).input_ids)
    printed = subprocess.run([program], input=lines, capture_output=True, text=True, check=True).stdout
    embeddings = torch.tensor([[float(x) for x in line.split()] for line in printed.splitlines()])
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    torch.testing.assert_close(
        embeddings, model(batch.input_ids, batch.attention_mask)["embeddings"], atol=1e-5, rtol=1e-4
    )
    for sentence, similarity in zip(sentences, embeddings @ embeddings[0], strict=True):
        print(f"{similarity:5.2f}  {sentence}")
    print("C and PyTorch agree.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--target", choices=["cpu", "cuda"], default="cpu")
    main(**vars(parser.parse_args()))
