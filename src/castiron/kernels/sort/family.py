"""The configurations of a sort, be it a LongSort or one within a kernel of rows."""

import math
from collections.abc import Iterable, Iterator

from castiron.ir.index import Index, estimate
from castiron.ir.jagged import LongSort
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time
from castiron.kernels.family import TemplateFamily, variations
from castiron.kernels.sort.cpu import SCALAR_RUN
from castiron.kernels.sort.long_sort import LongSortConfig, long_sort, part_size
from castiron.kernels.sort.merge_sort import SortConfig
from castiron.kernels.variants import Shared

GPU_SORTS = tuple(map(SortConfig, (16, 8, 32)))  # the first is the default; a guess
CPU_SORTS = tuple(SortConfig(run, adaptive) for run in (SCALAR_RUN, 2 * SCALAR_RUN) for adaptive in (False, True))
_STEP = 12  # instructions for one comparison and its move; an estimate


def default_cpu_sort(length: Index, lanes: int, positions: bool) -> SortConfig:
    """Longer runs if they fill half the lanes. Adaptive from three merges on, which a look at the row may then save."""
    in_lanes = lanes > 1 and not positions and estimate(length) > SCALAR_RUN * lanes
    return SortConfig(SCALAR_RUN << in_lanes, estimate(length) > 4 * SCALAR_RUN)


def sort_work(length: int, config: SortConfig, gpu: bool) -> float:
    """Instructions for each key. On a GPU a key finds its place in each merge by a binary search."""
    merges = range(config.run.bit_length(), max(length - 1, 0).bit_length() + 1)
    return _STEP * (config.run + sum(merges) if gpu else math.log2(config.run) + len(merges) + config.adaptive / 4)


class _LongSort(TemplateFamily[LongSortConfig, LongSort]):
    name = "sort"

    def launches(self, config: LongSortConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        return long_sort(self.node, config, shared)


class CpuLongSort(_LongSort):
    def default(self) -> LongSortConfig:
        lanes = self.target.vector_bytes // 8
        return LongSortConfig(lanes, 4, default_cpu_sort(part_size(self.node), lanes, self.node.positions))

    def configs(self) -> Iterable[LongSortConfig]:
        return variations(self.default(), [{"sort": sort} for sort in CPU_SORTS])

    def cost(self, config: LongSortConfig) -> float:
        keys, length, parts = estimate(self.node.numel), max(estimate(self.node.shape[-1]), 1), self.node.parts
        launches, instructions = parts.bit_length(), keys * sort_work(length, config.sort, gpu=False)
        return launches * kernel_time(self.target, keys // length * parts, 16 * keys, instructions / launches, 0)


class GpuLongSort(_LongSort):
    def default(self) -> LongSortConfig:
        """Two keys for each thread; a guess."""
        return LongSortConfig(256, 4, GPU_SORTS[0])

    def configs(self) -> Iterable[LongSortConfig]:
        warp = self.target.warp_size
        tiles = ({"tile": warp * warps * keys, "warps": warps} for warps in (2, 4, 8, 16) for keys in (1, 2, 4))
        return variations(self.default(), tiles, [{"sort": sort} for sort in GPU_SORTS])

    def cost(self, config: LongSortConfig) -> float:
        keys, size, warp = estimate(self.node.numel), estimate(part_size(self.node)), self.target.warp_size
        held, length = 6 * config.tile / (warp * config.warps), estimate(self.node.shape[-1])

        def launch(tasks: float, work: float, tiles: int) -> float:
            misses = tiles * work / _STEP / 8  # most steps of a search hit L1
            return kernel_time(self.target, tasks, 16 * keys, keys * work / warp, misses, config.warps, held)

        merges = (self.node.parts.bit_length() - 1) * launch(keys / config.tile, _STEP * length.bit_length(), 1)
        return launch(keys / size, sort_work(size, config.sort, gpu=True), -(-size // config.tile)) + merges
