"""A machine to generate code for, as plain data."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Target:
    kind: Literal["cpu", "cuda"]
    arch: str  # "x86-64-v3", "x86-64-v4", "armv8-a", "sm_90" and so on
    features: frozenset[str]
    processors: int  # threads or multiprocessors to fill; never affects whether code is right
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
    # Typical speeds, for cost models. Times are microseconds, and rates are for one processor and one microsecond.
    launch_time: float = 2.0  # of a GPU kernel in a CUDA graph, or of a fork and join of a CPU's threads
    memory_latency: float = 0.1
    memory_rate: float = 12e3  # bytes
    issue_rate: float = 6e3  # SIMD instructions, or those of a warp

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"
