#!/usr/bin/env python3
"""Compare torch.compile backends on the workloads, side by side in one run.

    python compare.py --device cpu --with castiron,inductor fusion bert_infer

Each workload gets its own process and empty caches. `trace` is the first call through Dynamo and
AOTAutograd alone, which no backend can avoid; `first` is the whole first call (cold only for the
first-named mode of each compiler, since its modes share a cache). Timed rounds alternate between
contenders and the median is kept, so the ratios hold on a noisy machine. On a GPU, `kernels` is the
time that the device itself was busy, and GB/s is by it. Far below the call's time, the host is the limit.
`error` is the largest relative L2 distance from eager, and `peak` the memory that a training step takes.
"""

import argparse
import faulthandler
import fcntl
import functools
import itertools
import json
import os
import queue
import statistics
import subprocess
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor

import torch
from workloads import WORKLOADS, Job

CONTENDERS = {
    "castiron": {"backend": "castiron"},
    "castiron-graphs": {"backend": "castiron", "mode": "reduce-overhead"},
    "castiron-tuned": {"backend": "castiron", "mode": "max-autotune-no-cudagraphs"},
    "castiron-max": {"backend": "castiron", "mode": "max-autotune"},
    "inductor": {},
    "inductor-graphs": {"mode": "reduce-overhead"},
    "inductor-tuned": {"mode": "max-autotune-no-cudagraphs"},
    "inductor-max": {"mode": "max-autotune"},
    "inductor-frozen": {"options": {"cpp_wrapper": True, "max_autotune": True}},  # with config.freezing
    "castiron-frozen": {"backend": "castiron", "options": {"freeze": True}},
    "onnxruntime": {},  # CPU inference that mutates nothing; needs onnxruntime and onnxscript
}
# Without these, glibc maps every large tensor afresh, and the CPU figures measure page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def runner(job: Job, **settings):
    fn = job.fn
    if settings:  # a copy of the code object keeps each contender's Dynamo cache apart
        fn = types.FunctionType(fn.__code__.replace(), fn.__globals__, closure=fn.__closure__)
        fn = torch.compile(fn, **settings)

    def run():
        with torch.set_grad_enabled(bool(job.wrt)):
            out = fn(*job.args)
        return (out, *torch.autograd.grad(out, job.wrt)) if job.wrt else out

    return run


def onnxruntime_runner(job: Job):
    class Program(torch.nn.Module):
        def forward(self, *args):
            return job.fn(*args)

    @functools.cache
    def session():
        import onnxruntime

        with torch.no_grad():
            model = torch.onnx.export(Program().eval(), job.args, dynamo=True, verbose=False).model_proto
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        built = onnxruntime.InferenceSession(model.SerializeToString(), options)
        return built, {slot.name: arg.numpy() for slot, arg in zip(built.get_inputs(), job.args, strict=True)}

    return lambda: tuple(map(torch.from_numpy, session()[0].run(None, session()[1])))


def kernel_seconds(run, calls: int = 5) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(run, "cuda", calls)
    busy = [e for e in profile.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]
    return sum(e.device_time for e in busy) / calls / 1e6


def peak_bytes(run, device: str) -> int:
    """The most memory that a call holds at once, beyond what was held before it."""
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate((e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())), initial=0))


def seconds(run, device: str, calls: int = 1) -> float:
    sync = torch.cuda.synchronize if device == "cuda" else lambda: None
    sync()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    sync()
    return (time.perf_counter() - start) / calls


def copy_bandwidth(device: str) -> float:
    """Bytes read and written a second by a copy too large for any cache."""
    source = torch.ones(2**28 if device == "cuda" else 2**25, device=device)
    target = source.clone()
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), device, 5) for _ in range(3))


def parts(job: Job, out) -> list[torch.Tensor]:
    """Each output, or the loss and all the gradients as one vector."""
    flat = [t.detach().double().flatten() for t in (out if isinstance(out, tuple) else (out,))]
    return [flat[0], torch.cat(flat[1:])] if job.wrt else flat


