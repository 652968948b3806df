"""Flattens pointwise jobs on tensors of one layout, so that one multi-tensor kernel can serve any of their shapes."""

from dataclasses import replace

from castiron.ir.builder import Builder
from castiron.ir.graph import Input, Map, Node
from castiron.ir.index import Symbol
from castiron.ir.layout import Shape, axes, dense_strides, same_strides
from castiron.ir.scalar import Ensure, Holds, Load, Position, Scalar, rewrite, walk
from castiron.schedule.jobs import Job, Slot

LENGTH = Symbol("length", 1)


def is_flat(job: Job) -> bool:
    first = job.members[0]
    if not all(isinstance(member.node, Map) for member in job.members):
        return False
    shape, strides = first.node.shape, dense_strides(first.node.shape, first.order)
    if not isinstance(first.points, int) or any(member.node.shape != shape for member in job.members):
        return False
    for slot in job.slots:
        if set(slot.shape) - {1} and (slot.shape != shape or not same_strides(shape, slot.strides, strides)):
            return False
    pending: list[Node] = [member.node for member in job.members]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if not isinstance(node, Map | Input) or (node.numel != 1 and node.shape != shape):
            return False
        for part in walk(node.body) if isinstance(node, Map) else ():
            if isinstance(part, Position | Holds | Ensure):
                return False
            if isinstance(part, Load):
                if part.position != axes(part.node.shape):
                    return False
                pending += [] if part.node in seen else [part.node]
                seen.add(part.node)
    return True


def flat_job(job: Job, builder: Builder) -> Job:
    """The job over one dimension of LENGTH elements, with its single values as they were."""
    full = job.members[0].node.shape
    moved: dict[Node, Node] = {}

    def flat_shape(shape: Shape) -> Shape:
        return (LENGTH,) if shape == full or job.members[0].points == 1 else ()

    def flat_load(part: Scalar) -> Scalar:
        return Load(flat(part.node), axes(flat(part.node).shape)) if isinstance(part, Load) else part

    def flat(node: Node) -> Node:
        if node not in moved:
            shape = flat_shape(node.shape)
            if isinstance(node, Input):
                moved[node] = builder.add(replace(node, shape=shape, strides=dense_strides(shape)))
            else:
                assert isinstance(node, Map)
                moved[node] = builder.add(replace(node, shape=shape, body=rewrite(node.body, rule=flat_load)))
        return moved[node]

    members = tuple(replace(m, node=flat(m.node), order=(0,), width=LENGTH) for m in job.members)  # type: ignore[arg-type]
    slots = tuple(Slot(slot.dtype, flat_shape(slot.shape), dense_strides(flat_shape(slot.shape))) for slot in job.slots)
    return replace(job, members=members, slots=slots)
