"""Programs that the fuzzer once found a fault with, as it printed them."""

import collections

import pytest

from tools.fuzz.case import Case
from tools.fuzz.stages import check

CASES = {
    "a width that is only positive because its loop runs": Case(
        """
        x0 = data([b, 5], 'float64', 0)
        v0 = x0[:, 1:-1]
        v1 = F.layer_norm(v0, v0.shape[-1:])
        return [v1]
        """,
        ((6, 4, 8), (24, 24, 24)),
    ),
    "early sums of a row that is also gathered": Case(
        """
        x1 = data([a, b], 'float32', 87)
        x2 = data([b], 'int64', 67)
        x3 = data([c], 'float32', 3, layout='shifted')
        v1 = F.layer_norm(x1, x1.shape[-1:])
        v2 = F.softplus(v1)
        v3 = v1[:, (x2 * 37 % v1.shape[1])[:, None] * ((x2 * 37 % v1.shape[1]) > 0)]
        v4 = F.layer_norm(v2, v2.shape[-1:], x3, x3)
        return [v3, v4]
        """,
        ((2, 2, 2), (3, 3, 3)),
    ),
    "a guard that holds past the end of a row": Case(
        """
        x0 = data([a, b], 'int8', 87)
        x1 = data([a], 'int64', 67)
        v0 = x0.index_select(0, (x1 * 37 % x0.shape[0]))
        v1 = torch.cat([v0.flatten(), v0.flatten()])
        return [v1]
        """,
        ((3, 9, 3), (2, 9, 3)),
    ),
    "a read of at most one element, and there is none": Case(
        """
        x0 = data([1, 1], 'float32', 0)
        v0 = x0[(x0 > 9)]
        v1 = v0[..., None].expand(*v0.shape, 2).clone()
        return [v1]
        """
    ),
    "a read of at most one row, and there is none": Case(
        """
        x0 = data([1], 'float32', 0)
        x1 = data([1, 40], 'float32', 0)
        v0 = x1[(x0 > 9)]
        v1 = v0[:, None].expand(v0.shape[0], 3, 40).sum((0, 1))
        v2 = v0[:, :1].expand(v0.shape[0], 5).exp()
        return [v1, v2]
        """
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_regression(name, device):
    tally, stages = collections.Counter(), ["graph", "cpu", "cuda", "compiled"] if device == "cpu" else ["compiled"]
    assert check(CASES[name], stages, device, tally) is None
    assert list(tally) == stages
