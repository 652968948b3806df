"""Operators that run in PyTorch, and tensors that cross between devices."""

import pickle

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.errors import FallbackError
from castiron.frontend.lower import lower_graph
from castiron.interpret.graph import run_graph
from castiron.ir.graph import Call
from castiron.options import Options
from castiron.targets.cpu.features import host_target
from helpers.scheduling import check


def lowered(fn, *args, mode="fake", **options):
    return lower_graph(make_fx(fn, tracing_mode=mode)(*args), args, Options(**options), {"cpu": host_target()})


def test_a_fallback_sits_between_kernels(agrees):
    def fn(x):
        square = x @ x.mT + torch.eye(3, device=x.device)
        return torch.linalg.inv_ex(square).inverse * 2, torch.fft.rfft(x.t() + 1).abs()

    calls = [(torch.randn(3, n),) for n in (4, 7)]
    agrees(fn, *calls, dynamic=True, fallbacks=["linalg_inv_ex", "_fft_r2c"], tolerance=1e-3)


def test_strict_names_the_operator_and_the_line():
    def fn(x):
        return torch.special.bessel_j0(x + 1)

    with pytest.raises(Exception, match=r"bessel_j0.* at .*test_fallbacks.py:\d+: return torch.special"):
        torch.compile(fn, backend="castiron", options={"strict": True})(torch.ones(3))
    with pytest.raises(FallbackError):
        lowered(fn, torch.ones(3), strict=True)


def test_fallbacks_pickle_and_merge_only_if_their_arguments_are_the_same():
    def fn(x):
        return [torch.special.zeta(x, q) for q in (2, 2, 2.0)]

    x = torch.tensor([2.0, 3.0])
    graph = lowered(fn, x)
    operators = [node.operator for node in graph.nodes if isinstance(node, Call)]
    assert len(operators) == 2
    torch.testing.assert_close(run_graph(graph, [x]), fn(x))
    assert pickle.loads(pickle.dumps(operators)) == operators


def test_lowering_adds_no_guard():
    def fn(x):
        return (
            torch.ops.aten.glu(x, 1),
            torch.ops.aten.rot90(x),
            torch.ops.aten.native_layer_norm(x, [x.shape[1]], None, None, 0.1),
        )

    gm = make_fx(fn, tracing_mode="symbolic")(torch.randn(5, 6))
    shape_env = next(iter(gm.graph.nodes)).meta["val"].fake_mode.shape_env
    guards = list(shape_env.guards)
    graph = lower_graph(gm, [], Options(), {"cpu": host_target()})
    assert shape_env.guards == guards
    x = torch.randn(3, 8)
    torch.testing.assert_close(run_graph(graph, [x]), torch.utils._pytree.tree_leaves(fn(x)))


def test_a_length_that_was_padded_to_whole_chunks_causes_no_fallback():
    def fn(x):
        padded = torch.nn.functional.pad(torch.nn.functional.softplus(x), (0, -x.shape[1] % 4))
        return padded.unflatten(1, (-1, 4)).cumsum(-1)

    calls = [(torch.randn(3, n, requires_grad=True),) for n in (22, 13)]
    check(fn, *calls, machine="cpu", dynamic=True, strict=True)


@pytest.mark.gpu
def test_cpu_tensors_in_a_gpu_graph():
    def fn(x, scale, rows):
        y = x * (scale + 1) / scale.half()
        return y[rows], y.sum(0).cpu() + scale, rows.cuda() * 2, torch.where(x > 0, x, scale)

    compiled = torch.compile(fn, backend="castiron", options={"strict": True})
    for scale in (0.5, -3.0):
        args = torch.randn(4, 5, device="cuda"), torch.tensor(scale), torch.tensor([3, 0])
        torch.testing.assert_close(compiled(*args), fn(*args))
