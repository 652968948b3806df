"""Generated matmuls, interpreted with a GPU's schedule and run on a real GPU."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.matmul import TmaLoad, TmaStore
from castiron.ir.program import Invoke, Launch
from castiron.passes.matmul import select
from castiron.passes.matmul.costs import plans_for
from helpers.scheduling import Compiled, check

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


@pytest.fixture(params=["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request):
    return request.param


def whole(*shape, dtype=BF16):
    """Small integers, so that every order of summing gives the same."""
    return torch.randint(-2, 3, shape).to(dtype)


def likely(compiled):
    return [variant.kernel for launch in compiled.launches for variant in launch.variants if variant.likely]


def dots(compiled):
    return [s for kernel in likely(compiled) for s in ir.statements(kernel.body) if isinstance(s, ir.Dot)]


def library_calls(compiled):
    return [step.operator.name for step in compiled.programs[0].steps if isinstance(step, Invoke)]


@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64, torch.int32])
def test_odd_sizes_and_layouts(machine, dtype):
    def function(a, b, bias):
        return a[0] @ b[0], torch.baddbmm(bias, b.mT, a.mT, alpha=2), a[1, :1] @ b[1].repeat(1, 9), a @ b[1, :, ::2]

    if machine == "cuda" and dtype is torch.int32:
        pytest.skip("eager has no such product on a GPU")
    args = whole(2, 67, 45, dtype=dtype), whole(2, 45, 50, dtype=dtype), whole(67, dtype=dtype)
    assert not library_calls(check(function, args, machine=machine, libraries=False))


def test_an_epilogue_shares_the_kernel(machine):
    args = whole(2, 128, 64), whole(192, 64), whole(192), whole(2, 128, 192)
    compiled = check(lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r, args, machine=machine, tolerance=1e-2)
    assert len(compiled.launches) == 1 and not library_calls(compiled)
    assert [dot.left.dtype for dot in dots(compiled)] == [DType.BF16]


def test_one_compile_serves_every_size(machine):
    calls = [(whole(m, k), whole(n, k)) for m, k, n in ((40, 64, 48), (3, 72, 56), (1100, 33, 17), (200, 8, 136))]
    compiled = check(lambda a, b: F.linear(a, b).relu(), *calls, machine=machine, dynamic=True, libraries=False)
    assert len(compiled.programs) == 1


def test_a_long_sum_is_split(machine):
    compiled = check(
        lambda a, b: (a @ b).relu(), (whole(16, 40008), whole(40008, 16)), machine=machine, libraries=False
    )
    assert len(compiled.launches) == 2 and likely(compiled)[0].task.extent > 1


def test_gradients(machine):
    args = [x.requires_grad_() for x in (whole(48, 64), whole(80, 64), whole(80))]
    check(lambda *x: F.linear(*x).relu(), args, machine=machine, tolerance=2e-2, libraries=False)


@pytest.mark.parametrize("rows", [1, 40])
def test_matmuls_of_one_input_are_merged(machine, rows):
    def function(x, q, k, v, bias):
        parts = F.linear(x, q, bias), F.linear(x, k), F.linear(x, v, bias[:128])
        return torch.cat([part.view(rows, -1, 64).flip(-1) for part in parts], 1)

    args = whole(rows, 256), whole(256, 256), whole(128, 256), whole(128, 256), whole(256)
    compiled = check(function, args, machine=machine, libraries=False)
    sums = [x for x in likely(compiled) if any(isinstance(s, ir.Dot | ir.Fold) for s in ir.statements(x.body))]
    assert len(sums) == 1 and len(dots(compiled)) in (0, 3)


@pytest.mark.parametrize("trains", [False, True])
def test_a_gate_and_what_it_gates_share_a_kernel(machine, trains):
    def function(x, gate, up, bias):
        return F.silu(F.linear(x, gate)) * F.linear(x, up, bias)

    args = [x.requires_grad_(trains) for x in (whole(40, 72), whole(200, 72) / 8, whole(200, 72) / 8, whole(200))]
    compiled = check(function, args, machine=machine, tolerance=3e-2)
    steps = [step for step in compiled.programs[0].steps if isinstance(step, Launch | Invoke)]
    assert steps == compiled.launches[:1]
    assert sum(isinstance(s, ir.Dot) for s in ir.statements(likely(compiled)[0].body)) == 2


def test_int8(machine):
    args = whole(72, 96, dtype=torch.int8) * 60, whole(80, 96, dtype=torch.int8) * 60, torch.rand(80)
    compiled = check(lambda a, b, scale: torch._int_mm(a, b.t()) * scale, args, machine=machine)
    assert [dot.left.dtype for dot in dots(compiled)] == [DType.I8]


def test_weights_are_dequantised_in_the_prologue(machine):
    def function(x, packed, scales):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(BF16) - 8
        return F.linear(x, (codes.view(96, -1, 32) * scales[..., None]).flatten(1))

    args = whole(8, 128), torch.randint(256, (96, 64), dtype=torch.uint8), whole(96, 4)
    assert len(check(function, args, machine=machine).launches) == 1


@pytest.mark.parametrize("fast", [False, True])
def test_fp8(machine, fast):
    def function(a, b, scale_a, scale_b):
        return torch._scaled_mm(a.to(FP8), b.to(FP8).t(), scale_a, scale_b, out_dtype=BF16, use_fast_accum=fast)

    args = whole(80, 160), whole(48, 160), torch.rand(()), torch.rand(())
    compiled = check(function, args, machine=machine, tolerance=1e-2)
    assert [(dot.left.dtype, dot.exact) for dot in dots(compiled)] == [(DType.F8E4M3, not fast)]


def test_the_library_takes_what_the_model_does_not_cover(machine):
    a, b, bias = whole(300, 201, dtype=torch.float32), whole(260, 201, dtype=torch.float32), torch.randn(260)
    compiled = check(lambda a, b, bias: (F.linear(a, b, bias), a @ a.t()), (a, b, bias), machine=machine)
    assert library_calls(compiled) == ["aten.addmm.default", "aten.mm.default"] and not compiled.launches
    args = a.to(BF16)[None], b.to(BF16).t()[None], bias.to(BF16).round()
    compiled = check(lambda a, b, bias: torch.baddbmm(bias, a, b, alpha=2), args, machine=machine)
    assert library_calls(compiled) == ["aten.bmm.default"]


def test_precision_is_obeyed():
    args = whole(64, 64, dtype=torch.float32), whole(64, 64, dtype=torch.float32)
    images = whole(2, 16, 8, 8, dtype=torch.float32), whole(32, 16, 3, 3, dtype=torch.float32)
    for tf32 in (False, True):
        torch.compiler.reset()
        settings = {"machine": "interpreted-gpu", "libraries": False, "tf32_matmul": tf32, "tf32_convolution": not tf32}
        assert [dot.exact for dot in dots(check(torch.mm, args, **settings))] == [not tf32]
        assert [dot.exact for dot in dots(check(torch.conv2d, images, **settings))] == [tf32]


@pytest.fixture
def forced(monkeypatch):
    """Makes every matmul take the first of its plans that a test accepts."""

    def force(accepts):
        monkeypatch.setattr(select, "default_plan", lambda site: next(p for p in plans_for(site) if accepts(p)))

    return force


def test_odd_rows_are_padded_for_the_library(machine, forced):
    forced(lambda plan: plan.kind == "padded library")
    args = [x.requires_grad_() for x in (whole(40, 64), whole(77, 64), whole(77))]
    compiled = check(lambda *x: F.linear(*x) * 2, args, machine=machine, tolerance=2e-2)
    operands = [x for program in compiled.programs for s in program.steps if isinstance(s, Invoke) for x in s.operands]
    assert len(operands) == 7 and all(stride % 8 == 0 or stride == 1 for x in operands for stride in x.strides)
    assert operands[3].buffer in (operands[5].buffer, operands[6].buffer)  # the gradient is padded once


CONVOLUTIONS = {
    "colours": (F.conv2d, (2, 3, 21, 18), (32, 3, 7, 7), {"stride": 2, "padding": 3}),
    "1d": (F.conv1d, (2, 10, 67), (24, 10, 3), {"padding": 2, "dilation": 2}),
    "grouped": (F.conv2d, (1, 256, 6, 5), (48, 128, 3, 3), {"padding": 1, "groups": 2}),
    "3d": (F.conv3d, (1, 8, 5, 6, 7), (16, 8, 2, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("kind", ["library", "tiled"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_has_both_candidates(machine, forced, name, kind):
    convolve, image, filters, settings = CONVOLUTIONS[name]
    splits = 2 if (name, kind) == ("grouped", "tiled") else 1
    forced(lambda plan: (plan.kind, plan.split_k) == (kind, splits))
    args = whole(*image).sign(), whole(*filters).sign(), whole(filters[0]) if name in ("1d", "3d") else None
    compiled = check(lambda *x: convolve(*x, **settings).relu(), args, machine=machine)
    assert library_calls(compiled) == ["aten.convolution.default"] * (kind == "library")


def test_an_infinite_pixel_stays_within_its_windows(machine):
    image = whole(1, 3, 24, 24)
    image[0, 2, 9, 9] = torch.inf
    args = image, torch.ones(16, 3, 3, 3, dtype=BF16)
    # Not against eager's bfloat16 kernel, which multiplies the pixel by its own padding on some CPUs.
    compiled, device = Compiled(F.conv2d, machine, libraries=False), "cuda" if machine == "cuda" else "cpu"
    assert torch.equal(compiled.run(*(x.to(device) for x in args)).cpu(), F.conv2d(*(x.double() for x in args)))
    assert (1, 4, 24, 24) in [buffer.shape for buffer in compiled.programs[0].buffers]


@pytest.mark.parametrize("persistent", [1, 2])
def test_a_persistent_kernel_uses_tma(machine, forced, persistent):
    forced(lambda plan: plan.tiling and (plan.tiling.persistent, plan.tiling.consumers) == (persistent, 0))
    rows = 20000 if machine == "cuda" else 600
    args = whole(rows, 136), whole(328, 136), whole(328)
    compiled = check(lambda a, b, bias: (F.linear(a, b, bias).relu(), a.t() @ a), args, machine=machine, tolerance=1e-2)
    copies = [type(s) for kernel in likely(compiled) for s in ir.statements(kernel.body) if hasattr(s, "descriptor")]
    assert copies == [TmaLoad, TmaLoad, *[TmaStore] * (persistent == 1)] * 2
