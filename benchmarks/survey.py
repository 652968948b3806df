#!/usr/bin/env python3
"""Time many workloads on one GPU in a few minutes, with each one's costliest kernels.

    python benchmarks/survey.py --with castiron-graphs,inductor-graphs --seconds 300 --json zoo.json zoo_infer zoo_train

Each workload and contender gets a process, a core and empty caches. While one is timed the other workers are paused,
since sharing the GPU can quadruple a time, and for that reason `first` is in CPU seconds. A time is the best of five
rounds. A contender that fails with CUDA graphs is tried again without them, and both rows are kept.
"""

import argparse
import contextlib
import json
import os
import queue
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import measure
import results
import selection
import torch
from contenders import applies, contender_runner, runner
from workloads import WORKLOADS

# What a worker says to the survey, on lines of its standard output.
READY, TIMED, ROWS = "survey: ready", "survey: timed", "survey: rows "
SAMPLE = 2**18  # numbers of each result that are compared, since the workers share the GPU's memory


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Waits until the survey has paused the other workers."""
    print(f"\n{READY}", flush=True)
    input()
    yield
    print(f"\n{TIMED}", flush=True)


def time_one(name: str, contender: str, options: argparse.Namespace, folder: Path) -> list[dict]:
    """In a worker: the contender's row, and eager's."""
    device, gpu = options.device, options.device == "cuda"
    job = selection.build(name, device, options.dynamic)
    if job is None or not applies(contender, job, device):
        return []
    eager, run = runner(job), contender_runner(contender, job, folder)
    expected = measure.vectors(eager(), bool(job.wrt), SAMPLE)
    by_kernels = WORKLOADS[name][0] in ("fusion", "gemm")  # these are compared by their kernels' time
    if profiles := gpu and (by_kernels or options.top):
        measure.gpu_profile(lambda: torch.ones(1, device=device), 1)  # the first profile is slow
    if gpu:
        time.sleep(0.5)  # autograd's thread can still hold eager's gradients
        torch._C._cuda_clearCublasWorkspaces()  # or they keep the segments of eager's largest tensors reserved
        torch.cuda.empty_cache()
    before = sum(os.times()[:4])
    measure.seconds(run, device)
    row = {"first": sum(os.times()[:4]) - before, "breaks": measure.graph_breaks()}
    for _ in range(4):  # with the first call, five steps
        measure.seconds(run, device)
    row["error"] = measure.error(measure.vectors(run(), bool(job.wrt), SAMPLE), expected)
    with alone():
        measure.seconds(run, device, 2)
        calls = max(2, int(0.01 / measure.seconds(run, device)))
        rounds = [measure.seconds(run, device, calls) for _ in range(5)]
        row |= {"time": min(rounds), "median": statistics.median(rounds)}
        row |= {"reserved": torch.cuda.memory_reserved()} if gpu else {}
        profile = measure.gpu_profile(run, 2) if profiles else None
        eager_row = {"time": min(measure.seconds(eager, device) for _ in range(4))}
        if gpu and by_kernels:
            eager_row["kernels"] = measure.kernel_seconds(eager, 2)
        bandwidth = measure.copy_bandwidth(device) if job.least_bytes else 0
        torch.cuda.empty_cache()
    if profile:
        kernels = measure.kernels(profile, 2)
        row |= {"kernels": sum(x[1] for x in kernels), "launches": sum(x[2] for x in kernels)}
        row |= {"top": [(kernel[:110], *rest) for kernel, *rest in kernels[: options.top]]} if options.top else {}
    row |= measure.copy_share(job.least_bytes, row, bandwidth)
    return [selection.label(name, contender) | row, selection.label(name, "eager") | eager_row]


class Workers:
    """The running workers. Each leads a process group, so a signal reaches its compilers too."""

    def __init__(self) -> None:
        self.running: set[subprocess.Popen] = set()
        self.turn = threading.Lock()  # held while one is timed, and to start one
        self.stopped = False

    def signal_all(self, number: int, but: subprocess.Popen | None = None) -> None:
        for worker in self.running.copy() - {but}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, number)

    def stop(self) -> None:
        self.stopped = True
        self.signal_all(signal.SIGKILL)

    def run(self, command: list[str], env: dict[str, str], log) -> list[dict] | None:
        """The worker's rows, or None if it ended without any."""
        with self.turn:
            if self.stopped:
                return None
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            worker = subprocess.Popen(command, env=env, text=True, errors="replace", process_group=0, **pipes)
            self.running.add(worker)
        if self.stopped:  # in the instant that it took to start
            self.stop()
        try:
            for line in worker.stdout:
                if line.strip() == READY:
                    self.give_turn(worker)
                elif line.startswith(ROWS):
                    return json.loads(line.removeprefix(ROWS))
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
            self.running.discard(worker)
            worker.wait()

    def give_turn(self, worker: subprocess.Popen) -> None:
        """The others go on even if this one crashes."""
        with self.turn, contextlib.suppress(BrokenPipeError):
            self.signal_all(signal.SIGSTOP, but=worker)
            try:
                time.sleep(0.3)  # for the work that they have queued
                os.write(worker.stdin.fileno(), b"\n")
                any(line.strip() == TIMED for line in worker.stdout)
            finally:
                self.signal_all(signal.SIGCONT)


