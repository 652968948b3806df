"""A GPU's merge sort, in which each key finds its own new place by a search in the other run."""

from collections.abc import Callable

from castiron.ir.dtype import DType
from castiron.ir.index import Index, maximum, minimum
from castiron.ir.kernel import Value
from castiron.kernels.loops import Limits, bisect, bit_length, shifted
from castiron.kernels.sort.merge_sort import Row, Sorter
from castiron.kernels.writer import Writer


class GpuSorter(Sorter):
    masks_every_tile = True

    def sort(self, key_at: Callable[[Index, Limits], Value]) -> None:
        writer = self.row.writer
        passes = bit_length(writer, maximum(self.length - 1, 0) // self.config.run)
        unsorted, runs = self.side(passes + 1), self.side(passes)
        for column, limits in self.tiles():
            unsorted.put(column, limits, key_at(column, limits), None)
        writer.barrier()
        self._rank_tiles(unsorted, runs)
        writer.barrier()
        if passes == 0:
            return
        with writer.loop("pass", 0, passes, 64) as done:
            source, target = self.side(passes - done), self.side(passes - done - 1)
            width = shifted(writer, "shl", self.config.run, done, self.most + self.config.run + 1)
            for column, limits in self.tiles():
                to, key = merged_place(source, column, limits, width, self.length, self.most)
                target.put(to, limits, key, source.place(column, limits))
            writer.barrier()

    def _rank_tiles(self, source: Row, target: Row) -> None:
        writer = self.row.writer
        for column, limits in self.tiles():
            key, start = source.key(column, limits), column // self.config.run * self.config.run
            rank = writer.declare(writer.constant(0, DType.I32), writer.lanes_of(key))
            with writer.loop("other", 0, minimum(self.most, self.config.run)) as n:
                exists = (self.length - 1 - start - n,)
                ahead = _goes_first(writer, source.key(start + n, exists), key, column - start - n - 1)
                counts = writer.compute("and", ahead, writer.test(writer.mask(exists)))
                writer.assign(rank, writer.compute("add", rank, writer.cast(counts, DType.I32)))
            target.put(start + writer.variable("rank", self.config.run + 1, rank), limits, key, self.position(column))


def _goes_first(writer: Writer, other: Value, key: Value, was_first: Index) -> Value:
    """Whether `other` belongs before `key`. It wins a tie where `was_first` is at least zero."""
    wins_ties = writer.test(writer.mask([was_first]))
    return writer.compute("select", wins_ties, writer.compute("le", other, key), writer.compute("lt", other, key))


def merged_place(
    row: Row, column: Index, limits: Limits, width: Index, length: Index, most: Index
) -> tuple[Index, Value]:
    """Where the key in `column` goes when runs of `width` are merged in pairs, and that key."""
    writer = row.writer
    key = row.key(column, limits)
    run = writer.variable("run", most + 1, minimum(column // width, most))
    is_second, other = run % 2, (run + 1 - run % 2 * 2) * width
    count = writer.number(maximum(minimum(length - other, width), 0), DType.I32)

    def goes_on(at: Index, searching: Value) -> Value:
        return _goes_first(writer, row.key(other + at, limits, searching), key, is_second - 1)

    (ahead,) = bisect(writer, count, most, bit_length(writer, width), writer.lanes_of(key), goes_on)
    return column - is_second * width + writer.variable("ahead", most + 1, ahead), key
