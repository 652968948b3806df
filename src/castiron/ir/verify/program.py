"""The rules of a Program."""

from collections.abc import Mapping

from castiron.ir.dtype import DType
from castiron.ir.index import nonnegative
from castiron.ir.kernel import Fail, Kernel, statements
from castiron.ir.operators import Region
from castiron.ir.program import Allocate, Invoke, Launch, Program, ReadBack, Release, Require, Step, View
from castiron.ir.target import Target
from castiron.ir.verify.kernel import verify_kernel, written_arguments
from castiron.ir.verify.rules import bound_symbols, inside, require, require_defined, require_layout, require_region


def verify_program(
    program: Program,
    targets: Mapping[str, Target] | None = None,
    *,
    has_kernels: bool = True,
    has_memory: bool = True,
    verified: set[Kernel] | None = None,
) -> None:
    """Verifies its kernels too: against their targets, if those are given, by device.

    A program that the pipeline is still working on may lack its kernels, or its steps that allocate and release.
    Kernels in `verified` are skipped, and the others are added to it.
    """
    state = _State(program, targets or {}, has_kernels, has_memory, set() if verified is None else verified)
    for argument, buffer in program.inputs.items():
        require(0 <= argument < program.arguments, f"there is no argument {argument}")
        state.make(buffer)
    for buffer in program.constants:
        state.make(buffer)
    with inside(lambda: f"step {number}, a {type(program.steps[number]).__name__}"):
        for number in range(len(program.steps)):
            state.step(program.steps[number])
    for item in program.returns:
        if isinstance(item, View):
            state.view(item)
            require(program.buffers[item.buffer].within is None, "a part of a workspace is returned")
        elif item is not None:
            require_defined([item], state.known)


class _State:
    def __init__(
        self,
        program: Program,
        targets: Mapping[str, Target],
        has_kernels: bool,
        has_memory: bool,
        verified: set[Kernel],
    ) -> None:
        self.program, self.targets, self.verified = program, targets, verified
        self.has_kernels, self.has_memory = has_kernels, has_memory
        self.known = bound_symbols(program.bindings, program.arguments)
        self.live: set[int] = set()
        self.inputs = set(program.inputs.values())
        self.read_only = {buffer for argument, buffer in program.inputs.items() if argument not in program.written}
        self.read_only.update(program.constants)

    def make(self, number: int) -> None:
        require(0 <= number < len(self.program.buffers), f"there is no buffer {number}")
        buffer = self.program.buffers[number]
        require(number not in self.live and buffer.within is None, f"buffer {number} already has memory")
        require_layout(buffer.shape, buffer.strides, self.known)
        self.live.add(number)

    def use(self, number: int) -> None:
        require(0 <= number < len(self.program.buffers), f"there is no buffer {number}")
        buffer = self.program.buffers[number]
        if buffer.within is not None:
            number, offset = buffer.within
            require_layout(buffer.shape, buffer.strides, self.known)
            require_defined([offset], self.known)
            require(not isinstance(offset, int) or offset % 64 == 0, "a part of a workspace is misaligned")
            require(self.program.buffers[number].device == buffer.device, "a workspace is on another device")
        if not self.has_memory and number not in self.live:
            self.make(number)
        require(number in self.live, f"buffer {number} is used before it is made or after it is released")

    def view(self, view: View) -> None:
        self.use(view.buffer)
        require_layout(view.shape, view.strides, self.known)
        require_defined([view.offset], self.known)

    def step(self, step: Step) -> None:
        match step:
            case Allocate():
                self.make(step.buffer)
            case Release():
                require(step.buffer in self.live, f"buffer {step.buffer} has no memory to release")
                self.live.remove(step.buffer)
            case Launch():
                self.launch(step)
            case Invoke():
                self.invoke(step)
            case ReadBack():
                require(len(step.symbols) == len(step.views), "there must be one view for each symbol")
                for view in step.views:
                    self.view(view)
                    require(view.dtype is DType.I64 and set(view.shape) <= {1}, "a size is read from one int64")
                self.known.update(step.symbols)
            case _:
                require(isinstance(step, Require), "there is no such step")
                require_defined([step.condition], self.known)

    def invoke(self, step: Invoke) -> None:
        require_defined(step.sizes, self.known)
        for operand in step.operands:
            self.view(operand)
        if isinstance(step.operator, Region):
            require_region(step.operator, len(step.operands) + len(step.sizes), len(step.results) + len(step.defines))
            for body in step.operator.bodies:
                require(not body.written, "a body writes its inputs")
                verify_program(body, self.targets, verified=self.verified)
        self.known.update(step.defines)
        for result in step.results:
            if result is not None:
                self.make(result)

    def launch(self, launch: Launch) -> None:
        for number in launch.buffers:
            self.use(number)
            require(self.program.buffers[number].device == launch.device, f"buffer {number} is on another device")
        if not self.has_kernels:
            return
        require(launch.variants, "there is no variant")
        for variant in launch.variants:
            kernel = variant.kernel
            if kernel not in self.verified:
                verify_kernel(kernel, self.targets.get(launch.device))
                self.verified.add(kernel)
            require_defined((*variant.sizes, *variant.when), self.known)
            require(len(variant.sizes) == len(kernel.sizes), f"{kernel.name} takes {len(kernel.sizes)} sizes")
            require(all(0 <= x.slot < len(launch.buffers) for x in kernel.arguments), f"{kernel.name} lacks a buffer")
            codes = [s.code for s in statements(kernel.body) if isinstance(s, Fail)]
            require(
                all(0 <= code < len(launch.failures) for code in codes), f"there is no failure {max(codes, default=0)}"
            )
            written = (launch.buffers[argument.slot] for argument in written_arguments(kernel))
            require(self.read_only.isdisjoint(written), f"{kernel.name} writes what it may not")
        last = launch.variants[-1]
        needs_aligned = {launch.buffers[argument.slot] for argument in last.kernel.arguments if argument.aligned}
        require(all(map(nonnegative, last.when)) and not needs_aligned & self.inputs, "the last variant isn't general")
