"""Compiles a function, runs it once, and reports what ran."""

import inspect
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from castiron.compat.diagnostics import DynamoEvents
from castiron.compat.dynamo import uncompiled
from castiron.ir.graph import Origin
from castiron.ir.kernel import Kernel
from castiron.ir.program import Invoke, Launch
from castiron.jit.code import Code
from castiron.jit.machine import source_of
from castiron.plan.launches import routine_key
from castiron.reports.calling import call_once
from castiron.reports.fusion_reasons import unfused
from castiron.reports.recording import Recorder, Run
from castiron.reports.report import FusionBarrier, KernelReport, Remark, Report, TimelineEvent
from castiron.reports.step_timer import TimedStep
from castiron.reports.work import Work, work_of
from castiron.serving.pieces import cut
from castiron.tune.jobs import site_of
from castiron.tune.tuner import describe

_NOT_THE_USERS = torch.__path__[0] + os.sep, os.path.dirname(__file__) + os.sep


def explain(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **compile_settings: Any,
) -> Report:
    """Compile `fn` with these arguments of torch.compile, call it once, and say what the call ran."""
    recorder, spent, start = Recorder(), dict[str, float](), time.perf_counter()
    events = call_once(fn, args, kwargs or {}, backward, compile_settings, recorder.watch, spent)
    rest = max(time.perf_counter() - start - recorder.seconds - sum(spent.values()), 0)
    tally = Tally(recorder.runs)
    return Report(
        name=getattr(fn, "__name__", type(uncompiled(fn)).__name__),
        work=tally.work,
        timeline=tally.timeline,
        borders=tally.borders(),
        graph_breaks=list(dict.fromkeys(_graph_breaks(events))),
        recompiles=list(dict.fromkeys(_recompiles(fn, events))),
        uncaptured=list(dict.fromkeys(_uncaptured(recorder.runs))),
        compile_seconds={"tracing with Dynamo, and Python": rest, **spent},
        runs=recorder.runs,
    )


class Tally:
    """Sums the steps that ran, by kernel."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.work: list[KernelReport] = []
        self.timeline: list[TimelineEvent] = []
        self._runs = runs
        self._numbers: dict[object, int] = {}
        self._of_step: dict[int, int] = {}  # by identity, since a step is slow to hash
        self._sources: dict[Kernel, str] = {}
        for graph, run in enumerate(runs):
            for n, timed in enumerate(run.steps):
                self.timeline.append(
                    TimelineEvent(self._add(timed, run.steps[n - 1], run.code), graph, timed.seconds, run.held[n])
                )

    def _add(self, timed: TimedStep, before: TimedStep, code: Code | None) -> int:
        step, earlier = timed.step, before.step
        continues = isinstance(step, Launch) and isinstance(earlier, Launch) and step is not earlier
        work = work_of(timed, continues and _first_request(step) is _first_request(earlier))
        new = self._blank(timed, work)
        number = self._numbers.setdefault(new.source or (new.name, new.kind, *new.tensors), len(self.work))
        if number == len(self.work):
            self.work.append(new)
            if code and isinstance(step, Launch) and step.requests and not timed.variant.why:
                site = site_of(routine_key(step), code.targets[step.device], code.options)
                new.choices += [describe(site, site.default, site.reason, {})] if site else []
        kernel = self.work[number]
        kernel.origins = list(dict.fromkeys(kernel.origins + new.origins))
        kernel.launches += 1
        kernel.seconds += timed.seconds
        kernel.bytes += work.bytes
        kernel.flops += work.flops
        self._of_step[id(step)] = number
        return number

    def _blank(self, timed: TimedStep, work: Work) -> KernelReport:
        step, buffers = timed.step, timed.program.buffers
        tensors: list[Any]
        if isinstance(step, Invoke):
            name, source, origins, choices = step.operator.name, "", [step.origin] if step.origin else [], []
            tensors = list(step.operands)
        else:
            variant = timed.variant
            if variant.kernel not in self._sources:
                self._sources[variant.kernel] = source_of(variant.kernel, step.device)
            name, source, origins = variant.kernel.name, self._sources[variant.kernel], list(step.origins)
            tensors, choices = [buffers[n] for n in step.buffers], [variant.why]
            if len(step.variants) > 1:
                when = " and ".join(f"{bound} >= 0" for bound in variant.when)
                choices += [f"one of {len(step.variants)} variants: the first that fits the sizes and the alignment"]
                choices[-1] += f", which needs {when}" if when else ""
        shapes = [f"{tensor.dtype.label}{[timed.value(size) for size in tensor.shape]}" for tensor in tensors]
        choices = [text for text in dict.fromkeys([*(origin.why for origin in origins), *choices]) if text]
        return KernelReport(name, source, work.kind, timed.device, work.dtype.label, shapes, origins, choices=choices)

    def borders(self) -> list[FusionBarrier]:
        programs = dict.fromkeys(timed.program for run in self._runs for timed in run.steps)
        pairs = (pair for program in programs for pair in unfused(program))
        found = (
            FusionBarrier(self._of_step[id(first)], self._of_step[id(second)], reason)
            for first, second, reason in pairs
            if id(first) in self._of_step and id(second) in self._of_step
        )
        return list(dict.fromkeys(found))


def _first_request(step: Launch | Invoke) -> object:
    return step.requests[0] if isinstance(step, Launch) and step.requests else step


def _graph_breaks(events: DynamoEvents) -> Iterator[Remark]:
    """Dynamo reports a break again in each enclosing function. The first report is the most detailed."""
    compiled = {(code.co_filename, code.co_name) for code in events.compiled}
    seen: set[Origin | None] = set()
    for reason, stack in events.breaks:
        origins = [Origin("", frame.filename, frame.lineno or 0, frame.line or "") for frame in stack]
        if (place := origins[-1] if origins else None) not in seen:
            seen.add(place)
            yield Remark(reason.strip(), place)
        for frame, origin in zip(stack, origins, strict=True):
            if (frame.filename, frame.name) not in compiled and not frame.filename.startswith(_NOT_THE_USERS):
                yield Remark(f"{frame.name} itself runs in eager: Dynamo can't resume it here, as in a loop", origin)


def _recompiles(fn: Any, events: DynamoEvents) -> Iterator[Remark]:
    """Those of this call, and all that the function itself has been through under torch.compile."""
    fn = uncompiled(fn)
    own = getattr(inspect.unwrap(getattr(fn, "forward", fn)), "__code__", None)
    for code, reason in [*(pair for pair in events.earlier_recompiles if pair[0] is own), *events.recompiles]:
        yield Remark(f"{code.co_name}: {reason}", Origin("", code.co_filename, code.co_firstlineno))


def _uncaptured(runs: Sequence[Run]) -> Iterator[Remark]:
    for code in dict.fromkeys(run.code for run in runs):
        if code and code.uses_cuda_graphs:
            for gap in cut(code.program, code.options, code.targets, code.training).gaps:
                yield Remark(f"{gap.operator}: {gap.reason}", gap.origin)
