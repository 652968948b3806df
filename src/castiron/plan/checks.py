"""Decides how a check that fails on a GPU reaches the caller, without making the host wait for the whole program.

A check that is proved needs nothing. One that depends only on the program's inputs is made by a small
program that goes first, and the host waits for that once all the rest is queued. Any other traps, as PyTorch's do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, reduce
from itertools import chain
from typing import Literal, get_args

from castiron.ir.builder import Builder, bind_axes, symbols_in, with_sources
from castiron.ir.graph import (
    Binding,
    Check,
    Computed,
    Constant,
    Contract,
    Graph,
    Input,
    Map,
    Node,
    Sort,
    Template,
    Update,
)
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, estimate, leaves, maximum, product
from castiron.ir.jagged import Segments
from castiron.ir.kernel import without_fails
from castiron.ir.layout import Shape, axes, unflatten
from castiron.ir.operators import Region
from castiron.ir.program import NOTHING, Failure, Invoke, Launch, Program, ReadBack, Step, View
from castiron.ir.ragged import Ragged
from castiron.ir.scalar import Ensure, Guard, Holds, Load, Position, Scalar, guard, holds, position, rewrite, walk
from castiron.ir.target import Target
from castiron.kernels.routine import Routine
from castiron.plan.launches import OnRoutine
from castiron.plan.value_ranges import TRUE, ValueRanges

# An estimate: checking more ahead takes longer than the GPU would idle while the host begins its next call, some 20 us.
_MOST_ELEMENTS = 8 << 20
_Outcome = Literal["ruled out", "traps", "raises"]
_WORSE: tuple[_Outcome, ...] = get_args(_Outcome)  # a failure that may be any of several checks goes by the last
_MOST_INPUTS = 256  # a kernel's parameters must fit in 4 kB


@dataclass(frozen=True)
class Policy:
    early: bool = False  # whether checks of the inputs go first
    traps: bool = False  # whether the others trap. If not, the host waits for their kernels.


@dataclass(frozen=True)
class _Check:
    """`valid` must hold at every point of a node's space at which all of `path` does."""

    path: tuple[Scalar, ...]
    valid: Scalar
    failure: Failure


def _checks_of(node: Computed) -> Iterator[_Check]:
    def of_position(path: tuple[Scalar, ...], where: Sequence[object], shape: Shape) -> Iterator[_Check]:
        for index, size in zip(where, shape, strict=True):
            if isinstance(index, Scalar):
                yield _Check(path, (index >= 0) & (index < position(size)), Failure("index", "index out of range"))

    pending: list[tuple[Scalar, tuple[Scalar, ...]]] = [(scalar, ()) for scalar in node.scalars]
    if isinstance(node, Update):
        path: tuple[Scalar, ...] = () if node.mask is None else (node.mask,)
        pending = [(scalar, () if scalar is node.mask else path) for scalar in node.scalars]
        yield from of_position(path, node.target, node.shape)
    elif isinstance(node, Segments):  # what lies beyond the last row is never read
        last = rewrite(node.stop, bind_axes(node.shape[:1], [node.shape[0] - 1]))
        pending[0] = node.body, (position(axes(node.space)[-1]) < last,)
    seen = set(pending)
    for scalar, path in pending:
        inner = [(child, path) for child in scalar.children]
        if isinstance(scalar, Guard):
            inner[1:] = (scalar.then, (*path, scalar.condition)), (scalar.otherwise, (*path, ~scalar.condition))
        elif isinstance(scalar, Ensure):
            yield _Check(path, scalar.condition, Failure("value", scalar.message))
        elif isinstance(scalar, Load):
            yield from of_position(path, scalar.position, scalar.node.shape)
        pending += (new := [item for item in inner if item not in seen])
        seen.update(new)


def _loaded(*scalars: Scalar) -> list[Node]:
    return [part.node for part in walk(*scalars) if isinstance(part, Load)]


def _reduced(node: Computed, check: _Check) -> tuple[Shape, Scalar, Scalar]:
    """Over just the axes that it depends on: their extents, whether the check is reached, and whether it passes."""
    used: set[object] = set()
    for part in walk(check.valid, *check.path):
        indices = part.indices if isinstance(part, Load) else [part.index] if isinstance(part, Position | Holds) else []
        used.update(*map(leaves, indices))
    every = [axis for axis in axes(node.space) if isinstance(axis, Var)]
    varying = [axis for axis in every if axis in used]
    extents = tuple(axis.extent for axis in varying)
    reached = holds(*(axis.extent - 1 for axis in every if axis not in used))
    for condition in check.path:
        reached = guard(reached, condition, False)
    moved = dict(zip(varying, axes(extents), strict=True))
    return extents, rewrite(reached, moved), rewrite(check.valid, moved)  # type: ignore[arg-type]


