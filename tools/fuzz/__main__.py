"""Runs random programs through castiron and prints a small reproducer for each that differs from eager."""

import argparse
import collections
import contextlib
import math
import os
import subprocess
import sys
import tempfile

from .workers import run, summary

parser = argparse.ArgumentParser(prog="python -m tools.fuzz", description=__doc__)
parser.add_argument("--programs", type=int, default=1000)
parser.add_argument("--seed", type=int, default=0, help="of the first program; the others count on from it")
parser.add_argument("--seconds", type=float, default=math.inf, help="start no program after this long")
parser.add_argument("--workers", type=int, default=os.cpu_count())
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--stages", nargs="+", choices=["graph", "cpu", "cuda", "ptx", "compiled", "jit"])
parser.add_argument("--static", action="store_true", help="no symbolic sizes, which are slow to trace")
parser.add_argument("--unoptimised", action="store_true", help="build with -O0, in half the time")
parser.add_argument("--asan", action="store_true", help="build and run under gcc's AddressSanitizer")
parser.add_argument("--reduce", type=float, default=60, help="seconds to spend on making each failure small")
settings = parser.parse_args()

interpreted = [] if settings.asan or settings.device == "cuda" else ["graph", "cpu", "cuda"]
settings.stages = settings.stages or [*interpreted, "compiled", "jit"]
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "TORCH_CPP_LOG_LEVEL": "ERROR"}
if settings.asan:
    libraries = [
        subprocess.check_output(["gcc", f"-print-file-name={x}"], text=True).strip()
        for x in ("libasan.so", "libstdc++.so")
    ]
    os.environ |= {"CC": "env -u LD_PRELOAD gcc -fsanitize=address -g", "LD_PRELOAD": " ".join(libraries)}
    os.environ["ASAN_OPTIONS"] = "detect_leaks=0:malloc_context_size=0:alloc_dealloc_mismatch=0"
if settings.unoptimised:  # the last -O counts, and CC's own flags come first
    os.environ["CC"] = f"""sh -c 'exec {os.environ.get("CC", "gcc")} "$@" -O0' cc"""
tally = collections.Counter()
with tempfile.TemporaryDirectory(prefix="castiron-fuzz-") as scratch, contextlib.suppress(KeyboardInterrupt):
    os.environ |= {"CASTIRON_CACHE_DIR": scratch, "TORCHINDUCTOR_CACHE_DIR": scratch}
    run(settings, tally)
print(f"\n{summary(tally)}")
sys.exit(1 if tally["faults"] else 0)
