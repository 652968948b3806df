"""A few long rows on a GPU, which are shared among tasks and still read once for both of their statistics."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.ir.kernel import Read, statements
from castiron.ir.program import Launch
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cuda.features import named_target
from helpers.scheduling import check


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return request.param


def norm(x):
    return F.layer_norm(x, x.shape[1:])


def about_the_peak(x):
    return (x - x.amax(1, keepdim=True)).square().mean(1)


@pytest.mark.parametrize(
    ("fn", "shape", "launches"),
    [
        (norm, (2, 36_864), 2),
        (norm, (2, 33_001), 3),
        (lambda x: x.softmax(-1), (1, 2, 36_864), 2),
        (lambda x: F.group_norm(x, 1), (2, 9, 64, 64), 2),
        (lambda x: F.batch_norm(x, None, None, training=True), (14, 2, 49, 50), 3),
        (lambda x: x.permute(2, 0, 1).var(), (7, 1000, 5), 2),
        (about_the_peak, (2, 33_001), 2),
    ],
)
def test_one_launch_finds_both_statistics(machine, fn, shape, launches):
    first, *others = check(fn, [randn(shape) + 30], machine=machine).launches
    assert 1 + len(others) == launches
    reads = [x for x in statements(first.variants[0].kernel.body) if isinstance(x, Read)]
    assert sum("edge" not in read.result.lanes[-1].name for read in reads) == 1  # odd ends of rows are read apart


@pytest.mark.parametrize("fn", [lambda x: x.logsumexp(1), lambda x: x.log_softmax(1), lambda x: x.var(1)])
def test_values_that_are_not_finite(machine, fn):
    x = randn(6, 33_001) + 300
    x[0], x[1, :9000], x[2, 9000], x[3, 33_000], x[4, 2] = -torch.inf, -torch.inf, torch.inf, torch.nan, torch.inf
    check(fn, *([rows] for rows in x.split(3)), machine=machine)


def test_a_small_spread_survives_a_large_mean_a_drift_and_an_outlier(machine):
    x = randn(3, 40_000) + 1e3
    x[1] += torch.linspace(1e4, 1.1e4, 40_000)
    x[2, 0] = 1e7
    check(lambda x: x.var(1), [x], machine=machine, tolerance=2e-5)


def test_one_compile_serves_every_size_with_gradients(machine):
    calls = ([randn(shape, requires_grad=True)] for shape in [(2, 36_864), (3, 5), (5, 4097)])
    assert len(check(lambda x: norm(x).softmax(1), *calls, machine=machine, dynamic=True).programs) == 2


@pytest.mark.parametrize(("fn", "launches"), [(norm, 2), (lambda x: norm(x).argmax(1), 1), (lambda x: x.sum(1), 1)])
def test_rows_that_one_block_could_hold_are_shared_out_only_for_their_statistics(fn, launches):
    x = torch.empty(8, 32_768)
    targets = {"cpu": named_target("sm_90")}
    graph = lower_graph(make_fx(lambda x: [fn(x)], tracing_mode="fake")(x), [x], Options(), targets)
    program = compile_graph(graph, Options(), targets)
    assert sum(isinstance(step, Launch) for step in program.steps) == launches
