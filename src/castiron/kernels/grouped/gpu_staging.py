"""How a GPU stages a grouped matmul: a thread block multiplies some rows of one group by a strip of its columns.

The weights are the left operand of the Dot, which is the one that tensor cores take from registers, so MXFP4 is decoded
on its way there. Sixteen bits hold four codes, and the same code of two neighbouring words is decoded at once. That
gives four *planes* of K, each with every fourth term, and the other operand is deinterleaved to match.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, ceildiv
from castiron.ir.kernel import Register, Value
from castiron.ir.scalar import Scalar, apply, bitcast
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.grouped.operands import At, Operands, below
from castiron.kernels.grouped.routing import MOST_SEARCHED, Alone, Routing, Sorted, only_above
from castiron.kernels.grouped.staging import GroupedStaging, Tile
from castiron.kernels.matmul.program import Step

PLANES = 4
_LEAST_K = 16 * PLANES  # a Dot sums at least 16 terms


@dataclass(frozen=True)
class GroupedConfig:
    """Where each row is alone, `block_m` counts slices of K instead, each with its own share of `block_n`."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    last_m: int = 0  # a group's last tile has this many rows, if that is enough
    chains: int = 1  # separate accumulators, so that a Dot needn't wait for the one before it


def by_planes(operands: Operands) -> bool:
    return operands.node.left.dtype is DType.BF16 and operands.word_memory(DType.I16) is not None


def _scale(byte: Scalar) -> Scalar:
    """The byte is a bfloat16's exponent, so 0 gives zero and 255 infinity."""
    return bitcast(apply("shl", byte.to(DType.I16), 7), DType.BF16)


