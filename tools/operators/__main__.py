"""Runs PyTorch's operator samples through castiron and compares with eager. Exits 1 if any is wrong or crashes.

python -m tools.operators                          everything, on every core
python -m tools.operators --device cuda --share 0.5
python -m tools.operators --interpret 'max*' sum   only the front end: no Dynamo and no C compiler
"""

import argparse
import json
import os
import queue
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from . import table
from .workers import Worker, catalogue, run_operator


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("operators", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="operators, or patterns such as 'nn.functional.*'; default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--dtypes",
        default="float32,bfloat16,int64,bool,mixed,writes,errors",
        type=lambda text: text.split(","),
        help="'mixed' gives one tensor another dtype, 'writes' the result, and 'errors' are calls that eager refuses",
    )
    parser.add_argument("--seed", default=0, type=int, help="picks the operators, the samples and how each is run")
    parser.add_argument("--share", default=1.0, type=float, help="run only this fraction of the operators")
    parser.add_argument("--seconds", default=float("inf"), type=float, help="start no operator after this long")
    parser.add_argument("--workers", default=len(os.sched_getaffinity(0)), type=int)
    parser.add_argument("--interpret", action="store_true", help="run each Graph in its interpreter")
    parser.add_argument("--emulate", action="store_true", help="compile for a GPU, and run the PTX on the emulator")
    parser.add_argument("--results", type=Path, help="a JSON file of verdicts; what it says is right is not run again")
    parser.add_argument("--page", type=Path, help="write the table of operators here")
    return parser.parse_intermixed_args()


def _faults(result: dict) -> list[dict]:
    return [case for case in result["cases"] if case["verdict"] in ("wrong", "crash")]


def _gist(detail: str) -> str:
    lines = detail.strip().splitlines()
    return next((line for line in reversed(lines) if "Error: " in line), lines[-1])[:250]


def main() -> int:
    options, start = _parse(), time.monotonic()
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    workers = [Worker() for _ in range(options.workers)]
    with ThreadPoolExecutor(len(workers)) as threads:
        families, version = list(threads.map(lambda worker: worker.call(catalogue), workers))[0]
    names = [name for name in families if any(fnmatchcase(name, pattern) for pattern in options.names or "*")]
    if not names:
        print(f"no operator matches {' '.join(options.names)}", file=sys.stderr)
        return 2
    results: table.Results = (
        json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    )
    pending, saving = queue.SimpleQueue(), threading.Lock()
    chosen = random.Random(options.seed).sample(names, max(round(options.share * len(names)), 1))
    for name in sorted(chosen, key=lambda name: families[name] != "general"):  # the others are mostly fallbacks
        if name not in results or _faults(results[name]) or options.names:
            pending.put(name)

    def work(worker: Worker) -> None:
        while time.monotonic() - start < options.seconds:
            try:
                name = pending.get_nowait()
                cases = worker.call(run_operator, name, options)
                if any("ends the process" in case for case in cases):
                    worker.close()
            except queue.Empty:
                return
            except Exception as error:
                cases = [{"case": "any", "verdict": "crash", "detail": repr(error), "fallbacks": []}]
            with saving:
                results[name] = {"family": families[name], "cases": cases}
                if options.results:  # at once, so that a run that is cut short can go on
                    options.results.with_suffix(".new").write_text(json.dumps(results))
                    options.results.with_suffix(".new").replace(options.results)
            for case in _faults(results[name]):
                print(f"{case['verdict']}: {name} {case['case']}: {_gist(case['detail'])}", flush=True)

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(work, workers))
        list(threads.map(Worker.close, workers))
    print(f"{len(results)} operators. {table.summary(results)}")
    if options.page:
        flags = ["--interpret"] * options.interpret + ["--emulate"] * options.emulate
        flags += [f"--device {options.device}", f"--seed {options.seed}"]
        options.page.write_text(
            table.page(
                results, len(families), f"python -m tools.operators {' '.join(flags)} --page {options.page}", version
            )
        )
    return int(any(map(_faults, results.values())))


if __name__ == "__main__":
    sys.exit(main())
