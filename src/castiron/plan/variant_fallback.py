"""Drops the variants that the toolchain refuses. A launch's later variants ask less of the GPU than its first."""

import warnings
from collections.abc import Callable, Container
from dataclasses import replace
from typing import TypeVar

from castiron.errors import RefusedError
from castiron.ir.operators import Region
from castiron.ir.program import Invoke, Launch, Program, Step, all_steps

T = TypeVar("T")


def _without(program: Program, refused: Container[object]) -> Program:
    def step_without(step: Step) -> Step:
        if isinstance(step, Invoke) and isinstance(region := step.operator, Region):
            first, second = (_without(body, refused) for body in region.bodies)
            return replace(step, operator=replace(region, bodies=(first, second)))
        if isinstance(step, Launch):
            return replace(step, variants=tuple(x for x in step.variants if x.kernel not in refused))
        return step

    return replace(program, steps=tuple(map(step_without, program.steps)))


def build_with_fallback(program: Program, build: Callable[[Program], T]) -> T:
    """`build` of the program, or else of what is left of it. It is an error if a launch's last variant is refused."""
    try:
        return build(program)
    except RefusedError as error:
        launches = [step for step in all_steps(program) if isinstance(step, Launch)]
        if not error.kernels or any(step.variants[-1].kernel in error.kernels for step in launches):
            raise
        warnings.warn(f"castiron uses a slower, more general kernel, because {error}", RuntimeWarning, stacklevel=1)
        return build(_without(program, error.kernels))
