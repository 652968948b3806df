"""The rules of a Kernel."""

from collections.abc import Iterable
from dataclasses import dataclass

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Atom, Index, Var, leaves
from castiron.ir.kernel import Kernel, Mask, Memory, Register, Statement, Value
from castiron.ir.scalar import result_dtype
from castiron.ir.target import Target
from castiron.ir.text import show_statement
from castiron.ir.verify.rules import COMBINERS, inside, require, require_combiner, require_defined

Lanes = frozenset[Var]
_POWERS_OF_TWO = frozenset(1 << n for n in range(31))


def verify_kernel(kernel: Kernel, target: Target | None = None) -> None:
    """With a `target`, what is only for the other kind of machine is refused too."""
    with inside(lambda: f"kernel {kernel.name}"):
        require(kernel.name.isascii() and kernel.name.isidentifier(), "the name isn't a C identifier")
        require_defined([kernel.task.extent, *(scratch.size for scratch in kernel.scratch)], kernel.sizes)
        scope = _Scope(kernel, target, dict.fromkeys(kernel.sizes, Lanes()), {}, {*kernel.arguments, *kernel.scratch})
        scope.define_var(kernel.task, Lanes())
        for lane in kernel.lanes:
            is_fixed = isinstance(lane.extent, int) and lane.extent > 0
            require(is_fixed or kernel.vector is not None, f"lane {lane} needs a fixed extent")
            scope.define_var(lane, Lanes([lane]))
        if target and target.is_simt:
            require(not kernel.scratch, "scratch is only for CPUs")
            require(all(x.extent in _POWERS_OF_TWO for x in kernel.lanes), "a lane isn't a power of two")
        elif target:
            require(len(kernel.lanes) <= 1 or kernel.vector, "a lowered CPU kernel has at most one lane")
        scope.block(kernel.body)


def written_arguments(kernel: Kernel) -> set[ir.Argument]:
    body = list(ir.statements(kernel.body))
    written = {s.memory for s in body if isinstance(s, ir.Write)}
    written.update(*[s.options for s in body if isinstance(s, ir.Choose) and s.result in written])
    return {memory for memory in written if isinstance(memory, ir.Argument)}


