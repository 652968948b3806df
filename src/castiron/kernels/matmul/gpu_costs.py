"""The tilings of a matmul on a GPU, and a model of how many microseconds each takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from castiron.ir.dtype import DType
from castiron.ir.matmul import MatmulConfig
from castiron.ir.target import Target


@dataclass(frozen=True)
class Problem:
    batch: int  # a convolution's groups
    m: int
    n: int
    k: int
    dtype: DType  # what the Dot takes
    exact: bool = True
    aligned: bool = True  # the operands and the result can be moved 16 bytes at a time
    expansion: float = 1.0  # how many times larger the right operand is than what it is computed from
    epilogue_ops: int = 0  # for each result
    n_multiple: int = 1 << 30  # block_n must divide this
    is_matrix: bool = False  # each operand is simply a matrix in memory
    paired: bool = False  # a dual matmul: `n` counts both halves, and each takes half of a tile's columns
    result_bytes: float = 2  # what the epilogue moves for each result
    convolution: str = ""  # what it `computes`, if it is one
    window_reuse: float = 1.0  # how often the operand that is an image repeats each element of its memory
    idle: int = 1  # only one product in so many counts, in the input gradient of a strided convolution
    channels: int = 1 << 30  # of that image, in a group
    column_sums: int = 0  # in the epilogue
    summands: int = 1  # matmuls whose Ks lie end to end
    is_row_major: bool = False  # the result is a row-major matrix; the right operand may be several side by side
    split_k: int = 1  # how many of `batch` are parts of one sum

    @property
    def operations(self) -> float:
        return 2.0 * self.batch * self.m * self.n * self.k

    @property
    def bytes(self) -> float:
        left, right = (1, self.window_reuse) if self.convolution == "weight gradient" else (self.window_reuse, 1)
        operands = (self.m / left + self.n / right / self.expansion) * self.k * self.dtype.size
        return self.batch * (operands + self.m * self.n * self.result_bytes)


@dataclass(frozen=True)
class Model:
    """The constants, as benchmarks/fit_matmul.py fits them on sm_90. Rates are for one SM and one microsecond."""

    launch: float = 1.7
    memory_rate: float = 30200.0  # bytes
    cache_rate: float = 130000.0  # bytes from L2
    latency: float = 0.213  # of a read, while the memory is busy
    tensor_rate: float = 8.75e6  # operations on 16-bit floats
    narrow_rate: float = 2.45e6  # the same in a tile of under 64 rows
    byte_gain: float = 1.82  # how much faster operands of one byte are
    thin_tile: float = 20.8  # a tile so many columns wide goes at half the rate
    step: float = 0.117  # an iteration of the K loop, however little it does
    exposed: float = 0.483  # the part of an asynchronous MMA that its warps still wait for
    warp_rate: float = 108000.0  # bytes that one warp can load, without TMA
    window_cost: float = 0.217  # what a convolution's masks add to that
    pixel_cost: float = 0.376  # what a weight gradient's divisions add to that, to find each pixel
    group_cost: float = 81.2  # a group of so many bytes takes twice as long to load
    expand_rate: float = 73600.0  # elements of a computed operand
    reread_cost: float = 0.0344  # of the weights, for each further tile of few rows
    start: float = 1.14  # of a thread block, until its first tiles arrive
    store_rate: float = 11100.0  # results
    work_rate: float = 352000.0  # their operations
    side_rate: float = 77300.0  # the further bytes that an epilogue moves
    crowding: float = 0.588  # the part of a block's epilogue that holds up the others on its SM
    persistent_launch: float = 4.29
    persistent_gain: float = 1.04
    specialised_launch: float = 5.5  # this and the next seven are set by hand, from times on an H100
    ping_pong_rate: float = 6.2e6  # operations, where two consumers take turns
    drift_cost: float = 0.15  # what that adds with large weights, where its smaller tiles often wait for L2
    cooperative_rate: float = 6.75e6  # where there is one, with a tile twice as large
    consumer_store_rate: float = 20000.0  # results, for one warpgroup
    consumer_work_rate: float = 125000.0  # their operations
    consumer_side_rate: float = 20000.0  # the further bytes that it moves
    consumer_sum_rate: float = 5500.0  # results, for each sum down the columns
    reduction_rate: float = 29100.0  # bytes
    idle_cost: float = 0.39
    across_rate: float = 6380.0  # bytes, where K isn't contiguous
    library_launch: float = 3.76
    library_rate: float = 6.92e6
    library_memory_rate: float = 34100.0
    library_k: float = 295.0  # a K so long goes at half the rate
    library_split: float = 1.06  # for split-K, each time that K doubles
    column_sum_rate: float = 75400.0  # results, for each sum down the columns
    turn_cost: float = 0.635  # the part of `start`, and of storing, that a block pays which takes tile after tile
    sum_pass_cost: float = 1.16  # a pass that makes those sums after a library call, over one that only moves bytes
    side_wait: float = 3.27  # for what an epilogue with such sums reads, which it asks for only after the K loop
    side_pressure: float = 0.237  # what the registers that such an epilogue takes add to the K loop
    convolution_launch: float = 6.88
    convolution_rate: float = 6.93e6
    convolution_width: float = 15.0  # so many channels go at half the rate
    convolution_depth: float = 38.1  # an image with fewer channels takes as long
    convolution_run: float = 11.2  # so few channels move at half the rate
    pointwise_launch: float = 0.536  # its share of the launch time, for a 1x1 filter
    gradient_rate: float = 6.08e6  # of a weight gradient
    gradient_launch: float = 4.46
    grouped_rate: float = 17800.0  # bytes, for the widths of group that have kernels of their own
    group_launch: float = 3.52  # for each group, at other widths
    pass_rate: float = 40100.0  # bytes, for an epilogue in a kernel of its own whose input is still in L2
    convolution_memory: float = 0.72  # the share of those rates of memory on an H100, where convolutions were fitted

    @cached_property
    def for_convolutions(self) -> "Model":
        share = self.convolution_memory
        slower = {"memory_rate": self.memory_rate * share, "library_memory_rate": self.library_memory_rate * share}
        return replace(self, pass_rate=self.pass_rate * (1 + share) / 2, **slower)  # half of a pass is from L2


MODEL = Model()
ROW_LIMITS = (16, 128, 1024)  # of the variants for a symbolic M: one MMA's rows, and then steps of 8
_REGISTERS = 64  # roughly what a thread needs beside its accumulators
_WARP = 32  # threads
_WGMMA_ROWS = 64  # the fewest that an asynchronous MMA takes
_UNALIGNED_LOADS, _UNALIGNED_LIBRARY = 8, 6  # times as slow: 2-byte loads in place of 16, and an estimate
_GROUP_WIDTHS = (1, 2, 4, 8, 16, 32)  # channels; cuDNN has grouped kernels for these
_RESERVED = 1024  # bytes of shared memory that CUDA keeps for each block
_STAGING = 32 << 10  # bytes of shared memory left for Triton's conversions of layout; an estimate

# For operands of two bytes. The block_k of the others is scaled to the same number of bytes.
_TENSOR_TILINGS = (
    MatmulConfig(128, 256, 64, 8, 4),
    MatmulConfig(128, 128, 64, 4, 3),
    MatmulConfig(128, 128, 64, 8, 3),
    MatmulConfig(64, 128, 64, 4, 4),
    MatmulConfig(128, 64, 64, 4, 4),
    MatmulConfig(64, 64, 64, 4, 4),
    MatmulConfig(64, 64, 128, 4, 4),
    MatmulConfig(64, 32, 128, 4, 4),
    MatmulConfig(32, 64, 128, 4, 4),
    MatmulConfig(32, 32, 128, 4, 4),
    MatmulConfig(32, 32, 256, 4, 5),
    MatmulConfig(16, 128, 128, 4, 4),
    MatmulConfig(16, 64, 128, 4, 4),
    MatmulConfig(16, 64, 256, 4, 3),
    MatmulConfig(16, 32, 128, 4, 5),
    MatmulConfig(16, 32, 256, 4, 5),
    MatmulConfig(16, 16, 256, 2, 5),
)
# An image has many pixels and often few channels.
_CONVOLUTION_TILINGS = (
    MatmulConfig(256, 128, 64, 8, 3),
    MatmulConfig(256, 64, 64, 8, 3),
    MatmulConfig(128, 32, 64, 4, 3),
    MatmulConfig(128, 16, 64, 4, 3),
    MatmulConfig(64, 128, 64, 8, 3),
    MatmulConfig(64, 64, 64, 4, 2),
    MatmulConfig(64, 32, 64, 4, 3),
)
_PERSISTENT_TILINGS = (
    MatmulConfig(128, 256, 64, 8, 3, 1),
    MatmulConfig(128, 128, 64, 8, 5, 1),
    MatmulConfig(128, 128, 64, 4, 3, 2),
)
# With warp specialisation. Memory is much faster for a subtile of 64 columns than for one of 32.
_COOPERATIVE = MatmulConfig(128, 256, 64, 8, 4, 1, 1)
_PING_PONG = MatmulConfig(128, 128, 64, 4, 6, 1, 2, subtile=64)
_LOW_PING_PONG = MatmulConfig(64, 256, 64, 4, 5, 1, 2)  # its smaller subtiles leave registers for a wide epilogue
_SCALAR_TILINGS = (
    MatmulConfig(128, 128, 16, 8, 3),
    MatmulConfig(64, 64, 16, 4, 3),
    MatmulConfig(32, 32, 32, 4, 3),
    MatmulConfig(16, 32, 32, 2, 3),
)
UNSPECIALISED = MatmulConfig(128, 128, 64, 8, 3)  # where it turns out that TMA can't load the operands
GENERAL = MatmulConfig(64, 64, 32, 4, 2)  # fits every GPU and dtype, and compiles quickly at any alignment


def on_tensor_cores(problem: Problem) -> bool:
    return problem.dtype.size <= 2 or (problem.dtype is DType.F32 and not problem.exact)


def shared_bytes(tiling: MatmulConfig, dtype: DType) -> int:
    stored = 2 * tiling.block_m * tiling.block_n if tiling.persistent == 1 and not tiling.consumers else 0
    return tiling.stages * (tiling.block_m + tiling.block_n) * tiling.block_k * dtype.size + stored


def _has_spare_registers(problem: Problem) -> bool:
    """Exact sums of fp8, a computed operand or an epilogue that sums many tensors need registers for a second tile."""
    size = problem.dtype.size
    is_exact_fp8 = size == 1 and problem.dtype.is_float and problem.exact
    is_crowded = problem.column_sums > 2 or (problem.column_sums > 0 and problem.result_bytes > 8)
    return problem.aligned and problem.expansion == 1 and size < 8 and not is_exact_fp8 and not is_crowded


def _has_wide_epilogue(problem: Problem) -> bool:
    """Whether it moves more than two 16-bit tensors, for which a thread needs many more registers."""
    return problem.result_bytes * (1 + problem.paired) > 4 and not problem.convolution and problem.dtype.size == 2


def _fits(problem: Problem, tiling: MatmulConfig, target: Target) -> bool:
    spare = _has_spare_registers(problem)
    if shared_bytes(tiling, problem.dtype) + (0 if spare else _STAGING) > target.shared_bytes:
        return False
    if problem.n_multiple % tiling.block_n or tiling.block_n < 16 << problem.paired:
        return False
    return spare or tiling.block_m * tiling.block_n <= _REGISTERS * target.warp_size * tiling.warps


def _is_wasteful(problem: Problem, tiling: MatmulConfig) -> bool:
    """Half of the tile would hang over the edge, or the hardware can't use it well. An MMA has at least 16 rows."""
    if tiling.block_m >= max(2 * problem.m, 17) or tiling.block_n >= max(2 * problem.n, 33):
        return True
    if tiling.block_m == 16 < problem.m:
        return True
    is_crowded = tiling.block_m * tiling.block_n > _REGISTERS * _WARP * tiling.warps
    if is_crowded and _has_wide_epilogue(problem) and not tiling.consumers:
        return True  # what the epilogue reads would spill
    if problem.column_sums and problem.result_bytes > 2 and tiling.block_m < min(problem.m // 32, 128):
        return True  # measured: each tile waits as long for its epilogue's reads, however few its rows
    if tiling.persistent == 1 and not tiling.consumers:  # a lone block only hides its epilogue behind a plain TMA store
        return problem.result_bytes != 2 or problem.paired or problem.column_sums > 0
    if tiling.block_m >= _WGMMA_ROWS or not on_tensor_cores(problem):
        return False
    # Each warp needs 8 columns of its own. Triton pipelines the read of a lone row only at 4 bytes a thread.
    is_thin = tiling.block_k < problem.k and tiling.block_k * problem.dtype.size < 128 * tiling.warps
    return (problem.m == 1 and problem.aligned and is_thin) or tiling.block_n < 8 * tiling.warps << problem.paired


def tilings(problem: Problem, target: Target) -> Iterator[MatmulConfig]:
    """Those that fit the GPU, and keep it busy."""
    size, tensor = problem.dtype.size, on_tensor_cores(problem)
    has_tma = "tma" in target.features and _has_spare_registers(problem) and size <= 2
    persistent = has_tma and problem.is_matrix and problem.summands == 1  # Triton overlaps tiles only with one K loop
    if has_tma and "wgmma" in target.features and size == 2 and problem.is_row_major and not problem.convolution:
        is_low = _has_wide_epilogue(problem) and not problem.paired
        specialised = _LOW_PING_PONG if is_low else _PING_PONG, _COOPERATIVE
        yield from (x for x in specialised if _fits(problem, x, target) and not _is_wasteful(problem, x))
    more = _PERSISTENT_TILINGS * persistent + _CONVOLUTION_TILINGS * bool(problem.convolution)
    for base in _TENSOR_TILINGS + more if tensor else _SCALAR_TILINGS:
        block_k = base.block_k * 2 // size if tensor else base.block_k
        while block_k > 32 and (block_k >= 2 * problem.k or (not problem.aligned and block_k * size > 64)):
            block_k //= 2
        tiling = replace(base, block_k=block_k, stages=min(base.stages, max(-(-problem.k // block_k), 2)))
        if _fits(problem, tiling, target) and not _is_wasteful(problem, tiling):
            yield tiling
            if problem.convolution and size == 2 and problem.k <= 16 and block_k == 32:
                yield replace(tiling, block_k=16)


def _overlapped(*times: float) -> float:
    """A soft maximum, for things that overlap but not perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)


def _rate(problem: Problem, target: Target, peak: float, model: Model) -> float:
    if not on_tensor_cores(problem):
        return model.tensor_rate / (4 * problem.dtype.size)
    if not target.features & {"wgmma", "tcgen05"}:
        peak = min(peak, model.narrow_rate)
    return peak * (model.byte_gain if problem.dtype.size == 1 else 2 / problem.dtype.size)


def _wave(problem: Problem, tiling: MatmulConfig, target: Target, model: Model, blocks: int, moved: float) -> float:
    """For so many thread blocks that share an SM, while the whole GPU moves so many bytes."""
    area, size = tiling.block_m * tiling.block_n, problem.dtype.size
    peak = model.tensor_rate if tiling.block_m >= _WGMMA_ROWS else model.narrow_rate
    mma = 2 * area * tiling.block_k / _rate(problem, target, peak, model) * (1 + model.thin_tile / tiling.block_n)
    mma += (problem.expansion > 1) * tiling.block_n * tiling.block_k / model.expand_rate
    loaded = (min(tiling.block_m, problem.m) + tiling.block_n / problem.expansion) * tiling.block_k * size
    issuing = (tiling.block_m + tiling.block_n) * tiling.block_k * size / (tiling.warps * model.warp_rate)
    issuing *= (1 + model.window_cost * (problem.window_reuse > 1)) * (1 if problem.aligned else _UNALIGNED_LOADS)
    issuing *= 1 + model.pixel_cost * (problem.window_reuse > 1 and problem.convolution == "weight gradient")
    issuing *= 1 + model.group_cost / (problem.channels * size) * (problem.batch > problem.split_k)
    if tiling.persistent:
        mma, issuing = mma / model.persistent_gain, 0
    is_async = tiling.block_m >= _WGMMA_ROWS and problem.dtype.is_float and problem.expansion == 1
    alone = model.step + issuing + mma * (model.exposed if is_async else 1)
    shared = blocks * mma, blocks * loaded / model.cache_rate
    loop = math.ceil(problem.k / tiling.block_k) * _overlapped(
        *shared, alone, model.latency / max(tiling.stages - 1, 1)
    )
    epilogue = (
        1 / model.store_rate
        + problem.epilogue_ops / model.work_rate
        + max(problem.result_bytes - 2, 0) / model.side_rate
        + problem.column_sums / model.column_sum_rate
    )
    busy = (0 if tiling.persistent == 1 else model.start) + loop + area * epilogue * (1 + (blocks - 1) * model.crowding)
    busy -= (1 - model.turn_cost) * (model.start + area / model.store_rate) * (problem.column_sums > 0)
    busy += (model.side_wait + model.side_pressure * loop) * (problem.column_sums > 0 and problem.result_bytes > 2)
    return _overlapped(busy, memory_time(moved, target, model))


def _specialised_time(problem: Problem, tiling: MatmulConfig, target: Target, model: Model, tiles: int) -> float:
    area, turns = tiling.block_m * tiling.block_n, math.ceil(tiles / target.processors)
    drifts = problem.n * problem.k * problem.dtype.size > target.llc_bytes / 8
    rate = model.ping_pong_rate / (1 + model.drift_cost * drifts) if tiling.consumers > 1 else model.cooperative_rate
    loop = 2 * area * math.ceil(problem.k / tiling.block_k) * tiling.block_k / rate
    epilogue = (area * 4 / tiling.warps) * (
        1 / model.consumer_store_rate
        + problem.epilogue_ops / model.consumer_work_rate
        + max(problem.result_bytes - 2, 0) / model.consumer_side_rate
        + problem.column_sums / model.consumer_sum_rate
    )
    turn = _overlapped(loop, (loop + epilogue) / 2) if tiling.consumers > 1 else loop + epilogue
    busy = (turns - 1) * turn + loop + epilogue
    return model.specialised_launch + _overlapped(busy, memory_time(problem.bytes, target, model))


def tiled_time(problem: Problem, tiling: MatmulConfig, target: Target, model: Model = MODEL) -> float:
    blocks = problem.batch * math.ceil(problem.m / tiling.block_m) * math.ceil(problem.n / tiling.block_n)
    if tiling.consumers:
        return _specialised_time(problem, tiling, target, model, blocks)
    is_heavy = (problem.column_sums and problem.result_bytes > 2) or _has_wide_epilogue(problem)
    held = tiling.block_m * tiling.block_n * (1.25 if is_heavy else 1)
    by_registers = target.sm_registers // int(held + _REGISTERS * target.warp_size * tiling.warps)
    buffered = replace(tiling, stages=max(tiling.stages - (tiling.block_m < _WGMMA_ROWS), 1))
    fitting = target.shared_bytes // (shared_bytes(buffered, problem.dtype) + _RESERVED)
    occupancy = tiling.persistent or max(min(fitting, by_registers), 1)
    time = model.persistent_launch if tiling.persistent else model.launch
    again = math.ceil(problem.m / tiling.block_m) - 1 if tiling.block_m < _WGMMA_ROWS else 0
    moved = problem.bytes * (1 + model.reread_cost * min(again, 3))
    waves, rest = divmod(blocks, occupancy * target.processors)
    for count, size in ((waves, occupancy * target.processors), (rest > 0, rest)):
        if count:
            time += count * _wave(problem, tiling, target, model, -(-size // target.processors), moved * size / blocks)
    return time


def reduction_time(problem: Problem, k_contiguous: bool, target: Target, model: Model = MODEL) -> float:
    """A thread block holds a row in a tile whose length is a power of two, and what hangs over costs time too."""
    idle = (1 << max(problem.k - 1, 0).bit_length()) / max(problem.k, 1) - 1 if problem.k <= 16384 else 0
    rate = model.reduction_rate / (1 + idle * model.idle_cost) if k_contiguous else model.across_rate
    return model.launch + problem.bytes / (rate * target.processors)


def _library_convolution_time(problem: Problem, target: Target, model: Model) -> float:
    if problem.batch > 1 and problem.channels in _GROUP_WIDTHS:
        return model.convolution_launch + problem.bytes / (model.grouped_rate * target.processors)
    if problem.batch > 1:  # it calls a kernel for each group
        return problem.batch * (model.group_launch + library_time(replace(problem, batch=1), target, model))
    if problem.convolution == "weight gradient":
        launch, peak, width = model.gradient_launch, model.gradient_rate, problem.m
    else:
        launch, peak, width = model.convolution_launch, model.convolution_rate, problem.n
    launch = launch if problem.window_reuse > 1 else launch * model.pointwise_launch
    padded = max(model.convolution_depth / problem.channels, 1) * (1 + model.convolution_width / width)
    compute = problem.operations / problem.idle * padded / (_rate(problem, target, peak, model) * target.processors)
    moving = problem.bytes * (1 + model.convolution_run / min(width, problem.channels)) / model.library_memory_rate
    return launch + _overlapped(compute, moving / target.processors)


def library_time(problem: Problem, target: Target, model: Model = MODEL) -> float:
    if problem.convolution:
        return _library_convolution_time(problem, target, model)
    launch, peak = model.library_launch, model.library_rate
    # With a long K and few results, the library seems to use split-K. Both limits are guesses.
    if problem.k > 2048 and problem.batch * problem.m * problem.n <= 1 << 20:
        launch += model.library_split * math.log2(problem.k / 2048)
    rate = _rate(problem, target, peak, model) * target.processors / (1 + model.library_k / max(problem.k, 1))
    compute = problem.operations / rate * (1 if problem.aligned else _UNALIGNED_LIBRARY)
    return launch + _overlapped(compute, problem.bytes / (model.library_memory_rate * target.processors))


def memory_time(moved: float, target: Target, model: Model = MODEL) -> float:
    return moved / (model.memory_rate * target.processors)


def pass_time(moved: float, target: Target, model: Model = MODEL) -> float:
    """Of a kernel that only moves bytes which the one before it has touched."""
    cached = min(moved, target.llc_bytes / 2)
    return model.launch + cached / (model.pass_rate * target.processors) + memory_time(moved - cached, target, model)


def best_tiling(problem: Problem, target: Target) -> MatmulConfig:
    return min(tilings(problem, target), key=lambda tiling: tiled_time(problem, tiling, target), default=GENERAL)
