"""max-autotune: compiles the likeliest plans of each product with its epilogue, checks them, and keeps the fastest."""

import json
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from castiron.cache.store import open_store
from castiron.compat.tensors import real_tensors
from castiron.errors import CastironError
from castiron.ir.builder import Builder, with_sources
from castiron.ir.graph import Graph, Input, Map, Node, Stored, Window
from castiron.ir.kernel import Kernel
from castiron.ir.program import Launch, Program
from castiron.ir.scalar import Load, walk
from castiron.ir.target import Target
from castiron.runtime.executable import Executable
from castiron.schedule.layouts import preferred_strides
from castiron.targets.binary import Binary, Store
from castiron.targets.cuda.toolchain import try_kernels
from castiron.tune.models import by_model, candidates
from castiron.tune.plans import Plan, with_plans
from castiron.tune.ranks import divided, rank_count
from castiron.tune.sites import Site, readers_in
from castiron.tune.timing import Bench

log = logging.getLogger("castiron.tune")

_KIND = "tuned"
_FORMAT = 2  # of a stored entry
_TRIED = 7  # plans for each product
_HOPELESS = 2.0  # times the best, by the model
_BUDGET = 30.0  # seconds of timing for a graph; what is left then is chosen by the model

Expected = tuple[float, Plan]  # with the microseconds that the model gives it
Trial = tuple[Graph, Site, Sequence[Expected]]  # a product alone in its graph, and the plans to time
Times = dict[str, float]  # microseconds by the name of the plan


def _moved(site: Site, moved: Mapping[Node, Any]) -> Site:
    partner = site.partner and _moved(site.partner, moved)
    return replace(site, node=moved[site.node], ending=site.ending and moved[site.ending], partner=partner)


def _alone(graph: Graph, sites: Sequence[Site]) -> Iterator[tuple[Graph, Site]]:
    """For each site a graph of just its product, with prologue and epilogue, and the site within that."""
    strides, readers = preferred_strides(graph), readers_in(graph)
    for site in sites:
        builder, inputs = Builder(), 0
        computed = (*(member.node for member in site.members), *site.epilogue)
        inside, rights = set(computed), [member.node.right for member in site.members]
        pending = [part.node for part in walk(*rights) if isinstance(part, Load) and site.problem.expands > 1]
        for node in pending:
            if isinstance(node, Map) and node not in inside:
                inside.add(node)
                pending += node.sources
        moved: dict[Node, Node] = {}
        for node in (node for node in graph.nodes if node in inside):
            for source in (source for source in node.sources if source not in moved):
                moved[source] = builder.add(Input(source.shape, source.dtype, source.device, inputs, strides[source]))
                inputs += 1
            moved[node] = builder.add(with_sources(node, moved))
        made = [node for node in computed if not inside.issuperset(readers[node])]
        outputs = tuple(Stored(moved[node], strides[node]) for node in made)
        returns = tuple(Window(n, node.dtype, node.shape, strides[node]) for n, node in enumerate(made))
        yield builder.finish(Graph((), inputs, (), outputs, returns)), _moved(site, moved)


def shortlist(site: Site, count: int = _TRIED) -> list[Expected]:
    """The library first, since the others are checked against it, then the model's choice and the likeliest others."""
    tried: dict[object, Expected] = {}
    first = by_model(site)
    for expected, plan in sorted(candidates(site), key=lambda x: (x[1] != first, x[1].kind == "tiled", x[0])):
        tried.setdefault(replace(plan, splits=min(plan.splits, 2)), (expected, plan))  # one split for each tiling
    limit = _HOPELESS * min(expected for expected, _ in tried.values())
    likely = [x for x in tried.values() if x[0] <= limit or x[1].kind != "tiled" or x[1] == first]
    return sorted(likely[: count + len(site.functions)], key=lambda x: x[1] != Plan("library"))


def _as_they_are(kernels: Sequence[Kernel], target: Target, store: Store) -> list[Binary]:
    """A plan that is refused is dropped. A simpler form of it would be timed under its name."""
    outcomes = try_kernels(kernels, target, store)
    if error := next((outcome for outcome in outcomes if not isinstance(outcome, Binary)), None):
        raise error
    return [outcome for outcome in outcomes if isinstance(outcome, Binary)]


