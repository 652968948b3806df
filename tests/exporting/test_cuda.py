"""Exports for NVIDIA GPUs: made with none, run on a mock driver, and run on a real one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import castiron
from castiron.backends.cuda import CudaBackend
from castiron.exporting import builds
from castiron.ir.kernel import can_fail
from castiron.pipeline import compile_frozen, optimise, write_program
from castiron.targets.binary import Binary
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.toolchain import compile_kernels
from helpers.exporting_cases import (
    Tagger,
    check_tagger,
    export_mlp,
    export_tagger,
    mlp,
    module,
    run_example,
    tagger_inputs,
)


class Counter(nn.Module):
    """It has state, writes an input, checks an index, and reads a size back."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(8), persistent=False)
        self.register_buffer("calls", torch.tensor(100))

    def forward(self, ids, seen):
        self.counts.index_add_(0, ids, torch.ones_like(ids, dtype=torch.float32))
        self.calls.add_(1)
        seen.add_(1)
        return self.counts * 1, torch.arange(self.calls.item())[100:]


def export_counter(path, **settings):
    arguments, sizes = (torch.tensor([1, 2]), torch.zeros(2)), ({0: Dim.DYNAMIC}, None)
    return castiron.export(Counter(), arguments, path, sizes, target="cuda", **settings)


def test_cubins_and_ptx_are_embedded_with_no_path_of_this_machine(tmp_path):
    pytest.importorskip("triton")
    model = nn.Sequential(nn.ReLU())
    folder = castiron.export(model, (torch.ones(100),), tmp_path / "out", target="cuda", archs=["sm_89"])
    library = (folder / "libmodel.so").read_bytes()
    assert library.count(b"\x7fELF") >= 2 and b".target sm_80" in library
    assert set(re.findall(rb"\.version (\S+)", library)) == {b"8.0"}
    assert not re.search(rb"castiron-\w|site-packages", library)
    if not torch.cuda.is_available():
        done, _ = run_example([folder / "model_run"], tmp_path, {"input": torch.ones(100)})
        assert done.returncode == 1 and "needs an NVIDIA GPU" in done.stderr


ON_THE_MOCK = """
import ctypes, sys, castiron, numpy as np
driver = ctypes.CDLL("libcuda.so.1")
count = lambda name: ctypes.c_int.in_dll(driver, name).value
for graphs, spoils in ((False, 0), (True, 1), (True, 0)):
    ctypes.c_int.in_dll(driver, "mock_spoils_captures").value = spoils
    run, seen = castiron.load(sys.argv[1], device=1, cuda_graphs=graphs), np.zeros(2, "float32")
    assert run.arch == "sm_90"
    for call in range(4):
        before = count("mock_allocations")
        try:
            run(np.array([1, 8]), seen.copy())
        except IndexError:
            run.reset()
        else:
            sys.exit("no error")
        run(np.array([7, 7]), seen)
        counts, calls = run(np.array([7, 0]), seen)
        assert counts.tolist() == [1, 0, 0, 0, 0, 0, 0, 3] and calls.tolist() == [100, 101]
    assert seen.tolist() == [8, 8] and count("mock_allocations") == before
    assert (count("mock_replays") > 0) == (graphs and not spoils) and not count("mock_context_waits")
"""

ON_TWO_STREAMS = """
import ctypes, sys
driver, library = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(sys.argv[1] + "/libmodel.so")
model, session, output = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(152)
assert not library.model_create(None, ctypes.byref(model))
assert not library.model_open_session(model, 1, ctypes.byref(session))  # CASTIRON_ASYNC
for stream in (8, 8, 16, 16, 8):
    before = ctypes.c_int.in_dll(driver, "mock_waits").value
    assert not library.model_run(session, 0, None, 0, output, 1, ctypes.c_void_p(stream))
    print(ctypes.c_int.in_dll(driver, "mock_waits").value - before)
"""

WHILE_QUEUED = """
import ctypes, struct, sys
driver, library = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(sys.argv[1] + "/libmodel.so")
model, session, output = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.create_string_buffer(152)
ids, found = (ctypes.c_int64 * 999)(), (ctypes.c_float * 999)()
def run(count):
    tensor = struct.pack("P3i16q", ctypes.addressof(ids), 0x4000, 2, 1, count, *[0] * 15)
    return library.model_run(session, 0, tensor, 1, output, 1, None)
def last():
    assert not library.model_copy(session, output, found, ctypes.c_size_t(4 * 999), 1)
    return found[0]
assert not library.model_create(None, ctypes.byref(model))
assert not library.model_open_session(model, 1, ctypes.byref(session))  # CASTIRON_ASYNC
print(run(2), run(998), library.model_swap_weights(model, sys.argv[2].encode()), last(), run(2), last())
print(run(2), library.model_swap_weights(model, sys.argv[2].encode()), run(2), last())
ids[1] = -1 << 40
print(run(2), run(3), library.model_wait(session), run(3), ctypes.c_int.in_dll(driver, "mock_context_waits").value)
run(2)
library.model_destroy(model)
library.model_close_session(session)
"""


