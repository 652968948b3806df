"""Says why a step and one whose result it reads are not one kernel. `schedule/fusion.py` has the rules."""

from collections.abc import Iterator, Sequence

from castiron.ir.graph import Input, Template
from castiron.ir.index import estimate
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, Program
from castiron.schedule.fusion import rows_of
from castiron.schedule.groups import MOST_MEMBERS
from castiron.schedule.jobs import Job
from castiron.schedule.members import Member, Role
from castiron.schedule.reads import Footprints

_CALLS = {
    "library": "{} is a vendor's kernel, which nothing can be added to",
    "fallback": "castiron has no kernel for {}, so PyTorch runs it",
    "custom": "{} is a custom operator with no lowering, so castiron can't see into it",
    "collective": "{} is a collective",
    "transfer": "the data moves between devices",
}


def _written(step: Launch | Invoke) -> set[int]:
    if isinstance(step, Invoke):
        return {buffer for buffer in step.results if buffer is not None}
    return {request.buffers[slot] for request in step.requests for slot in request.job.stores if slot is not None}


def _read(step: Launch | Invoke) -> set[int]:
    return {view.buffer for view in step.operands} if isinstance(step, Invoke) else set(step.buffers)


def unfused(program: Program) -> Iterator[tuple[Launch | Invoke, Launch | Invoke, str]]:
    """Each producer and reader, at least one of them a kernel, with the reason."""
    steps = [step for step in program.steps if isinstance(step, Launch | Invoke)]
    writers: dict[int, int] = {}
    for number, reader in enumerate(steps):
        sources = {writers[buffer]: buffer for buffer in sorted(_read(reader)) if buffer in writers}
        for source, buffer in sources.items():
            if isinstance(steps[source], Launch) or isinstance(reader, Launch):
                yield steps[source], reader, _reason(steps[source], reader, buffer, steps[source + 1 : number])
        writers |= dict.fromkeys(_written(reader), number)


def _reason(first: Launch | Invoke, second: Launch | Invoke, buffer: int, between: Sequence[Launch | Invoke]) -> str:
    if not isinstance(first, Launch) or not isinstance(second, Launch):
        operator = next(step.operator for step in (first, second) if isinstance(step, Invoke))
        return (
            _CALLS[operator.kind].format(operator.name)
            if isinstance(operator, Host)
            else f"a {operator.name} parts them"
        )
    if first.requests == second.requests:
        return "they are parts of one job, whose first launch must finish before the next starts"
    writer, reader = (next(x for x in step.requests if buffer in x.buffers) for step in (first, second))
    slots = [n for n, number in enumerate(reader.buffers) if number == buffer]
    made = [
        m
        for m, n in zip(writer.job.members, writer.job.stores, strict=True)
        if n is not None and writer.buffers[n] == buffer
    ]
    if reason := _by_roles(writer.job, reader.job, made, slots):
        return reason
    if any(_written(first) & _read(step) for step in between) and any(_written(x) & _read(second) for x in between):
        return "other work must run after the producer and before the reader"
    return _by_shapes(writer.job.members, reader.job.members)


def _by_roles(writer: Job, reader: Job, made: Sequence[Member], slots: Sequence[int]) -> str | None:
    first, second = ({member.role for member in job.members} for job in (writer, reader))
    footprints = Footprints(lambda node: isinstance(node, Input))
    operands = [x.node for m in reader.members if isinstance(m.node, Template) for x in footprints[m.node].accesses]
    if any(isinstance(node, Input) and node.argument in slots for node in operands):
        return "a product or attention reads each element of its operand many times, so it is computed once and stored"
    if any(member.role in (Role.SPLIT, Role.COLUMNS) for member in made):
        return "the producer splits a long reduction among tasks, and the reader combines their partial results"
    if Role.TEMPLATE in first & second:
        return "each has a product or attention of its own, and a kernel holds only one"
    if Role.TEMPLATE in first | second and (first | second) - {Role.TEMPLATE, Role.MAP}:
        return "a product or attention works tile by tile, and a reduction, scan or sort needs whole rows"
    return None


def _by_shapes(first: Sequence[Member], second: Sequence[Member]) -> str:
    both = [*first, *second]
    if len(both) > MOST_MEMBERS:
        return f"together they would hold more than {MOST_MEMBERS} values, which is slow to compile"
    if len({member.rows for member in both} - {None}) > 1:
        return f"they work on different rows: {rows_of(first)} in the producer, and {rows_of(second)} in the reader"
    if not any(member.role.needs_whole_rows for member in both):
        if first[0].points != second[0].points:
            return (
                f"the producer makes {first[0].points} elements and the reader {second[0].points}, so no loop fits both"
            )
    elif max(estimate(x.points) for x in both) > 2 * max(estimate(x.points) for x in both if x.role.needs_whole_rows):
        return "one needs whole rows in each task, which would leave too few tasks for the other's larger work"
    return "the reader needs elements that other tasks of the producer make, as a transpose, a shift or a gather does"