@real_tensors()
def _time(site: Site, graph: Graph, trials: Sequence[tuple[float, Plan, Program]], store: Store) -> dict[Plan, float]:
    bench = Bench(graph, site.target.far_bytes)
    times: dict[Plan, float] = {}
    for expected, plan, program in trials:
        try:
            run = Executable(program, lambda kernels, _: _as_they_are(kernels, site.target, store), store).run
            if not bench.agrees(run):
                raise CastironError("its result differs from that of the first plan")
            times[plan] = bench.microseconds(run, expected)
            log.info("%s: %s takes %.1f us, and the model said %.1f", site.name, plan, times[plan], expected)
        except Exception as error:  # a user's function may raise anything
            log.info("%s: dropped %s: %s", site.name, plan, error)
    return times


def measure(trials: Sequence[Trial], finish: Callable[[Graph], Program], store: Store) -> Iterator[dict[Plan, float]]:
    """For each trial the microseconds of each plan that works. All are compiled at once, and timed when asked for."""
    programs = [
        [(expected, plan, finish(with_plans(graph, [(site, plan)]))) for expected, plan in plans]
        for graph, site, plans in trials
    ]
    kernels: dict[Target, list[Kernel]] = defaultdict(list)
    for (_, site, _), tried in zip(trials, programs, strict=True):
        launches = (step for *_, program in tried for step in program.steps if isinstance(step, Launch))
        kernels[site.target] += [variant.kernel for step in launches for variant in step.variants if variant.likely]
    for target, wanted in kernels.items():
        _say(f"compiling {len(wanted)} kernels to tune {len(trials)} products")
        try_kernels(wanted, target, store)
    return (_time(site, graph, tried, store) for (graph, site, _), tried in zip(trials, programs, strict=True))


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


def _key(site: Site) -> str:
    return repr((_FORMAT, site.name, site.has_library, site.functions, site.target.processors, site.target.far_bytes))


def _pieces(graph: Graph, sites: Sequence[Site]) -> dict[str, Trial]:
    """Trials by a name that means the same on every rank. Where ranks outnumber products, they share the plans."""
    shares = min(-(-rank_count() // len(sites)), _TRIED // 2)
    pieces: dict[str, Trial] = {}
    for alone, site in _alone(graph, sorted(sites, key=_key)):
        reference, *others = shortlist(site)
        for plans in ([reference, *others[share::shares]] for share in range(shares)):
            pieces[repr((_key(site), [str(plan) for _, plan in plans]))] = alone, site, plans
    return pieces


def search(graph: Graph, sites: Sequence[Site], finish: Callable[[Graph], Program]) -> dict[str, Times]:
    """By the name of each site that was timed, now or before. `finish` is the rest of the compiler."""
    store: Store = open_store() or _Memory()
    distinct = {site.name: site for site in sites}
    found = {name: json.loads(known) for name, site in distinct.items() if (known := store.get(_KIND, _key(site)))}
    if len(found) == len(distinct):
        return found
    pieces, spent = _pieces(graph, [site for name, site in distinct.items() if name not in found]), 0.0

    def work(names: Sequence[str]) -> Iterator[str]:
        nonlocal spent
        measured = measure([pieces[name] for name in names if spent < _BUDGET], finish, store)
        for number, name in enumerate(names, 1):
            start = time.monotonic()
            times = {str(plan): took for plan, took in next(measured).items()} if spent < _BUDGET else {}
            spent += time.monotonic() - start
            best = min(times, key=times.__getitem__, default="not timed")
            _say(f"[{number}/{len(names)}] {pieces[name][1].name}: {best}")
            yield json.dumps(times)

    results = divided(list(pieces), work)
    for name, (_, site, _) in pieces.items():
        if times := found.get(site.name, {}) | json.loads(results[name]):
            found[site.name] = times
            store.put(_KIND, _key(site), json.dumps(times).encode())
    return found
