"""A Grouped product on a CPU. A task takes two vectors of one group's columns, and finds that group's rows itself.

A row or two is multiplied by the weights as they are decoded. For more, the task decodes its columns once into a panel.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from castiron.ir.dtype import DType
from castiron.ir.graph import Node
from castiron.ir.grouped import BLOCK, Grouped, e2m1, e8m0
from castiron.ir.index import Index, Var, ceildiv, minimum
from castiron.ir.kernel import Prefetch, Value
from castiron.ir.program import Failure, Variant
from castiron.ir.scalar import apply
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter
from castiron.kernels.grouped.operands import At, Operands, below
from castiron.kernels.loops import tiles, variable
from castiron.kernels.matmul.contraction import memory_steps
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job, Slot

_CODES = 8  # in an int32
_VECTORS = 2
_COPIED = 16  # rows that a task widens

Consumer = Callable[[Index, Sequence[Value]], None]  # gets a place along the depth, and the task's weights there


def build(job: Job, node: Grouped, target: Target, name: str) -> Routine:
    failures: list[tuple[Node, Failure]] = []
    launches = []
    for suffix, write in (("_widen", _widen), ("", lambda operands, lane: _Product(operands, lane, target).write())):
        operands = Operands(node, Emitter(job, Writer(), failures))
        task = write(operands, operands.writer.lane("lane", target.vector_bytes // 4))
        kernel = operands.writer.finish(name + suffix, task)
        launches.append((Variant(kernel, kernel.sizes),))
    left = Slot(DType.F32, (node.shape[0] // node.share, node.depth), (node.depth, 1))
    return Routine(tuple(launches), tuple(failures), (left,))


def _widen(operands: Operands, lane: Var) -> Var:
    """Writes the left operand as float32, so that an element is broadcast as it is loaded."""
    writer, node = operands.writer, operands.node
    rows = node.shape[0] // node.share
    task = Var("task", ceildiv(rows, _COPIED))
    with writer.loop("row", task * _COPIED, minimum((task + 1) * _COPIED, rows), rows) as row:
        for k, limits in tiles(writer, lane, node.depth, node.depth, gpu=False):
            value = writer.cast(operands.get(node.left, row=At(row * node.share), k=At(k, limits)), DType.F32)
            writer.write(operands.temporary(0, DType.F32), row * node.depth + k, value, writer.mask(limits))
    return task


class _Product:
    def __init__(self, operands: Operands, lane: Var, target: Target) -> None:
        self._operands, self._writer, self._node = operands, operands.writer, operands.node
        writer, node = self._writer, self._node
        self._lane, self._lanes = lane, target.vector_bytes // 4
        self._tall = 12 if target.features & {"avx512", "neon"} else 6
        self._has_lookup = "avx2" in target.features
        self._width = self._lanes * _VECTORS // node.parts
        # Neighbouring tasks are of different groups, so threads share out the work evenly however the rows fall.
        self._task = Var("task", ceildiv(node.shape[1], self._width) * node.groups)
        self._group = At(variable(writer, "group", node.groups, self._task % node.groups))
        self._first = variable(writer, "strip", ceildiv(node.shape[1], self._width), self._task // node.groups)
        self._found = writer.scratch(DType.I64, node.shape[0] + 1)
        self._panel = writer.scratch(DType.F32, (node.depth + self._lanes) * _VECTORS * self._lanes)
        self._sums = writer.scratch(DType.F32, self._tall * _VECTORS * self._lanes)

    def write(self) -> Var:
        writer, count = self._writer, self._find_rows()
        few = 2 if self._node.scales is not None else 1
        with writer.when(writer.mask([count - 1, few - count])), writer.loop("single", 0, count, few) as number:
            with self._tile(number, count, 1) as add:
                self._weights(add)
        with writer.when(writer.mask([count - few - 1])):
            self._weights(self._keep)
            # The last few rows take a tile of half the height.
            whole = (count + self._tall // 2 - 1) // self._tall
            with writer.loop("tile", 0, whole, self._node.shape[0]) as tile:
                self._multiply(tile * self._tall, count, self._tall)
            with writer.when(writer.mask([count - 1 - whole * self._tall])):
                self._multiply(whole * self._tall, count, self._tall // 2)
        return self._task

    def _find_rows(self) -> Index:
        writer, node = self._writer, self._node
        count = writer.declare(writer.number(0))
        with writer.loop("row", 0, node.shape[0]) as row:
            writer.write(self._found, variable(writer, "end", node.shape[0] + 1, count), writer.number(row))
            group = self._operands.get(node.group, row=At(row))
            is_ours = writer.compute("eq", group, writer.number(self._group.place))
            writer.assign(count, writer.compute("add", count, writer.cast(is_ours, DType.I64)))
        return variable(writer, "count", node.shape[0] + 1, count)

    def _row(self, number: Index) -> Index:
        return variable(self._writer, "row", self._node.shape[0], self._writer.read(self._found, number, stable=False))

    def _column(self, vector: int, place: Index) -> At:
        """With a gate, one vector has the gates and the other their partners."""
        node, start = self._node, self._first * self._width + place
        result = below(start if node.gate else start + vector * self._lanes, node.shape[1])
        return At(result.place * 2 + vector, result.limits) if node.gate else result

    def _keep(self, k: Index, weights: Sequence[Value]) -> None:
        for vector, value in enumerate(weights):
            self._writer.write(self._panel, (k * _VECTORS + vector) * self._lanes + self._lane, value)

    def _multiply(self, first: Index, count: Index, height: int) -> None:
        with self._tile(first, count, height) as add, self._writer.loop("k", 0, self._node.depth) as k:
            places = [(k * _VECTORS + vector) * self._lanes + self._lane for vector in range(_VECTORS)]
            add(k, [self._writer.read(self._panel, place, stable=False) for place in places])

    @contextmanager
    def _tile(self, first: Index, count: Index, height: int) -> Iterator[Consumer]:
        """Gives the way to add terms to the sums of some rows, and then finishes those. It may repeat the last row."""
        operands, writer, node, lane = self._operands, self._writer, self._node, self._lane
        starts = [self._row(minimum(first + n, count - 1)) // node.share for n in range(height)]
        starts = [variable(writer, "start", node.shape[0] * node.depth, start * node.depth) for start in starts]
        totals = [[writer.declare(writer.constant(0, DType.F32), [lane]) for _ in range(_VECTORS)] for _ in starts]

        def add(k: Index, weights: Sequence[Value]) -> None:
            for start, sums in zip(starts, totals, strict=True):
                element = writer.read(operands.temporary(0, DType.F32), start + k, stable=False)
                for total, weight in zip(sums, weights, strict=True):
                    writer.assign(total, writer.compute("fma", element, weight, total))

        yield add
        for number, total in enumerate(total for sums in totals for total in sums):
            writer.write(self._sums, number * self._lanes + lane, total)
        biases = [operands.bias(self._group, self._column(vector, lane)) for vector in range(_VECTORS)]
        with writer.loop("each", 0, minimum(height, count - first), height) as each:
            row, places = At(self._row(first + each)), [(each * _VECTORS + n) * self._lanes for n in range(_VECTORS)]
            read = [writer.read(self._sums, place + lane, stable=False) for place in places]
            values = [writer.compute("add", *pair) for pair in zip(read, biases, strict=True)]
            for vector in range(0, _VECTORS, node.parts):
                result = below(self._first * self._width + vector * self._lanes + lane, node.shape[1])
                operands.finish(row, result, *values[vector : vector + node.parts])

    def _weights(self, consume: Consumer) -> None:
        operands, writer, node = self._operands, self._writer, self._node

        def weight(column: At, k: At) -> Value:
            return writer.cast(operands.get(node.weight, group=self._group, column=column, k=k), DType.F32)

        if operands.word_memory(DType.I32):
            self._decode(consume)
        elif node.scales is None and memory_steps(node.right, node.space)[-1] == 1:
            for start, count, turned in self._transposing(node.depth, DType.F32, weight):
                with writer.loop("k", 0, count, self._lanes) as k:
                    consume(start + k, turned(k))
        else:
            with writer.loop("k", 0, node.depth) as k:
                found = [weight(self._column(vector, self._lane), At(k)) for vector in range(_VECTORS)]
                consume(k, [writer.declare(value, [self._lane]) for value in found])

    def _transposing(
        self, length: Index, dtype: DType, load: Callable[[At, At], Value]
    ) -> Iterator[tuple[Index, Index, Callable[[Index], list[Value]]]]:
        """Loads along each column, and gives for each stretch its start, its length, and its vectors across columns."""
        writer, lane, lanes, last = self._writer, self._lane, self._lanes, self._node.space[3] - 1
        turned = writer.scratch(dtype, _VECTORS * lanes * lanes)
        for place, limits in tiles(writer, lane, length, length, gpu=False):
            for vector in range(_VECTORS):
                columns = [minimum(self._column(vector, n).place, last) for n in range(lanes)]
                loaded = (load(At(variable(writer, "column", last + 1, x)), At(place, limits)) for x in columns)
                for number, result in enumerate(writer.transpose(loaded, lane)):
                    writer.write(turned, (number * _VECTORS + vector) * lanes + lane, result)

            def across(n: Index) -> list[Value]:
                return [writer.read(turned, (n * _VECTORS + v) * lanes + lane, stable=False) for v in range(_VECTORS)]

            yield place - lane, length % lanes if limits else lanes, across

    def _decode(self, consume: Consumer) -> None:
        operands, writer, node, per_block = self._operands, self._writer, self._node, BLOCK // _CODES
        assert node.scales is not None
        columns = [self._column(vector, self._lane) for vector in range(_VECTORS)]

        def load(column: At, word: At) -> Value:
            return operands.words(DType.I32, self._group, column, word)

        for start, count, turned in self._transposing(node.depth // _CODES, DType.I32, load):
            # The group's next columns are one run of memory, as long as these are together.
            memory, ahead = operands.words_at(DType.I32, self._group, self._column(0, self._width))
            for line in range(0, _VECTORS * self._lanes**2, 16):
                writer.append(Prefetch(memory, ahead + start * _VECTORS * self._lanes + line))
            with writer.loop("block", 0, count // per_block, self._lanes // per_block) as block:
                first = (start + block * per_block) * _CODES
                found = (operands.get(node.scales, group=self._group, column=x, k=At(first)) for x in columns)
                scales = [operands.formula(e8m0, scale) for scale in found]
                with writer.loop("word", 0, per_block) as word:
                    words = turned(block * per_block + word)
                    for code in range(_CODES):
                        pairs = zip(words, scales, strict=True)
                        consume(first + word * _CODES + code, [self._weight(code, *pair) for pair in pairs])

    def _weight(self, code: int, word: Value, scale: Value) -> Value:
        writer = self._writer
        if self._has_lookup:
            bits = writer.compute("e2m1_bits", writer.compute("shr", word, writer.constant(4 * code, DType.I32)))
            return writer.compute("mul", writer.cast(bits, DType.F32, "bitcast"), scale)
        return self._operands.formula(lambda w, s: e2m1(apply("shl", w, 28 - 4 * code)) * s, word, scale)
