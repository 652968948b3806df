"""Releases of PyTorch: the workarounds that each needs, and the self-check of one that is newer than those tested."""

import subprocess
import tomllib
import warnings
from pathlib import Path

import pytest
import torch

import castiron
import castiron.selfcheck.compiling
import castiron.selfcheck.exporting
from castiron.compat.private_names import missing_names
from castiron.compat.workarounds import NEWEST, Workaround
from castiron.jit import compile as compiling
from castiron.jit import torch_version
from castiron.selfcheck.checks import REPRODUCERS


def passes(workaround):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            REPRODUCERS[workaround]()
        except Exception:
            return False
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workaround", Workaround, ids=lambda each: each.name)
def test_a_workaround_is_on_just_where_its_reproducer_needs_it(workaround, monkeypatch):
    monkeypatch.setattr(compiling, "cache_entry_for", lambda *_: None)  # the cache doesn't know which are on
    REPRODUCERS[workaround]()
    if workaround.is_on:
        monkeypatch.setattr(workaround, "last", (0, 0))
        assert not passes(workaround)


def test_no_dependency_has_a_cap_that_would_downgrade_pytorch():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["cuda"]]
    assert "torch>=2.11" in wanted and not any("<" in each or "==" in each for each in wanted)


def test_this_release_has_every_private_name():
    assert missing_names() == []


@pytest.fixture
def newer(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{NEWEST[0]}.{NEWEST[1] + 1}.0"))
    yield
    torch_version._failures.cache_clear()


def test_a_newer_release_is_checked_once(newer, monkeypatch):
    assert torch.compile(lambda x: x + 1, backend="castiron")(torch.ones(1)).item() == 2
    torch_version._failures.cache_clear()
    monkeypatch.setattr(subprocess, "run", None)
    torch_version.check_torch()


def test_a_newer_release_that_lacks_a_name_is_refused(newer, monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    with pytest.raises(castiron.SetupError, match="no torch._C._current_graph_task_id.*pip install"):
        torch_version.check_torch()


def test_a_newer_release_that_breaks_a_workaround_is_refused(newer, monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch\nfrom castiron.selfcheck import checks, compiling, exporting\n"
        "first = next(iter(checks.REPRODUCERS.items()))\n"
        "checks.REPRODUCERS.clear()\nchecks.REPRODUCERS.update([first])\n"
        "first[0].last = (0, 0)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(castiron.SetupError, match="fails its self-check: STRIDES_AFTER_A_WRITE: AssertionError"):
        torch_version.check_torch()
