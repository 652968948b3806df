"""Each matmul's Graph, run by the interpreter, against PyTorch."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.interpret.graph import run_graph
from castiron.ir.graph import Contract
from castiron.ir.verify import verify_graph
from castiron.options import Options
from castiron.targets.cpu.features import host_target

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn


def lowered(function, *args, mode="fake"):
    graph = lower_graph(make_fx(function, tracing_mode=mode)(*args), args, Options(strict=True), {"cpu": host_target()})
    verify_graph(graph)
    return graph, run_graph(graph, list(args))[0]


def whole(*shape, dtype=torch.float32):
    """Small integers, so that every order of summing gives the same."""
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.int64])
@pytest.mark.parametrize(("m", "k", "n"), [(33, 40, 17), (3, 4, 5), (0, 4, 5), (3, 0, 5), (150, 1, 150)])
def test_plain_matmuls(dtype, m, k, n):
    a, b, bias = (whole(*shape, dtype=dtype) for shape in ((2, m, k), (2, k, n), (n,)))
    for function in (
        lambda a, b, bias: a[0] @ b[1],
        lambda a, b, bias: torch.addmm(bias, a[0], b[0], beta=2, alpha=-2),
        lambda a, b, bias: torch.baddbmm(bias, a, b),
        lambda a, b, bias: torch.addbmm(bias, a, b),
        lambda a, b, bias: torch.addmv(bias, b[0].t(), b[1, :, 0]),
        lambda a, b, bias: torch.dot(bias, bias),
    ):
        torch.testing.assert_close(lowered(function, a, b, bias)[1], function(a, b, bias))


def test_only_a_large_matmul_is_a_contract():
    for size, expected in ((8, False), (64, True)):
        graph, _ = lowered(torch.mm, whole(size, size), whole(size, size))
        assert any(isinstance(node, Contract) for node in graph.nodes) == expected


def test_a_bias_times_zero_is_not_read():
    a, bias = whole(32, 32), torch.full((32,), torch.nan)
    assert torch.equal(lowered(lambda a, bias: torch.addmm(bias, a, a, beta=0), a, bias)[1], a @ a)


def test_wider_results():
    a, b = whole(32, 64, dtype=torch.int8) * 40, whole(64, 16, dtype=torch.int8) * 40
    assert torch.equal(lowered(torch._int_mm, a, b)[1], a.int() @ b.int())
    _, result = lowered(lambda a, b: aten.mm.dtype(a, b, torch.float32), a.bfloat16(), b.bfloat16())
    assert torch.equal(result, a.float() @ b.float())


def test_quantised_weights():
    x, weight, scales = torch.randn(5, 128), whole(64, 128, dtype=torch.int8), torch.rand(64)
    torch.testing.assert_close(lowered(aten._weight_int8pack_mm, x, weight, scales)[1], x @ weight.float().t() * scales)
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (128, 128), dtype=torch.int32), 1)
        args = x, packed, torch.rand(4, 128, 2)

        def function(x, packed, scales):
            return aten._weight_int4pack_mm_for_cpu(x, packed, 32, scales)

        torch.testing.assert_close(lowered(function, *args)[1], function(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("shape_a", "shape_b"), [((), ()), ((128, 1), (1, 256)), ((128, 2), (2, 256)), ((128, 2), (2, 2))]
)
def test_scales_by_shape(shape_a, shape_b):
    a, b = whole(128, 256, dtype=FP8), whole(256, 256, dtype=FP8).t()
    scale_a, scale_b = torch.rand(shape_a), torch.rand(shape_b)
    scale_a, scale_b = scale_a.t().contiguous().t(), scale_b if 2 not in shape_b[1:] else scale_b.t()

    def scaled(x, scale):
        scale = torch.atleast_2d(scale)
        return x.float() * torch.kron(
            scale.contiguous(), torch.ones(len(x) // len(scale), x.shape[1] // scale.shape[1])
        )

    _, result = lowered(lambda *x: torch._scaled_mm(*x, out_dtype=torch.float32), a, b, scale_a, scale_b)
    torch.testing.assert_close(result, scaled(a, scale_a) @ scaled(b, scale_b), rtol=1e-4, atol=1e-3)


def test_swizzled_fp4():
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    codes, exponents = torch.randint(16, (2, 256, 128)), torch.randint(126, 129, (2, 256, 4))
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
    swizzled = exponents.view(2, 2, 4, 32, 1, 4).permute(0, 1, 4, 3, 2, 5).reshape(2, -1).to(torch.uint8)

    def function(packed, swizzled):
        (a, b), (s, t) = packed.view(torch.float4_e2m1fn_x2), swizzled.view(torch.float8_e8m0fnu)
        return aten._scaled_mm_v2(a, b.t(), [s], [3], [1], [t], [3], [1], None, torch.float32)

    a, b = values[codes] * 2.0 ** (exponents - 127).repeat_interleave(32, -1)
    assert torch.equal(lowered(function, packed, swizzled)[1], a @ b.t())


@pytest.mark.parametrize(("left", "right"), [((72, 16), (4, 16, 24)), ((4, 24, 16), (16, 72)), ((16, 72), (72, 24))])
@pytest.mark.parametrize("ends", [[8, 8, 56, 72], [0, 0, 0, 72]])
def test_groups(left, right, ends):
    args = whole(*left, dtype=torch.bfloat16), whole(*right, dtype=torch.bfloat16), torch.tensor(ends).int()
    assert torch.equal(lowered(aten._grouped_mm, *args)[1], aten._grouped_mm(*args))
