"""An output head and its loss, in chunks. The GPU is described as a tiny one, so that small heads are cut too."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.dtype import DType
from castiron.ir.index import estimate
from castiron.ir.program import Invoke
from castiron.passes.chunking import costs
from castiron.passes.chunking.costs import Head, chunk_count
from castiron.passes.matmul.plans import Plan
from castiron.plan import buffer_reuse
from castiron.targets.cuda.features import named_target
from helpers.scheduling import Compiled

ROWS, DEPTH = 1024, 32
MACHINES = ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def small_logits_are_overwritten(monkeypatch):
    monkeypatch.setattr(buffer_reuse, "_HUGE", 1 << 14)


def arguments(machine, classes=96, rows=ROWS, dtype=torch.float32):
    torch.manual_seed(0)
    device = "cuda" if machine == "cuda" else "cpu"
    shapes = (2, rows // 2, DEPTH), (classes, DEPTH), (classes,)
    x, weight, bias = ((torch.randn(shape, device=device) / 2).to(dtype).requires_grad_() for shape in shapes)
    labels = torch.randint(classes, (2, rows // 2), device=device)
    return x, weight, bias, labels.masked_fill(labels % 5 == 0, -100)


def compiled(fn, machine, dynamic=False):
    result = Compiled(fn, machine, dynamic)
    result.targets = {name: replace(x, processors=1, llc_bytes=1 << 14) for name, x in result.targets.items()}
    return result


def outcome(fn, args, upstream=0.3):
    results = fn(*args)
    results = results if isinstance(results, tuple) else (results,)
    weights = [upstream * torch.linspace(1, 2, x.numel()).view(x.shape).to(x) for x in results]
    wrt = [x for x in args if x.requires_grad]
    gradients = torch.autograd.grad(results, wrt, weights, allow_unused=True) if wrt else ()
    return [x for x in (*results, *gradients) if x is not None]


def agree(run, fn, args, tolerance=1e-4, **settings):
    for got, want in zip(outcome(run, args, **settings), outcome(fn, args, **settings), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * want.abs().max().item())


def has_whole_logits(result, classes=96):
    shapes = ([estimate(size) for size in x.shape] for y in result.programs for x in y.buffers if len(x.shape) > 1)
    return any(torch.Size(shape).numel() >= ROWS * classes for shape in shapes)


def cross_entropy(logits, labels, **settings):
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), **settings)


def causal(x, weight, bias, labels):
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = F.linear(x + F.embedding(labels.abs() % 7, weight), weight)
        return cross_entropy(logits, F.pad(labels, (0, 1), value=-100)[:, 1:].contiguous())


def masked(x, weight, bias, labels):
    return cross_entropy(F.linear(x, weight, bias), labels)


def capped(x, weight, bias, labels):
    logits = torch.tanh(F.linear(x, weight) / 3) * 3
    return cross_entropy(logits, labels, weight=bias.detach().abs(), label_smoothing=0.1, reduction="sum")


def weighted_by_token(x, weight, bias, labels):
    losses = cross_entropy(F.linear(x, weight), labels, reduction="none")
    return (losses * (labels.flatten() % 3)).sum() / 7 + bias.square().sum()


def distilled(x, weight, bias, labels):
    teacher = F.linear(x.flip(-1), weight).detach().softmax(-1)
    return F.kl_div((F.linear(x, weight) * bias[0].exp()).log_softmax(-1), teacher, reduction="batchmean")


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    ("fn", "dtype", "classes", "tolerance"),
    [
        (causal, torch.float32, 96, 2e-2),
        (capped, torch.float32, 96, 1e-4),
        (weighted_by_token, torch.float32, 96, 1e-4),
        (distilled, torch.float32, 96, 1e-4),
    ],
)
def test_the_logits_are_never_whole(machine, fn, dtype, classes, tolerance):
    result = compiled(fn, machine)
    agree(result.run, fn, arguments(machine, classes, dtype=dtype), tolerance)
    assert not has_whole_logits(result, classes)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("least_rows", [ROWS, ROWS // 4])
def test_any_number_of_rows(machine, least_rows, monkeypatch):
    monkeypatch.setattr(costs, "_LEAST_ROWS", least_rows)
    result = compiled(masked, machine, dynamic=True)
    for rows in (ROWS, 300, 6):
        args = arguments(machine, rows=rows, dtype=torch.bfloat16)
        for tensor in args[1:3]:
            torch._dynamo.mark_static(tensor)
        agree(result.run, masked, args, 2e-2)
    assert len(result.programs) == 2 and not has_whole_logits(result)
    in_place = [x.operands[0].dtype for x in result.programs[0].steps if isinstance(x, Invoke) and x.results == (None,)]
    assert in_place == ([DType.BF16] if least_rows == ROWS else [DType.F32] * 3)


@pytest.mark.parametrize("machine", MACHINES)
def test_an_odd_vocabulary_stays_padded(machine, monkeypatch):
    def padded_if_odd(matmul):
        return Plan("library" if matmul.problem.aligned else "padded library")

    monkeypatch.setattr("castiron.passes.matmul.select.default_plan", padded_if_odd)
    result = compiled(masked, machine)
    agree(result.run, masked, arguments(machine, 99, dtype=torch.bfloat16), 2e-2)
    shapes = [buffer.shape for buffer in result.programs[0].buffers]
    assert shapes.count((ROWS // 2, 104)) == 2 and (ROWS // 2, 99) not in shapes  # each gradient replaces its logits


@pytest.mark.parametrize("machine", MACHINES)
def test_a_backward_can_run_twice_or_never(machine):
    run, (x, weight, bias, labels) = compiled(masked, machine).run, arguments(machine)
    run(x, weight, bias, labels.flip(0))
    loss = run(x, weight, bias, labels)
    want = torch.autograd.grad(masked(x, weight, bias, labels), weight)[0]
    for factor in (2.0, -3.0):
        (got,) = torch.autograd.grad(loss * factor, weight, retain_graph=True)
        torch.testing.assert_close(got, want * factor)


@pytest.mark.parametrize("machine", MACHINES)
def test_losses_with_no_gradients(machine):
    def losses(x, weight, bias, labels):
        return cross_entropy(F.linear(x, weight, bias), labels, reduction="none")

    result, args = compiled(losses, machine), [x.detach() for x in arguments(machine)]
    agree(result.run, losses, args)
    assert not has_whole_logits(result)
    if machine != "cuda":  # where it would end the process's use of the GPU
        args[-1][1, -1] = 96
        with pytest.raises(IndexError):
            result.run(*args)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-4, 1e-4)


def with_logits(x, weight, bias, labels):
    return cross_entropy(logits := F.linear(x, weight), labels), logits


def unreduced(x, weight, bias, labels):
    return cross_entropy(F.linear(x, weight), labels, reduction="none")


def clipped(x, weight, bias, labels):
    return cross_entropy(Clipped.apply(F.linear(x, weight)), labels)


def in_float16(x, weight, bias, labels):
    return cross_entropy(F.linear(x.half(), weight.half()), labels) * 1e-4


@pytest.mark.parametrize(
    ("fn", "upstream", "tolerance"),
    [(with_logits, 1, 1e-4), (unreduced, 1, 1e-4), (clipped, 0.1, 1e-4), (in_float16, 2.0**24, 1e-2)],
)
def test_gradients_that_cannot_be_scaled_later_stay_in_the_backward(fn, upstream, tolerance):
    result = compiled(fn, "interpreted-gpu")
    agree(result.run, fn, arguments("interpreted-gpu"), tolerance, upstream=upstream)
    assert has_whole_logits(result)


def test_only_large_heads_are_cut():
    def count(rows, columns, depth):
        return chunk_count(Head(rows, columns, depth, 2, columns * depth), named_target("sm_90"))

    assert count(256, 1000, 2048) == count(2048, 128256, 4096) == 1
    assert 1 < count(8192, 128256, 2048) < count(65536, 128256, 2048)
