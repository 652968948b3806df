"""The processes that run samples. Only they import PyTorch."""

import argparse
import atexit
import gc
import logging
import multiprocessing
import signal
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_SECONDS_FOR_AN_OPERATOR = 300  # of processor time


def catalogue() -> tuple[dict[str, str], str]:
    import torch

    from .samples import OPERATORS, family

    return {name: family(name) for name in OPERATORS}, torch.__version__.partition("+")[0]


def run_operator(name: str, options: argparse.Namespace) -> list[dict]:
    import torch

    from tools.emulator import shared_emulator

    from .judge import is_gpu_lost, judge
    from .samples import cases

    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)  # PyTorch logs the errors of the samples that it can't trace
    atexit.register(gc.unfreeze)
    gc.freeze()  # collections that walk all of PyTorch's objects are slow
    signal.setitimer(signal.ITIMER_PROF, _SECONDS_FOR_AN_OPERATOR)
    torch.set_num_threads(2 if options.workers == 1 else 1)
    torch.backends.cudnn.set_flags(True, _allow_tf32=False)
    found = (case for dtype in options.dtypes for case in cases(name, dtype, options.device, options.seed))
    emulator = shared_emulator() if options.emulate else None
    verdicts = []
    for case in found:
        verdicts.append(verdict := judge(case, options.interpret, emulator))
        if is_gpu_lost():
            blamed = {"verdict": "crash", "detail": "Error: the GPU is lost"} if "fallbacks" in verdict else {}
            verdict |= blamed | {"ends the process": True}
            break
    signal.setitimer(signal.ITIMER_PROF, 0)
    gc.collect()
    return verdicts


class Worker:
    """A process of its own, so that a crash is reported and the sweep goes on."""

    def __init__(self) -> None:
        self.pool = None

    def call(self, function, *args):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self.pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.pool = None
            raise

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown()
        self.pool = None
