"""max-autotune and the choices file, for the kernels of single jobs."""

import json
import logging
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import castiron
from castiron.backends.cuda import CudaBackend
from castiron.interpret.program import run_program
from castiron.ir.verify import verify_program
from castiron.kernels.rows.cpu_family import CpuRows
from castiron.kernels.rows.gpu_family import GpuRows
from castiron.targets.cuda.features import named_target
from castiron.tune import jobs, search, timing
from castiron.tune.choices import add_choices, read_choices
from helpers.experts_cases import layer, tokens
from helpers.scheduling import check
from helpers.tuner_stand_ins import tune_without_a_gpu

TUNED = "max-autotune-no-cudagraphs"


@pytest.fixture(autouse=True)
def log(monkeypatch, tmp_path, caplog):
    """Each test starts with no times, and a busy machine doesn't use up the budget."""
    monkeypatch.setattr(search, "_KIND", f"tuned-{tmp_path.name}")
    monkeypatch.setattr(search, "_BUDGET", float("inf"))
    caplog.set_level(logging.INFO, "castiron.tune")
    return caplog


def softmax(x):
    return x.softmax(1)


def why(fn=softmax, args=None, machine="cpu", **settings):
    torch.compiler.reset()
    launches = check(fn, args or [torch.randn(300, 1001)], machine=machine, **settings).launches
    return [variant.why.splitlines() for launch in launches for variant in launch.variants if variant.why]


def site_name(lines):
    return lines[0].rpartition(", for ")[2][:-1]


def test_a_reduction_is_timed_once_and_its_winner_is_replayed(device, tmp_path, log):
    path, args = tmp_path / "choices.json", [torch.randn(4096 if device == "cuda" else 300, 4001, device=device)]

    def run(**options):
        torch.compiler.reset()
        state = torch.get_rng_state()
        torch.testing.assert_close(torch.compile(softmax, backend="castiron", options=options)(*args), softmax(*args))
        assert torch.equal(state, torch.get_rng_state())

    run(mode=TUNED, choices=path)
    assert "dropped" not in log.text and log.text.count(" takes ") > 3
    ((name, winner),) = json.loads(path.read_text())["choices"].items()
    assert f" rows float32 {len(args[0])}x4001 " in name and f"{name}: {winner} takes" in log.text
    log.clear()
    path.unlink()
    run(mode=TUNED, choices=path)
    assert read_choices(str(path)) == {name: winner} and " takes " not in log.text
    (kernel,) = castiron.explain(softmax, *args, options={"choices": path}).work
    assert kernel.choices[0].startswith(f"{winner}: ") and "(pinned, " in kernel.choices[0]


def test_the_fastest_is_built_unless_it_is_wrong(monkeypatch, log):
    times, verdicts = iter([10, 8, 5, 9, 9, 9]), iter([True, False, *[True] * 5])
    monkeypatch.setattr(timing.Bench, "microseconds", lambda *_: next(times))
    monkeypatch.setattr(timing.Bench, "agrees", lambda *_: next(verdicts))
    built, build = [], CpuRows.build
    monkeypatch.setattr(CpuRows, "build", lambda self, config, name: built.append(config) or build(self, config, name))
    (lines,) = why(mode=TUNED)
    assert "5.0 us measured" in lines[0] and "chosen by timing" in lines[0] and log.text.count("dropped") == 1
    assert built[-1] == built[3] != built[0]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_matmul_and_a_convolution_are_timed_on_the_cpu(freeze, log):
    model = torch.nn.Sequential(torch.nn.Conv2d(16, 40, 3), torch.nn.ReLU(), torch.nn.Linear(50, 300)).eval()
    tuned, x = (
        torch.compile(model, backend="castiron", options={"mode": TUNED, "freeze": freeze}),
        torch.randn(2, 16, 52, 52),
    )
    with torch.no_grad():
        torch.testing.assert_close(tuned(x), model(x), rtol=1e-4, atol=1e-4)
    timed = {line.partition(": ")[0] for line in log.messages if " takes " in line and " matmul " in line}
    assert len(timed) == 2 and "dropped" not in log.text


def in_place(x):
    x.mul_(x.sum(1, keepdim=True).sigmoid())


