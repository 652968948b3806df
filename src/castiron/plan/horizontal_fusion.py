"""Horizontal fusion: launches that do the same to unrelated tensors share a multi-tensor kernel.

One sweep hoists each such launch into an earlier one of its kind, and a second sinks what is left into a later one. So
casts of weights gather at the start, and the kernels that finish gradients at the end.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from castiron.ir.builder import Builder
from castiron.ir.graph import Map
from castiron.ir.index import estimate
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, Program, Step
from castiron.ir.target import Target
from castiron.kernels.generic_job import generalise, is_candidate
from castiron.plan.memory import buffers_of, size_of
from castiron.plan.memory_budget import MemoryBudget
from castiron.plan.requests import Request, launch_of
from castiron.schedule.jobs import Job

_FEWEST = 4  # launches; a guess at where saving them outweighs having a kernel specialised for each shape
_MOST_BUFFERS = 400  # a CUDA kernel's parameters must fit in 4 kB
# A launch that takes longer than so many empty ones stays where it is. Apart from its neighbours it would miss the
# cache for about a third of its traffic, which then costs more than the launch that is saved.
_SMALL_LAUNCHES = 4


@dataclass
class _Batch:
    """One step, or launches that will share a kernel."""

    time: int  # the number of the step in whose place it runs
    reads: set[int]
    writes: set[int]
    is_barrier: bool = False  # no launch may pass it
    is_pointwise: bool = False  # even a large launch may pass it
    requests: list[Request] = field(default_factory=list)  # with equal generic jobs; none if the step can't share
    is_small: bool = False

    @property
    def kind(self) -> Job | None:
        return self.requests[0].generic.job if self.requests and self.requests[0].generic else None


def fuse_horizontally(program: Program, targets: Mapping[str, Target]) -> Program:
    sharing = _sharing_requests(program, targets)
    if not sharing:
        return program
    batches = _gathered(program, sharing, targets)
    # Launches that found too few others gain nothing by having moved, so they get their places back.
    few = {id(request) for batch in batches if len(batch.requests) < _FEWEST for request in batch.requests}
    if any(1 < len(batch.requests) < _FEWEST for batch in batches):
        batches = _gathered(program, {n: x for n, x in sharing.items() if id(x) not in few}, targets)
    return replace(program, steps=tuple(step for batch in batches for step in _steps(batch, program)))


def _steps(batch: _Batch, program: Program) -> Iterator[Step]:
    if len(batch.requests) >= _FEWEST:  # equal sizes go side by side, where the kernel looks them up once
        yield launch_of(*sorted(batch.requests, key=lambda x: x.generic.sizes if x.generic else (), reverse=True))
    elif batch.requests:
        yield from (launch_of(replace(request, generic=None)) for request in batch.requests)
    else:
        yield program.steps[batch.time]


def _is_small(launch: Launch | Request, program: Program, target: Target) -> bool:
    """Whether its launch is a good part of its time. A CPU calls a small kernel for next to nothing."""
    traffic = sum(estimate(size_of(program.buffers[buffer])) for buffer in launch.buffers)
    return target.is_simt and traffic <= _SMALL_LAUNCHES * target.launch_time * target.memory_rate * target.processors


def _sharing_requests(program: Program, targets: Mapping[str, Target]) -> dict[int, Request]:
    """By step, the requests that have enough of their kind, each with its generic job."""
    builder, launches = Builder(), {n: x for n, x in enumerate(program.steps) if isinstance(x, Launch)}
    outlines = {n: (x.device, *(slot.dtype for slot in x.requests[0].job.slots)) for n, x in launches.items()}
    alike = Counter(outlines.values())  # counted first, since a generic job takes longer to find
    generic_of = cache(lambda job: generalise(job, builder) if is_candidate(job) else None)
    found: dict[int, Request] = {}
    for n, launch in launches.items():
        generic = generic_of(launch.requests[0].job) if alike[outlines[n]] >= _FEWEST else None
        # A multi-tensor kernel is as fast as any other only if it is flat.
        if generic and (generic.is_flat or _is_small(launch, program, targets[launch.device])):
            found[n] = replace(launch.requests[0], generic=generic)
    kinds = {n: request.generic.job for n, request in found.items() if request.generic}
    counts = Counter(kinds.values())
    return {n: request for n, request in found.items() if counts[kinds[n]] >= _FEWEST}


def _gathered(program: Program, sharing: Mapping[int, Request], targets: Mapping[str, Target]) -> list[_Batch]:
    batches = [_batch(time, step, program) for time, step in enumerate(program.steps)]
    for time, request in sharing.items():
        batches[time].requests = [request]
        batches[time].is_small = _is_small(request, program, targets[request.job.device])
    devices = {request.job.device for request in sharing.values()}
    budgets = {device: MemoryBudget(program, device, targets[device]) for device in devices}
    return _hoisted(reversed(_hoisted(batches, budgets)), budgets)[::-1]


def _batch(time: int, step: Step, program: Program) -> _Batch:
    if isinstance(step, Launch):
        request = step.requests[0]
        writes = {request.buffers[slot] for slot in request.job.stores if slot is not None}
        writes |= {old for n in writes if (old := program.buffers[n].replaces) in request.buffers and old is not None}
        is_pointwise = all(isinstance(member.node, Map) for member in request.job.members)
        return _Batch(time, set(request.buffers) - writes, writes, is_pointwise=is_pointwise)
    # Nothing passes a check, a size that comes from data, control flow, or a call that may have other effects.
    is_plain = (
        isinstance(step, Invoke)
        and step.pure
        and not step.defines
        and isinstance(step.operator, Host)
        and step.operator.kind in ("library", "fallback")
    )
    return _Batch(time, set(), set(buffers_of(step)), not is_plain)  # a call may write over any of its operands


def _hoisted(batches: Iterable[_Batch], budgets: Mapping[str, MemoryBudget]) -> list[_Batch]:
    """Merges each batch into an earlier one where it can. Conflicts are symmetric, so in reverse this sinks them."""
    placed: list[_Batch] = []
    # All of these are places in `placed`. The limits are those just past the last step of some sort.
    of_kind: dict[Job | None, list[int]] = defaultdict(list)
    past_write: dict[int, int] = defaultdict(int)
    past_use: dict[int, int] = defaultdict(int)
    past_barrier = past_fixed = 0
    for batch in batches:
        place = len(placed)
        if kind := batch.kind:
            conflicts = [*(past_write[x] for x in batch.reads), *(past_use[x] for x in batch.writes)]
            others = of_kind[kind]
            first = bisect_left(others, max(past_barrier if batch.is_small else past_fixed, *conflicts))
            # The earliest leaves most freedom to what depends on it, and the latest needs the least memory.
            choices = dict.fromkeys((others[first], others[-1]) if first < len(others) else ())
            place = next((n for n in choices if _joins(batch, placed[n], budgets[kind.device])), place)
            others += [place] * (place == len(placed))
        elif not batch.is_pointwise:
            past_fixed, past_barrier = place + 1, place + 1 if batch.is_barrier else past_barrier
        placed += [batch] * (place == len(placed))
        past_write |= dict.fromkeys(batch.writes, place + 1)
        past_use |= {buffer: max(past_use[buffer], place + 1) for buffer in batch.reads | batch.writes}
    return placed


def _joins(batch: _Batch, other: _Batch, budget: MemoryBudget) -> bool:
    """Adds a batch to another, if the kernel's parameters and the memory allow."""
    if (len(batch.requests) + len(other.requests)) * len(batch.requests[0].buffers) > _MOST_BUFFERS:
        return False
    if not budget.move(batch.reads, batch.writes, batch.time, other.time):
        return False
    other.requests += batch.requests
    other.reads |= batch.reads
    other.writes |= batch.writes
    other.is_small &= batch.is_small
    return True
