"""Turns a Program into the tables that core.h describes. Branches and loops become jumps in one list of code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from castiron.errors import InternalError
from castiron.ir.dtype import DType
from castiron.ir.index import Call, Expr, Index, Symbol, ceildiv, ordered_terms, product, total
from castiron.ir.kernel import Kernel, can_fail
from castiron.ir.layout import same_strides
from castiron.ir.operators import Host, Region
from castiron.ir.program import (
    Allocate,
    Buffer,
    Failure,
    Invoke,
    Launch,
    Program,
    ReadBack,
    Release,
    Require,
    Step,
    Variant,
    View,
)
from castiron.runtime.piece import Piece

Op = IntEnum(
    "Op",
    "ADD MUL DIV MOD MIN MAX JUMP REQUIRE ALLOCATE RELEASE MOVE COPY READ LAUNCH INVOKE RETURN PIECE MARK SETTLE",
    start=0,
)
Kind = IntEnum("Kind", "NONE INTEGER VIEW WHOLE", start=0)
DTYPES = tuple(DType)
CPU = -1
_OPERATIONS = {"//": Op.DIV, "%": Op.MOD, "min": Op.MIN, "max": Op.MAX}
_BINDINGS = ("value", "size", "stride")
_BRIEF_ELEMENTS = 1 << 14  # a kernel this small ends before another thread could use the GIL, so it isn't released


@dataclass
class Tables:
    code: list[int] = field(default_factory=list)
    layouts: list[int] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    bindings: list[int] = field(default_factory=list)
    registers: list[int] = field(default_factory=list)
    slots: int = 0
    buffer_slots: dict[int, int] = field(default_factory=dict)  # of the outermost program
    widest: int = 0
    # What the code refers to by number.
    kernels: list[tuple[Kernel, str]] = field(default_factory=list)  # each with its device
    likely: set[int] = field(default_factory=set)
    functions: list[Host] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    constants: list[tuple[Buffer, bytes]] = field(default_factory=list)
    gpus: set[int] = field(default_factory=set)
    gpu_can_fail: bool = False

    @property
    def counts(self) -> tuple[int, ...]:
        """The numbers at the end of a ci_program."""
        return len(self.inputs) // 3, len(self.bindings) // 4, len(self.registers), self.slots, self.widest


class _Place(NamedTuple):
    slot: int
    offset: int  # a register, in bytes
    kind: Kind  # of a view that covers the buffer


@dataclass
class _Scope:
    """One Program: the outermost, or a body."""

    program: Program
    values: dict[Expr, int] = field(default_factory=dict)  # registers, of its symbols and of what has been computed
    places: dict[int, _Place] = field(default_factory=dict)
    owned: dict[int, None] = field(default_factory=dict)  # the buffers that it has yet to release
    workspaces: set[int] = field(default_factory=set)


def device_number(device: str) -> int:
    return CPU if device == "cpu" else int(device.partition(":")[2] or 0)


def encode(
    program: Program,
    failures: list[Failure] | None = None,
    all_on_gpu: bool = False,
    pieces: Sequence[Piece] = (),
    marks: bool = True,
) -> Tables:
    """Programs that share a status word add to one list of `failures`. `all_on_gpu` overrides the program's devices.

    Without `marks`, no MARK instructions are emitted, and the host must check for GPU failures itself.
    """
    return _Encoder(program, Tables(failures=[] if failures is None else failures), all_on_gpu, pieces, marks).tables


def _shows_values(step: Step) -> bool:
    """Whether the step may expose values to the user's code or to another process."""
    if not isinstance(step, Invoke):
        return False
    if isinstance(step.operator, Region):
        return any(_shows_values(inner) for body in step.operator.bodies for inner in body.steps)
    return step.operator.kind in ("custom", "collective")


