"""How long a product takes on a GPU with each tiling, in microseconds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.matmul import MatmulConfig
from castiron.ir.target import Target


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    dtype: DType  # what the Dot takes
    exact: bool = True
    aligned: bool = True  # the operands and the result can be moved 16 bytes at a time
    expands: float = 1.0  # how many times larger the right operand is than what it is computed from
    work: int = 0  # in the epilogue, for each result
    grain: int = 1 << 30  # the columns of a tile must divide this
    is_matrix: bool = False  # each operand is simply a matrix in memory
    paired: bool = False  # the columns are those of two products, and each takes half of a tile's
    result_bytes: float = 2  # what the epilogue moves for each result
    overlap: float = 1.0  # how often the left operand repeats each element of its memory

    @property
    def operations(self) -> float:
        return 2.0 * self.batch * self.rows * self.columns * self.depth

    @property
    def bytes(self) -> float:
        operands = (self.rows / self.overlap + self.columns / self.expands) * self.depth * self.dtype.size
        return self.batch * (operands + self.rows * self.columns * self.result_bytes)


@dataclass(frozen=True)
class Model:
    """The constants, as benchmarks/fit_matmul.py finds them. Rates are for one multiprocessor and one microsecond."""

    launch: float = 1.7
    memory_rate: float = 30200.0  # bytes
    cache_rate: float = 130000.0  # bytes from L2
    latency: float = 0.213  # of a read, while the memory is busy
    tensor_rate: float = 8.75e6  # operations on 16-bit floats
    narrow_rate: float = 2.45e6  # the same in a tile of under 64 rows
    byte_gain: float = 1.82  # how much faster operands of one byte are
    thin_tile: float = 20.8  # a tile so many columns wide goes at half the rate
    step: float = 0.117  # a round of the loop, however little it does
    exposed: float = 0.483  # the part of an asynchronous product that its warps still wait for
    warp_rate: float = 108000.0  # bytes that one warp can ask for, without TMA
    window_cost: float = 0.843  # what a convolution's masks add to that
    expand_rate: float = 73600.0  # elements of a computed operand
    reread_cost: float = 0.0344  # of the weights, for each further tile of few rows
    start: float = 1.14  # of a task, until its first tiles arrive
    store_rate: float = 11100.0  # results
    work_rate: float = 352000.0  # their operations
    side_rate: float = 77300.0  # the further bytes that an epilogue moves
    crowding: float = 0.588  # the part of a task's ending that holds up its neighbours
    persistent_launch: float = 4.29
    persistent_gain: float = 1.04
    reduction_rate: float = 29100.0  # bytes
    idle_cost: float = 0.39
    across_rate: float = 6380.0  # bytes, where the sum doesn't run along memory
    library_launch: float = 3.76
    library_rate: float = 6.92e6
    library_memory_rate: float = 34100.0
    library_depth: float = 295.0  # a sum so long goes at half the rate
    library_split: float = 1.06  # for adding the parts of a long sum, each time that doubles
    convolution_launch: float = 5.93
    convolution_rate: float = 6.6e6
    convolution_width: float = 30.7  # so many channels go at half the rate
    pass_rate: float = 40100.0  # bytes, for an epilogue in a kernel of its own whose input is still in L2


MODEL = Model()

# For operands of two bytes. The depth of the others is scaled to the same number of bytes.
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
_PERSISTENT_TILINGS = (
    MatmulConfig(128, 256, 64, 8, 3, 1),
    MatmulConfig(128, 128, 64, 8, 5, 1),
    MatmulConfig(128, 128, 64, 4, 3, 2),
)
_SCALAR_TILINGS = (
    MatmulConfig(128, 128, 16, 8, 3),
    MatmulConfig(64, 64, 16, 4, 3),
    MatmulConfig(32, 32, 32, 4, 3),
    MatmulConfig(16, 32, 32, 2, 3),
)
GENERAL = MatmulConfig(64, 64, 32, 4, 2)  # fits every GPU and dtype, and compiles quickly at any alignment


def on_tensor_cores(problem: Problem) -> bool:
    return problem.dtype.size <= 2 or (problem.dtype is DType.F32 and not problem.exact)


def shared_bytes(tiling: MatmulConfig, dtype: DType) -> int:
    stored = 2 * tiling.block_m * tiling.block_n if tiling.persistent == 1 else 0
    return tiling.stages * (tiling.block_m + tiling.block_n) * tiling.block_k * dtype.size + stored


def _is_roomy(problem: Problem) -> bool:
    """A sum of fp8 that is exact, or a computed operand, needs room for a second tile in registers."""
    size = problem.dtype.size
    is_exact_fp8 = size == 1 and problem.dtype.is_float and problem.exact
    return problem.aligned and problem.expands == 1 and size < 8 and not is_exact_fp8


def _fits(problem: Problem, tiling: MatmulConfig, target: Target) -> bool:
    roomy = _is_roomy(problem)
    if shared_bytes(tiling, problem.dtype) + (0 if roomy else 32 << 10) > target.shared_bytes:
        return False
    if problem.grain % tiling.block_n or tiling.block_n < 16 << problem.paired:
        return False
    return roomy or tiling.block_m * tiling.block_n <= 2048 * tiling.warps


def _is_wasteful(problem: Problem, tiling: MatmulConfig) -> bool:
    if tiling.block_m >= max(2 * problem.rows, 17) or tiling.block_n >= max(2 * problem.columns, 33):
        return True
    if tiling.block_m == 16 < problem.rows:
        return True
    if tiling.persistent == 1:  # a lone task only hides its epilogue behind a plain store through TMA
        return problem.result_bytes != 2 or problem.paired
    if tiling.block_m >= 64 or not on_tensor_cores(problem):
        return False
    # Each warp needs 8 columns of its own. Triton pipelines the read of a lone row only at 4 bytes a thread.
    is_thin = tiling.block_k < problem.depth and tiling.block_k * problem.dtype.size < 128 * tiling.warps
    return (problem.rows == 1 and problem.aligned and is_thin) or tiling.block_n < 8 * tiling.warps << problem.paired


def tilings(problem: Problem, target: Target) -> Iterator[MatmulConfig]:
    """Those that fit the card, and keep it busy."""
    size, tensor = problem.dtype.size, on_tensor_cores(problem)
    resident = "tma" in target.features and _is_roomy(problem) and problem.is_matrix and size <= 2
    for base in (*_TENSOR_TILINGS, *(_PERSISTENT_TILINGS if resident else ())) if tensor else _SCALAR_TILINGS:
        depth = base.block_k * 2 // size if tensor else base.block_k
        while depth > 32 and (depth >= 2 * problem.depth or (not problem.aligned and depth * size > 64)):
            depth //= 2
        tiling = replace(base, block_k=depth, stages=min(base.stages, max(-(-problem.depth // depth), 2)))
        if _fits(problem, tiling, target) and not _is_wasteful(problem, tiling):
            yield tiling


def _slowest(*times: float) -> float:
    """Of things that overlap, but not perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)


