"""Opaque arguments, such as a DTensor's mesh: neither tensors nor numbers. A graph may only pass them through."""

from collections.abc import Sequence
from typing import Any

from castiron.compat.aot_wrapper import Boxed

Passthrough = tuple[tuple[int, int], ...]  # pairs of an output's index and an argument's


def pass_through(passthrough: Passthrough, run: Boxed, args: list[Any]) -> Sequence[Any]:
    objects = [(result, args[argument]) for result, argument in passthrough]
    results = list(run(args))
    for result, value in objects:
        results[result] = value
    return results
