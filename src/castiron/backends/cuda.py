"""NVIDIA GPUs: Triton, built to cubins. Most of `targets/cuda` is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence, Set

from castiron.backends.base import FEW_PARTS, Backend
from castiron.ir.attention import WIDEST_GPU_HEAD, Attention, Scored
from castiron.ir.attention_gradient import AttentionGradient
from castiron.ir.convolution import Depthwise
from castiron.ir.dtype import DType
from castiron.ir.graph import Contract, Node, Template
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, ceildiv, estimate, interval, maximum, minimum
from castiron.ir.jagged import LongSort, Search, Segments, Tally
from castiron.ir.kernel import Kernel
from castiron.ir.matmul import Matmul
from castiron.ir.ragged import Ragged
from castiron.ir.target import Target
from castiron.targets.binary import Binary, Store

# These are guesses.
_LEAST_PART = 4096  # elements for a thread block
_LEAST_PARTS, _LEAST_STRIDED_PARTS = 8, 4  # a row of no more isn't worth a second launch
_BLOCKS_PER_SM = 4  # to hide the latency of memory
_LEAST_BLOCK = 8  # rows of a reduction down columns
_EPILOGUE_PARTS_PER_SM = 8  # enough thread blocks that the last wave is a small share
_DEPTHWISE_TILE = 128  # pixels
_COLUMNS_PER_SM = 4096  # where each block has whole rows: the accumulators of all that are resident


class CudaBackend(Backend):
    passes = frozenset({"chunk_rows", "pad_channels", "lay_out_operands", "select_matmuls", "tile_statistics"})
    is_host = False
    has_graphs = True
    has_tensor_cores = True
    scans_in_float64 = False
    source_suffix = "py"

    @classmethod
    def detect(cls, device: str) -> Target:
        from castiron.targets.cuda.device import detect

        return detect(device)

    def can_run(self, compiled_for: Target) -> bool:
        return compiled_for.arch == self.target.arch and compiled_for.features <= self.target.features

    def has_attention_kernel(self, node: Scored) -> bool:
        return node.dtype is DType.F32 and all(interval(size)[1] <= WIDEST_GPU_HEAD for size in node.channels)

    def fused_attention_pays(self, dtypes: Set[DType], widths: Sequence[Index]) -> bool:
        uses_tensor_cores = dtypes in ({DType.F16}, {DType.BF16})
        return uses_tensor_cores and all(interval(width)[1] <= WIDEST_GPU_HEAD for width in widths)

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
        from castiron.kernels.gpu_parts import COLUMN_BLOCKS_PER_SM, column_tile  # which a warm start doesn't need

        processors = self.target.processors
        if whole_rows:
            wanted = minimum(maximum(_COLUMNS_PER_SM // maximum(columns, 1), 1), _BLOCKS_PER_SM) * processors
        else:
            tile = column_tile(estimate(length), estimate(columns), self.target)
            wanted = COLUMN_BLOCKS_PER_SM * processors // maximum(ceildiv(columns, tile), 1)
        return maximum(minimum(ceildiv(length, _LEAST_BLOCK), wanted), 1)

    def epilogue_parts(self, length: Index, template: Template) -> Index:
        tiling = template.tiling if isinstance(template, Matmul) else None
        if tiling and tiling.consumers:
            return maximum(ceildiv(length, tiling.block_m), 1)
        if tiling and tiling.persistent:
            across = -(-estimate(template.summed_width) // tiling.block_n)
            return max(tiling.persistent * self.target.processors // across, 1)
        tiles = maximum(ceildiv(length, tiling.block_m if tiling else _DEPTHWISE_TILE), 1)
        most = _EPILOGUE_PARTS_PER_SM * self.target.processors
        return ceildiv(tiles, ceildiv(tiles, most)) if isinstance(tiles, int) else minimum(tiles, most)

    def families(self) -> Mapping[type[Node], str]:
        return {
            Depthwise: "castiron.kernels.depthwise.family:GpuDepthwise",
            Contract: "castiron.kernels.matmul.gpu:GpuMatmul",
            Attention: "castiron.kernels.attention.family:GpuAttention",
            AttentionGradient: "castiron.kernels.attention.gradient_family:GpuAttentionGradient",
            Grouped: "castiron.kernels.grouped.gpu:GpuGrouped",
            Ragged: "castiron.kernels.ragged.family:GpuRagged",
            LongSort: "castiron.kernels.sort.family:GpuLongSort",
            Tally: "castiron.kernels.sort.tally:GpuTally",
            Search: "castiron.kernels.jagged.family:GpuJagged",
            Segments: "castiron.kernels.jagged.family:GpuJagged",
            Node: "castiron.kernels.rows.gpu_family:GpuRows",
        }

    def print_kernel(self, kernel: Kernel) -> str:
        from castiron.targets.cuda import source

        return source.print_kernel(kernel, self.target, kernel.name)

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

    def can_time(self, device: str) -> bool:
        return device.startswith("cuda")

    def release_memory(self) -> None:
        from castiron.targets.cuda.device import release_graph_memory

        release_graph_memory()

    def time_rounds(self, device: str, run_round: Callable[[], None], rounds: int) -> list[float]:
        from castiron.targets.cuda.device import time_rounds

        return time_rounds(device, run_round, rounds)
