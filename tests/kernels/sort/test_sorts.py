"""Sorts are stable, put NaN last, and take any length."""

import pytest
import torch

from helpers.scheduling import check

SPECIAL = torch.tensor([float("nan"), -float("nan"), float("inf"), -float("inf"), 0.0, -0.0, 1e-45, -1e-45])


def with_ties(*shape, dtype=torch.float32):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([limits.min, limits.max, *range(20)], dtype=dtype)[torch.randint(22, shape)]
    return torch.cat([SPECIAL, torch.randn(20)])[torch.randint(28, shape)].to(dtype)


def distinct(*shape):
    return torch.randperm(torch.Size(shape).numel()).view(shape) - 100.0


def exactly(fn, *calls, machine, **settings):
    return check(fn, *calls, machine=machine, tolerance=0, strict=True, **settings)


def test_every_dtype_in_both_directions(machine):
    def fn(f32, f64, bf16, i64, i8):
        values = f32.sort(stable=True).values
        return (
            values.view(torch.int32),
            f64.sort(stable=True, descending=True),
            bf16.sort(dim=0, stable=True, descending=True),
            i64.sort(stable=True),
            i8.sort(descending=True).values,
            (i8 > 5).argsort(stable=True),
        )

    dtypes = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8)
    args = [with_ties(5, 37, dtype=dtype) for dtype in dtypes]
    if machine == "cuda":  # there, eager orders the two zeros and the two NaNs by their signs
        args[:3] = [torch.where((x == 0) | x.isnan(), x.abs(), x) for x in args[:3]]
    exactly(fn, args, machine=machine)


def test_one_compile_sorts_every_length(machine):
    lengths = [40, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 65, 129, 700]
    calls = [(with_ties(3 + (n == 3), n, dtype=torch.int64),) for n in lengths]
    compiled = exactly(lambda x: x.sort(stable=True), *calls, machine=machine, dynamic=True)
    assert len(compiled.programs) == len(compiled.launches) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_row_is_sorted_in_parts(machine, dynamic):
    def fn(x):
        return x.sort(stable=True), x.int().argsort(descending=True, stable=True)

    lengths = [4501, 2, 5, 6000] if dynamic else [4501]
    exactly(fn, *[(with_ties(n, dtype=torch.int64),) for n in lengths], machine=machine, dynamic=dynamic)


def test_topk_by_reductions_by_sorting_and_by_groups(machine):
    def fn(short, long):
        return short.topk(3), short.topk(20, largest=False), short.double().topk(2, dim=0), long.topk(10), long.topk(1)

    exactly(fn, (distinct(4, 33).requires_grad_(), distinct(2, 3001)), machine=machine)


def test_topk_among_fewer_groups_than_it_wants(machine):
    exactly(
        lambda x: x.topk(9), (distinct(2, 3000),), (distinct(2, 9),), (distinct(2, 70),), machine=machine, dynamic=True
    )


def test_topk_counts_nan_as_largest(machine):
    exactly(lambda x: (x.topk(4).values, x.topk(30, largest=False).values), (with_ties(6, 32),), machine=machine)


def test_values_by_rank(machine):
    def fn(x, holes):
        return x.kthvalue(3), x.median(1), x.long().median(), holes.median(1).values, holes.nanmedian(1).values

    holes = distinct(4, 10)
    holes[0], holes[1, ::3] = float("nan"), float("nan")
    exactly(fn, (distinct(4, 10), holes), machine=machine)


@pytest.mark.parametrize("dynamic", [False, True])
def test_searches(machine, dynamic):
    def fn(table, x):
        ordered, order = table.sort()
        return (
            torch.searchsorted(ordered, x),
            torch.searchsorted(table, x, side="right", sorter=order),
            torch.bucketize(x.t(), ordered[0], right=True, out_int32=True) + 1,
            torch.searchsorted(ordered[1], 0.25),
        )

    sizes = [(21, 13), (2, 5), (64, 2)] if dynamic else [(21, 13)]
    calls = [(torch.randint(-4, 4, (3, n)) / 2, with_ties(3, m).round()) for n, m in sizes]
    exactly(fn, *calls, machine=machine, dynamic=dynamic)
