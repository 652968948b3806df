"""castiron.verify: it passes what is only rounded otherwise, and tracks down a fault planted in each stage."""

import runpy
import tempfile
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import castiron
from castiron import pipeline
from castiron.ir.builder import transform
from castiron.ir.graph import Reduce
from castiron.ir.program import Launch
from castiron.kernels.writer import Writer
from castiron.targets.cpu import toolchain


@pytest.fixture(autouse=True)
def scratch_reproducers(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def block(x, w):
    hidden = F.layer_norm(x, x.shape[-1:]) @ w
    gate = hidden.tanh()
    top = gate.amax(1, keepdim=True)
    return (gate - top).softmax(0)


def arguments(device="cpu", dtype=torch.float32):
    return torch.randn(130, 40, device=device, dtype=dtype), torch.randn(40, 19, device=device, dtype=dtype) / 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_training_step(device, dtype):
    args = [x.requires_grad_() for x in arguments(device, dtype)]
    verdict = castiron.verify(lambda x, w: F.dropout(block(x, w)).square().sum(), *args, backward=True)
    assert verdict, str(verdict)
    assert verdict.launches > 4 and args[0].grad is None


def test_writes_and_sizes_from_data_happen_once(device):
    def fn(x, counts):
        counts.index_add_(0, x.argmax(1), torch.ones_like(x[:, 0]))
        return x[x > 1].cumsum(0)

    counts = torch.zeros(5, device=device)
    verdict = castiron.verify(fn, torch.randn(30, 5, device=device), counts, fullgraph=True, dynamic=True)
    assert verdict, str(verdict)
    assert counts.sum() == 30


def test_rounding_that_the_program_magnifies_is_no_fault():
    def fn(x):
        nothing = (x.softmax(1).sum(1) - 1) * 1e6
        return nothing, nothing > 0, (x.exp().log() * 4).floor()

    x = torch.randint(-8, 8, (50, 300)) / 4
    assert not torch.equal(torch.compile(fn, backend="castiron")(x)[1], fn(x)[1])
    verdict = castiron.verify(fn, x)
    assert verdict, str(verdict)


def test_the_choice_among_equal_values_is_no_fault(device):
    def fn(x):
        branch = torch.cond(x[0, 0] < 9, lambda x: x.topk(7)[1], lambda x: x[:, :7].long().contiguous(), (x,))
        picks = x.topk(9, 1, False, sorted=False), x.kthvalue(20), x.median(1, True), x.nanmedian(-1)
        return branch, x.argsort(descending=True), *picks

    x = torch.randint(3, (6, 70), device=device).float()
    x[1, 5::9] = x[2] = torch.nan
    verdict = castiron.verify(fn, x)
    assert verdict, str(verdict)


def expect(verdict, stage, operator, line):
    assert not verdict
    assert verdict.stage == stage
    assert len(verdict.operators) == 1 and operator in verdict.operators[0]
    assert all(text in str(verdict) for text in (verdict.kernel, __file__, line, str(verdict.reproducer)))


def test_a_wrong_lowering():
    @torch.library.custom_op("verified::cube", mutates_args=())
    def cube(x: torch.Tensor) -> torch.Tensor:
        return x**3

    cube.register_fake(torch.empty_like)
    castiron.register_lowering(cube)(lambda x: x * x * x.abs())
    verdict = castiron.verify(lambda x: cube(x.sin() + 0.5).sum(0), torch.randn(9, 9))
    expect(verdict, "lowering", "cube", "cube(x.sin() + 0.5)")


def test_a_wrong_pass(monkeypatch):
    def rule(builder, node):
        is_target = isinstance(node, Reduce) and node.op == "max" and node.extents == (19,)
        return builder.add(replace(node, op="min")) if is_target else None

    monkeypatch.setattr(pipeline, "simplify", lambda graph: transform(graph, rule))
    expect(castiron.verify(block, *arguments()), "graph optimisation", "amax", "top = gate.amax")


def test_a_wrong_kernel_and_its_reproducer(monkeypatch, device):
    compute = Writer.compute
    with monkeypatch.context() as planted:
        planted.setattr(Writer, "compute", lambda self, op, *x: compute(self, op.replace("tanh", "erf"), *x))
        verdict = castiron.verify(block, *arguments(device))
        expect(verdict, "kernel generation", "tanh", "gate = hidden.tanh()")
        with pytest.raises(SystemExit, match="1"):
            runpy.run_path(str(verdict.reproducer))
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(verdict.reproducer))


def test_wrong_code_is_found_even_if_no_result_shows_it(monkeypatch):
    print_function = toolchain.print_function
    monkeypatch.setattr(toolchain, "print_function", lambda *x: print_function(*x).replace("tanh_f", "erf_f"))
    verdict = castiron.verify(lambda x, w: (x.tanh() @ w).abs().sum() > 0, *arguments())
    expect(verdict, "code generation", "tanh", "x.tanh()")


def test_a_wrong_memory_plan(monkeypatch):
    plan_memory = pipeline.plan_memory

    def in_the_wrong_order(program, targets):
        assert all(isinstance(step, Launch) for step in program.steps)
        return plan_memory(replace(program, steps=program.steps[::-1]), targets)

    monkeypatch.setattr(pipeline, "plan_memory", in_the_wrong_order)
    verdict = castiron.verify(lambda x: x.cumsum(0).cumsum(1), torch.randint(9, (7, 9)))
    assert not verdict and verdict.stage == "memory planning"
