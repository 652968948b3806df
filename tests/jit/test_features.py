"""PyTorch's features around a compiled graph."""

import contextlib
import copy
import multiprocessing
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import castiron


def compiled(fn, **settings):
    return torch.compile(fn, backend="castiron", **settings)


def gradients(fn, *args):
    out = fn(*args)
    return out, torch.autograd.grad(out.float().square().sum(), [arg for arg in args if arg.requires_grad])


def mlp(x, w):
    return F.gelu(x @ w).softmax(-1) @ w.t()


@pytest.fixture
def operands(device):
    return torch.randn(8, 16, device=device, requires_grad=True), torch.randn(16, 32, device=device, requires_grad=True)


def test_autocast(operands, device):
    with torch.autocast(device, torch.bfloat16):
        got, want = compiled(mlp)(*operands), mlp(*operands)
        with torch.no_grad():
            assert_close(compiled(mlp)(*operands), want, rtol=0.05, atol=0.05)
    assert_close(got, want, rtol=0.05, atol=0.05)
    for a, b in zip(*(torch.autograd.grad(out.sum(), operands) for out in (got, want)), strict=True):
        assert a.dtype == b.dtype and (a - b).norm() < 0.05 * b.norm()


def test_autocast_does_not_reach_the_operators_that_pytorch_runs():
    def fn(x):
        with torch.autocast("cpu", enabled=False):
            return torch.linalg.matrix_exp(x), F.conv_transpose1d(x[None], x[..., None])

    x = torch.randn(4, 4)
    with torch.autocast("cpu"):
        assert_close(compiled(fn)(x), fn(x))


def test_checkpointing(operands):
    def fn(x, w):
        return checkpoint(mlp, x, w, use_reentrant=False)

    assert_close(gradients(compiled(fn, fullgraph=True), *operands), gradients(mlp, *operands), rtol=1e-3, atol=1e-3)


def test_autograd_function(device):
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.abs() < 1)
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def fn(x):
        return StraightThrough.apply(x * 2) + 1

    x = torch.randn(50, device=device, requires_grad=True)
    assert_close(gradients(compiled(fn, fullgraph=True), x), gradients(fn, x))


def test_retain_graph(operands):
    loss, want = compiled(mlp)(*operands).sum(), torch.autograd.grad(mlp(*operands).sum(), operands)
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, operands, retain_graph=True), want, rtol=1e-3, atol=1e-3)


def test_inference_mode_and_back(operands):
    fast = compiled(mlp)
    for mode in (torch.inference_mode, torch.no_grad, contextlib.nullcontext):
        with mode():
            got, want = fast(*operands), mlp(*operands)
        assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert (got.is_inference(), got.requires_grad) == (want.is_inference(), want.requires_grad)


def test_no_grad_inside_records_nothing():
    def fn(x):
        with torch.no_grad():
            return torch.linalg.matrix_exp(x), x + 1

    assert not any(out.requires_grad for out in compiled(fn)(torch.eye(3, requires_grad=True)))


def test_graph_breaks_with_a_backward_between_them(device):
    def fn(x):
        y = x.sin()
        if y.sum().item() > 0:
            y = y * 2
        y.square().sum().backward()
        return x.grad + 1

    for _ in range(2):  # the second time, the graphs come from the cache
        torch.compiler.reset()
        a, b = (torch.linspace(0, 1, 9, device=device).requires_grad_() for _ in range(2))
        assert_close(compiled(fn)(a), fn(b))


def test_a_write_to_an_input_is_seen_by_autograd():
    w, state = torch.ones(3, requires_grad=True), torch.ones(3)
    loss = (w * state).sum()
    compiled(lambda state: state.mul_(2).sum())(state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_backward_sees_a_buffer_as_it_was(device):
    def step(x, state):
        y = x * state.exp()
        state.add_(1)
        return y

    x, state = torch.ones(5, device=device, requires_grad=True), torch.zeros(5, device=device)
    compiled(step)(x, state).sum().backward()
    assert x.grad.tolist() == state.tolist() == [1] * 5


def test_a_cpu_scalar_in_any_graph(device):
    def fn(x, scale):
        return x * scale + scale.exp()

    x, fast = torch.randn(7, device=device), compiled(fn, fullgraph=True)
    for scale in (torch.tensor(0.5), torch.tensor(-2.0)):
        assert_close(fast(x, scale), fn(x, scale))


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9)])
def test_compiled_optimizer(optimizer, device):
    ours = nn.ParameterList(torch.randn(n, 3, device=device) for n in (1, 5, 40))
    theirs = copy.deepcopy(ours)
    fast, slow = compiled(optimizer(ours).step), optimizer(theirs).step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        fast()
        slow()
    assert_close(list(ours), list(theirs))


