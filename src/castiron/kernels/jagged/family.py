"""The configurations of a Search or of Segments, their costs, and the rules that give the default."""

from collections.abc import Iterable, Iterator

from castiron.ir.index import estimate, product
from castiron.ir.jagged import Search, Segments
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time, work
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily, variations
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.jagged.kernels import JaggedConfig, search_kernel, segments_kernel
from castiron.kernels.variants import Case, Shared, gpu_cases

_TASK_STEPS = 1 << 14  # of a loop on a CPU; fewer aren't worth waking a thread for
_GPU_LANES = 256  # two columns for each thread of four warps; a guess
_FEW_ROWS = 16  # for each SM: as many blocks of four warps as sm_90 holds, where the rule was measured


class _Jagged(TemplateFamily[JaggedConfig, Search | Segments]):
    name = "jagged"

    @property
    def _split(self) -> int:
        """The first of the dimensions that make up the columns. Only a CPU's search has a choice."""
        return 1 if isinstance(self.node, Segments) else 0

    @property
    def _columns(self) -> int:
        return estimate(product(self.node.shape[self._split :]))

    @property
    def _steps(self) -> int:
        """Of a typical search or segment."""
        length, rows = estimate(self.node.length), estimate(product(self.node.shape[:1]))
        return 1 + (length.bit_length() if isinstance(self.node, Search) else length // max(rows, 1))

    def _lanes(self, most: int) -> int:
        if isinstance(self.node, Segments):
            return min(power_of_two(self._columns), most)
        return 1 if self.node.numel == 1 else most

    def cost(self, config: JaggedConfig) -> float:
        node, gpu = self.node, self.target.is_simt
        threads = self.target.warp_size * (warps := config.warps if gpu else 1)
        rows, trips = estimate(product(node.shape[: self._split])), -(-self._steps // config.items)
        tiles, points = rows * -(-self._columns // (config.lanes * config.unroll)), config.lanes * config.items
        issues = max(points, threads) / self.target.warp_size if gpu else 1
        instructions = tiles * trips * (4 + config.unroll * work([node])) * issues
        traffic = estimate(node.numel) * self._steps * node.body.dtype.size
        # The limits, the ids, and then the data. A CPU's caches and its out-of-order core hide most of the waiting.
        misses = config.task_tiles * (2 + trips) / (1 if gpu else 8)
        held = 2 * points / threads
        return kernel_time(self.target, -(-tiles // config.task_tiles), traffic, instructions, misses, warps, held)

    def launches(self, config: JaggedConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        yield [self._variant(config, Emitter(shared, case)) for case in self._cases]

    @property
    def _cases(self) -> Iterable[Case]:
        return [Case()]

    def _variant(self, config: JaggedConfig, emitter: Emitter) -> Variant:
        if isinstance(node := self.node, Search):
            return emitter.variant(search_kernel(emitter, node, self._split, config), warps=config.warps)
        return emitter.variant(segments_kernel(emitter, node, config), warps=config.warps)


class CpuJagged(_Jagged):
    @property
    def _split(self) -> int:
        shape, lanes = self.node.shape, self.target.vector_bytes // 4
        fills_lanes = isinstance(self.node, Search) and shape and estimate(shape[-1]) >= lanes
        return len(shape) - 1 if fills_lanes else super()._split

    def default(self) -> JaggedConfig:
        lanes = self._lanes(self.target.vector_bytes // 4)
        if isinstance(self.node, Search):  # each step waits for the one before it, so several searches run side by side
            unroll = 1 if self._columns < 16 * lanes else 4
        else:  # whole cache lines of each item, in at most half the registers of any CPU
            unroll = min(-(-self._columns // lanes), 8) or 1
        return JaggedConfig(lanes, unroll, max(_TASK_STEPS // (self._steps * unroll * lanes), 1))

    def configs(self) -> Iterable[JaggedConfig]:
        default = self.default()
        tiles = [{"task_tiles": max(default.task_tiles * n // 4, 1)} for n in (1, 16)]
        return variations(default, [{"unroll": unroll} for unroll in (1, 2, 4, 8)], tiles)


class GpuJagged(_Jagged):
    @property
    def _cases(self) -> Iterable[Case]:
        """Rows that are aligned are loaded in whole vectors."""
        node = self.node
        return gpu_cases(self.job, node.length, node.numel) if isinstance(node, Segments) else super()._cases

    def default(self) -> JaggedConfig:
        """A block loads enough items at once to keep memory busy.

        A row waits for its limits, then its ids, then their data. Where the rows outnumber the blocks that the GPU
        holds, blocks of one warp let more of them wait together. Wide rows then give each warp its own columns, since
        adding up items across warps takes several times as long as loading them.
        """
        lanes, items = self._lanes(_GPU_LANES), power_of_two(self._steps)
        if isinstance(self.node, Search):
            return JaggedConfig(lanes)
        if estimate(self.node.shape[0]) * -(-self._columns // lanes) <= _FEW_ROWS * self.target.processors:
            return JaggedConfig(lanes, items=min(items, 1024 // lanes))
        if (wide := self._lanes(4 * _GPU_LANES)) > lanes:
            return JaggedConfig(wide, items=min(items, 2), warps=wide // _GPU_LANES)
        least = 32 if items >= 32 and lanes <= 64 else 1  # an id for each thread, if their rows fit in registers
        # So many blocks of a few short loads start more slowly than they run.
        is_brief = (
            self._steps * lanes <= 2048 and estimate(self.node.shape[0]) > 16 * _FEW_ROWS * self.target.processors
        )
        return JaggedConfig(lanes, task_tiles=4 if is_brief else 1, items=max(min(items, 512 // lanes), least), warps=1)

    def configs(self) -> Iterable[JaggedConfig]:
        default, scales = self.default(), (0.25, 0.5, 2, 4)
        items = [{"items": power_of_two(default.items * x)} for x in scales if isinstance(self.node, Segments)]
        lanes = [{"lanes": self._lanes(power_of_two(_GPU_LANES * x))} for x in scales]
        tiles = [{"task_tiles": count} for count in (2, 4) if isinstance(self.node, Segments)]
        return variations(default, items, lanes, tiles, [{"warps": warps} for warps in (1, 2, 4, 8)])
