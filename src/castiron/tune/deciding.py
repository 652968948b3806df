"""Settles each choice: by the file of pinned choices, else by timing, else as the default mode would."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

from castiron.ir.graph import Graph
from castiron.ir.program import Program
from castiron.options import Options
from castiron.tune.choices import add_choices, read_choices
from castiron.tune.trials import Trial

log = logging.getLogger("castiron.tune")

_MARGIN = 0.98  # in favour of the default plan, so that noise doesn't decide
_SHOWN = 7  # candidates that the report lists


class Decider:
    """Sites and plans go by their names."""

    def __init__(self, options: Options) -> None:
        self._file = options.choices
        self._pinned = read_choices(self._file) if self._file else {}
        # Plans sum in different orders, so a choice by timing would give other bits in another process.
        self._tunes = options.mode.startswith("max-autotune") and not options.deterministic
        self._times: dict[str, dict[str, float]] = {}
        self._winners: dict[str, str] = {}

    def wants_timed(self, site: str) -> bool:
        return self._tunes and site not in self._pinned

    def time(self, trials: Sequence[Trial], finish: Callable[[Graph], Program]) -> None:
        if trials:
            from castiron.tune.search import search

            self._times |= search(trials, finish)

    def decide(self, site: str, expected: Mapping[str, float], default: str, reason: str) -> tuple[str, str]:
        """The plan, and for the report a line on it and on each of its nearest rivals.

        `expected` has each plan's modelled microseconds, in the order in which to list those that weren't timed.
        """
        plan, pinned, times = default, self._pinned.get(site), self._times.get(site, {})
        if pinned is not None and pinned in expected:
            plan, reason = pinned, "pinned"
        elif pinned is not None:
            log.warning("%s can't use the plan %r, so castiron chooses one", site, pinned)
        elif timed := {
            name: time * (_MARGIN if name == plan else 1) for name, time in times.items() if name in expected
        }:
            plan, reason = min(timed, key=timed.__getitem__), "chosen by timing"
            self._winners[site] = plan

        def line(name: str) -> str:
            figures = {"measured": times.get(name, math.inf), "modelled": expected[name]}
            known = ", ".join(f"{x:.1f} us {how}" for how, x in figures.items() if x < math.inf)
            return f"{name}: {known or 'not timed'}"

        first, *others = map(line, sorted(expected, key=lambda x: (x != plan, times.get(x, math.inf)))[:_SHOWN])
        return plan, "\n".join([f"{first} ({reason}, for {site})", *others])

    def save(self) -> None:
        if self._tunes and self._file:
            add_choices(self._file, self._winners)
