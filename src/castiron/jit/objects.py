"""Arguments that are neither tensors nor numbers, such as a DTensor's mesh. A graph may only hand them on."""

from collections.abc import Sequence
from typing import Any

from castiron.compat.wrapping import Boxed

Handed = tuple[tuple[int, int], ...]  # which results are which arguments


def handing_on(handed: Handed, run: Boxed, args: list[Any]) -> Sequence[Any]:
    objects = [(result, args[argument]) for result, argument in handed]
    results = list(run(args))
    for result, value in objects:
        results[result] = value
    return results
