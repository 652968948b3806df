"""The matmul family on a CPU, which has the convolutions too."""

from dataclasses import replace

from castiron.ir.graph import Node
from castiron.ir.index import Index, Var, estimate
from castiron.ir.kernel import Argument, Value
from castiron.ir.layout import dense_strides, offset
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import Family
from castiron.kernels.matmul.cpu_costs import CpuMatmulConfig, priced_configs
from castiron.kernels.matmul.cpu_problem import describe
from castiron.kernels.matmul.cpu_staging import CpuStaging
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.options import Options
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Role

# A symbolic side has two variants. One is for the rows of a single inner-product micro-kernel, which waits for memory,
# and the other for a size at which packing has paid off.
_FEW, _MANY = 4, 128


class CpuMatmul(Family[CpuMatmulConfig]):
    name = "matmul"

    def __init__(self, job: Job, target: Target, options: Options) -> None:
        super().__init__(job, target, options)
        self.problem = problem = describe(next(x for x in job.members if x.role is Role.TEMPLATE), target)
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

    def build(self, config: CpuMatmulConfig, name: str) -> Routine:
        failures: list[tuple[Node, Failure]] = []
        variants = []
        for sizes in self._sizes:
            costs = {config: 0.0} if sizes is self._example else self._priced(sizes)
            variant = self._multiply(min(costs, key=costs.__getitem__), failures, name)
            when = (_FEW - self._varies.extent,) if self._varies and sizes is self._sizes[0] else ()
            variants.append(replace(variant, when=when, likely=sizes is self._example))
        if config.split_k == 1:
            return Routine((tuple(variants),), tuple(failures))
        adding = self._add_parts(config, failures, name)
        return Routine((tuple(variants), (adding,)), tuple(failures), (self._parts(config),))

    def _parts(self, config: CpuMatmulConfig) -> Slot:
        """The partial results of split-K."""
        problem = self.problem
        shape = (config.split_k, problem.batch.extent, problem.outer.extent, problem.inner.extent)
        return Slot(problem.sum_dtype, shape, dense_strides(shape))

    def _part(self, config: CpuMatmulConfig, point: Point, split: Index) -> tuple[Argument, Index]:
        problem, parts = self.problem, self._parts(config)
        at = offset((split, problem.batch, problem.outer, problem.inner), parts.strides)
        return Argument(len(self.job.slots), parts.dtype), point.place(at)

    def _finish(self, emitter: Emitter, value: Value, point: Point) -> None:
        node = self.problem.contraction.node
        emitter.finish(self.problem.position[: len(node.shape)], emitter.writer.cast(value, node.dtype), point)

    def _multiply(self, config: CpuMatmulConfig, failures: list[tuple[Node, Failure]], name: str) -> Variant:
        emitter = Emitter(self.job, Writer(), failures)

        def store(value: Value, point: Point, split: Index) -> None:
            if config.split_k == 1:
                self._finish(emitter, value, point)
            else:
                emitter.writer.write(*self._part(config, point, split), value, emitter.mask(point))

        write_matmul(staging := CpuStaging(self.problem, config, emitter, self.target, store))
        kernel = emitter.writer.finish(name, staging.task, vector=staging.vector)
        return Variant(kernel, kernel.sizes)

    def _add_parts(self, config: CpuMatmulConfig, failures: list[tuple[Node, Failure]], name: str) -> Variant:
        """The second launch of split-K. The result is small then, so it is one task for each matrix."""
        problem, writer = self.problem, Writer()
        emitter, task = Emitter(self.job, writer, failures), Var("task", problem.batch.extent)
        split, m, n = map(writer.lane, "smn", (config.split_k, problem.outer.extent, problem.inner.extent))
        point = Point({problem.batch: task, problem.outer: m, problem.inner: n})
        self._finish(emitter, writer.fold("add", writer.read(*self._part(config, point, split)), split), point)
        kernel = writer.finish(name + "_sum", task, vector=writer.lane("lane", problem.lanes))
        return Variant(kernel, kernel.sizes)
