"""Launches that do the same to unrelated tensors share a kernel, wherever in the program they are."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from castiron import pipeline
from castiron.frontend.lower import lower_graph
from castiron.ir.program import Allocate, Invoke, Launch, ReadBack, Release
from castiron.options import Options
from castiron.plan import horizontal_fusion
from castiron.plan.memory import size_of
from castiron.targets.cuda.features import named_target
from helpers.scheduling import check

FILTERS = [(8, 16, 3, 3), (5, 72, 3, 3), (5, 72, 3, 3), (16, 8, 3, 3), (3, 136, 3, 3)]


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpu(request):
    """A CPU shares only flat launches that are neighbours."""
    return request.param


def shared(compiled):
    return [len(launch.requests) for launch in compiled.launches if len(launch.requests) > 1]


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def planned(fn, *shapes):
    """For a GPU, without running anything."""
    args, targets = [torch.empty(shape) for shape in shapes], {"cpu": named_target("sm_90")}
    graph = lower_graph(make_fx(fn, tracing_mode="fake")(*args), args, Options(), targets)
    return pipeline.compile_graph(graph, Options(verify=True), targets)


def peak(program):
    held = most = sum(size_of(program.buffers[buffer]) for buffer in program.inputs.values())
    for step in program.steps:
        if isinstance(step, Invoke):
            held += sum(size_of(program.buffers[buffer]) for buffer in step.results if buffer is not None)
        elif isinstance(step, Allocate | Release) and step.buffer not in program.inputs.values():
            held += size_of(program.buffers[step.buffer]) * (1 if isinstance(step, Allocate) else -1)
        most = max(most, held)
    return most


def launches(program):
    return [step for step in program.steps if isinstance(step, Launch)]


JOBS = {
    "to channels last": (lambda w: w.to(torch.bfloat16, memory_format=torch.channels_last), FILTERS, torch.clone),
    "from channels last": (
        lambda w: w.to(torch.float32, memory_format=torch.contiguous_format),
        FILTERS,
        lambda w: channels_last(w.bfloat16()),
    ),
    "depthwise": (lambda w: w.permute(2, 3, 0, 1).contiguous(), [(c, 1, 7, 7) for c in (8, 96, 72, 200)], torch.clone),
    "transpose": (lambda w: w.T.contiguous(), [(8, 16), (72, 136), (200, 8), (64, 64)], torch.clone),
    "padding": (
        lambda w: channels_last(F.pad(w, (0, 0, 0, 0, 0, 5))),
        [(n, 3, 3, 3) for n in (2, 9, 8, 70)],
        torch.clone,
    ),
    "broadcast": (lambda w: w * w[:, :1], [(3, 8), (70, 24), (9, 264), (5, 16)], torch.clone),
    "strided": (lambda w: w[::2] + 1, [(9,), (2051,), (64,), (30,)], torch.clone),
    "column sums": (lambda w: w.sum(0) * 2, [(17, 8), (127, 40), (33, 72), (100, 16)], torch.clone),
    "row maxima": (lambda w: (w - 9).amax(1), [(17, 24), (3, 1000), (33, 72), (100, 16)], torch.clone),
}


@pytest.mark.parametrize("name", JOBS)
def test_different_shapes_share_a_launch(gpu, name):
    fn, shapes, prepare = JOBS[name]
    compiled = check(lambda *ws: [fn(w) for w in ws], [prepare(torch.randn(x)) for x in shapes], machine=gpu)
    assert shared(compiled) == [len(shapes)]


@pytest.mark.parametrize("sizes", [(1, 7, 4099, 1024, 1024, 20000), (8, 4104, 1024, 64), (1, 1, 1, 1), (48,) * 5])
def test_flat_updates_in_place_share_a_launch(machine, sizes):
    def step(*xs):
        return [x.mul_(0.5).add_(1) for x in xs]

    assert shared(check(step, [torch.randn(n) for n in sizes], machine=machine)) == [len(sizes)]


def test_flat_launches_pass_pointwise_ones_of_other_kinds(machine):
    def step(*xs):
        return [x.exp() if n == 2 else x + 1 for n, x in enumerate(xs)]

    assert shared(check(step, [torch.randn(20 + n) for n in range(5)], machine=machine)) == [4]


def test_filters_with_other_taps_get_a_launch_of_their_own(gpu):
    weights = [torch.randn(n, 8 * n, k, k) for n in (2, 3, 4, 5) for k in (3, 5)]
    assert shared(check(lambda *ws: list(map(channels_last, ws)), weights, machine=gpu)) == [4, 4]


def test_casts_are_hoisted_and_gradients_are_sunk(gpu, monkeypatch):
    monkeypatch.setattr("castiron.passes.matmul.costs._SMALL", 0)  # a generated convolution would do the casts

    def net(x, *weights):
        for weight in weights:
            x = F.conv2d(x, weight.to(x.dtype), padding=1).tanh()
        return x

    widths = (8, 16, 24, 8, 16, 8)
    weights = [
        (torch.randn(b, a, 3, 3).double() / 9).requires_grad_() for a, b in zip(widths, widths[1:], strict=False)
    ]
    compiled = check(net, [torch.randn(2, 8, 5, 5), *weights], machine=gpu, tolerance=1e-2)
    forward, backward = ([len(x.requests) for x in launches(program)] for program in compiled.programs)
    assert len(weights) in forward[:2] and len(weights) in backward[-2:]


def test_a_launch_stays_between_the_writes_of_what_it_reads(gpu):
    def fn(a, b, c, d, at):
        results = []
        for x in (a, b, c, d, a, b, c, d):
            results.append(x.T.contiguous())
            x.index_fill_(0, at, len(results))
        return results

    compiled = check(fn, [*(torch.randn(8 * n, 16) for n in (1, 2, 3, 4)), torch.tensor([1, 5])], machine=gpu)
    assert shared(compiled)


def test_chains_share_a_launch_at_each_step(gpu):
    def fn(*xs):
        results = []
        for x in xs:
            results.append(x.T.contiguous())
            results.append(results[-1].flip(0) * x.sum())
        return results

    assert set(shared(check(fn, [torch.randn(8 * n, 24) for n in (1, 2, 3, 4)], machine=gpu))) == {4}


@pytest.mark.parametrize("seed", range(4))
def test_random_reads_and_writes_keep_their_order(monkeypatch, gpu, seed):
    monkeypatch.setattr(horizontal_fusion, "_FEWEST", 2)  # so that more launches move
    pick = random.Random(seed)
    script = [(pick.randrange(5), pick.randrange(8), pick.randrange(2)) for _ in range(60)]

    def fn(at, *xs):
        results = []
        for action, number, other in script:
            x, twin = xs[number], xs[number % 4 + 4 * other]
            if action == 0:
                results.append(x.T.contiguous())
            elif action == 1:
                results.append(x.sum(0))
            elif action == 2:
                x.index_fill_(0, at, len(results))
            elif action == 3:
                x.copy_(twin.flip(0) + 1)
            else:
                results.append(torch.linalg.svdvals(x))  # a fallback reads it
        return results

    assert shared(check(fn, [torch.tensor([1, 5]), *(torch.randn(8 * n, 16) for n in (1, 2, 3, 4) * 2)], machine=gpu))


def test_nothing_passes_a_size_that_comes_from_data(gpu):
    def fn(mask, *xs):
        before = [x + 1 for x in xs[:4]]
        found = mask.nonzero()
        return before, found, [x + 1 for x in xs[4:]]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = check(fn, [torch.randn(9) > 0, *(torch.randn(20 + n) for n in range(8))], machine=gpu)
    steps = [x for x in compiled.programs[0].steps if isinstance(x, ReadBack) or len(getattr(x, "requests", ())) > 1]
    assert [type(step) for step in steps] == [Launch, ReadBack, Launch]


@torch.library.custom_op("castiron_tests::bump", mutates_args=["x"])
def bump(x: torch.Tensor) -> None:
    x.add_(1)


def test_nothing_passes_a_call_with_effects(gpu):
    def fn(counter, *xs):
        before = [x + 1 for x in xs[:4]]
        bump(counter)
        return before, [x + 1 for x in xs[4:]]

    assert shared(check(fn, [torch.zeros(3), *(torch.randn(20 + n) for n in range(8))], machine=gpu)) == [4, 4]


@pytest.mark.parametrize("saves", [False, True])
def test_peak_memory_grows_by_a_few_percent_at_most(monkeypatch, saves):
    def net(x, *weights):
        casts = []
        for weight in weights:
            casts.append(weight.double())
            x = torch.cholesky_solve(x, casts[-1])  # a fallback, so the cast is in memory
        return x, casts * saves

    shapes = [(512, 8), *[(512, 512)] * 120]
    program = planned(lambda x, *weights: net(x.double(), *weights), *shapes)
    monkeypatch.setattr(pipeline, "fuse_horizontally", lambda program, targets: program)
    alone = planned(lambda x, *weights: net(x.double(), *weights), *shapes)
    assert peak(program) <= 1.05 * peak(alone)
    if saves:
        assert len(launches(program)) <= len(launches(alone)) - 100


def test_large_tensors_stay_where_they_are():
    def net(x, *weights):
        casts = []
        for weight in weights:
            casts.append(weight.double())
            x = torch.cholesky_solve(x.double(), casts[-1])
        return x, casts

    assert {len(x.requests) for x in launches(planned(net, (2048, 8), *[(2048, 2048)] * 4))} == {1}


def test_the_parameters_of_a_launch_fit():
    program = planned(lambda *xs: [x + 1 for x in xs], *[(n + 1,) for n in range(300)])
    assert [len(x.buffers) for x in launches(program)] == [400, 200]


def test_finishing_sums_share_a_launch_at_any_number_of_rows(gpu):
    def sums(x):
        return [(x[:, start : start + 16] * 2).sum(0) for start in (8, 24, 48, 72, 96, 120, 144, 168)]

    calls = [(torch.randn(rows, 192),) for rows in (150, 131, 3, 900)]
    compiled = check(lambda x: sums(x.view(-1, 192)), *calls, machine=gpu, dynamic=True, tolerance=1e-3)
    assert len(compiled.programs) == 1 and shared(compiled) == [8]
