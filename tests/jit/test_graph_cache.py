"""Whole graphs from the cache: when they are found, and when they must not be."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.testing import assert_close

import castiron
from castiron.compat import autograd, dynamo
from castiron.jit import background_build


@pytest.fixture
def traces(monkeypatch, tmp_path):
    """Counts the graphs that went through AOTAutograd, with keys that no other test has."""
    found, through = [], autograd.through_autograd
    monkeypatch.setattr(autograd, "through_autograd", lambda *args: found.append(args[0]) or through(*args))
    with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):  # other workers share the folder
        yield found


def afresh(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="castiron", fullgraph=True, **settings)


def test_training_with_writes_and_views_starts_warm(traces, device):
    def fn(x, count):
        count.add_(1)
        y = (x * count).softmax(-1)
        return y, y[0], x.t()

    for rows in (3, 5):
        x = torch.randn(rows, 7, device=device, requires_grad=True)
        results = []
        for run in (afresh(fn, dynamic=True), fn):
            count = torch.ones((), device=device)
            y, first, turned = run(x, count)
            assert first._base is y and turned._base is x
            results.append((y, count, torch.autograd.grad((y * turned.t()).sum() + first[0], x)))
        assert_close(*results)
    assert len(traces) == 1


@pytest.mark.parametrize("training", [False, True])
def test_an_operator_with_an_effect_can_be_compiled_twice(training):
    x = torch.eye(3, requires_grad=training)
    for _ in range(2):
        y = afresh(lambda x: torch.linalg.inv(x * 2))(x)
        assert_close(y, x / 2)
        if training:
            assert_close(torch.autograd.grad(y.trace(), x)[0], -x / 2)


def test_names_and_lines_are_not_in_the_key_and_errors_name_the_right_line(traces):
    def lookup(table, rows):
        return table[rows] + 1

    def renamed(a, b):
        return a[b] + 1

    for fn, line in ((lookup, r"table\[rows\]"), (renamed, r"a\[b\]")):
        with pytest.raises(IndexError, match=line):
            afresh(fn, dynamic=True)(torch.ones(4), torch.tensor([1, 9]))
    assert len(traces) == 1


def test_what_changes_the_result_changes_the_key(traces):
    x = torch.arange(6).view(2, 3)
    for fn, arg in [
        (lambda x: x * 1, x),
        (lambda x: x * 1.0, x),
        (lambda x: x * 1.0, x.t().contiguous().t()),
        (lambda x: 1 / (x * 0.0), x),
        (lambda x: 1 / (x * -0.0), x),
    ]:
        assert_close(afresh(fn)(arg), fn(arg), check_stride=True)
    try:
        torch.set_default_dtype(torch.float64)
        assert afresh(lambda x: x * 1.0)(x).dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_constants_keep_denormals_whatever_the_compiling_thread_did(traces):
    def fn(x):
        return (x + 1e-40).log()

    for flushing in (True, False):
        try:
            torch.set_flush_denormal(flushing)
            results = []
            for run in (afresh(fn), fn):
                x = torch.zeros(2, requires_grad=True)
                results.append((y := run(x), torch.autograd.grad(y, x, torch.full([2], 1e-30))))
        finally:
            torch.set_flush_denormal(False)
        assert_close(*results)
        assert results[0][0].isinf().all() == flushing


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("name, key", [("sinh", "CPU"), ("sinh", "AutogradCPU"), ("square", ""), ("square", None)])
def test_operators_that_the_program_replaces(traces, name, key):
    def fn(x):
        return x.sinh().square() + 1

    def check():
        x = torch.linspace(0, 1, 5)
        getattr(torch.ops.aten, name).default._dispatch_cache.clear()  # as in a new process
        assert_close(found := afresh(fn)(x), fn(x))
        return found[-1].item()

    plain = check()
    for factor in (2, 3):
        with torch.library._scoped_library("aten", "IMPL") as library, pytest.MonkeyPatch.context() as patch:
            if key is None:
                patch.setattr(torch.Tensor, name, lambda x, factor=factor: x * factor, raising=False)
            else:
                library.impl(name, lambda x, factor=factor: x * factor, key)
            assert check() != plain
    assert check() == plain


def test_an_input_that_a_write_makes_need_a_gradient_is_not_one_that_needed_it(traces):
    def scale(x, factor):
        return x.mul_(factor).sum()

    x, factor = torch.ones(3, requires_grad=True), torch.full((3,), 2.0, requires_grad=True)
    for given in (torch.ones(3), x * 1):
        afresh(scale)(given, factor).backward()
    assert_close(x.grad, factor.detach())


def test_autocast_inside_a_graph_takes_its_dtype_from_outside(traces):
    def square(x):
        with torch.autocast("cpu"):
            return x @ x

    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype, enabled=False):
            assert afresh(square)(torch.ones(2, 2)).dtype is dtype


def test_assumptions_about_sizes_are_checked_and_guarded(traces):
    def head(x):
        return x[:4] * 2

    for sizes in ((9, 3), (3, 9), (2, 12)):
        fast = afresh(head, dynamic=True)
        assert [len(fast(torch.ones(size))) for size in sizes] == [min(size, 4) for size in sizes]
    assert len(traces) <= 2


def test_a_guard_with_two_alternatives_does_not_cancel_the_others(traces):
    def fn(x, y):
        return (x * 2)[2:], y.unflatten(0, (-1, 3)) * 2  # it guards that y has 3 elements, or a multiple of 3

    for sizes in ((2, 24), (9, 6), (2, 6), (12, 24)):
        x, y = map(torch.randn, sizes)
        assert_close(afresh(fn, dynamic=True)(x, y), fn(x, y))
    assert len(traces) <= 2


def test_a_guard_is_kept_when_one_of_its_sizes_is_later_fixed():
    kept, hits = [], []

    def backend(gm, inputs):
        if not kept:
            n, m = (size for size in inputs if isinstance(size, torch.SymInt))
            assert n % m == 1 and int(m) == 3
            kept.append(dynamo.assumptions(inputs))
        hits.append(dynamo.assume(kept[0], inputs))
        return gm.forward

    for sizes in ((7, 3), (10, 3), (8, 3), (9, 4)):
        torch.compiler.reset()
        torch.compile(lambda x, y: x.sum() + y.sum(), backend=backend, dynamic=True)(*map(torch.ones, sizes))
    assert hits == [True, True, False, False]


def test_a_custom_operator_may_have_changed(traces):
    @torch.library.custom_op("cache_tests::same", mutates_args=())
    def same(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    same.register_fake(torch.empty_like)
    for factor in (2, 3):
        castiron.register_lowering(same, lambda x, factor=factor: x * factor)
        assert afresh(lambda x: same(x))(torch.ones(1)).item() == factor


def test_a_miss_says_what_differed(traces, caplog):
    afresh(torch.cosh)(torch.ones(3))
    with caplog.at_level(logging.INFO, "castiron.cache"):
        afresh(torch.cosh, options={"strict": True})(torch.ones(3))
    assert "option strict (False, now True)" in caplog.text


def block(layer, x):
    return layer(x).relu().sum(1)


@pytest.mark.parametrize("training", [False, True])
def test_aot_compile_saves_and_loads(tmp_path, monkeypatch, training, device):
    layer, x = torch.nn.Linear(4, 6, device=device).requires_grad_(training), torch.randn(3, 4, device=device)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        afresh(block).aot_compile(((layer, x), {})).save_compiled_function(str(tmp_path / "saved"))
    monkeypatch.setattr("castiron.jit.code.build", None)
    with open(tmp_path / "saved", "rb") as file:
        got, want = torch.compiler.load_compiled_function(file)(layer, x), block(layer, x)
    assert_close(got, want)
    if training:
        assert_close(*(torch.autograd.grad(y.sum(), layer.weight) for y in (got, want)))


TRAIN = """
import sys, torch, castiron.jit.backend
x = torch.zeros(4, 5, requires_grad=True)
torch.compile(lambda x: (x.exp() * 3).sum(), backend="castiron")(x).backward()
assert x.grad.unique().item() == 3
print("castiron.pipeline" in sys.modules)
"""


def start_training(tmp_path, cache):
    """In a process of its own, whose C compiler notes each call, and stalls while there is a file named `stall`."""
    compiler = tmp_path / "cc"
    real = shutil.which("gcc") or shutil.which("clang")
    compiler.write_text(
        '#!/bin/sh\ncd "$(dirname "$0")"; echo $$ >> calls\n'
        f'case "$*" in *-fwrapv*) [ -e stall ] && echo $$ > stalled && exec sleep 100;; esac\n'
        f'cd "$OLDPWD"; exec {real} "$@"\n'
    )
    compiler.chmod(0o700)
    (tmp_path / "tmp").mkdir(exist_ok=True)
    env = {"CC": str(compiler), "CASTIRON_CACHE_DIR": str(tmp_path / cache), "TMPDIR": str(tmp_path / "tmp")}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    script = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){TRAIN}"
    return subprocess.Popen(
        [sys.executable, "-c", script], env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def test_ctrl_c_leaves_nothing_and_a_moved_cache_needs_no_compiler(tmp_path):
    (tmp_path / "stall").touch()
    process = start_training(tmp_path, "cache")
    while process.poll() is None and not ((tmp_path / "stalled").exists() and (tmp_path / "stalled").read_text()):
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1]
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "stalled").read_text()), 0)
    assert not list((tmp_path / "tmp").glob("castiron*")) and not list(tmp_path.rglob("*.part"))

    (tmp_path / "stall").unlink()
    process = start_training(tmp_path, "cache")
    assert process.wait() == 0, process.stderr.read()
    (tmp_path / "calls").unlink()
    (tmp_path / "cache").rename(tmp_path / "moved")
    process = start_training(tmp_path, "moved")
    assert process.wait() == 0 and not (tmp_path / "calls").exists(), process.stderr.read()
    assert process.stdout.read() == "False\n"  # nor does it import the compiler


def test_frozen_graphs_start_warm_and_know_which_arguments_are_weights(traces):
    x, w = torch.randn(20, 30), torch.nn.Parameter(torch.randn(30, 40), requires_grad=False)
    for given in (w, torch.nn.Parameter(w * 2, requires_grad=False), w + 1):
        fast = afresh(lambda x, w: x @ w.tanh(), options={"freeze": True})
        assert_close(fast(x, given), x @ given.tanh())
    given.data.mul_(2)  # no weight, so nothing may have been kept of it
    assert_close(fast(x, given), x @ given.tanh())
    assert len(traces) == 2


def test_kernels_are_built_while_others_are_written_and_only_once(monkeypatch):
    def fn(x):
        return [x[:size].cumsum(0).sin() for size in range(2, 9)]

    built, build = [], background_build.build

    def noting(kernels, *rest):
        built.extend((kernel, threading.current_thread().name) for kernel in kernels)
        return build(kernels, *rest)

    monkeypatch.setattr(background_build, "available_cores", lambda: 8)
    monkeypatch.setattr(background_build, "build", noting)
    monkeypatch.setattr("castiron.jit.code.build", None)
    assert_close(afresh(fn)(x := torch.randn(9, 5)), fn(x))
    assert len(dict(built)) == len(built) and "castiron-build" in dict(built).values()
