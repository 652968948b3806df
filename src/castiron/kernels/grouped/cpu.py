"""The grouped matmul family on a CPU."""

from collections.abc import Iterable, Iterator

from castiron.ir.dtype import DType
from castiron.ir.grouped import Grouped
from castiron.ir.index import Var, ceildiv, estimate, minimum, round_up
from castiron.ir.program import Variant
from castiron.kernels.emitter import Emitter
from castiron.kernels.family import TemplateFamily
from castiron.kernels.grouped.cpu_staging import CpuGroupedConfig, CpuStaging
from castiron.kernels.grouped.operands import At, Operands
from castiron.kernels.matmul.program import write_matmul
from castiron.kernels.variants import Shared

_WIDENED = 16  # rows for a task, which then takes about as long as waking a thread does


class CpuGrouped(TemplateFamily[CpuGroupedConfig, Grouped]):
    name = "grouped"

    def configs(self) -> Iterator[CpuGroupedConfig]:
        """Three quarters of the registers are accumulators. Decoding twice costs less than storing a panel does."""
        lanes, usual = self.target.vector_bytes // 4, 1 if self.node.scales is None else 2
        for vectors, unpacked in ((2, usual), (2, 3 - usual), (4, usual)):
            yield CpuGroupedConfig(self.target.vector_registers * 3 // 4 // vectors // 2 * 2, vectors * lanes, unpacked)

    def default(self) -> CpuGroupedConfig:
        return next(self.configs())

    def cost(self, config: CpuGroupedConfig) -> float:
        target, (rows, _, groups, columns, size_k) = self.target, map(estimate, self.node.space)
        used = max(min(rows, groups), 1)
        each, half, decoding = -(-rows // used), config.mr // 2, 3 if self.node.scales is None else 6  # instructions
        multiplying = round_up(each, half) * (1 + 1 / config.mr)
        per_vector = each * (decoding + 1) if each <= config.unpacked else decoding + 4 + multiplying
        vectors = used * round_up(columns, config.nr) * size_k * 4 / target.vector_bytes
        return target.launch_time + vectors * per_vector / target.issue_rate / target.processors

    def launches(self, config: CpuGroupedConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        yield [self._widening(Operands(self.node, Emitter(shared)))]
        write_matmul(staging := CpuStaging(Operands(self.node, emitter := Emitter(shared)), config, self.target))
        yield [emitter.variant(staging.task, vector=staging.vector)]

    def _widening(self, operands: Operands) -> Variant:
        """Copies the left operand as float32, so that an element is broadcast as it is loaded."""
        writer, node, rows = operands.writer, self.node, self.node.shape[0] // self.node.share
        task, m, k = Var("task", ceildiv(rows, _WIDENED)), writer.lane("m", _WIDENED), writer.lane("k", node.size_k)
        writer.limit(m, minimum(_WIDENED, rows - task * _WIDENED))
        row = task * _WIDENED + m
        value = writer.cast(operands.get(node.left, row=At(row * node.share), k=At(k)), DType.F32)
        writer.write(operands.left_copy(DType.F32), row * node.size_k + k, value)
        return operands.emitter.variant(task, "_widen", vector=writer.lane("lane", self.target.vector_bytes // 4))
