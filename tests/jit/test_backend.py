"""The backend as torch.compile sees it: its settings, and what it says when it can't go on."""

import io
import re
import runpy
import subprocess
import sys
import time

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

import castiron
from castiron.jit import machine, progress


def failure_of(fn, *args, **settings):
    with pytest.raises(BackendCompilerFailed) as caught:
        torch.compile(fn, backend="castiron", **settings)(*args)
    return caught.value.inner_exception


def test_unknown_option_names_the_nearest():
    assert "'strict'" in str(failure_of(torch.sin, torch.ones(2), options={"strikt": True}))


def test_unsupported_torch_says_what_to_install(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    error = failure_of(torch.sin, torch.ones(2))
    assert isinstance(error, castiron.SetupError) and "2.9.1" in str(error) and "pip install" in str(error)


def test_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    error = failure_of(torch.sin, torch.ones(2))
    assert isinstance(error, castiron.SetupError) and "gcc" in str(error)


def test_missing_triton_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(castiron.SetupError, match=re.escape("castiron[cuda]")):
        machine.check_tools(["cuda:7"])


SETTINGS = """
import torch
from castiron.jit.compile import with_torch_settings
from castiron.options import Options

def backend(gm, inputs):
    seen.append(with_torch_settings(Options()).tf32_matmul)
    return gm

def now():
    fn(torch.ones(2))
    options = with_torch_settings(Options())
    return options.deterministic, options.tf32_matmul, options.tf32_convolution

seen, fn = [], torch.compile(lambda x: x + 1, backend=backend)
assert now() == (False, False, True)
torch.set_float32_matmul_precision("high")
assert now() == (False, True, True) and seen == [False, True]
torch.backends.cuda.matmul.fp32_precision = "ieee"
torch.backends.cudnn.allow_tf32 = False
assert now() == (False, False, False)
torch.backends.cudnn.conv.fp32_precision = "tf32"
torch.use_deterministic_algorithms(True)
assert now() == (True, False, True)
torch.backends.cudnn.enabled = False
assert now() == (True, False, False)
torch.backends.cuda.matmul.fp32_precision = "none"
torch.backends.fp32_precision = "tf32"
assert now() == (True, True, True)
"""


def test_pytorchs_settings_are_copied():
    """In a process of its own, since mixing the two ways to set TF32 can't be undone."""
    subprocess.run([sys.executable, "-c", SETTINGS], check=True)


def test_strict_names_the_operator_and_the_line():
    def spectrum(x):
        return torch.linalg.eigvalsh(x + x.T)

    error = failure_of(spectrum, torch.randn(3, 3), options={"strict": True})
    assert isinstance(error, castiron.FallbackError) and "eigh" in str(error) and "eigvalsh(x + x.T)" in str(error)


def test_a_graph_that_aotautograd_refuses_runs_in_pytorch():
    def fn(x):
        y = x + 1
        y[1:].as_strided((2,), (2,)).zero_()
        return y

    with pytest.warns(RuntimeWarning, match="as_strided.*PyTorch runs this graph"):
        assert torch.compile(fn, backend="castiron")(torch.ones(5)).tolist() == [2, 0, 2, 0, 2]
    with pytest.raises(RuntimeError, match="AOTAutograd, which castiron traces with, fails"):
        torch.compile(fn, backend="castiron", options={"strict": True})(torch.ones(5))


def test_a_graph_that_castiron_cannot_hold_runs_in_pytorch():
    def double(x):
        return x * 2

    x = torch.ones(3, device="meta")
    with pytest.warns(RuntimeWarning, match="PyTorch runs this graph"):
        assert torch.compile(double, backend="castiron")(x).is_meta
        assert castiron.explain(double, x).fallbacks == ["aten.mul.Tensor"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_internal_failure_names_stage_and_line_and_can_be_reproduced(monkeypatch, tmp_path, dynamic):
    def broken(*_):
        raise ZeroDivisionError("planted")

    def fn(x):
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) if dynamic else x * torch.tensor([1.0, 2, 3])
        return y.softmax(-1)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("castiron.plan.memory.lifetimes_of", broken)
    error = failure_of(fn, torch.randn(4, 3), dynamic=dynamic)
    assert isinstance(error, castiron.InternalError)
    assert "while planning the inference graph" in str(error) and f"{__file__}:" in str(error)
    script = str(error).rpartition("reproduces it: ")[2]
    with pytest.raises(ZeroDivisionError, match="planted"):
        runpy.run_path(script)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_only_on_a_terminal(monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    with progress.progress("tracing") as say:
        say("building")
        while terminal and "building" not in stream.getvalue():
            time.sleep(0.01)
    assert stream.getvalue().endswith("\r\x1b[K") if terminal else stream.getvalue() == ""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_tensors_are_left_to_pytorch():
    x = torch.randn(4, 4)
    for fn, arg in (lambda x: (x + x).to_dense(), x.to_mkldnn()), (lambda x: x.to_mkldnn().to_dense() * 2, x):
        with pytest.warns(RuntimeWarning, match="oneDNN"):
            torch.testing.assert_close(torch.compile(fn, backend="castiron")(arg), x * 2)
