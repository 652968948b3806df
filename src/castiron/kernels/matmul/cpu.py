"""The matmul family on a CPU, which has the convolutions too."""

from collections.abc import Iterable, Iterator

from castiron.ir.index import Var, estimate
from castiron.ir.program import Variant
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import Family
from castiron.kernels.matmul.cpu_costs import CpuMatmulConfig, priced_configs
from castiron.kernels.matmul.cpu_problem import describe
from castiron.kernels.matmul.cpu_staging import CpuStaging, finish, partial_sum
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.variants import Case, Shared
from castiron.schedule.members import Role

# A symbolic side has two variants. One is for the rows of a single inner-product micro-kernel, which waits for memory,
# and the other for a size at which packing has paid off.
_FEW, _MANY = 4, 128


class CpuMatmul(Family[CpuMatmulConfig]):
    name = "matmul"

    def __post_init__(self) -> None:
        self.problem = problem = describe(next(x for x in self.job.members if x.role is Role.TEMPLATE), self.target)
        sides = problem.left.var, problem.right.var
        sizes = {var: max(estimate(var.extent), 1) for var in (problem.batch, *sides, problem.term)}
        if not isinstance(problem.term.extent, int):
            sizes[problem.term] = max(sizes[problem.term], 4 * _MANY)
        symbolic = [var for var in sides if not isinstance(var.extent, int)]
        self._sizes = [sizes | {var: max(sizes[var], _MANY) for var in symbolic}]  # for each variant
        self._varies = min(symbolic, key=sizes.__getitem__, default=None)
        if self._varies:
            self._sizes.insert(0, sizes | {self._varies: _FEW})
        self._example = self._sizes[-(not self._varies or sizes[self._varies] > _FEW)]
        self._costs = self._priced(self._example)

    def _priced(self, sizes: dict[Var, int]) -> dict[CpuMatmulConfig, float]:
        return {config: cost for cost, config in priced_configs(self.problem, self.target, sizes, not self._varies)}

    def configs(self) -> list[CpuMatmulConfig]:
        return list(self._costs)

    def cost(self, config: CpuMatmulConfig) -> float:
        return self._costs[config] / self.target.issue_rate

    def launches(self, config: CpuMatmulConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        yield [self._matmul(config, sizes, shared) for sizes in self._sizes]
        if config.split_k > 1:  # the result is small then, so one task adds the parts of each matrix
            problem, emitter = self.problem, Emitter(shared)
            task, writer = Var("task", problem.batch.extent), emitter.writer
            split, m, n = map(writer.lane, "smn", (config.split_k, problem.outer.extent, problem.inner.extent))
            point = Point({problem.batch: task, problem.outer: m, problem.inner: n})
            total = writer.fold("add", writer.read(*partial_sum(problem, config, emitter, point, split)), split)
            finish(problem, emitter, total, point)
            yield [emitter.variant(task, "_sum", vector=writer.lane("lane", problem.lanes))]

    def _matmul(self, config: CpuMatmulConfig, sizes: dict[Var, int], shared: Shared) -> Variant:
        if sizes is not self._example:
            config = min(costs := self._priced(sizes), key=costs.__getitem__)
        when = (_FEW - self._varies.extent,) if self._varies and sizes is self._sizes[0] else ()
        emitter = Emitter(shared, Case(when, likely=sizes is self._example))
        write_matmul(staging := CpuStaging(self.problem, config, emitter, self.target))
        return emitter.variant(staging.task, vector=staging.vector)
