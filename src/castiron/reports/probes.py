"""Checks each kernel as it runs, against the Graph interpreter's result for the same inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from castiron.interpret.graph import Evaluation
from castiron.interpret.indices import Variables
from castiron.interpret.memory import byte_span, flat, window
from castiron.interpret.partials import finished
from castiron.interpret.program import run_program
from castiron.ir.builder import symbols_in
from castiron.ir.dtype import DType
from castiron.ir.graph import Binding, Computed, Input, Map, Node, Reduce, Update
from castiron.ir.index import Symbol, product
from castiron.ir.layout import axes
from castiron.ir.operators import Host, Region
from castiron.ir.partial import Moments, Partial
from castiron.ir.program import Buffer, Invoke, Launch, Program, Step, View
from castiron.ir.scalar import Apply, Load, Scalar, position, walk
from castiron.ir.target import Target
from castiron.plan.requests import Request
from castiron.reports.tolerance import allowance, mismatch
from castiron.schedule.jobs import Job

_STEPS = ("floor", "ceil", "trunc", "round", "remainder", "copysign")
_EXACT = ("cast", "bitcast", "select", "neg", "abs", "max", "min")


def _nodes(job: Job) -> list[Node]:
    """The members and all that is computed in them, each after its sources."""
    found: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in found:
            for source in node.sources:
                visit(source)
            found[node] = None

    for member in job.members:
        visit(member.node)
    return list(found)


def _reference_values(
    job: Job, slots: Sequence[Tensor], sizes: Mapping[Symbol, int], precise: bool
) -> dict[Node, Tensor]:
    """The reference value of each node. A Partial gets the value that its partial results reduce to."""
    run = Evaluation(precise=precise)
    run.sizes.define(sizes, sizes.values())
    slots = [slot.double() if precise and slot.is_floating_point() else slot for slot in slots]
    stores: dict[Node, Any] = {member.node: slot for member, slot in zip(job.members, job.stores, strict=True)}
    for node in _nodes(job):
        if isinstance(node, Update) and isinstance(node.base, Input):
            run.values[node.base] = slots[stores[node]]
        if isinstance(node, Partial):
            whole = Reduce(node.shape[1:], node.dtype, node.device, node.extents, node.op, node.body)
            run.step(whole, None)
            run.values[node] = run.values[whole]
            if isinstance(node, Moments):
                mean = Load(whole, axes(whole.shape)) / position(product(node.extents)).to(node.dtype)
                run.step(squares := replace(whole, body=(node.body - mean) * (node.body - mean)), None)
                run.values[node] = torch.stack([run.values[whole], run.values[squares]])
        elif isinstance(node, Input):
            run.values[node] = slots[node.argument]
        else:
            run.step(node, None)
    return run.values


def _is_ill_conditioned(job: Job) -> bool:
    """Whether the least change in rounding, or in the order of writes, could make a large change to a result."""
    rounded: set[Node | Scalar] = set()
    for node in (node for node in _nodes(job) if isinstance(node, Computed)):
        for part in walk(*node.scalars):
            if not rounded.isdisjoint([part.node] if isinstance(part, Load) else part.children):
                if isinstance(part, Apply) and (part.op in _STEPS or not part.dtype.is_float or part.dtype.size == 1):
                    return True
                rounded.add(part)
            elif isinstance(part, Apply) and part.dtype.is_float and part.op not in _EXACT:
                rounded.add(part)
        if not rounded.isdisjoint(node.scalars) or (node.dtype.is_float and not isinstance(node, Map)):
            rounded.add(node)
        if isinstance(node, Update) and node.may_collide and node.device != "cpu":
            return True
        if node in rounded and not node.dtype.is_float:  # the indices of a sort
            return True
    return False


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The launches that serve some requests, with copies on the CPU of all that they were given."""

    requests: Sequence[Request]
    launches: tuple[Launch, ...]
    buffers: Mapping[int, Buffer]
    tensors: Mapping[int, Tensor]  # by buffer
    sizes: Mapping[Symbol, int]

    def _slots(self, request: Request, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        ints = Variables(dict(self.sizes.items())).ints
        pairs = zip(request.job.slots, request.buffers, strict=True)
        return [window(tensors[buffer], slot.dtype, ints(slot.shape), ints(slot.strides)) for slot, buffer in pairs]

    def judge(self, after: Mapping[int, Tensor]) -> "Suspect | None":
        """Compares the buffers after a run with their reference values."""
        for request in self.requests:
            job, before, results = request.job, self._slots(request, self.tensors), self._slots(request, after)
            baseline, exact = (_reference_values(job, before, self.sizes, precise) for precise in (False, True))
            dtypes = [slot.dtype for slot in before if slot.is_floating_point() and slot.itemsize > 1]
            dtypes += [torch.float16] * any(not getattr(node, "exact", True) for node in baseline)  # as precise as TF32
            for slot, member in dict(zip(job.stores, job.members, strict=True)).items():
                if slot is not None:
                    node = member.node
                    found = finished(node, results[slot]) if isinstance(node, Partial) else results[slot]
                    if wrong := mismatch(found, [baseline[node]], exact[node], max(map(allowance, dtypes), default=0)):
                        return Suspect(self, wrong, not _is_ill_conditioned(job))
        return None

    def interpreted(self, targets: Mapping[str, Target]) -> dict[int, Tensor]:
        """The buffers after the launches have run in the kernel interpreter."""
        after = {number: _copied(tensor) for number, tensor in self.tensors.items()}
        unused = Buffer(DType.U8, (), (), "cpu")
        buffers = tuple(replace(self.buffers.get(n, unused), within=None) for n in range(max(self.buffers) + 1))
        bindings = tuple(Binding(symbol, len(after) + n, "value") for n, symbol in enumerate(self.sizes))
        program = Program(len(after) + len(bindings), bindings, dict(enumerate(after)), {}, buffers, self.launches, ())
        run_program(program, [*after.values(), *self.sizes.values()], targets)
        return after


def _copied(tensor: Tensor) -> Tensor:
    """On the CPU, with the same strides and the same alignment."""
    start = tensor.data_ptr() % 16
    memory = torch.empty(start + byte_span(tensor), dtype=torch.uint8, device="cpu")[start:]
    memory.copy_(flat(tensor, DType.U8))
    result = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return result.set_(memory.untyped_storage(), start // tensor.itemsize, tensor.shape, tensor.stride())


@dataclass(frozen=True)
class Suspect:
    """A kernel that differs from its reference. Unless `certain`, it is blamed only if a graph output is wrong too."""

    snapshot: Snapshot
    problem: str
    certain: bool


@dataclass(eq=False)
class Probes:
    """Instruments a program with a callback before and after its launches, and keeps the first suspect."""

    checked: int = 0
    suspect: Suspect | None = None
    _pending: list[Snapshot] = field(default_factory=list)

    def instrument(self, program: Program) -> Program:
        steps: list[Step] = []
        for requests, group in groupby(program.steps, lambda x: x.requests if isinstance(x, Launch) else ()):
            if requests:
                steps += self._around(program, requests, tuple(x for x in group if isinstance(x, Launch)))
            else:
                steps += map(self._inside, group)
        return replace(program, steps=tuple(steps))

    def _inside(self, step: Step) -> Step:
        if not isinstance(step, Invoke) or not isinstance(step.operator, Region):
            return step
        first, second = map(self.instrument, step.operator.bodies)
        return replace(step, operator=Region(step.operator.kind, (first, second)))

    def _around(self, program: Program, requests: Sequence[Request], launches: tuple[Launch, ...]) -> Iterator[Step]:
        buffers = {number: program.buffers[number] for launch in launches for number in launch.buffers}
        views = tuple(View(number, x.dtype, x.shape, x.strides) for number, x in buffers.items())
        mentions: list[Any] = [(x.shape, x.strides) for x in buffers.values()]
        mentions += [(variant.sizes, variant.when) for launch in launches for variant in launch.variants]
        mentions += [node for request in requests for node in _nodes(request.job)]
        symbols = tuple(sorted(set().union(*map(symbols_in, mentions)), key=str))
        before = partial(self._before, Snapshot(requests, launches, buffers, {}, {}), symbols)
        yield Invoke(Host("before", "custom", before), views, symbols, ())
        yield from launches
        yield Invoke(Host("after", "custom", self._after), views, (), ())

    def _before(self, empty: Snapshot, symbols: Sequence[Symbol], *args: Any) -> tuple[()]:
        if not (self.suspect and self.suspect.certain):
            tensors = {number: _copied(tensor) for number, tensor in zip(empty.buffers, args, strict=False)}
            sizes = dict(zip(symbols, args[len(tensors) :], strict=True))
            self._pending.append(replace(empty, tensors=tensors, sizes=sizes))
        return ()

    def _after(self, *tensors: Tensor) -> tuple[()]:
        if self._pending:
            snapshot = self._pending.pop()
            self.checked += len(snapshot.launches)
            found = snapshot.judge(dict(zip(snapshot.buffers, map(_copied, tensors), strict=True)))
            self.suspect = found if found and (found.certain or not self.suspect) else self.suspect
        return ()
