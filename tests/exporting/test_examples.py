"""Each example compares its C program with PyTorch on the pretrained weights."""

import importlib
import runpy
from pathlib import Path

import pytest

from helpers.exporting_cases import HERE


@pytest.mark.models
@pytest.mark.parametrize("name", ["minilm", "distilgpt2"])
def test_example(name, tmp_path, capsys):
    pytest.importorskip("transformers")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name / "export.py"))
    try:
        importlib.import_module("huggingface_hub").hf_hub_download(example["NAME"], "model.safetensors")
    except OSError as error:
        pytest.skip(f"the weights can't be downloaded: {error}")
    example["main"](tmp_path / "out", archs=HERE)
    assert "C and PyTorch agree" in capsys.readouterr().out
