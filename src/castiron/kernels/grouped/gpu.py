"""The grouped matmul family on a GPU: its launches, and their variants by the number of rows."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, estimate, interval
from castiron.ir.program import Variant
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily, variations
from castiron.kernels.gpu_parts import reading_first
from castiron.kernels.grouped.gpu_staging import GpuStaging, GroupedConfig, by_planes, deinterleave_rows, dot_dtype
from castiron.kernels.grouped.operands import Operands
from castiron.kernels.grouped.routing import MOST_SEARCHED, Alone, Routing, Searching, Sorted, sort_rows
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.variants import Case, Shared, gpu_cases

_GENERAL = GroupedConfig(16, 64, 32, 4, 2)  # it compiles quickly at any alignment
_SCHEDULERS = 4  # of warps, on an SM


class GpuGrouped(TemplateFamily[GroupedConfig, Grouped]):
    name = "grouped"

    def __post_init__(self) -> None:
        self._planes = by_planes(Operands(self.node, Emitter(Shared(self.job, "", True))))
        self._ranges = list(self._by_rows())
        self._example = next((x for x in self._ranges if all(estimate(y) >= 0 for y in x[0])), self._ranges[0])

    def _alone(self, rows: int, config: GroupedConfig) -> GroupedConfig:
        """Each of an SM's schedulers gets only a few warps, and the busiest sets the time."""
        columns, steps = rows * estimate(self.node.space[3]), estimate(self.node.size_k) / config.block_k

        def busiest(config: GroupedConfig) -> float:
            each = config.block_n // config.warps
            length = steps if config.block_m == 1 else math.ceil(steps / config.block_m)
            return math.ceil(columns * config.block_m / each / (_SCHEDULERS * self.target.processors)) * each * length

        whole = replace(config, block_m=1, block_n=16, warps=1)  # it waits for no other warp
        costs = {whole: 1.0, replace(config, block_m=2, block_n=32, warps=2, chains=2): 1.1}  # for each weight
        return min(costs, key=lambda each: costs[each] * busiest(each))

    def _by_rows(self) -> Iterator[tuple[tuple[Index, ...], Routing, GroupedConfig]]:
        """Conditions on the number of rows, how blocks then find theirs, and the tiles that were fastest on sm_90."""
        node, rows, config = self.node, self.node.shape[0], GroupedConfig
        if self._planes:
            few, some, many = config(8, 64, 256, 2, 3), config(32, 128, 128, 4, 4), config(64, 128, 128, 4, 3, 16)
            most = config(128, 256, 128, 8, 3, 32) if "wgmma" in self.target.features else many
        else:
            k = 128 // dot_dtype(node).size
            few, some, many = config(16, 64, k, 2, 4), config(32, 64, k, 4, 4), config(64, 128, k, 4, 3)
            most = config(128, 128, k, 8, 3) if dot_dtype(node).size == 2 else many
        ranges: list[tuple[Index | None, Routing, GroupedConfig]] = [
            *((limit, Alone(), self._alone(limit, few)) for limit in (4, 8)),
            *[(16, Searching(16), config(4, 32, 256, 2, 3, chains=2))] * self._planes,
            *((limit, Searching(limit), few) for limit in (32, MOST_SEARCHED)),
            (24 * node.groups, Sorted(), some),
            (128 * node.groups, Sorted(), many),
            (None, Sorted(), most),
        ]
        (fewest, greatest), passed = interval(rows), 0.0
        for limit, routing, tiles in ranges:
            low, high = (greatest, greatest) if limit is None else interval(limit)
            if max(fewest, passed + 1) <= min(greatest, high) or greatest == 0 == passed:
                when = () if limit is None else (limit - rows,)
                yield (*when, *[rows - MOST_SEARCHED - 1] * isinstance(routing, Sorted)), routing, tiles
            passed = max(passed, low)

    def default(self) -> GroupedConfig:
        return self._example[2]

    def configs(self) -> Iterable[GroupedConfig]:
        """The default, and its neighbours that need no more shared memory or registers."""
        usual = self.default()
        shapes = [{"block_k": max(usual.block_k // 2, 64 if self._planes else 16)}]
        shapes += [{"block_n": usual.block_n // 2, "warps": max(usual.warps // 2, 1)}] * (usual.block_n >= 64)
        return variations(usual, shapes, [{"stages": usual.stages - 1}])

    def cost(self, config: GroupedConfig) -> float:
        target, (rows, _, groups, columns, size_k) = self.target, map(estimate, self.node.space)
        slices = config.block_m if isinstance(self._example[1], Alone) else 1
        tiles = rows if isinstance(self._example[1], Alone) else max(min(rows, groups), rows / config.block_m)
        blocks = tiles * math.ceil(columns * slices / config.block_n)
        steps = math.ceil(size_k / config.block_k / slices)
        weights = config.block_n * config.block_k
        reading = weights * (0.5 if self._planes else self.node.right.dtype.size) / target.memory_rate
        issuing = weights * (max(config.block_m, 8) / 16 + 2 * self._planes) / target.warp_size / target.issue_rate
        busy = math.ceil(blocks / target.processors) * max(reading, issuing)
        return target.launch_time + steps * (busy + target.memory_latency / config.stages)

    def launches(self, config: GroupedConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        node, rows = self.node, self.node.shape[0]
        usual, general = gpu_cases(self.job, node.numel, rows * node.size_k, margin=1 << 24)

        def staging(write: Callable[[Operands], Var], case: Case, warps: int) -> Variant:
            emitter = Emitter(shared, case)
            return emitter.variant(write(Operands(node, emitter)), f"_{write.__name__}", warps=warps)

        def matmul(case: Case, when: tuple[Index, ...], routing: Routing, config: GroupedConfig) -> Variant:
            when = tuple(x for x in (*when, *case.when) if interval(x)[0] < 0)
            emitter = Emitter(shared, replace(case, when=when, likely=routing is self._example[1]))
            write_matmul(staged := GpuStaging(Operands(node, emitter), routing, config, case.aligned and self._planes))
            # Launched beside the kernel before it, its blocks would crowd onto the SMs where that left room.
            made = emitter.variant(staged.task, warps=config.warps, uses_pdl=False)
            is_hoisted = not self.job.in_place and not isinstance(routing, Sorted)
            return replace(made, kernel=reading_first(made.kernel)) if is_hoisted else made

        matmuls = [matmul(usual, *x[:2], config if x is self._example else x[2]) for x in self._ranges]
        if interval(rows)[0] <= MOST_SEARCHED:
            matmuls.append(matmul(general, (MOST_SEARCHED - rows,), Searching(MOST_SEARCHED), _GENERAL))
        if interval(rows)[1] > MOST_SEARCHED:
            matmuls.append(matmul(general, (), Sorted(), _GENERAL))
            yield [staging(sort_rows, replace(general, likely=True), 16)]
            if self._planes:
                yield [staging(deinterleave_rows, case, 4) for case in (usual, general)]
        yield matmuls
