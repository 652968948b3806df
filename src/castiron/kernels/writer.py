"""Builds Kernel statements, with common-subexpression elimination, loop-invariant hoisting and dead-code removal."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from castiron.ir import kernel as k
from castiron.ir.dtype import DType
from castiron.ir.index import Expr, Index, Symbol, Var, ceildiv, leaves, tighten
from castiron.ir.kernel import Argument, Chosen, Kernel, Mask, Memory, Register, Scratch, Statement, Value
from castiron.ir.scalar import Const, const, result_dtype

EVERYWHERE = Mask()
_NAMED = frozenset({Register, Argument, k.Words, Scratch, Chosen})


@dataclass
class _Block:
    statements: list[Statement] = field(default_factory=list)
    known: dict[object, Any] = field(default_factory=dict)
    conditional: bool = False


def mentions(thing: Any) -> list[Any]:
    """The registers, variables, symbols and memories in a statement's fields, but not those in its body."""
    found, pending = [], [thing]
    for item in pending:
        if (kind := type(item)) is tuple:
            pending += item
        elif kind in _NAMED:
            found.append(item)
        elif isinstance(item, Expr):
            found += leaves(item)
        elif kind is not Const and hasattr(item, "__dataclass_fields__"):
            pending += (value for name, value in vars(item).items() if name != "body")
    return found


def _has_exact_inverse(number: float) -> bool:
    """Whether it is a power of two, and its inverse a normal number in every type that is divided."""
    fraction, exponent = math.frexp(number)
    return abs(fraction) == 0.5 and abs(exponent) < 14


