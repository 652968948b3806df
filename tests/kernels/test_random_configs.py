"""Every configuration that a kernel family lists must give the right result, at every size."""

import inspect
import random

import pytest
import torch
import torch.nn.functional as F

import castiron
from castiron import pipeline
from castiron.backends import backend_for
from castiron.cache.store import open_store
from castiron.frontend.lower import lower_graph
from castiron.interpret.program import run_program
from castiron.jit.code import Code
from castiron.jit.machine import target_for
from castiron.kernels.family import Family, label
from castiron.passes.matmul import select
from castiron.passes.matmul.costs import plans_for
from castiron.passes.scatter import segments
from castiron.targets.cuda.features import named_target
from helpers import scheduling
from helpers.experts_cases import layer, tokens

ROUNDS = 2  # of random configurations, for each program


def normal(*shape, **settings):
    return torch.randn(shape, **settings)


def one(m, n):
    return [normal(m, n)]


def with_weights(m, n, **settings):
    return [normal(m, n, **settings), normal(n, **settings), normal(n, **settings)]


def with_indices(m, n):
    return [normal(m, n), torch.randint(n, (m, n))]


def in_place(x, weight, bias):
    x.mul_(weight).sub_(x.mean(1, keepdim=True))
    return x + bias


def bags(m, n):
    return [
        torch.randint(50, (5 * m,)),
        normal(50, n),
        torch.randint(5 * m, (m,)).sort().values * (torch.arange(m) > 0),
    ]


