"""Turns the scalar expressions of a Job into statements. Every kind of kernel loads and stores through this.

Positions are written over *logical* variables, which range over exactly the elements that exist, so that the index
algebra can simplify freely. A Point says where those variables stand in the kernel's loops and lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from castiron.ir.builder import bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Computed, Empty, Input, Map, Node, Update
from castiron.ir.index import Atom, Index, Var, below, is_size, leaves, maximum, nonnegative, recombine, substitute
from castiron.ir.kernel import Argument, Mask, Memory, Register, Value
from castiron.ir.layout import Shape, dense_strides, offset
from castiron.ir.program import Failure, Variant
from castiron.ir.scalar import Apply, Const, Ensure, Guard, Holds, Load, Position, Scalar
from castiron.kernels.variants import Case, Shared
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Slot
from castiron.schedule.members import Member, Role


@dataclass(frozen=True)
class Point:
    """Make one inside the loop whose variables it mentions: it remembers values, which end with that loop."""

    places: Mapping[Atom, Index] = field(default_factory=dict)  # logical variable -> loop variables and lanes
    limits: Mapping[Var, tuple[Index, ...]] = field(default_factory=dict)  # where it is real: the tails of tiles
    bounds: tuple[Index, ...] = ()  # guards, over logical variables, on every load and check
    flag: Value | None = None  # a guard that comes from data
    repeats: tuple[Index, ...] = ()  # at least zero in the lanes that an earlier tile has already counted
    branches: tuple[Index, ...] = ()  # those of `bounds` outside which a load's value isn't used, and needn't be zero
    members: dict[Node, Value] = field(default_factory=dict)  # the members' values at this very point
    _loaded: dict[object, Value] = field(default_factory=dict)

    def place(self, index: Index) -> Index:
        return recombine(substitute(index, self.places))

    def inside(self, places: Mapping[Atom, Index], limits: Mapping[Var, tuple[Index, ...]] | None = None) -> Point:
        """A point of an inner loop."""
        places, limits = {**self.places, **places}, {**self.limits, **(limits or {})}
        return Point(places, limits, self.bounds, self.flag, branches=self.branches)

    def outside_branches(self, at: Index) -> Point:
        """For a load that is safe anywhere. If no branch is about its position, all of them can share it."""
        idle = [x for x in self.branches if leaves(x).isdisjoint(leaves(at)) and not is_size(x)]
        return replace(self, bounds=tuple(x for x in self.bounds if x not in idle)) if idle else self

    def unless_empty(self, sizes: Iterable[Index]) -> Point:
        """A read or a check that no loop varies is hoisted out of them, and must not happen if they are empty."""
        return replace(self, bounds=(*self.bounds, *(size - 1 for size in sizes if not nonnegative(size - 1))))


@dataclass(frozen=True)
class Epilogue:
    """The members' values at one point, and for each that is stored its slot, position and guards."""

    values: Mapping[Node, Value]
    stores: Sequence[tuple[Member, int, Shape, Point]]


@dataclass(frozen=True)
class _Frame:
    """One node, being computed at one position under one guard."""

    node: Node
    axes: Mapping[Atom, Index]
    point: Point
    values: dict[Scalar, Value] = field(default_factory=dict)


