"""The results files, from which publish.py writes the performance page. docs/internals/benchmarks.md has the format."""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import threading
from pathlib import Path

FORMAT = 1
PACKAGES = ("torch", "triton", "transformers", "onnxruntime", "openvino")


def add_arguments(parser: argparse.ArgumentParser, resumable: bool = False) -> None:
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--commit", help="the commit to record, where git can't tell")
    if resumable:
        parser.add_argument("--resume", action="store_true", help="keep what the file has, and measure the rest")
    parser.set_defaults(resume=False)


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def hardware(device: str) -> str:
    import torch

    if device == "cuda":  # asks another process, so that this one takes no memory on the GPU
        listed = output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
        return listed.splitlines()[0] if listed else torch.cuda.get_device_name()
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()} ({vectors})"


def versions(device: str) -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue
    for unused in ("onnxruntime", "openvino") if device == "cuda" else ("triton",):
        found.pop(unused, None)
    return found


def command() -> str:
    """This process's command line, without the options that change no result."""
    words = " ".join(map(shlex.quote, sys.argv[1:]))
    words = re.sub(r"--(json|commit|seconds|peer-cache|caches)[ =]\S+ ?|--resume ?", "", words)
    return f"python benchmarks/{Path(sys.argv[0]).name} {words}".strip()


def read(path: Path) -> dict:
    data = json.loads(path.read_text())
    if data.get("format") != FORMAT:
        raise SystemExit(f"{path} is not a results file of format {FORMAT}")
    return data


class Results:
    """Rows of measurements. The file is rewritten after each, so a run that is cut short keeps what it has."""

    def __init__(self, options: argparse.Namespace, device: str) -> None:
        self.path, self.lock = options.json, threading.Lock()
        self.header = {
            "format": FORMAT,
            "date": datetime.date.today().isoformat(),
            "commit": options.commit or output_of("git", "rev-parse", "--short", "HEAD") or "unknown",
            "device": device,
            "hardware": hardware(device),
            "versions": versions(device),
            "command": command(),
        }
        self.rows: list[dict] = []
        if options.resume and self.path and self.path.exists():
            before = read(self.path)
            for key in ("commit", "hardware", "versions"):
                if before[key] != self.header[key]:
                    raise SystemExit(f"can't resume {self.path}: its {key} is {before[key]}, not {self.header[key]}")
            self.rows = [row for row in before["rows"] if "unfinished" not in row]

    def add(self, *rows: dict) -> None:
        with self.lock:
            self.rows += rows
            if self.path:
                write(self.path, self.header, self.rows)


def write(path: Path, header: dict, rows: list[dict]) -> None:
    """One row a line, for readable diffs."""
    lines = [f" {json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}," for key, value in header.items()]
    body = ",\n".join(f"  {json.dumps(rounded(row), ensure_ascii=False)}" for row in rows)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text("\n".join(["{", *lines, ' "rows": [', body, " ]", "}", ""]))
    partial.replace(path)


def rounded(value):
    """Five digits are more than any timer here can tell. JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, float):
        return float(f"{value:.5g}") if abs(value) < float("inf") else str(value)
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    return [rounded(item) for item in value] if isinstance(value, list | tuple) else value


def describe(row: dict) -> str:
    """One contender's row for one workload, as a line for the terminal."""
    line = f"{row['workload']:26}{row['contender']:24}"
    if problem := row.get("failed") or row.get("unfinished"):
        return f"{line}failed: {problem[-200:]}"
    if "time" in row:
        line += f"{row['time'] * 1e6:11.1f} us"
    for key, form, scale in (
        ("kernels", "{:.1f} us", 1e6),
        ("copy_share", "{:.0%}", 1),
        ("peak", "{:.0f} MB", 1e-6),
        ("trace", "{:.1f} s", 1),
        ("first", "{:.1f} s", 1),
        ("over_baseline", "{:.3f}", 1),
        ("first_over_baseline", "{:.2f}", 1),
        ("error", "{:.0e}", 1),
        ("breaks", "{}", 1),
    ):
        if row.get(key):
            line += f"  {key} {form.format(float(row[key]) * scale)}"
    return line
