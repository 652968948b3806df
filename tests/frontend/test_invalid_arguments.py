"""Arguments that eager refuses and PyTorch's tracing lets pass."""

import operator
import re

import pytest
import torch
import torch.nn.functional as F

import castiron
from helpers.exporting_cases import module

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
    "argmax of a mask": lambda x: (x > 0).argmax(1),
    "softmax of integers": lambda x: x.long().softmax(1),
    "a difference of masks": lambda x: x - (x > 0),
    "a fill that overflows": lambda x: x.half().masked_fill(x > 0, -1e9),
    "a byte that overflows": lambda x: x.byte().masked_fill(x > 0, 300),
    "a norm of mixed dtypes": lambda x: F.layer_norm(x, [3], x[0].double()),
    "a batch norm of bytes": lambda x: F.batch_norm(x.byte(), x[0], x[1].abs()),
    "a blend of labels": lambda x: F.interpolate(x.long()[None, None], size=9, mode="bilinear"),
    "antialiasing in half precision": lambda x: F.interpolate(x.half()[None, None], 3, mode="bilinear", antialias=True),
    "hardshrink of integers": lambda x: F.hardshrink(x.long()),
    "a wider out": lambda x: torch.complex(x, x, out=torch.empty(4, 3, dtype=torch.complex128)),
    "an out that must match": lambda x: torch.amax(x, 0, out=torch.empty(3, dtype=torch.float64)),
    "bytes scaled in place": lambda x: x.byte().mul_(0.5),
    "integers divided in place": lambda x: operator.itruediv(x.long(), 2),
    "a list of integers scaled in place": lambda x: (torch._foreach_mul_([y := x.long()], 0.5), y)[1],
    "a complex number added in place": lambda x: x.clone().add_(1j),
    "a mask summed in place": lambda x: (x > 0).cumsum_(0),
    "dropout of bytes": lambda x: F.dropout1d(x.byte()),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.filterwarnings("ignore:.*PyTorch runs this graph")
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_the_error_is_eagers(name):
    x = torch.randn(4, 3)
    with pytest.raises((RuntimeError, IndexError)) as dynamos:
        torch.compile(PROGRAMS[name], backend="eager", fullgraph=True)(x)
    if isinstance(dynamos.value, torch._dynamo.exc.TorchDynamoException):
        pytest.skip("this release's Dynamo refuses it, in its own words")
    torch.compiler.reset()
    with pytest.raises((RuntimeError, IndexError)) as eagers:
        PROGRAMS[name](x)
    with pytest.raises(eagers.type, match=re.escape(str(eagers.value))):
        torch.compile(PROGRAMS[name], backend="castiron", fullgraph=True)(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_that_eager_can_cast_is_compiled(dynamic, device):
    def fn(low, wide, counts, divisors):
        low += wide
        counts %= divisors
        counts += len(wide)
        return torch.add(low, 1, out=torch.empty_like(wide)), low, counts, wide.gt_(0)

    def args():
        values = torch.arange(1, 6, device=device)
        return values.half(), values.float(), values.int() + 7, values

    compiled = torch.compile(fn, backend="castiron", fullgraph=True, dynamic=dynamic, options={"strict": True})
    torch.testing.assert_close(compiled(*args()), fn(*args()))


GPU_PROGRAMS = {
    "distances in half precision": lambda x: torch.cdist(x.half(), x.half(), 1),
    "too many dimensions": lambda x: x.view(*[1] * 23, 4, 3).median(-1).values,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_PROGRAMS)
def test_what_eager_refuses_on_a_gpu_is_refused(name):
    x = torch.randn(4, 3, device="cuda")
    with pytest.raises(RuntimeError) as eagers:
        GPU_PROGRAMS[name](x)
    with pytest.raises(eagers.type, match=re.escape(str(eagers.value))):
        torch.compile(GPU_PROGRAMS[name], backend="castiron", fullgraph=True)(x)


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


@pytest.mark.parametrize("wrong", ["input", "target"])
def test_binary_cross_entropy_takes_only_probabilities(wrong, device):
    args = {"input": torch.rand(3, 4, device=device), "target": torch.rand(3, 4, device=device)}
    loss = torch.compile(lambda input, target: F.binary_cross_entropy(input, target), backend="castiron")
    torch.testing.assert_close(loss(**args), F.binary_cross_entropy(**args))
    for value in (-0.1, 1.5, torch.nan):
        args[wrong][1, 2] = value
        with pytest.raises(RuntimeError, match=f"all elements of {wrong} should be between 0 and 1"):
            loss(**args)


def test_a_fill_that_varies_must_fit():
    fill = torch.compile(lambda x, n: x.masked_fill(x > 0, n), backend="castiron", dynamic=True)
    x = torch.ones(2, dtype=torch.uint8)
    assert [fill(x, n).tolist() for n in (7, 255)] == [[7, 7], [255, 255]]
    with pytest.raises(RuntimeError, match="without overflow"):
        fill(x, 256)


def test_an_export_gives_eagers_error(tmp_path):
    model = module(lambda self, x: x.softmax(1))
    with pytest.raises(RuntimeError, match=r"not implemented for 'Long'.*softmax"):
        castiron.export(model, (torch.ones(2, 3, dtype=torch.long),), tmp_path / "out")