class Writer:
    def __init__(self) -> None:
        self.lanes: list[Var] = []
        self._blocks = [_Block()]
        self._depths: dict[Register | Var, int] = {}
        self._lanes_of: dict[Var, tuple[Var, ...]] = {}
        self._mutable: set[Register | Var] = set()
        self._scratch: list[Scratch] = []
        self._numbers = itertools.count(1)

    @classmethod
    def continuing(cls, kernel: Kernel, lanes: Iterable[Var]) -> "Writer":
        """For a pass: its names and its scratch don't clash with the kernel's."""
        writer = cls()
        for lane in lanes:
            writer.lane(lane.name, lane.extent)
        made = (getattr(x, name, ()) for x in k.statements(kernel.body) for name in ("result", "results", "var"))
        numbers = re.findall(r"\d+", " ".join(map(str, mentions(tuple(made)))))
        writer._numbers, writer._scratch = itertools.count(max(map(int, numbers), default=0) + 1), list(kernel.scratch)
        return writer

    def fragment(self) -> "Writer":
        """A writer for `statements` to be placed somewhere in this one's kernel. Nothing is hoisted out of them."""
        other = Writer()
        other.lanes, other._lanes_of = self.lanes, self._lanes_of
        other._numbers, other._scratch = self._numbers, self._scratch
        return other

    @property
    def statements(self) -> list[Statement]:
        return self._blocks[0].statements

    def lane(self, name: str, extent: Index) -> Var:
        """A new lane. Make the one that runs along memory last."""
        lane = Var(name, extent)
        self.lanes.append(lane)
        self._lanes_of[lane] = (lane,)
        return lane

    def scratch(self, dtype: DType, size: Index) -> Scratch:
        self._scratch.append(Scratch(self._scratch[-1].number + 1 if self._scratch else 0, dtype, size))
        return self._scratch[-1]

    def lanes_of(self, *things: Any) -> tuple[Var, ...]:
        """The lanes that values, indices and masks have between them."""
        found: set[Var] = set()
        for thing in mentions(things):
            found.update(thing.lanes if isinstance(thing, Register) else self._lanes_of.get(thing, ()))
        return tuple(lane for lane in self.lanes if lane in found)

    def register(self, dtype: DType, lanes: Sequence[Var] = ()) -> Register:
        """A new register, for a statement that is about to be appended."""
        register = Register(next(self._numbers), dtype, tuple(lane for lane in self.lanes if lane in lanes))
        self._depths[register] = len(self._blocks) - 1
        return register

    def append(self, statement: Statement) -> None:
        self._blocks[-1].statements.append(statement)

    def _once(self, key: Any, make: Callable[[], tuple[Any, Statement]], floor: int, stable: bool = True) -> Any:
        things = mentions(key)
        if not stable or not self._mutable.isdisjoint(things):
            result, statement = make()
            self.append(statement)
            return result
        depth = max((floor, *(self._depths.get(thing, 0) for thing in things)))
        block = self._blocks[depth]
        if key not in block.known:
            block.known[key], statement = make()
            block.statements.append(statement)
            self._depths[block.known[key]] = depth
        return block.known[key]

    def _pure(self, kind: Callable[..., Statement], dtype: DType, *fields: Any, floor: int = 0) -> Register:
        def make() -> tuple[Register, Statement]:
            result = self.register(dtype, self.lanes_of(*fields))
            return result, kind(result, *fields)

        return self._once((kind.__name__, dtype, *fields), make, floor)

    def _inside_conditions(self) -> int:
        return max((depth for depth, block in enumerate(self._blocks) if block.conditional), default=0)

    def constant(self, value: float, dtype: DType) -> Value:
        found = const(value, dtype)
        return found if isinstance(found, Const) else self.cast(self.constant(value, DType.F32), dtype)

    def compute(self, op: str, *operands: Value) -> Value:
        if op == "select" and isinstance(operands[0], Const):
            return operands[1] if operands[0].value else operands[2]
        if op == "div" and isinstance(divisor := operands[1], Const) and _has_exact_inverse(divisor.value):
            op, operands = "mul", (operands[0], Const(1 / divisor.value, divisor.dtype))
        return self._pure(k.Compute, result_dtype(op, tuple(value.dtype for value in operands)), op, operands)

    def combine(self, op: str, values: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(self.compute, op), values)

    def cast(self, value: Value, dtype: DType, op: str = "cast") -> Value:
        return value if value.dtype is dtype else self._pure(k.Compute, dtype, op, (value,))

    def number(self, index: Index, dtype: DType = DType.I64) -> Value:
        return self.constant(index, dtype) if isinstance(index, int) else self._pure(k.Number, dtype, index)

    def mask(self, bounds: Iterable[Index] = (), flag: Value | None = None) -> Mask:
        """A mask without the bounds that always hold."""
        tight = [bound for bound in dict.fromkeys(map(tighten, bounds)) if bound != 0]
        if -1 in tight or (isinstance(flag, Const) and not flag.value):
            return Mask((-1,))
        return Mask(tuple(tight), flag if isinstance(flag, Register) else None)

    def test(self, mask: Mask) -> Value:
        if not mask.bounds or mask.bounds == (-1,):
            return mask.flag or Const(not mask.bounds, DType.BOOL)
        return self._pure(k.Test, DType.BOOL, mask)

    def where(self, mask: Mask | Iterable[Index], value: Value, other: Value | None = None) -> Value:
        """The value where the mask or the bounds hold, and elsewhere `other` or zero."""
        inside = self.test(mask if isinstance(mask, Mask) else self.mask(mask))
        return self.compute("select", inside, value, self.constant(0, value.dtype) if other is None else other)

    def clamp(self, value: Value, high: Index) -> Value:
        return self.compute("min", self.compute("max", value, self.number(0)), self.number(high))

    def bind(self, name: str, extent: Index, value: Index | Register) -> Var:
        def make() -> tuple[Var, Statement]:
            var = self._variable(name, extent)
            self._lanes_of[var] = self.lanes_of(value)
            return var, k.Bind(var, value)

        return self._once(("Bind", extent, value), make, self._inside_conditions())

    def variable(self, name: str, extent: Index, value: Index | Value) -> Index:
        """A value below `extent` as an index, with a name unless it is constant."""
        if isinstance(value, Const):
            return int(value.value)
        return value if isinstance(value, int) else self.bind(name, extent, value)

    def read(
        self, memory: Memory, offset: Index, mask: Mask = EVERYWHERE, *, stable: bool = True, reuse: bool | None = None
    ) -> Value:
        """`stable` says that this kernel doesn't write there first, so the read can be shared and moved up."""
        if mask.bounds == (-1,):
            return self.constant(0, memory.dtype)

        def make() -> tuple[Register, Statement]:
            result = self.register(memory.dtype, self.lanes_of(offset, mask))
            return result, k.Read(result, memory, offset, mask, reuse)

        return self._once(("Read", memory, offset, mask), make, self._inside_conditions(), stable)

    def write(self, memory: Memory, offset: Index, value: Value, mask: Mask = EVERYWHERE, **how: Any) -> None:
        if mask.bounds != (-1,):
            self.append(k.Write(memory, offset, value, mask, **how))

    def declare(self, value: Value, lanes: Sequence[Var] = ()) -> Register:
        register = self.register(value.dtype, (*lanes, *self.lanes_of(value)))
        self._mutable.add(register)
        self.append(k.Declare(register, value))
        return register

    def spread(self, value: Value, *lanes: Var) -> Register:
        """The value, broadcast to just these lanes."""
        return value if isinstance(value, Register) and set(value.lanes) == set(lanes) else self.declare(value, lanes)

    def stage(self, value: Value | DType, *lanes: Var) -> Register:
        """A tile in scratch. Given only a dtype, it waits to be assigned."""
        known = None if isinstance(value, DType) else value
        register = self.register(value if isinstance(value, DType) else value.dtype, lanes)
        self._mutable.add(register)
        self.append(k.Stage(register, known))
        return register

    def limit(self, lane: Var, count: Index, start: Index = 0, most: Index | None = None, unroll: int = 1) -> None:
        self._mutable.add(lane)  # so that nothing is hoisted out of the Limit
        self.append(k.Limit(lane, start, count, lane.extent if most is None else most, unroll))

    def dot(self, left: Value, right: Value, total: Value, lanes: tuple[Var, Var, Var], **how: Any) -> Register:
        """`lanes` are M, which the left operand has, N and K. `how` has Dot's other fields."""
        m, n, along = lanes
        operands = self.spread(left, m, along), self.spread(right, n, along), self.spread(total, m, n)
        result = self.register(total.dtype, (m, n))
        self.append(k.Dot(result, *operands, along, **how))
        return result

    def deinterleave(self, value: Value, lane: Var, part: Var, in_runs: bool = False) -> tuple[Register, ...]:
        assert isinstance(value, Register) and isinstance(lane.extent, int) and isinstance(part.extent, int)
        lanes = [part if each == lane else each for each in value.lanes]
        results = tuple(self.register(value.dtype, lanes) for _ in range(lane.extent // part.extent))
        self.append(k.Deinterleave(results, value, lane, part, in_runs))
        return results

    def assign(self, register: Register, value: Value) -> None:
        self.append(k.Assign(register, value))

    def fold(self, op: str, value: Value, lane: Var, running: bool = False) -> Register:
        if not isinstance(value, Register) or lane not in value.lanes:
            value = self.declare(value, (lane,))
        result = self.register(value.dtype, [each for each in value.lanes if running or each != lane])
        self.append(k.Fold(result, op, value, lane, running))
        return result

    def transpose(self, values: Iterable[Value], lane: Var) -> tuple[Register, ...]:
        rows = tuple(self.declare(value, (lane,)) for value in values)
        columns = tuple(self.register(row.dtype, (lane,)) for row in rows)
        self.append(k.Transpose(columns, rows))
        return columns

    def fail(self, code: int, mask: Mask) -> None:
        """Of several failures under one mask, the first is reported."""
        if mask.bounds != (-1,):
            self._once(("Fail", mask), lambda: (None, k.Fail(code, mask)), self._inside_conditions())

    def barrier(self) -> None:
        self.append(k.Barrier())

    def _variable(self, name: str, extent: Index) -> Var:
        var = Var(f"{name}{next(self._numbers)}", extent)
        self._depths[var] = len(self._blocks) - 1
        return var

    @contextmanager
    def loop(
        self, name: str, start: Index, stop: Index, extent: Index | None = None, stages: int = 1
    ) -> Iterator[Index]:
        """`extent`, which defaults to `stop`, is a limit for the variable that depends on sizes alone."""
        if stop - start == 1:
            yield start
            return
        self._blocks.append(_Block())
        var = self._variable(name, stop if extent is None else extent)
        yield var
        body = tuple(self._blocks.pop().statements)
        if stop != start:
            self.append(k.For(var, start, stop, body, stages))

    @contextmanager
    def steps(self, name: str, length: Index, most: Index, step: int, stages: int = 1) -> Iterator[Index]:
        """A loop over 0, step, 2 * step and so on below `length`, which is at most `most`."""
        stop = ceildiv(length, step)
        with self.loop(name, 0, stop, stop if isinstance(stop, int) else ceildiv(most, step), stages) as count:
            yield count * step

    @contextmanager
    def when(self, mask: Mask) -> Iterator[None]:
        if not mask:
            yield
            return
        self._blocks.append(_Block(conditional=True))
        yield
        body = tuple(self._blocks.pop().statements)
        if mask.bounds != (-1,):
            self.append(k.If(mask, body))

    def finish(self, name: str, task: Var, **settings: Any) -> Kernel:
        """The kernel, without statements whose results nothing uses. `settings` are Kernel's other fields."""
        used: set[Any] = set()
        body = _prune(self._blocks[0].statements, used)
        extents = [thing.extent for thing in (task, *used) if isinstance(thing, Var)]
        used.update(mentions((*extents, *(scratch.size for scratch in self._scratch if scratch in used))))
        return Kernel(
            name,
            tuple(sorted((thing for thing in used if isinstance(thing, Argument)), key=lambda a: (a.slot, str(a)))),
            tuple(sorted((thing for thing in used if isinstance(thing, Symbol)), key=lambda s: s.name)),
            task,
            tuple(lane for lane in self.lanes if lane in used),
            body,
            tuple(scratch for scratch in self._scratch if scratch in used),
            **settings,
        )


def _prune(statements: Sequence[Statement], used: set[Any]) -> tuple[Statement, ...]:
    kept: list[Statement] = []
    for statement in reversed(statements):
        if isinstance(statement, k.For | k.If):
            statement = replace(statement, body=_prune(statement.body, used))
            if not statement.body:
                continue
        elif (made := getattr(statement, "result", None) or getattr(statement, "var", None)) and made not in used:
            if not isinstance(statement, k.Write):
                continue
        for thing in mentions(statement):
            used.update((thing, *getattr(thing, "lanes", ())))
        kept.append(statement)
    return tuple(reversed(kept))
