import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import castiron
from helpers.experts_cases import layer

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Random weights in the published layout, in two shards."""
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("gpt-oss")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 128, "sliding_window": 4}
    counts = {"num_hidden_layers": 2, "num_local_experts": 6, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.GptOssConfig(**sizes, **counts, initializer_range=0.2, swiglu_limit=7.0)
    state = {x: y for x, y in transformers.GptOssForCausalLM(config).state_dict().items() if ".experts." not in x}
    names = [f"{matmul}_proj_{part}" for matmul in ("gate_up", "down") for part in ("blocks", "scales", "bias")]
    experts = {
        f"model.layers.{number}.mlp.experts.{name}": tensor
        for number in range(2)
        for name, tensor in zip(names, layer(6, 64, 96), strict=True)
    }
    shards = {"model-00000-of-00001.safetensors": state, "model-00001-of-00001.safetensors": experts}
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    homes = {name: file for file, tensors in shards.items() for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    quantized = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | quantized))
    return folder


def theirs(checkpoint):
    """transformers' own reading of it, in float32."""
    settings = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    return transformers.GptOssForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, **settings).float()


@torch.no_grad()
def test_compiles_to_what_transformers_gives(checkpoint, device):
    model, ids = castiron.load_gpt_oss(checkpoint, device=device, dtype=torch.float32), torch.randint(128, (2, 7))
    fast = torch.compile(model, backend="castiron", fullgraph=True, options={"strict": True})
    got = fast(ids.to(device), use_cache=False).logits
    torch.testing.assert_close(got.cpu(), theirs(checkpoint)(ids).logits, rtol=1e-3, atol=1e-3)


def test_switches_a_model_in_place(checkpoint):
    model, ids = theirs(checkpoint), torch.randint(128, (1, 5))
    before = model.generate(ids, max_new_tokens=4, do_sample=False)
    assert castiron.load_gpt_oss(checkpoint, into=model) is model
    assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), before)
    published = load_file(checkpoint / "model-00001-of-00001.safetensors")
    kept = {name: tensor for name, tensor in model.state_dict().items() if ".experts." in name}
    assert kept.keys() == published.keys()
    assert all(
        kept[name].dtype is torch.uint8 and kept[name].equal(x) for name, x in published.items() if x.itemsize == 1
    )


def test_the_device_zero_is_not_taken_for_none(checkpoint):
    with pytest.raises(TypeError, match="leave those two out"):
        castiron.load_gpt_oss(checkpoint, into=torch.nn.Identity(), device=0)


@torch.no_grad()
def test_exports(checkpoint, tmp_path):
    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = castiron.load_gpt_oss(checkpoint, dtype=torch.float32)

        def forward(self, ids):
            return self.model(ids, use_cache=False).logits

    castiron.export(Logits(), (torch.randint(128, (1, 7)),), tmp_path, dynamic_shapes=[{1: torch.export.Dim.AUTO}])
    run, model = castiron.load(tmp_path), theirs(checkpoint)
    for ids in (torch.randint(128, (1, count)) for count in (1, 40)):
        torch.testing.assert_close(run(ids), model(ids).logits, rtol=1e-3, atol=1e-3)


def edit(path, change):
    tensors = load_file(path)
    change(tensors, "model.layers.1.mlp.experts.down_proj_scales")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: edit(path, dict.pop), "no tensor model.layers.1.mlp.experts.down_proj_scales"),
        (lambda path: edit(path, lambda x, name: x.update({name: x[name][1:]})), r"should be torch.uint8 \[6, 64, 3\]"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "can't read .*00001-of"),
        (lambda path: path.unlink(), "can't read .*00001-of"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(checkpoint, tmp_path, damage, message):
    model, folder = castiron.load_gpt_oss(checkpoint), shutil.copytree(checkpoint, tmp_path / "copy")
    before = model.model.layers[0].mlp.experts
    damage(folder / "model-00001-of-00001.safetensors")
    with pytest.raises(castiron.CastironError, match=message):
        castiron.load_gpt_oss(folder, into=model)
    assert model.model.layers[0].mlp.experts is before
