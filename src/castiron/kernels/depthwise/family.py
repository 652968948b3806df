"""The configurations of a depthwise convolution, and their costs."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from castiron.ir.convolution import Depthwise
from castiron.ir.index import estimate, product, round_up
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time, work
from castiron.kernels.depthwise.kernel import (
    DepthwiseConfig,
    DepthwiseKernel,
    pixel_axes,
    row_axis,
    tap_axes,
    unrolling,
)
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily
from castiron.kernels.gpu_parts import fitting_tile, power_of_two
from castiron.kernels.matmul.contraction import memory_steps
from castiron.kernels.variants import Shared, gpu_cases
from castiron.schedule.inlining import size_in_bytes

_LONG = 1 << 25  # results; two rows at a time are a tenth faster and twice as slow to compile, which pays from here
_FEW_TAPS = 9  # so small a filter is unrolled whole
_MOST_PRODUCTS = 400  # that are unrolled; it bounds compile time


class GpuDepthwise(TemplateFamily[DepthwiseConfig, Depthwise]):
    name = "depthwise"

    def _lengths(self, axis: int, wanted: Iterable[int]) -> list[int]:
        """For blocks along an axis. Each has whole phases, so that the taps in use are known, and fits in the axis."""
        node = self.node
        phase = node.phases[axis - 2] if node.phases else 1
        size, lengths = node.space[axis], {-(-n // phase) * phase for n in wanted}
        if not isinstance(size, int):
            return sorted(lengths)
        most = size if node.sums_pixels or node.shape[0] != 1 or size == 1 else size // 2  # a lane needs two blocks
        return sorted({min(length, most) for length in lengths})

    def _longest(self, axis: int, most: int) -> int:
        """The length of block that covers an axis with the fewest loads, counting those beyond its ends."""
        size, taps = estimate(self.node.space[axis]), estimate(self.node.space[tap_axes(self.node)[-1]])
        return min(self._lengths(axis, range(1, most + 1)), key=lambda n: -(-size // n) * (2 * n + taps - 1))

    def default(self) -> DepthwiseConfig:
        """Measured on sm_90. A block is as large as leaves about four thread blocks' registers on an SM."""
        node, axes = self.node, tap_axes(self.node)
        taps, last = [estimate(node.space[axis]) for axis in axes], row_axis(node)
        channels = estimate(node.shape[1])
        tile = fitting_tile(channels, 64 if 10 * channels >= 9 * round_up(channels, 64) else 32)
        along = memory_steps(node.left, node.space)
        is_strided, is_small = along[last] > along[axes[-1]] > 0, math.prod(taps[-2:]) <= _FEW_TAPS
        has_rows, reads_more = len(axes) > 1, sum(product(x.shape) == node.numel for x in self.job.slots) > 2
        width = self._longest(last, 8 if is_strided or reads_more or (is_small and not node.sums_pixels) else 14)
        width = self._longest(last, 4) if is_small and reads_more else width
        height, is_long = 1, estimate(node.numel) >= _LONG and not is_strided
        if (
            has_rows
            and not node.sums_pixels
            and (max(node.phases, default=1) > 1 or (is_small and is_long and not reads_more))
        ):
            height = self._longest(last - 1, 2)
        unrolls = is_small and not (is_strided and node.sums_pixels) or height > 1
        each = 2 if node.sums_pixels and tile < 64 and not is_small else 4
        config = DepthwiseConfig(
            tile, self._blocks(tile, each), 4, width, height, taps[-2] if has_rows and unrolls else 1
        )
        products = math.prod(unrolling(node, config).values()) // math.prod(node.phases)
        return config if products <= _MOST_PRODUCTS else replace(config, width=min(width, 4), height=1, tap_rows=1)

    def _blocks(self, channels: int, each: int) -> int:
        """So that each thread of four warps has so many channels."""
        return max(4 * self.target.warp_size * each // channels, 1)

    def configs(self) -> Iterable[DepthwiseConfig]:
        return dict.fromkeys((self.default(), *self._others()))

    def _others(self) -> Iterator[DepthwiseConfig]:
        node, taps = self.node, tap_axes(self.node)
        last, has_rows = row_axis(node), len(taps) > 1
        heights = self._lengths(last - 1, (1, 2)) if has_rows and not node.sums_pixels else [1]
        tap_rows = {1, estimate(node.space[taps[-2]])} if has_rows else {1}
        channels = {fitting_tile(estimate(node.shape[1]), widest) for widest in (32, 64)}
        shapes = itertools.product(self._lengths(last, (2, 4, 7, 8, 14)), heights, sorted(tap_rows))
        for (width, height, rows), tile, each in itertools.product(shapes, sorted(channels), (2, 4, 8)):
            config = DepthwiseConfig(tile, self._blocks(tile, each), 4, width, height, rows)
            if math.prod(unrolling(node, config).values()) <= _MOST_PRODUCTS or (rows, height) == (1, 1):
                yield config

    def cost(self, config: DepthwiseConfig) -> float:
        node, target, factors = self.node, self.target, unrolling(self.node, config)
        counts = [-(-estimate(size) // factors.get(axis, 1)) for axis, size in enumerate(node.space)]
        pixels, taps = (math.prod(factors.get(axis, 1) for axis in x) for x in (pixel_axes(node), tap_axes(node)))
        tiles = -(-math.prod(counts[axis] for axis in pixel_axes(node)) // config.blocks)
        steps = math.prod(counts[axis] for axis in tap_axes(node))
        across, each = -(-counts[1] // config.channels), config.blocks * config.channels / (32 * config.warps)
        along = factors[tap_axes(node)[-1]]
        loads = (config.width + along - 1) * (config.height + config.tap_rows - 1) + (
            pixels if node.sums_pixels else taps
        )
        step = each * (pixels * taps + loads) + 4 * loads
        if node.sums_pixels:
            tasks, trips, kept = counts[0] * steps * across, tiles, taps
            ending = taps * each * 2 * math.log2(power_of_two(config.blocks))
        else:
            tasks, trips, kept = tiles * across, steps, pixels
            ending = pixels * (each * work((x.node for x in self.job.members if x.node is not node), [node]) + 4)
        traffic = sum(map(size_in_bytes, node.loaded)) + size_in_bytes(node) // 2
        issued = tasks * config.warps * (trips * step + ending)
        return kernel_time(target, tasks, traffic, issued, trips, config.warps, each * (kept + loads / 2))

    def launches(self, config: DepthwiseConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        usual, general = gpu_cases(self.job, 2 * self.node.numel)
        plain = replace(config, width=1, height=1, tap_rows=1)  # quick to generate, as it is seldom run
        each = (usual, config), (general, plain)
        yield (DepthwiseKernel(Emitter(shared, case), self.node, config).build() for case, config in each)
