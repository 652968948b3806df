"""Which steps of a Program can't be captured in a CUDA graph, and why."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field

from castiron.compat.cuda_graphs import given_argument, is_unsafe_to_capture, operator_names
from castiron.compat.operators import find_operator, is_random
from castiron.errors import CastironError
from castiron.frontend.host import Eager
from castiron.frontend.lowerings.random import SEED
from castiron.ir.graph import Origin
from castiron.ir.index import estimate
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, Program, ReadBack, Step
from castiron.options import Options
from castiron.passes.chunking.accumulate import AccumulatingMatmul
from castiron.plan.memory import buffers_of, size_of

_LARGEST_COPIED_OPERAND = 1 << 20  # bytes
_LARGEST_COPIED_RESULT = 16 << 20  # an operator that writes more keeps the GPU busy while the host goes on


@dataclass(frozen=True)
class Gap:
    """A step that runs outside CUDA graphs, between two pieces."""

    operator: str
    reason: str
    origin: Origin | None = None

    def __str__(self) -> str:
        return f"{self.origin or self.operator}: {self.reason}"


@dataclass(frozen=True)
class CaptureFeedback:
    """What earlier runs and captures have shown about the program."""

    moving: frozenset[int] = frozenset()  # buffers whose addresses keep changing
    refused: Mapping[str, str] = field(default_factory=dict)  # operators that failed in a capture, with their errors


def check_split_at(options: Options) -> None:
    for name in options.split_at:
        try:
            find_operator(name)
        except AttributeError:
            nearest = difflib.get_close_matches(name, operator_names(), n=1, cutoff=0)[0]
            message = f"castiron's option 'split_at' names {name!r}, which is no operator. Did you mean {nearest!r}?"
            raise CastironError(message) from None


def gap_at(program: Program, step: Step, options: Options, feedback: CaptureFeedback) -> Gap | None:
    if isinstance(step, ReadBack):
        return Gap("read-back", "the host waits for a size that depends on data")
    if isinstance(step, Launch):
        for origin in step.origins:
            if _splits_at(origin.operator, options):
                return Gap(origin.operator, "it is in split_at", origin)
        return (
            Gap(step.variants[0].kernel.name, "it runs on the CPU", *step.origins[:1]) if step.device == "cpu" else None
        )
    if isinstance(step, Invoke) and (reason := _reason(program, step, options, feedback)):
        return Gap(step.operator.name, reason, step.origin)
    return None


def _splits_at(name: str, options: Options) -> bool:
    is_attention = name.startswith(("aten._scaled_dot_product_", "castiron.attention"))
    if is_attention and "aten.scaled_dot_product_attention" in options.split_at:
        return True  # tracing has replaced it by one of its kernels
    return name in options.split_at or name.rpartition(".")[0] in options.split_at


def _reason(program: Program, step: Invoke, options: Options, feedback: CaptureFeedback) -> str | None:
    host = step.operator
    if not isinstance(host, Host):
        return "the host waits for them" if host.kind == "checks" else "the host decides which way it goes"
    if _splits_at(host.name, options) or (step.origin and _splits_at(step.origin.operator, options)):
        return "it is in split_at"
    if host.name in feedback.refused:
        return f"capturing it failed: {feedback.refused[host.name]}"
    if host.kind == "collective":
        return "it talks to other processes"
    if step.defines:
        return "it gives the host a number that depends on data"
    devices = {program.buffers[buffer].device for buffer in buffers_of(step)}
    if host.kind == "transfer" or len(devices) > 1:
        return "it uses more than one device"
    if devices <= {"cpu"}:
        return "it runs on the CPU"
    if draws_a_seed(step):
        return "PyTorch's generator gives a new seed for each call"
    if reason := _declared(host):
        return reason
    for view in step.operands:
        if view.buffer in feedback.moving and not _is_worth_copying(program, host, view.buffer):
            return "one of its operands keeps changing its address, and copying it would cost more"
    return None


def draws_a_seed(step: Step) -> bool:
    return isinstance(step, Invoke) and f"{step.operator.name}.default" == str(SEED)


def _declared(host: Host) -> str | None:
    call = getattr(host.function, "function", host.function)  # one that writes its operands is wrapped
    if not isinstance(call, Eager):
        return None
    op = find_operator(call.name)
    if is_unsafe_to_capture(op):
        return "it is marked as unsafe for CUDA graphs, or as having side effects"
    if "attention" in call.name and call.name.startswith("aten::"):  # these are all tagged as random
        return (
            "its dropout uses PyTorch's generator" if given_argument(op, "dropout_p", call.args, call.kwargs) else None
        )
    return "it uses PyTorch's generator" if is_random(op) else None


def _is_worth_copying(program: Program, host: Host, number: int) -> bool:
    """Only library calls are known not to mutate operands, and some of their scalars aren't on the device that they
    claim.
    """
    buffer = program.buffers[number]
    only_reads = host.kind == "library" and not isinstance(host.function, AccumulatingMatmul)
    return only_reads and bool(buffer.shape) and estimate(size_of(buffer)) <= _LARGEST_COPIED_OPERAND


def can_copy_result(program: Program, step: Invoke, number: int, is_placed: bool) -> bool:
    """PyTorch allocates an operator's result in the graph's own memory, so one that outlives the graph is copied.

    In training the copy gives it a lasting address, which is worth it where the operator does far more work.
    """
    buffer, name = program.buffers[number], step.operator.name
    is_costly = is_placed and name.startswith("aten.") and ("attention" in name or "convolution_backward" in name)
    return 0 not in buffer.shape and (is_costly or estimate(size_of(buffer)) <= _LARGEST_COPIED_RESULT)
