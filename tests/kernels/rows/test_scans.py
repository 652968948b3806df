"""Running sums, products and extremes, along any dimension and of any length."""

import pytest
import torch

from helpers.scheduling import check


def test_every_scan(machine):
    def fn(x, holes, counts):
        return (
            x.cumsum(1) * 2 + x.cumsum(0),
            (1 + x / 8).cumprod(1),
            holes.cummax(1),
            holes.cummin(0),
            counts.cumsum(1),
            counts.cumsum(0, dtype=torch.int8),
            (counts > 50).cummax(1),
            x[:, :1].cumsum(1),
        )

    holes = torch.randint(9, (11, 37)).float()
    holes[2, 5] = holes[2, 20] = float("nan")
    args = torch.randn(11, 37, requires_grad=True), holes, torch.randint(100, (11, 37), dtype=torch.int32)
    check(fn, args, machine=machine, strict=True)


def test_a_half_precision_sum_is_kept_in_float32(machine):
    ones = torch.ones(2, 1000, dtype=torch.bfloat16)
    compiled = check(lambda x: x[:, :200].cumsum(1), (ones,), machine=machine, strict=True)
    assert len(compiled.launches) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_running_product_of_float64_overflows_only_where_eager_does(dynamic):
    x = torch.tensor([[0, 1e200, 1e200, 1e200], [1e200, 1e-200, 1e-200, 1e200]], dtype=torch.float64).repeat(1, 9)
    fast = torch.compile(lambda x: x.cumprod(1), backend="castiron", dynamic=dynamic)
    assert torch.equal(fast(x), x.cumprod(1))


def test_a_long_scan_on_the_cpu_is_as_exact_as_eager():
    def fn(x, y):
        return x.cumsum(0), y.cumprod(0)

    args = torch.full([300_000], 0.1), torch.arange(300_000.0).clamp(max=2)
    torch.testing.assert_close(torch.compile(fn, backend="castiron")(*args), fn(*args), rtol=2e-7, atol=0)


@pytest.mark.parametrize("length", [50, 40001])
def test_logcumsumexp_over_a_huge_range(machine, length):
    x = torch.randn(length) * 300
    x[:20], x[-3] = -float("inf"), float("inf")
    check(lambda x: x.logcumsumexp(0), (x,), machine=machine, strict=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_long_scan_is_shared_among_tasks(machine, dynamic):
    calls = [(torch.randint(-9, 10, (n,)),) for n in ([40001, 2, 17, 65536] if dynamic else [65536])]
    compiled = check(lambda x: x.cumsum(0) + 1, *calls, machine=machine, dynamic=dynamic, tolerance=0)
    assert len(compiled.programs) == 1
    assert all(launch.variants[0].kernel.task.extent != 1 for launch in compiled.launches)


def test_one_compile_scans_every_shape(machine):
    calls = [(torch.randn(*shape),) for shape in [(5, 24), (2, 3), (9, 8), (3, 5000)]]
    compiled = check(lambda x: x.softmax(1).cumsum(1), *calls, machine=machine, dynamic=True)
    assert len(compiled.launches) == 1