@dataclass
class _Scope:
    kernel: Kernel
    target: Target | None
    variables: dict[Atom, Lanes]
    registers: dict[int, tuple[Register, bool]]  # by number, with whether Assign may change it
    memories: set[Memory]

    def inner(self) -> "_Scope":
        return _Scope(self.kernel, self.target, dict(self.variables), dict(self.registers), set(self.memories))

    def block(self, body: Iterable[Statement]) -> None:
        with inside(lambda: f"`{show_statement(statement)}`"):
            for statement in body:
                self.statement(statement)

    def define_var(self, var: Var, lanes: Lanes) -> None:
        require(all(var.name != str(other) for other in self.variables), f"the name {var} is taken")
        self.variables[var] = lanes

    def define(
        self, register: Register, dtype: DType, lanes: Lanes, exactly: bool = True, mutable: bool = False
    ) -> None:
        require(register.number not in self.registers, f"{register} is defined twice")
        require(register.dtype is dtype, f"the result should be {dtype}")
        in_order = tuple(
            lane for lane in self.kernel.lanes if lane in lanes or (not exactly and lane in register.lanes)
        )
        require(register.lanes == in_order, f"the result should have the lanes {list(in_order)}")
        self.registers[register.number] = register, mutable

    def indices(self, *indices: Index) -> Lanes:
        require_defined(indices, self.variables)
        return Lanes().union(*(self.variables[leaf] for index in indices for leaf in leaves(index)))

    def values(self, *values: Value) -> Lanes:
        registers = [value for value in values if isinstance(value, Register)]
        for register in registers:
            require(
                self.registers.get(register.number, [None])[0] == register, f"{register} isn't defined as it is used"
            )
        return Lanes(lane for register in registers for lane in register.lanes)

    def mask(self, mask: Mask) -> Lanes:
        if mask.flag is None:
            return self.indices(*mask.bounds)
        require(mask.flag.dtype is DType.BOOL, "a flag isn't bool")
        return self.indices(*mask.bounds) | self.values(mask.flag)

    def access(self, memory: Memory, offset: Index, mask: Mask) -> Lanes:
        require(memory in self.memories, f"the kernel has no such {memory}")
        return self.indices(offset) | self.mask(mask)

    def only_for_simd(self) -> None:
        require(self.target is None or not self.target.is_simt, "this is only for CPUs")

    def only_on_tiles(self) -> None:
        require(self.kernel.vector or not self.target or self.target.is_simt, "a CPU must lower this first")

    def statement(self, s: Statement) -> None:
        match s:
            case ir.Compute():
                lanes = self.values(*s.operands)
                dtype = result_dtype(s.op, tuple(operand.dtype for operand in s.operands), s.result.dtype)
                self.define(s.result, dtype, lanes, exactly=False)
            case ir.Number():
                require(s.result.dtype.is_integer, "the result isn't an integer")
                self.define(s.result, s.result.dtype, self.indices(s.index), exactly=False)
            case ir.Test():
                self.define(s.result, DType.BOOL, self.mask(s.mask), exactly=False)
            case ir.Bind():
                require(not isinstance(s.value, Register) or s.value.dtype.is_integer, "the value isn't an integer")
                self.define_var(s.var, self.values(s.value) if isinstance(s.value, Register) else self.indices(s.value))
            case ir.Read():
                self.define(s.result, s.memory.dtype, self.access(s.memory, s.offset, s.mask))
            case ir.Write():
                others = self.values(s.value) - self.access(s.memory, s.offset, s.mask)
                require(all(lane.extent == 1 for lane in others), "the value has other lanes")
                require(s.value.dtype is s.memory.dtype, f"{s.value.dtype} is written to {s.memory.dtype}")
                require_combiner(s.op, s.memory.dtype, (*COMBINERS, None))
                if isinstance(s, ir.FetchAdd):
                    self.define(s.result, s.memory.dtype, self.access(s.memory, s.offset, s.mask))
            case ir.Stage(value=None):
                self.define(s.result, s.result.dtype, Lanes(s.result.lanes), mutable=True)
            case ir.Limit():
                require(
                    self.kernel.vector and s.lane in self.kernel.lanes, "this is only for the tiles of a CPU kernel"
                )
                require(not self.indices(s.start, s.count, s.most), "a limit has lanes")
            case ir.Declare():
                self.define(s.result, s.value.dtype, self.values(s.value), exactly=False, mutable=True)
            case ir.Assign():
                require(self.values(s.value) <= self.values(s.register), "the value has other lanes")
                require(s.value.dtype is s.register.dtype, f"{s.value.dtype} is assigned to {s.register.dtype}")
                require(self.registers[s.register.number][1], f"{s.register} wasn't made by Declare")
            case ir.Fold():
                lanes = self.values(s.value)
                require(s.lane in lanes, f"{s.value} doesn't have that lane")
                require(not s.running or self.kernel.vector in (None, s.lane), "a CPU scans only along its SIMD lane")
                require(not s.value.dtype.storage_only, f"there is no arithmetic in {s.value.dtype}")
                require_combiner(s.op, s.value.dtype, (*COMBINERS, "logaddexp") if s.running else COMBINERS)
                self.define(s.result, s.value.dtype, lanes if s.running else lanes - {s.lane})
            case ir.Transpose():
                self.only_for_simd()
                vector = (self.kernel.vector,) if self.kernel.vector else self.kernel.lanes
                counts = [lane.extent for lane in vector]
                require([len(s.results)] == [len(s.values)] == counts, "it needs one register for each lane")
                self.values(*s.values)
                for result, value in zip(s.results, s.values, strict=True):
                    require(value.dtype is s.values[0].dtype, "the values differ in dtype")
                    self.define(result, value.dtype, Lanes(vector))
            case ir.AmxDot():
                require(self.target is None or "amx" in self.target.features, "this is only for a target with AMX")
                found = [self.access(x.memory, x.offset, s.adds) for x in (s.sums, s.left, s.right)]
                require(not any([*found, self.indices(s.k)]), "an index has lanes")
                require(s.columns in (ir.AMX_ROWS // 2, ir.AMX_ROWS), "tiles don't have that many columns")
                require(s.left.memory.dtype is s.right.memory.dtype is DType.I32, "the operands aren't words")
                require(s.sums.memory.dtype in (DType.F32, DType.I32), "the sums aren't float32 or int32")
            case ir.Deinterleave():
                self.only_on_tiles()
                lanes = self.values(s.value)
                require(s.lane in lanes and s.part not in lanes, "the value's lanes don't fit")
                require(s.lane.extent == s.part.extent * len(s.results), "the results don't add up to the value")
                for result in s.results:
                    self.define(result, s.value.dtype, lanes - {s.lane} | {s.part})
            case ir.Dot():
                self.only_on_tiles()
                left, right = self.values(s.left), self.values(s.right)
                require(left & right == {s.lane} and len(left) == len(right) == 2, "the operands' lanes don't fit")
                require(self.values(s.total) == left ^ right, "the total's lanes don't fit")
                require(not self.mask(s.accumulates), "the condition for accumulating has lanes")
                require(not s.packed or s.left.dtype is s.right.dtype is DType.I32, "packed operands aren't words")
                self.define(s.result, s.total.dtype, left ^ right)
            case ir.For():
                require(not self.indices(s.start, s.stop), "a limit has lanes")
                inner = self.inner()
                inner.define_var(s.var, Lanes())
                inner.block(s.body)
            case ir.If():
                require(not self.mask(s.mask), "the condition has lanes")
                self.inner().block(s.body)
            case ir.Choose():
                require(s.options and self.memories.issuperset(s.options), "an option isn't an argument")
                require(all(option.dtype is s.result.dtype for option in s.options), "the options differ in dtype")
                require(not self.indices(s.index), "the index has lanes")
                self.memories.add(s.result)
            case ir.Prefetch():
                self.only_for_simd()
                require(not self.access(s.memory, s.offset, Mask()) or self.kernel.vector, "the offset has lanes")
            case ir.Fail():
                self.mask(s.mask)
            case _:
                require(isinstance(s, ir.Barrier), "there is no such statement")
