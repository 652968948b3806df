"""Dynamo's records of graph breaks and recompiles, and a GPU sleep kernel for timing."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from traceback import FrameSummary
from types import CodeType

import torch
from torch._dynamo import convert_frame, eval_frame, utils

_FAILED_GUARD = re.compile(r"(\d+)/(\d+): (.+)", re.DOTALL)  # the function's number, its version, and the reason


@dataclass
class DynamoEvents:
    breaks: list[tuple[str, Sequence[FrameSummary]]] = field(default_factory=list)  # each with the user's stack
    compiled: list[CodeType] = field(default_factory=list)
    recompiles: list[tuple[CodeType, str]] = field(default_factory=list)
    earlier_recompiles: list[tuple[CodeType, str]] = field(default_factory=list)  # of this whole process


@contextlib.contextmanager
def record_dynamo_events() -> Iterator[DynamoEvents]:
    """Yields Dynamo's events inside the block, filled in on exit, and then resets the functions that it compiled there.

    After a graph break those are the user's own functions, whose recompile limit must not be used up.
    """
    events, breaks, compiled = DynamoEvents(), len(utils.graph_break_reasons), set(utils.orig_code_map.values)
    versions = dict(convert_frame.FRAME_COMPILE_COUNTER)
    failures = {code: len(reasons) for code, reasons in utils.guard_failures.items()}
    try:
        yield events
    finally:
        events.breaks += [(found.reason, found.user_stack) for found in utils.graph_break_reasons[breaks:]]
        for code, reasons in utils.guard_failures.items():
            known = failures.get(code, 0)
            for number, reason in enumerate(reasons):
                if (found := _FAILED_GUARD.match(reason)) and number < known:
                    events.earlier_recompiles.append((code, found[3]))
                elif found and int(found[2]) >= versions.get(int(found[1]), 0):
                    events.recompiles.append((code, found[3]))
            del reasons[known:]
        events.compiled += [code for key, code in utils.orig_code_map.values.items() if key not in compiled]
        for code in events.compiled:
            eval_frame.reset_code(code)


def stall(device: str, cycles: int) -> None:
    """Queues a kernel that only waits."""
    with torch.cuda.device(device):
        torch.cuda._sleep(cycles)
