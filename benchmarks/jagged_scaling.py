"""Times the intersection of jagged lists as the rows grow tenfold, and measures the memory that one call takes.

python benchmarks/jagged_scaling.py [--device cuda] [--rows 1024 10240]
"""

import argparse
import functools

import measure
import results
import torch
from workloads import intersect_rows, jagged_ids

import castiron.jit.backend  # noqa: F401  (registers the backend in a checkout that isn't installed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, nargs="+", default=[1024, 10240])
    parser.add_argument("--dynamic", action="store_true", help="compile once for all sizes")
    results.add_arguments(parser)
    settings = parser.parse_args()
    kept = results.Results(settings, settings.device)
    compiled = torch.compile(intersect_rows, backend="castiron", fullgraph=True, dynamic=settings.dynamic)
    print(f"{'rows':>8} {'eager us':>10} {'castiron us':>12} {'eager MB':>10} {'castiron MB':>12}")
    for rows in settings.rows:
        args = (*jagged_ids(rows, 98, settings.device), *jagged_ids(rows, 95, settings.device))
        torch.testing.assert_close(compiled(*args), intersect_rows(*args))
        runs = {"eager": functools.partial(intersect_rows, *args), "castiron": functools.partial(compiled, *args)}
        times = measure.alternate(runs, settings.device)
        peaks = {name: measure.peak_bytes(run, settings.device) for name, run in runs.items()}
        print(f"{rows:8}", *(f"{x * 1e6:11.0f}" for x in times.values()), *(f"{x / 1e6:11.1f}" for x in peaks.values()))
        growth = times["castiron"] / (kept.rows[0]["times"] if kept.rows else times)["castiron"]
        kept.add({"rows": rows, "times": times, "growth": growth, "peaks": peaks})


if __name__ == "__main__":
    main()
