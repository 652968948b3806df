"""Writes the Program for a schedule. Its launches say which jobs they do, and have no kernels yet."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from castiron.ir.builder import Builder, symbols_in
from castiron.ir.graph import Call, Check, Constant, Graph, Input, Node, Result, Size, Window
from castiron.ir.index import Symbol
from castiron.ir.operators import Region
from castiron.ir.program import Buffer, Failure, Invoke, Program, ReadBack, Require, Step, View
from castiron.plan.buffer_reuse import Sharing, Storage
from castiron.plan.requests import Request, copy_request, launch_of
from castiron.schedule.groups import Group, Schedule
from castiron.schedule.jobs import Instance, Slot
from castiron.schedule.placement import Place, Placement


def compile_regions(schedule: Schedule, compile_body: Callable[[Graph], Program]) -> dict[Node, Region]:
    """Each branch and loop, with Programs for its bodies."""
    return {
        call: Region(region.kind, (compile_body(region.bodies[0]), compile_body(region.bodies[1])))
        for group in schedule.groups
        if isinstance(call := group.host, Call) and isinstance(region := call.operator, Region)
    }


def write_steps(
    graph: Graph,
    placement: Placement,
    schedule: Schedule,
    sharing: Sharing,
    instances: Mapping[Group, Instance],
    regions: Mapping[Node, Region],
) -> Program:
    return _StepWriter(placement, schedule, sharing, regions).write(graph, instances)


class _StepWriter:
    def __init__(
        self, placement: Placement, schedule: Schedule, sharing: Sharing, regions: Mapping[Node, Region]
    ) -> None:
        self._placement, self._schedule, self._sharing, self._regions = placement, schedule, sharing, regions
        self._copy_nodes = Builder()
        self._buffers: list[Buffer] = []
        self._numbers: dict[Storage, int] = {}
        self._results: dict[Node, list[Result]] = {}
        for node in placement.nodes:
            if isinstance(node, Result):
                self._results.setdefault(node.call, []).append(node)
        self._steps: list[Step] = []
        self._unread: dict[Symbol, View] = {}  # read-backs wait until they are needed, so that they can share a wait
        self._unchecked: list[Require] = []

    def write(self, graph: Graph, instances: Mapping[Group, Instance]) -> Program:
        for number, group in enumerate(self._schedule.groups):
            self._catch_up(group)
            self._copy(number)
            if group.host:
                self._host_step(group.host)
            else:
                self._launch(group, instances[group])
        self._read_back()
        self._copy(len(self._schedule.groups))
        returns = tuple(self._window(item) if isinstance(item, Window) else item for item in graph.returns)
        owners = {number: storage.nodes[0] for storage, number in self._numbers.items()}
        return Program(
            graph.arguments,
            graph.bindings,
            {node.argument: number for number, node in owners.items() if isinstance(node, Input)},
            {number: node.data for number, node in owners.items() if isinstance(node, Constant)},
            tuple(self._buffers),
            tuple(self._steps),
            returns,
            frozenset(target.argument for target, _ in graph.writes),
        )

    def _buffer(self, node: Node) -> int:
        storage = self._sharing.storages.setdefault(node, Storage([node], -1))
        if storage not in self._numbers:
            owner = storage.nodes[0]
            strides = owner.strides if isinstance(owner, Input) else self._placement.strides[owner]
            replaces = self._buffer(storage.replaces) if storage.replaces else None
            self._numbers[storage] = len(self._buffers)
            self._buffers.append(Buffer(owner.dtype, owner.shape, strides, owner.device, replaces=replaces))
        return self._numbers[storage]

    def _view(self, place: Place) -> View:
        return View(self._buffer(place.node), place.node.dtype, place.shape, place.strides, place.offset)

    def _window(self, window: Window) -> View:
        base = self._placement.outputs[window.base] if isinstance(window.base, int) else window.base
        return View(self._buffer(base), window.dtype, window.shape, window.strides, window.offset)

    def _catch_up(self, group: Group) -> None:
        """Reads sizes back before a step that uses one, or that may reuse the memory that one is in."""
        if not self._unread or isinstance(group.host, Check):
            return
        if isinstance(group.host, Size):  # where it lies may be a size too, as in x[i].item()
            (place,) = self._placement.operands[group.host]
            used = symbols_in((place.offset, place.node.shape))
        else:
            used = {symbol for node in group.nodes for symbol in self._schedule.dependences.symbols(node)}
        waiting = {*self._unread, *symbols_in(tuple(step.condition for step in self._unchecked))}
        held = {view.buffer for view in self._unread.values()}
        overwrites = any(self._numbers.get(self._sharing.storages[node]) in held for node in group.nodes)
        if isinstance(group.host, Call) or overwrites or used & waiting:
            self._read_back()

    def _read_back(self) -> None:
        if self._unread:
            self._steps += [ReadBack(tuple(self._unread), tuple(self._unread.values())), *self._unchecked]
        self._unread, self._unchecked = {}, []

    def _host_step(self, node: Node) -> None:
        origin, places = self._placement.origins.get(node), self._placement.operands.get(node, ())
        if isinstance(node, Size):
            self._unread[node.symbol] = self._view(places[0])
        elif isinstance(node, Check):
            steps = self._unchecked if self._unread else self._steps
            steps.append(Require(node.condition, Failure("value", node.message, origin)))
        elif isinstance(node, Call):
            operands = list(map(self._view, places))
            results: list[int | None] = [None] * node.results
            for result in self._results.get(node, ()):
                if result.overwrites is None:
                    results[result.number] = self._buffer(result)
                else:
                    operands[result.overwrites] = replace(operands[result.overwrites], buffer=self._buffer(result))
            operator = self._regions.get(node, node.operator)
            step = Invoke(operator, tuple(operands), node.sizes, tuple(results), node.defines, origin, node.pure)
            self._steps.append(step)

    def _copy(self, step: int) -> None:
        for to, source in self._sharing.copies.get(step, ()):
            if 0 not in to.shape:
                old, new = (Slot(node.dtype, node.shape, self._placement.strides[node]) for node in (source, to))
                buffers = (self._buffer(source), self._buffer(to))
                self._steps.append(launch_of(copy_request(self._copy_nodes, old, new, to.device, buffers)))

    def _launch(self, group: Group, instance: Instance) -> None:
        known = self._placement.origins
        origins = {node: known[original] for node, original in instance.originals.items() if original in known}
        buffers = tuple(map(self._buffer, instance.nodes))
        refusals = {self._buffer(node): why for node, why in self._schedule.refusals[group].items()}
        self._steps.append(launch_of(Request(instance.job, buffers, origins, refusals, instance.originals)))