AWKWARD = {
    "in place": lambda: (in_place, [torch.randn(300, 1001)]),
    "NaNs from negative numbers": lambda: (lambda x: x.log().mean(1), [torch.rand(300, 1001) + 1]),
    "indices": lambda: (
        lambda table, at: F.layer_norm(table[at], [1001]),
        [torch.randn(37, 1001), torch.randint(37, (300,))],
    ),
    "a scatter that adds": lambda: (
        lambda x, at: x.scatter_add_(1, at, at.float()),
        [torch.randn(300, 401), torch.randint(401, (300, 401))],
    ),
    "segments": lambda: (
        lambda at, table, starts: F.embedding_bag(at, table, starts, mode="sum"),
        [torch.randint(50, (9000,)), torch.randn(50, 70), torch.arange(0, 9000, 9)],
    ),
    "temporaries": lambda: (lambda x: x.sort(stable=True), [torch.randn(70001)]),
    "attention": lambda: (F.scaled_dot_product_attention, [torch.randn(1, 2, 200, 32) for _ in range(3)]),
    "experts": lambda: (castiron.mxfp4_experts, [*tokens(70, dtype=torch.float32), *layer(dtype=torch.float32)]),
    "multi-tensor": lambda: (lambda *xs: [x * 2 for x in xs], [torch.randn(90001 + n) for n in range(4)]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_random_data_serves_awkward_jobs(name, device, log, monkeypatch):
    monkeypatch.setattr(jobs, "_LEAST_LAUNCHES", 0 if device == "cuda" else jobs._LEAST_LAUNCHES)
    found = why(*AWKWARD[name](), machine=device, mode=TUNED, libraries=False)
    assert any("chosen by timing" in lines[0] for lines in found) and "dropped" not in log.text


def test_the_candidates_for_a_gpu_are_well_formed_and_agree(monkeypatch, tmp_path, log):
    class Interpreted:
        def __init__(self, program, build, store):
            verify_program(program, targets := {"cpu": named_target("sm_90", processors=4)})
            self.run = lambda args: run_program(program, args, targets)

    tune_without_a_gpu(monkeypatch, tmp_path, Interpreted, timing.Bench)
    monkeypatch.setattr(CudaBackend, "release_memory", lambda self: None)
    monkeypatch.setattr(CudaBackend, "time_rounds", lambda *args: [1.0])
    monkeypatch.setattr(jobs, "_LEAST_LAUNCHES", 0)
    args = torch.randn(37, 101), torch.randint(37, (50,))
    (lines,) = why(lambda table, at: table[at].softmax(1), args, machine="interpreted-gpu", mode=TUNED)
    assert "chosen by timing" in lines[0] and log.text.count(" takes ") == 7


@pytest.mark.parametrize("name", ["in place", "NaNs from negative numbers"])
def test_a_wrong_candidate_is_noticed(name, monkeypatch, log):
    """Every candidate but the first works on other values."""
    agrees = timing.Bench.agrees

    def spoiled(self, run):
        first = self._expected is None
        return agrees(self, run if first else lambda args: run([args[0] * 3, *args[1:]]))

    monkeypatch.setattr(timing.Bench, "agrees", spoiled)
    why(*AWKWARD[name](), mode=TUNED)
    assert log.text.count(" takes ") == 1 and "its result differs" in log.text


@pytest.mark.parametrize(
    "settings",
    [{"dynamic": True}, {"deterministic": True}, {"args": [torch.randn(4, 9)]}, {"machine": "interpreted-gpu"}],
    ids=["symbolic sizes", "deterministic mode", "too small", "another machine"],
)
def test_what_is_not_timed(settings, log):
    assert all("(the default, " in lines[0] for lines in why(mode=TUNED, **settings)) and not log.text


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_configuration_is_pinned_in_any_mode(machine, dynamic, tmp_path, log):
    add_choices(path := str(tmp_path / "choices.json"), {})
    settings = {"machine": machine, "dynamic": dynamic, "choices": path, "args": [torch.randn(30, 101)]}
    (lines,) = why(**settings)
    add_choices(path, {site_name(lines): (other := lines[-1].partition(":")[0])})
    ((first, *_),) = why(**settings, deterministic=True)
    assert first.startswith(f"{other}: ") and "(pinned, " in first
    add_choices(path, {site_name(lines): "rows=3"})
    assert why(**settings) == [lines] and "can't use the pinned choice 'rows=3'" in log.text


def test_names_tell_jobs_apart_and_are_the_same_in_another_process(tmp_path):
    add_choices(path := str(tmp_path / "choices.json"), {})
    x = torch.randn(64, 64)
    cases = [(softmax, x), (softmax, x.t()), (softmax, x.double()), (lambda x: x.log_softmax(1), x)]
    names = [site_name(why(fn, [arg], machine="interpreted-gpu", choices=path)[0]) for fn, arg in cases]
    assert len(set(names)) == len(cases)
    script = f"""
import torch
from helpers.scheduling import check
(launch,) = check(lambda y: y.softmax(1), [torch.randn(64, 64)], machine="interpreted-gpu", choices={path!r}).launches
print(launch.variants[0].why)
"""
    environment = os.environ | {"PYTHONHASHSEED": "7", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert site_name(output.stdout.splitlines()) == names[0]


def test_the_default_mode_lists_no_configurations(machine, monkeypatch):
    for family in (CpuRows, GpuRows):
        monkeypatch.setattr(family, "configs", None)
        monkeypatch.setattr(family, "cost", None)
    assert why(machine=machine, args=[torch.randn(30, 101)]) == []


def test_explain_shows_the_candidates_in_the_default_mode():
    (kernel,) = castiron.explain(softmax, torch.randn(300, 1001)).work
    first, *others = kernel.choices[0].splitlines()
    assert "(the default, for " in first and len(others) == 6 and all("us modelled" in line for line in others)