def measure(name: str, device: str, contenders: list[str], lock) -> dict:
    fcntl.flock(lock, fcntl.LOCK_SH)  # workloads may compile together
    import torch._inductor.config as inductor_config

    import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)

    torch._dynamo.config.capture_scalar_outputs = True
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch.manual_seed(0)
    job = WORKLOADS[name][1](device)
    if job is None:
        return {}
    runs = {"eager": runner(job)}
    expected = parts(job, runs["eager"]())
    runner(job, backend="aot_eager", fullgraph=True)()  # pays for imports and other one-time work
    trace = seconds(runner(job, backend="aot_eager", fullgraph=True), device)
    rows: dict[str, dict] = {"eager": {}}
    for contender in contenders:
        settings = CONTENDERS[contender]
        run = onnxruntime_runner(job) if contender == "onnxruntime" else runner(job, fullgraph=True, **settings)
        try:
            with inductor_config.patch(freezing=contender == "inductor-frozen" and not job.wrt):
                first = seconds(run, device)
                seconds(run, device, 3)
            errors = [(got - want).norm() / want.norm() for got, want in zip(parts(job, run()), expected, strict=True)]
            error = float(torch.stack(errors).max())
        except Exception as failure:
            rows[contender] = {"failed": " ".join(str(failure).split())[:200]}
            continue
        runs[contender], rows[contender] = run, {"first": first, "error": error}
    fcntl.flock(lock, fcntl.LOCK_UN)
    fcntl.flock(lock, fcntl.LOCK_EX)  # but each is timed alone
    calls = {key: max(2, int(0.05 / seconds(run, device, 2))) for key, run in runs.items()}
    rounds = [{key: seconds(run, device, calls[key]) for key, run in runs.items()} for _ in range(9)]
    for key in runs:
        rows[key]["time"] = statistics.median(timed[key] for timed in rounds)
    for key, run in runs.items() if device == "cuda" else ():
        rows[key]["kernels"] = kernel_seconds(run)
    for key, run in runs.items() if job.wrt else ():
        rows[key]["peak"] = peak_bytes(run, device)
    result = {"workload": name, "device": device, "trace": trace, "least_bytes": job.least_bytes, "rows": rows}
    return result | {"copy_bandwidth": copy_bandwidth(device)}


def show(result: dict) -> None:
    limits = f"trace {result['trace']:.1f} s, copy {result['copy_bandwidth'] / 1e9:.0f} GB/s"
    print(f"{result['workload']} ({result['device']}), {limits}")
    for key, row in result["rows"].items():
        if "failed" in row:
            print(f"  {key:16} failed: {row['failed']}")
            continue
        line = f"  {key:16}{row['time'] * 1e6:11.1f} us {result['rows']['eager']['time'] / row['time']:6.2f}x"
        if result["least_bytes"]:
            line += f" {result['least_bytes'] / (row.get('kernels') or row['time']) / 1e9:6.0f} GB/s"
        if "kernels" in row:
            line += f"  kernels {row['kernels'] * 1e6:9.1f} us"
        if "peak" in row:
            line += f"  peak {row['peak'] / 1e6:6.0f} MB"
        if "first" in row:
            line += f"  first {row['first']:5.1f} s  error {row['error']:.0e}"
        print(line, flush=True)


def shares_of_cores(options: argparse.Namespace) -> queue.SimpleQueue:
    """The cores for each job. GPU jobs get their own, so both compilers have as many and no neighbour takes them."""
    cores, shares = sorted(os.sched_getaffinity(0)), queue.SimpleQueue()
    each = len(cores) // options.jobs if options.device == "cuda" else 0
    for job in range(options.jobs):
        shares.put(cores[job * each : (job + 1) * each] or cores)
    return shares


def run_child(name: str, options: argparse.Namespace, scratch: str, shares: queue.SimpleQueue) -> None:
    env = {f"{tool}_CACHE_DIR": f"{scratch}/{name}/{tool}" for tool in ("CASTIRON", "TORCHINDUCTOR", "TRITON")}
    command = [sys.executable, __file__, name, "--child", f"{scratch}/lock", "--device", options.device]
    command += ["--with", options.contenders, "--limit", str(options.limit)]
    command += ["--json", options.json] if options.json else []
    os.sched_setaffinity(0, cores := shares.get())  # of this thread, and so of its child
    child = subprocess.run(command, env=os.environ | env | KEEP_FREED_MEMORY, stderr=subprocess.PIPE, text=True)
    shares.put(cores)
    if child.returncode:
        _, timed_out, stack = child.stderr.partition("Timeout (")
        why = timed_out + stack[:1500] if timed_out else child.stderr[-1500:]
        print(f"{name}: exit {child.returncode}\n{why}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="workloads or groups (fusion, jagged, gemm, models); default: all")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--with", dest="contenders", default="castiron,inductor", help=", ".join(CONTENDERS))
    parser.add_argument("--jobs", type=int, default=1, help="compile this many at once; disturbs `first` and tuners")
    parser.add_argument("--limit", type=int, default=900, help="give a workload up after this many seconds")
    parser.add_argument("--json", help="append one line a workload to this file")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        faulthandler.dump_traceback_later(options.limit, exit=True)
        with open(options.child, "a") as lock:
            result = measure(options.names[0], options.device, options.contenders.replace(",", " ").split(), lock)
            if result:
                show(result)
            if result and options.json:
                with open(options.json, "a") as out:
                    print(json.dumps(result), file=out)
        return
    known = set(WORKLOADS) | {group for group, _ in WORKLOADS.values()}
    if unknown := set(options.names) - known:
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {', '.join(sorted(known))}")
    chosen = [name for name, (group, _) in WORKLOADS.items() if {name, group} & set(options.names or known)]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        shares = shares_of_cores(options)
        list(pool.map(lambda name: run_child(name, options, scratch, shares), chosen))


if __name__ == "__main__":
    main()
