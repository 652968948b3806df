"""A LongSort: one launch sorts the parts of each row, and each further one merges runs in pairs."""

from dataclasses import dataclass
from functools import partial

from castiron.ir.dtype import DType
from castiron.ir.graph import Node
from castiron.ir.index import Index, Symbol, Var, ceildiv, interval, maximum, minimum, product
from castiron.ir.jagged import LongSort
from castiron.ir.kernel import Argument, Kernel, Value
from castiron.ir.layout import axes, span
from castiron.ir.program import Failure, Variant
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import Limits, standing_at, variable
from castiron.kernels.routine import Routine
from castiron.kernels.sort.cpu import CpuSorter, merge_stretch
from castiron.kernels.sort.gpu import GpuSorter, merged_place
from castiron.kernels.sort.merge_sort import Row, SortConfig
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job, Slot

# Parameters, so that one kernel serves every merge but the last.
_WIDTH, _SIDE = Symbol("run_width", 1, None, None), Symbol("source_side", 0, 1, None)


@dataclass(frozen=True)
class LongSortConfig:
    tile: int  # keys in the lane
    warps: int
    sort: SortConfig


def part_size(node: LongSort) -> Index:
    return maximum(ceildiv(node.shape[-1], node.parts), 1)


def build_long_sort(job: Job, node: LongSort, config: LongSortConfig, gpu: bool, name: str) -> Routine:
    failures: list[tuple[Node, Failure]] = []
    size, launch = part_size(node), partial(_Launch, job, node, config, gpu, failures)
    first = launch().sort_parts(f"{name}_parts", size)
    merge, last = (launch().merge(f"{name}_merge", size, is_last) for is_last in (False, True))
    launches = [(Variant(first, first.sizes),)]
    rounds = node.parts.bit_length() - 1
    for n in range(rounds):
        kernel, values = last if n == rounds - 1 else merge, {_WIDTH: size * 2**n, _SIDE: n % 2}
        launches.append((Variant(kernel, tuple(values.get(symbol, symbol) for symbol in kernel.sizes)),))
    temporaries = [Slot(dtype, (2 * node.numel,), (1,)) for dtype in (DType.I64, DType.I32)[: 1 + node.positions]]
    return Routine(tuple(launches), tuple(failures), tuple(temporaries))


class _Launch:
    def __init__(
        self, job: Job, node: LongSort, config: LongSortConfig, gpu: bool, failures: list[tuple[Node, Failure]]
    ) -> None:
        self.job, self.node, self.config, self.gpu = job, node, config, gpu
        self.writer = Writer()
        self.emitter = Emitter(job, self.writer, failures, gpu=self.gpu)
        self.lane = self.writer.lane("column", config.tile)
        self.length = node.shape[-1]

    def _partition(self, pieces: Index) -> tuple[Var, Index, Point, Row]:
        """The task, which piece of its row it has, the row's point, and its keys."""
        rows, slot = product(self.node.shape[:-1]), len(self.job.slots)
        task = Var("task", rows * pieces)
        row = 0 if rows == 1 else variable(self.writer, "row", rows, task // pieces)
        places = Argument(slot + 1, DType.I32) if self.node.positions else None
        keys = Row(self.writer, Argument(slot, DType.I64), places, 2 * self.length * row)
        return task, task % pieces, standing_at(Point(), axes(self.node.shape)[:-1], row), keys

    def _finish(self, name: str, task: Var) -> Kernel:
        reach = [2 * self.node.numel, *(span(slot.shape, slot.strides) for slot in self.job.slots)]
        wide = any(interval(size)[1] > 2**30 for size in reach)
        return self.writer.finish(name, task, wide=wide, warps=self.config.warps)

    def sort_parts(self, name: str, size: Index) -> Kernel:
        task, part, row, keys = self._partition(self.node.parts)
        position, start = axes(self.node.shape), part * size

        def key_at(column: Index, limits: Limits) -> Value:
            point = standing_at(row, position[-1:], start + column, limits)
            return self.emitter.scalar(self.node, self.node.body, position, point)

        length = variable(self.writer, "length", size + 1, maximum(minimum(self.length - start, size), 0))
        sorter = GpuSorter if self.gpu else CpuSorter
        sorter(keys.moved(start), self.length, length, size, self.lane, self.config.sort, start).sort(key_at)
        return self._finish(name, task)

    def merge(self, name: str, size: Index, is_last: bool) -> Kernel:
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
        return self._finish(name, task)