class _Encoder:
    def __init__(
        self, program: Program, tables: Tables, all_on_gpu: bool, pieces: Sequence[Piece], marks: bool
    ) -> None:
        self.tables, self.all_on_gpu, self.may_mark, self.has_marked = tables, all_on_gpu, marks, False
        self.arguments = program.arguments
        self.literals: dict[int, int] = {}
        self.computed: dict[tuple[int, int, int], int] = {}
        self.layouts: dict[tuple[int, ...], int] = {}
        self.kernels: dict[tuple[Kernel, str], tuple[int, bool, Index]] = {}
        self.used: set[int] = set()  # registers
        self.zero = self.literal(0)
        scope = _Scope(program)
        for binding in program.bindings:
            scope.values[binding.symbol] = value = self.register()
            self.tables.bindings += value, binding.argument, _BINDINGS.index(binding.kind), binding.dim
        for argument, buffer in program.inputs.items():
            self.tables.inputs += self.own(scope, buffer), argument, argument in program.written
        self.constants(scope)
        done, marked = 0, self.marks(program)
        for number, piece in enumerate(pieces):
            self.steps(scope, range(done, piece.start), marked)
            self.piece(scope, number, piece)
            for device in {marked[n] for n in range(piece.start, piece.stop) if n in marked}:
                self.mark(device)
            done = piece.stop
        self.steps(scope, range(done, len(program.steps)), marked)
        self.emit(Op.RETURN, *self.items(scope, program.returns))
        self.tables.buffer_slots = {buffer: place.slot for buffer, place in scope.places.items()}

    def emit(self, operation: int, *fields: int) -> None:
        self.tables.code += operation | (len(fields) + 1) << 8, *fields

    # Sizes.

    def register(self, start: int = 0) -> int:
        self.tables.registers.append(start)
        return len(self.tables.registers) - 1

    def literal(self, number: int) -> int:
        if number not in self.literals:
            if not -(1 << 63) <= number < 1 << 63:
                raise InternalError(f"The size {number} does not fit in 64 bits.")
            self.literals[number] = self.register(number)
        return self.literals[number]

    def apply(self, operation: int, a: int, b: int) -> int:
        if operation == Op.ADD and self.zero in (a, b):
            return a if b == self.zero else b
        if (operation, a, b) not in self.computed:
            self.computed[operation, a, b] = result = self.register()
            self.emit(operation, result, a, b)
        return self.computed[operation, a, b]

    def value(self, index: Index, values: dict[Expr, int]) -> int:
        """The register that holds an index, once the code so far has run."""
        if isinstance(index, int):
            return self.literal(index)
        if index in values:
            self.used.add(values[index])
            return values[index]
        if isinstance(index, Call):
            result = self.apply(_OPERATIONS[index.op], self.value(index.a, values), self.value(index.b, values))
        elif index.leaves == {index}:
            raise InternalError(f"The program uses {index} before it has a value.")
        else:
            result = self.zero
            for monomial, factor in ordered_terms(index):
                factors: list[Index] = [*monomial, *[factor] * (factor != 1 or not monomial)]
                term, *rest = (self.value(x, values) for x in factors)
                for other in rest:
                    term = self.apply(Op.MUL, term, other)
                result = self.apply(Op.ADD, result, term)
        values[index] = result
        return result

    def define(self, scope: _Scope, symbols: Sequence[Symbol]) -> list[int]:
        registers = [self.register() for _ in symbols]
        scope.values.update(zip(symbols, registers, strict=True))
        return registers

    # Memory.

    def slot(self) -> int:
        self.tables.slots += 1
        return self.tables.slots - 1

    def own(self, scope: _Scope, buffer: int, kind: Kind = Kind.WHOLE) -> int:
        scope.places[buffer] = _Place(self.slot(), self.zero, kind)
        scope.owned[buffer] = None
        return scope.places[buffer].slot

    def place(self, scope: _Scope, buffer: int) -> _Place:
        if within := scope.program.buffers[buffer].within:
            return _Place(self.place(scope, within[0]).slot, self.value(within[1], scope.values), Kind.VIEW)
        if buffer not in scope.places:
            raise InternalError(f"The program uses buffer {buffer} before it exists.")
        return scope.places[buffer]

    def device(self, device: str) -> int:
        if (number := 0 if self.all_on_gpu else device_number(device)) != CPU:
            self.tables.gpus.add(number)
        return number

    def layout(self, scope: _Scope, tensor: Buffer | View, device: str) -> int:
        extents = (self.value(index, scope.values) for index in (*tensor.shape, *tensor.strides))
        words = (DTYPES.index(tensor.dtype), tensor.dtype.size, self.device(device), len(tensor.shape), *extents)
        if words not in self.layouts:
            self.layouts[words] = len(self.tables.layouts)
            self.tables.layouts += words
        return self.layouts[words]

    def start(self, scope: _Scope, view: View) -> _Place:
        slot, offset, kind = self.place(scope, view.buffer)
        buffer = scope.program.buffers[view.buffer]
        if kind == Kind.WHOLE and view != View(view.buffer, buffer.dtype, buffer.shape, buffer.strides):
            kind = Kind.VIEW
        return _Place(slot, self.apply(Op.ADD, offset, self.value(view.offset * view.dtype.size, scope.values)), kind)

    def items(self, scope: _Scope, items: Sequence[View | Index | None]) -> list[int]:
        words: list[int] = []
        for item in items:
            if isinstance(item, View):
                slot, offset, kind = self.start(scope, item)
                words += kind, offset, slot, self.layout(scope, item, scope.program.buffers[item.buffer].device)
            elif item is None:
                words += Kind.NONE, 0, 0, 0
            else:
                words += Kind.INTEGER, self.value(item, scope.values), 0, 0
        return words

    # Steps.

    def constants(self, scope: _Scope) -> None:
        program, tables = scope.program, self.tables
        for number, data in program.constants.items():
            scope.places[number] = _Place(self.slot(), self.zero, Kind.WHOLE)
            tables.inputs += scope.places[number].slot, self.arguments + len(tables.constants), False
            tables.constants.append((program.buffers[number], data))
        if any(program.buffers[view.buffer].within for view in program.returns if isinstance(view, View)):
            raise InternalError("The program returns a part of its workspace.")
        scope.workspaces = {buffer.within[0] for buffer in program.buffers if buffer.within}

    def marks(self, program: Program) -> dict[int, int]:
        """The launches that the host must wait for, with their GPUs: the last that can fail before any value is
        exposed.
        """
        found: dict[int, int] = {}
        waited: set[int] = {CPU}
        for n, step in reversed(list(enumerate(program.steps if self.may_mark else ()))):
            if _shows_values(step):
                waited = {CPU}
            elif isinstance(step, ReadBack):
                waited.update(self.device(program.buffers[view.buffer].device) for view in step.views)
            elif isinstance(step, Launch) and (device := self.device(step.device)) not in waited:
                if any(x.on_gpu == "raises" for x in step.failures) and any(can_fail(x.kernel) for x in step.variants):
                    waited.add(found.setdefault(n, device))
        return found

    def mark(self, device: int) -> None:
        self.emit(Op.MARK, device)
        self.has_marked = True

    def steps(self, scope: _Scope, numbers: Iterable[int], marks: Mapping[int, int]) -> None:
        program, tables = scope.program, self.tables
        for n in numbers:
            match step := program.steps[n]:
                case Allocate(number):
                    layout = self.layout(scope, program.buffers[number], program.buffers[number].device)
                    self.emit(Op.ALLOCATE, self.own(scope, number), layout, number in scope.workspaces)
                case Release(number) if number in scope.owned:
                    del scope.owned[number]
                    self.emit(Op.RELEASE, scope.places[number].slot)
                case Launch():
                    self.launch(scope, step)
                    if n in marks:
                        self.mark(marks[n])
                case Invoke(Region() as region):
                    getattr(self, region.kind)(scope, step, region)
                case Invoke(Host() as host):
                    if self.has_marked and _shows_values(step):
                        self.emit(Op.SETTLE)
                    self.invoke(scope, step, host)
                case ReadBack(symbols, views):
                    items = [self.items(scope, [view]) for view in views]
                    pairs = zip(self.define(scope, symbols), items, strict=True)
                    self.emit(Op.READ, *(word for register, item in pairs for word in (register, *item)))
                case Require(condition, failure):
                    self.emit(Op.REQUIRE, self.value(condition, scope.values), len(tables.failures))
                    tables.failures.append(failure)

    def launch(self, scope: _Scope, step: Launch) -> None:
        elements = total(product(scope.program.buffers[number].shape) for number in step.buffers)
        brief = isinstance(elements, int) and elements <= _BRIEF_ELEMENTS
        site = len(self.tables.failures) + 1
        self.tables.failures += step.failures
        words = [word for variant in step.variants for word in self.variant(scope, step, variant)]
        bits = {min(code, 31) for code, failure in enumerate(step.failures) if failure.on_gpu == "traps"}
        traps = sum(1 << bit if bit < 31 else -(1 << 31) for bit in bits)  # as an int32
        self.emit(Op.LAUNCH, self.device(step.device), brief, site, traps, *words)

    def variant(self, scope: _Scope, step: Launch, variant: Variant) -> list[int]:
        kernel, tables = variant.kernel, self.tables
        if (kernel, step.device) not in self.kernels:
            scratch = total(ceildiv(block.size * block.dtype.size, 64) * 64 for block in kernel.scratch)
            self.kernels[kernel, step.device] = len(tables.kernels), can_fail(kernel), scratch
            tables.kernels.append((kernel, step.device))
        number, fails, scratch = self.kernels[kernel, step.device]
        if variant.likely:
            tables.likely.add(number)
        tables.gpu_can_fail |= fails and step.device != "cpu"
        tables.widest = max(tables.widest, len(kernel.arguments) + len(kernel.sizes))
        sizes = [self.value(size, scope.values) for size in variant.sizes]
        inner: dict[Expr, int] = dict(zip(kernel.sizes, sizes, strict=True))
        words = [number, self.value(kernel.task.extent, inner), self.value(scratch, inner), fails]
        words += len(variant.when), len(kernel.arguments), len(sizes)
        words += [self.value(condition, scope.values) for condition in variant.when]
        for argument in kernel.arguments:
            slot, offset, _ = self.place(scope, step.buffers[argument.slot])
            words += slot, offset, argument.aligned
        return words + sizes

    def invoke(self, scope: _Scope, step: Invoke, host: Host) -> None:
        items = self.items(scope, (*step.operands, *step.sizes))
        results = [-1 if buffer is None else self.own(scope, buffer) for buffer in step.results]
        counts = len(step.operands) + len(step.sizes), len(results), len(step.defines)
        self.emit(Op.INVOKE, len(self.tables.functions), *counts, *items, *results, *self.define(scope, step.defines))
        self.tables.functions.append(host)

    def piece(self, scope: _Scope, number: int, piece: Piece) -> None:
        """A replay skips the piece's steps, so later steps may not reuse registers computed inside it."""
        tables, size = self.tables, self.value(piece.size, scope.values)
        code, values, computed, first = tables.code, scope.values, dict(self.computed), tables.slots
        symbols: dict[Expr, int] = {index: at for index, at in values.items() if isinstance(index, Symbol)}
        tables.code, scope.values, self.used = [], dict(symbols), set()
        self.steps(scope, range(piece.start, piece.stop), {})
        self.emit(Op.RETURN)
        body, tables.code, scope.values, self.computed = tables.code, code, values, computed
        lists = (
            [self.literal(allowed) for allowed in piece.allowed],
            sorted(self.used.intersection(symbols.values())),
            *([scope.places[buffer].slot for buffer in buffers] for buffers in (piece.pinned, piece.movable)),
        )
        head = number, self.device(piece.device), size, *map(len, lists), first, tables.slots
        self.emit(Op.PIECE, *head, *(word for words in lists for word in words), *body)

    # Control flow.

    def jump(self, if_zero: int, target: int = 0) -> int:
        """Gives the position of the target, for one that isn't known yet."""
        self.emit(Op.JUMP, if_zero, target)
        return len(self.tables.code) - 1

    def land(self, jump: int) -> None:
        self.tables.code[jump] = len(self.tables.code)

    @contextmanager
    def body(self, outer: _Scope, step: Invoke, program: Program, starts: Sequence[_Place]) -> Iterator[_Scope]:
        """Encodes a body's steps, then whatever the caller does with its returns, then the release of what is left."""
        computed, values = dict(self.computed), dict(outer.values)  # a body may not run, so it leaves no values behind
        scope = _Scope(program)
        for binding in program.bindings:
            if binding.kind == "value":
                index = step.sizes[binding.argument - len(step.operands)]
            else:
                view = step.operands[binding.argument]
                index = (view.shape if binding.kind == "size" else view.strides)[binding.dim]
            scope.values[binding.symbol] = self.value(index, values)
        for argument, buffer in program.inputs.items():
            scope.places[buffer] = starts[argument]._replace(kind=Kind.VIEW)
        self.constants(scope)
        self.steps(scope, range(len(program.steps)), self.marks(program))
        yield scope
        for buffer in scope.owned:
            self.emit(Op.RELEASE, scope.places[buffer].slot)
        self.computed = computed

    def hand_over(self, scope: _Scope, slots: Sequence[int | None], registers: Sequence[int] = ()) -> None:
        returns = scope.program.returns
        for slot, view in zip(slots, returns[: len(slots)], strict=True):
            if slot is None:
                continue
            if not isinstance(view, View) or view.offset != 0 or view.buffer not in scope.owned:
                raise InternalError("A branch or a loop returns a tensor that is not its own.")
            del scope.owned[view.buffer]
            self.emit(Op.MOVE, slot, scope.places[view.buffer].slot)
        for register, index in zip(registers, returns[len(slots) :], strict=True):
            self.emit(Op.ADD, register, self.integer(scope, index), self.zero)

    def integer(self, scope: _Scope, index: View | Index | None) -> int:
        if index is None or isinstance(index, View):
            raise InternalError("A branch or a loop returns a tensor where an integer belongs.")
        return self.value(index, scope.values)

    def checks(self, scope: _Scope, step: Invoke, region: Region) -> None:
        starts = [self.start(scope, view) for view in step.operands]
        with self.body(scope, step, region.bodies[0], starts):
            pass

    def branch(self, scope: _Scope, step: Invoke, region: Region) -> None:
        starts = [self.start(scope, view) for view in step.operands]
        slots = [None if buffer is None else self.own(scope, buffer, Kind.VIEW) for buffer in step.results]
        registers = self.define(scope, step.defines)
        otherwise = self.jump(self.value(step.sizes[0], scope.values))
        with self.body(scope, step, region.bodies[0], starts) as body:
            self.hand_over(body, slots, registers)
        end = self.jump(self.zero)
        self.land(otherwise)
        with self.body(scope, step, region.bodies[1], starts) as body:
            self.hand_over(body, slots, registers)
        self.land(end)

    def loop(self, scope: _Scope, step: Invoke, region: Region) -> None:
        starts = [self.start(scope, view) for view in step.operands]
        slots = [self.slot() if buffer is None else self.own(scope, buffer, Kind.VIEW) for buffer in step.results]
        # The results start as copies, since the loop may run zero times.
        for n, (slot, buffer) in enumerate(zip(slots, step.results, strict=True)):
            view = step.operands[n]
            if buffer is not None and not same_strides(view.shape, view.strides, scope.program.buffers[buffer].strides):
                raise InternalError("A loop's result doesn't have the strides of its operand.")
            item = self.items(scope, [view])
            self.emit(Op.ALLOCATE, slot, item[-1], False)
            self.emit(Op.COPY, slot, *item)
            starts[n] = _Place(slot, self.zero, Kind.VIEW)
        top = len(self.tables.code)
        with self.body(scope, step, region.bodies[0], starts) as body:
            again = self.integer(body, body.program.returns[0])
        end = self.jump(again)
        with self.body(scope, step, region.bodies[1], starts) as body:
            self.hand_over(body, slots)
        self.jump(self.zero, top)
        self.land(end)
        for slot, buffer in zip(slots, step.results, strict=True):
            if buffer is None:
                self.emit(Op.RELEASE, slot)