@pytest.fixture
def mock_gpu(tmp_path, monkeypatch):
    """Exports for a GPU get CPU kernels, which a mock driver runs in a process with this environment."""

    def kernels_for_the_mock(backend, kernels, store):
        for kernel, binary in zip(kernels, compile_kernels(kernels, host_target(), store), strict=True):
            (path := tmp_path / f"{binary.symbol}.so").write_bytes(binary.image)
            image = f"{len(kernel.arguments)} {len(kernel.sizes)} {can_fail(kernel):d} {path}"
            yield Binary(
                binary.source, b"too new" if backend.target.arch == "sm_120" else image.encode(), binary.symbol, 32
            )

    def programs_for_the_mock(graph, weights, options, targets, checks):
        return None, write_program(optimise(graph, options, targets), options, {"cpu": host_target()})

    monkeypatch.setattr(CudaBackend, "export_kernels", kernels_for_the_mock)
    monkeypatch.setattr(builds, "compile_frozen", programs_for_the_mock)
    driver = Path(__file__).with_name("strict_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", driver, "-o", "libcuda.so.1", "-ldl"], cwd=tmp_path, check=True)
    return {"LD_LIBRARY_PATH": str(tmp_path)}


def test_against_a_mock_driver(tmp_path, mock_gpu):
    folder = export_counter(tmp_path / "out", archs=["sm_90", "sm_120"])
    env, source = mock_gpu, Path(castiron.__file__).parents[1]
    subprocess.run([sys.executable, "-c", ON_THE_MOCK, folder], env=os.environ | env, cwd=source, check=True)
    inputs = {"ids": torch.tensor([3]), "seen": torch.zeros(2)}
    for arch, words in (("86", "on compute_80"), ("120", "on compute_80"), ("75", "this GPU is sm_75")):
        done, _ = run_example([folder / "model_run"], tmp_path, inputs, "--repeat", "1", env=env | {"MOCK_ARCH": arch})
        assert words in done.stdout + done.stderr


def test_a_run_on_another_stream_waits_for_the_last(tmp_path, mock_gpu):
    model = type("Ramp", (nn.Module,), {"forward": lambda self: torch.arange(999.0).sin()})()
    folder = castiron.export(model, (), tmp_path / "out", target="cuda", archs=["sm_90"])
    done = subprocess.run([sys.executable, "-c", ON_TWO_STREAMS, folder], env=mock_gpu, capture_output=True, text=True)
    assert done.stdout.split() == ["0", "0", "1", "0", "1"], done.stderr


def test_weights_are_prepared_on_the_gpu(tmp_path, mock_gpu, monkeypatch):
    monkeypatch.setattr(
        builds, "compile_frozen", lambda *args, checks: compile_frozen(*args[:3], {"cpu": host_target()})
    )
    model = type("Folded", (nn.Module,), {"forward": lambda self, x: x * (self.table.softmax(0) @ self.table).sum(0)})()
    model.register_buffer("table", torch.randn(40, 40))
    x = torch.randn(40)
    folder = castiron.export(model, (x,), tmp_path / "out", target="cuda", archs=["sm_90"])
    done, outputs = run_example([folder / "model_run"], tmp_path, {"x": x}, env=mock_gpu)
    assert not done.returncode, done.stderr
    assert_close(outputs["output_0"], model(x), atol=1e-4, rtol=1e-4)


