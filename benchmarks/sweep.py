#!/usr/bin/env python3
"""Row-wise programs over many widths, beside Inductor: few rows and many, two dtypes, static and dynamic sizes.

    python sweep.py --device cuda --jobs 12 --json points.json
    python sweep.py --plot points.json sweep.png

Each figure is Inductor's time over castiron's: device time on a GPU, and call time on a CPU.
"""

import argparse
import fcntl
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import results
import torch
import torch.nn.functional as F
from contenders import runner
from measure import KEEP_FREED_MEMORY, alternate
from workloads import Job

WIDTHS = (3, 32, 197, 768, 2049, 8192, 32768, 50257, 131072)
FEW_ROWS = 8
TICKS = (0.5, 1, 2, 4, 8, 16, 32)
MANY_ELEMENTS = {"cpu": 1 << 22, "cuda": 1 << 26}


def softmax(x):
    return Job(lambda x: x.softmax(-1), (x,))


def layer_norm(x):
    return Job(lambda x, w: F.layer_norm(x, w.shape, w), (x, torch.randn_like(x[0])))


PROGRAMS = {program.__name__: program for program in (softmax, layer_norm)}


def call_seconds(runs: dict) -> dict:
    return alternate(runs, "cpu", rounds=7, round_seconds=0.01)


def device_seconds(points: list[dict], calls: int = 9) -> list[dict]:
    """One profile of all the points, since starting the profiler takes longer than they do. A fill ends each call."""
    mark = torch.empty(1, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for run in (run for runs in points for run in runs.values() for _ in range(calls)):
            run()
            mark.fill_(1)
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type.name == "CUDA" and not e.is_user_annotation]
    kernels.sort(key=lambda event: event.time_range.start)
    groups = itertools.groupby(kernels, lambda event: "FillFunctor" in event.name)
    times = iter([sum(event.device_time for event in group) / 1e6 for is_mark, group in groups if not is_mark])
    found = [{name: statistics.median([next(times) for _ in range(calls)]) for name in runs} for runs in points]
    assert next(times, None) is None
    return found


def measure_all(points: list[dict], device: str, lock_path: str) -> list[dict]:
    """Compiles every point beside the other workers, and then times them all alone."""
    import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)

    with open(lock_path, "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        compiled = [compile_point(point, device) for point in points]
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        times = device_seconds(compiled) if device == "cuda" else map(call_seconds, compiled)
        return [point | timed for point, timed in zip(points, times, strict=True)]


def compile_point(point: dict, device: str) -> dict:
    rows = FEW_ROWS if point["rows"] == "few" else MANY_ELEMENTS[device] // point["width"]
    x = torch.randn(rows, point["width"], device=device, dtype=getattr(torch, point["dtype"]))
    torch.compiler.config.cache_key_tag = json.dumps(point)  # or one compile would serve all the dynamic points
    job = PROGRAMS[point["program"]](x)
    runs = {name: runner(job, backend=name, dynamic=point["dynamic"]) for name in ("castiron", "inductor")}
    torch.testing.assert_close(runs["castiron"](), job.fn(*job.args), rtol=2e-2, atol=2e-2)
    runs["inductor"]()
    return runs


def series(points: list[dict]):
    """Each line of the plot: its settings, and the ratio at each width."""

    def settings(point):
        return point["program"], point["rows"], point["dtype"], "dynamic" if point["dynamic"] else "static"

    for key, line in itertools.groupby(sorted(points, key=lambda p: (settings(p), p["width"])), settings):
        yield key, {point["width"]: point["inductor"] / point["castiron"] for point in line}


def summary(points: list[dict]) -> dict:
    def ratio(point):
        return point["inductor"] / point["castiron"]

    lowest = min(points, key=ratio)
    sizes = "dynamic" if lowest["dynamic"] else "static"
    return {
        "static": statistics.geometric_mean(ratio(point) for point in points if not point["dynamic"]),
        "dynamic": statistics.geometric_mean(ratio(point) for point in points if point["dynamic"]),
        "lowest": ratio(lowest),
        "at": "{program} of {rows} {sizes} {dtype} rows of {width}".format(**lowest, sizes=sizes),
    }


def plot(points: list[dict], path: str) -> None:
    from matplotlib import pyplot

    panels = sorted({key[:2] for key, _ in series(points)})
    figure, axes = pyplot.subplots(len(panels) // 2, 2, figsize=(10, 1.6 * len(panels)), sharex=True, sharey=True)
    for (program, rows, dtype, sizes), ratios in series(points):
        axis = axes.flat[panels.index((program, rows))]
        style = {"linestyle": "--" if sizes == "dynamic" else "-", "color": f"C{int(dtype == 'float32')}"}
        axis.loglog(list(ratios), list(ratios.values()), marker=".", label=f"{dtype}, {sizes}", **style)
        axis.set(title=f"{program}, {rows} rows", yticks=TICKS, yticklabels=list(map(str, TICKS)))
        axis.minorticks_off()
        axis.axhline(1, color="grey", linewidth=0.5)
    figure.supxlabel("width")
    figure.supylabel("speed relative to Inductor")
    axes.flat[0].legend(fontsize="small")
    figure.tight_layout()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--programs", nargs="+", default=list(PROGRAMS), choices=list(PROGRAMS))
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--jobs", type=int, default=1, help="compile in this many processes")
    results.add_arguments(parser)
    parser.add_argument("--plot", nargs=2, metavar=("JSON", "PNG"), help="draw earlier results, and measure nothing")
    options = parser.parse_args()
    if options.plot:
        return plot(results.read(Path(options.plot[0]))["rows"][:-1], options.plot[1])
    choices = {
        "program": options.programs,
        "rows": ("few", "many"),
        "dtype": ("float32", "bfloat16"),
        "dynamic": (False, True),
        "width": options.widths,
    }
    points = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
    os.environ |= KEEP_FREED_MEMORY | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    with tempfile.NamedTemporaryFile() as lock:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            shares = (points[n :: options.jobs] for n in range(options.jobs))
            futures = [pool.submit(measure_all, share, options.device, lock.name) for share in shares]
            points = [point for future in futures for point in future.result()]
    print(" " * 36, *(f"{width:>7}" for width in sorted(options.widths)))
    for key, ratios in series(points):
        print(f"{' '.join(key):36}", *(f"{ratio:7.2f}" for ratio in ratios.values()))
    results.Results(options, options.device).add(*points, summary(points))
    return None


if __name__ == "__main__":
    main()
