"""A machine to generate code for, as plain data."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Heuristics:
    """The thresholds that differ between targets. Each target's `heuristics.py` says what its values rest on."""

    # Inlining. Work is counted as in `OPERATIONS`.
    recomputed_work: int  # the most that the readers of a small, broadcast value redo to save its launch
    summed_work: int  # the most that is done again for each element of a value, to save storing it between two passes
    recomputes_per_task: bool  # whether each task of each reader redoes that work, rather than hoisting it
    inlined_query_rows: int  # attention with up to this many queries computes them in its prologue
    # Splitting long rows among tasks.
    sort_chunk: int  # the fewest elements in a part of a split sort
    sort_tasks: int  # wanted for each processor
    scan_chunk: int  # the fewest elements in a part of a split scan
    kv_chunk: int  # a split-KV chunk is a multiple of this many keys
    kv_tasks: int  # wanted for each processor
    kv_combines_per_channel: bool  # each channel redoes the chunks' weights, so that one kernel combines them
    # Memory planning.
    largest_in_workspace: int  # bytes; a larger intermediate is allocated alone
    # Autotuning.
    tuning_margin: float  # the default's time is multiplied by this, so that noise doesn't decide


@dataclass(frozen=True)
class Target:
    kind: str  # names its Backend: "cpu" or "cuda"
    arch: str  # "x86-64-v3", "x86-64-v4", "armv8-a", "sm_90" and so on
    features: frozenset[str]
    processors: int  # threads or SMs to fill; never affects whether code is right
    vector_bytes: int  # one SIMD register, or the widest load of one GPU thread
    llc_bytes: int  # the last-level cache, which all processors share: a CPU's L3, a GPU's L2
    l1_bytes: int = 0  # CPU: one core's L1 data cache
    l2_bytes: int = 0  # CPU: one core's L2 cache
    shared_bytes: int = 0  # GPU: the shared memory that a thread block may use
    vector_registers: int = 0  # CPU: SIMD registers
    cache_line: int = 64  # bytes
    capability: int = 0  # GPU: the compute capability, 90 for sm_90
    warp_size: int = 1  # GPU: threads
    sm_registers: int = 0  # GPU: 32-bit registers on one SM
    sm_warps: int = 0  # GPU: the most that are resident on one SM
    sm_blocks: int = 0  # GPU: the same for thread blocks
    thread_registers: int = 0  # GPU: the most that one thread may have
    sector_bytes: int = 0  # GPU: the least that a load or a store moves
    # SIMT: a task is a thread block, over whose threads whole tiles are spread. Otherwise it is SIMD: one thread, with
    # scratch memory and one vector lane, to which tiles must be lowered.
    is_simt: bool = False
    is_asynchronous: bool = False  # the host queues launches, and goes on without waiting for them
    has_atomics: bool = False  # kernels may scatter in any order, with atomic writes
    predicts_branches: bool = True  # so a branch on data is slow; a GPU masks lanes instead
    heuristics: Heuristics = field(kw_only=True)
    # Typical speeds, for cost models. Times are microseconds, and rates are for one processor and one microsecond.
    launch_time: float = 2.0  # of a GPU kernel in a CUDA graph, or of a fork and join of a CPU's threads
    memory_latency: float = 0.1
    memory_rate: float = 12e3  # bytes
    issue_rate: float = 6e3  # SIMD instructions, or those of a warp
