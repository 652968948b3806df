"""The Program interpreter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.interpret.indices import Variables
from castiron.interpret.kernel import run_kernel
from castiron.interpret.memory import check_layout, fresh, from_bytes, returned_window, window
from castiron.interpret.operators import run_operator
from castiron.interpret.scalars import error_of
from castiron.ir.program import Allocate, Invoke, Launch, Program, ReadBack, Release, Require, Step, Variant, View
from castiron.ir.target import Target

Observer = Callable[[Launch, Variant, Sequence[Tensor]], None]


def run_program(
    program: Program, args: Sequence[Any], targets: Mapping[str, Target] | None = None, observe: Observer | None = None
) -> list[Any]:
    """What the program returns. `observe` sees each launch's buffers when it has run.

    With the `targets` that it was compiled for, by device, kernels are held to the rules of their target too.
    """
    if len(args) != program.arguments:
        raise InternalError(f"the program takes {program.arguments} arguments, not {len(args)}")
    run = _Run(program, targets or {}, observe)
    run.sizes.bind(program.bindings, args)
    for argument, number in program.inputs.items():
        run.adopt(number, args[argument], f"argument {argument}")
    for number, data in program.constants.items():
        run.live[number] = run.laid_out(number, from_bytes(data))
    with torch.no_grad():
        for step in program.steps:
            run.step(step)
    return [
        None if x is None else run.view(x, returned_window) if isinstance(x, View) else run.sizes(x)
        for x in program.returns
    ]


class _Run:
    def __init__(self, program: Program, targets: Mapping[str, Target], observe: Observer | None) -> None:
        self.program, self.targets, self.observe = program, targets, observe
        self.sizes = Variables()
        self.live: dict[int, Tensor] = {}

    def laid_out(self, number: int, memory: Tensor, offset: int = 0) -> Tensor:
        buffer = self.program.buffers[number]
        return window(memory, buffer.dtype, self.sizes.ints(buffer.shape), self.sizes.ints(buffer.strides), offset)

    def adopt(self, number: int, tensor: Tensor, what: str) -> None:
        buffer = self.program.buffers[number]
        check_layout(what, tensor, buffer.dtype, self.sizes.ints(buffer.shape), self.sizes.ints(buffer.strides))
        self.live[number] = self.laid_out(number, tensor)

    def tensor(self, number: int) -> Tensor:
        buffer = self.program.buffers[number]
        if buffer.within is not None:
            offset = self.sizes(buffer.within[1])
            if offset % 64:
                raise InternalError(
                    f"buffer {number} starts at byte {offset} of its workspace, not at a multiple of 64"
                )
            return self.laid_out(number, self.tensor(buffer.within[0]), offset // buffer.dtype.size)
        if number not in self.live:
            raise InternalError(f"buffer {number} is used before it is made or after it is released")
        return self.live[number]

    def view(self, view: View, look: Callable[..., Tensor] = window) -> Tensor:
        shape, strides = self.sizes.ints(view.shape), self.sizes.ints(view.strides)
        return look(self.tensor(view.buffer), view.dtype, shape, strides, self.sizes(view.offset))

    def step(self, step: Step) -> None:
        match step:
            case Allocate():
                buffer = self.program.buffers[step.buffer]
                shape, strides = self.sizes.ints(buffer.shape), self.sizes.ints(buffer.strides)
                self.live[step.buffer] = memory = fresh(buffer.dtype, shape, strides)
                if (old := buffer.replaces) is not None and old not in self.program.returned_buffers:
                    self.live[old] = self.laid_out(old, memory).copy_(self.live[old])  # as if it were donated
            case Release():
                self.tensor(step.buffer)
                del self.live[step.buffer]
            case Launch():
                self._launch(step)
            case Invoke():
                self._invoke(step)
            case ReadBack():
                self.sizes.define(step.symbols, map(self.view, step.views))
            case Require():
                if self.sizes(step.condition) < 0:
                    raise error_of(step.failure)
            case _:
                raise InternalError(f"the interpreter doesn't know {type(step).__name__}")

    def _launch(self, launch: Launch) -> None:
        buffers = [self.tensor(number) for number in launch.buffers]
        for variant in launch.variants:
            aligned = all(buffers[x.slot].data_ptr() % 16 == 0 for x in variant.kernel.arguments if x.aligned)
            if aligned and min(self.sizes.ints(variant.when), default=0) >= 0:
                break
        else:
            raise InternalError(f"no variant of {launch.variants[-1].kernel.name} may be run")
        code = run_kernel(variant.kernel, buffers, self.sizes.ints(variant.sizes), self.targets.get(launch.device))
        if code is not None:
            raise error_of(launch.failures[code])
        if self.observe:
            self.observe(launch, variant, buffers)

    def _invoke(self, step: Invoke) -> None:
        def run_body(body: Program, args: list[Any]) -> list[Any]:
            return run_program(body, args, self.targets, self.observe)

        operands = [self.view(operand) for operand in step.operands]
        results = run_operator(step.operator, operands, self.sizes.ints(step.sizes), len(step.results), run_body)
        self.sizes.define(step.defines, results[len(results) - len(step.defines) :])
        for number, tensor in zip(step.results, results, strict=False):
            if number is not None:
                self.adopt(number, tensor, f"a result of {step.operator.name}")
