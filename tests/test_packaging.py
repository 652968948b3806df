"""castiron as a user installs it, away from this checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from helpers.exporting_cases import HERE, mlp, run_example

ROOT = Path(__file__).parents[1]
UNWANTED = shutil.ignore_patterns("__pycache__", "*.egg-info")


def call(*command, **settings):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(command, *words):
    has_builder = int(importlib.metadata.version("setuptools").partition(".")[0]) >= 77
    call(sys.executable, "-m", "pip", command, "-q", "--no-deps", *["--no-build-isolation"] * has_builder, *words)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_and_a_git_url_install_everything_and_it_works(tmp_path):
    clone, from_wheel, from_git = tmp_path / "clone", tmp_path / "from_wheel", tmp_path / "from_git"
    shutil.copytree(ROOT / "src", clone / "src", ignore=UNWANTED)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words, cwd=clone)
    sources = files_in(clone / "src/castiron")
    pip("install", "--no-compile", "--target", from_git, f"git+{clone.as_uri()}")
    pip("wheel", "--wheel-dir", tmp_path, clone)
    pip("install", "--target", from_wheel, *tmp_path.glob("castiron-*-py3-none-any.whl"))
    shutil.rmtree(clone)
    assert files_in(from_wheel / "castiron") == files_in(from_git / "castiron") == sources
    assert Path("py.typed") in sources

    settings = {"env": os.environ | {"PYTHONPATH": str(from_wheel)}, "cwd": tmp_path}
    assert str(from_wheel) in call(sys.executable, "-c", "import castiron; print(castiron.__file__)", **settings)
    command, model, x = [sys.executable, from_wheel / "bin/castiron"], mlp(), torch.randn(8, 10)
    assert "The results agree" in call(*command, "demo", "--device", "cpu", **settings)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    call(*command, "export", "model.pt2", "-o", "out", "--archs", *HERE, **settings)
    _, outputs = run_example([tmp_path / "out/model_run"], tmp_path, {"input": x})
    torch.testing.assert_close(outputs["output_0"], model(x))
