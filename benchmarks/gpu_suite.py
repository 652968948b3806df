#!/usr/bin/env python3
"""Runs the GPU tests and takes the GPU figures of the docs, one stage at a time, so that each has the GPU to itself.

    python benchmarks/gpu_suite.py results first           # a batch; the others are second and third
    python benchmarks/gpu_suite.py results tests sweep     # or any stages

A stage that fails or passes its limit doesn't stop the others. The limits suit 16 cores, and fit a batch into nine
minutes. The folder gets summary.txt, with a line for each stage, log.txt, with all that they print, and the figures as
JSON. It needs the packages of the `test` extra, but castiron needn't be installed.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GRACE = 8  # seconds in which a stage that is interrupted may print what it has found


@dataclass(frozen=True)
class Stage:
    batch: str
    seconds: int
    command: str  # Python's arguments; {jobs} is the number of processes, and {name} the stage's
    cores: int = 0  # for each process, or 0 if there is only one


SCRIPT = "benchmarks/{}.py --json {{out}}/{{name}}.json"
COMPARE = SCRIPT.format("compare") + " --device {device} --jobs {jobs} --with"
WORKERS = "--device {device} --workers {jobs}"
STAGES = {
    "tests": Stage("first", 160, "-m pytest -q -m gpu -n {jobs} --dist worksteal --tb=short -rfEs --durations 5", 2),
    "fuzz": Stage("first", 110, f"-m tools.fuzz {WORKERS} --programs 500 --seconds 85 --reduce 5", 1),
    "operators": Stage("first", 130, f"-m tools.operators {WORKERS} --seconds 90 --results {{out}}/operators.json", 1),
    "export": Stage("first", 50, SCRIPT.format("gpu_export") + " --device {device}"),
    "small": Stage("second", 100, f"{COMPARE} castiron,inductor fusion gemm tiny_mlp", 2),
    "jagged": Stage("second", 40, f"{COMPARE} castiron jagged"),  # Inductor takes minutes to compile it
    "sweep": Stage("second", 70, SCRIPT.format("sweep") + " --device {device} --jobs {jobs}", 1),
    "models": Stage("second", 150, f"{COMPARE} castiron-graphs,inductor-graphs models", 4),
    "tuned": Stage("second", 160, f"{COMPARE} castiron-tuned,inductor-tuned gemm", 3),
    "memory": Stage("third", 100, f"{COMPARE} castiron,inductor gpt2_train"),
    "experts": Stage("third", 80, SCRIPT.format("experts") + " --device {device} --tokens 1,2,4,8,16,4096"),
    "gpt_oss": Stage("third", 200, SCRIPT.format("gpt_oss") + " --device {device} --with castiron,inductor-grouped"),
    "serving": Stage("third", 50, SCRIPT.format("serving") + " --device {device} --with castiron"),
    "costs": Stage("third", 60, "benchmarks/fit_matmul.py measure {out}/products.json --left-out"),
    "attention": Stage("third", 90, SCRIPT.format("attention")),
}


def run(name: str, stage: Stage, seconds: float, out: Path, device: str) -> str:
    """Appends what the stage prints to the log, and says how it ended. None of its processes is left."""
    cores = len(os.sched_getaffinity(0))
    share = min(stage.cores or cores, cores)
    words = [word.format(name=name, out=out, device=device, jobs=cores // share) for word in stage.command.split()]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "OMP_WAIT_POLICY": "PASSIVE",
        "OMP_NUM_THREADS": str(share),
    }
    with open(out / "log.txt", "a") as log:
        print("\n$ python", *words, file=log, flush=True)
        child = subprocess.Popen([sys.executable, *words], cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0)
    try:
        return f"failed with exit code {child.returncode}" if child.wait(seconds) else "finished"
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE)
        return "stopped at its limit"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def run_all(stages: dict[str, Stage], out: Path, device: str, seconds: float, patience: float = 1) -> bool:
    """Whether every stage finished with no error."""
    deadline, finished = time.monotonic() + seconds, True
    for name, stage in stages.items():
        start = time.monotonic()
        limit = min(stage.seconds * patience, deadline - GRACE - start)
        outcome = (
            run(name, stage, limit, out, device) if limit >= min(stage.seconds / 4, 20) else "not started: no time left"
        )
        finished &= outcome == "finished"
        line = f"{name}: {outcome}, {time.monotonic() - start:.0f} s"
        with open(out / "summary.txt", "a") as summary:
            print(line, file=summary)
        print(line, flush=True)
    return finished


def main() -> int:
    batches = dict.fromkeys(stage.batch for stage in STAGES.values())
    listing = "\n".join(f"{batch}: {' '.join(x for x in STAGES if STAGES[x].batch == batch)}" for batch in batches)
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder for the results")
    parser.add_argument("names", nargs="+", choices=[*batches, *STAGES], metavar="name", help="batches or stages")
    parser.add_argument("--seconds", type=float, default=530, help="for all of them together (default: 530)")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the limit of each stage")
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"], help="cpu is for trying the script out")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    chosen = {name: stage for given in options.names for name, stage in STAGES.items() if given in (name, stage.batch)}
    return not run_all(chosen, options.out.resolve(), options.device, options.seconds, options.patience)


if __name__ == "__main__":
    sys.exit(main())
