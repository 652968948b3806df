"""Wide rows with column sums, which a CPU takes two at a time."""

import pytest
import torch
import torch.nn.functional as F
from scheduling import check

from castiron.kernels import row_pairs


@pytest.fixture
def paired(monkeypatch):
    built, build = [], row_pairs._RowPairs.build
    monkeypatch.setattr(row_pairs._RowPairs, "build", lambda self: built.append(self) or build(self))
    return built


def by_hand(x, weight, bias):
    """It also stores a value of each row, and takes a maximum down the columns."""
    scale = x.square().mean(1, keepdim=True).rsqrt()
    return x * scale * weight + bias, scale, (x * scale).sum(0), x.amax(0)


@pytest.mark.parametrize(("rows", "width", "pairs"), [(130, 4099, True), (131, 4096, False)])
def test_a_norm_written_by_hand(paired, rows, width, pairs):
    check(by_hand, (torch.randn(rows, width), torch.randn(width), torch.randn(width)), machine="cpu")
    assert bool(paired) == pairs


def test_the_backward_of_a_layer_norm_whose_width_varies(paired):
    def fn(x, weight, bias):
        return F.layer_norm(x.view(128, -1), weight.shape, weight, bias)

    calls = [[torch.randn(n, requires_grad=True) for n in (128 * width, width, width)] for width in (4100, 37)]
    check(fn, *calls, machine="cpu", dynamic=True)
    assert paired
