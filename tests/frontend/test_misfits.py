"""Arguments that eager refuses and PyTorch's tracing lets pass. Kernels would go out of bounds on them."""

import re

import pytest
import torch
import torch.nn.functional as F

ROWS, MASK = torch.tensor([0, 1, 2]), torch.tensor([True, False, True, True])

# Each gets a tensor of [4, 3].
PROGRAMS = {
    "too few values": lambda x: x.index_put((ROWS,), x[:2]),
    "values with another dimension": lambda x: x.index_put((ROWS,), x[:3].expand(2, 3, 3)),
    "narrow values for a mask": lambda x: x.index_put((MASK,), x[:3, :2]),
    "a long mask": lambda x: x[:3].index_put((MASK,), x[0]),
    "a long mask beside positions": lambda x: x[:3].index_put((MASK, ROWS), x[0, 0]),
    "fractional positions": lambda x: x.index_select(0, x[0] * 0),
    "index_add": lambda x: x[:, :2].index_add(0, ROWS, x[:3]),
    "put": lambda x: x.put(ROWS, x[0, :2]),
    "masked_select": lambda x: x.masked_select(MASK),
    "slice_scatter": lambda x: x.slice_scatter(x[:3], 0, 3),
    "select_scatter": lambda x: x.select_scatter(x[:, 0], 0, 3),
    "diagonal_scatter": lambda x: x.diagonal_scatter(x[:, 0]),
    "bincount": lambda x: ROWS.bincount(x[0, :2]),
    "nll_loss": lambda x: F.nll_loss(x.view(1, 3, 2, 2), ROWS[:2].view(1, 2, 1)),
    "no such dimension": lambda x: x.cumsum(2),
    "mixed dtypes": lambda x: x @ x.t().double(),
}


@pytest.mark.parametrize("name", PROGRAMS)
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_error_is_eagers(name):
    if torch.__version__ < "2.13" and name in ("diagonal_scatter", "no such dimension"):
        pytest.skip("Dynamo refuses it, in its own words")
    x = torch.randn(4, 3)
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        PROGRAMS[name](x)
    with pytest.raises(eagers.type, match=re.escape(str(eagers.value))):
        torch.compile(PROGRAMS[name], backend="castiron", fullgraph=True)(x)


def test_sizes_that_vary_are_checked_at_each_call():
    compiled = torch.compile(lambda x, y: x.index_put((ROWS,), y[2:]), backend="castiron", dynamic=True)
    assert compiled(torch.zeros(7), torch.ones(5)).sum() == 3
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(torch.zeros(7), torch.ones(4))


def test_a_mask_of_one_element_is_broadcast_against_another():
    def fn(x, rows, columns):
        return x.index_put((rows, columns), x.new_ones(()))

    compiled, x, one = torch.compile(fn, backend="castiron"), torch.zeros(4, 4), torch.arange(4) == 1
    for masks in ((one, MASK), (MASK, one)):
        assert compiled(x, *masks).equal(fn(x, *masks))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        compiled(x, MASK, torch.arange(4) < 2)
