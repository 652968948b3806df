"""The configurations of the flash backward on a GPU, their costs, and its launches."""

import itertools
from collections.abc import Iterable, Iterator

from castiron.ir.attention_gradient import GROUP, KEY, QUERY, AttentionGradient
from castiron.ir.index import estimate, product
from castiron.ir.program import Variant
from castiron.kernels.attention.gradient import FlashBackward, write_zeros
from castiron.kernels.attention.staging import AttentionConfig
from castiron.kernels.attention.tiles import covering, gradient_tile
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily
from castiron.kernels.variants import Shared, gpu_cases

_MOST_ACCUMULATORS = 128  # for a thread, which needs about as many registers again for the scores


class GpuAttentionGradient(TemplateFamily[AttentionConfig, AttentionGradient]):
    name = "attention backward"

    def __post_init__(self) -> None:
        self._channels, self._size = sum(map(covering, self.node.channels)), max(self.node.value.dtype.size, 2)

    def _config(self, keys: int, queries: int, stages: int) -> AttentionConfig:
        is_large = keys >= 128 or keys * self._channels > _MOST_ACCUMULATORS * 4 * self.target.warp_size
        return AttentionConfig(queries, keys, 8 if is_large else 4, stages)

    def _fits(self, config: AttentionConfig) -> bool:
        """Beside the operands, shared memory has the transposed weights, and a share of the queries' gradient."""
        operands = (config.block_n + config.stages * config.block_m) * self._channels + config.block_m * config.block_n
        accumulators = config.block_n * self._channels / (config.warps * self.target.warp_size)
        fits = operands * self._size + config.block_m * self._channels * 2 <= self.target.shared_bytes
        return fits and accumulators <= _MOST_ACCUMULATORS

    def default(self) -> AttentionConfig:
        keys, queries = self.node.tile or gradient_tile(self.node, self.target)
        configs = [self._config(keys, queries, stages) for stages in (3, 2, 1)[queries >= 64 :]]
        return next(filter(self._fits, configs), configs[-1])

    def configs(self) -> list[AttentionConfig]:
        tiles = [self.node.tile] if self.node.tile or self._size > 2 else itertools.product((64, 128), (32, 64, 128))
        others = (self._config(tile[0], tile[1], stages) for tile in tiles if tile for stages in (2, 3))
        return list(dict.fromkeys((self.default(), *filter(self._fits, others))))

    def cost(self, config: AttentionConfig) -> float:
        target, pairs = self.target, [estimate(size) for size in self.node.pairs]
        tasks = estimate(product(pairs[:GROUP])) * -(-pairs[KEY] // config.block_n)
        steps = pairs[GROUP] * -(-pairs[QUERY] // config.block_m)
        multiplies = target.warp_size * (16 if self._size == 2 else 1)
        issuing = 2.5 * config.block_m * config.block_n * self._channels / multiplies / target.issue_rate
        moving = 2 * config.block_m * self._channels * self._size / (4 * target.memory_rate)  # mostly in L2
        waiting = target.memory_latency / config.stages / 4
        return target.launch_time + -(-tasks // target.processors) * steps * (issuing + moving + waiting)

    def launches(self, config: AttentionConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        cases = gpu_cases(self.job, self.node.numel, *self.node.pairs[QUERY:], margin=1 << 30)
        if any(getattr(member.node, "is_accumulated", False) for member in self.job.members):
            emitters = [Emitter(shared, case) for case in cases]
            yield [emitter.variant(write_zeros(emitter), "_zeros") for emitter in emitters]
        emitters = [Emitter(shared, case) for case in cases]
        yield (
            emitter.variant(FlashBackward(emitter, config, self.target).write(), warps=config.warps)
            for emitter in emitters
        )
