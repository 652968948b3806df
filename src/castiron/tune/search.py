"""max-autotune: compiles the plans of each trial, checks them, times them, and remembers the times."""

import json
import logging
import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from castiron.cache.store import open_store
from castiron.compat.tensors import real_tensors
from castiron.errors import CastironError
from castiron.ir.graph import Graph
from castiron.ir.kernel import Kernel
from castiron.ir.program import Launch, Program
from castiron.ir.target import Target
from castiron.runtime.executable import Executable
from castiron.targets.binary import Binary, Store
from castiron.targets.cuda.toolchain import try_kernels
from castiron.tune.ranks import divided, rank_count
from castiron.tune.timing import Bench
from castiron.tune.trials import Trial

log = logging.getLogger("castiron.tune")

_KIND = "tuned"
_FORMAT = 3  # of a stored entry
_MOST_SHARES = 3  # ranks that divide one trial's plans among them
_BUDGET = 30.0  # seconds of timing for one search; what is left then is chosen as in the default mode

Times = dict[str, float]  # microseconds by the name of the plan


def _as_they_are(kernels: Sequence[Kernel], target: Target, store: Store) -> list[Binary]:
    """A plan that is refused is dropped. A simpler form of it would be timed under its name."""
    outcomes = try_kernels(kernels, target, store)
    if error := next((outcome for outcome in outcomes if not isinstance(outcome, Binary)), None):
        raise error
    return [outcome for outcome in outcomes if isinstance(outcome, Binary)]


@real_tensors()
def _time(trial: Trial, programs: Mapping[str, Program], store: Store) -> Times:
    bench, times = Bench(trial.graph, trial.target.llc_bytes), {}
    for plan, program in programs.items():
        try:
            run = Executable(program, lambda kernels, _: _as_they_are(kernels, trial.target, store), store).run
            if not bench.agrees(run):
                raise CastironError("its result differs from that of the first plan")
            times[plan] = bench.microseconds(run, expected := trial.plans[plan][0])
            modelled = f", and the model said {expected:.1f}" if expected < math.inf else ""
            log.info("%s: %s takes %.1f us%s", trial.site, plan, times[plan], modelled)
        except Exception as error:  # a user's function may raise anything
            log.info("%s: dropped %s: %s", trial.site, plan, error)
    return times


def measure(trials: Sequence[Trial], finish: Callable[[Graph], Program], store: Store) -> Iterator[Times]:
    """For each trial the microseconds of each plan that works. All are compiled at once, and timed when asked for."""
    programs = [{plan: finish(graph) for plan, (_, graph) in trial.plans.items()} for trial in trials]
    kernels: dict[Target, list[Kernel]] = defaultdict(list)
    for trial, tried in zip(trials, programs, strict=True):
        launches = (step for program in tried.values() for step in program.steps if isinstance(step, Launch))
        kernels[trial.target] += [variant.kernel for step in launches for variant in step.variants if variant.likely]
    for target, wanted in kernels.items():
        _say(f"compiling {len(wanted)} kernels for {len(trials)} trials")
        try_kernels(wanted, target, store)
    return (_time(trial, tried, store) for trial, tried in zip(trials, programs, strict=True))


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


def _key(trial: Trial) -> str:
    return f"{_FORMAT} {trial.key}"


def _pieces(trials: Sequence[Trial]) -> dict[str, Trial]:
    """Trials by a name that means the same on every rank. Where ranks outnumber them, they share the plans."""
    pieces: dict[str, Trial] = {}
    for trial in sorted(trials, key=_key):
        reference, *others = trial.plans
        shares = max(min(-(-rank_count() // len(trials)), _MOST_SHARES, len(others)), 1)
        for plans in ([reference, *others[share::shares]] for share in range(shares)):
            pieces[repr((_key(trial), plans))] = replace(trial, plans={plan: trial.plans[plan] for plan in plans})
    return pieces


def search(trials: Sequence[Trial], finish: Callable[[Graph], Program]) -> dict[str, Times]:
    """By the name of each site that was timed, now or before. `finish` is the rest of the compiler."""
    store: Store = open_store() or _Memory()
    found = {trial.site: json.loads(known) for trial in trials if (known := store.get(_KIND, _key(trial)))}
    if len(found) == len(trials):
        return found
    pieces, spent = _pieces([trial for trial in trials if trial.site not in found]), 0.0

    def work(names: Sequence[str]) -> Iterator[str]:
        nonlocal spent
        measured = measure([pieces[name] for name in names if spent < _BUDGET], finish, store)
        for number, name in enumerate(names, 1):
            start = time.monotonic()
            times = next(measured) if spent < _BUDGET else {}
            spent += time.monotonic() - start
            best = min(times, key=times.__getitem__, default="not timed")
            _say(f"[{number}/{len(names)}] {pieces[name].site}: {best}")
            yield json.dumps(times)

    results = divided(list(pieces), work)
    for name, trial in pieces.items():
        if times := found.get(trial.site, {}) | json.loads(results[name]):
            found[trial.site] = times
            store.put(_KIND, _key(trial), json.dumps(times).encode())
    return found
