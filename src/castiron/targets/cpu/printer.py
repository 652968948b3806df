"""Prints a Kernel as C that includes no header. targets/binary.py says how the function is called."""

from collections.abc import Sequence

from castiron.errors import InternalError
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv
from castiron.ir.scalar import Const
from castiron.ir.target import Target
from castiron.targets.cpu import access, lanes
from castiron.targets.cpu.indices import Condition, Indices
from castiron.targets.cpu.peephole import without_redundant_selects
from castiron.targets.cpu.support import with_support
from castiron.targets.cpu.values import Code, Held, literal, memory_type

_PARAMETERS = (
    "void *const *arguments, const i64 *sizes, i64 begin, i64 end, char *scratch, volatile i32 *status, i32 site"
)


def print_kernel(kernel: ir.Kernel, target: Target, symbol: str) -> str:
    """A whole translation unit."""
    return with_support([print_function(kernel, target, symbol)])


def print_function(kernel: ir.Kernel, target: Target, symbol: str) -> str:
    """The function alone. `with_support` makes a translation unit of any number of them."""
    return "\n".join([f"void {symbol}({_PARAMETERS}) {{", *_Printer(kernel, target).lines(), "}\n"])


class _Printer:
    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        extents = [lane.extent for lane in kernel.lanes]
        if extents not in ([], *([count] for count in (1, 2, 4, 8, 16) if 4 * count <= target.vector_bytes)):
            raise InternalError(f"kernel {kernel.name} has lanes of {extents}, which {target.arch} can't hold")
        self.kernel = kernel
        self.code = Code(target.vector_bytes)
        self.indices = Indices(self.code, kernel.lanes[0] if kernel.lanes else None)
        self.places = {argument: number for number, argument in enumerate(kernel.arguments)}
        self.registers: dict[ir.Register, Held] = {}
        self.counters: dict[ir.Value, str] = {}  # int64 registers that are this expression plus the lane

    def lines(self) -> list[str]:
        kernel, code, indices = self.kernel, self.code, self.indices
        for argument, number in self.places.items():
            code.line(f"{memory_type(argument.dtype)} *{argument} = arguments[{number}];")
        for number, size in enumerate(kernel.sizes):
            code.line(f"i64 {indices.declare(size)} = sizes[{number}];")
        start: Index = 0
        for scratch in kernel.scratch:
            code.line(f"{memory_type(scratch.dtype)} *{scratch} = (void *)(scratch + {indices.text(start)});")
            start += ceildiv(scratch.size * scratch.dtype.size, 64) * 64
        task = indices.declare(kernel.task)
        has_tiles = any(isinstance(statement, ir.AmxDot) for statement in ir.statements(kernel.body))
        if has_tiles:
            code.line("start_tiles_i32x1();")
        self.block(f"for (i64 {task} = begin; {task} < end; {task}++)", without_redundant_selects(kernel.body))
        if has_tiles:
            code.line("stop_tiles_i32x1();")
        if any(isinstance(statement, ir.Write) and statement.streaming for statement in ir.statements(kernel.body)):
            code.line("fence_i32x1();")
        return code.lines

    def block(self, head: str, body: Sequence[ir.Statement]) -> None:
        self.code.line(head + " {")
        if any(isinstance(statement, ir.For) and statement.stages > 1 for statement in body):
            self.code.line("make_room_i32x1();")
        for statement in body:
            self.statement(statement)
        self.code.line("}")

    def value(self, value: ir.Value) -> Held:
        return literal(value) if isinstance(value, Const) else self.registers[value]

    def define(self, register: ir.Register, value: Held) -> None:
        value = self.code.spread(value, self.indices.lanes if register.lanes else 1)
        name = self.code.fresh(str(register)) if register in self.registers else str(register)
        self.registers[register] = self.code.let(value, name)
        self.counters.pop(register, None)

    def condition(self, mask: ir.Mask) -> Condition:
        return self.indices.condition(mask.bounds, self.value(mask.flag) if mask.flag else None)

    def test(self, mask: ir.Mask) -> Held:
        condition = self.condition(mask)
        uniform = Held(DType.BOOL, (f"(({condition.uniform or 1}) ? -1 : 0)",))
        if condition.by_lane and condition.uniform:
            return self.code.apply("and", condition.by_lane, uniform)
        return condition.by_lane or uniform

    def statement(self, statement: ir.Statement) -> None:
        code, indices = self.code, self.indices
        match statement:
            case ir.Compute(result):
                self.define(result, self.compute(statement))
            case ir.Number(result, index):
                self.define(result, indices.number(index, result.dtype))
                if result.dtype is DType.I64 and indices.step(index) == 1:
                    self.counters[result] = indices.text(indices.split(index)[0])
            case ir.Test(result, mask):
                self.define(result, self.test(mask))
            case ir.Bind(var, bound):
                indices.bind(var, self.value(bound) if isinstance(bound, ir.Register) else bound)
            case ir.Choose(chosen, options, index):
                places = ", ".join(str(self.places[option]) for option in options)
                code.line(f"static const int {chosen}_places[] = {{{places}}};")
                code.line(f"{memory_type(chosen.dtype)} *{chosen} = arguments[{chosen}_places[{indices.text(index)}]];")
            case ir.Read(result):
                self.define(result, access.read(indices, statement, self.condition(statement.mask)))
            case ir.Write():
                access.write(indices, statement, self.value(statement.value), self.condition(statement.mask))
            case ir.Prefetch(memory, offset, far):
                address = f"(void *)((u64){memory} + ({indices.text(offset)}) * sizeof *{memory})"
                code.line(f"__builtin_prefetch({address}, 0, {2 if far else 3});")
            case ir.Declare(result, value):
                self.define(result, self.value(value))
            case ir.Assign(register, value):
                held = self.registers[register]
                for name, part in zip(held.parts, code.spread(self.value(value), held.lanes).parts, strict=True):
                    code.line(f"{name} = {part};")
            case ir.Fold(result, op, folded, _, running):
                held = code.spread(self.value(folded), indices.lanes)
                self.define(result, (lanes.scan if running else lanes.fold)(code, op, held))
            case ir.Transpose(results, values):
                rows = [code.spread(self.value(row), indices.lanes) for row in values]
                for result, held in zip(results, lanes.transpose(code, rows), strict=True):
                    self.define(result, held)
            case ir.AmxDot(sums, left, right, size_k, columns, adds):
                matrices = (f"{x.memory} + {indices.text(x.offset)}, {x.pitch}" for x in (sums, left, right))
                arguments = ", ".join(
                    [*matrices, indices.text(size_k), str(columns), self.condition(adds).uniform or "1"]
                )
                code.line(f"multiply_tiles_{memory_type(sums.memory.dtype)}x16({arguments});")
            case ir.For(var, start, stop, body, stages):
                first, limit, name = indices.text(start), indices.text(stop), indices.declare(var)
                if stages > 1:
                    code.line(f"#pragma GCC unroll {stages}")
                self.block(f"for (i64 {name} = {first}; {name} < {limit}; {name}++)", body)
            case ir.If(mask, body):
                self.block(f"if ({self.condition(mask).uniform or 1})", body)
            case ir.Fail(number, mask):
                failed = self.test(mask)
                code.line(f"if (__builtin_expect(bits_{failed.type}({failed.text}), 0)) *status = site + {number};")
            case ir.Barrier():
                pass
            case _:
                raise InternalError(f"kernel {self.kernel.name}: a CPU has no {type(statement).__name__}")

    def compute(self, statement: ir.Compute) -> Held:
        op, operands = statement.op, statement.operands
        if op in ("max", "min") and isinstance(operands[0], Const):
            operands = operands[::-1]  # only the second is tested for NaN, which a constant makes free
        held = [self.value(operand) for operand in operands]
        if op in ("cast", "bitcast"):
            return (self.code.cast if op == "cast" else self.code.bitcast)(held[0], statement.result.dtype)
        if op in ("eq", "ne", "lt", "le"):
            # A position against a label or a length needs no 64-bit lanes.
            for side, count in ((0, held[0].lanes), (1, held[1].lanes)):
                if operands[side] in self.counters and held[1 - side].lanes == 1:
                    gap = f"gap_i64x1({held[1 - side].text}, {self.counters[operands[side]]})"
                    held[side], held[1 - side] = (
                        Held(DType.I32, (f"iota_i32x{count}()",), count),
                        Held(DType.I32, (gap,)),
                    )
                    break
        return self.code.apply(op, *held)
