"""Times each step of a program, by inserting callbacks around it."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from castiron.compat.diagnostics import stall
from castiron.ir.index import Atom, Index, Symbol, estimate, substitute
from castiron.ir.operators import Host, Region
from castiron.ir.program import Invoke, Launch, Program, ReadBack, Step, Variant
from castiron.jit.code import Code
from castiron.plan.memory import buffers_of
from castiron.reports.calling import load_without_cuda_graphs

_HEAD_START = 1_000_000  # GPU cycles of sleep while the host queues the step, so that only device time is measured
_SHORTEST = 5e-8  # seconds; the timer's resolution
_BLANKS = 3  # empty measurements, to find the timer's own overhead


@dataclass(frozen=True)
class TimedStep:
    """One step, as it ran once."""

    program: Program
    step: Launch | Invoke
    outermost: int  # the number of the step, or of the branch or loop that it is in
    sizes: Mapping[Atom, int]
    seconds: float = 0.0

    def value(self, index: Index) -> int:
        return estimate(substitute(index, self.sizes))

    @property
    def device(self) -> str:
        return max((self.program.buffers[n].device for n in buffers_of(self.step)), default="cpu")

    @property
    def variant(self) -> Variant:
        """The one for these sizes, given aligned tensors."""
        assert isinstance(self.step, Launch)
        fitting = (variant for variant in self.step.variants if all(self.value(x) >= 0 for x in variant.when))
        return next(fitting, self.step.variants[-1])

    @property
    def name(self) -> str:
        return self.variant.kernel.name if isinstance(self.step, Launch) else self.step.operator.name


def _call(function: Callable[..., tuple[()]], sizes: Sequence[Symbol] = ()) -> Invoke:
    return Invoke(Host("timer", "custom", function), (), tuple(sizes), ())


def _reading(device: str) -> Any:
    if device == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


def _between(start: Any, stop: Any) -> float:
    if isinstance(start, float):
        return float(stop - start)
    stop.synchronize()
    return float(start.elapsed_time(stop)) / 1000


class StepTimer:
    def __init__(self, code: Code) -> None:
        self._sizes: dict[Program, dict[Atom, int]] = {}
        self._readings: list[tuple[TimedStep | None, str, Any, Any]] = []
        self._started: Any = None
        self._blank: dict[str, float] = {}
        program = self._instrument(code.program, None)
        blanks = [step for device in code.targets for step in self._around(None, device) * _BLANKS]
        self._run = load_without_cuda_graphs(replace(code, program=replace(program, steps=(*blanks, *program.steps))))
        self._rounds: list[list[TimedStep]] = []

    def run(self, args: list[Any]) -> Sequence[Any]:
        self._readings = []
        results = self._run(args)
        spans = [(timed, device, _between(start, stop)) for timed, device, start, stop in self._readings]
        for _, device, seconds in (span for span in spans if span[0] is None):
            self._blank[device] = min(seconds, self._blank.get(device, seconds))
        self._rounds.append([replace(timed, seconds=seconds) for timed, _, seconds in spans if timed])
        return results

    def take(self) -> list[TimedStep]:
        """The last run's steps, each with its best time since the last `take`. Other work only ever adds to one."""
        rounds, self._rounds = self._rounds, []
        last = rounds[-1]
        alike = [steps for steps in rounds if [id(x.step) for x in steps] == [id(x.step) for x in last]]
        best = (min(steps[n].seconds for steps in alike) - self._blank.get(x.device, 0) for n, x in enumerate(last))
        return [replace(x, seconds=max(seconds, _SHORTEST)) for x, seconds in zip(last, best, strict=True)]

    def _instrument(self, program: Program, outermost: int | None) -> Program:
        def noting(symbols: Sequence[Symbol]) -> list[Step]:
            return [_call(partial(self._note, program, symbols), symbols)] if symbols else []

        steps = noting([binding.symbol for binding in program.bindings])
        for number, step in enumerate(program.steps):
            place = number if outermost is None else outermost
            if isinstance(step, Invoke) and isinstance(step.operator, Region):
                first, second = (self._instrument(body, place) for body in step.operator.bodies)
                steps += replace(step, operator=Region(step.operator.kind, (first, second))), *noting(step.defines)
            elif isinstance(step, Launch | Invoke):
                timed = TimedStep(program, step, place, {})
                start, stop = self._around(timed, timed.device)
                if isinstance(step, Launch):  # or the host would wait for it before it reads the clock
                    step = replace(step, failures=tuple(replace(x, on_gpu="traps") for x in step.failures))
                steps += start, step, *noting(getattr(step, "defines", ())), stop
            else:
                steps += step, *noting(step.symbols if isinstance(step, ReadBack) else ())
        return replace(program, steps=tuple(steps))

    def _around(self, timed: TimedStep | None, device: str) -> list[Step]:
        return [_call(partial(self._start, device)), _call(partial(self._stop, timed, device))]

    def _note(self, program: Program, symbols: Sequence[Symbol], *values: int) -> tuple[()]:
        self._sizes[program] = self._sizes.get(program, {}) | dict(zip(symbols, values, strict=True))
        return ()

    def _start(self, device: str) -> tuple[()]:
        if device != "cpu":
            stall(device, _HEAD_START)
        self._started = _reading(device)
        return ()

    def _stop(self, timed: TimedStep | None, device: str) -> tuple[()]:
        now = _reading(device)
        timed = timed and replace(timed, sizes=self._sizes.get(timed.program, {}))
        self._readings.append((timed, device, self._started, now))
        return ()
