"""Runs the Programs of a site on random data, compares their results, and times them."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from castiron.backends import backend_for
from castiron.interpret.partials import finished
from castiron.ir.index import estimate
from castiron.ir.layout import span
from castiron.ir.program import Program
from castiron.tune.site import Site

Run = Callable[[list[Any]], list[Any]]

_MOST_COPIES = 16
_ROUND = 500.0  # microseconds of calls between two readings of the clock
_ROUNDS = 5  # their median counts
_TOLERANCE = 0.01  # of the mean magnitude; it passes any order of summation in bfloat16, and fails a wrong tile


class Bench:
    """Holds enough copies of the inputs that each has left the cache before it is read again, as weights have."""

    def __init__(self, site: Site[Any], programs: Sequence[Program]) -> None:
        self._device, self._integers, self._program = torch.device(site.device), site.integers, programs[0]
        self._inputs = {n: program.buffers[buffer] for program in programs for n, buffer in program.inputs.items()}
        self._backend, self._partials = backend_for(site.target), site.partials
        self._backend.release_memory()
        size = sum(estimate(span(x.shape, x.strides)) * x.dtype.size for x in self._inputs.values())
        self._count = min(2 * site.target.llc_bytes // max(size, 1) + 1, _MOST_COPIES)
        self._positive = False
        self._expected: list[torch.Tensor] | None = None

    def _arguments(self) -> list[Any]:
        """The same values each time."""
        generator = torch.Generator(self._device).manual_seed(0)
        arguments: list[Any] = [None] * self._program.arguments
        for number, buffer in self._inputs.items():
            count = estimate(span(buffer.shape, buffer.strides))
            if buffer.dtype.is_float or (buffer.dtype.size == 1 and number not in self._integers):
                data = torch.randn(count, generator=generator, device=self._device, dtype=torch.float32)
                data = data.abs() if self._positive else data
                data = data if buffer.dtype.is_float else (data * 30).to(torch.int32)
            else:
                bound, ascends = self._integers.get(number, (1, False))
                data = torch.randint(max(bound, 1), (count,), generator=generator, device=self._device)
                if ascends and count:  # offsets, which operators want to cover all their items
                    data = data.sort().values
                    data[-1], data[0] = bound, 0
            shape, strides = (list(map(estimate, indices)) for indices in (buffer.shape, buffer.strides))
            arguments[number] = data.to(getattr(torch, buffer.dtype.label)).as_strided(shape, strides)
        return arguments

    @functools.cached_property
    def _copies(self) -> list[list[Any]]:
        """They share what is written, as results share the memory that an allocator hands out again."""
        first, *others = (self._arguments() for _ in range(self._count))
        return [first, *([first[n] if n in self._program.written else x for n, x in enumerate(xs)] for xs in others)]

    def agrees(self, run: Run) -> bool:
        """With the first that was asked about, in its results and in the arguments that it writes."""
        arguments = self._arguments()
        results = run(list(arguments))
        written = (
            finished(self._partials[n], arguments[n]) if n in self._partials else arguments[n]
            for n in sorted(self._program.written)
        )
        results = [x.float() for x in (*results, *written)]
        if self._expected is None and not self._positive and any(x.isnan().any() for x in results):
            self._positive = True  # most likely a root or a logarithm, whose NaNs would hide any error
            return self.agrees(run)
        results = [result.nan_to_num(0, 0, 0) for result in results]
        self._expected = self._expected or results
        pairs = zip(results, self._expected, strict=True)
        return all(bool((got - want).abs().mean() <= _TOLERANCE * want.abs().mean()) for got, want in pairs)

    def microseconds(self, run: Run, expected: float) -> float:
        fitting = int(_ROUND / expected) if expected < math.inf else _MOST_COPIES
        calls = self._copies * max(min(fitting, _MOST_COPIES) // self._count, 1)

        def run_round() -> None:
            for arguments in calls:
                run(list(arguments))

        return statistics.median(self._backend.time_rounds(str(self._device), run_round, _ROUNDS)) / len(calls)
