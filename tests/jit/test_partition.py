"""What is saved for backward. The halves run in PyTorch here, so a wrong gradient is the partitioner's own."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from castiron.compat.autograd import through_autograd
from castiron.jit.partition import partition
from castiron.schedule.min_cut import FlowNetwork

aten = torch.ops.aten


class Halves:
    """Compiles a function, checks its gradients against eager, and keeps the two graphs."""

    def __init__(self, fn, *args, dynamic=False):
        self.graphs = {}
        compiled = torch.compile(fn, backend=self.backend, fullgraph=True, dynamic=dynamic)
        torch.testing.assert_close(self.outcome(compiled, args), self.outcome(fn, args))
        self.backward = self.graphs["backward"].graph
        inputs = [node for node in self.backward.find_nodes(op="placeholder") if "tangent" not in node.name]
        self.saved = [node.meta["val"] for node in inputs if isinstance(node.meta["val"], torch.Tensor)]

    def backend(self, gm, inputs):
        def keep(half, _, role):
            self.graphs[role] = half
            return lambda args: half(*args)

        return through_autograd(gm, inputs, keep, partition)

    @staticmethod
    def outcome(fn, args):
        torch.manual_seed(0)
        args = [arg.detach().clone().requires_grad_(arg.requires_grad) for arg in args]
        out = fn(*args)
        return out, torch.autograd.grad(out.sum(), [arg for arg in args if arg.requires_grad]), args, torch.rand(1)

    def saved_like(self, *shape):
        return [tensor.dtype for tensor in self.saved if tensor.shape == shape]

    def calls(self, target):
        return len(self.backward.find_nodes(op="call_function", target=target))


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("seed", range(40))
def test_cut_is_minimal(seed):
    dice = random.Random(seed)
    inner = range(6)
    edges = [(a, b, dice.randint(1, 9)) for a in ("s", *inner) for b in (*inner, "t") if a != b and dice.random() < 0.4]
    network = FlowNetwork()
    network.to_sink("t")
    for a, b, cost in edges:
        network.from_source(b, cost) if a == "s" else network.connect(a, b, cost)

    def price(side):
        return sum(cost for a, b, cost in edges if (a == "s" or a in side) and b not in side)

    sides = (side for size in range(7) for side in itertools.combinations(inner, size))
    assert price(network.source_side()) == min(map(price, sides))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy_saves_only_its_logits(dtype):
    def loss(x, weight, target):
        return F.cross_entropy((x @ weight).float(), target)

    halves = Halves(loss, leaf(8, 16, dtype=dtype), leaf(16, 500, dtype=dtype), torch.randint(500, (8,)))
    assert halves.saved_like(8, 500) == [dtype]
    assert halves.calls(aten.amax.default) == 0 and halves.calls(aten.mm.default) == 2


def test_pointwise_chain_saves_its_input():
    halves = Halves(lambda x: (0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))).cos().sum(), leaf(32, 64))
    assert len(halves.saved) == 1


def test_residual_stream_is_not_rebuilt_from_the_start():
    def blocks(x, weight):
        for _ in range(4):
            x = x + F.layer_norm(x, (64,)) @ weight
        return x

    halves = Halves(blocks, leaf(32, 64), leaf(64, 64))
    assert len(halves.saved_like(32, 64)) == 8
    assert not [
        node
        for node in halves.backward.nodes
        if node.meta.get("partitioner_tag") == "is_forward" and node.target is aten.add.Tensor
    ]


@pytest.mark.parametrize(("rate", "saved"), [(150, 15), (0.1, 3)])
def test_a_stream_that_is_wider_than_its_addends_is_rebuilt_if_the_matmuls_take_long(monkeypatch, rate, saved):
    def blocks(x, weight):
        for _ in range(17):
            x = x + F.layer_norm(x, (64,)).float() @ weight
        return x

    monkeypatch.setattr("castiron.jit.partition._OPERATIONS_PER_BYTE", rate)
    halves = Halves(blocks, leaf(32, 64, dtype=torch.float64), (leaf(64, 64) / 64).detach().requires_grad_())
    assert (
        halves.saved_like(32, 64).count(torch.float64) == 1 + saved
    )  # the input, and all but the first or every fourth


@pytest.mark.parametrize(("rate", "saved"), [(150, 3), (0.1, 2)])
def test_a_matmuls_operand_is_recomputed_if_the_matmuls_take_long(monkeypatch, rate, saved):
    def gated(x, gate, up, down):
        return (F.silu(x @ gate) * (x @ up)) @ down

    monkeypatch.setattr("castiron.jit.partition._OPERATIONS_PER_BYTE", rate)
    halves = Halves(gated, leaf(32, 8), leaf(8, 48), leaf(8, 48), leaf(48, 8))
    assert len(halves.saved_like(32, 48)) == saved
    order = [x.target for x in halves.backward.nodes if x.target in (aten.mm.default, aten.mul.Tensor)]
    assert order.index(aten.mul.Tensor) == saved - 1  # the weight's gradient waits for the gate's backward


def test_what_is_compared_with_its_maximum_is_not_recomputed():
    halves = Halves(lambda x: x.tanh().t().amax(1), leaf(32, 64))
    assert halves.calls(aten.tanh.default) == 0


def test_equal_casts_are_saved_once():
    def projections(x, a, b):
        with torch.autocast("cpu"):
            h = x.sin()
            return (h @ a * (h @ b)).sum()

    halves = Halves(projections, torch.randn(32, 64), leaf(64, 8), leaf(64, 8))
    assert halves.saved_like(32, 64) == [torch.bfloat16]


def test_a_value_that_is_widened_and_narrowed_again_is_saved_once():
    def adapted(x, a, b):
        with torch.autocast("cpu"):
            h = x.bfloat16().sin()
            return (h @ a * (h.float() @ b)).sum()

    halves = Halves(adapted, torch.randn(32, 64), leaf(64, 8), leaf(64, 8))
    assert halves.saved_like(32, 64) == [torch.bfloat16]


def test_a_shape_is_not_a_reason_to_save():
    halves = Halves(lambda x, w: F.avg_pool2d(x @ w, 2), leaf(2, 8, 6), leaf(6, 10))
    assert halves.saved_like(2, 8, 10) == halves.saved_like(16, 10) == []


def mlp(x, w):
    return (x @ w).relu() @ w.t()


def test_checkpoint_recomputes_matmuls_late():
    def twice(x, w):
        return checkpoint(mlp, checkpoint(mlp, x, w, use_reentrant=False), w, use_reentrant=False)

    halves = Halves(twice, leaf(16, 8), leaf(8, 32))
    assert halves.saved_like(16, 32) == [] and len(halves.saved_like(16, 8)) == 2
    order = [
        node.target
        for node in halves.backward.nodes
        if node.target in (aten.relu.default, aten.threshold_backward.default)
    ]
    assert order == [aten.relu.default, aten.threshold_backward.default] * 2


def test_selective_checkpoint_keeps_what_its_policy_names():
    def policy(_context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if op is aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    halves = Halves(
        lambda x, w: checkpoint(mlp, x, w, use_reentrant=False, context_fn=contexts), leaf(16, 8), leaf(8, 32)
    )
    assert halves.calls(aten.mm.default) == 4 and halves.calls(aten.relu.default) == 1


def test_eager_random_operators_run_once():
    def noisy(x):
        return F.dropout(x * torch.rand(8, 8), 0.5).sin()

    halves = Halves(lambda x: checkpoint(noisy, x, use_reentrant=False), leaf(8, 8))
    assert halves.calls(aten.rand.default) == halves.calls(aten.native_dropout.default) == 0


def test_backward_sees_an_input_as_it_was():
    def step(x, state):
        y = x * state.exp()
        state.add_(1)
        return y

    Halves(step, leaf(8, 8), torch.randn(8, 8))


def test_backward_sees_an_input_that_needs_a_gradient_as_it_was():
    def step(x):
        y = x.clone().sin()
        x.mul_(3)
        return y

    def backend(gm, inputs):
        return through_autograd(gm, inputs, lambda half, *_: lambda args: half(*args), partition)

    x = leaf(8)
    (got,) = torch.autograd.grad(torch.compile(step, backend=backend)(x * 1).sum(), x)
    torch.testing.assert_close(got, x.cos())


def test_symbolic_and_data_dependent_sizes():
    def fn(x, w):
        h = (x @ w).log_softmax(-1).reshape(-1)
        return h[h > -2].sin().sum() / x.shape[0]

    Halves(fn, leaf(5, 7), leaf(7, 9), dynamic=True)
