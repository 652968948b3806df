"""A step's work, for the roofline: the minimum bytes that it moves, and the FLOPs that its operators require."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from castiron.ir.attention import Attention, Scored
from castiron.ir.attention_gradient import KEY, QUERY, AttentionGradient
from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Contract, Input, Node, Reduce, Scan, Update
from castiron.ir.index import Index, Var, leaves, product
from castiron.ir.operators import Host
from castiron.ir.partial import Partial
from castiron.ir.program import Buffer, Invoke, Launch, View
from castiron.ir.scalar import Apply, Const, Position, Scalar, walk
from castiron.reports.step_timer import TimedStep
from castiron.schedule.footprints import Footprints
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Role

Value = Callable[[Index], int]
_FREE = ("cast", "bitcast", "select")


@dataclass(frozen=True)
class Work:
    kind: str  # "product", "attention", "rows" or "pointwise", or else the kind of a Host
    bytes: int
    flops: int
    dtype: DType = DType.F32  # of its matmuls' operands


def work_of(timed: TimedStep, continues: bool) -> Work:
    """A launch that `continues` the job of the one before only combines partial results."""
    step = timed.step
    if isinstance(step, Invoke):
        return _of_call(timed, step)
    assert isinstance(step, Launch)
    works = [_of_job(request.job, timed.value) for request in step.requests]
    if continues or not works:
        slots = {argument.slot for argument in timed.variant.kernel.arguments}
        return Work("rows", sum(_bytes(timed.program.buffers[step.buffers[n]], timed.value) for n in slots), 0)
    return Work(works[0].kind, sum(x.bytes for x in works), sum(x.flops for x in works), works[0].dtype)


def _bytes(tensor: Buffer | View | Slot, value: Value) -> int:
    sizes = [size for size, stride in zip(tensor.shape, tensor.strides, strict=True) if stride != 0]
    return value(product(sizes)) * tensor.dtype.size


def _of_job(job: Job, value: Value) -> Work:
    members = {member.node for member in job.members}
    footprints = Footprints(lambda node: isinstance(node, Input) or node in members)
    read: Counter[int] = Counter()
    written: Counter[int] = Counter()
    for member, slot in zip(job.members, job.stores, strict=True):
        node, points = member.node, value(product(member.node.space))
        for access in footprints[node].accesses:
            if isinstance(access.node, Input):
                moving = {leaf for index in access.position for leaf in leaves(index) if isinstance(leaf, Var)}
                read[access.node.argument] += _reached(moving, node, value) * access.node.dtype.size
        if slot is not None:
            written[slot] += (points if isinstance(node, Update) else value(node.numel)) * node.dtype.size
    moved = sum(min(count, _bytes(job.slots[slot], value)) for part in (read, written) for slot, count in part.items())

    @cache
    def operations(node: Node) -> int:
        """For one point, with all that is computed in its place."""
        if not isinstance(node, Computed):
            return 0
        own = (x for x in walk(*node.scalars) if isinstance(x, Apply) and x.dtype.is_float and x.op not in _FREE)
        inlined = sum(operations(source) for source in node.loaded if source not in members)
        return sum(1 + (x.op == "fma") for x in own) + inlined + isinstance(node, Reduce | Partial | Scan)

    roles = {member.role for member in job.members}
    kind, dtype, flops = "pointwise" if roles == {Role.MAP} else "rows", DType.F32, 0
    for node in members:
        if isinstance(node, Contract):
            kind, dtype = "product", max(node.left.dtype, node.right.dtype, key=lambda x: x.size)
            flops += 2 * value(product(node.space))
        elif isinstance(node, Attention):
            kind, dtype = "attention", node.value.dtype
            multiplies = value(product(node.shape[:-1]) * (node.width + sum(node.head_dims))) * _keys_seen(node, value)
            flops += 2 * multiplies * (node is next(x for x in members if isinstance(x, Attention)))  # once for all
        elif isinstance(node, AttentionGradient):
            kind, dtype = "attention", node.value.dtype
            is_first = node is next(x for x in members if isinstance(x, AttentionGradient))
            channels = is_first * sum(node.channels) + (node.shape[-1] if node.of != "bias" else 0)
            flops += 2 * value(product(node.pairs[:QUERY]) * node.pairs[KEY] * channels) * _keys_seen(node, value)
        else:
            flops += operations(node) * value(product(node.space))
    return Work(kind, moved, flops, dtype)


def _reached(moving: set[Var], reader: Computed, value: Value) -> int:
    """How many elements a load can touch. A position that comes from data reaches no more than there are points."""
    return min(math.prod(value(var.extent) for var in moving), value(product(reader.space)))


def _keys_seen(node: Scored, value: Value) -> int:
    """The keys that a typical query attends to: half of them, if attention is causal."""

    def typical(limit: Scalar, otherwise: int) -> int:
        if isinstance(limit, Position):
            return value(limit.index)
        return int(limit.value) if isinstance(limit, Const) else otherwise

    length = value(node.steps)
    return max(min(typical(node.stop, length), length) - max(typical(node.start, 0), 0), 1)


def _of_call(timed: TimedStep, step: Invoke) -> Work:
    assert isinstance(step.operator, Host)
    results = [timed.program.buffers[number] for number in step.results if number is not None]
    tensors: list[Buffer | View] = [*step.operands, *results]
    shapes = [[timed.value(size) for size in tensor.shape] for tensor in tensors]
    flops = _library_flops(step.operator.name, shapes, len(step.operands)) if step.operator.kind == "library" else 0
    dtype = step.operands[0].dtype if flops else DType.F32
    return Work(step.operator.kind, sum(_bytes(tensor, timed.value) for tensor in tensors), flops, dtype)


def _library_flops(name: str, shapes: Sequence[Sequence[int]], operands: int) -> int:
    """Equal operands are passed once, so those that should be there may not be. Attention counts every key."""
    backward = "backward" in name
    if operands < 2 + backward or len(shapes) == operands or min(map(len, shapes[: 2 + backward])) < 2:
        return 0
    if "attention" in name:
        return (10 if backward else 4) * math.prod(shapes[backward]) * shapes[1 + backward][-2]
    if "convolution" in name and backward:
        return 2 * math.prod(shapes[0]) * math.prod(shapes[2][1:]) * sum(len(x) > 1 for x in shapes[operands:])
    if "convolution" in name:
        return 2 * math.prod(shapes[operands]) * math.prod(shapes[1][1:])
    return 2 * math.prod(shapes[operands]) * shapes[0][-1]
