"""Kernel -> a Python module with one Triton kernel, which stands alone."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import resources

from castiron.errors import InternalError
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var
from castiron.ir.matmul import TmaLoad, TmaStore
from castiron.ir.scalar import Const
from castiron.ir.target import Target
from castiron.targets.cuda import operations, packed
from castiron.targets.cuda.dependent_launch import pdl_prologue
from castiron.targets.cuda.indices import Indices, Lanes, expand, fits_int32, shape
from castiron.targets.cuda.neighbours import first_neighbours
from castiron.targets.cuda.peephole import peepholes
from castiron.targets.cuda.precision import exact_registers
from castiron.targets.cuda.repeated_loads import Repeats, repeating_reads

_EVICTION = {True: ', eviction_policy="evict_last"', False: ', eviction_policy="evict_first"', None: ""}
_ATOMIC_INTEGERS = (DType.I32, DType.I64, DType.U32, DType.U64)
_ATOMIC_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)


def parameter_types(kernel: ir.Kernel, target: Target) -> list[str]:
    """Triton's name for the type of each parameter of the printed kernel."""
    pointers = [operations.pointer_type(argument.dtype, target) for argument in kernel.arguments]
    return [*pointers, *["i64"] * len(kernel.sizes), *(("*i32", "i64") if ir.can_fail(kernel) else ())]


def most_stages(kernel: ir.Kernel) -> int:
    return max((loop.stages for loop in ir.statements(kernel.body) if isinstance(loop, ir.For)), default=1)


@functools.cache
def _prelude() -> dict[str, str]:
    text = resources.files(__package__).joinpath("prelude.py").read_text(encoding="utf-8")
    return {re.findall(r"def (\w+)", part)[0]: part.strip() for part in text.split("\n\n\n")[1:]}


def _helpers(text: str) -> list[str]:
    """The functions of the prelude that `text` needs. Each of them only calls earlier ones."""
    needed: list[str] = []
    words = set(re.findall(r"\b_\w+", text))
    for name, source in reversed(_prelude().items()):
        if name in words:
            needed.insert(0, source)
            words.update(re.findall(r"\b_\w+", source))
    return needed


def _lanes(value: ir.Value) -> Lanes:
    return value.lanes if isinstance(value, ir.Register) else ()


def _spread(text: str, own: Iterable[Var], lanes: Lanes) -> str:
    """A tile with every element present, from one that only broadcasts against `lanes`."""
    return text if set(own) == set(lanes) else f"tl.broadcast_to({text}, {shape(lanes)})"


