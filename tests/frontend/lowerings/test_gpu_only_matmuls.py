"""Matmuls that PyTorch only has on a GPU, so that only a GPU can say whether castiron reads their operands alike."""

import logging

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.program import Invoke
from helpers.scheduling import Compiled

pytestmark = pytest.mark.gpu

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
aten = torch.ops.aten


def whole(*shape, dtype=BF16):
    return torch.randint(-2, 3, shape, device="cuda").to(dtype)


def calls(function, *args, **options):
    """The operators that a strict compile leaves to libraries, after checking its result."""
    compiled = Compiled(function, "cuda", strict=True, **options)
    got, want = compiled.run(*args), function(*args)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert (got.float() - want.float()).norm() <= 0.01 * want.float().norm()
    return [step.operator.name for step in compiled.programs[0].steps if isinstance(step, Invoke)]


def test_convolutions_by_the_model():
    def network(x, first, second, third):
        return F.conv2d(F.conv2d(F.conv2d(x, first, stride=2, padding=3).relu(), second, padding=1).relu(), third)

    filters = whole(64, 3, 7, 7), whole(320, 64, 3, 3) / 16, whole(72, 320, 1, 1)
    assert set(calls(network, whole(5, 3, 61, 70), *filters)) <= {"aten.convolution.default"}


def test_tuning_a_whole_layer(caplog, monkeypatch, tmp_path):
    def layer(x, q, k, gate, up, down, filters):
        mixed = F.linear(x, q).softmax(1) + F.linear(x, k).softmax(1)
        y = F.linear(F.silu(F.linear(mixed, gate)) * F.linear(mixed, up), down)
        return F.conv1d(y.t()[None], filters, padding=1).relu()

    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("castiron.tune.search._BUDGET", float("inf"))
    args = [whole(*shape) for shape in [(24, 256), *[(256, 256)] * 2, *[(512, 256)] * 2, (256, 512), (64, 256, 3)]]
    with caplog.at_level(logging.INFO, "castiron.tune"):
        calls(layer, *args, mode="max-autotune-no-cudagraphs")
    assert "dropped" not in caplog.text and all(word in caplog.text for word in ("paired", "grain=", "filter=3"))


def test_a_wider_result():
    calls(lambda a, b: torch.mm(a, b, torch.float32), whole(300, 201), whole(201, 260))


def by_column(*shape):
    return torch.rand(shape[::-1], device="cuda").t()


@pytest.mark.parametrize("libraries", [False, True])
@pytest.mark.parametrize("recipe", ["RowWise", "BlockWise1x128", "BlockWise128x128"])
def test_recipes_for_scales(recipe, libraries):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("eager has these on Hopper")
    kind = getattr(F.ScalingType, recipe).value
    left = kind if recipe == "RowWise" else F.ScalingType.BlockWise1x128.value
    scales = {
        "RowWise": (by_column(256, 1), by_column(384, 1).t()),
        "BlockWise1x128": (by_column(256, 4), by_column(384, 4)),
        "BlockWise128x128": (by_column(256, 4), by_column(4, 3)),
    }[recipe]

    def function(a, b, scale_a, scale_b):
        # Dynamo 2.11 can't trace F.scaled_mm, which calls this.
        return aten._scaled_mm_v2(a, b.t(), [scale_a], [left], [0], [scale_b], [kind], [0], None, BF16)

    found = calls(function, whole(256, 512, dtype=FP8), whole(384, 512, dtype=FP8), *scales, libraries=libraries)
    assert bool(found) == (libraries and recipe != "RowWise")


def test_int8_weights():
    args = whole(8, 512), whole(256, 512, dtype=torch.int8) * 50, torch.rand(256, device="cuda").to(BF16)
    assert not calls(lambda *x: aten._weight_int8pack_mm(*x), *args)


def test_int4_weights_in_pytorchs_layout():
    packed = aten._convert_weight_to_int4pack(torch.randint(256, (128, 256), dtype=torch.uint8, device="cuda"), 8)
    args = whole(8, 512), packed, torch.rand(4, 128, 2, device="cuda").to(BF16)
    found = calls(lambda x, packed, scales: aten._weight_int4pack_mm(x, packed, 128, scales), *args)
    assert found == ["aten._weight_int4pack_mm.default"]


def test_two_of_four_sparse():
    if not torch.backends.cusparselt.is_available():
        pytest.skip("needs cuSPARSELt")
    packed = torch._cslt_compress(whole(128, 256) * torch.tensor([1, 0, 0, 1], device="cuda").repeat(64).to(BF16))
    found = calls(lambda packed, x: torch._cslt_sparse_mm(packed, x.t()).relu(), packed, whole(64, 256))
    assert found == ["aten._cslt_sparse_mm.default"]


@pytest.mark.parametrize("queries", [1, 200])
def test_attention_by_either_kernel(queries):
    q, k, v = (
        torch.randn(2, heads, length, 64, device="cuda").to(BF16) for heads, length in [(8, queries), *[(2, 900)] * 2]
    )
    found = calls(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), q, k, v)
    assert len(found) <= (queries > 1)