def test_an_adamw_step_is_a_handful_of_launches(device):
    count = 150 if device == "cuda" else 12  # tracing is slow, and the launches don't depend on it
    weights = [nn.Parameter(torch.randn(n + 2, 5, device=device)) for n in range(count)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights)
    optimizer.step()
    report = castiron.explain(optimizer.step)
    assert report.launches <= 6 and not report.fallbacks


def shift(target, source):
    target.add_(1)
    return source * 2


# Each makes the two arguments from one tensor of 12 elements.
APART = (lambda t: (t[:8], t[:8].clone()),)
OVERLAPPING = (lambda t: (t[:8], t[2:10]), lambda t: (t[:8], t[4:12]), lambda t: (t[3:11], t[:8]))


@pytest.mark.filterwarnings("ignore:.*shares memory")
@pytest.mark.parametrize("order", [APART + OVERLAPPING, OVERLAPPING + APART])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_written_input_that_overlaps_another(order, needs_grad, device):
    fast = compiled(shift)
    for cut in order:
        a, b = (torch.arange(12.0, device=device).requires_grad_(needs_grad) * 1 for _ in range(2))
        assert_close((fast(*cut(a)), a), (shift(*cut(b)), b))


def test_overlap_is_an_error_under_strict():
    fast, t = compiled(shift, options={"strict": True}), torch.zeros(12)
    fast(*APART[0](t))
    with pytest.raises(castiron.FallbackError, match="shares memory"):
        fast(*OVERLAPPING[0](t))
    assert t.tolist() == [1] * 8 + [0] * 4


def in_threads(*jobs):
    results, barrier = {}, threading.Barrier(len(jobs))

    def run(n):
        barrier.wait()
        results[n] = jobs[n]()

    threads = [threading.Thread(target=run, args=(n,)) for n in range(len(jobs))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[n] for n in range(len(jobs))]


def test_two_threads_compile_at_once(device):
    x = torch.randn(33, 65, device=device, requires_grad=True)
    functions = (lambda x: x.softmax(0) * 3), (lambda x: x.cumsum(1).tanh())
    got = in_threads(*(lambda fn=fn: gradients(compiled(fn), x) for fn in functions))
    assert_close(got, [gradients(fn, x) for fn in functions], rtol=1e-3, atol=1e-3)


def test_two_threads_call_at_once(device):
    def fn(x):
        return (x - x.mean(0)).softmax(1).sum(0)

    fast, inputs = compiled(fn), torch.randn(2, 200, 300, device=device).unbind()
    fast(inputs[0])
    for results, x in zip(in_threads(*(lambda x=x: [fast(x) for _ in range(50)] for x in inputs)), inputs, strict=True):
        assert_close(results, [fn(x)] * 50)


def test_a_forked_child_calls_and_compiles():
    x, before = torch.randn(512, 512), compiled(lambda x: x.exp().sum(1))
    want = before(x)

    def child():
        torch.set_num_threads(1)
        assert_close(before(x), want)
        assert_close(compiled(lambda x: x.cos().amax(0))(x), x.cos().amax(0))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    process.kill()
    assert process.exitcode == 0


def test_an_lstm_trains_on_an_input_that_needs_no_gradient():
    model, x = torch.nn.LSTM(3, 4), torch.randn(2, 2, 3)
    with torch._dynamo.config.patch(allow_rnn=True):
        fast = torch.compile(model, backend="castiron", fullgraph=True, options={"strict": True})
        got, want = (torch.autograd.grad(f(x)[0].sum(), list(model.parameters())) for f in (fast, model))
    torch.testing.assert_close(got, want)
