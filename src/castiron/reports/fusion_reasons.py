"""Explains why a producer and its consumer were not fused into one kernel."""

from collections.abc import Iterator

from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, Program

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
                yield steps[source], reader, _reason(steps[source], reader, buffer)
        writers |= dict.fromkeys(_written(reader), number)


def _reason(first: Launch | Invoke, second: Launch | Invoke, buffer: int) -> str:
    if not isinstance(first, Launch) or not isinstance(second, Launch):
        operator = next(step.operator for step in (first, second) if isinstance(step, Invoke))
        return (
            _CALLS[operator.kind].format(operator.name)
            if isinstance(operator, Host)
            else f"a {operator.name} parts them"
        )
    if first.requests == second.requests:
        return "they are parts of one job, whose first launch must finish before the next starts"
    recorded = (request.refusals[buffer] for request in second.requests if buffer in request.refusals)
    return next(recorded, "one of them copies the other's memory, or writes over it")