def attempt(name: str, contender: str, core: int, options: argparse.Namespace, workers: Workers) -> list[dict]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile("w+") as log:
        caches = (options.caches or Path(folder)) / f"{name}-{contender.partition('-')[0]}"
        is_cold = not caches.exists()
        env = os.environ | measure.caches_in(caches) | measure.KEEP_FREED_MEMORY
        env |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": str(options.threads or 1)}
        pinned = [] if options.threads else ["taskset", "-c", str(core)]
        command = [*pinned, sys.executable, __file__, *sys.argv[1:], "--worker", name, contender, folder]
        rows = workers.run(command, env, log)
        log.seek(0)
        said = log.read()
    if rows is None and workers.stopped:
        return [selection.label(name, contender) | {"unfinished": "the survey ran out of time"}]
    if rows is None:
        print(f"{name} under {contender}:\n{said[-3000:]}", file=sys.stderr, flush=True)
        cause = "unfinished" if "out of memory" in said else "failed"  # the other workers may have taken it
        errors = [line for line in said.splitlines() if "Error" in line] or [said[-200:] or "it crashed"]
        return [selection.label(name, contender) | {cause: " ".join(errors[-1].split())[:200]}]
    if warnings := [line[:300] for line in said.splitlines() if "castiron" in line and "Warning" in line]:
        print(f"{name} under {contender}:", *warnings[:5], sep="\n  ", file=sys.stderr, flush=True)
    return [{key: value for key, value in row.items() if is_cold or key != "first"} for row in rows]


def survey(pairs: list[tuple[str, str]], options: argparse.Namespace, kept: results.Results) -> None:
    cores, workers = queue.SimpleQueue(), Workers()
    for core in sorted(os.sched_getaffinity(0))[: options.jobs]:
        cores.put(core)

    def one(name: str, contender: str, last_try: bool) -> bool:
        """Whether that is done with."""
        rows = attempt(name, contender, core := cores.get(), options, workers)
        if rows and "failed" in rows[0] and contender.endswith("-graphs"):
            rows += attempt(name, contender.removesuffix("-graphs"), core, options, workers)
        cores.put(core)
        if not last_try and any("unfinished" in row for row in rows):
            return False
        kept.add(*rows)
        print("".join(f"{results.describe(row)}\n" for row in rows), end="", flush=True)
        return True

    deadline = threading.Timer(options.seconds, workers.stop)
    deadline.start()
    with ThreadPoolExecutor(cores.qsize()) as pool:
        try:
            tries = {pair: pool.submit(one, *pair, False) for pair in pairs}
            for again in [pool.submit(one, *pair, True) for pair, done in tries.items() if not done.result()]:
                again.result()
        finally:
            deadline.cancel()
            workers.stop()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    selection.add_arguments(parser, "cuda", "castiron-graphs,inductor-graphs")
    results.add_arguments(parser, resumable=True)
    parser.add_argument("--seconds", type=float, default=3600, help="stop then, and keep what has been measured")
    parser.add_argument("--jobs", type=int, default=16, help="the most workers at once")
    parser.add_argument("--threads", type=int, help="give each worker so many, and no core of its own, as on a CPU")
    parser.add_argument(
        "--caches",
        type=lambda text: Path(text).resolve(),
        help="keep the compilers' caches in this folder between runs; `first` is taken only where they start empty",
    )
    parser.add_argument("--top", type=int, default=0, help="keep so many of the costliest kernels in each row")
    parser.add_argument("--worker", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names, contenders = selection.chosen(parser, options)
    if options.worker:
        name, contender, folder = options.worker
        print(f"\n{ROWS}{json.dumps(time_one(name, contender, options, Path(folder)))}", flush=True)
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no worker is left paused
    kept = results.Results(options, options.device)
    done = {(row["workload"], row["contender"]) for row in kept.rows}
    survey([(name, x) for name in names for x in contenders if (name, x) not in done], options, kept)
    return any("time" not in row for row in kept.rows)


if __name__ == "__main__":
    sys.exit(main())
