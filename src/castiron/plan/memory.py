"""Gives each buffer its memory, and adds the steps that allocate and release it.

Small intermediates lie at planned offsets in a workspace, which costs one allocation. A large one is a tensor of its
own: beside its kernels an allocation is free, and its memory goes back at once, to be used by whatever comes next.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from castiron.ir.builder import symbols_in
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Symbol, ceildiv, estimate, nonnegative, total
from castiron.ir.layout import span
from castiron.ir.program import Allocate, Buffer, Invoke, Launch, Program, ReadBack, Release, Require, Step
from castiron.ir.target import Target


def size_of(buffer: Buffer) -> Index:
    return span(buffer.shape, buffer.strides) * buffer.dtype.size


def buffers_of(step: Step) -> Iterator[int]:
    if isinstance(step, Launch):
        yield from step.buffers
    elif isinstance(step, ReadBack):
        yield from (view.buffer for view in step.views)
    elif isinstance(step, Invoke):
        yield from (view.buffer for view in step.operands)
        yield from (buffer for buffer in step.results if buffer is not None)


@dataclass
class _Part:
    size: Index
    buffers: list[int]
    free_after: int


@dataclass
class _Workspace:
    parts: list[_Part] = field(default_factory=list)

    def add(self, buffer: int, size: Index, first: int, last: int) -> None:
        """Reuses the smallest free part that is large enough, the most recently used first as it may be in cache."""
        free = (part for part in self.parts if part.free_after < first and estimate(part.size) >= estimate(size))
        likely = sorted(free, key=lambda part: (estimate(part.size), -part.free_after))
        part = next((part for part in likely if nonnegative(part.size - size)), None)  # a proof is slow
        if part is None:
            self.parts.append(_Part(size, [buffer], last))
            return
        part.buffers.append(buffer)
        part.free_after = last


def root_of(buffers: Sequence[Buffer], number: int) -> int:
    """The buffer itself, or the workspace that it is a part of."""
    return within[0] if (within := buffers[number].within) else number


def lifetimes_of(steps: Sequence[Step], buffers: Sequence[Buffer]) -> dict[int, tuple[int, int]]:
    """The first and the last step that use each root."""
    lifetimes: dict[int, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        for buffer in (root_of(buffers, used) for used in buffers_of(step)):
            lifetimes[buffer] = (lifetimes.get(buffer, (number, 0))[0], number)
    return lifetimes


def _settling(steps: Sequence[Step]) -> dict[Symbol, list[int]]:
    """The steps that define each symbol or check it. Before its checks, a size such as n - m may be below zero."""
    found: dict[Symbol, list[int]] = defaultdict(list)
    for number, step in enumerate(steps):
        if isinstance(step, Require):
            symbols: Iterable[Symbol] = symbols_in(step.condition)
        else:
            symbols = step.symbols if isinstance(step, ReadBack) else getattr(step, "defines", ())
        for symbol in symbols:
            found[symbol].append(number)
    return found


def plan_memory(program: Program, targets: Mapping[str, Target]) -> Program:
    steps, buffers = program.steps, list(program.buffers)
    lifetimes, settling = lifetimes_of(steps, buffers), _settling(steps)
    returned = program.returned_buffers
    invokes = [step for step in steps if isinstance(step, Invoke)]
    given = {*program.inputs.values(), *program.constants, *(buffer for step in invokes for buffer in step.results)}
    lent = {view.buffer for step in invokes for view in step.operands}  # an operator may keep these
    for buffer in returned - set(lifetimes):
        lifetimes[buffer] = (len(steps), len(steps))

    workspaces: dict[tuple[str, int], _Workspace] = {}  # one for each device and each step that sizes must wait for
    for buffer, (first, last) in lifetimes.items():
        device, size = buffers[buffer].device, ceildiv(size_of(buffers[buffer]), 64) * 64
        if buffer not in given | returned | lent and estimate(size) <= targets[device].heuristics.largest_in_workspace:
            epoch = max((n for symbol in symbols_in(size) for n in settling[symbol] if n < first), default=-1)
            workspaces.setdefault((device, epoch), _Workspace()).add(buffer, size, first, last)
    for (device, _), workspace in workspaces.items():
        start: Index = 0
        spans = [lifetimes.pop(buffer) for part in workspace.parts for buffer in part.buffers]
        for part in workspace.parts:
            for buffer in part.buffers:
                buffers[buffer] = replace(buffers[buffer], within=(len(buffers), start))
            start = total((start, part.size))
        lifetimes[len(buffers)] = (min(first for first, _ in spans), max(last for _, last in spans))
        buffers.append(Buffer(DType.U8, (start,), (1,), device))

    around: list[tuple[list[Step], list[Step]]] = [([], []) for _ in range(len(steps) + 1)]
    for buffer, (first, last) in lifetimes.items():
        if buffer not in given:
            around[first][0].append(Allocate(buffer))
        if buffer not in returned and buffer not in program.constants:
            around[last][1].append(Release(buffer))
    planned = [each for n, (before, after) in enumerate(around) for each in (*before, *steps[n : n + 1], *after)]
    return replace(program, buffers=tuple(buffers), steps=tuple(planned))
