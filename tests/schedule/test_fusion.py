"""Each program gives eager's result in the number of launches that its data flow needs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from castiron.ir.kernel import Read, statements
from castiron.ir.text import show
from helpers import scheduling
from helpers.scheduling import check


def norm_by_hand(x, weight):
    centred = x - x.mean(-1, keepdim=True)
    return centred * torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-5) * weight


def norm_backward(dy, x, weight):
    _, mean, rstd = torch.native_layer_norm(x, x.shape[1:], None, None, 1e-5)
    return torch.ops.aten.native_layer_norm_backward(dy, x, x.shape[1:], mean, rstd, weight, weight, [True] * 3)


def residual_norm(x, residual, weight):
    h = x + residual
    return h, F.rms_norm(h, weight.shape, weight, 1e-6)


def rotate(q, cos, sin):
    low, high = q.chunk(2, -1)
    return (q * cos + torch.cat([-high, low], -1) * sin).transpose(1, 2).contiguous()


def with_bias_gradient(x):
    y = x.tanh()
    return y, y.sum(0)


def masked_softmax(x, mask):
    return (x * 0.125).masked_fill(mask, -torch.inf).softmax(-1)


PROGRAMS = {
    "chain": (lambda a, b: (a * b).sigmoid() + a, [(5, 37), (37,)], 1),
    "transposed": (lambda a, b: a + b.t(), [(70, 90), (90, 70)], 1),
    "reshaped": (lambda a, b: (a.view(6, 35) * b).view(30, 7).exp(), [(210,), (35,)], 1),
    "interleaved": (lambda a: torch.stack([-a[:, 1::2], a[:, ::2]], -1).flatten(1) * a, [(9, 24)], 1),
    "rotary": (rotate, [(2, 5, 3, 32), (5, 1, 32), (5, 1, 32)], 1),
    "norm_by_hand": (norm_by_hand, [(3, 7, 45), (45,)], 1),
    "residual_norm": (residual_norm, [(19, 64), (19, 64), (64,)], 1),
    "masked_softmax": (lambda x, m: masked_softmax(x, m > 1), [(8, 3, 21, 21), (21, 21)], 1),
    "softmax_over_channels": (lambda x: x.softmax(1), [(3, 10, 5, 7)], 1),
    "softmax_over_few_channels": (lambda x: x.softmax(1), [(3, 5, 30, 37)], 1),
    "narrow_rows": (lambda x: x.softmax(1), [(50, 3)], 1),
    "group_norm": (lambda x, w: F.group_norm(x, 2, w, w), [(3, 8, 5, 5), (8,)], 1),
    "norm_backward": (norm_backward, [(150, 72), (150, 72), (72,)], 2),
    "bias_gradient": (with_bias_gradient, [(300, 50)], 2),
    "few_rows_summed": (lambda x: x.sum(0), [(9, 50)], 1),
    "middle_summed": (lambda x: x.amax(1), [(3, 200, 11)], 1),
    "ends_summed": (lambda x: x.sum((0, 2)), [(6, 5, 33)], 1),
    "total": (lambda x: x.abs().sum(), [(150_001,)], 2),
    "two_long_rows": (lambda x: (x.mean(1), x.amax(1)), [(2, 140_000)], 2),
    "odd_long_rows": (lambda x: x.log_softmax(1), [(9, 5003)], 1),
    "rows_too_long_to_hold": (lambda x: x.softmax(1), [(9, 33_001)], 1),
    "odd_broadcast": (lambda x, m: (x - m).exp(), [(3, 9001), (3, 1)], 1),
    "two_long_softmaxes": (lambda x: x.softmax(1), [(2, 140_000)], 3),
    "argmax": (lambda x: x.round().argmax(1), [(7, 100)], 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_static(name, machine):
    fn, shapes, launches = PROGRAMS[name]
    compiled = check(fn, [randn(shape) for shape in shapes], machine=machine)
    # How long rows are split depends on the number of processors.
    assert len(compiled.launches) == launches or (machine != "interpreted-gpu" and "long" in name)


@pytest.mark.parametrize(
    "fn, sizes",
    [
        (norm_by_hand, lambda r, c: [(r, c), (c,)]),
        (norm_backward, lambda r, c: [(r, c), (r, c), (c,)]),
        (with_bias_gradient, lambda r, c: [(r, c)]),
        (lambda a, b: a + b.t(), lambda r, c: [(r, c), (c, r)]),
        (lambda a, b: (a * b).sum(), lambda r, c: [(r, c), (c,)]),
    ],
)
def test_one_compile_serves_every_size(fn, sizes, machine):
    calls = [[randn(shape) for shape in sizes(*pair)] for pair in [(130, 256), (2, 3), (17, 1000), (3, 2051)]]
    assert len(check(fn, *calls, machine=machine, dynamic=True, tolerance=3e-4).programs) == 1


def test_equal_layers_share_their_kernels(machine):
    def layers(x, weights):
        for weight in weights:
            x = norm_by_hand(x, weight).t().contiguous()
        return x

    def distinct_kernels(depth):
        compiled = check(layers, (randn(24, 24), [randn(24) for _ in range(depth)]), machine=machine)
        return len({launch.variants[0].kernel for launch in compiled.launches})

    assert distinct_kernels(8) == distinct_kernels(4)


def test_cross_entropy_keeps_no_copy_of_the_logits(machine):
    logits, target = randn(9, 5003, dtype=torch.bfloat16, requires_grad=True), torch.randint(5003, (9,))
    compiled = check(lambda x, t: F.cross_entropy(x.float(), t), (logits, target), machine=machine, tolerance=1e-2)
    assert [b.dtype.label for p in compiled.programs for b in p.buffers if 5003 in b.shape] == ["bfloat16"] * 3


def test_a_long_sum_keeps_its_precision(device):
    x = torch.full((40, 300_000), 0.1, device=device)
    torch.testing.assert_close(
        torch.compile(lambda x: x.sum(1), backend="castiron")(x), x.double().sum(1).float(), rtol=1e-5, atol=0
    )


def test_misaligned_inputs(device):
    fn, memory = torch.compile(lambda x: (x * 2).softmax(1), backend="castiron"), randn(4100, device=device)
    for start in range(3):
        x = memory[start : start + 4096].view(4, 1024)
        torch.testing.assert_close(fn(x), (x * 2).softmax(1))


@pytest.mark.parametrize("fn", [lambda x: x.logsumexp(1), lambda x: x.log_softmax(1), lambda x: x.var(1)])
def test_long_rows_with_values_that_are_not_finite(fn, machine):
    x = randn(8, 33_001) + 300
    x[0], x[1, :9000], x[2, 9000], x[3, 33_000], x[4, 2] = -torch.inf, -torch.inf, torch.inf, torch.nan, torch.inf
    check(fn, [x], machine=machine)


@pytest.mark.parametrize("fn", [lambda x: x.logsumexp(1), lambda x: (x - x.mean(1, keepdim=True)).square().sum(1)])
def test_a_gpu_reads_a_long_row_once(fn):
    (launch,) = check(fn, [randn(8, 36_864)], machine="interpreted-gpu").launches
    assert sum(isinstance(statement, Read) for statement in statements(launch.variants[0].kernel.body)) == 1


def test_one_pass_variance_of_drifting_rows(machine):
    x = randn(8, 40_000) + torch.linspace(1e4, 1.1e4, 40_000) * torch.arange(8)[:, None]
    x[1, 0] = 1e7
    check(lambda x: x.var(1), [x], machine=machine, tolerance=2e-5)


def test_a_long_sum_down_columns_is_accurate():
    check(lambda x: x.sum(0), (torch.full((2**22, 2), 0.1),), machine="cpu", tolerance=2e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("widths", [(48, 80), (4099, 5003)], ids=str)
def test_results_of_several_widths_stream_past_a_small_cache(widths, dynamic, monkeypatch):
    small = replace(scheduling.target_for("cpu"), l2_bytes=1 << 12, llc_bytes=1 << 12)
    monkeypatch.setattr(scheduling, "target_for", lambda device: small)

    def fn(x, y):
        total = x.sum(1, keepdim=True) + y.sum(1, keepdim=True)
        return x * total, y.softmax(1) - total

    compiled = check(fn, [randn(37, width) for width in widths], machine="cpu", dynamic=dynamic, tolerance=1e-3)
    kernels = [variant.kernel for launch in compiled.launches for variant in launch.variants]
    streams = any(getattr(statement, "streaming", False) for kernel in kernels for statement in statements(kernel.body))
    assert streams or (dynamic and widths[0] < 4096)


@pytest.mark.parametrize("between", [lambda x: x, torch.relu])
@pytest.mark.parametrize("turn", [lambda x: x.view(2, 3, 8, 35).transpose(1, 2), lambda x: x.view(2, 21, 40).neg()])
def test_a_chain_of_reshapes_costs_no_more_for_each_link(turn, between):
    def length(links):
        def chain(x):
            for _ in range(links):
                x = between(turn(x).reshape(2, 24, 5, 7))
            return x

        torch.compiler.reset()
        return sum(len(show(program)) for program in check(chain, [torch.randn(2, 24, 5, 7)], machine="cpu").programs)

    assert length(40) < 6 * length(10)
