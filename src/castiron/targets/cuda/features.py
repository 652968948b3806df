"""What each generation of NVIDIA GPU has.

The features are "fp8" (e4m3 conversions and matmuls), "tma" (tiles copied by descriptor), "wgmma" (Hopper's
asynchronous matmuls), "tcgen05" (those of data-centre Blackwell) and "pdl" (programmatic dependent launch).
"""

import re

from castiron.errors import SetupError
from castiron.ir.target import Target
from castiron.targets.cuda.heuristics import HEURISTICS

# Shared KiB that a block may use, then the SMs, the L2 MiB and the memory's GB/s of a typical GPU.
_GPUS = {
    80: (163, 108, 40, 2000),
    86: (99, 82, 6, 940),
    87: (163, 16, 4, 200),
    89: (99, 128, 72, 1000),
    90: (227, 132, 50, 3350),
    100: (227, 148, 126, 8000),
    103: (227, 148, 126, 8000),
    120: (99, 170, 96, 1800),
    121: (99, 48, 24, 270),
}
_UNLISTED = (99, 128, 32, 1000)  # no GPU since Ampere has had less shared memory


def capability(arch: str) -> int:
    """90 for "sm_90"."""
    found = re.fullmatch(r"sm_?([1-9][0-9]{1,2})a?", arch)
    if not found:
        raise ValueError(f"{arch!r} is not an NVIDIA architecture. Those look like 'sm_80', 'sm_90' or 'sm_120'.")
    return int(found[1])


def named_target(arch: str, processors: int | None = None, llc_bytes: int | None = None) -> Target:
    """The target for an architecture. What isn't given is that of a typical GPU."""
    number = capability(arch)
    if number < 80:
        raise SetupError(f"castiron needs an NVIDIA GPU of sm_80 (Ampere) or later, and sm_{number} is older.")
    shared, typical_processors, cache, bandwidth = _GPUS.get(number, _UNLISTED)
    present = {"fp8": number >= 89, "tma": number >= 90, "wgmma": number == 90, "tcgen05": 100 <= number < 120}
    present["pdl"] = number >= 90
    return Target(
        kind="cuda",
        arch=f"sm_{number}",
        features=frozenset(name for name, has in present.items() if has),
        processors=processors or typical_processors,
        vector_bytes=16,
        shared_bytes=shared << 10,
        llc_bytes=llc_bytes or cache << 20,
        cache_line=128,
        capability=number,
        warp_size=32,
        sm_registers=64 << 10,
        sm_warps=64 if number in (80, 90, 100, 103) else 48,
        sm_blocks=32 if number in (80, 90, 100, 103) else 16 if number < 89 else 24,
        thread_registers=255,
        sector_bytes=32,
        is_simt=True,
        is_asynchronous=True,
        has_atomics=True,
        predicts_branches=False,
        heuristics=HEURISTICS,
        launch_time=1.7,
        memory_latency=0.5,
        memory_rate=bandwidth * 1e3 / typical_processors,
        issue_rate=7e3,  # four schedulers at 1.75 GHz
    )
