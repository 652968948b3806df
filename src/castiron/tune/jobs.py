"""Makes a tuning site of each job, whose candidates are the configurations of its kernel family."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from castiron.backends import backend_for
from castiron.ir.builder import symbols_in
from castiron.ir.graph import Input, Node, Update
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, estimate, product
from castiron.ir.jagged import Segments
from castiron.ir.matmul import Matmul
from castiron.ir.partial import Partial
from castiron.ir.program import Allocate, Buffer, Launch, Program, Release, Step
from castiron.ir.ragged import Ragged
from castiron.ir.scalar import Load, Scalar, walk
from castiron.ir.target import Target
from castiron.ir.text import show_node
from castiron.kernels.family import Family, label
from castiron.kernels.generic_job import values_of
from castiron.options import Options
from castiron.plan.launches import RoutineKey, lower_routine
from castiron.tune.site import HOPELESS, TIMED, Site
from castiron.tune.tuner import choose

_LEAST_LAUNCHES = 4  # a job that is modelled to take less than so many launches has too little to gain; a guess
_ANY_INTEGER = 1 << 15  # a bound for the integers that index nothing, which every integer type holds


def tune_kernels(
    jobs: Iterable[RoutineKey], targets: Mapping[str, Target], options: Options
) -> dict[RoutineKey, tuple[Any, str]]:
    """Configurations with their reasons. With nothing to time or to obey, no job's are even listed."""
    if not options.autotunes and not options.choices:
        return {}
    sites = {key: site for key in jobs if (site := site_of(key, targets[key.job.device], options))}
    return dict(zip(sites, choose(list(sites.values()), options), strict=True))


def site_of(key: RoutineKey, target: Target, options: Options) -> Site[Any] | None:
    """None where there is no choice. That of a GPU's matmul was made on the graph."""
    if any(isinstance(member.node, Matmul) and member.node.tiling for member in key.job.members):
        return None
    family = backend_for(target).family_of(key.job, options, key.sizes)
    costs = dict(sorted(((config, family.cost(config)) for config in family.configs()), key=lambda each: each[1]))
    if len(costs) < 2:
        return None
    default, nodes = family.default(), _reachable(member.node for member in key.job.members)

    def shortlist() -> list[Any]:
        """What is fastest at one size says little about a kernel that must serve them all."""
        generic = values_of(key.sizes[0]) if key.sizes else {}
        is_symbolic = any(symbol not in generic for node in nodes for symbol in symbols_in(node))
        if is_symbolic or costs[default] < _LEAST_LAUNCHES * target.launch_time:
            return []
        limit = HOPELESS * min(costs.values())
        return [default, *(config for config in costs if config != default and costs[config] <= limit)][:TIMED]

    def program(config: Any) -> Program:
        return _program(family, config)

    name, integers = _name(family, nodes), _integers(nodes)
    stored = zip(key.job.stores, (member.node for member in key.job.members), strict=True)
    partials = {slot: node for slot, node in stored if slot is not None and isinstance(node, Partial)}
    reason = "the default"
    return Site(name, key.job.device, target, costs, default, reason, shortlist, program, label, integers, partials)


def _reachable(roots: Iterable[Node]) -> list[Node]:
    """The roots and all that they load, breadth first."""
    found = list(seen := dict.fromkeys(roots))
    for node in found:
        new = dict.fromkeys(source for source in getattr(node, "loaded", ()) if source not in seen)
        seen |= new
        found += new
    return found


def _name(family: Family[Any], nodes: list[Node]) -> str:
    """The largest buffer for people to know it by, and a digest of everything that the kernel depends on."""
    job, names = family.job, {node: f"n{number}" for number, node in enumerate(nodes)}
    members = [(x.role.name, x.order, str(x.width), x.stage, x.gathered) for x in job.members]
    layouts = [(x.dtype.label, [*map(str, x.shape)], [*map(str, x.strides)]) for x in family.slots]
    body = [show_node(node, names).replace(f" on {job.device} =", " =") for node in nodes]  # the same on every rank
    digest = hashlib.sha256(repr((body, members, job.stores, job.in_place, layouts)).encode()).hexdigest()
    largest = max(family.slots, key=lambda slot: estimate(product(slot.shape)))
    sizes = "x".join(str(estimate(size)) for size in largest.shape) or "1"
    return f"{family.target.arch} {family.name} {largest.dtype.label} {sizes} {digest[:12]}"


def _integers(nodes: list[Node]) -> dict[int, tuple[int, bool]]:
    """Indices are timed with random values in range, and the limits of segments with ascending ones."""
    uses: list[tuple[Index | Scalar, Index, bool]] = []
    for node in nodes:
        accesses = [(x.position, x.node.shape) for x in walk(*getattr(node, "scalars", ())) if isinstance(x, Load)]
        for position, shape in [*accesses, *([(node.target, node.shape)] if isinstance(node, Update) else [])]:
            uses += [(index, size, False) for index, size in zip(position, shape, strict=True)]
        if isinstance(node, Segments):
            uses += [(limit, node.length, True) for limit in (node.start, node.stop)]
        elif isinstance(node, Grouped):
            uses.append((node.group, node.groups, False))
        elif isinstance(node, Ragged):
            uses.append((node.end, node.length, True))
    inputs: dict[Node, int] = {x: x.argument for x in nodes if isinstance(x, Input) and not x.dtype.is_float}
    found = {argument: (_ANY_INTEGER, False) for node, argument in inputs.items() if node.dtype.size > 1}
    for index, size, ascends in sorted(uses, key=lambda use: -estimate(use[1])):
        loads = (part.node for part in walk(index) if isinstance(part, Load)) if isinstance(index, Scalar) else ()
        found |= {inputs[node]: (estimate(size), ascends) for node in _reachable(loads) if node in inputs}
    return found


def _program(family: Family[Any], config: Any) -> Program:
    """It takes every slot as an argument, so a job that works in place writes to memory of its own."""
    job, count = family.job, len(family.slots)
    routine = lower_routine(family.build(config, "candidate"), family.target)
    buffers = tuple(Buffer(x.dtype, x.shape, x.strides, job.device) for x in (*family.slots, *routine.temporaries))
    # A kernel that fails a check carries on within bounds. Waiting to hear of that would keep it out of a CUDA graph.
    failures = tuple(replace(failure, on_gpu="ruled out") for _, failure in routine.failures)
    launches = (Launch(job.device, variants, tuple(range(len(buffers))), failures) for variants in routine.launches)
    every = range(len(buffers))
    steps: tuple[Step, ...] = (*map(Allocate, every[count:]), *launches, *map(Release, every))
    written = frozenset(n for n in range(count) if n % len(job.slots) in job.stores)
    return Program(count, (), {n: n for n in range(count)}, {}, buffers, steps, (), written)
