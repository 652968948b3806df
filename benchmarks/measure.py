"""What is measured of a function that runs a workload: time, kernels, memory and error."""

import itertools
import math
import os
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch

# Without these, glibc maps every large tensor afresh, and the CPU figures measure page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def restart_keeping_freed_memory() -> None:
    """glibc reads those settings as a process starts."""
    if not KEEP_FREED_MEMORY.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_FREED_MEMORY)


def caches_in(folder) -> dict[str, str]:
    """The environment that puts every compiler's cache in this folder."""
    return {f"{tool}_CACHE_DIR": f"{folder}/{tool}" for tool in ("CASTIRON", "TORCHINDUCTOR", "TRITON")}


def seconds(run: Callable, device: str, calls: int = 1) -> float:
    sync = torch.cuda.synchronize if device == "cuda" else lambda: None
    sync()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    sync()
    return (time.perf_counter() - start) / calls


def turn(run: Callable, device: str, calls: int) -> float:
    run()  # contenders share weights, and `freeze` packs them again after a peer has taken a writable pointer to one
    return seconds(run, device, calls)


def alternate(runs: dict[str, Callable], device: str, rounds: int = 9, round_seconds: float = 0.1) -> dict[str, float]:
    """The median time of each, over rounds that take turns, so that a noisy machine slows them alike."""
    calls = {key: math.ceil(round_seconds / turn(run, device, 2)) for key, run in runs.items()}
    timed = [{key: turn(run, device, calls[key]) for key, run in runs.items()} for _ in range(rounds)]
    return {key: statistics.median(times[key] for times in timed) for key in runs}


def paired(run: Callable, other: Callable, device: str) -> tuple[float, float]:
    """The median time of `run`, and the median of its ratios to `other`, over short pairs of turns in random order."""
    calls, pairs = math.ceil(0.01 / turn(run, device, 2)), []
    deadline = time.monotonic() + 2
    while len(pairs) < 15 or time.monotonic() < deadline:
        times = {each: turn(each, device, calls) for each in random.sample([run, other], 2)}
        pairs.append((times[run], times[run] / times[other]))
    return statistics.median(took for took, _ in pairs), statistics.median(ratio for _, ratio in pairs)


def gpu_profile(run: Callable, calls: int) -> torch.profiler.profile:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(run, "cuda", calls)
    return profile


def kernels(profile: torch.profiler.profile, calls: int) -> list[tuple[str, float, float]]:
    """The name, seconds and launches of each kernel in one call, costliest first."""
    busy, launches = Counter(), Counter()
    for event in profile.events():
        if event.device_type.name == "CUDA" and not event.is_user_annotation:
            busy[event.name] += event.device_time / calls / 1e6
            launches[event.name] += 1 / calls
    return [(name, spent, launches[name]) for name, spent in busy.most_common()]


def kernel_seconds(run: Callable, calls: int = 5) -> float:
    return sum(spent for _, spent, _ in kernels(gpu_profile(run, calls), calls))


def peak_bytes(run: Callable, device: str) -> int:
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


def copy_bandwidth(device: str) -> float:
    """Bytes read and written a second by a copy too large for any cache."""
    source = torch.ones(2**28 if device == "cuda" else 2**25, device=device)
    target = source.clone()
    return 2 * source.nbytes / min(seconds(lambda: target.copy_(source), device, 5) for _ in range(3))


def copy_share(least_bytes: int, row: dict, bandwidth: float) -> dict:
    """The rate at which the row's contender moves the bytes that any must, over a copy's."""
    return {"copy_share": least_bytes / row.get("kernels", row["time"]) / bandwidth} if least_bytes else {}


def vectors(out, training: bool, sample: int | None = None) -> list[torch.Tensor]:
    """Each output, or the loss and all the gradients as one vector. `sample` keeps about so many numbers of each."""
    flat = [t.detach().flatten() for t in (out if isinstance(out, tuple) else (out,))]
    flat = [t[:: (len(t) // sample | 1) if sample else 1].double() for t in flat]
    return [flat[0], torch.cat(flat[1:])] if training else flat


def error(got: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative L2 distance, and NaN if any is."""
    return float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)]).max())


def warm_up(run: Callable, device: str, expected: list[torch.Tensor], training: bool) -> tuple[float, float]:
    """The seconds of the first call, and the error of a call once it is warm."""
    first = seconds(run, device)
    seconds(run, device, 3 if device == "cuda" else 1)  # CUDA graphs are recorded on a later call
    return first, error(vectors(run(), training), expected)


def graph_breaks() -> int:
    return sum(torch._dynamo.utils.counters["graph_break"].values())
