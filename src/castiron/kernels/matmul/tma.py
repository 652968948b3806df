"""Finds the reads and writes of a matmul's kernel that can go through TMA descriptors."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from castiron.ir import kernel as ir
from castiron.ir.index import coefficient, exact_quotient, is_size, nonnegative, tighten
from castiron.ir.matmul import Side, TmaDescriptor, TmaLoad, TmaStore


def _descriptor(access: ir.Read | ir.Write, sides: Sequence[Side]) -> TmaDescriptor | None:
    memory, mask = access.memory, access.mask
    if not isinstance(memory, ir.Argument) or not memory.aligned or mask.flag:
        return None
    for outer, inner in permutations(sides, 2):
        pitch = coefficient(access.offset, outer.lane)
        if not pitch or outer.lane == inner.lane or not is_size(pitch) or not nonnegative(pitch - inner.size):
            continue
        base = access.offset - pitch * (outer.start + outer.lane) - inner.start - inner.lane
        tails = {tighten(side.bound) for side in (outer, inner)} - {0}
        whole = all(exact_quotient(x * memory.dtype.size, 16) is not None for x in (base, pitch, inner.size))
        if is_size(base) and inner.first is None and whole and set(mask.bounds) == tails:
            return TmaDescriptor(base, pitch, outer, inner)
    return None


def with_tma(kernel: ir.Kernel, sides: Sequence[Side], writes: bool) -> ir.Kernel:
    """`sides` has each place at which a lane stands. Of the reads, only a Dot's operands are worth a descriptor."""
    dots = [statement for statement in ir.statements(kernel.body) if isinstance(statement, ir.Dot)]
    operands = {operand for dot in dots for operand in (dot.left, dot.right)}
    # A tile on its way out takes as much shared memory as is left, so the epilogue may move no other.
    stores = sum(isinstance(statement, ir.Write) for statement in ir.statements(kernel.body))
    loads = [x.result for x in ir.statements(kernel.body) if isinstance(x, ir.Read) and len(x.result.lanes) > 1]
    writes = writes and stores == 1 and operands.issuperset(loads)

    def rewritten(statement: ir.Statement) -> ir.Statement:
        match statement:
            case ir.For(body=body) | ir.If(body=body):
                return replace(statement, body=tuple(map(rewritten, body)))
            case ir.Read(result, memory, offset, mask) if result in operands:
                if descriptor := _descriptor(statement, sides):
                    return TmaLoad(result, memory, offset, mask, descriptor=descriptor)
            case ir.Write(memory, offset, value, mask, None) if writes and memory.dtype.size == 2:
                if descriptor := _descriptor(statement, sides):
                    return TmaStore(memory, offset, value, mask, descriptor=descriptor)
        return statement

    return replace(kernel, body=tuple(map(rewritten, kernel.body)))
