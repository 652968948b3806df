"""Gives the launches of a Program their kernels, with one routine for each distinct job."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from castiron.backends import backend_for
from castiron.ir.graph import Origin, Template
from castiron.ir.program import Buffer, Launch, Program, Step
from castiron.ir.target import Target
from castiron.kernels.generic_job import Sizes
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.schedule.jobs import Job

OnRoutine = Callable[[Routine, str], None]  # is shown each new routine and its device, so that compiling it can begin


class RoutineKey(NamedTuple):
    """Launches with equal keys run the same code."""

    job: Job
    sizes: tuple[Sizes, ...] = ()  # for each set of tensors of a multi-tensor launch, whose job is generic


def routine_key(launch: Launch) -> RoutineKey:
    generics = [request.generic for request in launch.requests if request.generic]
    if not generics:
        return RoutineKey(launch.requests[0].job)
    return RoutineKey(generics[0].job, tuple(generic.sizes for generic in generics))


def kernel_name(origins: Iterable[Origin]) -> str:
    """The first and the last operators, without their namespaces. Casts count only if there is nothing else."""
    operators = (origin.operator.split(".")[:2][-1] for origin in origins)
    words = dict.fromkeys(re.sub(r"\W+", "_", operator, flags=re.ASCII).strip("_") for operator in operators)
    named = [word for word in words if word not in ("", "convert_element_type", "to_copy")] or list(filter(None, words))
    return "_".join(["fused", *named[:2], *named[2:][-3:]])[:100]


def distinct_jobs(program: Program) -> dict[RoutineKey, Launch]:
    """Each with its first launch, in the order of those."""
    found: dict[RoutineKey, Launch] = {}
    for step in program.steps:
        if isinstance(step, Launch):
            found.setdefault(routine_key(step), step)
    return found


def build_kernels(
    jobs: Mapping[RoutineKey, Launch],
    tuned: Mapping[RoutineKey, tuple[Any, str]],
    targets: Mapping[str, Target],
    options: Options,
    on_routine: OnRoutine,
) -> dict[RoutineKey, Routine]:
    """`tuned` has the configurations that the tuner chose, each with its reason. Other jobs get their default.

    Routines that need lowering are shown to `on_routine` after that.
    """
    routines: dict[RoutineKey, Routine] = {}
    for key, launch in jobs.items():
        backend = backend_for(targets[launch.device])
        family = backend.family_of(key.job, options, key.sizes)
        config, why = tuned.get(key) or (family.default(), "")
        routine = family.build(config, kernel_name(launch.origins))
        if why:
            launches = (tuple(replace(x, why=why) if x.likely else x for x in each) for each in routine.launches)
            routine = replace(routine, launches=tuple(launches))
        routines[key] = routine
        if not any(map(backend.needs_lowering, routine.kernels)):
            on_routine(routine, launch.device)
    return routines


def lower_routine(routine: Routine, target: Target) -> Routine:
    backend = backend_for(target)
    return routine.map_kernels(lambda kernel: backend.lower(kernel) if backend.needs_lowering(kernel) else kernel)


def lower_kernels(
    routines: Mapping[RoutineKey, Routine], targets: Mapping[str, Target], on_routine: OnRoutine
) -> dict[RoutineKey, Routine]:
    lowered = dict(routines)
    for key, routine in routines.items():
        target = targets[key.job.device]
        if any(map(backend_for(target).needs_lowering, routine.kernels)):
            lowered[key] = lower_routine(routine, target)
            on_routine(lowered[key], key.job.device)
    return lowered


def bind_kernels(program: Program, routines: Mapping[RoutineKey, Routine]) -> Program:
    """Replaces each launch by those of its routine, and adds buffers for that routine's temporaries."""
    buffers = list(program.buffers)

    def bound(launch: Launch) -> Iterator[Launch]:
        routine, request = routines[routine_key(launch)], launch.requests[0]
        slots = (*launch.buffers, *range(len(buffers), len(buffers) + len(routine.temporaries)))
        buffers.extend(Buffer(slot.dtype, slot.shape, slot.strides, launch.device) for slot in routine.temporaries)
        failures = tuple(replace(what, origin=request.origins.get(node)) for node, what in routine.failures)
        every = tuple(request.originals.values())  # a template makes its operands' checks in its own name
        checked = tuple(
            (request.originals[node],) if node in request.originals and not isinstance(node, Template) else every
            for node, _ in routine.failures
        )
        for variants in routine.launches:
            yield Launch(launch.device, variants, slots, failures, launch.origins, launch.requests, checked)

    steps: list[Step] = []
    for step in program.steps:
        steps += bound(step) if isinstance(step, Launch) else [step]
    return replace(program, buffers=tuple(buffers), steps=tuple(steps))
