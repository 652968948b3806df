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
    near_bytes: int  # fast memory of one processor: its L2 cache, or the shared memory that a block may use
    far_bytes: int  # the last cache, which all processors share

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"
