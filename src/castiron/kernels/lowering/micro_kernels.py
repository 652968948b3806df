"""Lowers a Dot to register-blocked micro-kernels: FMA, VNNI, AVX-512's bf16 dot product, or AMX."""

from collections.abc import Iterator, Sequence

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, minimum, round_up, substitute
from castiron.ir.scalar import Const
from castiron.kernels.lowering.bufferize import Buffer
from castiron.kernels.lowering.cursor import Cursor, Tiles, is_multiple
from castiron.kernels.writer import Writer

# The instruction for each kind of word. VNNI's takes its unsigned operand first.
_PACKED = {(DType.BF16, DType.BF16): "dot2_bf16", (DType.I16, DType.I16): "dot2", (DType.I8, DType.U8): "dot4"}

Panel = list[tuple[Index, Index]]  # for each row or column: where its result goes, and where its operand is read


class MicroKernels:
    """`result` may be the buffer of the Dot's total."""

    def __init__(
        self, tiles: Tiles, writer: Writer, dot: ir.Dot, result: Buffer, prefetches: Sequence[ir.Prefetch]
    ) -> None:
        assert dot.micro, "a Dot on a CPU needs a micro-kernel"
        self._tiles, self._writer, self._dot, self._micro = tiles, writer, dot, dot.micro
        self._result, self._prefetches, self._origin = result, prefetches, Cursor(tiles, writer)
        self._m, self._n = dot.result.lanes
        self._left, self._right = (dot.left, dot.right) if self._m in dot.left.lanes else (dot.right, dot.left)
        self._k = tiles.ranges[dot.lane]

    def write(self) -> None:
        lanes, micro = self._tiles.lanes, self._micro
        kernel = self._amx if micro.amx else self._outer_products
        if lanes.index(self._dot.lane) > lanes.index(self._n):
            for rows in self._panels(self._m, micro.rows):
                for columns in self._panels(self._n, micro.columns, spread=True):
                    self._inner_products(rows, columns)
        elif micro.columns_outer:
            for vectors in self._vector_panels():
                for rows in self._panels(self._m, micro.rows):
                    kernel(rows, vectors)
        else:
            for rows in self._panels(self._m, micro.rows):
                for vectors in self._vector_panels():
                    kernel(rows, vectors)

    def _panels(self, lane: Var, size: int, spread: bool = False) -> Iterator[Panel]:
        """Past the end a panel reads the last row again. `spread` ones take rows far apart, as so many long streams."""
        writer, own = self._writer, self._tiles.ranges[lane]
        rest = own.count % size if isinstance(own.count, int) and not spread else 0
        count = own.count - rest
        if count != 0:
            panels = ceildiv(count, size)
            with writer.loop("panel", 0, panels, ceildiv(own.most, size)) as panel:
                first, gap = (panel, panels) if spread else (panel * size, 1)
                places = [first + n * gap for n in range(size)]
                yield [(own.start + x, own.start + self._clamped(x, count, size, own.most)) for x in places]
        if rest:
            yield [(own.start + count + n,) * 2 for n in range(estimate(rest))]

    def _clamped(self, place: Index, count: Index, size: int, most: Index) -> Index:
        inside = place if is_multiple(count, size) else minimum(place, count - 1)
        return place if inside == place else self._writer.variable("edge", most, inside)

    def _vector_panels(self) -> Iterator[list[Index]]:
        """Where each vector of a panel of columns starts."""
        writer, own, size, width = self._writer, self._tiles.ranges[self._n], self._micro.columns, self._tiles.width
        last = round_up(own.count % size, width) if isinstance(own.count, int) else self._micro.last_columns
        length = own.count - last % size
        if not isinstance(length, int) or length > 0:
            with writer.steps("column", length, own.most, size) as column:
                yield [own.start + column + part for part in range(0, size, width)]
        if last % size:
            column = round_up(length, size)
            with writer.when(writer.mask([own.count - 1 - column])):
                yield [own.start + column + part for part in range(0, last, width)]

    def _accumulators(self, rows: int, columns: int) -> list[list[ir.Register]]:
        writer, dot = self._writer, self._dot
        zero = writer.constant(0, dot.result.dtype if dot.packed else dot.left.dtype)
        return [[writer.declare(zero, [self._tiles.vector]) for _ in range(columns)] for _ in range(rows)]

    def _multiply_add(self, totals: Sequence[ir.Register], left: ir.Value, rights: Sequence[ir.Value]) -> None:
        compute, packed = self._writer.compute, self._dot.packed
        for total, right in zip(totals, rights, strict=True):
            if packed:
                value = compute(_PACKED[packed], right, left, total)
            elif total.dtype.is_float:
                value = compute("fma", left, right, total)
            else:
                value = compute("add", compute("mul", left, right), total)
            self._writer.assign(total, value)

    def _prefetch(self, cursor: Cursor) -> None:
        for hint in self._prefetches:
            place = substitute(cursor.index(hint.offset), {self._tiles.vector: 0})
            self._writer.append(ir.Prefetch(hint.memory, place, hint.far))

    def _keep(self, row: tuple[Index, Index], column: tuple[Index, Index], value: ir.Value) -> None:
        writer, dot = self._writer, self._dot
        value = writer.cast(value, dot.result.dtype)
        if dot.accumulates.bounds != (-1,):
            at = int(self._tiles.buffers.get(dot.total) is not self._result)  # in place, no clamped index stays live
            total = self._origin.at(self._m, row[at]).at(self._n, column[at], None).value(dot.total)
            is_zero = isinstance(total, Const) and total.value == 0
            value = value if is_zero else writer.compute("add", value, writer.where(dot.accumulates, total))
        writer.write(self._result.memory, self._result.offset({self._m: row[0], self._n: column[0]}), value)

    def _outer_products(self, rows: Panel, vectors: Sequence[Index]) -> None:
        """Each step of K adds a broadcast element of every row, times a few vectors of columns."""
        k, micro, columns = self._k, self._micro, [start + self._tiles.vector for start in vectors]
        totals = self._accumulators(len(rows), len(columns))
        with self._writer.steps("k", k.count, k.most, k.unroll, micro.unroll) as first:
            for step in range(k.unroll):
                cursor = self._origin.at(k.lane, k.start + first + step)
                rights = [cursor.at(self._n, column, None).value(self._right) for column in columns]
                for (_, row), sums in zip(rows, totals, strict=True):
                    self._multiply_add(sums, cursor.at(self._m, row).value(self._left), rights)
            self._prefetch(cursor.at(self._m, rows[0][0]).at(self._n, vectors[0]))
        for place, sums in zip(rows, totals, strict=True):
            for column, total in zip(columns, sums, strict=True):
                self._keep(place, (column, column), total)

    def _inner_products(self, rows: Panel, columns: Panel) -> None:
        """Vectors run along K, and each accumulator ends with a horizontal sum."""
        writer, k, width, vector = self._writer, self._k, self._tiles.width, self._tiles.vector
        totals = self._accumulators(len(rows), len(columns))

        def add(at: Index, tail: tuple[Index, ...]) -> None:
            cursor = self._origin.at(k.lane, k.start + at + vector, tail)
            rights = [writer.where(tail, cursor.at(self._n, column).value(self._right)) for _, column in columns]
            for (_, row), sums in zip(rows, totals, strict=True):
                self._multiply_add(sums, writer.where(tail, cursor.at(self._m, row).value(self._left)), rights)
            for _, column in () if tail else columns:
                self._prefetch(cursor.at(self._n, column))

        with writer.steps("k", k.count - width + 1, k.most, width) as first:
            add(first, ())
        if not is_multiple(k.count, width):
            first = k.count // width * width
            with writer.when(writer.mask([k.count - 1 - first, k.count])):
                add(first, (k.count - 1 - first - vector,))
        for row, sums in zip(rows, totals, strict=True):
            for column, total in zip(columns, sums, strict=True):
                self._keep(row, column, writer.fold("add", total, vector))

    def _amx(self, rows: Panel, vectors: Sequence[Index]) -> None:
        """The total is in the result's buffer already, and both operands are in scratch, padded to whole tiles."""
        k = self._k
        corner = self._origin.at(self._m, rows[0][0]).at(self._n, vectors[0]).at(k.lane, k.start)

        def matrix(tile: ir.Register | None, down: Var) -> ir.Matrix:
            places = corner, corner.at(down, corner.places[down] + 1)
            if buffer := self._tiles.buffers.get(tile) if tile else self._result:
                memory, (first, second) = buffer.memory, (buffer.offset(x.places) for x in places)
            else:
                read = self._tiles.fused[tile]
                assert isinstance(read, ir.Read) and isinstance(read.memory, ir.Scratch)
                memory, (first, second) = read.memory, (x.index(read.offset) for x in places)
            pitch = second - first
            assert isinstance(pitch, int)
            return ir.Matrix(memory, first, pitch)

        matrices = matrix(None, self._m), matrix(self._left, self._m), matrix(self._right, k.lane)
        self._writer.append(ir.AmxDot(*matrices, k.count, len(vectors) * self._tiles.width, self._dot.accumulates))
