"""The family of ragged matmuls on a GPU. With a symbolic length, its variants differ by the size of a typical group."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from castiron.ir import kernel as ir
from castiron.ir.index import Index, estimate, interval
from castiron.ir.matmul import MatmulConfig, SpecialisedLoop, TmaLoad
from castiron.ir.program import Variant
from castiron.ir.ragged import Ragged, RaggedM
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily
from castiron.kernels.matmul.gpu_costs import GENERAL, tiled_time
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.matmul.tma import with_tma
from castiron.kernels.ragged.rows import LISTING, RaggedMStaging
from castiron.kernels.ragged.staging import RaggedKStaging
from castiron.kernels.ragged.tilings import length_limits, problem_of, tilings_for, unspecialised
from castiron.kernels.variants import Case, Shared, gpu_cases

_MARGIN = 1 << 26  # elements by which a tile may overhang


class GpuRagged(TemplateFamily[MatmulConfig, Ragged]):
    name = "ragged"

    def _by_length(self) -> Iterator[tuple[MatmulConfig | None, tuple[Index, ...]]]:
        """Configurations with their conditions, of which the first that hold count. None is for the example's."""
        length, limits, below = self.node.length, length_limits(self.node), -1
        low, high = interval(length)
        for limit in (*(x for x in limits if low <= x < high), None):
            is_example = below < estimate(length) and (limit is None or estimate(length) <= limit)
            typical = int(min(8 * limits[-1], high)) if limit is None else limit
            config = None if is_example else tilings_for(self.node, typical, self.target)[0]
            yield config, () if limit is None else (limit - length,)
            below = limit or 0

    def configs(self) -> list[MatmulConfig]:
        return list(dict.fromkeys(tilings_for(self.node, estimate(self.node.length), self.target)))

    def default(self) -> MatmulConfig:
        return self.configs()[0]

    def cost(self, config: MatmulConfig) -> float:
        return tiled_time(problem_of(self.node, estimate(self.node.length)), config, self.target)

    def launches(self, config: MatmulConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        usual, general = gpu_cases(self.job, *(member.points for member in self.job.members), margin=_MARGIN)
        cases = [
            (x or config, replace(usual, when=(*when, *usual.when), likely=not x)) for x, when in self._by_length()
        ]
        cases.append((GENERAL, general))
        if isinstance(node := self.node, RaggedM):
            yield [self._listing(node, each.block_m, Emitter(shared, case)) for each, case in cases]
        yield [self._matmul(each, shared, case) for each, case in cases]

    def _listing(self, node: RaggedM, height: int, emitter: Emitter) -> Variant:
        task = RaggedMStaging(emitter, node, LISTING, self.target).list_tiles(height)
        return emitter.variant(task, "_tiles", warps=LISTING.warps)

    def _matmul(self, config: MatmulConfig, shared: Shared, case: Case) -> Variant:
        node, emitter = self.node, Emitter(shared, case)
        staging = (
            RaggedMStaging(emitter, node, config, self.target)
            if isinstance(node, RaggedM)
            else RaggedKStaging(emitter, node, config, self.target)
        )
        write_matmul(staging)
        variant = emitter.variant(staging.task, warps=config.warps)
        has_tma = config.persistent and not case.wide
        kernel = with_tma(variant.kernel, staging.sides, writes=False) if has_tma else variant.kernel
        if not config.consumers:
            return replace(variant, kernel=kernel)
        if specialised := _specialised(kernel, config, staging.step_count):
            return replace(variant, kernel=specialised)
        return self._matmul(unspecialised(config), shared, case)


def _specialised(kernel: ir.Kernel, config: MatmulConfig, steps: Index) -> ir.Kernel | None:
    """None if a producer can't load the operands, or no block has a second tile."""
    everything, (*before, loop) = list(ir.statements(kernel.body)), kernel.body
    loads = {x.result for x in everything if isinstance(x, TmaLoad)}
    if not isinstance(loop, ir.For) or any(isinstance(x, ir.Dot) and {x.left, x.right} - loads for x in everything):
        return None
    turns = SpecialisedLoop(
        loop.var, loop.start, loop.stop, loop.body, consumers=config.consumers, buffers=config.stages, steps=steps
    )
    return replace(kernel, body=(*before, turns))
