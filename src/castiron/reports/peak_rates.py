"""Measures this machine's peak memory bandwidth and matmul throughput, for the roofline."""

import time
from collections.abc import Callable
from functools import cache

import torch

_TRIES = 4


def _seconds(device: str, work: Callable[[], object]) -> float:
    calls, times = 1 if device == "cpu" else 5, []
    for _ in range(_TRIES):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device != "cpu":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return min(times)


@cache
def peak_bandwidth(device: str) -> float:
    """Bytes a second: the better of a read and a copy, on more data than the caches hold."""
    source = torch.ones(2**25 if device == "cpu" else 2**26, dtype=torch.float32, device=device)
    target = source.clone()
    return source.nbytes / min(_seconds(device, source.sum), _seconds(device, lambda: target.copy_(source)) / 2)


@cache
def peak_flops(device: str, dtype: str) -> float:
    """FLOPs a second of the vendor's matmul. On most CPUs it has no fast 16-bit one, so float32 is measured instead."""
    narrow = getattr(torch, dtype).itemsize < 4
    kind = torch.float64 if dtype == "float64" else torch.float16 if narrow and device != "cpu" else torch.float32
    side = 768 if device == "cpu" else 4096
    matrix = torch.linspace(-1, 1, side * side, device=device).sin_().to(kind).view(side, side)
    result = torch.empty_like(matrix)
    return 2 * side**3 / _seconds(device, lambda: torch.mm(matrix, matrix, out=result))
