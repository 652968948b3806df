"""The configurations of flash attention on each target, their costs, and the kernels' variants."""

import itertools
from collections.abc import Iterable, Iterator

from castiron.ir.attention import Attention
from castiron.ir.attention_mask import is_square
from castiron.ir.dtype import DType
from castiron.ir.index import estimate, interval, product
from castiron.ir.kernel import AMX_ROWS
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.ir.scalar import Load, walk
from castiron.kernels.attention.flash import FlashAttention
from castiron.kernels.attention.operands import Operands
from castiron.kernels.attention.staging import AttentionConfig, CpuStaging, Staging
from castiron.kernels.attention.tiles import covering, wants_two_warpgroups
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily
from castiron.kernels.matmul.contraction import inlined
from castiron.kernels.matmul.operands import take_apart
from castiron.kernels.variants import Shared, gpu_cases

_SOFTMAX = 16  # instructions for each score
_FEW_ROWS = 8  # each needs an accumulator, and half of AVX2's registers are left for operands


class _Attention(TemplateFamily[AttentionConfig, Attention]):
    name = "attention"

    def __post_init__(self) -> None:
        node = self.node
        self.rows, self.channels = (
            product(node.shape[n] for n in node.row_axes),
            estimate(sum(node.head_dims) + node.width),
        )
        self.batch = max(estimate(product(x for n, x in enumerate(node.shape[:-1]) if n not in node.row_axes)), 1)

    def _time(self, config: AttentionConfig, width: int, multiplies: float, moving: float) -> float:
        """An instruction handles `width` scores, or does so many `multiplies`. `moving` is a step's time for reads."""
        target, channels = self.target, self.channels
        instructions = config.block_m * config.block_n * (channels / multiplies + _SOFTMAX / width)
        tasks = self.batch * -(-estimate(self.rows) // config.block_m)
        steps = -(-estimate(self.node.length) // config.block_n)
        return target.launch_time + -(-tasks // target.processors) * steps * (instructions / target.issue_rate + moving)


class CpuAttention(_Attention):
    def _few_rows(self) -> Iterator[AttentionConfig]:
        if isinstance(self.rows, int) and self.rows <= _FEW_ROWS:
            # 64 values of a usual head stay in L1. Ten accumulators leave AVX2 room for the operands.
            yield from (AttentionConfig(self.rows, keys, micro=max(1, min(4, 10 // self.rows))) for keys in (64, 128))

    def _many_rows(self) -> Iterator[AttentionConfig]:
        node, target = self.node, self.target
        height = 2 * target.vector_bytes // node.dtype.size
        is_bfloat16 = all(scalar.dtype is DType.BF16 for scalar in (node.value, *node.keys, *node.queries))
        has_fixed_heads = all(isinstance(size, int) for size in (node.width, *node.head_dims))
        has_amx = "amx" in target.features and node.dtype is DType.F32 and is_bfloat16 and has_fixed_heads
        # Packing the keys costs little beside 4 tiles of rows, and the sums of 12 leave most of L2 free. Within
        # that, each core should get 4 tasks.
        tiles, wanted = -(-max(estimate(self.rows), 1) // height), -(-4 * target.processors // self.batch)
        tiles = -(-tiles // max(-(-tiles // 12), min(wanted, -(-tiles // 4))))
        tiles = tiles if isinstance(self.rows, int) else max(tiles, 4)
        for micro in (*[AMX_ROWS] * has_amx, 8 if target.vector_registers > 16 else 6, 4):
            for count, keys in itertools.product((tiles, -(-tiles // 2), 2 * tiles), (min(16 * micro, 128), 64, 192)):
                yield AttentionConfig(count * height, keys, sub_m=height, micro=micro, amx=micro == AMX_ROWS)

    def configs(self) -> list[AttentionConfig]:
        return list(dict.fromkeys((*self._few_rows(), *self._many_rows())))

    def default(self) -> AttentionConfig:
        return next(itertools.chain(self._few_rows(), self._many_rows()))

    def cost(self, config: AttentionConfig) -> float:
        width, channels = self.target.vector_bytes // self.node.dtype.size, self.channels
        sides = (config.micro, 2) if config.sub_m else (config.block_m, config.micro)
        multiplies = 8 * width if config.amx else width / (1 + 0.5 / sides[0] + 0.5 / sides[1])  # beside their loads
        packing = 4 * bool(config.sub_m) * config.block_n * channels / width / self.target.issue_rate
        return self._time(config, width, multiplies, packing + config.block_n * channels / self.target.memory_rate)

    def launches(self, config: AttentionConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        staging = CpuStaging(Operands(self.node, emitter := Emitter(shared)), config, self.target)
        yield [emitter.variant(FlashAttention(staging).write(), vector=staging.vector)]


class GpuAttention(_Attention):
    def __post_init__(self) -> None:
        super().__post_init__()
        node = self.node
        self.size = max(2, *(take_apart(inlined(x)).core.dtype.size for x in (node.value, *node.keys, *node.queries)))
        self.head_dim, self.width = sum(map(covering, node.head_dims)), covering(node.width)

    def _fits(self, config: AttentionConfig) -> bool:
        """Each pipeline stage may also hold a tile of a bias. With two scores, the values are among the keys."""
        node, keys, rows = self.node, config.block_n, config.block_m
        loads = [part for part in walk(node.masked_score, node.weight) if isinstance(part, Load)]
        biases = sum(is_square(load, axes(node.shape)[-2:][0], node.step_axis) for load in loads)
        staged = self.head_dim + self.width * (len(node.head_dims) == 1) + rows * biases
        elements = config.stages * keys * staged + rows * (self.head_dim + keys)
        return self.size * elements <= self.target.shared_bytes

    def _config(self, rows: int, keys: int, stages: int) -> AttentionConfig:
        # A thread has at most 64 accumulators, unless a second warpgroup would only repeat the first one's scores.
        warps = 8 if rows * self.width > 8192 and (rows > 64 or "wgmma" not in self.target.features) else 4
        return AttentionConfig(rows, keys, warps, stages if interval(self.node.length)[1] > keys else 1)

    def configs(self) -> list[AttentionConfig]:
        tallest = min(covering(max(estimate(self.rows), 1)), 128 if self.size == 2 and self.width <= 128 else 64)
        shapes: Iterable[tuple[int, ...]]
        shapes = itertools.product({max(tallest // 2, 16), tallest}, (32, 64, 128)[: 1 + 2 * (self.size == 2)], (2, 3))
        shapes = ((*self.node.tile, stages) for stages in (1, 2, 3, 4)) if self.node.tile else shapes
        others = filter(self._fits, itertools.starmap(self._config, sorted(shapes)))
        return list(dict.fromkeys((self.default(), *others)))

    def default(self) -> AttentionConfig:
        node, target, rows = self.node, self.target, estimate(self.rows)
        if node.tile:
            configs = [self._config(node.tile[0], node.tile[1], stages) for stages in (3, 2, 1)]
            return next(filter(self._fits, configs), configs[-1])
        if self.size > 2:  # without tensor cores, larger tiles spill
            keys = 32 if self.head_dim + self.width <= 256 else 16
            return AttentionConfig(16 if rows <= 16 or self.width > 64 else 32, keys, 4)
        # Hopper was measured to be faster with more, smaller blocks, whose matmuls overlap each other's softmax.
        plenty = self.batch * rows >= 256 * target.processors and "wgmma" not in target.features
        is_tall = rows >= 512 and plenty and len(node.head_dims) == 1 and self.width <= 128
        is_tall = is_tall or (rows >= 512 and wants_two_warpgroups(node, target))
        tall = 128 if is_tall else min(64, covering(max(rows, 1)))
        fitting = (x for x in ((64, 3), (64, 2), (32, 2)) if self._fits(AttentionConfig(tall, x[0], 4, x[1])))
        return next((self._config(tall, *x) for x in fitting), AttentionConfig(min(tall, 32), 16, 4))

    def cost(self, config: AttentionConfig) -> float:
        target = self.target
        reading = config.block_n * (self.head_dim + self.width) * self.size / (4 * target.memory_rate)  # mostly from L2
        multiplies = target.warp_size * (16 if self.size == 2 else 1)
        return self._time(config, target.warp_size, multiplies, reading + target.memory_latency / config.stages / 4)

    def launches(self, config: AttentionConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        counts = self.node.numel, self.node.length
        yield (self._variant(config, Emitter(shared, case)) for case in gpu_cases(self.job, *counts, margin=1 << 30))

    def _variant(self, config: AttentionConfig, emitter: Emitter) -> Variant:
        staging = Staging(Operands(self.node, emitter), config, self.target)
        return emitter.variant(FlashAttention(staging).write(), warps=config.warps)
