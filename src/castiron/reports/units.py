"""Numbers as people read them."""

import re
from collections.abc import Sequence


def _scaled(value: float, names: Sequence[str]) -> str:
    step = 0
    while value >= 999.5 and step + 1 < len(names):
        value, step = value / 1000, step + 1
    return f"{value:.{0 if value >= 99.95 or value == int(value) else 1 if value >= 9.995 else 2}f} {names[step]}"


def seconds(value: float) -> str:
    return _scaled(value * 1e6, ("us", "ms", "s"))


def size(value: float) -> str:
    return _scaled(value, ("B", "kB", "MB", "GB", "TB"))


def flops(value: float) -> str:
    return _scaled(value, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def printable(text: str) -> str:
    """A user's file or function may have any name, and a terminal obeys control characters."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)
