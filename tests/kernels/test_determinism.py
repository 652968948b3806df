"""Under torch.use_deterministic_algorithms, every run gives the same bits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from castiron.interpret import kernel
from helpers.scheduling import Compiled


def collisions(x, index):
    rows = index[:, None].expand_as(x)
    return (
        torch.zeros_like(x[:7]).index_add(0, index, x),
        torch.zeros_like(x[0]).scatter_add(0, rows.flatten(), x.flatten()),
        torch.zeros_like(x[:7]).scatter(0, rows, x),
        torch.ops.aten.embedding_dense_backward(x, index, 7, -1, False),
    )


def sums(x, index):
    return x.sum(), x.sum(0), x.flatten().cumsum(0), x.t() @ x, F.layer_norm(x, x.shape[1:]).square().mean(0)


def arguments(rows, device="cpu"):
    return torch.randn(rows, 48, device=device), torch.randint(7, (rows,), device=device)


@pytest.fixture
def deterministic_mode():
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("fn", [collisions, sums])
def test_every_run_gives_the_same_bits(fn, device, deterministic_mode):
    torch.set_num_threads(4)
    compiled, (x, index) = torch.compile(fn, backend="castiron"), arguments(5000, device)
    first = compiled(x, index)
    for _ in range(5):
        assert all(map(torch.equal, compiled(x, index), first))
    torch.use_deterministic_algorithms(False)
    expected = [result.float().to(device) for result in fn(x.cpu().double(), index.cpu())]
    torch.testing.assert_close(list(first), expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("fn", [collisions, sums])
def test_a_gpu_schedule_needs_no_atomics(fn, monkeypatch):
    """With every write made plain, the interpreter objects to any two that could land in either order."""
    write = kernel._Run._write
    monkeypatch.setattr(kernel._Run, "_write", lambda run, s, live: write(run, replace(s, atomic=False), live))
    args = arguments(12)
    found = Compiled(fn, "interpreted-gpu", deterministic=True).run(*args)
    torch.testing.assert_close(found, fn(*args), rtol=1e-4, atol=1e-4)
