"""The tensors that autograd exchanges with a compiled graph."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def compiled(fn, **settings):
    return torch.compile(fn, backend="castiron", fullgraph=True, **settings)


def test_gradients_with_one_value_accumulate_apart(device):
    def fn(x, weight, a, b, c, d, e):
        return F.linear(x, weight, a + b + c.flatten() + torch.cat([d, e])).sin().sum()

    shapes = (3, 4), (4, 4), (4,), (4,), (2, 2), (1,), (3,)
    values, results = [torch.randn(shape, device=device) for shape in shapes], []
    for run in (compiled(fn), fn):
        leaves = [value.clone().requires_grad_() for value in values]
        run(*leaves).backward()
        results.append([leaf.grad for leaf in leaves])
    assert_close(*results)
    for n, gradient in enumerate(results[0]):
        gradient.fill_(n)
    assert [gradient.unique().tolist() for gradient in results[0]] == [[n] for n in range(len(shapes))]


def test_a_result_and_its_detached_twin_are_two_tensors(device):
    y, twin = compiled(lambda x: (y := x * 2, y.detach()))(torch.ones(3, device=device))
    (y.requires_grad_() * twin).sum().backward()
    assert y.grad.tolist() == [2, 2, 2] and y.data_ptr() == twin.data_ptr()


def returns_its_logits(x, weight):
    logits = F.linear(x, weight)
    return logits, logits.view(6, 7).log_softmax(1)[:, 0].sum()


def returns_a_view(x, weight):
    hidden = x.flatten(0, 1) @ weight.T
    return hidden.view(-1), (hidden + 1).sin().sum()


def saves_a_window(x, weight):
    return x, (weight @ x.as_strided((4, 6), (1, 4))).sum()


@pytest.mark.parametrize("fn", [returns_its_logits, returns_a_view, saves_a_window])
def test_a_write_to_memory_that_backward_reads_is_noticed(fn, device):
    x, weight = torch.randn(2, 3, 4, device=device), torch.randn(7, 4, device=device, requires_grad=True)
    shared, loss = compiled(fn)(x, weight)
    assert_close(*(torch.autograd.grad(y, weight, retain_graph=True) for y in (loss, fn(x, weight)[1])))
    shared.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hook_may_change_the_strides_of_what_is_saved(dynamic, device):
    def fn(w, turned, repeated, pairs):
        return ((w * turned).sin() * (w * repeated).cos() * (w * pairs).real).sum()

    fast = compiled(fn, dynamic=dynamic)
    for rows in (4, 7) if dynamic else (4,):
        w = torch.randn(rows, 6, device=device, requires_grad=True)
        turned, pairs = (torch.randn(6, rows, device=device, dtype=dtype).t() for dtype in (None, torch.complex64))
        args = w, turned, torch.randn(6, device=device).expand(rows, 6), pairs
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda tensor: tensor):
            loss = fast(*args)
        assert_close(*(torch.autograd.grad(y, w) for y in (loss, fn(*args))))


def test_gradients_and_saved_tensors_may_be_conjugated_or_widened(device):
    def fn(x, z):
        return x * x * z

    x, z = (torch.randn(5, device=device, dtype=torch.complex64) for _ in range(2))
    x, results = x.requires_grad_(), []
    for run, pack in ((compiled(fn), lambda tensor: tensor.to(torch.complex128)), (fn, lambda tensor: tensor)):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            y = run(x, z.conj())
        results.append(torch.autograd.grad((y.conj() * (1 + 2j)).real.sum(), x))
    assert_close(*results)


def test_backward_keeps_the_default_dtype_of_its_forward():
    x, counts = torch.ones(2, dtype=torch.float64, requires_grad=True), torch.tensor([2**40, 2**40 + 1])
    torch.set_default_dtype(torch.float64)
    try:
        loss = compiled(lambda x, counts: (x * counts * (counts > 2**40 + 0.5)).sum())(x, counts)
    finally:
        torch.set_default_dtype(torch.float32)
    loss.backward()
    assert x.grad.tolist() == [0, 2**40 + 1] and torch.get_default_dtype() is torch.float32


def test_forward_mode_is_left_to_pytorch():
    fast, x, dual = torch.compile(lambda x: x * 2, backend="castiron"), torch.ones(3), torch.autograd.forward_ad
    fast(x)
    with dual.dual_level(), pytest.warns(RuntimeWarning, match="forward-mode"):
        fast(x)  # first, since from 2.16 on Dynamo itself gives up on a function once it sees a tangent
        assert_close(dual.unpack_dual(fast(dual.make_dual(x, x))).tangent, x * 2)


def aliases(x):
    y, z = x * 2, x + 1
    return y, y[1:], y[1:].detach(), y.contiguous(), z[:3], z[1:]


@pytest.mark.parametrize("grad_mode", [True, False])
def test_results_that_share_memory_count_their_writes_together(grad_mode, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    for written, saved in (0, 1), (1, 2), (4, 5):
        torch.compiler.reset()
        with torch.set_grad_enabled(grad_mode):
            results = compiled(aliases)(torch.ones(4, device=device))
        loss = (results[saved] * weight).sum()
        results[written].add_(1)
        assert results[3] is results[0]
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()


def test_a_gradient_flows_from_a_view_to_what_was_written_to_its_base(device):
    x, found = torch.randn(4, device=device), []
    for run in (compiled(aliases), aliases):
        weight = torch.ones(4, device=device, requires_grad=True)
        y, view, detached, _, left, right = run(x)
        y.mul_(weight)
        left.add_(weight[:3])
        found.append(torch.autograd.grad((view * 2 + detached * 3 + right * 5).sum(), weight))
    assert_close(*found)


def test_detached_twins_from_a_training_graph_are_two_tensors(device):
    fn = compiled(lambda x: ((y := x * 2).detach(), y.detach(), y.sin()))
    one, other, _ = fn(torch.ones(3, device=device, requires_grad=True))
    assert one.requires_grad_().data_ptr() == other.data_ptr() and not other.requires_grad


@pytest.mark.parametrize(
    "results",
    [
        lambda y: (y.detach(), y[0]),
        lambda y: (y[0], y[1], y.detach()),
        lambda y: (y.diagonal(), y.detach(), y.detach()),
        lambda y: (y.detach(), y, y.contiguous()),
        lambda y: (y.t(), y.t().detach()),
        lambda y: (y.view(6).flip(0), y[1:], y, y[1:].detach()),
    ],
)
def test_a_detached_result_does_not_take_the_gradient_of_its_aliases(results, device):
    def fn(x):
        return *results(x * 2), x * 3

    x = torch.randn(2, 3, device=device, requires_grad=True)
    got, want = (run(x) for run in (compiled(fn), fn))
    assert_close(got, want)
    assert [y.requires_grad for y in got] == [y.requires_grad for y in want]
    assert (got[1] is got[2]) == (want[1] is want[2])
    assert_close(*(torch.autograd.grad(sum(y.sum() for y in each), x) for each in (got, want)))


@torch.library.custom_op("jit_tests::with_reserve", mutates_args=())
def with_reserve(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x * 3, torch.tensor([3], dtype=torch.uint8, device=x.device)


@torch.library.custom_op("jit_tests::from_reserve", mutates_args=())
def from_reserve(gradient: torch.Tensor, reserve: torch.Tensor) -> torch.Tensor:
    return gradient * reserve


with_reserve.register_fake(lambda x: (torch.empty_like(x), x.new_empty(0, dtype=torch.uint8)))
from_reserve.register_fake(lambda gradient, reserve: torch.empty_like(gradient))
with_reserve.register_autograd(
    lambda ctx, gradient, _: from_reserve(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


def test_scratch_space_that_is_traced_as_empty_reaches_the_backward(device):
    """As cuDNN's batch norm keeps its own."""
    x = torch.ones(2, device=device, requires_grad=True)
    compiled(lambda x: with_reserve(x)[0].sum())(x).backward()
    assert x.grad.tolist() == [3, 3]
