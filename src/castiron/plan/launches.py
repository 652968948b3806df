"""Turns jobs into Launch steps, building one routine for each distinct job."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from castiron.ir.builder import Builder
from castiron.ir.graph import Node, Origin, Template
from castiron.ir.index import estimate
from castiron.ir.program import Launch
from castiron.ir.target import Target
from castiron.kernels.build import build_routine
from castiron.kernels.multi_tensor import multi_tensor_routine
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.plan.horizontal_fusion import FEWEST, Work, packs
from castiron.schedule.flat import flat_job, is_flat
from castiron.schedule.jobs import Job, Slot

Made = Callable[[Routine, str], None]  # is shown each new routine and its device, so that building it can begin


@dataclass(frozen=True)
class Request:
    """A job to run on some buffers."""

    job: Job
    buffers: tuple[int, ...]
    origins: Mapping[Node, Origin]  # of the job's nodes
    refusals: Mapping[int, str] = field(default_factory=dict)  # why it isn't fused with the maker of a buffer
    originals: Mapping[Node, Node] = field(default_factory=dict)  # the graph's node for each of the job's


def kernel_name(origins: Iterable[Origin]) -> str:
    """The first and the last operators, without their namespaces. Casts count only if there is nothing else."""
    operators = (origin.operator.split(".")[:2][-1] for origin in origins)
    words = dict.fromkeys(re.sub(r"\W+", "_", operator, flags=re.ASCII).strip("_") for operator in operators)
    kept = [word for word in words if word not in ("", "convert_element_type", "to_copy")] or list(filter(None, words))
    return "_".join(["fused", *kept[:2], *kept[2:][-3:]])[:100]


class Launcher:
    def __init__(
        self,
        targets: Mapping[str, Target],
        options: Options,
        new_buffer: Callable[[Slot, str], int],
        made: Made | None = None,
    ) -> None:
        self._made = made or (lambda routine, device: None)
        self._targets, self._options, self._new_buffer = targets, options, new_buffer
        self._routines: dict[object, Routine] = {}
        self._flat: dict[Job, Job] = {}
        self._flat_nodes = Builder()

    def launches(self, requests: Sequence[Request]) -> Iterator[Launch]:
        """For requests with no other step between them."""
        is_plain = {job: is_flat(job) for job in {request.job for request in requests}}
        run: list[Request] = []
        for request in requests:
            if is_plain[request.job]:
                run.append(request)
            else:
                yield from self._packed(run)
                yield from self._alone(request)
                run = []
        yield from self._packed(run)

    def _alone(self, request: Request) -> Iterator[Launch]:
        job, origins = request.job, tuple(dict.fromkeys(request.origins.values()))
        device = job.members[0].node.device
        if job not in self._routines:
            self._routines[job] = build_routine(job, self._targets[device], self._options, kernel_name(origins))
            self._made(self._routines[job], device)
        routine = self._routines[job]
        buffers = (*request.buffers, *(self._new_buffer(slot, device) for slot in routine.temporaries))
        failures = tuple(replace(what, origin=request.origins.get(node)) for node, what in routine.failures)
        every = tuple(request.originals.values())  # a template makes its operands' checks in its own name
        checked = tuple(
            (request.originals[node],) if node in request.originals and not isinstance(node, Template) else every
            for node, _ in routine.failures
        )
        return (Launch(device, each, buffers, failures, origins, (request,), checked) for each in routine.launches)

    def _packed(self, requests: Sequence[Request]) -> Iterator[Launch]:
        works = list(map(self._work, requests)) if len(requests) >= FEWEST else []
        for numbers in packs(works) if works else ([n] for n in range(len(requests))):
            pack = [requests[number] for number in numbers]
            if len(pack) == 1:
                yield from self._alone(pack[0])
                continue
            job, origins = self._flat[pack[0].job], tuple(dict.fromkeys(pack[0].origins.values()))
            device, lengths = job.members[0].node.device, tuple(estimate(r.job.members[0].points) for r in pack)
            if (job, lengths) not in self._routines:
                self._routines[job, lengths] = multi_tensor_routine(
                    job, lengths, self._targets[device], kernel_name(origins)
                )
                self._made(self._routines[job, lengths], device)
            (variants,) = self._routines[job, lengths].launches
            yield Launch(device, variants, sum((request.buffers for request in pack), ()), (), origins, tuple(pack))

    def _work(self, request: Request) -> Work:
        job, buffers = request.job, request.buffers
        if job not in self._flat:
            self._flat[job] = flat_job(job, self._flat_nodes)
        reads = frozenset(buffer for slot, buffer in enumerate(buffers) if slot not in job.stores)
        writes = frozenset(buffers[slot] for slot in job.stores if slot is not None)
        return Work(self._flat[job], reads, writes, len(buffers))
