"""Runs a Program on made-up data on the GPU, and times it."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch

from castiron.ir.graph import Graph, Input
from castiron.ir.index import estimate
from castiron.ir.layout import span

Run = Callable[[list[Any]], list[Any]]

_MOST_COPIES = 16
_ROUND = 500.0  # microseconds


@functools.cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace of many megabytes for each stream that it has run on."""
    return torch.cuda.Stream(device)


class Bench:
    """Holds enough copies of the inputs that each has left the cache before it is read again, as weights have."""

    def __init__(self, graph: Graph, cache_bytes: int) -> None:
        inputs = [node for node in graph.nodes if isinstance(node, Input)]
        self._device = torch.device(inputs[0].device)
        torch.cuda.empty_cache()  # of earlier trials' graphs, whose memory PyTorch can't take back during a capture
        size = sum(estimate(node.numel) * node.dtype.size for node in inputs)
        generator = torch.Generator(self._device).manual_seed(0)
        count = min(2 * cache_bytes // max(size, 1) + 1, _MOST_COPIES)
        samples = ({node.argument: self._sample(node, generator) for node in inputs} for _ in range(count))
        self._copies = [[each.get(number) for number in range(graph.arguments)] for each in samples]
        self._expected: list[torch.Tensor] | None = None

    def _sample(self, node: Input, generator: torch.Generator) -> torch.Tensor:
        data = torch.randn(estimate(span(node.shape, node.strides)), generator=generator, device=self._device)
        if not node.dtype.is_float:  # a wide integer may be an index, and zero is always in range
            data = (data * 30).to(torch.int32) * (node.dtype.size == 1)
        shape, strides = ([estimate(index) for index in indices] for indices in (node.shape, node.strides))
        return data.to(getattr(torch, node.dtype.label)).as_strided(shape, strides)

    def agrees(self, run: Run) -> bool:
        """With the first that was asked about."""
        results = [result.float().nan_to_num(0, 0, 0) for result in run(list(self._copies[0]))]
        self._expected = self._expected or results
        pairs = zip(results, self._expected, strict=True)
        return all(bool((got - want).abs().mean() <= 0.01 * want.abs().mean()) for got, want in pairs)

    def microseconds(self, run: Run, expected: float) -> float:
        """On the device alone: the calls are replayed from a CUDA graph."""
        fitting = int(_ROUND / expected) if expected < math.inf else _MOST_COPIES
        calls = len(self._copies) * max(min(fitting, _MOST_COPIES) // len(self._copies), 1)
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            with torch.cuda.stream(_side_stream(self._device, threading.get_ident())):
                run(list(self._copies[0]))  # a library sets itself up for each stream
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    for call in range(calls):
                        run(list(self._copies[call % len(self._copies)]))
                finally:
                    graph.capture_end()
                marks = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
                for mark in marks:
                    graph.replay()
                    mark.record()
                marks[-1].synchronize()
        rounds = sorted(start.elapsed_time(end) for start, end in zip(marks, marks[1:], strict=False))
        return rounds[len(rounds) // 2] * 1000 / calls
