"""Horizontal fusion: pointwise launches that do the same to unrelated tensors share a multi-tensor kernel."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby

from castiron.ir.builder import Builder
from castiron.ir.program import Launch, Program, Step
from castiron.plan.requests import Request, launch_of
from castiron.schedule.flat import flat_job, is_flat
from castiron.schedule.jobs import Job

_FEWEST = 4  # launches; a guess at where saving them outweighs having a kernel specialised for each shape
_MOST_BUFFERS = 400  # a CUDA kernel's parameters must fit in 4 kB


@dataclass(frozen=True)
class _Work:
    flat: Job  # equal for launches that could share a kernel
    reads: frozenset[int]
    writes: frozenset[int]
    slots: int


def fuse_horizontally(program: Program) -> Program:
    builder = Builder()
    is_pointwise, flatten = cache(is_flat), cache(lambda job: flat_job(job, builder))

    def work(request: Request) -> _Work:
        job, buffers = request.job, request.buffers
        reads = frozenset(buffer for slot, buffer in enumerate(buffers) if slot not in job.stores)
        writes = frozenset(buffers[slot] for slot in job.stores if slot is not None)
        return _Work(flatten(job), reads, writes, len(buffers))

    def fused(requests: Sequence[Request]) -> Iterator[Launch]:
        works = list(map(work, requests))
        for numbers in _batches(works):
            flat = works[numbers[0]].flat if len(numbers) > 1 else None
            yield launch_of(*(replace(requests[number], flat=flat) for number in numbers))

    steps: list[Step] = []
    for may_fuse, found in groupby(program.steps, lambda x: isinstance(x, Launch) and is_pointwise(x.requests[0].job)):
        run = list(found)
        requests = [step.requests[0] for step in run if may_fuse and isinstance(step, Launch)]
        steps += fused(requests) if len(requests) >= _FEWEST else run
    return replace(program, steps=tuple(steps))


def _batches(works: Sequence[_Work]) -> Iterator[list[int]]:
    """The numbers of the works for each launch, in an order that respects what they read and write."""
    written: dict[int, int] = defaultdict(int)  # buffer -> the first level at which it may be touched again
    read: dict[int, int] = defaultdict(int)
    alike: dict[tuple[int, Job], list[int]] = defaultdict(list)
    for number, work in enumerate(works):
        level = max([0, *(written[b] for b in work.reads | work.writes), *(read[b] for b in work.writes)])
        written |= dict.fromkeys(work.writes, level + 1)
        read |= {buffer: max(read[buffer], level + 1) for buffer in work.reads}
        alike[level, work.flat].append(number)
    if all(len(numbers) < _FEWEST for numbers in alike.values()):
        yield from ([number] for number in range(len(works)))  # the given order needs the least memory
        return
    for _, numbers in sorted(alike.items(), key=lambda item: item[0][0]):
        most = max(_MOST_BUFFERS // works[numbers[0]].slots, 1) if len(numbers) >= _FEWEST else 1
        yield from (numbers[start : start + most] for start in range(0, len(numbers), most))
