"""x86-64 and Arm CPUs: C, built by gcc or clang."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping, Sequence, Set

from castiron.backends.base import Backend
from castiron.ir.attention import Attention, Scored
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Node
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, ceildiv, estimate, maximum, minimum
from castiron.ir.jagged import LongSort, Search, Segments
from castiron.ir.kernel import Kernel
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu import printer, toolchain
from castiron.targets.cpu.features import host_target

_SERIAL_ROWS = 1024  # the most that one task adds in turn, which bounds the rounding error
# The rest are guesses.
_WIDEST_HEAD = 256  # channels; beyond, the scores are small beside the operands, and fusion saves little
_LEAST_TASKS = 16  # of a split reduction, however few the cores
_LEAST_PART = 32768  # elements, to outweigh a fork and join
_LEAST_PARTS = 4  # a row of no more isn't worth a second launch
_ROWS_IN_A_TASK = 8  # where they lie side by side: a vector of float32 with AVX2
_LEAST_BLOCK = 64  # rows, so that the partial results are small beside the data


class CpuBackend(Backend):
    passes = frozenset({"prepack_weights"})
    is_host = True
    has_graphs = False
    has_tensor_cores = False
    scans_in_float64 = True
    source_suffix = "c"

    @classmethod
    def detect(cls, device: str) -> Target:
        return host_target()

    def can_run(self, compiled_for: Target) -> bool:
        if not compiled_for.features:  # which then don't tell x86-64 from Arm
            return compiled_for.arch == self.target.arch
        return compiled_for.features <= self.target.features

    def has_attention_kernel(self, node: Scored) -> bool:
        return isinstance(node, Attention)

    def fused_attention_pays(self, dtypes: Set[DType], widths: Sequence[Index]) -> bool:
        return all(estimate(width) <= _WIDEST_HEAD for width in widths)

    def row_parts(self, length: Index, rows: Index, strided: bool) -> Index:
        tile = _ROWS_IN_A_TASK if strided else 1
        tasks, wanted = maximum(ceildiv(rows, tile), 1), max(_LEAST_TASKS, 4 * self.target.processors)
        if estimate(length) * tile <= _LEAST_PARTS * _LEAST_PART or 8 * estimate(tasks) > wanted:
            return 1  # the rows are short, or would occupy half of the cores as they are
        return maximum(minimum(ceildiv(length * tile, _LEAST_PART), ceildiv(wanted, tasks)), 1)

    def column_parts(self, length: Index, columns: Index, whole_rows: bool) -> Index:
        enough = minimum(ceildiv(length, _LEAST_BLOCK), max(_LEAST_TASKS, 2 * self.target.processors))
        return maximum(enough, maximum(ceildiv(length, _SERIAL_ROWS), 1))

    def families(self) -> Mapping[type[Node], str]:
        return {
            Contract: "castiron.kernels.matmul.cpu:CpuMatmul",
            Attention: "castiron.kernels.attention.family:CpuAttention",
            Grouped: "castiron.kernels.grouped.cpu:CpuGrouped",
            LongSort: "castiron.kernels.sort.family:CpuLongSort",
            Search: "castiron.kernels.jagged.family:CpuJagged",
            Segments: "castiron.kernels.jagged.family:CpuJagged",
            Node: "castiron.kernels.rows.cpu_family:CpuRows",
        }

    def needs_lowering(self, kernel: Kernel) -> bool:
        return bool(kernel.vector)

    def lower(self, kernel: Kernel) -> Kernel:
        from castiron.kernels.lowering import lower_tiles  # which a warm start doesn't need

        return lower_tiles(kernel)

    def print_kernel(self, kernel: Kernel) -> str:
        return printer.print_kernel(kernel, self.target, kernel.name)

    def compile_kernels(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        return toolchain.compile_kernels(kernels, self.target, store)

    def compile_edited(self, kernel: Kernel, source: str) -> Binary:
        return toolchain.compile_edited(kernel, source, self.target)

    def export_kernels(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        """Source with no image, since the export's own compiler builds it."""
        return [
            Binary(printer.print_function(kernel, self.target, kernel.name), b"", kernel.name) for kernel in kernels
        ]

    def can_time(self, device: str) -> bool:
        return self.target == host_target()

    def time_rounds(self, device: str, run_round: Callable[[], None], rounds: int) -> list[float]:
        marks = []
        for _ in range(rounds + 1):  # the first wakes the threads
            run_round()
            marks.append(time.perf_counter())
        return [(end - start) * 1e6 for start, end in itertools.pairwise(marks)]
