"""The workarounds for PyTorch's tracing apply in the body of a higher-order operator and in an export too."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import castiron
from castiron.compat.workarounds import Workaround
from helpers.exporting_cases import module


def in_turn(x):
    a, b = x * 1, x + 1
    torch._foreach_add_([a, b], [b, a])
    return a * b


def idle_dropout(x):
    y = x * 1
    F.dropout(y, training=False).add_(1)
    return y


COMPUTED = {
    "foreach": in_turn,
    "idle dropout": idle_dropout,
    "strides after a write": lambda x: x.t().clone().cumsum_(1).as_strided((3,), (2,)) + 0,
    "strides of one_hot": lambda x: F.one_hot((x.t() > 2).long(), 2).as_strided((4,), (3,)) * 1.0,
    "weighted bincount": lambda x: x.flatten().gt(2).int().bincount(x.flatten()).sum(),
}
REFUSED = {
    "a write that can't be cast": (lambda x: x.long().mul_(0.5) * x, "can't be cast"),
    "an out that must match": (lambda x: torch.neg(x, out=torch.empty(2, 3, dtype=torch.float64)), "Double"),
    "hardshrink of integers": (lambda x: F.hardshrink(x.long()) * x, "not implemented for 'Long'"),
    "a class out of range": (lambda x: F.one_hot(x.long(), 3) * 1.0, "num_classes"),
}


@pytest.fixture(params=["checkpoint", "cond", "export"])
def run(request, tmp_path):
    def run(fn, x):
        if request.param == "export":
            return castiron.load(castiron.export(module(lambda self, x: fn(x)), (x,), tmp_path / "out"))(x)

        def outer(x):
            if request.param == "checkpoint":
                return checkpoint(fn, x, use_reentrant=False)
            return torch.cond(x.sum() > 0, lambda x: fn(x) * 1, lambda x: fn(x) * 2, (x,))

        with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
            return torch.compile(outer, backend="castiron", fullgraph=True)(x)

    return run


@pytest.mark.parametrize("name", COMPUTED)
def test_the_result_is_eagers(name, run):
    x = torch.arange(6.0).view(2, 3) + 0.25
    torch.testing.assert_close(run(COMPUTED[name], x), COMPUTED[name](x))


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.filterwarnings("ignore:.*PyTorch runs this graph")
def test_the_error_is_eagers(name, run):
    fn, words = REFUSED[name]
    with pytest.raises((RuntimeError, ValueError, castiron.CastironError), match=words):
        run(fn, torch.arange(6.0).view(2, 3))


@pytest.mark.parametrize("run", ["cond", "export"], indirect=True)
def test_a_branch_may_be_an_idle_dropout(run):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: F.dropout(x, training=False), lambda x: x + 1, (x,))

    if not Workaround.IDLE_DROPOUT.is_on:
        pytest.skip("PyTorch refuses it")
    assert run(fn, torch.ones(3)).tolist() == [1, 1, 1]


def test_as_strided_in_a_body_reads_by_each_calls_offset():
    def window(x):
        return x.as_strided((2, 2), (1, 2), 3) + 0

    compiled = torch.compile(lambda x: checkpoint(window, x, use_reentrant=False), backend="castiron")
    memory = torch.arange(20.0)
    for x in (memory[2:12], memory[:10]):
        torch.testing.assert_close(compiled(x), window(x))


def test_an_exported_program_is_left_as_it_was(tmp_path):
    program = torch.export.export(module(lambda self, x: in_turn(x)), (torch.ones(3),))
    before = program.graph_module.code
    castiron.export(program, None, tmp_path / "out")
    assert program.graph_module.code == before
