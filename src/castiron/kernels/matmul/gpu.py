"""The matmul family on a GPU. Its variants differ by alignment, and by the number of rows where that is symbolic."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from castiron.ir.index import Index, Symbol, estimate, interval, product, terms_of
from castiron.ir.matmul import Matmul, MatmulConfig
from castiron.ir.program import Variant
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import Family
from castiron.kernels.matmul.contraction import summands
from castiron.kernels.matmul.gpu_costs import (
    GENERAL,
    ROW_LIMITS,
    UNSPECIALISED,
    Problem,
    best_tiling,
    tiled_time,
    tilings,
)
from castiron.kernels.matmul.gpu_staging import GpuStaging, contraction_of
from castiron.kernels.matmul.operands import dot_dtype, operands_of
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.matmul.specialised import SpecialisedStaging
from castiron.kernels.matmul.tma import with_tma
from castiron.kernels.variants import Case, Shared, gpu_cases
from castiron.schedule.jobs import Job
from castiron.schedule.members import Role


def _multiples(job: Job) -> dict[Symbol, int]:
    """Sizes on which the alignment of rows depends, each with a factor that it has in the example."""
    found: dict[Symbol, int] = {}
    for slot in job.slots:
        step = 16 // slot.dtype.size
        for size, stride in zip(slot.shape, slot.strides, strict=True) if len(slot.shape) > 1 else ():
            for monomial, factor in terms_of(size if stride == 1 else stride).items():
                sizes = [atom for atom in monomial if isinstance(atom, Symbol) and atom.hint and atom.hint % step == 0]
                if factor % step and sizes:
                    found[sizes[0]] = max(found.get(sizes[0], 1), step)
    return found


class GpuMatmul(Family[MatmulConfig]):
    """The graph's node says which configuration it has, where that competed with the library and with split-K."""

    name = "matmul"

    def __post_init__(self) -> None:
        self._anchors = [member for member in self.job.members if member.role is Role.TEMPLATE]
        contraction, paired = contraction_of(self._anchors[0]), len(self._anchors) > 1
        node, self._rows = contraction.node, contraction.sizes[1]
        operands = operands_of(summands(node)[0])
        left, right = (operand.core.dtype for operand in operands)
        dtype = dot_dtype(left, right, node.dtype) or node.dtype
        batch, m, n, k = map(estimate, contraction.sizes)
        exact, self._chosen = (node.exact, node.tiling) if isinstance(node, Matmul) else (True, None)
        self._problem = Problem(batch, m, n * len(self._anchors), k, dtype, exact, paired=paired)
        # For other numbers of rows than the example's. A variant does without TMA if this turns out to be wrong.
        is_matrix = len(node.shape) == 2 and all(x.is_load for x in operands)
        # An operand that happens to be as large as the result counts too.
        moved = sum(slot.dtype.size for slot in self.job.slots if product(slot.shape) == node.numel)
        self._at_other_sizes = replace(
            self._problem,
            is_matrix=is_matrix,
            summands=len(summands(node)),
            result_bytes=max(moved / len(self._anchors), 1) if is_matrix else self._problem.result_bytes,
            is_row_major=is_matrix and self._anchors[0].order[-1:] == contraction.columns[-1:],
            column_sums=sum(member.role is Role.COLUMNS for member in self.job.members) * is_matrix,
        )

    def configs(self) -> list[MatmulConfig]:
        return [self._chosen] if self._chosen else list(tilings(self._problem, self.target)) or [GENERAL]

    def cost(self, config: MatmulConfig) -> float:
        return tiled_time(self._problem, config, self.target)

    def _by_rows(self, config: MatmulConfig) -> Iterator[tuple[MatmulConfig, tuple[Index, ...]]]:
        """Configurations, each with the conditions on the number of rows under which it is the best."""
        (low, high), rows, below = interval(self._rows), self._problem.m, 0
        for limit in (*(limit for limit in ROW_LIMITS if low <= limit < high), None):
            is_example = below < max(rows, 1) and (limit is None or rows <= limit)
            other = replace(self._at_other_sizes, m=limit or 8 * below)
            best = config if is_example else best_tiling(other, self.target)
            yield best, () if limit is None else (limit - self._rows,)
            below = limit or 0

    def launches(self, config: MatmulConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        (usual, general), multiples = gpu_cases(self.job, self._anchors[0].points), _multiples(self.job)
        variants: list[Variant] = []
        for (each, when), following in itertools.pairwise((*self._by_rows(config), (None, ()))):
            if each and each != following[0]:
                when += (*usual.when, *(-(size % factor) for size, factor in multiples.items()))
                likely = all(estimate(condition) >= 0 for condition in when) and not any(x.likely for x in variants)
                variants.append(self._variant(each, shared, Case(when, likely, True, usual.wide, multiples)))
        general = replace(general, likely=not any(x.likely for x in variants))
        yield *variants, self._variant(GENERAL, shared, general)

    def _variant(self, config: MatmulConfig, shared: Shared, case: Case) -> Variant:
        emitter = Emitter(shared, case)
        if config.consumers:
            return self._specialised(config, emitter) or self._variant(UNSPECIALISED, shared, case)
        write_matmul(staging := GpuStaging(emitter, self._anchors, config, self.target))
        variant = emitter.variant(staging.task, warps=config.warps)
        if not config.persistent or case.wide:
            return variant
        return replace(variant, kernel=with_tma(variant.kernel, staging.sides, writes=config.persistent == 1))

    def _specialised(self, config: MatmulConfig, emitter: Emitter) -> Variant | None:
        if emitter.case.wide:
            return None
        write_matmul(staging := SpecialisedStaging(emitter, self._anchors, config, self.target))
        variant = emitter.variant(staging.task, warps=config.warps)
        kernel = staging.specialised(variant.kernel)
        return replace(variant, kernel=kernel) if kernel else None
