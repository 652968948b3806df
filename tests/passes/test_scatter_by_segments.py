"""Scatters of rows as a counting sort and reductions over segments."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.interpret.graph import run_graph
from castiron.ir.jagged import Segments, Tally
from castiron.ir.kernel import FetchAdd, statements
from castiron.ir.program import Launch
from castiron.options import Options
from castiron.passes.scatter import segments
from castiron.pipeline import compile_graph, optimise
from castiron.plan.checks import Policy
from castiron.targets.cuda.features import named_target
from helpers.scheduling import Compiled, check

ROWS, ITEMS, WIDTH = 23, 300, 24
TARGETS = {"cpu": named_target("sm_90")}
on_gpus = pytest.mark.parametrize("machine", ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(segments, "sorting_pays", lambda scatters, *_: [True] * len(scatters))


def sorts(compiled):
    kernels = (launch.variants[0].kernel for launch in compiled.launches)
    return sum(any(isinstance(x, FetchAdd) for x in statements(kernel.body)) for kernel in kernels)


def spreads(rows=ROWS, items=ITEMS):
    """Even, a hub among empty rows, one row alone, and rows that end just before, at and after a chunk's end."""
    even = torch.randint(rows, (items,))
    edges = torch.arange(6).repeat_interleave(torch.tensor([32, 33, 31, 64, 65, items - 225]))
    return even, torch.where(torch.rand(items) < 0.5, 7, even // 4 * 4), torch.full((items,), rows - 1), edges


def arguments(index, rows=ROWS, width=WIDTH):
    return torch.randn(rows, width), torch.randn(len(index), width), index, torch.randint(-rows, rows, index.shape)


def wide(index, like):
    return index[:, None].expand_as(like)


SCATTERS = {
    "gathered": lambda x, y, to, at: torch.zeros_like(x).index_add(0, to, x[at]),
    "base and alpha": lambda x, y, to, at: x.index_add(0, to, y, alpha=0.5),
    "in place": lambda x, y, to, at: x.index_add_(0, to, x[at] * y[:, :1]) * 2,
    "messages": lambda x, y, to, at: x.index_add(0, to, (x[at] - x[to] + y).relu()),
    "concatenated": lambda x, y, to, at: x.repeat(1, 2).index_add(0, to, torch.cat([x[at], y], 1)),
    "put": lambda x, y, to, at: x.index_put((to - ROWS,), y, accumulate=True),
    "two indices": lambda x, y, to, at: x.view(ROWS, 2, -1).index_put((to, at % 2), y[:, ::2], accumulate=True),
    "batched": lambda x, y, to, at: x.expand(2, -1, -1).scatter_add(
        1, wide(to, y).view(2, -1, WIDTH), y.view(2, -1, WIDTH)
    ),
    "middle": lambda x, y, to, at: x.expand(2, -1, -1).index_add(1, to, torch.stack([y, -y])),
    "mean": lambda x, y, to, at: x.scatter_reduce(0, wide(to, y), y, "mean", include_self=False),
    "max": lambda x, y, to, at: x.scatter_reduce(0, wide(to, y), y, "amax", include_self=False),
    "min of integers": lambda x, y, to, at: (x * 9).int().scatter_reduce(0, wide(to, y), (y * 9).int(), "amin"),
    "product": lambda x, y, to, at: x.scatter_reduce(0, wide(to, y), 1 + y / 99, "prod"),
    "vector": lambda x, y, to, at: x[:, 0].index_add(0, to, y[:, 0]),
    "padding": lambda x, y, to, at: torch.ops.aten.embedding_dense_backward(
        y.view(3, -1, WIDTH), to.view(3, -1), ROWS, 7, False
    ),
    "frequency": lambda x, y, to, at: torch.ops.aten.embedding_dense_backward(y, to, ROWS, -1, True),
}


@on_gpus
@pytest.mark.parametrize("name", SCATTERS)
def test_agrees_with_eager_however_the_indices_are_spread(always, machine, name):
    assert sorts(check(SCATTERS[name], *map(arguments, spreads()), machine=machine)) == 1


def layers(x, source, target):
    degree = torch.zeros(len(x), device=x.device).index_add(0, target, torch.ones_like(target, dtype=x.dtype))
    for _ in range(2):
        x = (torch.zeros_like(x).index_add(0, target, x[source]) / degree.clamp(min=1)[:, None]).tanh()
    return x


@on_gpus
@pytest.mark.parametrize("dynamic", [False, True])
def test_layers_share_one_sort_forward_and_one_backward(always, machine, dynamic):
    sizes = [(ROWS, ITEMS, WIDTH), (9, 1100, 7), (500, 230, 40)][: 1 + 2 * dynamic]
    calls = [(torch.randn(m, n, requires_grad=True), *spreads(m, e)[:2]) for m, e, n in sizes]
    assert sorts(check(layers, *calls, machine=machine, dynamic=dynamic)) == 2


@on_gpus
def test_an_index_that_was_expanded_by_the_caller(always, machine):
    x, y, to, _ = arguments(spreads()[1])
    compiled, args = Compiled(lambda x, y, to: x.scatter_add(0, to, y), machine), (x, y, to)
    x, y, to = (arg.cuda() if machine == "cuda" else arg for arg in args)
    torch.testing.assert_close(compiled.run(x, y, wide(to, y)), x.index_add(0, to, y), rtol=1e-4, atol=1e-4)
    assert sorts(compiled) == 1


@on_gpus
@pytest.mark.parametrize(("rows", "items"), [(40, 41), (1, 700), (900, 2), (6, 1500)])
def test_sizes_at_the_edges(always, machine, rows, items):
    check(SCATTERS["messages"], arguments(torch.randint(rows, (items,)), rows), machine=machine, tolerance=1e-3)


def lowered(fn, *args):
    return lower_graph(make_fx(fn, tracing_mode="fake")(*args), args, Options(), TARGETS)


def test_the_rewritten_graph_means_the_same(always):
    args = arguments(spreads()[1])
    graph = optimise(lowered(SCATTERS["messages"], *args), Options(), TARGETS)
    assert any(isinstance(node, Tally) for node in graph.nodes)
    torch.testing.assert_close(run_graph(graph, args)[0], SCATTERS["messages"](*args), rtol=1e-4, atol=1e-4)


@on_gpus
@pytest.mark.parametrize(("which", "bad"), [(2, ROWS), (2, -1), (2, 1 << 32), (3, ROWS), (3, -ROWS - 1)])
def test_a_bad_index_raises(always, machine, which, bad):
    args = [arg.cuda() if machine == "cuda" else arg for arg in arguments(spreads()[0])]
    args[which][17] = bad
    with pytest.raises(IndexError):
        Compiled(SCATTERS["gathered"], machine, checks=Policy(early=True, traps=True)).run(*args)


@pytest.mark.parametrize("name", ["gathered", "messages", "padding", "mean"])
def test_every_check_still_goes_first(always, name):
    program = compile_graph(lowered(SCATTERS[name], *arguments(spreads()[0])), Options(), TARGETS, Policy(True, True))
    outcomes = {x.on_gpu for step in program.steps if isinstance(step, Launch) for x in step.failures}
    assert outcomes == {"ruled out"}


def test_deterministic_mode_does_not_sort(always):
    assert not sorts(
        check(SCATTERS["gathered"], arguments(spreads()[0]), machine="interpreted-gpu", deterministic=True)
    )


def embedding_gradient(x, y, to, at):
    return torch.ops.aten.embedding_dense_backward(y, to, len(x), -1, False)


@pytest.mark.parametrize(
    ("fn", "rows", "items", "width", "is_sorted"),
    [
        (SCATTERS["gathered"], 200_000, 2_400_000, 128, True),
        (SCATTERS["gathered"], 2_000, 24_000, 128, False),
        (SCATTERS["gathered"], 200_000, 2_400_000, 4, False),
        (lambda x, y, to, at: (x @ x[:128]).index_add(0, to, y), 2_000_000, 100_000, 128, False),
        (embedding_gradient, 50_000, 16_384, 768, False),
        (embedding_gradient, 32_000, 131_072, 1024, True),
    ],
)
def test_only_large_scatters_of_wide_rows_are_sorted(fn, rows, items, width, is_sorted):
    index = torch.empty(items, dtype=torch.int64)
    graph = optimise(lowered(fn, torch.empty(rows, width), torch.empty(items, width), index, index), Options(), TARGETS)
    assert any(isinstance(node, Segments) for node in graph.nodes) == is_sorted


def test_half_precision_is_summed_in_float32(always):
    table, ids = torch.zeros(5, 16, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1000, dtype=torch.int64)
    compiled = Compiled(F.embedding, "interpreted-gpu")
    compiled.run(ids, table).sum().backward()
    assert sorts(compiled) == 1 and table.grad[0].eq(1000).all() and not table.grad[1:].any()


@on_gpus
@pytest.mark.parametrize("width", [192, 384, 1100])
def test_many_wide_rows(machine, always, width):
    rows = 2500 if machine == "cuda" else 70  # more than the GPU holds thread blocks
    calls = [arguments(index, rows, width) for index in spreads(rows, 4 * rows)[:2]]
    assert sorts(check(SCATTERS["gathered"], *calls, machine=machine, tolerance=2e-3))
