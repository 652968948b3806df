"""Reproducers for torch.compile."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad
from torch.testing import assert_close

from castiron.compat.threads import tracing_lock
from castiron.compat.workarounds import Workaround as W
from castiron.selfcheck.checks import REPRODUCERS, agrees, compiled, raising, reproduces, require


def _in_turn(x: Tensor, y: Tensor) -> Tensor:
    torch._foreach_mul_([x, y], [y, x])
    return x + y


def write_one(x: Tensor, y: Tensor) -> Any:
    x.mul_(2)
    return (y * 2,)


def _write_and_view(x: Tensor, y: Tensor) -> Any:
    x.add_(1)
    return y[1:].t_(), y * 3


def write_without_gradient(x: Tensor, y: Tensor) -> Any:
    with torch.no_grad():
        x.add_(1)
    return (y[1:],)


def detach_and_write(state: Tensor, x: Tensor) -> Any:
    state = state.detach()
    state[0] = x[0] * 2
    return state, x * 3


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def _labels(memory: Tensor) -> Any:
    return memory, torch.tensor([3, 1, -1, 2, 0, 0, 0, 0]).repeat(6, 1)


_COMPLEX = torch.complex64
_DATA_SIZES = torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
REPRODUCERS |= {
    W.STRIDES_AFTER_A_WRITE: partial(agrees, lambda x: x.t().clone().cumsum_(1).as_strided((5,), (3,)) + 0),
    W.ONE_HOT_STRIDES: partial(agrees, lambda x: F.one_hot((x.t() > 0).long(), 2)),
    W.BINCOUNT_DTYPE: _DATA_SIZES(lambda: agrees(lambda x: x.flatten().gt(0).int().bincount(x.flatten()) * 1)),
    W.INDEX_FILL_GRADIENT: _DATA_SIZES(
        lambda: agrees(
            lambda x, at: x.index_fill(1, at, x.sum()), lambda x: (x, torch.tensor([3, 1, 3])), gradient=True
        )
    ),
    W.FOREACH_ORDER: partial(agrees, _in_turn, lambda x: (x, x + 1)),
    W.IDLE_DROPOUT: partial(agrees, lambda x: F.dropout(x, training=False).add_(1)),
    W.UNIQUE: _DATA_SIZES(lambda: agrees(lambda x: x.gt(1).float().unique(dim=-1) * 2)),
    W.CLOSED_GAPS: partial(agrees, lambda x: (x.mul_(2).flatten().neg_(), x * 3), lambda x: [x[:, :4]], gradient=True),
    W.LABEL_PADDING: partial(agrees, lambda *args: F.multilabel_margin_loss(*args), _labels, gradient=True),
    W.RESIZING: partial(agrees, lambda x: F.interpolate(x.relu().log()[None, None], (7, 9), mode="bilinear")),
    W.DETACHED_VIEWS: partial(agrees, lambda x: ((y := x * 2).t(), y.t().detach(), x * 3), gradient=True),
    W.VIEWS_OF_ARGUMENTS: lambda: assert_close(
        compiled(lambda z: z.mul_(2)[: len(z) - 1].imag, dynamic=True, strict=True)(torch.full((6, 8), 1j)[1:]),
        torch.full((4, 8), 2.0),
    ),
    W.OVERLAPPING_CONJUGATE: partial(agrees, write_one, lambda z: (z[1:], z.conj()), _COMPLEX, dynamic=True),
    W.OVERLAPPING_NO_GRAD: partial(
        agrees, write_without_gradient, lambda x: (x[1:], x[2:]), gradient=True, dynamic=True
    ),
    W.SLICES_OF_A_MATRIX: partial(agrees, write_one, lambda x: (x[:, :4], x[2:]), gradient=True, dynamic=True),
    W.VIEW_BESIDE_OVERLAP: partial(agrees, _write_and_view, lambda x: (x[1:], x[2:])),
    W.VIEW_OF_WRITTEN: partial(agrees, lambda x: x.mul_(2)[: len(x) - 1].t_(), lambda x: [x[1:]], dynamic=True),
    W.REINTERPRETED_VIEW: partial(
        agrees, lambda z: ((y := z * 2)[1:], y[: len(z) - 1].conj().imag), dtype=_COMPLEX, gradient=True, dynamic=True
    ),
    W.DETACHED_AND_WRITTEN: partial(agrees, detach_and_write, lambda x: (x, x * 1), gradient=True, dynamic=True),
    W.VIEW_WITH_BACKWARD: partial(agrees, lambda x: Reversed.apply(x)[1:], gradient=True),
    W.ONEDNN_LAYOUT: partial(
        agrees, lambda x: (x.to_mkldnn().relu().to_dense() + 1) if torch.backends.mkldnn.is_available() else x + 1
    ),
    W.QUANTIZED_AS_FLOAT: partial(agrees, lambda x: torch.quantize_per_tensor(x.t(), 0.1, 3, torch.qint8).dequantize()),
}


@reproduces(W.ONE_HOT_RANGE)
def _() -> None:
    with raising(RuntimeError):
        compiled(lambda x: F.one_hot(x, 2))(torch.tensor([2]))


@reproduces(W.HIDDEN_DTYPE_ERRORS)
def _() -> None:
    with raising(NotImplementedError, RuntimeError):
        compiled(lambda x: F.hardshrink(x))(torch.tensor([2]))


@reproduces(W.VARYING_WINDOWS)
def _() -> None:
    graphs: list[Any] = []

    def watch(role: str, gm: Any, code: Any, run: Any) -> Any:
        graphs.append(gm)
        return run

    compiled(lambda x, step: F.conv3d(x, x.new_ones(1, 1, 1, 1, 1), stride=step), True, watch)(
        torch.ones(1, 1, 1, 1, 4), 2
    )
    (call,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
    require(set(call.args[3]) == {2})


@reproduces(W.LSTM_WORKSPACE)
@torch._dynamo.config.patch(allow_rnn=True)
def _() -> None:
    def watch(role: str, gm: Any, code: Any, run: Any) -> Any:
        require("mkldnn_rnn_layer" not in gm.code)  # running its backward would end the process
        return run

    layer = torch.nn.LSTM(2, 2)
    compiled(lambda x: layer(x)[0], watch=watch)(torch.ones(1, 1, 2))


@reproduces(W.VERSION_COUNTERS)
def _() -> None:
    def fn(x: Tensor) -> Any:
        hidden = x @ x.T
        return hidden.view(-1), (hidden + 1).sin().sum()

    shared, loss = compiled(fn)(torch.randn(40, 40, requires_grad=True))
    shared.detach().mul_(2)
    with raising(RuntimeError):
        loss.backward()


@reproduces(W.UNUSED_RANDOM)
def _() -> None:
    def fn(x: Tensor) -> Tensor:
        torch.rand_like(x)
        return torch.rand_like(x)

    found = []
    for run in (compiled(fn, eager_random=True), fn):
        torch.manual_seed(0)
        found.append(run(torch.ones(4)))
    assert_close(*found)


@reproduces(W.BACKWARD_AUTOCAST)
def _() -> None:
    def fn(x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return (x @ x).sum()

    x = torch.randn(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        losses = compiled(fn)(x), fn(x)
    assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


@reproduces(W.OUTPUT_ALIASES)
def _() -> None:
    whole, part = compiled(lambda x: (y := x * 2, y[1:]))(torch.ones(4))
    loss = (part * torch.ones(3, requires_grad=True)).sum()
    whole.add_(1)
    with raising(RuntimeError):
        loss.backward()


@reproduces(W.UNGUARDED_OFFSET)
def _() -> None:
    def fn(x: Tensor) -> Tensor:
        return x.as_strided((2, 2), (1, 2), 3) + 0

    run, memory = compiled(fn), torch.arange(20.0)
    for x in (memory[2:12], memory[:10]):
        assert_close(run(x), fn(x))


@reproduces(W.UNGUARDED_FORWARD_MODE)
def _() -> None:
    run, x = compiled(lambda x: x * 2), torch.ones(3)
    run(x)
    with forward_ad.dual_level():
        assert_close(forward_ad.unpack_dual(run(forward_ad.make_dual(x, x))).tangent, x * 2)


@reproduces(W.STREAMS)
def _() -> None:
    stream = torch.Stream("cpu")

    def fn(x: Tensor) -> Tensor:
        with stream:
            return x.sin()

    with raising(Exception):
        compiled(fn, strict=True)(torch.ones(2))


def _beside_a_trace(call: Any) -> list[str]:
    """What FX records while another thread makes the call."""

    def traced(x: Any) -> Any:
        with ThreadPoolExecutor(1) as other:
            other.submit(call, torch.ones(2)).result()
        return x

    with tracing_lock():
        return [node.op for node in torch.fx.symbolic_trace(traced).graph.nodes]


@reproduces(W.GLOBAL_TRACING_FLAG)
def _() -> None:
    (run := compiled(lambda x: x * 2))(torch.ones(2))
    _beside_a_trace(run)


@reproduces(W.GLOBAL_MODULE_PATCHES)
def _() -> None:
    require(_beside_a_trace(torch.nn.Linear(2, 2)) == ["placeholder", "output"])
