"""Runs passes in order, and verifies, prints and times what each gives. `pipeline.py` has the list."""

import logging
import time
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from castiron.ir.graph import Graph, Node
from castiron.ir.kernel import Kernel
from castiron.ir.operators import Region
from castiron.ir.program import Launch, Program
from castiron.ir.target import Target
from castiron.ir.text import show
from castiron.ir.verify import Malformed, verify_graph, verify_kernel, verify_program
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.plan.buffer_reuse import Sharing
from castiron.plan.checks import Policy
from castiron.plan.launches import OnRoutine, RoutineKey
from castiron.plan.text import show_instances, show_placement, show_routines, show_schedule, show_sharing
from castiron.schedule.groups import Group, Schedule
from castiron.schedule.jobs import Instance
from castiron.schedule.placement import Placement
from castiron.schedule.verify import verify_placement, verify_schedule

log = logging.getLogger("castiron.compile")


@dataclass(frozen=True)
class PassRecord:
    name: str
    seconds: float
    text: str | None  # what the pass gave, if that has a printed form and the pass changed it


@dataclass(eq=False)
class Unit:
    """One graph on its way through the passes."""

    graph: Graph
    options: Options
    targets: Mapping[str, Target]  # for each device that the graph names
    weights: Container[int] | None = None  # the arguments that are frozen
    checks: Policy | None = None  # with none, the host waits for every check
    on_routine: OnRoutine = lambda routine, device: None
    records: list[PassRecord] | None = None  # a list to add to, for a dump
    prefix: str = ""  # of the names of its passes, if it is a part of another unit
    donated: Container[int] = ()  # the arguments whose memory a call may be able to take over
    verified: set[Kernel] = field(default_factory=set)

    # Each of these is set by a pass.
    constants: Graph | None = None  # the work on frozen weights
    prepare: Program | None = None  # the same, compiled
    placement: Placement = field(init=False)
    schedule: Schedule = field(init=False)
    sharing: Sharing = field(init=False)
    instances: Mapping[Group, Instance] = field(init=False)
    regions: Mapping[Node, Region] = field(init=False)
    steps: Program = field(init=False)  # with no kernels and no memory
    jobs: Mapping[RoutineKey, Launch] = field(init=False)
    tuned: Mapping[RoutineKey, tuple[Any, str]] = field(init=False)
    routines: Mapping[RoutineKey, Routine] = field(init=False)
    launches: Program = field(init=False)  # with no memory
    program: Program = field(init=False)

    def part(self, name: str, graph: Graph) -> "Unit":
        """For a graph whose Program becomes a part of this unit's."""
        own = replace(self, weights=None, checks=None, donated=(), constants=None, prepare=None)
        return replace(own, graph=graph, prefix=f"{self.prefix}{name}.")


@dataclass(frozen=True)
class Pass:
    name: str
    gives: str  # the fields of the Unit that `run` returns, parted by commas
    run: Callable[[Unit], object]
    when: Callable[[Unit], object] = lambda unit: True


def _verify_routines(unit: Unit) -> None:
    for key, routine in unit.routines.items():
        for kernel in set(routine.kernels) - unit.verified:
            verify_kernel(kernel, unit.targets[key.job.device])
            unit.verified.add(kernel)


_VERIFIERS: Mapping[str, Callable[[Unit], object]] = {
    "graph": lambda u: verify_graph(u.graph),
    "constants": lambda u: verify_graph(u.constants) if u.constants else None,
    "placement": lambda u: verify_placement(u.placement),
    "schedule": lambda u: verify_schedule(u.schedule, u.placement),
    "steps": lambda u: verify_program(u.steps, u.targets, has_kernels=False, has_memory=False, verified=u.verified),
    "routines": _verify_routines,
    "launches": lambda u: verify_program(u.launches, u.targets, has_memory=False, verified=u.verified),
    "program": lambda u: verify_program(u.program, u.targets, verified=u.verified),
}
_PRINTERS: Mapping[str, Callable[[Unit], str]] = {
    "graph": lambda u: show(u.graph),
    "placement": lambda u: show_placement(u.graph, u.placement),
    "schedule": lambda u: show_schedule(u.graph, u.placement, u.schedule),
    "sharing": lambda u: show_sharing(u.graph, u.placement, u.sharing),
    "instances": lambda u: show_instances(u.graph, u.placement, u.schedule, u.instances),
    "steps": lambda u: show(u.steps),
    "routines": lambda u: show_routines(u.routines.values()),
    "launches": lambda u: show(u.launches),
    "program": lambda u: show(u.program),
}


def run_passes(passes: Iterable[Pass], unit: Unit) -> Unit:
    """Fills `unit` in. If its options ask for verification, `Malformed` names the pass that broke a rule."""
    printed: dict[str, str] = {}

    def inspect(name: str, seconds: float, changed: list[str]) -> None:
        name = unit.prefix + name
        try:
            for each in changed if unit.options.verify else ():
                _VERIFIERS.get(each, lambda _: None)(unit)
        except Malformed as error:
            raise Malformed(f"{error}\n  after the pass {name}") from None
        if unit.records is not None:
            texts = {each: _PRINTERS[each](unit) for each in changed if each in _PRINTERS}
            text = "\n\n".join(text for each, text in texts.items() if text != printed.get(each))
            unit.records.append(PassRecord(name, seconds, text or None))
            printed.update(texts)

    inspect("input", 0.0, ["graph"])
    for step in passes:
        if step.when(unit):
            start = time.perf_counter()
            result: Any = step.run(unit)
            seconds = time.perf_counter() - start
            log.debug("pass %s%s: %.4f s", unit.prefix, step.name, seconds)
            names = step.gives.split(", ")
            values = dict(zip(names, result if len(names) > 1 else [result], strict=True))
            changed = [name for name, value in values.items() if value is not getattr(unit, name, None)]
            vars(unit).update(values)
            inspect(step.name, seconds, changed)
    return unit
