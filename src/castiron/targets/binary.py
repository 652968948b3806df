"""A compiled kernel, and how it is called.

On a CPU, `symbol` is a function of a shared library:

    void f(void *const *arguments, const int64_t *sizes, int64_t begin, int64_t end, char *scratch,
           volatile int32_t *status, int32_t site)

It runs tasks `begin` up to `end`. `scratch` starts on a cache line and holds `Kernel.scratch` in order, each rounded up
to 64 bytes. On a GPU, `symbol` is an entry of a cubin, launched with one block for each task. Its parameters are the
arguments, the sizes as int64, then `status` and `site` if the kernel can fail, then Triton's two scratch pointers.

Either way a Fail stores `site + code` in `*status`, which is zero while all is well. On a GPU `site` is an int64, and
the kernel then traps if bit `32 + min(code, 31)` of it is set.
"""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Binary:
    source: str
    image: bytes  # kernels that were compiled together have the same one
    symbol: str
    threads: int = 0  # GPU: threads in a block
    shared_bytes: int = 0  # GPU: dynamic shared memory for a block
    scratch_bytes: int = 0  # GPU: global scratch for each block
    uses_pdl: bool = False  # GPU: programmatic dependent launch, in a CUDA graph


class Store(Protocol):
    """Somewhere to keep bytes for later. It may forget them at any time."""

    def get(self, kind: str, key: str) -> bytes | None: ...

    def put(self, kind: str, key: str, data: bytes) -> None: ...
