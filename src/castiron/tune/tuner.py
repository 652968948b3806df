"""Settles each site: by the choices file, else by timing under max-autotune, else by its default."""

import logging
import math
from collections.abc import Mapping, Sequence

from castiron.options import Options
from castiron.tune.choices import add_choices, read_choices
from castiron.tune.site import TIMED, Candidate, Site

log = logging.getLogger("castiron.tune")


def choose(sites: Sequence[Site[Candidate]], options: Options) -> list[tuple[Candidate, str]]:
    """For each site its candidate, and the text that `explain` shows."""
    pinned = read_choices(options.choices) if options.choices else {}
    measured: Mapping[str, Mapping[str, float]] = {}
    if options.autotunes:
        from castiron.tune.search import search

        measured = search([site for site in sites if site.name not in pinned])
    chosen, winners = [], {}
    for site in sites:
        best, reason, times = site.default, site.reason, measured.get(site.name, {})
        named = {site.label(x): x for x in site.costs} if times or site.name in pinned else {}
        if (pin := pinned.get(site.name)) in named:
            best, reason = named[pin], "pinned"
        elif pin is not None:
            log.warning("%s can't use the pinned choice %r, so castiron ignores it", site.name, pin)
        elif timed := [name for name in times if name in named]:
            margins = {site.label(best): site.target.heuristics.tuning_margin}
            winners[site.name] = min(timed, key=lambda name: times[name] * margins.get(name, 1))
            best, reason = named[winners[site.name]], "chosen by timing"
        chosen.append((best, describe(site, best, reason, {named[x]: times[x] for x in times if x in named})))
    if options.autotunes and options.choices:
        add_choices(options.choices, winners)
    return chosen


def describe(site: Site[Candidate], best: Candidate, reason: str, times: Mapping[Candidate, float]) -> str:
    """A line on the chosen candidate, and one on each of the next best."""

    def line(candidate: Candidate) -> str:
        figures = {"measured": times.get(candidate, math.inf), "modelled": site.costs[candidate]}
        known = ", ".join(f"{x:.1f} us {how}" for how, x in figures.items() if x < math.inf)
        return f"{site.label(candidate)}: {known or 'not timed'}"

    first, *others = map(line, sorted(site.costs, key=lambda x: (x != best, times.get(x, math.inf)))[:TIMED])
    return "\n".join([f"{first} ({reason}, for {site.name})", *others])
