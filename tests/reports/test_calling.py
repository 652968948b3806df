"""castiron.explain compiles and calls a function once, and leaves nothing behind on it."""

import torch

import castiron


def test_explain_counts_what_one_call_runs():
    def fn(x, scale):
        return torch.linalg.inv((x * scale).relu() + torch.eye(4) * 9).sum(0)

    x = torch.randn(4, 4, requires_grad=True)
    report = castiron.explain(fn, x, kwargs={"scale": 2})
    assert report.launches == len(report.kernels) == 2 and "aten.linalg_inv_ex.default" in report.fallbacks
    assert "aten.relu.default" in report.kernels[0].operators and report.kernels[0].name in report.kernels[0].source
    assert "launches: 2" in str(report)
    assert castiron.explain(fn, x, 2, backward=True).launches > 2 and x.grad is None


def test_explain_leaves_the_function_free_to_compile():
    def fn(x):
        return x + 1

    for _ in range(torch._dynamo.config.recompile_limit + 1):
        assert castiron.explain(fn, torch.ones(3)).launches == 1
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__)
