"""Small models for the tests of exports."""

import subprocess

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.export import Dim

import castiron
from castiron.targets.cpu.features import host_target

HERE = [host_target().arch]  # one architecture, to save time


def mlp():
    return nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid()).eval()


def export_mlp(model, path, **settings):
    return castiron.export(model, (torch.randn(8, 10),), path, ({0: Dim("batch", min=1, max=1024)},), **settings)


class Tagger(nn.Module):
    """It has tied weights, an index from data, two inputs that must agree, and a buffer outside state_dict."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight = self.embed.weight
        self.unused = nn.Parameter(torch.ones(3))
        self.register_buffer("scale", torch.linspace(1, 2, 16), persistent=False)

    def forward(self, ids, mask):
        hidden = self.embed(ids) * self.scale * mask[..., None]
        return self.head(hidden).log_softmax(-1), hidden.sum(1)


def tagger_inputs(batch=2, length=5):
    return torch.randint(50, (batch, length)), torch.rand(batch, length) > 0.3


def export_tagger(model, path, **settings):
    sizes = {0: Dim("batch", min=1), 1: Dim("length", min=1, max=64)}
    return castiron.export(model, tagger_inputs(), path, (sizes, sizes), **settings)


def run_example(command, folder, inputs, *options, env=None):
    """The finished process, and its outputs if it wrote any."""
    save_file(inputs, folder / "in.safetensors")
    (folder / "out.safetensors").unlink(missing_ok=True)
    words = [*command, folder / "in.safetensors", folder / "out.safetensors", *options]
    done = subprocess.run(words, env=env or {}, capture_output=True, text=True, timeout=120)
    return done, None if done.returncode else load_file(folder / "out.safetensors")


def check_tagger(model, command, folder, *options, env=None):
    ids, mask = tagger_inputs(7, 33)
    done, outputs = run_example(command, folder, {"ids": ids, "mask": mask}, *options, env=env)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close((outputs["output_0"], outputs["output_1"]), model(ids, mask), atol=1e-4, rtol=1e-4)


def module(forward, **tensors):
    made = type("Model", (nn.Module,), {"forward": forward})()
    for name, tensor in tensors.items():
        made.register_buffer(name, tensor)
    return made


def exported(path, model, args, dynamic_shapes=None, target="cpu", **settings):
    archs = HERE if target == "cpu" else None
    return castiron.load(castiron.export(model, args, path / "out", dynamic_shapes, target, archs, **settings))
