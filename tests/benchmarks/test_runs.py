"""compare.py and survey.py record what they measure, and carry on past a workload that crashes or hangs."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
MORE_WORKLOADS = """
import os, time, torch
from workloads import Job, workload

@workload("trial")
def crashes_while_timed(device):
    calls = []
    def fn(x):
        if not torch.compiler.is_compiling():
            calls.append(None)
            if len(calls) > 1:  # eager's first call gives the expected result, and its next is timed
                os.abort()
        return x + 1
    return Job(fn, (torch.ones(4),))

@workload("trial")
def hangs(device):
    time.sleep(1000)
"""
DOUBLE_THE_RESULTS = """
def compile_captured(*args, right=compile_captured):
    compiled = right(*args)
    return lambda *inputs: [2 * x for x in compiled(*inputs)]
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "more.py").write_text(MORE_WORKLOADS)
    paths = os.pathsep.join([str(tmp_path), str(BENCHMARKS.parent / "src")])

    def run(name, words):
        command = [sys.executable, BENCHMARKS / name, "--device", "cpu", "--with", "castiron", "--import", "more"]
        command += ["--json", "out.json", *words.split()]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
        assert (tmp_path / "out.json").exists(), done.stderr
        data = json.loads((tmp_path / "out.json").read_text())
        return done, data, {(row["workload"], row["contender"]): row for row in data["rows"]}

    return run


def test_compare_records_its_run_and_resumes_it(run):
    done, data, rows = run("compare.py", "--commit abc --resume tiny_mlp")
    assert done.returncode == 0
    assert data["commit"] == "abc" and data["versions"]["torch"] and "cores" in data["hardware"]
    assert data["command"] == "python benchmarks/compare.py --device cpu --with castiron --import more tiny_mlp"
    ours, eager = rows["tiny_mlp", "castiron"], rows["tiny_mlp", "eager"]
    assert ours["error"] < 1e-5 and 0 < ours["time"] < ours["first"] and eager["time"] > 0
    assert run("compare.py", "--commit abc --resume tiny_mlp")[2] == rows
    refused, _, kept = run("compare.py", "--commit def --resume tiny_mlp")
    assert b"its commit is abc, not def" in refused.stderr and kept == rows


def test_compare_runs_the_baselines_own_code(run, tmp_path):
    package = shutil.copytree(BENCHMARKS.parent / "src/castiron", tmp_path / "old/src/castiron")
    with open(package / "jit/compile.py", "a") as source:
        source.write(DOUBLE_THE_RESULTS)
    done, _, rows = run("compare.py", "--baseline old tiny_mlp")
    ours = rows["tiny_mlp", "castiron"]
    assert ours["error"] < 1e-5 and ours["baseline_error"] == pytest.approx(1)
    assert ours["over_baseline"] > 0 and ours["first_over_baseline"] > 0
    assert b"castiron over the baseline, in 1 workloads" in done.stdout


def test_paired_times_ignore_a_machine_that_drifts(script, monkeypatch):
    measure, turns = script("measure"), itertools.count()
    monkeypatch.setattr(measure, "turn", lambda run, device, calls: run() * (1 + (next(turns) + 1) // 2))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(monotonic=itertools.count(step=60).__next__))
    assert measure.paired(lambda: 3, lambda: 2, "cpu") == (27, 1.5)


def test_survey_goes_on_after_a_worker_crashes_in_its_turn(run):
    done, _, rows = run("survey.py", "--jobs 2 crashes_while_timed tiny_mlp")
    assert done.returncode == 1
    assert "failed" in rows["crashes_while_timed", "castiron"]
    assert rows["tiny_mlp", "castiron"]["error"] < 1e-5 and rows["tiny_mlp", "eager"]["time"] > 0


def test_survey_takes_no_first_call_from_a_warm_cache(run, tmp_path):
    cold, warm = (run("survey.py", f"--caches {tmp_path}/kept tiny_mlp")[2]["tiny_mlp", "castiron"] for _ in range(2))
    assert cold["first"] > 0 and "first" not in warm and warm["error"] < 1e-5


def test_survey_stops_at_its_deadline(run):
    done, _, rows = run("survey.py", "--jobs 1 --seconds 1 hangs tiny_mlp")
    assert done.returncode == 1
    assert [key for key, row in rows.items() if "unfinished" in row] == [
        ("hangs", "castiron"),
        ("tiny_mlp", "castiron"),
    ]
