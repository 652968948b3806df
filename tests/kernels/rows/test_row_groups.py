"""Rows that a CPU takes several at a time: wide ones with column sums, and short ones."""

import pytest
import torch
import torch.nn.functional as F

from castiron.kernels.rows.cpu_family import CpuRows
from helpers.scheduling import check


@pytest.fixture
def grouped(monkeypatch):
    built, build = [], CpuRows.build

    def noting(self, config, name):
        built.extend([config] * (config.together > 1))
        return build(self, config, name)

    monkeypatch.setattr(CpuRows, "build", noting)
    return built


def by_hand(x, weight, bias):
    """It also stores a value of each row, and takes a maximum down the columns."""
    scale = x.square().mean(1, keepdim=True).rsqrt()
    return x * scale * weight + bias, scale, (x * scale).sum(0), x.amax(0)


@pytest.mark.parametrize(("rows", "width", "pairs"), [(130, 4099, True), (131, 4096, False)])
def test_a_norm_written_by_hand(grouped, rows, width, pairs):
    check(by_hand, (torch.randn(rows, width), torch.randn(width), torch.randn(width)), machine="cpu")
    assert bool(grouped) == pairs


def test_the_backward_of_a_layer_norm_whose_width_varies(grouped):
    def fn(x, weight, bias):
        return F.layer_norm(x.view(128, -1), weight.shape, weight, bias)

    calls = [[torch.randn(n, requires_grad=True) for n in (128 * width, width, width)] for width in (4100, 37)]
    check(fn, *calls, machine="cpu", dynamic=True)
    assert grouped


@pytest.mark.parametrize(("shape", "dtype"), [((301, 32), torch.bfloat16), ((30, 9, 37), torch.float32)])
def test_short_rows_whose_last_group_is_cut_short(grouped, shape, dtype):
    def fn(x, scale, weight):
        return torch.native_layer_norm(x * scale, weight.shape, weight, None, 1e-5)

    check(fn, [torch.randn(size, dtype=dtype) for size in (shape, (shape[-2], 1), shape[-1:])], machine="cpu")
    assert [config.together for config in grouped] == [4]


def test_short_rows_of_any_number_and_length(grouped):
    calls = [(torch.randn(shape),) for shape in ((400, 64), (2, 3), (7, 300))]
    check(lambda x: x * x.square().mean(1, keepdim=True).rsqrt(), *calls, machine="cpu", dynamic=True)
    assert grouped