def test_a_queued_run_keeps_its_memory_its_weights_and_its_error(tmp_path, mock_gpu):
    def forward(self, ids):
        return self.table[ids] if ids.shape[0] % 2 == 0 else None

    model, other = type("Lookup", (nn.Module,), {"forward": forward})(), tmp_path / "other.safetensors"
    model.register_buffer("table", torch.ones(600_000))  # which is uploaded in parts
    save_file({"table": model.table * 2}, other)
    example, sizes = (torch.arange(4),), ({0: Dim.AUTO},)
    folder = castiron.export(model, example, tmp_path / "out", sizes, target="cuda", archs=["sm_90"])
    command = [sys.executable, "-c", WHILE_QUEUED, folder, other]
    done = subprocess.run(command, env=mock_gpu, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["0 0 0 1.0 0 2.0", "0 0 0 2.0", "0 3 0 2 0"] and not done.returncode, (
        done.stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize("archs", [None, ["sm_87"]], ids=["cubin", "ptx"])
def test_the_mlp_on_a_gpu(tmp_path, archs):
    model = mlp()
    run = castiron.load(export_mlp(model, tmp_path / "out", target="cuda", archs=archs))
    assert (run.arch == "compute_80") == bool(archs)
    for x in (torch.randn(1, 10), torch.randn(1024, 10)):
        assert_close(run(x), model(x))
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_close(run(x.cuda()), model(x).cuda())


@pytest.mark.gpu
def test_a_model_that_is_on_a_gpu_exports_and_reports_a_bad_index(tmp_path):
    model, (ids, mask) = Tagger().cuda(), (x.cuda() for x in tagger_inputs())
    sizes = {0: Dim("batch"), 1: Dim("length", max=64)}
    folder = castiron.export(model, (ids, mask), tmp_path / "out", (sizes, sizes), target="cuda")
    run = castiron.load(folder)
    with pytest.raises(IndexError, match="exporting_cases.py"):
        run(ids + 50, mask)
    assert_close(run(ids, mask), model(ids, mask), atol=1e-4, rtol=1e-4)
    check_tagger(model.cpu(), [folder / "model_run"], tmp_path, env=os.environ)
    package = torch._inductor.aoti_load_package(str(export_tagger(model, tmp_path / "model.pt2", target="cuda")))
    assert_close(tuple(package(ids, mask)), run(ids, mask))


@pytest.mark.gpu
def test_a_package_queues_its_work_on_the_given_stream_and_waits_only_for_its_checks(tmp_path):
    def forward(self, ids):
        x = self.table[ids.t()].sum(0)
        for _ in range(20):
            x = (x @ self.table).tanh()
        return x, x.sum(0)

    model, ids = module(forward, table=torch.randn(2048, 2048) / 45).cuda(), torch.randint(2048, (2, 4096)).cuda().t()
    package = torch._inductor.aoti_load_package(str(castiron.export(model, (ids,), tmp_path / "m.pt2", target="cuda")))
    expected, side = model(ids), torch.cuda.Stream()
    with torch.cuda.stream(side):
        for _ in range(2):
            torch.cuda.synchronize()
            results = package(ids)
        assert not side.query()
        assert_close(tuple(results), expected, atol=1e-2, rtol=1e-3)
        with pytest.raises(RuntimeError):  # PyTorch 2.11 doesn't pass the message on
            package(ids + 2048)
        assert_close(tuple(package(ids)), expected, atol=1e-2, rtol=1e-3)


@pytest.mark.gpu
def test_an_exported_convolution_follows_cudnns_setting_for_tf32(tmp_path):
    model, x = nn.Conv2d(64, 64, 3).cuda(), torch.randn(8, 64, 32, 32, device="cuda")
    exact, errors = nn.functional.conv2d(x.double(), model.weight.double(), model.bias.double()), []
    torch.set_float32_matmul_precision("high")
    try:
        for allowed in (False, True):
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
                run = castiron.load(castiron.export(model, (x,), tmp_path / "out", target="cuda"))
            errors.append((run(x) - exact).abs().max())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert errors[0] < 2e-5 < errors[1]


@pytest.mark.gpu
def test_state_and_cuda_graphs_on_a_gpu(tmp_path):
    run, seen = castiron.load(export_counter(tmp_path / "out"), cuda_graphs=True), torch.zeros(2)
    for call in range(1, 6):
        counts, calls = run(torch.tensor([7, 7, call]), seen)
        assert counts[7] == 2 * call and counts[call] == 1 and len(calls) == call and seen[0] == call
    run.reset()
    assert run(torch.tensor([0]), seen)[0].sum() == 1


class Matmuls(nn.Module):
    """A matmul with a bias, one with a matrix added, a batch of them, and one of two transposed operands."""

    def __init__(self):
        super().__init__()
        self.up, self.square = nn.Linear(256, 512), nn.Parameter(torch.randn(512, 512) / 16)

    def forward(self, x):
        hidden = self.up(x)
        hidden = torch.addmm(hidden, hidden, self.square)
        heads = hidden.unflatten(1, (2, 256)).transpose(0, 1)
        return heads @ self.square[:, :256].unflatten(0, (2, 256)), self.square.T @ hidden.T


def export_matmuls(model, path, **settings):
    example = torch.ones(512, 256, dtype=model.square.dtype)
    return castiron.export(model, (example,), path, ({0: Dim("rows")},), target="cuda", cublaslt=True, **settings)


def test_cublaslt_against_a_mock(tmp_path, mock_gpu):
    model = Matmuls()
    runner = export_matmuls(model, tmp_path / "out", archs=["sm_89"]) / "model_run"
    if not torch.cuda.is_available():
        done, _ = run_example([runner], tmp_path, {"x": torch.ones(2, 256)}, env=mock_gpu)
        assert done.returncode == 1 and "libcublasLt.so.12 was found" in done.stderr
    source = Path(__file__).with_name("mock_cublaslt.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "libcuda.so.1", "-o", "libcublasLt.so.13"], cwd=tmp_path, check=True
    )
    for x in (torch.randn(1, 256), torch.randn(7, 256)):
        done, outputs = run_example([runner], tmp_path, {"x": x}, env=mock_gpu)
        assert done.stdout.count("matmul") == 4, done.stderr
        assert_close((outputs["output_0"], outputs["output_1"]), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
def test_cublaslt_on_a_gpu(tmp_path, dtype, tolerance):
    model = Matmuls().to(dtype)
    folder = export_matmuls(model, tmp_path / "out")
    assert "ci_matmul const" in (folder / "src/tables.c").read_text()
    for graphs in (False, True):
        run = castiron.load(folder, cuda_graphs=graphs)
        for rows in (512, 1, 33, 33, 33, 33):
            x = torch.randn(rows, 256, dtype=dtype)
            assert_close(run(x), model(x), atol=tolerance, rtol=tolerance)
