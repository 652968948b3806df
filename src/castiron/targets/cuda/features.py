"""What each generation of NVIDIA GPU has.

The features are "fp8" (e4m3 conversions and products), "tma" (tiles copied by descriptor), "wgmma" (Hopper's
asynchronous products), "tcgen05" (those of data-centre Blackwell) and "overlap" (programmatic dependent launch).
"""

import re

from castiron.errors import SetupError
from castiron.ir.target import Target

# Shared KiB that a block may use, then the multiprocessors and the L2 MiB of a typical card.
_CARDS = {
    80: (163, 108, 40),
    86: (99, 82, 6),
    87: (163, 16, 4),
    89: (99, 128, 72),
    90: (227, 132, 50),
    100: (227, 148, 126),
    103: (227, 148, 126),
    120: (99, 170, 96),
    121: (99, 48, 24),
}
_UNLISTED = (99, 128, 32)  # no card since Ampere has had less shared memory


def capability(arch: str) -> int:
    """90 for "sm_90"."""
    found = re.fullmatch(r"sm_?([1-9][0-9]{1,2})a?", arch)
    if not found:
        raise ValueError(f"{arch!r} is not an NVIDIA architecture. Those look like 'sm_80', 'sm_90' or 'sm_120'.")
    return int(found[1])


def named_target(arch: str, processors: int | None = None, llc_bytes: int | None = None) -> Target:
    """The target for an architecture. What isn't given is that of a typical card."""
    number = capability(arch)
    if number < 80:
        raise SetupError(f"castiron needs an NVIDIA GPU of sm_80 (Ampere) or later, and sm_{number} is older.")
    shared, typical_processors, cache = _CARDS.get(number, _UNLISTED)
    present = {"fp8": number >= 89, "tma": number >= 90, "wgmma": number == 90, "tcgen05": 100 <= number < 120}
    present["overlap"] = number >= 90
    return Target(
        kind="cuda",
        arch=f"sm_{number}",
        features=frozenset(name for name, has in present.items() if has),
        processors=processors or typical_processors,
        vector_bytes=16,
        shared_bytes=shared << 10,
        llc_bytes=llc_bytes or cache << 20,
    )
