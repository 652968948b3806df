"""A Grouped product on a GPU: a task multiplies some rows of one group by some of that group's columns.

The weights are the left operand of the Dot, which is the one that tensor cores take from registers, so MXFP4 is decoded
on its way there. Sixteen bits hold four codes, and the same code of two neighbouring words is decoded at once. That
gives four *planes* of the depth, each with every fourth term, and the other operand is dealt out to match.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, ceildiv
from castiron.ir.kernel import Deinterleave, Dot, Register, Value
from castiron.ir.scalar import Scalar, apply, bitcast
from castiron.kernels.gpu_parts import power_of_two, spread
from castiron.kernels.grouped.operands import At, Operands, below
from castiron.kernels.grouped.routing import MOST_SEARCHED, Alone, Routing, only_above
from castiron.kernels.loops import variable
from castiron.kernels.writer import Writer

DEALT = 2  # a temporary: the left operand, with each row as its planes
PLANES = 4
_LEAST_DEPTH = 16 * PLANES  # a Dot sums at least 16 terms


@dataclass(frozen=True)
class Tiles:
    """Where each row is alone, `rows` counts slices of the depth instead, each with its own share of `columns`."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    fewer_rows: int = 0  # a group's last tile has this many, if that is enough
    chains: int = 1  # separate totals, so that a Dot needn't wait for the one before it


def by_planes(operands: Operands) -> bool:
    return operands.node.left.dtype is DType.BF16 and operands.word_memory(DType.I16) is not None