def _rate(problem: Problem, target: Target, peak: float, model: Model) -> float:
    if not on_tensor_cores(problem):
        return model.tensor_rate / (4 * problem.dtype.size)
    if not target.features & {"wgmma", "tcgen05"}:
        peak = min(peak, model.narrow_rate)
    return peak * (model.byte_gain if problem.dtype.size == 1 else 2 / problem.dtype.size)


def _wave(problem: Problem, tiling: MatmulConfig, target: Target, model: Model, tasks: int, moved: float) -> float:
    """For so many tasks that share a multiprocessor, while the whole card moves so many bytes."""
    area, size = tiling.block_m * tiling.block_n, problem.dtype.size
    peak = model.tensor_rate if tiling.block_m >= 64 else model.narrow_rate
    product = 2 * area * tiling.block_k / _rate(problem, target, peak, model) * (1 + model.thin_tile / tiling.block_n)
    product += (problem.expands > 1) * tiling.block_n * tiling.block_k / model.expand_rate
    loaded = (min(tiling.block_m, problem.rows) + tiling.block_n / problem.expands) * tiling.block_k * size
    asking = (tiling.block_m + tiling.block_n) * tiling.block_k * size / (tiling.warps * model.warp_rate)
    asking *= (1 + model.window_cost * (problem.overlap > 1)) * (1 if problem.aligned else 8)
    if tiling.persistent:
        product, asking = product / model.persistent_gain, 0
    is_behind = tiling.block_m >= 64 and problem.dtype.is_float and problem.expands == 1
    alone = model.step + asking + product * (model.exposed if is_behind else 1)
    shared = tasks * product, tasks * loaded / model.cache_rate
    loop = math.ceil(problem.depth / tiling.block_k) * _slowest(
        *shared, alone, model.latency / max(tiling.stages - 1, 1)
    )
    ending = 1 / model.store_rate + problem.work / model.work_rate + max(problem.result_bytes - 2, 0) / model.side_rate
    busy = (0 if tiling.persistent == 1 else model.start) + loop + area * ending * (1 + (tasks - 1) * model.crowding)
    return _slowest(busy, memory_time(moved, target, model))


