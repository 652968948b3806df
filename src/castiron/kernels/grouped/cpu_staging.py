"""How a CPU stages a grouped matmul. A task takes a few vectors of one group's columns, and finds its rows itself.

A row or two is multiplied by the weights as they are decoded. For more, the task decodes its columns once into a panel.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.grouped import BLOCK, e2m1, e8m0
from castiron.ir.index import Index, Var, ceildiv, estimate, minimum
from castiron.ir.kernel import MicroKernel, Prefetch, Register, Value
from castiron.ir.scalar import apply
from castiron.ir.target import Target
from castiron.kernels.grouped.operands import At, Operands
from castiron.kernels.grouped.staging import GroupedStaging, Tile
from castiron.kernels.matmul.contraction import memory_steps
from castiron.kernels.matmul.program import Step

_CODES = 8  # in an int32
_STREAMS = 8  # columns of an inner-product micro-kernel


@dataclass(frozen=True)
class CpuGroupedConfig:
    mr: int  # the register tile
    nr: int
    unpacked: int  # a group with up to so many rows makes no panel


class CpuStaging(GroupedStaging):
    def __init__(self, operands: Operands, config: CpuGroupedConfig, target: Target) -> None:
        super().__init__(operands)
        writer, node, self._config, self._target = self.writer, self.node, config, target
        self._heights = [writer.lane(f"rows{n}_", size) for n, size in enumerate((1, config.mr, config.mr // 2))]
        self._lanes, self._words = target.vector_bytes // 4, writer.lane("word", target.vector_bytes // 4)
        self._k, self.results = writer.lane("k", node.size_k), writer.lane("result", config.nr // node.parts)
        self.columns = writer.lane("column", config.nr) if node.gate else self.results
        self._inner_k = writer.lane("inner_k", node.size_k)
        self.vector, strips = writer.lane("lane", self._lanes), ceildiv(node.space[3], config.nr)
        # Neighbouring tasks are of different groups, so threads share out the work evenly however the rows fall.
        self.task = Var("task", strips * node.groups)
        self._group = At(writer.variable("group", node.groups, self.task % node.groups))
        self.strip = writer.variable("strip", strips, self.task // node.groups)
        self._found = writer.scratch(DType.I64, node.shape[0] + 1)
        self._panel = writer.scratch(DType.F32, (node.size_k + self._lanes) * config.nr)

    def routes(self) -> Iterator[tuple[At, At, Var]]:
        writer, few, (single, whole, half), count = self.writer, self._config.unpacked, self._heights, self._find_rows()

        def route(first: Index, lane: Var) -> tuple[At, At, Var]:
            writer.limit(lane, minimum(lane.extent, count - first) if lane is not single else 1)
            row = writer.variable("row", self.node.shape[0], writer.read(self._found, first + lane, stable=False))
            return self._group, At(row), lane

        with writer.when(writer.mask([count - 1, few - count])), writer.loop("single", 0, count, few) as number:
            yield route(number, single)
        with writer.when(writer.mask([count - few - 1])):
            for start, weights in self._weights(self._k):
                writer.write(self._panel, (start + self._k) * self._config.nr + self.columns, weights)
            tall = (count + half.extent - 1) // whole.extent  # the last few rows take a tile of half the height
            with writer.loop("tile", 0, tall, self.node.shape[0]) as tile:
                yield route(tile * whole.extent, whole)
            with writer.when(writer.mask([count - 1 - tall * whole.extent])):
                yield route(tall * whole.extent, half)

    def _find_rows(self) -> Index:
        writer, node = self.writer, self.node
        count = writer.declare(writer.number(0))
        with writer.loop("row", 0, node.shape[0]) as row:
            writer.write(self._found, writer.variable("end", node.shape[0] + 1, count), writer.number(row))
            is_ours = writer.compute("eq", self.operands.get(node.group, row=At(row)), writer.number(self._group.place))
            writer.assign(count, writer.compute("add", count, writer.cast(is_ours, DType.I64)))
        return writer.variable("count", node.shape[0] + 1, count)

    def accumulators(self, tile: Tile) -> list[Register]:
        return [self.writer.declare(self.writer.constant(0, DType.F32), (tile.rows, self.columns))]

    def steps(self, tile: Tile) -> Iterator[Step]:
        writer, node, wide, is_single = self.writer, self.node, self._config.nr, tile.rows is self._heights[0]
        # Weights that are contiguous along K meet a single row as inner products, with no transposing.
        is_inner = is_single and node.scales is None and memory_steps(node.right, node.space)[-1] == 1
        k, row = self._inner_k if is_inner else self._k, tile.row.place // node.share
        micro = MicroKernel(estimate(tile.rows.extent), _STREAMS if is_inner else wide, unroll=1 if is_single else 4)
        for start, weights in self._weights(k) if is_single else [(0, None)]:
            if weights is None:
                writer.limit(k, node.size_k)
                weights = writer.read(self._panel, k * wide + self.columns, stable=False)
            left = writer.read(self.operands.left_copy(DType.F32), row * node.size_k + start + k, stable=False)
            yield Step(left, [weights], (tile.rows, self.columns, k), {"micro": micro})

    def _weights(self, k: Var) -> Iterator[tuple[Index, Value]]:
        """Inside any loop along K: where a block starts, and its weights as float32."""
        if self.operands.word_memory(DType.I32):
            yield from self._decoded()
        else:
            weights = self.operands.get(self.node.weight, group=self._group, column=self.column(self.columns), k=At(k))
            yield 0, self.writer.cast(weights, DType.F32)

    def _decoded(self) -> Iterator[tuple[Index, Value]]:
        """A vector of each column's words at a time, transposed."""
        operands, writer, node, group = self.operands, self.writer, self.node, self._group
        wide, lanes, per_block, column = self._config.nr, self._lanes, BLOCK // _CODES, self.column(self.columns)
        assert node.scales is not None
        turned, length = writer.scratch(DType.I32, wide * lanes), node.size_k // _CODES
        with writer.steps("words", length, length, lanes) as start:
            writer.limit(self._words, count := minimum(lanes, length - start))
            words = operands.words(DType.I32, group, column, At(start + self._words))
            writer.write(turned, self._words * wide + self.columns, words)
            # The group's next columns are one run of memory, as long as these are together.
            memory, ahead = operands.words_at(DType.I32, group, self.column(wide))
            for line in range(0, wide * lanes, self._target.cache_line // 4):
                writer.append(Prefetch(memory, ahead + start * wide + line))
            with writer.steps("block", count, lanes, per_block) as block:
                first = (start + block) * _CODES
                scale = operands.formula(e8m0, operands.get(node.scales, group=group, column=column, k=At(first)))
                scale = writer.stage(scale, self.columns)
                writer.limit(self._k, BLOCK, most=BLOCK, unroll=_CODES)
                word = writer.read(turned, (block + self._k // _CODES) * wide + self.columns, stable=False)
                yield first, self._weight(word, self._k % _CODES, scale)

    def _weight(self, word: Value, code: Index, scale: Value) -> Value:
        writer = self.writer
        if "avx2" in self._target.features:  # which looks the code up in a register
            bits = writer.compute("e2m1_bits", writer.compute("shr", word, writer.number(4 * code, DType.I32)))
            return writer.compute("mul", writer.cast(bits, DType.F32, "bitcast"), scale)
        shift = writer.number(28 - 4 * code, DType.I32)
        return self.operands.formula(lambda w, n, s: e2m1(apply("shl", w, n)) * s, word, shift, scale)