def deinterleave_rows(operands: Operands) -> Var:
    """Copies each row as its planes, for tiles so tall that tensor cores had better read them from shared memory."""
    writer, node = operands.writer, operands.node
    rows, length = node.shape[0] // node.share, node.size_k // PLANES
    down, part, along = writer.lane("down", 4), writer.lane("part", 256), writer.lane("along", 256 * PLANES)
    across = ceildiv(length, 256)
    task = only_above(MOST_SEARCHED, node, ceildiv(rows, 4) * across)
    row, start = below(task // across * 4 + down, rows), task % across * 256
    source = At(row.place * node.share, row.limits)
    value = operands.get(node.left, row=source, k=below(start * PLANES + along, node.size_k))
    mask = writer.mask([*row.limits, length - 1 - start - part])
    for number, plane in enumerate(writer.deinterleave(writer.spread(value, down, along), along, part)):
        at = row.place * node.size_k + number * length + start + part
        writer.write(operands.left_copy(DType.BF16), at, plane, mask)
    return task


@dataclass(frozen=True)
class _Block:
    """A block of K, and where it starts for each column and for each row."""

    tile: Tile
    column: At
    weights_start: Index
    left_start: Index
    words: Var
    terms: Var


class GpuStaging(GroupedStaging):
    """With `planes`, the weights are read as words. If the rows are sorted too, `deinterleave_rows` has run."""

    def __init__(self, operands: Operands, routing: Routing, config: GroupedConfig, planes: bool) -> None:
        super().__init__(operands)
        self._config, self._routing, self._planes = config, routing, planes
        self._slices = config.block_m if isinstance(routing, Alone) else 1
        lane, node, self._width = self.writer.lane, self.node, config.block_n // self._slices
        self.results = lane("result", self._width // node.parts)
        self.columns = lane("column", self._width) if node.gate else self.results
        self._stacked = lane("stacked", config.block_n) if self._slices > 1 else self.columns
        self._heights = [lane(name, size) for name, size in (("row", config.block_m), ("few", config.last_m)) if size]
        self._usual = lane("word", config.block_k // PLANES), lane("term", config.block_k)
        # What is left of K after the last whole block of decoding takes a shorter one.
        rest = node.size_k % config.block_k if planes and self._slices == 1 else 0
        short = max(power_of_two(rest), _LEAST_K) if isinstance(rest, int) and rest else config.block_k
        self._last = (lane("last_word", short // PLANES), lane("last_term", short)) if short < config.block_k else None
        self._across = ceildiv(node.space[3], self._width)
        self.task = Var("task", routing.tiles(node, config.block_m) * self._across)
        self.strip = self.writer.variable("strip", self._across, self.task % self._across)

    def routes(self) -> Iterator[tuple[At, At, Var]]:
        return self._routing.rows(self.operands, self.task // self._across, self._heights)

    def accumulators(self, tile: Tile) -> list[Register]:
        zero = self.writer.constant(0, DType.F32)
        return [self.writer.declare(zero, (self._stacked, tile.rows)) for _ in range(self._config.chains)]

    def steps(self, tile: Tile) -> Iterator[Step]:
        node, size, slices = self.node, self._config.block_k, self._slices
        column, options = self.column(self._stacked % self._width), {"exact": node.left.dtype is DType.F32}

        def block_at(number: Index, lanes: tuple[Var, Var]) -> _Block:
            starts = [(number * slices + x) * size for x in (self._stacked // self._width, tile.rows * (slices > 1))]
            return _Block(tile, column, starts[0], starts[1], *lanes)

        def steps_of(block: _Block) -> Iterator[Step]:
            factors, chains = self._by_planes(block) if self._planes else self._by_terms(block), self._config.chains
            for n, (weights, left, lane) in enumerate(factors):
                yield Step(weights, [left], (self._stacked, tile.rows, lane), options, accumulator=n % chains)

        count = node.size_k // size if self._last else ceildiv(node.size_k, size * slices)
        last = self._last and block_at(count, self._last)
        if last and not isinstance(self._routing, Sorted):  # its reads are outside the pipeline, so they go first
            self._packed(last)
            self._left(last)
        with self.writer.loop("step", 0, count, stages=self._config.stages) as number:
            yield from steps_of(block_at(number, self._usual))
        yield from steps_of(last) if last else ()

    def epilogue(self, tile: Tile, totals: Sequence[Value]) -> None:
        total = self.writer.combine("add", totals)
        super().epilogue(tile, [self._add_slices(total, tile.rows) if isinstance(self._routing, Alone) else total])

    def _add_slices(self, total: Value, rows: Var) -> Value:
        """Each slice of the weights met every slice of the row, and only its own counts."""
        writer, own = self.writer, self._stacked // self._width
        if self._slices == 1:
            return writer.fold("add", total, rows)
        parts = writer.fold("add", writer.where([own - rows, rows - own], total), rows)
        return self.writer.combine("add", writer.deinterleave(parts, self._stacked, self.columns, in_runs=True))

    def _left(self, block: _Block) -> Value:
        k = below(block.left_start + block.terms, self.node.size_k)
        return self.operands.factor(self.node.left, row=block.tile.row, k=k)

    def _by_terms(self, block: _Block) -> Iterator[tuple[Value, Value, Var]]:
        node, dtype = self.node, dot_dtype(self.node)
        k = below(block.weights_start + block.terms, node.size_k)
        weights = self.operands.factor(node.weight, group=block.tile.group, column=block.column, k=k)
        yield self.writer.cast(weights, dtype), self.writer.cast(self._left(block), dtype), block.terms

    def _packed(self, block: _Block) -> tuple[At, Value, Value]:
        """Which words the block has, their codes, and their scales."""
        operands, node, group = self.operands, self.node, block.tile.group
        assert node.scales is not None
        word = below(block.weights_start // PLANES + block.words, node.size_k // PLANES)
        scales = operands.get(node.scales, group=group, column=block.column, k=At(word.place * PLANES, word.limits))
        return word, operands.words(DType.I16, group, block.column, word), scales

    def _by_planes(self, block: _Block) -> Iterator[tuple[Value, Value, Var]]:
        operands, writer, node, lane, row = self.operands, self.writer, self.node, block.words, block.tile.row
        length, (word, codes, scales) = node.size_k // PLANES, self._packed(block)
        packed = codes, operands.formula(_scale, scales)
        if isinstance(self._routing, Sorted):
            memory, start = operands.left_copy(DType.BF16), row.place // node.share * node.size_k
            mask = writer.mask((*row.limits, *word.limits))
            planes = tuple(writer.read(memory, start + number * length + word.place, mask) for number in range(PLANES))
        else:
            left = writer.spread(self._left(block), block.tile.rows, block.terms)
            planes = writer.deinterleave(left, block.terms, lane)
        for number, plane in enumerate(planes):
            yield writer.compute("e2m1", *packed, writer.constant(number, DType.I32)), plane, lane


def dot_dtype(node: Grouped) -> DType:
    """MXFP4 has the range of bfloat16. TF32 holds both it and float16 exactly."""
    right = DType.BF16 if node.scales is not None else node.right.dtype
    return right if right is node.left.dtype and right in (DType.BF16, DType.F16) else DType.F32