class _Planner:
    def __init__(self, graph: Graph, program: Program, policy: Policy) -> None:
        self._graph, self._program, self._policy = graph, program, policy
        self._bound = {binding.symbol for binding in graph.bindings}
        self.early: dict[Computed, list[_Check]] = {}

    @cached_property
    def _ranges(self) -> ValueRanges:
        return ValueRanges(self._graph.nodes)

    @cached_property
    def _from_inputs(self) -> set[Node]:
        """The nodes that are quick to compute again: element by element, or by sums and scans of integers."""
        found: set[Node] = set()
        for node in self._graph.nodes:
            is_light = isinstance(node, Constant | Map) or (
                isinstance(node, Computed) and not isinstance(node, Template | Sort) and not node.dtype.is_float
            )
            is_given = isinstance(node, Input) and node.argument in self._program.inputs
            if is_given or (is_light and found.issuperset(node.sources) and symbols_in(node) <= self._bound):
                found.add(node)
        return found

    def decide(self, node: Node) -> _Outcome:
        otherwise: _Outcome = "traps" if self._policy.traps else "raises"
        if not self._policy.early or not isinstance(node, Computed):
            return otherwise
        checks = [check for check in _checks_of(node) if self._ranges.of(check.valid, *check.path) != TRUE]
        sources = _loaded(*(scalar for check in checks for scalar in (check.valid, *check.path)))
        if isinstance(node, Template) and not isinstance(
            node, Contract | Grouped | Ragged | Segments
        ):  # it skips points
            return otherwise
        if not checks:
            return "ruled out"
        if self._is_internal(node, sources) or not self._from_inputs.issuperset(sources):
            return otherwise
        if not symbols_in(node) | symbols_in(tuple(source.shape for source in node.sources)) <= self._bound:
            return otherwise
        self.early[node] = checks
        return "ruled out"

    def _is_internal(self, node: Node, sources: Sequence[Node]) -> bool:
        """Whether an operator made its positions itself, as a search or a resize does. Only a bug would spoil those."""
        origin = self._graph.origins.get(node)
        own = (x for x in sources if self._graph.origins.get(x) is origin and not (isinstance(x, Map) and x.is_view))
        return origin is not None and ("_unsafe" in origin.operator or any(not isinstance(x, Input) for x in own))


class _EarlyChecks:
    """A graph that only makes some checks, with one kernel for all of them where it can."""

    def __init__(self, graph: Graph, checks: dict[Computed, list[_Check]]) -> None:
        self._graph = graph
        self._distinct: dict[tuple[str, Shape, Scalar, Scalar], Failure] = {}
        for checked, each in checks.items():
            for check in each:
                failure = replace(check.failure, origin=graph.origins.get(checked))
                self._distinct.setdefault((checked.device, *_reduced(checked, check)), failure)
        needed = set(_loaded(*(scalar for _, _, *scalars in self._distinct for scalar in scalars)))
        for node in reversed(graph.nodes):
            needed.update(node.sources if node in needed else ())
        self._nodes = [node for node in graph.nodes if node in needed]
        self.inputs = [node for node in self._nodes if isinstance(node, Input)]

    @property
    def is_cheap(self) -> bool:
        spaces = [node.space for node in self._nodes if isinstance(node, Computed) and not isinstance(node, Map)]
        spaces += [extents for _, extents, _, _ in self._distinct]
        return sum(estimate(product(space)) for space in spaces) <= _MOST_ELEMENTS and len(self.inputs) <= _MOST_INPUTS

    def graph(self) -> Graph:
        """It takes `inputs`, a number that it ignores, and the symbols. Each of its messages is a failure's number."""
        builder, symbols = Builder(), [binding.symbol for binding in self._graph.bindings]
        moved: dict[Node, Node] = {x: builder.add(replace(x, argument=n)) for n, x in enumerate(self.inputs)}
        for node in self._graph.nodes:
            if isinstance(node, Check) and symbols_in(node) <= set(symbols):  # kernels rely on these
                builder.origin = self._graph.origins.get(node)
                builder.add(node)
        for node in self._nodes:
            builder.origin = self._graph.origins.get(node)
            moved[node] = moved.get(node) or builder.add(with_sources(node, moved))
        origin = next(iter(self._distinct.values())).origin
        builder.origin = origin and replace(origin, operator="castiron.checks")
        devices = dict.fromkeys(device for device, *_ in self._distinct)
        effects = tuple(builder.add(with_sources(self._all_on(device), moved)) for device in devices)
        first = len(self.inputs) + 1
        bindings = tuple(Binding(symbol, first + n, "value") for n, symbol in enumerate(symbols))
        return builder.finish(Graph((), first + len(symbols), bindings, (), (), (), effects))

    def _all_on(self, device: str) -> Map:
        ours = {n: key[1:] for n, key in enumerate(self._distinct) if key[0] == device}
        shape = (reduce(maximum, (product(extents) for extents, _, _ in ours.values())),)
        (flat,), passed = axes(shape), {}
        for n, (extents, reached, valid) in ours.items():
            check = rewrite(guard(reached, valid, True), bind_axes(extents, unflatten(flat, extents)))
            passed[str(n)] = guard(holds(product(extents) - 1 - flat), check, True)
        # No read moves past a report, so all of them come first, to be in flight together.
        parts = [*passed.values(), *(Ensure(each, each, message) for message, each in passed.items())]
        while len(parts) > 1:  # in pairs, since expressions are walked by recursion
            parts = [reduce(Scalar.__and__, parts[n : n + 2]) for n in range(0, len(parts), 2)]
        return Map(shape, parts[0].dtype, device, parts[0])

    def with_failures(self, program: Program) -> Program:
        failures = {str(n): failure for n, failure in enumerate(self._distinct.values())}
        steps = (
            replace(step, failures=tuple(failures.get(x.message, x) for x in step.failures))
            if isinstance(step, Launch)
            else step
            for step in program.steps
        )
        return replace(program, steps=tuple(steps))


