"""A LongSort: one launch sorts the parts of each row, and each further one merges runs in pairs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Symbol, Var, ceildiv, maximum, minimum, product
from castiron.ir.jagged import LongSort
from castiron.ir.kernel import Value
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import Limits, standing_at
from castiron.kernels.sort.cpu import CpuSorter, merge_stretch
from castiron.kernels.sort.gpu import GpuSorter, merged_place
from castiron.kernels.sort.merge_sort import Row, SortConfig
from castiron.kernels.variants import Shared, gpu_cases

# Parameters, so that one kernel serves every merge but the last.
_WIDTH, _SIDE = Symbol("run_width", 1, None, None), Symbol("source_side", 0, 1, None)


@dataclass(frozen=True)
class LongSortConfig:
    tile: int  # keys in the lane
    warps: int
    sort: SortConfig


def part_size(node: LongSort) -> Index:
    return maximum(ceildiv(node.shape[-1], node.parts), 1)


def long_sort(node: LongSort, config: LongSortConfig, shared: Shared) -> Iterator[list[Variant]]:
    size, rounds = part_size(node), node.parts.bit_length() - 1
    yield [_Launch(node, config, shared).sort_parts(size)]
    merges = [_Launch(node, config, shared).merge(size, is_last) for is_last in (False, True)]
    for n in range(rounds):
        merge, values = merges[n == rounds - 1], {_WIDTH: size * 2**n, _SIDE: n % 2}
        yield [replace(merge, sizes=tuple(values.get(symbol, symbol) for symbol in merge.kernel.sizes))]


class _Launch:
    def __init__(self, node: LongSort, config: LongSortConfig, shared: Shared) -> None:
        self.emitter = Emitter(shared, replace(gpu_cases(shared.job, 2 * node.numel, margin=1 << 30)[1], likely=True))
        self.node, self.config, self.gpu, self.writer = node, config, shared.simt, self.emitter.writer
        self.lane = self.writer.lane("column", config.tile)
        self.length = node.shape[-1]

    def _partition(self, pieces: Index) -> tuple[Var, Index, Point, Row]:
        """The task, which piece of its row it has, the row's point, and its keys."""
        rows, temporary, size = product(self.node.shape[:-1]), self.emitter.temporary, 2 * self.node.numel
        task = Var("task", rows * pieces)
        row = 0 if rows == 1 else self.writer.variable("row", rows, task // pieces)
        places = temporary("places", DType.I32, size) if self.node.positions else None
        keys = Row(self.writer, temporary("keys", DType.I64, size), places, 2 * self.length * row)
        return task, task % pieces, standing_at(Point(), axes(self.node.shape)[:-1], row), keys

    def sort_parts(self, size: Index) -> Variant:
        task, part, row, keys = self._partition(self.node.parts)
        position, start = axes(self.node.shape), part * size

        def key_at(column: Index, limits: Limits) -> Value:
            point = standing_at(row, position[-1:], start + column, limits)
            return self.emitter.scalar(self.node, self.node.body, position, point)

        length = self.writer.variable("length", size + 1, maximum(minimum(self.length - start, size), 0))
        sorter = GpuSorter if self.gpu else CpuSorter
        sorter(keys.moved(start), self.length, length, size, self.lane, self.config.sort, start).sort(key_at)
        return self.emitter.variant(task, "_parts", warps=self.config.warps)

    def merge(self, size: Index, is_last: bool) -> Variant:
        length, position = self.length, axes(self.node.shape)
        task, piece, row, keys = self._partition(ceildiv(length, self.config.tile) if self.gpu else self.node.parts)
        source, target = keys.moved(_SIDE * length), keys.moved((1 - _SIDE) * length)

        def put(to: Index, key: Value, place: Value | None, limits: Limits = ()) -> None:
            if is_last:
                self.emitter.finish(position, keys.result(key, place), standing_at(row, position[-1:], to, limits))
            else:
                target.put(to, limits, key, place)

        if self.gpu:
            column = piece * self.config.tile + self.lane
            limits = (length - 1 - column,)
            to, key = merged_place(source, column, limits, _WIDTH, length, length)
            put(to, key, source.place(column, limits), limits)
        else:
            merge_stretch(source, piece * size, minimum(length - piece * size, size), _WIDTH, length, put)
        return self.emitter.variant(task, "_merge", warps=self.config.warps)
