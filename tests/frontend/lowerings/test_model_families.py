"""Small vision and speech models need no fallback, forward or backward."""

import pytest
import torch

from helpers.scheduling import Compiled

transformers = pytest.importorskip("transformers")

ENCODER = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
SPEECH = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 2}

# The model, its configuration and the shape of its input.
FAMILIES = {
    "ConvNext": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]}, (2, 3, 32, 32)),
    "Wav2Vec2": (ENCODER | SPEECH | {"num_conv_pos_embeddings": 4}, (2, 200)),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_strict_training_step(device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    settings, shape = FAMILIES[name]
    model = getattr(transformers, f"{name}Model")(getattr(transformers, f"{name}Config")(**settings))
    model = model.to(device).eval()
    x, weights = torch.randn(shape, device=device), [each for each in model.parameters() if each.requires_grad]

    def loss(x):
        return model(x).last_hidden_state.sin().sum()

    found = []
    for function in (Compiled(loss, device, strict=True).run, loss):
        gradients = torch.autograd.grad(value := function(x), weights, materialize_grads=True)
        found.append(torch.cat([value.view(1), *(each.flatten() for each in gradients)]))
    assert (found[0] - found[1]).norm() < 1e-4 * found[1].norm()