def _planned_devices(policy: Policy | None, targets: Mapping[str, Target]) -> list[str]:
    return [device for device, target in targets.items() if policy and target.is_asynchronous]


def unless_checked(on_routine: OnRoutine, policy: Policy | None, targets: Mapping[str, Target]) -> OnRoutine:
    """Holds back the routines whose kernels `plan_checks` may yet change. That hands them on itself."""
    gpus = _planned_devices(policy, targets)
    return lambda routine, device: None if routine.failures and device in gpus else on_routine(routine, device)


def plan_checks(
    graph: Graph,
    program: Program,
    policy: Policy | None,
    targets: Mapping[str, Target],
    write: Callable[[Graph], Program],
    on_routine: OnRoutine,
) -> Program:
    """`program` is the graph's, before its memory is planned. `write` compiles the checks that go first."""
    if policy is None or not (gpus := _planned_devices(policy, targets)):
        return program
    waited: set[str] = set()  # a later step waits for these anyway
    launches: dict[int, Launch] = {}
    for n, step in reversed(list(enumerate(program.steps))):
        if isinstance(step, ReadBack):
            waited.update(program.buffers[view.buffer].device for view in step.views)
        elif isinstance(step, Launch) and step.failures and step.device in gpus and step.device not in waited:
            launches[n] = step
    planner = _Planner(graph, program, policy)
    nodes = dict.fromkeys(node for launch in reversed(launches.values()) for node in chain(*launch.checked))
    decided = {node: planner.decide(node) for node in nodes}
    first: list[Step] = []
    if planner.early and (early := _EarlyChecks(graph, planner.early)).is_cheap:
        body = early.with_failures(write(early.graph()))
        views = tuple(View(program.inputs[x.argument], x.dtype, x.shape, x.strides) for x in early.inputs)
        sizes: tuple[Index, ...] = (1, *(binding.symbol for binding in graph.bindings))
        first.append(Invoke(Region("checks", (body, replace(NOTHING, arguments=body.arguments))), views, sizes, ()))
    else:
        decided |= dict.fromkeys(planner.early, "raises")
    steps = list(program.steps)
    unchecked = cache(lambda kernel, codes: replace(kernel, body=without_fails(kernel.body, codes)))
    for n, launch in launches.items():
        found = (max(map(decided.__getitem__, each), key=_WORSE.index, default=_WORSE[-1]) for each in launch.checked)
        pairs = zip(launch.failures, found, strict=True)
        failures = tuple(replace(failure, on_gpu=outcome) for failure, outcome in pairs)
        needless = frozenset(code for code, failure in enumerate(failures) if failure.on_gpu == "ruled out")
        variants = tuple(replace(x, kernel=unchecked(x.kernel, needless)) for x in launch.variants)
        steps[n] = replace(launch, variants=variants, failures=failures)
    checking = (step for step in steps if isinstance(step, Launch) and step.failures and step.device in gpus)
    for variants, device in dict.fromkeys((launch.variants, launch.device) for launch in checking):
        on_routine(Routine((variants,)), device)
    return replace(program, steps=(*first, *steps))
