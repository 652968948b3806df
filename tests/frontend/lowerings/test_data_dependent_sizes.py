"""Operators whose results have sizes that come from the data."""

import pytest
import torch

from castiron.ir.program import ReadBack
from helpers.scheduling import Compiled, check


def read_backs(compiled):
    return [len(step.symbols) for step in compiled.programs[0].steps if isinstance(step, ReadBack)]


def some_all_and_none(*shape):
    x = torch.randn(shape)
    return [(x,), (x.abs() + 1,), (-x.abs(),)]


@pytest.mark.parametrize("shape", [(5, 7), (3, 40), (9001,)])
def test_equal_masks_share_one_read_back(machine, shape):
    def fn(x):
        return x[x > 0], (x * 2).masked_select(x > 0).sum(), (x > 0).nonzero()

    compiled = check(fn, *some_all_and_none(*shape), machine=machine, strict=True)
    assert read_backs(compiled) == [1]


def test_independent_sizes_come_back_together(machine):
    compiled = check(lambda x: (x[x > 0], x[x < -1]), *some_all_and_none(50), machine=machine, strict=True)
    assert read_backs(compiled) == [2]


def test_masks_on_some_dimensions_and_beside_other_indices(machine):
    def fn(x, rows, columns):
        return x[rows > 0] * 2, x[:, columns > 0], x[rows > 0, :, columns[:1].long() * 0], x.nonzero_static(size=7)

    x = torch.randn(6, 5, 4).relu().requires_grad_()
    check(fn, (x, torch.randn(6), torch.randn(5)), (x, -torch.ones(6), torch.ones(5)), machine=machine, strict=True)


def test_one_compile_picks_from_every_shape(machine):
    calls = [(torch.randn(shape),) for shape in [(5, 7), (2, 3), (40, 300)]]
    assert len(check(lambda x: x[x > 0].cumsum(0), *calls, machine=machine, dynamic=True, tolerance=1e-3).programs) == 1


def test_writing_through_a_mask(machine):
    def fn(x, source):
        y = x.clone()
        y[x > 0] = x[x > 0].flip(0)
        return y + x.masked_scatter(x[0] > 0, source)

    x, source = torch.randn(5, 7, requires_grad=True), torch.randn(6, 6, requires_grad=True)
    check(fn, (x, source), ((-x.abs()).detach().requires_grad_(), source), machine=machine, strict=True)


def test_repeating(machine):
    def fn(x, counts):
        return x.repeat_interleave(counts, dim=0), torch.repeat_interleave(counts.int())

    x = torch.randn(6, 3)
    counts = [[2, 0, 0, 5, 1, 0], [0] * 6, [0, 0, 900, 0, 0, 1]]
    check(fn, *[(x, torch.tensor(each)) for each in counts], machine=machine, strict=True)


def test_unique_values(machine):
    def fn(x):
        flags = {"return_inverse": True, "return_counts": True}
        return x.unique(**flags), x.unique_consecutive(**flags), x.unique(dim=0, **flags), x[x > 1].unique()

    check(fn, (torch.randint(3, (20, 2)),), (torch.ones(20, 2).long(),), machine=machine, strict=True)


def test_unique_floats_along_the_last_dimension(machine):
    def fn(x):
        return x.unique_consecutive(return_counts=True, dim=-1), x.unique(return_inverse=True)

    check(fn, (torch.randint(2, (2, 20)) / 2,), machine=machine, strict=True)


def test_counting_into_bins(machine):
    def fn(x, weights):
        return x.bincount(), x.bincount(weights, minlength=9), x[x > 4].bincount()

    weights = torch.randn(40)
    check(fn, (torch.randint(20, (40,)), weights), (torch.zeros(40).long(), weights), machine=machine, strict=True)


def assign(x, values):
    x[x > 0] = values


@pytest.mark.parametrize(
    ("fn", "args", "message"),
    [
        (torch.repeat_interleave, ([2, -1, 1],), "repeats can not be negative"),
        (lambda x: torch.repeat_interleave(x, output_size=4), ([2, 0, 1],), "output_size differs"),
        (torch.bincount, ([2, -1, 1],), "non-negative"),
        (lambda x, y: x.masked_scatter(x > 0, y), ([1, 1, 1], [5, 6]), "fewer elements"),
        (assign, ([1, 1, 1], [5, 6]), "shape mismatch"),
    ],
)
def test_bad_counts_are_errors(fn, args, message):
    with pytest.raises(RuntimeError, match=message):
        Compiled(lambda *args: fn(*args), "cpu").run(*map(torch.tensor, args))


def test_a_limit_that_tracing_puts_beyond_64_bits(machine):
    def fn(x):
        places = (x > 0).nonzero()
        return places[places > 0]

    check(fn, *some_all_and_none(3, 4, 5), machine=machine, dynamic=True, strict=True)


def test_squeezing_a_size_from_data_is_right_or_an_error():
    one = torch.tensor([0.0, 1, 0])
    check(lambda x: x.nonzero().squeeze(1), (one,), machine="cpu")
    compiled = check(lambda x: x.nonzero().squeeze(), (one + 1,), (one * 0,), machine="cpu")
    with pytest.raises(RuntimeError, match="squeeze can't drop"):
        compiled.run(one)


def test_no_element_is_divided_by_zero_in_an_empty_result():
    def fn(x, divisor):
        return x.nonzero() % divisor, x[x > 0] // divisor

    compiled = check(fn, (torch.zeros(3).long(), torch.tensor(0)), machine="cpu")
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        compiled.run(torch.ones(3).long(), torch.tensor(0))
