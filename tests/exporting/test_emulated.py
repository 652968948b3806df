"""Exports for a GPU, whole: their C runtime launches their own kernels, on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import castiron
from castiron.passes.matmul import select
from castiron.passes.matmul.costs import plans_for
from castiron.targets.cuda import assembler
from helpers import ROOT
from helpers.exporting_cases import Tagger, export_tagger, tagger_inputs
from helpers.runtime_cases import build_mock_driver


@pytest.fixture
def emulated(tmp_path, monkeypatch):
    """Exports get PTX in place of each cubin. Gives a function that makes calls to one."""
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(assembler, "to_cubin", lambda job, ptx, path: ptx.encode() + b"\0")
    build_mock_driver(tmp_path)
    paths = [str(Path(castiron.__file__).parents[1]), str(ROOT)]
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(paths)}

    def call(folder, calls):
        torch.save(calls, saved := tmp_path / "calls.pt")
        subprocess.run([sys.executable, "-m", "tools.emulator.exports", folder, saved], env=env, check=True)
        return torch.load(saved)

    return call


def test_sizes_that_change_and_a_bad_index(tmp_path, emulated):
    model, (ids, mask) = Tagger(), tagger_inputs()
    folder = export_tagger(model, tmp_path / "out", target="cuda", archs=["sm_90"])
    calls = [(ids, mask), tagger_inputs(1, 64), *[(ids, mask)] * 3]
    failed, *found = emulated(folder, [(ids + 50, mask), *calls])
    assert failed.startswith("IndexError")
    assert_close(found, [model(*args) for args in calls], atol=1e-4, rtol=1e-4)


def test_a_matmul_whose_tensor_maps_need_memory_from_the_runtime(tmp_path, emulated, monkeypatch):
    usual = select.default_plan

    def with_tma(site):
        return next((plan for plan in plans_for(site) if plan.tiling and plan.tiling.persistent), usual(site))

    monkeypatch.setattr(select, "default_plan", with_tma)
    model, x = nn.Sequential(nn.Linear(128, 256), nn.GELU()).bfloat16(), torch.randn(520, 128).bfloat16()
    folder = castiron.export(model, (x[:512],), tmp_path / "out", ({0: Dim("rows")},), target="cuda", archs=["sm_90"])
    assert b"tensormap" in (folder / "libmodel.so").read_bytes()
    calls = [(x[:rows].clone(),) for rows in (512, 520, 3, 512, 512, 512)]
    assert_close(emulated(folder, calls), [model(*args) for args in calls], atol=0.02, rtol=0.02)