class Printer:
    imports = "import triton\nimport triton.language as tl\nfrom triton.language.extra.cuda import libdevice"

    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.indices = Indices(kernel.lanes, kernel.wide)
        self.widen = ".to(tl.int64)" if kernel.wide else ""
        self.exact = exact_registers(kernel)
        self.peepholes = peepholes(kernel, self.exact)
        self.repeats = repeating_reads(kernel)
        self.pipelined = most_stages(kernel) > 1
        self.descriptors: dict[ir.Statement, str] = {}
        self.neighbours = first_neighbours(kernel)
        self.named: dict[str, str] = {}  # the variable that holds an expression
        self.lines: list[str] = []
        self.depth = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self.depth += 1
        names, named, length = dict(self.indices.names), dict(self.named), len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.indices.names, self.named = names, named
        self.depth -= 1

    def module(self, symbol: str) -> str:
        self.function(symbol)
        text = "\n".join(self.lines)
        return "\n\n\n".join([self.imports, *_helpers(text), text]) + "\n"

    def function(self, symbol: str) -> None:
        kernel = self.kernel
        with self.entry(symbol, f"@triton.jit  # {kernel.task.extent} blocks of {kernel.warps} warps"):
            for lane in kernel.lanes:
                self.line(f"{self.indices.define(lane, (lane,))} = tl.arange(0, {lane.extent}){self.widen}")
            self.make_tma_descriptors()
            self.statements(kernel.body)

    @contextmanager
    def entry(self, symbol: str, decorator: str) -> Iterator[None]:
        """The kernel's function, once its sizes and its block index have names."""
        kernel, indices = self.kernel, self.indices
        sizes = [indices.define(s) if kernel.wide else indices.fresh(f"{s.name}_long") for s in kernel.sizes]
        parameters = [*map(repr, kernel.arguments), *sizes, *(("status", "site") if ir.can_fail(kernel) else ())]
        self.line(decorator)
        with self.block(f"def {symbol}({', '.join(parameters)}):"):
            if not kernel.wide:
                for size, long in zip(kernel.sizes, sizes, strict=True):
                    self.line(f"{indices.define(size, long=long)} = {long}.to(tl.int32)")
            self.line(f"{indices.define(kernel.task)} = tl.program_id(0){self.widen}")
            for line in pdl_prologue(kernel, self.target, indices):
                self.line(line)
            yield

    def make_tma_descriptors(self) -> None:
        """A descriptor is costly to make, so each is made once, before any loop."""
        for access in ir.statements(self.kernel.body):
            if isinstance(access, TmaLoad | TmaStore):
                self.descriptors[access] = name = self.indices.fresh(f"{access.memory}_tiles")
                self.line(f"{name} = tl.make_tensor_descriptor({self.descriptor_arguments(access)})")

    def descriptor_arguments(self, access: TmaLoad | TmaStore) -> str:
        base, *lists = access.descriptor.layout
        return ", ".join([self.address(access.memory, base, ()), *map(self.listed, lists)])

    def listed(self, indices: Iterable[Index]) -> str:
        return f"[{', '.join(map(self.indices.text, indices))}]"

    # Operands.

    def value(self, value: ir.Value, lanes: Lanes) -> str:
        if isinstance(value, Const):
            return operations.constant(value, self.target)
        return expand(repr(value), value.lanes, lanes)

    def whole(self, value: ir.Value, lanes: Lanes) -> str:
        if isinstance(value, Const):
            return operations.constant(value, self.target, shape(lanes))
        return _spread(self.value(value, lanes), value.lanes, lanes)

    def mask_lanes(self, mask: ir.Mask, *offset: Index) -> Lanes:
        return self.indices.lanes_of(*mask.bounds, *offset, also=mask.flag.lanes if mask.flag else ())

    def mask(self, mask: ir.Mask, lanes: Lanes) -> str:
        parts = [self.indices.holds(bound, lanes) for bound in mask.bounds]
        return " & ".join([*parts, self.value(mask.flag, lanes)] if mask.flag else parts) or "tl.full([], 1, tl.int1)"

    def address(self, memory: ir.Memory, offset: Index, lanes: Lanes) -> str:
        if isinstance(memory, ir.Scratch):
            raise InternalError(f"kernel {self.kernel.name} has scratch memory, which only a CPU has")
        if offset == 0:
            return _spread(repr(memory), (), lanes)
        return _spread(f"{memory} + {self.indices.tile(offset, lanes)}", self.indices.lanes_of(offset), lanes)

    def once(self, hint: str, text: str) -> str:
        if text not in self.named:
            self.named[text] = self.indices.fresh(hint)
            self.line(f"{self.named[text]} = {text}")
        return self.named[text]

    def access(self, access: ir.Read | ir.Write, lanes: Lanes) -> tuple[str, str | None]:
        """Its address and its mask. Those of a stencil's accesses share their parts, which Triton compiles faster."""
        mask = self.mask(access.mask, lanes) if access.mask else None
        if (first := self.neighbours.get((access.memory, access.offset))) is None:
            return self.address(access.memory, access.offset, lanes), mask
        base, distance = self.once("at", self.address(access.memory, first, lanes)), access.offset - first
        mask = self.once("inside", mask) if mask and not access.mask.flag else mask  # a flag may be assigned again
        return base if distance == 0 else f"{base} + {distance}", mask

    # Statements.

    def statements(self, body: Iterable[ir.Statement]) -> None:
        for statement in body:
            self.statement(statement)

    def statement(self, statement: ir.Statement) -> None:
        match statement:
            case ir.Compute(result) if result in self.peepholes:
                self.line(f"{result} = {self.peepholes[result]}")
            case ir.Compute(result, _, operands):
                own = (lane for operand in operands for lane in _lanes(operand))
                self.line(f"{result} = {_spread(self.compute(statement), own, result.lanes)}")
            case ir.Number(result, index):
                text = self.indices.tile(index, result.lanes, self.indices.is_long(index) or not fits_int32(index))
                text += f".to({operations.type_name(result.dtype, self.target)})"
                self.line(f"{result} = {_spread(text, self.indices.lanes_of(index), result.lanes)}")
            case ir.Test(result, mask):
                self.line(f"{result} = {_spread(self.mask(mask, result.lanes), self.mask_lanes(mask), result.lanes)}")
            case ir.Bind(var, value):
                self.bind(var, value)
            case ir.Choose():
                self.choose(statement)
            case TmaLoad() | TmaStore():
                self.tma_copy(statement)
            case ir.Read() if statement in self.repeats:
                self.read_runs(statement, self.repeats[statement])
            case ir.Read(result, memory, _, _, reuse):
                address, guard = self.access(statement, result.lanes)
                self.line(f"{result} = {self.load(address, guard, memory.dtype, _EVICTION[reuse])}")
            case ir.Write():
                self.write(statement)
            case ir.Declare(result, value) | ir.Assign(result, value):
                self.line(f"{result} = {self.whole(value, result.lanes)}")
            case ir.Fold(result, _, value, lane, True) if lane.extent == 1:
                self.line(f"{result} = {value}")
            case ir.Fold(result, op, value, lane, running):
                axis = value.lanes.index(lane)
                self.line(f"{result} = {operations.fold(op, value.dtype, repr(value), axis, running, self.target)}")
            case ir.Deinterleave():
                for line in packed.deinterleave(statement):
                    self.line(line)
            case ir.Dot():
                self.dot(statement)
            case ir.For():
                self.loop(statement)
            case ir.If(mask, body):
                with self.block(f"if {self.mask(mask, ())}:"):
                    self.statements(body)
            case ir.Fail(code, mask):
                self.line(f"_fail(status, site, {code}, {self.mask(mask, self.mask_lanes(mask))})")
            case ir.Barrier():
                self.line("tl.debug_barrier()")
            case _:
                raise InternalError(f"kernel {self.kernel.name} has a {type(statement).__name__}, which a GPU lacks")

    def compute(self, statement: ir.Compute) -> str:
        result, op, operands = statement.result, statement.op, statement.operands
        texts = [self.value(operand, result.lanes) for operand in operands]
        dtype = operands[-1].dtype
        if op in ("cast", "bitcast"):
            return (operations.cast if op == "cast" else operations.bitcast)(texts[0], dtype, result.dtype, self.target)
        if op == "e2m1" and isinstance(number := operands[2], Const):
            return packed.e2m1(texts[0], texts[1], int(number.value))
        if any(isinstance(operand, ir.Register) for operand in operands[op == "select" :]):
            plain = [operations.literal(x, op) if isinstance(x, Const) else None for x in operands]
            texts = [short or text for short, text in zip(plain, texts, strict=True)]
        if op == "select":
            return f"tl.where({', '.join(texts)})"
        if op in ("shl", "shr") and isinstance(count := operands[1], Const) and 0 <= count.value < 8 * dtype.size:
            return f"{texts[0]} {'<<' if op == 'shl' else '>>'} {texts[1]}"
        return operations.operation(op, dtype, texts, approx=result not in self.exact)

    def choose(self, choose: ir.Choose) -> None:
        """A tree of selects on the bits of the index, which needs a comparison only for each bit."""
        texts = list(map(repr, choose.options))
        for bit in range((len(texts) - 1).bit_length()):
            odd = self.indices.fresh("odd")
            self.line(f"{odd} = ({self.indices.tile(choose.index)} & {1 << bit}) != 0")
            pairs = [f"tl.where({odd}, {b}, {a})" for a, b in zip(texts[::2], texts[1::2], strict=False)]
            texts = pairs + texts[2 * len(pairs) :]
        self.line(f"{choose.result} = {texts[0]}")

    def bind(self, var: Var, value: Index | ir.Register) -> None:
        indices = self.indices
        if isinstance(value, ir.Register):
            lanes, text = value.lanes, f"{value}.to({indices.type})"
        elif isinstance(value, int) or indices.is_long(value) != indices.wide:
            lanes = indices.lanes_of(value)
            text = f"{indices.tile(value, lanes)}.to({indices.type})"
        else:
            lanes = indices.lanes_of(value)
            text = indices.text(value, lanes)
        self.line(f"{indices.define(var, lanes)} = {text}")

    def loop(self, loop: ir.For) -> None:
        indices = self.indices
        limits = ", ".join(indices.text(limit) for limit in (loop.start, loop.stop))
        values = f"tl.range({limits}, num_stages={loop.stages})" if self.pipelined else f"range({limits})"
        if any(isinstance(statement, TmaStore) for statement in loop.body):
            values = f"tl.range({limits}, flatten=True)"  # the next tile's reads then start before this one is stored
        # Triton takes the counter's type from the limits, and a Python number is an int32.
        typed = indices.is_long(loop.start, loop.stop) == indices.wide and not (
            indices.wide and isinstance(loop.start, int) and isinstance(loop.stop, int)
        )
        outer = dict(indices.names)
        counter = indices.define(loop.var) if typed else indices.fresh(f"{loop.var.name}_count")
        with self.block(f"for {counter} in {values}:"):
            if not typed:
                self.line(f"{indices.define(loop.var)} = {counter}.to({indices.type})")
            self.statements(loop.body)
        indices.names = outer

    def dot(self, dot: ir.Dot) -> None:
        rows, columns = dot.result.lanes
        left, right = (dot.left, dot.right) if rows in dot.left.lanes else (dot.right, dot.left)
        texts = []
        for operand, lanes in ((left, (rows, dot.lane)), (right, (dot.lane, columns))):
            text = repr(operand)
            if operand.dtype in operations.FP8 and "fp8" not in self.target.features:
                text = operations.cast(text, operand.dtype, DType.F16, self.target)
            texts.append(text if operand.lanes == lanes else f"tl.trans({text})")
        texts.append(self.whole(dot.total, dot.result.lanes))
        if left.dtype in (DType.F32, DType.F64):
            texts.append(f'input_precision="{"ieee" if dot.exact or left.dtype is DType.F64 else "tf32"}"')
        if left.dtype in operations.FP8 and dot.exact and "wgmma" in self.target.features:
            texts.append(f"max_num_imprecise_acc={dot.lane.extent}")  # Hopper sums fp8 products in few bits
        if dot.result.dtype is not DType.F32:
            texts.append(f"out_dtype={operations.type_name(dot.result.dtype, self.target)}")
        self.line(f"{dot.result} = tl.dot({', '.join(texts)})")

    # Memory.

    def load(self, address: str, mask: str | None, dtype: DType, hint: str = "") -> str:
        zero = "0.0" if dtype.is_float else "0"
        text = f"tl.load({address}, {mask}, {zero}{hint})" if mask else f"tl.load({address}{hint})"
        return f"({text} != 0)" if dtype is DType.BOOL else text

    def read_runs(self, read: ir.Read, repeats: Repeats) -> None:
        indices, coarse, result = self.indices, repeats.coarse, read.result
        if coarse not in indices.names:
            place = indices.lanes.index(repeats.lane)
            indices.lanes = tuple(dict.fromkeys((*indices.lanes[:place], coarse, *indices.lanes[place:])))
            self.line(f"{indices.define(coarse, (coarse,))} = tl.arange(0, {coarse.extent}).to({indices.type})")
        lanes = tuple(coarse if lane == repeats.lane else lane for lane in result.lanes)
        mask = self.mask(ir.Mask(repeats.bounds), lanes) if repeats.bounds else None
        runs = indices.fresh(f"runs{result.number}")
        self.line(f"{runs} = {self.load(self.address(read.memory, repeats.offset, lanes), mask, result.dtype)}")
        place = lanes.index(coarse) + 1
        spread = (*lanes[:place], Var("", repeats.times), *lanes[place:])
        text = f"tl.reshape({_spread(expand(runs, lanes, spread), lanes, spread)}, {shape(result.lanes)})"
        if repeats.needs_mask:
            text = f"tl.where({self.mask(read.mask, result.lanes)}, {text}, {self.value(Const(0, result.dtype), ())})"
        self.line(f"{result} = {text}")

    def tma_copy(self, access: TmaLoad | TmaStore) -> None:
        outer, inner = access.descriptor.outer, access.descriptor.inner
        lanes = self.indices.lanes_of(outer.lane, inner.lane)
        turned = "" if lanes == (outer.lane, inner.lane) else ".T"
        name, at = self.descriptors[access], self.listed(access.descriptor.coordinates)
        if isinstance(access, TmaLoad):
            flat = f".reshape({shape((outer.lane, inner.lane))})" * (outer.first is not None)
            self.line(f"{access.result} = {name}.load({at}){flat}{turned}")
        else:
            self.line(f"{name}.store({at}, {self.whole(access.value, lanes)}{turned})")

    def write(self, write: ir.Write) -> None:
        dtype, op = write.memory.dtype, write.op
        lanes = self.mask_lanes(write.mask, write.offset)
        (address, mask), value = self.access(write, lanes), self.value(write.value, lanes)
        guard = f", {mask}" if mask else ""
        if op and write.atomic:
            if (dtype in _ATOMIC_INTEGERS and op != "mul") or (dtype in _ATOMIC_FLOATS and op == "add"):
                found = f"{write.result} = " if isinstance(write, ir.FetchAdd) else ""
                self.line(f'{found}tl.atomic_{op}({address}, {value}{guard}, sem="relaxed")')
            else:
                self.compare_and_swap(write, op, lanes)
            return
        if op:
            value = operations.combine(op, dtype, self.load(address, mask, dtype), value, self.target)
        if dtype is DType.BOOL:
            value += ".to(tl.uint8)"
        hint = ', cache_modifier=".cs"' if write.streaming else ""
        self.line(f"tl.store({address}, {value}{guard}{hint})")

    def compare_and_swap(self, write: ir.Write, op: str, lanes: Lanes) -> None:
        """An atomic write for which there is no instruction. Small elements are swapped in the word that holds them."""
        dtype, target = write.memory.dtype, self.target
        names = map(self.indices.fresh, ("pending", "byte", "word", "shift", "seen", "old", "change", "found"))
        pending, byte, word, shift, seen, old, change, found = names
        width = max(dtype.size, 4)
        word_type, bits = f"tl.uint{8 * width}", DType[f"U{8 * dtype.size}"]
        mask = _spread(self.mask(write.mask, lanes), self.mask_lanes(write.mask), lanes)
        self.line(f"{pending} = {mask}")
        # Triton's swap has no mask, so idle lanes swap the first word for itself.
        offset = self.indices.tile(write.offset, lanes)
        self.line(f"{byte} = ({write.memory} + tl.where({pending}, {offset}, 0)).to(tl.int64)")
        self.line(f"{word} = ({byte} & -{width}).to(tl.pointer_type({word_type}))")
        self.line(f"{shift} = (({byte} & {width - 1}) * 8).to({word_type})")
        self.line(f"{seen} = tl.full({shape(lanes)}, 0, {word_type})")
        with self.block(f"while tl.max({pending}.to(tl.int32)) > 0:" if lanes else f"while {pending}:"):
            self.line(f"{old} = ({seen} >> {shift}).to(tl.{bits.label})")
            before = operations.bitcast(old, bits, dtype, target)
            after = operations.combine(op, dtype, before, self.value(write.value, lanes), target)
            self.line(
                f"{change} = ({old} ^ {operations.bitcast(after, dtype, bits, target)}).to({word_type}) << {shift}"
            )
            wanted = f"tl.where({pending}, {seen} ^ {change}, {seen})"
            self.line(f'{found} = tl.atomic_cas({word}, {seen}, {wanted}, sem="relaxed")')
            self.line(f"{pending} = {pending} & ({found} != {seen})")
            self.line(f"{seen} = {found}")
