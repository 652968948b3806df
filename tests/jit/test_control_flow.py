"""torch.cond, torch.while_loop, and the host's steps for sizes that come from data."""

import pytest
import torch
from torch.testing import assert_close


def compiled(fn, dynamic=None, strict=True):
    return torch.compile(fn, backend="castiron", fullgraph=True, dynamic=dynamic, options={"strict": strict})


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond_and_its_gradient(device, dynamic):
    def fn(x, w):
        y = torch.cond(x.sum() > 0, lambda x: (x * w).sin() / x.shape[0], lambda x: x.softmax(0) + w, (x,))
        return y * 2

    fast, w = compiled(fn, dynamic), torch.randn(7, device=device)
    for sign in (1, -1):
        x = (torch.rand(5, 7, device=device) * sign).requires_grad_()
        want = 2 * ((x * w).sin() / 5 if sign > 0 else x.softmax(0) + w)
        got = fast(x, w)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (got, want)))


def test_cond_on_a_size(device):
    fast = compiled(lambda x: torch.cond(x.shape[0] > 4, lambda: x + 1, lambda: x - 1, ()), dynamic=True)
    assert fast(torch.zeros(3, device=device)).tolist() == [-1] * 3
    assert fast(torch.zeros(6, device=device)).tolist() == [1] * 6


def test_the_branch_not_taken_checks_nothing():
    def fn(table, row):
        return torch.cond(row[0] < 4, lambda: table[row] * 2, lambda: table[:1] * 0, ())

    table, fast = torch.arange(4.0), compiled(fn)
    assert [fast(table, torch.tensor([row])).item() for row in (3, 99)] == [6, 0]
    with pytest.raises(IndexError):
        fast(table, torch.tensor([-9]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_while_loop_with_a_branch_inside(device, dynamic):
    def collatz(n, trail, weight):
        def step(n, trail):
            n = torch.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1, ())
            return n, trail.roll(1) + n * weight

        return torch.while_loop(lambda n, _: n != 1, step, (n, trail))

    fast, weight = compiled(collatz, dynamic), torch.arange(5, device=device)
    for n in (6, 1):
        trail = want = torch.ones(5, dtype=torch.int64, device=device)
        got = fast(torch.tensor(n, device=device), trail, weight)[1]
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            want = want.roll(1) + n * weight
        assert_close(got, want)
        assert trail.tolist() == [1] * 5


def test_a_loop_that_counts_in_a_python_integer():
    def fn(x):
        return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 2 + i), (0, x))[1]

    assert compiled(fn)(torch.ones(2)).tolist() == [12, 12]


def test_branches_of_different_sizes_are_left_to_pytorch():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda: x[:2].clone(), lambda: x.clone(), ()) + 1

    fast = compiled(fn, strict=False)
    assert [len(fast(torch.full((5,), value))) for value in (1.0, -1.0)] == [2, 5]


def test_a_nested_region(device):
    @torch.compiler.nested_compile_region
    def layer(x):
        return x.sin() * 2

    x = torch.randn(9, device=device, requires_grad=True)
    got, want = compiled(lambda x: layer(layer(x)))(x), layer(layer(x))
    assert_close((got, torch.autograd.grad(got.sum(), x)), (want, torch.autograd.grad(want.sum(), x)))


def test_a_size_that_is_yet_to_be_checked_does_not_shrink_the_workspace():
    def fn(x, kept, room):
        x = x[kept]
        total = x.cumsum(0).flip(0).cumsum(0).sum()
        torch._check(len(room) >= len(x))
        return (total * torch.ones(len(room) - len(x), 16)).cumsum(0).flip(0).cumsum(1).sum()

    fast, x = torch.compile(fn, backend="castiron", dynamic=True, fullgraph=True), torch.ones(3000)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        with pytest.raises(RuntimeError, match="assertion failed"):
            fast(x, x > 0, torch.ones(3))


def test_a_number_is_read_from_a_place_that_another_one_names(device):
    def fn(which, counts, x):
        n = which.item()
        torch._check(n >= 0)
        torch._check(n < len(counts))
        return x * counts[n].item()

    args = [torch.tensor(values, device=device) for values in (2, [1, 2, 5, 3], [1.0, 2.0])]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert compiled(fn)(*args).tolist() == [5, 10]
