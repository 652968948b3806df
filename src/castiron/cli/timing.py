"""Times several ways to run one call, side by side, and checks that their results agree."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from castiron.cli.outcome import Outcome, finite, table
from castiron.compat.exported import leaves
from castiron.errors import CastironError

_ROUNDS, _SECONDS_A_ROUND = 9, 0.03
_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 5e-2, 1: 0.25}  # by the bytes of the narrowest float that the model has


def _seconds(call: Callable[[], Any], count: int = 1) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return (time.perf_counter() - start) / count


def _times(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    counts = {name: math.ceil(_SECONDS_A_ROUND / min(_seconds(call) for _ in range(3))) for name, call in calls.items()}
    rounds = [[_seconds(call, counts[name]) for name, call in calls.items()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def _tensors(result: Any) -> Iterator[torch.Tensor]:
    for leaf in leaves(result):
        if isinstance(leaf, Mapping):  # an export's dict is of a class that PyTorch doesn't know
            yield from _tensors(list(leaf.values()))
        elif not isinstance(leaf, str | None):
            yield torch.as_tensor(leaf).clone()


def _distance(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative, in the L2 norm. What isn't finite must be the same."""
    if found.shape != expected.shape:
        return math.inf
    found, expected = (x.cpu().to(torch.complex128 if x.is_complex() else torch.float64) for x in (found, expected))
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    if is_same.all():
        return 0.0
    distance = float((found - expected)[~is_same].norm() / expected[expected.isfinite()].norm())
    return math.inf if math.isnan(distance) else distance


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.2f} {unit}"


def compare(
    makers: Mapping[str, Callable[[], Callable[[], Any]]], float_bytes: int = 4, is_random: bool = False
) -> Outcome:
    """Each maker returns a function that runs the call. The first is eager PyTorch, the baseline for the rest."""
    calls, first, results = {}, {}, {}
    for name, make in makers.items():
        start = time.perf_counter()
        calls[name] = make()
        results[name] = list(_tensors(calls[name]()))
        first[name] = time.perf_counter() - start
    try:
        times = _times(calls)
    except IndexError as error:
        raise CastironError(
            f"Timing repeats one call many times, and the model's state can't bear that: {error}"
        ) from None

    eager = next(iter(makers))
    rows, facts, wrong = [("", "first call", "each call", "speed", "distance")], {}, []
    for name in makers:
        speed, distance = times[eager] / times[name], max(map(_distance, results[name], results[eager]), default=0.0)
        rows.append((name, _duration(first[name]), _duration(times[name]), f"{speed:.2f}x", f"{distance:.1e}"))
        facts[name] = {
            "first_seconds": first[name],
            "seconds": times[name],
            "speed": speed,
            "distance": finite(distance),
        }
        wrong += [name] * (distance > _TOLERANCES[float_bytes] and not is_random)
    verdict = "The model draws random numbers, so the results were not compared." if is_random else "The results agree."
    if wrong:
        verdict = (
            f"The results of {' and '.join(wrong)} DIFFER from {eager}'s. `castiron verify` says if that is rounding."
        )
    return Outcome(f"{table(rows, '<>>>>')}\n{verdict}", {"contenders": facts}, not wrong)
