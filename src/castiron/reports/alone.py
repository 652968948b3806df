"""Runs a graph that was written out as source, and times it. Each such folder has a `run.py` that calls this."""

import json
import pickle
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

from castiron.cache.store import open_store
from castiron.errors import CastironError
from castiron.jit.code import Code
from castiron.jit.dump import VERSION, Example
from castiron.jit.machine import backend_of
from castiron.reports import units
from castiron.reports.step_timer import StepTimer

_ROUNDS = 7
_ROUND_SECONDS = 0.05


def load_folder(folder: Path) -> tuple[Code, list[Any]]:
    """The code, with the kernels as their files have them now, and arguments for it."""
    try:
        if json.loads((folder / "version.json").read_bytes()) != VERSION:
            raise CastironError(f"{folder} was written by another version of castiron. Write it again with this one.")
        code, files, examples = pickle.loads((folder / "program.pickle").read_bytes())
    except (ValueError, EOFError, pickle.UnpicklingError) as error:
        raise CastironError(f"{folder} is damaged ({error}). Write it again.") from None
    for kernel, (device, name) in files.items():
        text, backend = (folder / name).read_text(encoding="utf-8-sig", errors="replace"), backend_of(device)
        if text != backend.print_kernel(kernel):
            try:
                code.binaries[kernel] = backend.compile_edited(kernel, text)
            except CastironError as error:
                raise CastironError(f"{name} does not compile. {error}") from None
            print(f"{name} has been edited")
    torch.manual_seed(0)
    return code, [example.make() if isinstance(example, Example) else example for example in examples]


def _seconds(run: Any, args: list[Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run(list(args))
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


@torch.no_grad()
def run_alone(folder: Path) -> None:
    try:
        code, args = load_folder(folder)
        run = code.load(open_store())
    except (CastironError, OSError) as error:
        sys.exit(f"castiron: {error}")
    for number, result in enumerate(run(list(args))):
        if isinstance(result, torch.Tensor) and number < 8:  # to see whether an edit changed it
            print(f"result {number}: {result.dtype}{list(result.shape)}, sum {result.double().sum().item():.9g}")
    timer = StepTimer(code)
    for _ in range(_ROUNDS):
        timer.run(list(args))
    for timed in timer.take():
        print(f"{units.seconds(timed.seconds):>10}  {timed.name}")
    calls = max(int(_ROUND_SECONDS / _seconds(run, args, 2)), 1)
    print(f"{units.seconds(statistics.median(_seconds(run, args, calls) for _ in range(_ROUNDS))):>10}  a whole call")
