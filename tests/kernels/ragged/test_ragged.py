"""`grouped_mm` as generated kernels on a GPU, with what they fuse. Small whole numbers make every sum exact."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.kernel import Write, statements
from castiron.ir.program import Invoke
from castiron.kernels.ragged.family import GpuRagged
from helpers.scheduling import Compiled, check

pytestmark = pytest.mark.parametrize("gpu", ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
grouped_mm = torch._grouped_mm


def whole(*shape):
    return torch.randint(-2, 3, shape).bfloat16()


def ends_of(*sizes):
    return torch.tensor(sizes).cumsum(0).int()


def generated(fn, gpu, **settings):
    return Compiled(fn, gpu, libraries=False, **settings)


def run(compiled, *args):
    return compiled.run(*(x.cuda() if compiled.machine == "cuda" else x for x in args)).cpu()


def kernels(compiled):
    return [next(x.kernel for x in launch.variants if x.likely) for launch in compiled.launches]


@pytest.mark.parametrize("form", ["rows", "sums"])
def test_every_configuration_with_empty_and_skewed_groups(gpu, form, monkeypatch):
    first = whole(1200, 72)
    args = (first, whole(3, 264, 72).mT) if form == "rows" else (first.T, whole(1200, 264))
    ends, pending, usual = ends_of(0, 1160, 40), [], GpuRagged.launches

    def launches(self, config, shared):
        pending.extend(() if pending else self.configs())
        return usual(self, pending[-1], shared)

    monkeypatch.setattr(GpuRagged, "launches", launches)
    while True:
        torch.compiler.reset()
        assert torch.equal(run(generated(grouped_mm, gpu), *args, ends), grouped_mm(*args, ends)), pending[-1]
        pending.pop()
        if not pending:
            break


def test_groups_of_columns(gpu):
    args = whole(5, 40, 128), whole(600, 128).T, ends_of(128, 256, 64, 152, 0)
    assert torch.equal(run(generated(grouped_mm, gpu), *args), grouped_mm(*args))


def test_one_compile_serves_every_length_and_rows_past_the_last_end_are_zero(gpu):
    weights = whole(4, 64, 48)
    compiled = generated(lambda x, w, ends: grouped_mm(x, w, ends) + 1, gpu, dynamic=None)
    for length in (599, 600, 2, 7, 100, 900):
        x, ends = whole(length, 64), ends_of(length // 3, 0, length // 2, 0)
        want = grouped_mm(x, weights, ends)
        want[ends[-1] :] = 0
        assert torch.equal(run(compiled, x, weights, ends), want + 1)
    assert len(compiled.programs) == 2  # the second has a symbolic length


def test_a_group_never_meets_the_infinities_of_another(gpu):
    a, b, ends = whole(600, 128), whole(600, 256), ends_of(100, 40, 60)
    want = grouped_mm(a.T, b, ends)[::2]
    a[100:140] = b[100:140] = a[200:] = b[200:] = torch.inf
    assert torch.equal(run(generated(grouped_mm, gpu), a.T, b, ends)[::2], want)


def test_offsets_that_run_backwards_are_an_error(gpu):
    with pytest.raises(RuntimeError, match="run backwards"):
        run(generated(grouped_mm, gpu), whole(300, 16), whole(3, 16, 16), torch.tensor([290, 8, 300]).int())


def halves(h):
    gate, up = h.chunk(2, -1)
    return F.silu(gate) * up


def interleaved(h):
    return torch.sigmoid(h[:, ::2].clamp(max=7)) * (h[:, 1::2] + 1)


def experts(gate, top=2):
    """As transformers writes them."""

    def layer(x, scores, first, bias, second):
        weights, chosen = scores.topk(top)
        ordered, order = chosen.flatten().sort(stable=True)
        ends = torch.histc(ordered.float(), len(first), 0, len(first) - 1).cumsum(0, dtype=torch.int32)
        rows = x[order // top].masked_fill((ordered >= len(first))[:, None], 0)
        hidden = gate(grouped_mm(rows, first.mT, ends) + bias[ordered])
        shares = grouped_mm(hidden, second.mT, ends) * weights.flatten()[order, None].to(x.dtype)
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(len(order), device=x.device)
        return shares[inverse].view(-1, top, x.shape[1]).sum(1)

    return layer


def arguments(tokens, inner, trains):
    x, first, bias, second = (whole(*s) / 8 for s in ((tokens, 64), (4, 2 * inner, 64), (4, 2 * inner), (4, 64, inner)))
    return [y.requires_grad_(trains and y is not bias) for y in (x, torch.rand(tokens, 4) / 4, first, bias, second)]


@pytest.mark.parametrize(
    ("gate", "tokens", "copies"),
    [(halves, 210, 1), (halves, 70, 0), (interleaved, 210, 0)],
    ids=["TMA", "few", "pairs"],
)
def test_inference_never_stores_what_the_gate_reads(gpu, gate, tokens, copies):
    compiled = check(experts(gate), arguments(tokens, 40, False), machine=gpu, tolerance=2e-2)
    shapes = [buffer.shape for buffer in compiled.programs[0].buffers]
    assert (2 * tokens, 40) in shapes and (2 * tokens, 80) not in shapes
    assert shapes.count((2 * tokens, 64)) == 1 + copies  # the shares, and any copy of the gathered rows


def test_only_a_long_sum_with_nothing_to_fuse_goes_to_the_library(gpu):
    def fn(x, first, second, ends):
        return grouped_mm(grouped_mm(x, first, ends).relu().sign(), second, ends), grouped_mm(x, first.flip(0), ends)

    args = whole(128, 2048), whole(2, 2048, 16), whole(2, 16, 16), ends_of(100, 28)
    compiled = check(fn, args, machine=gpu, tolerance=0)
    assert sum(isinstance(step, Invoke) for step in compiled.programs[0].steps) == 1


@pytest.mark.parametrize(("gate", "inner"), [(halves, 128), (interleaved, 72)])
def test_training_adds_no_floats_atomically(gpu, gate, inner):
    compiled = check(experts(gate), arguments(210, inner, True), machine=gpu, libraries=False, tolerance=6e-2)
    writes = [x for kernel in kernels(compiled) for x in statements(kernel.body) if isinstance(x, Write)]
    assert not any(x.atomic and x.memory.dtype.is_float for x in writes)
    if gate is halves:  # the gradient of the gate's result stays in registers
        assert sum(buffer.shape == (420, inner) for buffer in compiled.programs[1].buffers) == 1


@pytest.mark.parametrize(
    "after",
    [
        lambda h: h[:, :16] * h[:, 16:].flip(1),
        lambda h: (h + h.flip(1))[:, :16] * (h + h.flip(1))[:, 16:] + h[:, ::2],
        lambda h: torch.cat([h + 1, h.flip(1)], 1),
        lambda h: torch.cat([h * 2, h * 2 + (h + 1).roll(1, 0)], 1),
    ],
)
def test_near_misses_of_a_gate(gpu, after):
    args = whole(200, 16), whole(3, 16, 32), ends_of(90, 0, 110)
    check(lambda *args: after(grouped_mm(*args)), args, machine=gpu, libraries=False, tolerance=0)
