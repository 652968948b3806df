"""What a transformer's training step fuses with its matmuls: warp-specialised epilogues, and sums of matmuls."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir import kernel as ir
from castiron.ir.matmul import SpecialisedLoop
from castiron.passes.matmul import dual, select
from castiron.passes.matmul.costs import plans_for
from helpers.scheduling import Compiled, check

BF16, aten = torch.bfloat16, torch.ops.aten


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return request.param


@pytest.fixture
def specialise(monkeypatch):
    """Fuses whatever can be fused, and gives every matmul that can have them so many consumers."""

    def force(consumers):
        def plan_of(matmul, usual=select.default_plan):
            plans = (x for x in plans_for(matmul) if x.tiling and x.tiling.consumers == consumers)
            return next(plans, None) or usual(matmul)

        monkeypatch.setattr(select, "default_plan", plan_of)
        monkeypatch.setattr(select, "pays_to_sum", lambda terms: True)
        monkeypatch.setattr(select, "pays_to_fuse", lambda group, copied: True)
        monkeypatch.setattr(dual, "pays_to_pair", lambda *matmuls: True)

    return force


def whole(*shape, dtype=BF16):
    """Few and small, so that sums are exact in bfloat16 however they are ordered and rounded."""
    return (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.5)).to(dtype)


def kernels(compiled):
    return [variant.kernel for launch in compiled.launches for variant in launch.variants if variant.likely]


def specialised(compiled):
    """For each kernel that is, how many Dots it has."""
    found = (x for x in kernels(compiled) if isinstance(x.body[-1], SpecialisedLoop))
    return [sum(isinstance(s, ir.Dot) for s in ir.statements(x.body)) for x in found]


def gelu_forward(x, weight, bias):
    hidden = F.linear(x, weight, bias)
    return hidden, F.gelu(hidden)


def relu_backward(grad, weight, hidden):
    grad = torch.where(hidden > 0, grad @ weight, 0)
    return grad, grad.float().sum(0)


def gated(x, gate, up, other_gate, other_up):
    return F.silu(x @ gate) * (x @ up), F.silu(F.linear(x, other_gate)) * F.linear(x, other_up)


def with_adapter(x, weight, bias, down, up, residual):
    return residual + (F.linear(x, weight, bias) + F.linear(F.linear(x, down), up) * 2)


def gated_backward(grad, weight, gate, up):
    grad = grad @ weight
    return aten.silu_backward(grad * up, gate), grad * F.silu(gate)


def projections(x, queries, keys, values):
    """The last needs memory of its own."""
    return torch.cat([F.linear(x, weight).flip(-1) for weight in (queries, keys)], 1), F.linear(x, values)


# Sizes of arguments, where "m" stands for the rows, and the Dots in each warp-specialised kernel.
EPILOGUES = {
    gelu_forward: ([("m", 136), (200, 136), (200,)], [1]),
    relu_backward: ([("m", 136), (136, 200), ("m", 200)], [1]),
    gated: ([("m", 72), (72, 136), (72, 136), (136, 72), (136, 72)], [2, 2]),
    gated_backward: ([("m", 136), (136, 200), ("m", 200), ("m", 200)], [1]),
    projections: ([("m", 136), (256, 136), (256, 136), (256, 136)], [3]),
    with_adapter: ([("m", 136), (200, 136), (200,), (8, 136), (200, 8), ("m", 200)], [2]),
}


def arguments(function, rows):
    return [whole(*(rows if size == "m" else size for size in shape)) for shape in EPILOGUES[function][0]]


@pytest.mark.parametrize("consumers", [1, 2])
@pytest.mark.parametrize("function", EPILOGUES)
def test_an_epilogue_with_warp_specialisation(machine, specialise, function, consumers):
    specialise(consumers)
    compiled = check(
        function, arguments(function, 30000 if machine == "cuda" else 700), machine=machine, tolerance=1e-2
    )
    assert specialised(compiled) == EPILOGUES[function][1]


@pytest.mark.parametrize("function", [relu_backward, with_adapter])
def test_fusions_hold_for_any_number_of_rows(machine, specialise, function):
    specialise(2)
    calls = [arguments(function, rows) for rows in (1030, 3, 129, 1500)]
    for argument, shape in zip(calls[0], EPILOGUES[function][0], strict=True):
        if shape[0] == "m":
            torch._dynamo.mark_dynamic(argument, 0)
    compiled = check(function, *calls, machine=machine, dynamic=None)
    assert specialised(compiled)[-1:] == EPILOGUES[function][1]


def test_a_term_that_is_used_elsewhere_is_not_summed(machine, specialise):
    def function(x, first, second, third):
        shared = x @ first
        return shared + first @ second + (second @ third).t(), shared

    specialise(2)
    assert specialised(check(function, [whole(136, 136) for _ in range(4)], machine=machine)) == [1, 1, 1]


def test_the_gradients_of_an_adapter_under_autocast(machine, specialise):
    def function(*args):
        with torch.autocast(args[0].device.type, BF16):
            return with_adapter(*args)

    specialise(2)
    args = [x.float().requires_grad_() for x in arguments(with_adapter, 136)]
    compiled = Compiled(function, machine)
    device = "cuda" if machine == "cuda" else "cpu"
    args, grad = [x.to(device) for x in args], torch.randn(136, 200, device=device)
    exact, eager, got = (torch.autograd.grad(f(*args), args, grad) for f in (with_adapter, function, compiled.run))
    for truth, theirs, ours in zip(exact, eager, got, strict=True):
        assert (ours - truth).norm() <= 1.05 * (theirs - truth).norm()
    assert not torch.equal(got[1], got[1].to(BF16).float())  # the weight's was never rounded
    assert specialised(compiled).count(2) == 2  # the result, and the input's gradient
