"""castiron.explain: its figures, its reasons, and the source that it writes out."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F

import castiron


def mixed(x, w, table, rows):
    hidden = (x @ w).relu()
    return (hidden @ w.t()).softmax(-1) + table[rows]


def arguments(device):
    shapes = (64, 256), (256, 128), (5000, 256)
    return *(torch.randn(shape, device=device) for shape in shapes), torch.randint(5000, (64,), device=device)


def having(report, operator):
    return [kernel for kernel in report.work if any(operator in name for name in kernel.operators)]


def test_bytes_flops_time_and_reasons(device):
    report = castiron.explain(mixed, *arguments(device))
    products, (rows,) = having(report, "mm"), having(report, "softmax")
    assert sum(kernel.flops for kernel in products) == pytest.approx(2 * 2 * 64 * 256 * 128, rel=0.01)
    assert rows.bytes == 3 * 64 * 256 * 4 + 64 * 8  # of the table, only the rows that are looked up
    assert all(0 < kernel.seconds < 1 and report.share(kernel)[0] > 0 for kernel in report.work)
    assert all(kernel.choices for kernel in products)
    assert rows.origins[0].file == __file__ and "softmax(-1)" in rows.origins[0].code
    reasons = " ".join(border.reason for border in report.borders)
    assert ("many times" in reasons and "whole rows" in reasons) or report.library_calls and "vendor" in reasons
    assert {"lowering", "building kernels"} < set(report.compile_seconds)
    assert rows.name in str(report) and json.loads(report.to_json())["launches"] == report.launches


def test_effects_happen_once_and_randomness_is_as_in_one_call(device):
    def fn(x, total):
        total.add_(F.dropout(x))

    x, totals = torch.ones(100, device=device), torch.zeros(2, 100, device=device)
    for total, call in zip(
        totals, (castiron.explain, lambda f, *a: torch.compile(f, backend="castiron")(*a)), strict=True
    ):
        torch.manual_seed(1)
        call(fn, x, total)
    assert torch.equal(*totals) and totals.max() == 2


def test_loops_and_sizes_from_data_count_as_they_ran(device):
    def fn(x, steps):
        _, x = torch.while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, x.sin()), (steps, x))
        return x[x > 0].exp()

    x = torch.arange(-700.0, 300, device=device) / 1000
    report = castiron.explain(fn, x, torch.tensor(5, device=device), fullgraph=True, dynamic=True)
    assert having(report, "sin")[0].launches == 5
    assert having(report, "exp")[0].tensors[-1] == "float32[299]"


def test_memory_rises_in_the_forward_and_falls_in_the_backward(device):
    def fn(x, w):
        for _ in range(4):
            x = (x @ w).tanh()
        return x.sum()

    x, w = torch.randn(2048, 32, device=device), torch.randn(32, 32, device=device, requires_grad=True)
    report = castiron.explain(fn, x, w, backward=True)
    forward, backward = ([moment.held_bytes for moment in report.timeline if moment.graph == n] for n in (0, 1))
    assert forward[0] < 3 * x.nbytes < forward[-1] and backward[-1] < backward[0] <= report.peak_bytes < 9 * x.nbytes


def test_a_module_of_pytorchs_own_has_no_line_of_ours():
    (kernel,) = castiron.explain(torch.nn.Tanh(), torch.ones(3)).kernels
    assert "reports" not in kernel.origins[0].file and kernel.operators == ["aten.tanh.default"]


def test_graph_breaks_and_recompiles_name_their_lines():
    def fn(x):
        x = x.cos()
        print(end="")
        return x.sin()

    fast = torch.compile(fn, backend="castiron")
    fast(torch.ones(3)), fast(torch.ones(3, dtype=torch.float64))
    report = castiron.explain(fn, torch.ones(3))
    assert [found.origin.code for found in report.graph_breaks] == ['print(end="")'] and len(report.runs) == 2
    assert len(report.recompiles) == 1 and "dtype mismatch" in str(report)
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__)

    def twice(x):
        for part in (x[:1], x):
            fn(part)

    report = castiron.explain(twice, torch.ones(3))
    assert "size mismatch" in report.recompiles[0].text
    assert [found.origin.code for found in report.graph_breaks] == ['print(end="")', "fn(part)"]
    assert "twice itself runs in eager" in str(report)


@pytest.mark.gpu
def test_what_a_cuda_graph_cannot_hold():
    x = torch.randn(999, device="cuda")
    report = castiron.explain(lambda x: x[x > 0].sum(), x, mode="reduce-overhead", fullgraph=True)
    assert report.uncaptured and "outside CUDA graphs" in str(report)


def test_written_source_runs_alone_and_edits_count(tmp_path, capsys, device):
    x, rows = torch.ones(50, device=device), torch.tensor([7, 49, 3], device=device)
    (folder,) = castiron.explain(lambda x, rows: x[rows] * 0 + 1234.5 + rows, x, rows).save_source(tmp_path)
    assert "aten.index" in (folder / "aten.py").read_text() and "launch fused_" in (folder / "program.txt").read_text()
    kernel = min(file for file in (folder / "kernels").iterdir() if "1234.5" in file.read_text())

    def output():
        runpy.run_path(str(folder / "run.py"))
        return capsys.readouterr().out

    assert "sum 3762.5\n" in output()
    kernel.write_text(kernel.read_text().replace("1234.5", "1.5"), newline="\r\n")
    assert "sum 63.5\n" in (shown := output()) and "a whole call" in shown
    kernel.write_text("nonsense(")
    with pytest.raises(SystemExit, match=f"{kernel.name} does not compile"):
        output()


def test_the_environment_asks_for_every_graph(tmp_path, monkeypatch):
    monkeypatch.setenv("CASTIRON_DUMP", str(tmp_path / "graphs"))
    fast, x = torch.compile(lambda x: x.exp().sum(), backend="castiron"), torch.zeros(4, requires_grad=True)
    for _ in range(2):
        fast(x).backward()
    assert sorted(path.parent.name for path in tmp_path.glob("graphs/*/run.py")) == ["000_forward", "001_backward"]
    assert x.grad.tolist() == [2] * 4


def test_a_compiled_function_with_a_graph_break_is_seen_into():
    @torch.compile(backend="castiron")
    def fn(x):
        x = x.cos()
        print(end="")
        return x.sin()

    fn(torch.ones(3))
    assert castiron.explain(fn, torch.ones(3)).launches == castiron.verify(fn, torch.ones(3)).launches == 2


def test_the_backward_leaves_the_graph_of_an_argument_alone():
    x = torch.zeros(3, requires_grad=True)
    hidden = x.exp()
    assert len(castiron.explain(lambda x: x.sin(), hidden, backward=True).runs) == 2
    hidden.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_the_backward_leaves_the_graph_of_a_closure_alone():
    x = torch.zeros(3, requires_grad=True)
    hidden = x.exp()
    for fn in (lambda y: y * hidden, lambda y: y * hidden + x):
        assert len(castiron.explain(fn, torch.ones(3), backward=True).runs) == 2
    hidden.sum().backward()
    assert x.grad.tolist() == [1, 1, 1]


def test_a_keyword_of_the_function_is_pointed_to_kwargs():
    with pytest.raises(TypeError, match="'input'.* kwargs="):
        castiron.explain(torch.nn.Tanh(), input=torch.ones(3))
