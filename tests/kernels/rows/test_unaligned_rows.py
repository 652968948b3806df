"""Many rows whose length is no multiple of 16 bytes, which a GPU reads element by element."""

import pytest
import torch
import torch.nn.functional as F

from helpers.scheduling import check


@pytest.mark.parametrize("machine", ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("width", "dtype"), [(3, torch.float32), (197, torch.bfloat16), (197, torch.float32)])
def test_every_row_is_normalised_though_the_last_block_is_part_full(machine, width, dtype):
    rows = 40_003 if machine == "cuda" else 1003 if width == 3 else 103
    args = torch.randn(rows, width, dtype=dtype), torch.randn(width, dtype=dtype)
    tolerance = 1e-3 if dtype == torch.float32 else 2e-2
    check(lambda x, weight: F.layer_norm(x, weight.shape, weight), args, machine=machine, tolerance=tolerance)
