"""max-autotune: compiles the shortlisted candidates of each site, checks them, times them, and caches the times."""

import contextlib
import json
import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from castiron.backends import backend_for
from castiron.cache.store import open_store
from castiron.compat.tensors import real_tensors
from castiron.errors import CastironError, RefusedError
from castiron.ir.kernel import Kernel
from castiron.ir.program import Launch, Program
from castiron.ir.target import Target
from castiron.runtime.executable import Executable
from castiron.targets.binary import Store
from castiron.tune.ranks import divided, rank_count
from castiron.tune.site import Site
from castiron.tune.timing import Bench

log = logging.getLogger("castiron.tune")

_KIND = "tuned"
_FORMAT = 4  # of a cache entry
_MOST_SHARES = 3  # ranks that divide one site's candidates among them; each must also time the reference
_BUDGET = 30.0  # seconds of timing for one search; the sites that are left then keep their defaults

Times = dict[str, float]  # microseconds by the name of the candidate
Trial = tuple[Site[Any], Sequence[Any]]  # a site, and some of its candidates


@real_tensors()
def _time(site: Site[Any], programs: Mapping[Any, Program], store: Store) -> Times:
    bench, backend, times = Bench(site, list(programs.values())), backend_for(site.target), {}
    for candidate, program in programs.items():
        name, expected = site.label(candidate), site.costs[candidate]
        try:
            run = Executable(program, lambda kernels, _: backend.compile_exactly(kernels, store), store).run
            if not bench.agrees(run):
                raise CastironError("its result differs from that of the first candidate")
            times[name] = bench.microseconds(run, expected)
            modelled = f", and the model said {expected:.1f}" if expected < math.inf else ""
            log.info("%s: %s takes %.1f us%s", site.name, name, times[name], modelled)
        except Exception as error:  # a user's function may raise anything
            log.info("%s: dropped %s: %s", site.name, name, error)
    return times


def measure(trials: Sequence[Trial], store: Store) -> Iterator[Times]:
    """The times of the candidates that work. All are compiled at once, and each trial is timed when it is asked for."""
    programs = [(site, {candidate: site.program(candidate) for candidate in tried}) for site, tried in trials]
    kernels: dict[Target, list[Kernel]] = defaultdict(list)
    for site, tried in programs:
        launches = (step for program in tried.values() for step in program.steps if isinstance(step, Launch))
        kernels[site.target] += [variant.kernel for step in launches for variant in step.variants if variant.likely]
    for target, wanted in kernels.items():
        _say(f"compiling {len(wanted)} kernels for {len(trials)} tuning sites")
        with contextlib.suppress(RefusedError):  # that candidate is dropped when its turn comes
            backend_for(target).compile_exactly(wanted, store)
    return (_time(site, tried, store) for site, tried in programs)


def _say(text: str) -> None:
    log.info("%s", text)
    if sys.stderr is not None and not sys.stderr.closed and sys.stderr.isatty():
        print(f"\r\x1b[Kcastiron: {text}", file=sys.stderr)


class _Memory(dict[tuple[str, str], bytes]):
    """Stands in for the cache where that is switched off."""

    def get(self, kind: str, key: str) -> bytes | None:  # type: ignore[override]
        return super().get((kind, key))

    def put(self, kind: str, key: str, data: bytes) -> None:
        self[kind, key] = data


def _key(site: Site[Any], candidates: Sequence[Any]) -> str:
    """The same on every rank, and in every process on such a machine."""
    machine = sorted(site.target.features), site.target.processors, site.target.l2_bytes, site.target.llc_bytes
    return repr((_FORMAT, site.name, *machine, *map(site.label, candidates)))


def _shares(trials: Sequence[Trial]) -> dict[str, Trial]:
    """The slowest sites first, so that they get the budget. Ranks that outnumber the sites share their candidates."""
    shares: dict[str, Trial] = {}
    for site, (reference, *others) in sorted(trials, key=lambda x: (-x[0].costs[x[0].default], _key(*x))):
        count = min(-(-rank_count() // len(trials)), _MOST_SHARES, len(others))
        for share in ([reference, *others[n::count]] for n in range(count)):
            shares[_key(site, share)] = site, share
    return shares


def search(sites: Sequence[Site[Any]]) -> dict[str, Times]:
    """By the name of each site that was timed, now or before."""
    store: Store = open_store() or _Memory()
    trials = {
        site.name: (site, tried)
        for site in sites
        if backend_for(site.target).can_time(site.device) and len(tried := site.shortlist()) > 1
    }
    found = {name: json.loads(known) for name, trial in trials.items() if (known := store.get(_KIND, _key(*trial)))}
    if len(found) == len(trials):
        return found
    shares, spent = _shares([trial for name, trial in trials.items() if name not in found]), 0.0

    def work(keys: Sequence[str]) -> Iterator[str]:
        nonlocal spent
        measured = measure([shares[key] for key in keys if spent < _BUDGET], store)
        for number, key in enumerate(keys, 1):
            start = time.monotonic()
            times = next(measured) if spent < _BUDGET else {}
            spent += time.monotonic() - start
            best = min(times, key=times.__getitem__, default="not timed")
            _say(f"[{number}/{len(keys)}] {shares[key][0].name}: {best}")
            yield json.dumps(times)

    results = divided(list(shares), work)
    for target in {site.target for site, _ in shares.values()}:
        backend_for(target).release_memory()
    for key, (site, _) in shares.items():
        if times := found.get(site.name, {}) | json.loads(results[key]):
            found[site.name] = times
            store.put(_KIND, _key(*trials[site.name]), json.dumps(times).encode())
    return found