def _deal(writer: Writer, value: Value, lane: Var, part: Var, in_runs: bool = False) -> tuple[Register, ...]:
    assert isinstance(value, Register) and isinstance(lane.extent, int) and isinstance(part.extent, int)
    lanes = [part if each == lane else each for each in value.lanes]
    results = tuple(writer.register(value.dtype, lanes) for _ in range(lane.extent // part.extent))
    writer.append(Deinterleave(results, value, lane, part, in_runs))
    return results


def _scale(byte: Scalar) -> Scalar:
    """The byte is a bfloat16's exponent, so 0 gives zero and 255 infinity."""
    return bitcast(apply("shl", byte.to(DType.I16), 7), DType.BF16)


def deal_rows(operands: Operands) -> Var:
    """Writes DEALT, for tiles so tall that the tensor cores had better read them straight from shared memory."""
    writer, node = operands.writer, operands.node
    rows, length = node.shape[0] // node.share, node.depth // PLANES
    down, part, along = writer.lane("down", 4), writer.lane("part", 256), writer.lane("along", 256 * PLANES)
    across = ceildiv(length, 256)
    task = only_above(MOST_SEARCHED, node, ceildiv(rows, 4) * across)
    row, start = below(task // across * 4 + down, rows), task % across * 256
    source = At(row.place * node.share, row.limits)
    value = operands.get(node.left, row=source, k=below(start * PLANES + along, node.depth))
    mask = writer.mask([*row.limits, length - 1 - start - part])
    for number, plane in enumerate(_deal(writer, spread(writer, value, down, along), along, part)):
        at = row.place * node.depth + number * length + start + part
        writer.write(operands.temporary(DEALT, DType.BF16), at, plane, mask)
    return task


@dataclass(frozen=True)
class _Step:
    """One round of the sum, and where along the depth it starts for each column and for each row."""

    group: At
    row: At
    column: At
    weights_start: Index
    left_start: Index
    words: Var
    terms: Var


class Product:
    """With `planes`, the weights are read as words. With `dealt` too, `deal_rows` has run."""

    def __init__(self, operands: Operands, routing: Routing, tiles: Tiles, planes: bool, dealt: bool) -> None:
        self._operands, self._writer, self._node, self._tiles = operands, operands.writer, operands.node, tiles
        self._routing, self._planes, self._dealt = routing, planes, dealt
        self._slices = tiles.rows if isinstance(routing, Alone) else 1
        lane, self._width = self._writer.lane, tiles.columns // self._slices
        self._results = lane("result", self._width // self._node.parts)
        self._columns = lane("column", self._width) if self._node.gate else self._results
        self._stacked = lane("stacked", tiles.columns) if self._slices > 1 else self._columns
        self._heights = [lane(name, size) for name, size in (("row", tiles.rows), ("few", tiles.fewer_rows)) if size]
        self._usual = lane("word", tiles.depth // PLANES), lane("term", tiles.depth)
        # What is left after the last whole round of decoding takes a shorter one.
        rest = self._node.depth % tiles.depth if planes and self._slices == 1 else 0
        short = max(power_of_two(rest), _LEAST_DEPTH) if isinstance(rest, int) and rest else tiles.depth
        self._last = (lane("last_word", short // PLANES), lane("last_term", short)) if short < tiles.depth else None

    def write(self) -> Var:
        operands, writer, node = self._operands, self._writer, self._node
        across = ceildiv(node.space[3], self._width)
        task = Var("task", self._routing.tiles(node, self._tiles.rows) * across)
        strip = variable(writer, "strip", across, task % across)
        for group, row, rows in self._routing.rows(operands, task // across, self._heights):
            bias = operands.bias(group, below(strip * self._width + self._columns, node.space[3]))
            total = self._sum(group, row, below(strip * self._width + self._stacked % self._width, node.space[3]), rows)
            if isinstance(self._routing, Alone):
                total = self._add_slices(total, rows)
            value = writer.compute("add", total, bias)
            sums = _deal(writer, value, self._columns, self._results) if node.gate else (value,)
            operands.finish(row, below(strip * self._results.extent + self._results, node.shape[1]), *sums)
        return task

    def _sum(self, group: At, row: At, column: At, rows: Var) -> Value:
        writer, node, depth, slices = self._writer, self._node, self._tiles.depth, self._slices
        zero = writer.constant(0, DType.F32)
        totals = [writer.declare(zero, (self._stacked, rows)) for _ in range(self._tiles.chains)]

        def step_at(number: Index, lanes: tuple[Var, Var]) -> _Step:
            starts = [(number * slices + x) * depth for x in (self._stacked // self._width, rows * (slices > 1))]
            return _Step(group, row, column, starts[0], starts[1], *lanes)

        def add(step: _Step) -> None:
            factors = self._by_planes(step, rows) if self._planes else self._by_terms(step)
            for (weights, left, lane), total in zip(factors, itertools.cycle(totals)):
                summed = writer.register(DType.F32, total.lanes)
                pair = spread(writer, weights, self._stacked, lane), spread(writer, left, rows, lane)
                writer.append(Dot(summed, *pair, total, lane, exact=node.left.dtype is DType.F32))
                writer.assign(total, summed)

        rounds = node.depth // depth if self._last else ceildiv(node.depth, depth * slices)
        last = self._last and step_at(rounds, self._last)
        if last and not self._dealt:  # its reads are outside the pipeline, so they start before it
            self._packed(last)
            self._left(last)
        with writer.loop("step", 0, rounds, stages=self._tiles.stages) as number:
            add(step_at(number, self._usual))
        if last:
            add(last)
        return self._add_up(totals)

    def _add_up(self, values: Sequence[Value]) -> Value:
        return functools.reduce(functools.partial(self._writer.compute, "add"), values)

    def _add_slices(self, total: Value, rows: Var) -> Value:
        """Each slice of the weights met every slice of the row, and only its own counts."""
        writer, own = self._writer, self._stacked // self._width
        if self._slices == 1:
            return writer.fold("add", total, rows)
        matched = writer.test(writer.mask([own - rows, rows - own]))
        parts = writer.fold("add", writer.compute("select", matched, total, writer.constant(0, DType.F32)), rows)
        return self._add_up(_deal(writer, parts, self._stacked, self._columns, in_runs=True))

    def _left(self, step: _Step) -> Value:
        k = below(step.left_start + step.terms, self._node.depth)
        return self._operands.factor(self._node.left, row=step.row, k=k)

    def _by_terms(self, step: _Step) -> Iterator[tuple[Value, Value, Var]]:
        node, dtype = self._node, dot_dtype(self._node)
        k = below(step.weights_start + step.terms, node.depth)
        weights = self._operands.factor(node.weight, group=step.group, column=step.column, k=k)
        yield self._writer.cast(weights, dtype), self._writer.cast(self._left(step), dtype), step.terms

    def _packed(self, step: _Step) -> tuple[At, Value, Value]:
        """Which words the step has, their codes, and their scales."""
        operands, node = self._operands, self._node
        assert node.scales is not None
        word = below(step.weights_start // PLANES + step.words, node.depth // PLANES)
        scales = operands.get(node.scales, group=step.group, column=step.column, k=At(word.place * PLANES, word.limits))
        return word, operands.words(DType.I16, step.group, step.column, word), scales

    def _by_planes(self, step: _Step, rows: Var) -> Iterator[tuple[Value, Value, Var]]:
        operands, writer, node, lane = self._operands, self._writer, self._node, step.words
        length, (word, codes, scales) = node.depth // PLANES, self._packed(step)
        packed = codes, operands.formula(_scale, scales)
        if self._dealt:
            memory, start = operands.temporary(DEALT, DType.BF16), step.row.place // node.share * node.depth
            mask = writer.mask((*step.row.limits, *word.limits))
            planes = tuple(writer.read(memory, start + number * length + word.place, mask) for number in range(PLANES))
        else:
            planes = _deal(writer, spread(writer, self._left(step), rows, step.terms), step.terms, lane)
        for number, plane in enumerate(planes):
            yield writer.compute("e2m1", *packed, writer.constant(number, DType.I32)), plane, lane


def dot_dtype(node: Grouped) -> DType:
    """MXFP4 has the range of bfloat16. TF32 holds both it and float16 exactly."""
    right = DType.BF16 if node.scales is not None else node.right.dtype
    return right if right is node.left.dtype and right in (DType.BF16, DType.F16) else DType.F32
