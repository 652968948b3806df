"""Packs the bfloat16 operands of a Dot two to an int32 word along K: the VNNI layout, which AMX takes too."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Var
from castiron.kernels.writer import Writer


def word_of(writer: Writer, terms: Sequence[ir.Value]) -> ir.Value:
    """The terms side by side in an int32, with the first in the lowest bits."""
    bits, parts = 32 // len(terms), []
    for number, term in enumerate(terms):
        part = writer.cast(writer.cast(term, DType.U16, "bitcast") if term.dtype.is_float else term, DType.I32)
        if number + 1 < len(terms):
            part = writer.compute("and", part, writer.constant((1 << bits) - 1, DType.I32))
        parts.append(writer.compute("shl", part, writer.constant(number * bits, DType.I32)) if number else part)
    return writer.combine("or", parts)


def pack_operands(kernel: ir.Kernel) -> ir.Kernel:
    """Each operand is staged as words where it is defined. A Limit on K must have an even start and count."""
    every = list(ir.statements(kernel.body))
    dots = [x for x in every if isinstance(x, ir.Dot) and x.left.dtype is DType.BF16]
    if not dots:
        return kernel
    along = {operand: dot.lane for dot in dots for operand in (dot.left, dot.right)}
    pairs = {lane: Var(f"{lane.name}_pair", lane.extent // 2) for lane in along.values()}
    limited = {x.lane for x in every if isinstance(x, ir.Limit)}
    lanes = (*kernel.lanes[:-1], *pairs.values(), kernel.lanes[-1])
    names, words = Writer.continuing(kernel, lanes), dict[ir.Register, ir.Register]()

    def rewritten(body: Sequence[ir.Statement]) -> Iterator[ir.Statement]:
        for s in body:
            if isinstance(s, ir.For | ir.If):
                yield replace(s, body=tuple(rewritten(s.body)))
            elif isinstance(s, ir.Limit) and s.lane in pairs:
                yield from (s, ir.Limit(pairs[s.lane], s.start // 2, s.count // 2, s.most // 2))
            elif isinstance(s, ir.Dot) and s.left in along:
                packed = (DType.BF16, DType.BF16)
                yield replace(s, left=words[s.left], right=words[s.right], lane=pairs[s.lane], packed=packed)
            elif (operand := getattr(s, "result", None)) in along:
                yield ir.Declare(s.result, s.value) if isinstance(s, ir.Stage) and s.value else s
                # Terms half of K apart need no shuffle, where the whole of K is always summed.
                writer, lane = names.fragment(), along[operand]
                word = word_of(writer, writer.deinterleave(operand, lane, pairs[lane], in_runs=lane not in limited))
                words[operand] = writer.stage(word, *writer.lanes_of(word))
                yield from writer.statements
            else:
                yield s

    return replace(kernel, lanes=lanes, body=tuple(rewritten(kernel.body)))
