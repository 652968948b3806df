"""Another commit's castiron beside this one, for `compare.py --baseline`.

Both run in one process over the same tensors: between two processes, the same code differs by up to 5%.
"""

import compileall
import importlib
import os
import random
import statistics
from collections.abc import Callable
from pathlib import Path

import measure
from contenders import COMPILERS, runner
from workloads import Job

OURS, THEIRS = "castiron", "castiron_baseline"


def install(checkout: Path, folder: Path) -> None:
    """Copies the checkout's package under another name, as are its backend, operators, C symbols and variables."""

    def renamed(text: bytes) -> bytes:
        return text.replace(OURS.encode(), THEIRS.encode()).replace(OURS.upper().encode(), THEIRS.upper().encode())

    for path in (checkout / "src" / OURS).rglob("*"):
        if path.is_file() and path.suffix != ".pyc":
            copy = folder / str(path.relative_to(checkout / "src")).replace(OURS, THEIRS)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(renamed(path.read_bytes()))
    for package in (folder / THEIRS, Path(__file__).parents[1] / "src" / OURS):
        compileall.compile_dir(package, quiet=1)  # or one's first call would pay for it


def compare(job: Job, contenders: list[str], device: str, scratch: Path, alone: Callable[[], None]) -> dict[str, dict]:
    """A row for each contender, with its call and its first call over the baseline's. `alone` stops other workloads."""
    expected = measure.vectors(runner(job)(), bool(job.wrt))
    runner(job, backend="aot_eager")()  # pays for imports and other one-time work
    runs, rows = {}, {}
    for contender in contenders:
        first, errors = {}, {}
        for package in random.sample([OURS, THEIRS], 2):  # the second finds PyTorch's own caches warm
            for tool in (package.upper(), "TRITON"):
                os.environ[f"{tool}_CACHE_DIR"] = str(scratch / package / tool)
            importlib.import_module(f"{package}.jit.backend")
            runs[contender, package] = run = runner(job, **COMPILERS[contender] | {"backend": package})
            first[package], errors[package] = measure.warm_up(run, device, expected, bool(job.wrt))
        rows[contender] = {"first": first[OURS], "first_over_baseline": first[OURS] / first[THEIRS]}
        rows[contender] |= {"error": errors[OURS], "baseline_error": errors[THEIRS]}
    alone()
    for contender, row in rows.items():
        row["time"], row["over_baseline"] = measure.paired(runs[contender, OURS], runs[contender, THEIRS], device)
    return rows


def summary(rows: list[dict]) -> str:
    lines = []
    for contender in dict.fromkeys(row["contender"] for row in rows if "over_baseline" in row):
        own = [row for row in rows if row["contender"] == contender and "over_baseline" in row]
        worst = max(own, key=lambda row: row["over_baseline"])
        call, first = (
            statistics.geometric_mean(x[key] for x in own) for key in ("over_baseline", "first_over_baseline")
        )
        lines.append(
            f"{contender} over the baseline, in {len(own)} workloads: a call {call:.3f}, "
            f"at worst {worst['over_baseline']:.3f} ({worst['workload']}); the first call {first:.2f}"
        )
    return "\n".join(lines)
