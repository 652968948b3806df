"""Backward passes that are given unusual gradients, or are themselves differentiated."""

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close


def compiled(fn):
    torch.compiler.reset()
    return torch.compile(fn, backend="castiron", fullgraph=True)


def pair(x):
    return x.sin() * x, x.cos()


@pytest.fixture
def x(device):
    return torch.randn(4, device=device, requires_grad=True)


def test_zero_and_batched_gradients(x):
    def gradients(fn):
        y, z = fn(x)

        def inner(rows):
            return torch.autograd.grad(y, x, rows, retain_graph=True, is_grads_batched=True)[0]

        return (
            functional.jacobian(fn, x, vectorize=True),
            inner(torch.arange(12.0, device=x.device).view(3, 4)),
            torch._vmap_internals._vmap(inner)(torch.arange(24.0, device=x.device).view(2, 3, 4)),
            torch.autograd.grad((y.sgn() + z).sum(), x),
        )

    for _ in ("cold", "warm"):
        assert_close(gradients(compiled(pair)), gradients(pair))


def test_a_zero_gradient_as_an_argument_is_left_to_pytorch(x):
    fast = compiled(lambda gradient: gradient + 1)
    fast(x.detach())
    (y := x * 2).register_hook(fast)
    with pytest.warns(RuntimeWarning, match="no memory"):
        y.sgn().sum().backward()
    assert x.grad.tolist() == [2] * 4


@pytest.mark.parametrize("learned", [False, True])
def test_a_second_derivative_is_never_taken_for_zero(x, learned):
    def fn(x):
        return (x @ weight).sin().sum()  # whose backward doesn't keep x

    weight = torch.randn(4, 4, device=x.device, requires_grad=learned)
    for _ in ("cold", "warm"):
        fast = compiled(fn)
        assert_close(*(torch.autograd.grad(run(x), x, create_graph=True) for run in (fast, fn)))
        with pytest.raises(RuntimeError, match="double backward"):
            functional.hessian(fast, x)


@pytest.mark.parametrize("ending", [lambda y, x: y, lambda y, x: y[1:], lambda y, x: x.copy_(y)])
def test_nor_is_one_for_a_tensor_that_is_no_leaf(x, ending):
    weight = torch.randn(4, 4, device=x.device)
    for _ in ("cold", "warm"):
        inner = x * 2
        (slope,) = torch.autograd.grad(
            compiled(lambda x: ending((x @ weight).tanh() @ weight, x))(inner * 1).sum(), inner, create_graph=True
        )
        for source in (inner, x):
            with pytest.raises(RuntimeError, match="double backward"):
                torch.autograd.grad((slope * inner).sum(), source, retain_graph=True)


def test_a_gradient_without_slope_may_be_in_a_loss(x):
    weight = torch.eye(4, device=x.device) * 3
    (gradient,) = torch.autograd.grad(compiled(lambda x: (x @ weight).relu().sum())(x), x, create_graph=True)
    assert_close(torch.autograd.grad((gradient * x).sum(), x)[0], 3.0 * (x > 0))


def test_a_region_without_autocast_keeps_its_precision_in_the_backward(device):
    def fn(x):
        with torch.autocast(device, enabled=False):
            return x @ x

    x = torch.randn(4, 4, device=device, requires_grad=True)
    with torch.autocast(device):
        results = compiled(fn)(x), fn(x)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_what_would_miss_the_kernels_is_refused(x):
    y, ones = compiled(pair)(x)[0], torch.ones_like(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        torch.autograd.grad(y, x, forward_ad.make_dual(ones, ones), retain_graph=True)
    with pytest.raises(RuntimeError, match="make_fx"):
        make_fx(lambda gradient: torch.autograd.grad(y, x, gradient))(ones)


def test_a_saved_tensor_may_come_back_sparse_but_not_smaller(x):
    fast, scale = compiled(lambda x, scale: (x * scale).sum()), torch.randn_like(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.to_sparse, lambda tensor: tensor):
        assert_close(torch.autograd.grad(fast(x, scale), x)[0], scale)
    loss, scale.data = fast(x, scale), scale[:2]
    with pytest.raises(RuntimeError, match=r"had the shape \[4\]"):
        loss.backward()
