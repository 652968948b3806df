"""A convolution that writes into a given tensor must give what the plain call does."""

import pytest
import torch
from torch.testing import assert_close

from castiron.frontend.host import Eager, Slot, Wanted
from castiron.passes.matmul.library_convolution import Convolve
from castiron.serving.out_variants import convolution_into


def eager(rank, groups, transposed=False):
    args = Slot(0), Slot(1), None, [2] * rank, [1] * rank, [1] * rank, transposed, [0] * rank, groups
    wanted = Wanted(0, torch.float32, "cpu", tuple(range(rank + 2)), None, None, False)
    return Eager("aten::convolution.default", args, {}, "", 2, (wanted,), ())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("groups", [1, 2, 8])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_convolution_writes_its_result(device, rank, groups):
    shapes = (3, *[9] * rank, 8), (16, *[3] * rank, 8 // groups)
    image, filters = (torch.randn(shape, device=device).movedim(-1, 1) for shape in shapes)
    convolve = Convolve("output", (2,) * rank, (1,) * rank, (1,) * rank)
    for function, sizes in (convolve, [groups, 3, 16, *[5] * rank]), (eager(rank, groups), []):
        (want,) = function(image, filters, *sizes)
        convolution_into(function)(got := torch.full_like(want, torch.nan), image, filters, *sizes)
        assert_close(got, want, rtol=0.02, atol=0.05)


def test_a_transposed_convolution_has_no_out_variant():
    assert convolution_into(eager(2, 1, transposed=True)) is None
    assert convolution_into(Convolve("input gradient", (1, 1), (1, 1), (1, 1))) is None
