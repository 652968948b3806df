"""Arguments that are neither tensors nor numbers, such as a DTensor's mesh. A graph may only hand them on."""

from collections.abc import Sequence
from typing import Any

from castiron.compat.aot_wrapper import Boxed

Passthrough = tuple[tuple[int, int], ...]  # which results are which arguments


def pass_through(passthrough: Passthrough, run: Boxed, args: list[Any]) -> Sequence[Any]:
    objects = [(result, args[argument]) for result, argument in passthrough]
    results = list(run(args))
    for result, value in objects:
        results[result] = value
    return results
