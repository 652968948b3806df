"""Writes happen in place exactly where no one can tell."""

import pytest
import torch
from torch import randn

from castiron.ir.program import Allocate
from helpers.scheduling import check


def adam(p, g, m, v):
    m.lerp_(g, 0.1)
    v.mul_(0.99).addcmul_(g, g, value=0.01)
    p.addcdiv_(m, v.abs().sqrt() + 1e-3, value=-0.1)


def swap(a, b):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)


def centre(x):
    x.sub_(x.mean(1, keepdim=True))


def track(x, mean):
    mean.lerp_(x.mean(1), 0.1)


def bump_slice(x):
    x[1:, 2:9] += 1


@pytest.mark.parametrize(
    "fn, shapes",
    [(adam, [(7, 33)] * 4), (centre, [(7, 33)]), (track, [(7, 33), (7,)]), (bump_slice, [(7, 33)])],
)
def test_one_launch_and_no_allocation(fn, shapes, machine):
    compiled = check(fn, [randn(shape) for shape in shapes], machine=machine)
    assert len(compiled.launches) == 1
    assert not any(isinstance(step, Allocate) for step in compiled.programs[0].steps)


def test_a_cache_is_updated_where_it_lies(machine):
    def step(cache, position, new):
        cache[:, position] = new
        return cache.sum(1)

    compiled = check(step, (randn(3, 20, 16), torch.tensor([4]), randn(3, 1, 16)), machine=machine)
    assert sum(buffer.shape == (3, 20, 16) for buffer in compiled.programs[0].buffers) == 1


def shift(x):
    x[2:] = x[:-2].clone()


def transpose(x):
    x.copy_(x.t().clone())


def subtract_first_row(x):
    x.sub_(x[0].clone())


def read_old_afterwards(x):
    old = x * 2
    x[3] = 0
    return old + x.sum(0)


def reverse_rows(x):
    x.copy_(x.flip(1) - x.mean(1, keepdim=True))


def scatter_from_itself(x):
    x[torch.arange(40, device=x.device).flip(0)] = x * 2


@pytest.mark.parametrize(
    "fn", [shift, transpose, subtract_first_row, read_old_afterwards, reverse_rows, scatter_from_itself]
)
def test_old_values_survive_until_they_are_read(fn, machine):
    check(fn, [randn(40, 40)], machine=machine)


def test_swap(machine):
    check(swap, [randn(5, 40), randn(5, 40)], [randn(5, 40), randn(40, 5).t()], machine=machine)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_repeated_indices_all_count(dim, deterministic, machine):
    def fn(x, index):
        totals = torch.zeros_like(x).scatter_add(dim, index, x)
        return totals, totals.gather(dim, index) + x.index_add(dim, index[0, :2], x.narrow(dim, 0, 2))

    check(fn, (randn(12, 21), torch.randint(5, (12, 21))), machine=machine, deterministic=deterministic)


def test_a_step_over_many_tensors_is_packed(machine):
    def step(tensors, counts):
        for (p, g, m, v), count in zip(tensors, counts, strict=True):
            count += 1
            adam(p, g * count.sqrt(), m, v)

    shapes = [(3, 5), (7,), (130, 131), (64, 16), (2, 3, 4), (5000,)]
    args = [[randn(shape) for _ in range(4)] for shape in shapes], [torch.tensor(n + 1.0) for n in range(6)]
    assert len(check(step, args, machine=machine).launches) == 2


def test_a_large_matmul_takes_the_place_of_what_it_adds_to():
    def tied_gradient(a, b, rows, values):
        return a @ b - torch.zeros(8200, 512).index_add(0, rows, values)

    args = torch.randn(8200, 7), torch.randn(7, 512), torch.tensor([3, 8199, 3]), torch.randn(3, 512)
    (program,) = check(tied_gradient, args, machine="cpu").programs
    assert sum(buffer.shape == (8200, 512) for buffer in program.buffers) == 1


def test_a_scatter_goes_straight_onto_what_it_is_added_to(machine):
    def tied_gradient(x, rows, values):
        zeros = torch.zeros_like(x)
        return x.sin() + zeros.index_add(0, rows, values), zeros.index_add(0, rows, -values) + x

    args = torch.randn(40, 8), torch.tensor([3, 39, 3]), torch.randn(3, 8)
    (program,) = check(tied_gradient, args, machine=machine).programs
    assert sum(buffer.shape == (40, 8) for buffer in program.buffers) == 3


def test_a_result_is_not_built_in_an_input_that_is_written_afterwards(machine):
    def fn(x, rows, index, values):
        before = x.clone()
        x[:, rows] = -3
        return before.scatter_reduce(0, index, values, "amin", include_self=False)

    check(fn, (randn(3, 3, 3), torch.arange(2), torch.randint(3, (3, 3, 3)), randn(3, 3, 3)), machine=machine)
