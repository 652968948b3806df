"""NVIDIA GPUs: Triton, built to cubins. The printer and the toolchain are imported only when they are needed."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING

from castiron.backends.base import FEW_PARTS, Backend
from castiron.errors import SetupError
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, estimate, interval, maximum, minimum
from castiron.ir.kernel import Kernel
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store
from castiron.targets.cuda.features import named_target

if TYPE_CHECKING:
    from castiron.ir.attention import Attention

_WIDEST_HEAD = 256  # channels whose accumulators fit in a thread block's registers
# The rest are guesses.
_WIDEST_FAST_HEAD = 128  # channels; beyond, the tiles must shrink so far that two plain matmuls are faster
_LEAST_PART = 4096  # elements for a thread block
_LEAST_PARTS, _LEAST_STRIDED_PARTS = 8, 4  # a row of no more isn't worth a second launch
_BLOCKS_PER_SM = 4  # to hide the latency of memory
_LEAST_BLOCK = 8  # rows of a reduction down columns
_COLUMN_TILE, _COLUMN_TILES_PER_SM = 256, 5  # where blocks share out the columns too
_COLUMNS_PER_SM = 4096  # where each block has whole rows: the accumulators of all that are resident


@functools.cache
def _detect(device: str) -> Target:
    import torch

    if torch.version.hip:
        raise SetupError("castiron compiles for CPUs and NVIDIA GPUs, and this PyTorch was built for AMD's ROCm.")
    if importlib.util.find_spec("triton") is None:
        raise SetupError("castiron needs Triton to compile for CUDA tensors. Install it: pip install 'castiron[cuda]'")
    gpu = torch.cuda.get_device_properties(device)
    return named_target(f"sm_{gpu.major}{gpu.minor}", gpu.multi_processor_count, gpu.L2_cache_size)


class CudaBackend(Backend):
    passes = frozenset({"pad_channels", "lay_out_operands", "select_matmuls", "tile_statistics"})
    is_host = False
    has_graphs = True
    has_tensor_cores = True
    scans_in_float64 = False
    source_suffix = "py"

    @classmethod
    def detect(cls, device: str) -> Target:
        return _detect(device)

    def can_run(self, compiled_for: Target) -> bool:
        return compiled_for.arch == self.target.arch and compiled_for.features <= self.target.features

    def has_attention_kernel(self, node: Attention) -> bool:
        return node.dtype is DType.F32 and all(interval(size)[1] <= _WIDEST_HEAD for size in (node.width, *node.depths))

    def fused_attention_pays(self, dtypes: Set[DType], widths: Sequence[Index]) -> bool:
        uses_tensor_cores = dtypes in ({DType.F16}, {DType.BF16})
        return uses_tensor_cores and all(interval(width)[1] <= _WIDEST_FAST_HEAD for width in widths)

    def row_parts(self, length: Index, rows: Index, strided: bool) -> Index:
        tile, processors = self.target.warp_size if strided else 1, self.target.processors  # a warp's loads coalesce
        blocks, size = maximum(ceildiv(rows, tile), 1), estimate(length) * tile
        unsplit = (_LEAST_STRIDED_PARTS if strided else _LEAST_PARTS) * _LEAST_PART  # the most for one block
        if size <= unsplit or estimate(blocks) > processors:
            return 1
        if not strided and size <= FEW_PARTS * unsplit and estimate(blocks) <= FEW_PARTS:
            return min(-(-size // _LEAST_PART), FEW_PARTS)
        return maximum(minimum(ceildiv(length * tile, _LEAST_PART), ceildiv(_BLOCKS_PER_SM * processors, blocks)), 1)

    def column_parts(self, length: Index, columns: Index, whole_rows: bool) -> Index:
        processors = self.target.processors
        if whole_rows:
            wanted = minimum(maximum(_COLUMNS_PER_SM // maximum(columns, 1), 1), _BLOCKS_PER_SM) * processors
        else:
            wanted = _COLUMN_TILES_PER_SM * processors // maximum(ceildiv(columns, _COLUMN_TILE), 1)
        return maximum(minimum(ceildiv(length, _LEAST_BLOCK), wanted), 1)

    def print_kernel(self, kernel: Kernel) -> str:
        from castiron.targets.cuda import printer

        return printer.print_kernel(kernel, self.target, kernel.name)

    def compile_kernels(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        from castiron.targets.cuda import toolchain

        return toolchain.compile_kernels(kernels, self.target, store)

    def compile_exactly(self, kernels: Sequence[Kernel], store: Store | None) -> Sequence[Binary]:
        from castiron.targets.cuda import toolchain

        outcomes = toolchain.try_kernels(kernels, self.target, store)
        if error := next((outcome for outcome in outcomes if not isinstance(outcome, Binary)), None):
            raise error
        return [outcome for outcome in outcomes if isinstance(outcome, Binary)]

    def compile_edited(self, kernel: Kernel, source: str) -> Binary:
        from castiron.targets.cuda import toolchain

        return toolchain.compile_edited(kernel, source, self.target)
