#!/usr/bin/env python3
"""Compare compilers on the workloads, side by side in one process. It is the way to take ratios on a CPU.

    python benchmarks/compare.py --device cpu --with castiron,inductor fusion bert_infer

Each workload gets its own process and empty caches. `trace` is the first call through Dynamo and
AOTAutograd alone, which no backend can avoid; `first` is the whole first call (cold only for the
first-named mode of each compiler, since its modes share a cache). Timed rounds alternate between
contenders and the median is kept, so the ratios hold on a noisy machine. On a GPU, `kernels` is the
time that the device itself was busy, and `copy_share` is by it. Far below the call's time, the host is the limit.
`error` is the largest relative L2 distance from eager, and `peak` the memory that a training step takes.

With --baseline, castiron's modes are compared with another commit's, and with no peer.
"""

import argparse
import faulthandler
import fcntl
import json
import os
import queue
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import baseline
import measure
import results
import selection
from contenders import applies, contender_runner, runner


def wait_until_alone(lock: int) -> None:
    fcntl.flock(lock, fcntl.LOCK_UN)
    fcntl.flock(lock, fcntl.LOCK_EX)


def compare(name: str, contenders: list[str], options: argparse.Namespace, scratch: Path, lock: int) -> list[dict]:
    device, cold = options.device, options.peer_cache is None
    job = selection.build(name, device, options.dynamic)
    if job is None:
        return []
    if options.baseline:
        sys.path.append(str(scratch.parent))
        rows = baseline.compare(job, contenders, device, scratch, lambda: wait_until_alone(lock))
        return [selection.label(name, key) | row for key, row in rows.items()]
    runs, rows = {"eager": runner(job)}, {"eager": {}}
    expected = measure.vectors(runs["eager"](), bool(job.wrt))
    if cold:
        runner(job, backend="aot_eager")()  # pays for imports and other one-time work
        rows["eager"]["trace"] = measure.seconds(runner(job, backend="aot_eager"), device)
    for contender in (contender for contender in contenders if applies(contender, job, device)):
        run, breaks = contender_runner(contender, job, (options.peer_cache or scratch) / "onnx"), measure.graph_breaks()
        try:
            first, error = measure.warm_up(run, device, expected, bool(job.wrt))
        except Exception as failure:
            rows[contender] = {"failed": " ".join(str(failure).split())[:200]}
            continue
        runs[contender] = run
        rows[contender] = {"error": error, "breaks": measure.graph_breaks() - breaks} | (
            {"first": first} if cold else {}
        )
    if not options.untimed:
        wait_until_alone(lock)
        for key, time in measure.alternate(runs, device).items():
            rows[key]["time"] = time
        rows["eager"]["copy_bandwidth"] = bandwidth = measure.copy_bandwidth(device)
        for key, run in runs.items():
            rows[key] |= {"kernels": measure.kernel_seconds(run)} if device == "cuda" else {}
            rows[key] |= {"peak": measure.peak_bytes(run, device)} if job.wrt else {}
            rows[key] |= measure.copy_share(job.least_bytes, rows[key], bandwidth)
    return [selection.label(name, key) | row for key, row in rows.items()]


def shares_of_cores(options: argparse.Namespace) -> queue.SimpleQueue:
    """The cores for each job. GPU jobs get their own, so both compilers have as many and no neighbour takes them."""
    cores, shares = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    each = len(cores) // options.jobs if options.device == "cuda" else 0
    for job in range(options.jobs):
        shares.put(cores[job * each : (job + 1) * each] or cores)
    return shares


def run_child(name: str, options: argparse.Namespace, scratch: Path, shares: queue.SimpleQueue) -> list[dict]:
    folder = scratch / name
    folder.mkdir()
    env = measure.caches_in(options.peer_cache or folder) | measure.KEEP_FREED_MEMORY
    env["CASTIRON_CACHE_DIR"] = str(folder / "CASTIRON")
    os.sched_setaffinity(0, cores := shares.get())  # of this thread, and so of its child
    with open(scratch / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)  # workloads may compile together, but none starts while another is timed
        command = [sys.executable, __file__, *sys.argv[1:], "--child", str(folder), str(lock.fileno())]
        child = subprocess.run(
            command, env=os.environ | env, stderr=subprocess.PIPE, text=True, pass_fds=[lock.fileno()]
        )
        fcntl.flock(lock, fcntl.LOCK_UN)  # a compiler's worker may still have the file open
    shares.put(cores)
    if (folder / "rows.json").exists():
        return json.loads((folder / "rows.json").read_text())
    _, timed_out, stack = child.stderr.partition("Timeout (")
    why = f"exit {child.returncode}\n" + (timed_out + stack[:1500] if timed_out else child.stderr[-1500:])
    print(f"{name}: {why}", file=sys.stderr, flush=True)
    return [selection.label(name, "castiron") | {"unfinished": why[:200]}]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    selection.add_arguments(parser, "cpu", "castiron,inductor")
    results.add_arguments(parser, resumable=True)
    parser.add_argument("--jobs", type=int, default=1, help="compile this many at once; disturbs `first` and tuners")
    parser.add_argument("--limit", type=int, default=900, help="give a workload up after this many seconds")
    parser.add_argument(
        "--peer-cache",
        type=lambda text: Path(text).resolve(),
        help="keep Inductor's cache and the ONNX files in this folder between runs; compile times aren't taken",
    )
    parser.add_argument("--untimed", action="store_true", help="only compile and check, as to fill that folder")
    parser.add_argument("--baseline", type=Path, help="compare with the castiron of this checkout instead")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    names, contenders = selection.chosen(parser, options)
    if options.baseline and not (options.baseline / "src/castiron").is_dir():
        parser.error(f"{options.baseline} has no src/castiron")
    if options.baseline and (options.untimed or not all(x.startswith("castiron") for x in contenders)):
        parser.error("--baseline times castiron's modes alone: name them, as in --with castiron, and drop --untimed")
    if options.child:
        faulthandler.dump_traceback_later(options.limit, exit=True)
        folder, lock = Path(options.child[0]), int(options.child[1])
        (folder / "rows.json").write_text(json.dumps(compare(folder.name, contenders, options, folder, lock)))
        return 0
    kept, shares = results.Results(options, options.device), shares_of_cores(options)
    done = {row["workload"] for row in kept.rows}

    def one(name: str) -> None:
        rows = run_child(name, options, Path(scratch), shares)
        kept.add(*rows)
        print("".join(f"{results.describe(row)}\n" for row in rows), flush=True)

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        if options.baseline:
            baseline.install(options.baseline, Path(scratch))
        list(pool.map(one, [name for name in names if name not in done]))
    if options.baseline:
        print(baseline.summary(kept.rows))
    return any("unfinished" in row for row in kept.rows)


if __name__ == "__main__":
    sys.exit(main())
