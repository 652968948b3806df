"""A convolution that writes into a given tensor must give what the plain call does."""

import pytest
import torch
from torch.testing import assert_close

from castiron.compat.cuda_graphs import convolve_into
from castiron.frontend.host import Eager, Slot, Wanted
from castiron.passes.matmul.library_convolution import Convolve
from castiron.serving.out_variants import convolution_into


def eager(rank, groups, transposed=False, padding=1):
    args = Slot(0), Slot(1), None, [2] * rank, [padding] * rank, [1] * rank, transposed, [0] * rank, groups
    wanted = Wanted(0, torch.float32, "cpu", tuple(range(rank + 2)), None, None, False)
    return Eager("aten::convolution.default", args, {}, "", 2, (wanted,), ())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("groups", "taps"), [(1, 3), (2, 3), (8, 3), (1, 1)])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_convolution_writes_its_result(device, rank, groups, taps):
    shapes = (3, *[9] * rank, 8), (16, *[taps] * rank, 8 // groups)
    image, filters = (torch.randn(shape, device=device).movedim(-1, 1) for shape in shapes)
    convolve = Convolve("output", (2,) * rank, (taps // 2,) * rank, (1,) * rank)
    for function, sizes in (convolve, [groups, 3, 16, *[5] * rank]), (eager(rank, groups, padding=taps // 2), []):
        (want,) = function(image, filters, *sizes)
        convolution_into(function)(got := torch.full_like(want, torch.nan), image, filters, *sizes)
        assert_close(got, want, rtol=0.02, atol=0.05)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_cudnn_writes_only_the_layout_that_pytorch_would_choose(monkeypatch, layout):
    calls = []
    monkeypatch.setattr(torch._C, "_select_conv_backend", lambda *_: torch._C._ConvBackend.Cudnn)
    monkeypatch.setattr(torch._C, "_conv_determine_backend_memory_format", lambda *_: torch.channels_last)
    monkeypatch.setattr(torch.ops.aten.cudnn_convolution, "out", lambda *_, out: calls.append(out.stride()))
    result = torch.empty(3, 16, 5, 5, memory_format=layout)
    written = convolve_into(result, torch.randn(3, 8, 5, 5), torch.randn(16, 8, 1, 1), [1], [0], [1])
    assert (written, calls) == ((True, [result.stride()]) if layout == torch.channels_last else (False, []))


def test_a_transposed_convolution_has_no_out_variant():
    assert convolution_into(eager(2, 1, transposed=True)) is None
    assert convolution_into(Convolve("input gradient", (1, 1), (1, 1), (1, 1))) is None