class Emitter:
    """For one kernel. Its writer starts empty."""

    def __init__(self, shared: Shared, case: Case | None = None) -> None:
        self.shared, self.case, self.job, self.writer = shared, case or Case(), shared.job, Writer()
        # Gives the value of a member that isn't in `Point.members`, or None to have it computed again.
        self.recall: Callable[[Node, Shape, Point], Value | None] = lambda node, position, point: None
        self.reuse: Callable[[Node], bool | None] = lambda node: None

    def argument(self, slot: int) -> Argument:
        return Argument(slot, self.job.slots[slot].dtype, self.case.aligned)

    def temporary(self, key: object, dtype: DType, *shape: Index) -> Argument:
        """A contiguous buffer, which lasts from the routine's first launch to its last."""
        self.shared.temporaries.setdefault(key, Slot(dtype, shape, dense_strides(shape)))
        return Argument(len(self.job.slots) + list(self.shared.temporaries).index(key), dtype, True)

    def variant(self, task: Var, suffix: str = "", **settings: Any) -> Variant:
        """The finished kernel. `settings` are Kernel's other fields."""
        case = self.case
        kernel = self.writer.finish(self.shared.name + suffix, task, wide=case.wide, **settings)
        values = {quotient: size // case.multiples[size] for size, quotient in case.quotients.items()}
        return Variant(kernel, tuple(values.get(size, size) for size in kernel.sizes), case.when, case.likely)

    def mask(self, point: Point, variables: Iterable[Atom] | None = None) -> Mask:
        """The point's guards, and the limits of some logical variables or else of all."""
        chosen = point.limits if variables is None else [var for var in point.limits if var in variables]
        limits = [bound for var in chosen for bound in point.limits[var]]
        return self.writer.mask([*limits, *map(point.place, point.bounds)], point.flag)

    def scalar(self, node: Computed, scalar: Scalar, position: Sequence[Index], point: Point) -> Value:
        """One of a node's scalars, at a position in its space. Beyond a limit the value may be anything."""
        return self._emit(scalar, _Frame(node, bind_axes(node.space, position), point))

    def element(self, node: Node, position: Shape, point: Point) -> Value:
        if node in point.members:
            return point.members[node]
        key = (node, position, point.bounds, point.flag)
        if key not in point._loaded:
            if isinstance(node, Input):
                at, in_range = offset(position, node.strides), all(map(below, position, node.shape))
                dims = (dim for dim in zip(node.shape, position, node.strides, strict=True) if not below(0, dim[0]))
                guarded = point.outside_branches(at) if in_range else point
                guarded = guarded.unless_empty(size for size, i, stride in dims if is_size(point.place(i * stride)))
                found = self.read(self.argument(node.argument), at, guarded, in_range, reuse=self.reuse(node))
            elif isinstance(node, Empty):
                found = self.writer.constant(0, node.dtype)
            elif (recalled := self.recall(node, position, point)) is not None:
                found = recalled
            else:
                assert isinstance(node, Map)
                found = self.scalar(node, node.body, position, point)
            point._loaded[key] = found
        return point._loaded[key]

    def read(self, memory: Memory, at: Index, point: Point, in_range: bool = False, **how: Any) -> Value:
        """Past their limits, guards can hold for any offset. That is harmless only if it is always `in_range`."""
        guarding = self._guard_limits(point) if not in_range and (point.bounds or type(point.flag) is Register) else ()
        return self.writer.read(memory, point.place(at), self.mask(point, {*leaves(at), *guarding}), **how)

    def written(self, node: Computed, position: Shape, point: Point) -> Point:
        """The point, where a member writes anything."""
        if not isinstance(node, Update) or node.mask is None:
            return point
        return self._guarded(node.mask, _Frame(node, bind_axes(node.space, position), point), True)

    def destination(self, node: Computed, position: Shape, point: Point) -> tuple[Shape, Point]:
        """Where in its node a member's value at `position` goes, and the point with the guards on that write."""
        if not isinstance(node, Update):
            return position[: len(node.shape)], point
        frame = _Frame(node, bind_axes(node.space, position), self.written(node, position, point))
        return self._locate(node.target, node.shape, frame, writing=True)

    def body(self, node: Computed, position: Shape, point: Point) -> Value:
        """The value that a member computes, combines or writes at one point."""
        return self.scalar(node, node.scalars[0], position, self.written(node, position, point))

    def write(
        self, member: Member, memory: Memory, at: Index, value: Value, point: Point, streaming: bool = False
    ) -> None:
        op, collides = (node.op, node.may_collide) if isinstance(node := member.node, Update) else (None, False)
        mask = self.mask(point)
        if collides:  # every point writes, even those that differ in nothing that the address mentions
            present = self.writer.lanes_of(point.place(at), mask)
            wanted = self.writer.lanes_of(value, *point.places.values())
            mask = replace(mask, bounds=(*mask.bounds, *(lane for lane in wanted if lane not in present)))
        atomic = self.shared.simt and collides and op is not None
        self.writer.write(memory, point.place(at), value, mask, op=op, atomic=atomic, streaming=streaming)

    def finish(self, position: Shape, value: Value, point: Point, *more: Value, points: Index | None = None) -> None:
        """From a template's results at a position, computes and stores the members that have so many `points`."""
        self.store(self.epilogue(position, value, point, *more, points=points))

    def epilogue(
        self, position: Shape, value: Value, point: Point, *more: Value, points: Index | None = None
    ) -> Epilogue:
        """The first half of `finish`. A reduction down columns gets the value that it is to add."""
        members = [x for x in zip(self.job.members, self.job.stores, strict=True) if points in (None, x[0].points)]
        members = [x for x in members if x[0].role is not Role.TEMPLATE or x[0].has_epilogue]
        anchor, *others = (member for member, _ in members if member.role is Role.TEMPLATE)
        flat = anchor.number(position)
        point = point.inside({})
        point.members.update(zip((member.node for member in (anchor, *others)), (value, *more), strict=True))
        stores = []
        for member, slot in members:
            same_axes = (member.extents, member.order) == (anchor.extents, anchor.order)
            at = position if same_axes else member.position(flat)
            if member.role is not Role.TEMPLATE:
                point.members[member.node] = self.body(member.node, at, point)
            if slot is not None and member.role is not Role.COLUMNS:
                stores.append((member, slot, *self.destination(member.node, at, point)))
        return Epilogue(point.members, stores)

    def store(self, *epilogues: Epilogue) -> None:
        if self.job.in_place:
            self.writer.barrier()
        for epilogue in epilogues:
            for member, slot, where, guarded in epilogue.stores:
                at = offset(where, self.job.slots[slot].strides)
                self.write(member, self.argument(slot), at, epilogue.values[member.node], guarded)

    def _emit(self, scalar: Scalar, frame: _Frame) -> Value:
        if isinstance(scalar, Const):
            return scalar
        if scalar in frame.values:
            return frame.values[scalar]
        writer, point = self.writer, frame.point
        value: Value
        if isinstance(scalar, Apply):
            first = scalar.operands[0]
            if scalar.op == "cast" and isinstance(first, Position) and scalar.dtype is DType.I32:
                value = writer.number(point.place(substitute(first.index, frame.axes)), DType.I32)
            elif scalar.op in ("cast", "bitcast"):
                value = writer.cast(self._emit(first, frame), scalar.dtype, scalar.op)
            else:
                value = writer.compute(scalar.op, *[self._emit(operand, frame) for operand in scalar.operands])
        elif isinstance(scalar, Load):
            position, guarded = self._locate(scalar.position, scalar.node.shape, frame)
            value = self.element(scalar.node, position, guarded)
        elif isinstance(scalar, Position):
            value = writer.number(point.place(substitute(scalar.index, frame.axes)))
        elif isinstance(scalar, Holds):
            value = writer.test(writer.mask([point.place(substitute(scalar.index, frame.axes))]))
        elif isinstance(scalar, Guard):
            value = self._choose(scalar, frame)
        else:
            assert isinstance(scalar, Ensure)
            checked = replace(frame, point=point.unless_empty(frame.node.shape))
            self._check(self._emit(scalar.condition, frame), Failure("value", scalar.message), checked)
            value = self._emit(scalar.value, frame)
        frame.values[scalar] = value
        return value

    def _choose(self, guard: Guard, frame: _Frame) -> Value:
        condition = self._emit(guard.condition, frame)
        if isinstance(condition, Const):
            return self._emit(guard.then if condition.value else guard.otherwise, frame)
        branches = []
        for branch, taken in ((guard.then, True), (guard.otherwise, False)):
            guarded = self._guarded(guard.condition, frame, taken)
            branches.append(self._emit(branch, _Frame(frame.node, frame.axes, guarded, dict(frame.values))))
        return self.writer.compute("select", condition, *branches)

    def _guarded(self, condition: Scalar, frame: _Frame, taken: bool, point: Point | None = None) -> Point:
        """The point, where the condition is `taken`. Conditions on indices stay indices, which targets handle best."""
        point = point or frame.point
        if isinstance(condition, Holds):
            bound = substitute(condition.index, frame.axes)
            bound = bound if taken else -1 - bound
            branches = point.branches if bound in point.bounds else (*point.branches, bound)
            return replace(point, bounds=(*point.bounds, bound), branches=branches)
        if taken and isinstance(condition, Apply) and condition.op == "and":
            first, second = condition.operands
            return self._guarded(second, frame, True, self._guarded(first, frame, True, point))
        flag = self._emit(condition, frame)
        return self._flagged(point, flag if taken else self.writer.compute("not", flag))

    def _flagged(self, point: Point, flag: Value) -> Point:
        return replace(point, flag=flag if point.flag is None else self.writer.compute("and", point.flag, flag))

    def _locate(
        self, position: Sequence[Index | Scalar], shape: Shape, frame: _Frame, writing: bool = False
    ) -> tuple[Shape, Point]:
        """A position over logical variables. An index from data is checked, and is 0 wherever it is out of range."""
        writer, point = self.writer, frame.point
        found: list[Index] = []
        for index, size in zip(position, shape, strict=True):
            if not isinstance(index, Scalar):
                found.append(recombine(substitute(index, frame.axes)))
                continue
            value, zero = self._emit(index, frame), writer.constant(0, DType.I64)
            room = writer.compute("sub", writer.number(point.place(size - 1)), value)
            valid = writer.compute("le", zero, writer.compute("or", value, room))  # both signs in one comparison
            self._check(valid, Failure("index", "index out of range"), frame)
            safe = writer.compute("select", valid, value, zero)
            assert isinstance(safe, Register)
            found.append(writer.bind("j", maximum(point.place(size), 1), safe))
            if writing or not nonnegative(size - 1):
                point = self._flagged(point, valid)
        return tuple(found), point

    def _check(self, valid: Value, failure: Failure, frame: _Frame) -> None:
        if (frame.node, failure) not in self.shared.failures:
            self.shared.failures.append((frame.node, failure))
        point = self._flagged(frame.point, self.writer.compute("not", valid))
        self.writer.fail(self.shared.failures.index((frame.node, failure)), self.mask(point, self._guard_limits(point)))

    def _guard_limits(self, point: Point) -> list[Var]:
        """Leaving out the limits along lanes that no guard has lets a statement move out of their loops."""
        ours = set(self.writer.lanes_of(point.flag, *map(point.place, point.bounds)))
        theirs = {var: self.writer.lanes_of(bounds) for var, bounds in point.limits.items()}
        return [var for var, lanes in theirs.items() if not lanes or ours.intersection(lanes)]