# Each has a function, its arguments at two sizes, the example's sizes, and the other sizes for a dynamic compile.
PROGRAMS = {
    "pointwise": (lambda x, w, b: F.gelu(x * w + b), with_weights, (37, 133), (5, 1031)),
    "flat": (lambda x: (x.sin(), x.double() + 1), one, (9, 1201), (3, 7)),
    "transpose": (lambda x: (x * 2).t().contiguous(), one, (67, 131), (130, 9)),
    "in place": (in_place, with_weights, (21, 77), (6, 300)),
    "softmax": (lambda x: x.softmax(1), one, (35, 101), (3, 1100)),
    "softmax down columns": (lambda x: x.softmax(0), one, (45, 71), (7, 19)),
    "long rows": (lambda x: (x.log_softmax(1), x.var(1)), one, (3, 17001), (2, 13)),
    "split sum": (lambda x: x.abs().mean(), one, (3, 50021), (5, 11)),
    "column sums": (lambda x: (x.tanh().sum(0), x.amax(0)), one, (259, 83), (7, 301)),
    "layer norm and its backward": (
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda m, n: with_weights(m, n, requires_grad=True),
        (132, 75),
        (9, 210),
    ),
    "scans": (lambda x: (x.cumsum(1), (x > 0).cumsum(1)), one, (13, 203), (40, 5)),
    "gather and scatter": (lambda x, at: x.gather(1, at).scatter_add(1, at, x), with_indices, (19, 45), (3, 170)),
    "sorted rows": (lambda x: (*x.round().sort(dim=1, stable=True), x.sort(1).values), one, (5, 149), (3, 21)),
    "long sort": (lambda x: x.flatten().round().sort(stable=True), one, (3, 11003), (3, 5)),
    "search": (
        lambda a, x: torch.searchsorted(a, x),
        lambda m, n: [normal(n).sort()[0], normal(m, n)],
        (7, 301),
        (3, 9),
    ),
    "segments": (lambda at, table, starts: F.embedding_bag(at, table, starts, mode="sum"), bags, (23, 37), (9, 150)),
    "sorted scatter": (
        lambda x, at: x.index_add(0, at[0], x[at[1]]),
        lambda m, n: [normal(m, n), torch.randint(m, (2, 9 * n)) ** 3 // m**2],
        (23, 37),
        (9, 150),
    ),
    "multi-tensor": (
        lambda *xs: [x * 2 + 1 for x in xs],
        lambda m, n: [normal(size) for size in (m, n, m * n, 3 * m * n + 1)],
        (37, 141),
        (5, 9),
    ),
    "multi-tensor tiles": (
        lambda *xs: [x.mT.contiguous() for x in xs[:4]] + [x.sum(0) for x in xs[4:]],
        lambda m, n: [normal(*shape) for shape in [(m + k, 8 * k, 9) for k in (1, 2, 9, 17)] + [(m, 8 * n)] * 4],
        (37, 21),
        (5, 9),
    ),
    "matmul": (lambda a, b: (a @ b).relu(), lambda m, n: [normal(m, 70), normal(70, n)], (67, 45), (3, 131)),
    "convolution": (
        lambda x, w: F.conv2d(x, w, padding=1).relu(),
        lambda m, n: [normal(2, 10, m, n), normal(18, 10, 3, 3)],
        (7, 9),
        (5, 13),
    ),
    "depthwise and its backward": (
        lambda x, w: F.batch_norm(F.conv2d(x, w, None, 2, 1, groups=24), None, None, training=True).tanh(),
        lambda m, n: [normal(3, 24, m, n, requires_grad=True), normal(24, 1, 3, 3, requires_grad=True)],
        (15, 13),
        (5, 20),
    ),
    "group norm of channels-last images": (
        lambda x: F.group_norm(x.movedim(-1, 1), 4),
        lambda m, n: [normal(3, m, n, 24)],
        (15, 13),
        (5, 20),
    ),
    "attention": (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        lambda m, n: [normal(1, 2, size, 32) for size in (m, n, n)],
        (131, 150),
        (9, 70),
    ),
    "experts": (
        castiron.mxfp4_experts,
        lambda m, n: [*tokens(m, hidden=64, dtype=torch.float32), *layer(hidden=64, inner=32, dtype=torch.float32)],
        (19, 0),
        (3, 0),
    ),
    "grouped matmul": (
        torch._grouped_mm,
        lambda m, n: [normal(m, 16).sign().bfloat16(), normal(2, 16, 24).sign().bfloat16(), torch.tensor([n, m]).int()],
        (150, 37),
        (9, 0),
    ),
}


class Reconfigured(scheduling.Compiled):
    """Traces once, and compiles again for each call."""

    def _compile(self, gm, inputs, role):
        targets = {"cpu": target_for("cpu")}
        if self.machine == "interpreted-gpu":
            targets["cpu"] = named_target("sm_90", processors=4)
        elif self.machine == "cuda":
            targets["cuda:0"] = target_for("cuda:0")
        graph = lower_graph(gm, inputs, self.options, targets)

        def run(args):
            program = pipeline.compile_graph(graph, self.options, targets)
            if self.machine.startswith("interpreted"):
                return run_program(program, args, targets)
            return Code(program, None, self.options, targets).load(open_store())(args)

        return run


@pytest.fixture
def families(monkeypatch, request):
    """Makes every choice at random, and collects the families that were asked."""
    pick, seen = random.Random(request.node.name), set()

    def at_random(jobs, targets, options):
        chosen = {}
        for key in jobs:
            family = backend_for(targets[key.job.device]).family_of(key.job, options, key.sizes)
            configs = list(family.configs())
            assert family.default() in configs and len(set(map(label, configs))) == len(set(configs))
            chosen[key] = (config := pick.choice(configs)), "at random"
            assert 0 <= family.cost(config) < float("inf")
            seen.add(type(family))
            print(type(family).__name__, label(config))  # shown if the test fails
        return chosen

    monkeypatch.setattr(pipeline, "tune_kernels", at_random)
    monkeypatch.setattr(select, "default_plan", lambda matmul: pick.choice(list(plans_for(matmul))))
    monkeypatch.setattr(segments, "sorting_pays", lambda scatters, *_: [x.columns != 1 for x in scatters])
    monkeypatch.setattr(scheduling, "Compiled", Reconfigured)
    return seen


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_random_configurations_agree_with_eager(families, machine, name, dynamic):
    fn, arguments, example, other = PROGRAMS[name]
    calls = [arguments(*(other if dynamic and n % 2 else example)) for n in range(ROUNDS)]
    scheduling.check(fn, *calls, machine=machine, dynamic=dynamic, libraries=False)
    assert families


def test_a_scatter_keeps_its_order_in_deterministic_mode(families, machine):
    calls = [with_indices(19, 45) for _ in range(ROUNDS)]
    compiled = Reconfigured(lambda x, at: x.scatter(1, at, x * 2), machine, deterministic=True)
    for x, at in calls:
        got = compiled.run(*(arg.cuda() if machine == "cuda" else arg for arg in (x, at)))
        assert torch.equal(got.cpu(), x.scatter(1, at, x * 2))


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


def test_the_programs_reach_every_family(families, monkeypatch):
    class Compiled(Exception):
        pass

    def stop(*args):
        raise Compiled

    monkeypatch.setattr(pipeline, "build_kernels", stop)
    for fn, arguments, example, _ in PROGRAMS.values():
        for machine in ("cpu", "interpreted-gpu"):
            torch.compiler.reset()
            with pytest.raises(Compiled):
                Reconfigured(fn, machine, libraries=False).run(*arguments(*example))
    concrete = {kind for kind in descendants(Family) if not inspect.isabstract(kind)}
    assert {kind for kind in concrete if not any(issubclass(seen, kind) for seen in families)} == set()
