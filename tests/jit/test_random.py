"""Random numbers made inside kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import castiron
from castiron.frontend.lowerings.random import WORDS

N = 200_000


def compiled(fn, dynamic=None, **options):
    return torch.compile(fn, backend="castiron", fullgraph=True, dynamic=dynamic, options={"strict": True, **options})


def test_philox_gives_its_published_first_words(device):
    seed = torch.zeros((), dtype=torch.int64, device=device)
    words = compiled(lambda seed: WORDS(seed, 0, [1]))(seed)
    assert [int(word) & 0xFFFFFFFF for word in words] == [0xFF1DAE59, 0x6CD10DF2]


def test_kernels_and_pytorch_make_the_same_words(device):
    seed = torch.tensor(-0x123456789ABCDEF, device=device)
    assert_close(compiled(lambda seed: WORDS(seed, 5, [7, 33]))(seed), WORDS(seed, 5, [7, 33]))


def distance(a, b):
    """The largest gap between two samples' distribution functions."""
    a, b = a.double().flatten().sort().values, b.double().flatten().sort().values
    points = torch.cat([a, b])
    return float((torch.searchsorted(a, points) - torch.searchsorted(b, points)).abs().max()) / len(a)


def test_distributions_match_eager(device):
    def samples(x):
        ramp = torch.linspace(0, 1, N, device=x.device)
        return {
            "rand": torch.rand(N, device=x.device),
            "rand float64": torch.rand_like(x, dtype=torch.float64),
            "randn": torch.randn_like(x),
            "randn float64": torch.randn(N, dtype=torch.float64, device=x.device),
            "uniform": torch.empty_like(x).uniform_(-3, 5),
            "normal": torch.empty_like(x).normal_(2, 3),
            "normal of tensors": torch.normal(ramp, ramp * 2),
            "exponential": torch.empty_like(x).exponential_(4),
            "log_normal": torch.empty_like(x).log_normal_(0.5, 1.5),
            "cauchy": torch.empty_like(x).cauchy_(-1, 2),
            "geometric": torch.empty_like(x, dtype=torch.int64).geometric_(0.3),
            "randint": torch.randint(-5, 12, (N,), device=x.device),
            "randint_like": torch.randint_like(x, 7),
            "bernoulli": torch.empty_like(x).bernoulli_(0.2),
            "bernoulli of a tensor": torch.bernoulli(ramp * ramp),
            "dropout": F.dropout(x, 0.75),
        }

    x = torch.ones(N, device=device)
    got, want = compiled(samples)(x), samples(x)
    for name in want:
        assert got[name].dtype == want[name].dtype and distance(got[name], want[name]) < 0.008, name
    neighbours = [
        sample.double()[start : N - 1 + start] for sample in (got["rand"], got["uniform"]) for start in (0, 1)
    ]
    assert (torch.corrcoef(torch.stack(neighbours)).cpu() - torch.eye(4)).abs().max() < 5 / math.sqrt(N)


def test_ends_of_ranges(device):
    def ends(x):
        half = x.bfloat16()
        return (
            torch.rand_like(half).max(),
            half.uniform_(1, 2).max(),
            F.dropout(x, 1.0),
            x.bernoulli(),
            x.clone().bernoulli_(0.0),
        )

    below_one, below_two, dropped, certain, never = compiled(ends)(torch.ones(N, device=device))
    assert below_one < 1 and below_two < 2 and not dropped.any() and certain.all() and not never.any()


def test_randperm_is_a_permutation(device):
    order = compiled(lambda x: x[torch.randperm(len(x), device=x.device)])(torch.arange(100, device=device)).tolist()
    assert sorted(order) == list(range(100)) != order


def test_a_bad_probability_is_an_error():
    with pytest.raises(RuntimeError, match="between 0 and 1"):
        compiled(torch.bernoulli)(torch.tensor([0.5, 1.5]))


def test_follows_the_seed_and_changes_from_call_to_call(device):
    fast = compiled(lambda x: (F.dropout(x), torch.rand_like(x)), dynamic=True)
    x = torch.ones(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    torch.manual_seed(1)
    first, second = fast(x), fast(x)
    torch.manual_seed(1)
    assert_close(fast(x), first, rtol=0, atol=0)
    assert not torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])
    assert first[0].stride() == first[1].stride() == x.stride()


@pytest.mark.parametrize("eager_random", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_backward_sees_the_forwards_numbers(device, checkpointed, eager_random):
    def noisy(x):
        return F.dropout(x, 0.5) * torch.rand_like(x)

    fn = (lambda x: checkpoint(noisy, x, use_reentrant=False)) if checkpointed else noisy
    x = torch.ones(64, 64, device=device, requires_grad=True)
    y = compiled(fn, eager_random=eager_random, strict=not eager_random)(x)
    y.sum().backward()
    assert_close(x.grad, y.detach())


def test_dropout_fuses(device):
    report = castiron.explain(lambda x: F.dropout(x.relu(), 0.1) + x, torch.randn(64, 64, device=device))
    assert (report.launches, report.fallbacks) == (1, [])


def test_eager_random_gives_eagers_stream(device):
    def fn(x):
        torch.rand(3, device=device)  # unused, but it moves the generator on
        return F.dropout(x, 0.3) + torch.randn_like(x), torch.randint(9, (5,), device=device)

    x, fast = torch.ones(40, device=device), compiled(fn, eager_random=True, strict=False)
    results = []
    for run in (fn, fast):
        torch.manual_seed(3)
        results.append((run(x), torch.rand(2, device=device)))
    assert_close(*results)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_again():
    x, fast, graph = torch.zeros(1000, device="cuda"), compiled(torch.rand_like), torch.cuda.CUDAGraph()
    fast(x)
    with torch.cuda.graph(graph):
        out = fast(x)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(first, out)