def tiled_time(problem: Problem, tiling: MatmulConfig, target: Target, model: Model = MODEL) -> float:
    tasks = problem.batch * math.ceil(problem.rows / tiling.block_m) * math.ceil(problem.columns / tiling.block_n)
    by_registers = 65536 // (tiling.block_m * tiling.block_n + 64 * 32 * tiling.warps)
    buffered = replace(tiling, stages=max(tiling.stages - (tiling.block_m < 64), 1))
    fitting = target.shared_bytes // (shared_bytes(buffered, problem.dtype) + 1024)
    together = tiling.persistent or max(min(fitting, by_registers), 1)
    time = model.persistent_launch if tiling.persistent else model.launch
    again = math.ceil(problem.rows / tiling.block_m) - 1 if tiling.block_m < 64 else 0
    moved = problem.bytes * (1 + model.reread_cost * min(again, 3))
    waves, rest = divmod(tasks, together * target.processors)
    for count, size in ((waves, together * target.processors), (rest > 0, rest)):
        if count:
            time += count * _wave(problem, tiling, target, model, -(-size // target.processors), moved * size / tasks)
    return time


def reduction_time(problem: Problem, along_memory: bool, target: Target, model: Model = MODEL) -> float:
    """A task holds a row in a tile whose length is a power of two, and what hangs over costs time too."""
    idle = (1 << max(problem.depth - 1, 0).bit_length()) / max(problem.depth, 1) - 1 if problem.depth <= 16384 else 0
    rate = model.reduction_rate / (1 + idle * model.idle_cost) if along_memory else model.across_rate
    return model.launch + problem.bytes / (rate * target.processors)


def library_time(problem: Problem, target: Target, model: Model = MODEL) -> float:
    if problem.overlap > 1:
        launch, peak = (
            model.convolution_launch,
            model.convolution_rate / (1 + model.convolution_width / problem.columns),
        )
    else:
        launch, peak = model.library_launch, model.library_rate
    if problem.depth > 2048 and problem.batch * problem.rows * problem.columns <= 1 << 20:
        launch += model.library_split * math.log2(problem.depth / 2048)
    rate = _rate(problem, target, peak, model) * target.processors / (1 + model.library_depth / max(problem.depth, 1))
    compute = problem.operations / rate * (1 if problem.aligned else 6)
    return launch + _slowest(compute, problem.bytes / (model.library_memory_rate * target.processors))


def memory_time(moved: float, target: Target, model: Model = MODEL) -> float:
    return moved / (model.memory_rate * target.processors)


def pass_time(moved: float, target: Target, model: Model = MODEL) -> float:
    """Of a kernel that only moves bytes which the one before it has touched."""
    cached = min(moved, target.llc_bytes / 2)
    return model.launch + cached / (model.pass_rate * target.processors) + memory_time(moved - cached, target, model)


def best_tiling(problem: Problem, target: Target) -> MatmulConfig:
    return min(tilings(problem, target), key=lambda tiling: tiled_time(problem, tiling, target), default=GENERAL)
