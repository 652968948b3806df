"""Lowerings choose by the Target that they are given, and never by the GPU that is installed."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.ir.graph import Call
from castiron.jit import aten
from castiron.options import Options
from castiron.targets.cuda.features import named_target

ARCHS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_110", "sm_120"]


def traced(function, *forms):
    with FakeTensorMode():
        args = [torch.empty(shape, dtype=dtype, device="cuda") for shape, dtype in forms]
    return make_fx(function, tracing_mode="fake")(*args)


def calls_a_library(gm, arch):
    graph = lower_graph(gm, [], Options(), {"cuda:0": named_target(arch)})
    kinds = {node.operator.kind for node in graph.nodes if isinstance(node, Call)}
    assert kinds <= {"library"}
    return bool(kinds)


def test_attention_is_generated_only_on_hopper():
    def attention(q, k, v):
        return [torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, None, False)[0]]

    gm = traced(attention, *[((2, 4, 256, 64), torch.float16)] * 3)
    assert [arch for arch in ARCHS if not calls_a_library(gm, arch)] == ["sm_90"]


@pytest.mark.parametrize(
    ("scale", "in_library"),
    [(((128 * 8,), torch.float8_e8m0fnu), ["sm_100", "sm_110", "sm_120"]), (((128, 1), torch.float32), [])],
    ids=["MXFP8", "by row"],
)
def test_block_scales_go_to_the_library_only_where_it_has_them(scale, in_library):
    def matmul(a, b, a_scale, b_scale):
        return [torch._scaled_mm(a, b.t(), a_scale, b_scale.t(), out_dtype=torch.bfloat16)]

    gm = traced(matmul, *[((128, 256), torch.float8_e4m3fn)] * 2, scale, scale)
    assert [arch for arch in ARCHS if calls_a_library(gm, arch)] == in_library


def test_torch_compile_gives_a_target_for_a_gpu_that_no_input_is_on(monkeypatch):
    monkeypatch.setattr(aten, "target_for", str)
    gm = make_fx(lambda x: [x.sin(), x.to("meta")], tracing_mode="fake")(torch.ones(3))
    assert aten.lowering_targets(gm) == {"cpu": "cpu"}
    (sine,) = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default)
    with FakeTensorMode():
        sine.meta["val"] = [torch.empty(3, device="cuda:1")]
    assert aten.lowering_targets(gm) == {"cpu": "cpu", "cuda:1": "cuda:1"}
