"""The GPUs of this machine, as PyTorch sees them. Nothing else in `targets/` needs PyTorch."""

import functools
import importlib.util
import itertools
import threading
from collections.abc import Callable

import torch

from castiron.errors import SetupError
from castiron.ir.target import Target
from castiron.targets.cuda.features import named_target


@functools.cache
def detect(device: str) -> Target:
    if torch.version.hip:
        raise SetupError("castiron compiles for CPUs and NVIDIA GPUs, and this PyTorch was built for AMD's ROCm.")
    if importlib.util.find_spec("triton") is None:
        raise SetupError("castiron needs Triton to compile for CUDA tensors. Install it: pip install 'castiron[cuda]'")
    gpu = torch.cuda.get_device_properties(device)
    return named_target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.L2_cache_size)


@functools.cache
def _side_stream(device: str, thread: int) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace of many megabytes for each stream that it has run on."""
    return torch.cuda.Stream(device)


def release_graph_memory() -> None:
    """That of earlier CUDA graphs, which PyTorch can't take back during a capture."""
    torch.cuda.empty_cache()


def time_rounds(device: str, run_round: Callable[[], None], rounds: int) -> list[float]:
    """The device's time alone: the calls are replayed from a CUDA graph."""
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(device, threading.get_ident())):
            run_round()  # a library sets itself up for each stream
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                run_round()
            finally:
                graph.capture_end()
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
            for mark in marks:
                graph.replay()
                mark.record()
            marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(marks)]
