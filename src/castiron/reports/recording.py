"""Records what each compiled graph did during one call: its steps, their times, and its live memory."""

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat.aot_wrapper import Boxed
from castiron.compat.dynamo import tensors_in
from castiron.compat.operators import is_operator
from castiron.frontend.origins import origin_of
from castiron.ir.index import Atom, estimate, substitute
from castiron.ir.operators import Host
from castiron.ir.program import Allocate, Invoke, Program, Release, all_steps
from castiron.jit.code import Code
from castiron.jit.dump import example_of
from castiron.plan.memory import size_of
from castiron.reports.references import References
from castiron.reports.step_timer import StepTimer, TimedStep

_MAX_WARM_UP_RUNS = 5
_ENOUGH_SECONDS = 0.5


@dataclass(frozen=True)
class Run:
    """One run of one graph."""

    role: str
    gm: GraphModule
    code: Code | None  # None if PyTorch ran it
    steps: Sequence[TimedStep]
    examples: Sequence[Any] = ()
    held: Sequence[int] = ()  # for each of `steps`, the bytes that the call had allocated and not yet freed
    workspace_bytes: int = 0


@dataclass
class Recorder:
    runs: list[Run] = field(default_factory=list)
    seconds: float = 0.0  # spent in here
    _results: weakref.WeakSet[torch.UntypedStorage] = field(default_factory=weakref.WeakSet)  # those still alive

    def watch(self, role: str, gm: GraphModule, code: Code | None, run: Boxed) -> Boxed:
        timer = StepTimer(code) if code else None

        def recorded(args: list[Any]) -> Sequence[Any]:
            start = time.perf_counter()
            if code and timer:
                results = self._timed(role, gm, code, timer, args)
            else:
                results = run(args)
                self.runs.append(Run(role, gm, None, steps := _all_fallbacks(gm), held=[0] * len(steps)))
            self.seconds += time.perf_counter() - start
            return results

        return recorded

    def _timed(self, role: str, gm: GraphModule, code: Code, timer: StepTimer, args: list[Any]) -> Sequence[Any]:
        examples, carried = [example_of(value) for value in args], sum(x.nbytes() for x in self._results)
        given = {n: value.untyped_storage() for n, value in enumerate(args) if isinstance(value, torch.Tensor)}
        saved = {storage: n for n, storage in given.items() if role == "backward" and storage in self._results}
        freed = {code.program.inputs.get(n): storage.nbytes() for storage, n in saved.items()}
        if _can_repeat(gm, code.program):
            _warm_up(References(gm, args, code.program.written), timer)
        results = timer.run(args)
        self._results.update({x.untyped_storage() for x in tensors_in(results)} - set(given.values()))
        steps = timer.take()
        sizes: dict[Atom, int] = {k: v for x in steps if x.program is code.program for k, v in x.sizes.items()}
        lengths = [estimate(substitute(size_of(buffer), sizes)) for buffer in code.program.buffers]
        held = _held(code.program, lengths, freed, carried)
        workspace = sum(lengths[n] for n in {buffer.within[0] for buffer in code.program.buffers if buffer.within})
        self.runs.append(Run(role, gm, code, steps, examples, [held[x.outermost] for x in steps], workspace))
        return results


def _can_repeat(gm: GraphModule, program: Program) -> bool:
    hosts = [step.operator for step in all_steps(program) if isinstance(step, Invoke)]
    talks = any(isinstance(host, Host) and host.kind == "collective" for host in hosts)
    return not talks and not any(str(node.target) == "with_effects" for node in gm.graph.nodes)


def _warm_up(references: References, timer: StepTimer) -> None:
    """A first run is never typical. This runs on copies of mutated arguments, and restores the random state."""
    deadline = time.perf_counter() + _ENOUGH_SECONDS
    for _ in range(_MAX_WARM_UP_RUNS):
        references.again(lambda args: timer.run(list(args)))
        if time.perf_counter() > deadline:
            break


def _held(program: Program, lengths: Sequence[int], freed: dict[int | None, int], total: int) -> list[int]:
    """The live bytes after each step. `freed` has the inputs from earlier graphs, which are freed at their last use."""
    owned, held = dict(freed), []
    for step in program.steps:
        made = [step.buffer] if isinstance(step, Allocate) else step.results if isinstance(step, Invoke) else ()
        for buffer in (buffer for buffer in made if buffer is not None):
            owned[buffer] = lengths[buffer]
            total += lengths[buffer]
        if isinstance(step, Release):
            total -= owned.pop(step.buffer, 0)
        held.append(total)
    return held


def _all_fallbacks(gm: GraphModule) -> list[TimedStep]:
    nodes = [node for node in gm.graph.nodes if is_operator(node.target)]
    steps = [Invoke(Host(str(x.target), "fallback", x.target), (), (), (), (), origin_of(x)) for x in nodes]
    program = Program(0, (), {}, {}, (), tuple(steps), ())
    return [TimedStep(program, step, number, {}) for number, step in enumerate(steps)]
