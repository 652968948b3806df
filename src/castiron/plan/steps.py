"""Writes the Program for a schedule."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from castiron.ir.builder import Builder, load, symbols_in
from castiron.ir.graph import Call, Check, Constant, Graph, Input, Map, Node, Origin, Result, Size, Window
from castiron.ir.index import Symbol
from castiron.ir.layout import axes, stride_order
from castiron.ir.operators import Region
from castiron.ir.program import Buffer, Failure, Invoke, Program, ReadBack, Require, Step, View
from castiron.ir.target import Target
from castiron.options import Options
from castiron.plan.launches import Launcher, Made, Request
from castiron.plan.storage import Storage, share_storage
from castiron.schedule.groups import Group, Grouper
from castiron.schedule.jobs import Job, JobMaker, Slot
from castiron.schedule.members import Member, Role
from castiron.schedule.placement import Place, Placement


class ProgramWriter:
    """`compile_body` compiles the graphs inside branches and loops."""

    def __init__(
        self,
        graph: Graph,
        placement: Placement,
        targets: Mapping[str, Target],
        options: Options,
        compile_body: Callable[[Graph], Program],
        made: Made | None = None,
    ) -> None:
        self._graph, self._placement, self._targets, self._options = graph, placement, targets, options
        self._compile_body = compile_body
        self._grouper = Grouper(placement, targets, options.deterministic)
        self._groups = self._grouper.form()
        self._sharing = share_storage(self._groups, placement, self._grouper)
        self._jobs, self._copy_nodes = JobMaker(placement), Builder()
        self._launcher = Launcher(targets, options, self._new_buffer, made)
        self._requests: list[Request] = []
        self._buffers: list[Buffer] = []
        self._numbers: dict[Storage, int] = {}
        self._results: dict[Node, list[Result]] = {}
        for node in placement.nodes:
            if isinstance(node, Result):
                self._results.setdefault(node.call, []).append(node)
        self._steps: list[Step] = []
        self._unread: dict[Symbol, View] = {}  # read-backs wait until they are needed, so that they can share a wait
        self._unchecked: list[Require] = []

    def write(self) -> Program:
        graph, stored = self._graph, self._stored()
        for number, group in enumerate(self._groups):
            self._catch_up(group)
            self._copy(number)
            if group.host:
                self._host_step(group.host)
            else:
                self._request(group, stored)
        self._read_back()
        self._copy(len(self._groups))
        self._add()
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

    def _stored(self) -> set[Node]:
        stored = {*self._placement.outputs, *(value for _, value in self._placement.writes)}
        for group in self._groups:
            inside = set(group.nodes)
            for node in inside:
                stored.update(source for source in self._grouper.sources(node) if source not in inside)
        return stored

    def _buffer(self, node: Node) -> int:
        storage = self._sharing.storages.setdefault(node, Storage([node], -1))
        if storage not in self._numbers:
            owner = storage.nodes[0]
            strides = owner.strides if isinstance(owner, Input) else self._placement.strides[owner]
            self._numbers[storage] = self._new_buffer(Slot(owner.dtype, owner.shape, strides), owner.device)
        return self._numbers[storage]

    def _new_buffer(self, slot: Slot, device: str) -> int:
        self._buffers.append(Buffer(slot.dtype, slot.shape, slot.strides, device))
        return len(self._buffers) - 1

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
            used = {symbol for node in group.nodes for symbol in self._grouper.symbols(node)}
        waiting = {*self._unread, *symbols_in(tuple(step.condition for step in self._unchecked))}
        held = {view.buffer for view in self._unread.values()}
        overwrites = any(self._numbers.get(self._sharing.storages[node]) in held for node in group.nodes)
        if isinstance(group.host, Call) or overwrites or used & waiting:
            self._read_back()

    def _read_back(self) -> None:
        if self._unread:
            self._add(ReadBack(tuple(self._unread), tuple(self._unread.values())), *self._unchecked)
        self._unread, self._unchecked = {}, []

    def _host_step(self, node: Node) -> None:
        origin, places = self._placement.origins.get(node), self._placement.operands.get(node, ())
        if isinstance(node, Size):
            self._unread[node.symbol] = self._view(places[0])
        elif isinstance(node, Check):
            (self._unchecked.append if self._unread else self._add)(
                Require(node.condition, Failure("value", node.message, origin))
            )
        elif isinstance(node, Call):
            operands = list(map(self._view, places))
            results: list[int | None] = [None] * node.results
            for result in self._results.get(node, ()):
                if result.overwrites is None:
                    results[result.number] = self._buffer(result)
                else:
                    operands[result.overwrites] = replace(operands[result.overwrites], buffer=self._buffer(result))
            operator = node.operator
            if isinstance(operator, Region):
                operator = Region(
                    operator.kind, (self._compile_body(operator.bodies[0]), self._compile_body(operator.bodies[1]))
                )
            self._add(Invoke(operator, tuple(operands), node.sizes, tuple(results), node.defines, origin))

    def _copy(self, step: int) -> None:
        for to, source in self._sharing.copies.get(step, ()):
            if 0 in to.shape:
                continue
            slots = tuple(Slot(node.dtype, node.shape, self._placement.strides[node]) for node in (source, to))
            old = self._copy_nodes.add(Input(to.shape, to.dtype, to.device, 0, slots[0].strides))
            new = self._copy_nodes.add(Map(to.shape, to.dtype, to.device, load(old, axes(to.shape))))
            member = Member(new, Role.MAP, stride_order(slots[1].strides), width=to.numel)
            buffers = (self._buffer(source), self._buffer(to))
            self._requests.append(Request(Job((member,), (1,), slots, False), buffers, {new: Origin("aten.copy_")}))

    def _request(self, group: Group, stored: set[Node]) -> None:
        instance, known = self._jobs.make(group, stored, group in self._sharing.in_place), self._placement.origins
        origins = {node: known[original] for node, original in instance.originals.items() if original in known}
        buffers = tuple(map(self._buffer, instance.nodes))
        refusals = {self._buffer(node): why for node, why in self._grouper.refusals(group).items()}
        self._requests.append(Request(instance.job, buffers, origins, refusals, instance.originals))

    def _add(self, *steps: Step) -> None:
        """Adds steps, after the launches that have been asked for."""
        self._steps += [*self._launcher.launches(self._requests), *steps]
        self._requests = []
