"""Times the intersection of jagged lists as the rows grow tenfold, and measures the memory that one call takes.

python benchmarks/jagged_scaling.py [--device cuda] [--rows 1024 10240]
"""

import argparse
import itertools
import statistics
import time

import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from workloads import intersect_rows

import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)


def side(rows: int, width: int, device: str) -> tuple[torch.Tensor, torch.Tensor, int]:
    offsets = F.pad(torch.randint(width - 8, width + 1, (rows,)).cumsum(0), (1, 0)).int()
    return torch.randint(200, (int(offsets[-1]),)).to(device), offsets.to(device), width


def microseconds(fn, args, device: str) -> float:
    times = []
    for _ in range(11):
        start = time.perf_counter()
        fn(*args)
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def peak_bytes(fn, args, device: str) -> int:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        fn(*args)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        fn(*args)
    events = [event for event in profiled.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 10240])
    parser.add_argument("--dynamic", action="store_true", help="compile once for all sizes")
    settings = parser.parse_args()
    compiled = torch.compile(intersect_rows, backend="castiron", fullgraph=True, dynamic=settings.dynamic)
    print(f"{'rows':>8} {'eager us':>10} {'castiron us':>12} {'eager MB':>10} {'castiron MB':>12}")
    for rows in settings.rows:
        args = (*side(rows, 98, settings.device), *side(rows, 95, settings.device))
        torch.testing.assert_close(compiled(*args), intersect_rows(*args))
        times = [microseconds(fn, args, settings.device) for fn in (intersect_rows, compiled)]
        peaks = [peak_bytes(fn, args, settings.device) / 1e6 for fn in (intersect_rows, compiled)]
        print(f"{rows:8} {times[0]:10.0f} {times[1]:12.0f} {peaks[0]:10.1f} {peaks[1]:12.1f}")


if __name__ == "__main__":
    main()
