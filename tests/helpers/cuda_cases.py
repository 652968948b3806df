"""Small kernels that between them use every statement, operation and dtype, with data to run them on."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from castiron.interpret.operations import torch_dtype
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Symbol, Var, ceildiv, evaluate, maximum, minimum
from castiron.ir.scalar import OPERATIONS, Const, result_dtype
from castiron.targets.binary import Binary

FP8 = (DType.F8E4M3, DType.F8E5M2)
COUNT = 4096
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 3.0, 88.5, -87.5, -100.0, 1e-40, 1e-20, 3e38, -3.4e38, 1e9]
EDGES += [float("inf"), float("-inf"), float("nan")]


@dataclass
class Case:
    """A kernel that is being written, and its buffers. `labels` names the outputs."""

    lanes: tuple[Var, ...] = (Var("x", 128),)
    task: Var = Var("task", COUNT // 128)
    sizes: dict[Symbol, int] = field(default_factory=dict)
    wide: bool = False
    buffers: list[torch.Tensor] = field(default_factory=list)
    arguments: list[ir.Argument] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)
    body: list[ir.Statement] = field(default_factory=list)
    numbers: itertools.count = field(default_factory=itertools.count)

    @property
    def kernel(self) -> ir.Kernel:
        arguments, sizes = tuple(self.arguments), tuple(self.sizes)
        return ir.Kernel("case", arguments, sizes, self.task, self.lanes, tuple(self.body), wide=self.wide)

    @property
    def at(self):
        return self.task * self.lanes[-1].extent + self.lanes[-1]

    def new(self, dtype, lanes=None):
        return ir.Register(next(self.numbers), dtype, self.lanes[-1:] if lanes is None else lanes)

    def add(self, statement):
        self.body.append(statement)
        return getattr(statement, "result", None)

    def buffer(self, dtype, data, label=None):
        if label:
            self.labels[len(self.buffers)] = label
        self.arguments.append(ir.Argument(len(self.buffers), dtype, aligned=True))
        self.buffers.append(data.to(torch_dtype(dtype), copy=True).contiguous())
        return self.arguments[-1]

    def read(self, dtype, data):
        return self.add(ir.Read(self.new(dtype), self.buffer(dtype, data), self.at))

    def compute(self, op, *operands, to=None):
        dtype = result_dtype(op, tuple(x.dtype for x in operands), to)
        lanes = tuple(lane for lane in self.lanes if any(lane in getattr(x, "lanes", ()) for x in operands))
        return self.add(ir.Compute(self.new(dtype, lanes), op, operands))

    def show(self, label, value):
        self.add(ir.Write(self.buffer(value.dtype, torch.zeros(COUNT), label), self.at, value))


def samples(dtype: DType, operand: int = 0) -> torch.Tensor:
    """Random values, after edge values in which operands 0 and 1 meet in every pair."""
    generator = torch.Generator().manual_seed(operand)
    if dtype.is_float:
        edges = torch.tensor(EDGES, dtype=torch.float64)
        values = torch.randn(COUNT, generator=generator, dtype=torch.float64) * torch.logspace(-3, 1.5, COUNT)
    else:
        top = min(dtype.highest, 2**63 - 1)
        edges = torch.tensor([0, 1, -1, 2, 7, 8, 31, 32, 63, 64, dtype.lowest, top])
        values = torch.randint(int(dtype.lowest), top + (top < 2), (COUNT,), generator=generator)
    pairs = edges.repeat(len(edges)) if operand else edges.repeat_interleave(len(edges))
    values[: len(pairs)] = pairs
    return values


def operations(dtype: DType) -> Case:
    case = Case()
    operands = [case.read(dtype, samples(dtype, n)) for n in range(3)]
    kind = "f" if dtype.is_float else "i" if dtype.is_integer else "b"
    constants = [0.1, -0.0, float("-inf")] if dtype.is_float else [3, dtype.lowest] if kind == "i" else [True]
    constants = [Const(torch.tensor(x, dtype=torch_dtype(dtype)).item(), dtype) for x in constants]
    for op, signature in OPERATIONS.items():
        if kind in signature.accepts and (op != "mulhi" or dtype is DType.I32):
            case.show(op, case.compute(op, *operands[: signature.arity]))
            if op in ("mul", "div", "max", "lt", "shr", "quotient"):
                for value in constants:
                    case.show(f"{op} {value.value}", case.compute(op, operands[0], value))
    return case


def approximate_operations() -> Case:
    case = Case()
    a, b = (case.read(DType.F32, samples(DType.F32, n).nan_to_num(9, 9, 9).clamp(-80, 80)) for n in range(2))
    for op, *operands in (("div", a, b), ("exp", a), ("exp2", a), ("sqrt", a), ("erf", a), ("tanh", a)):
        case.show(op, case.compute("cast", case.compute(op, *operands), to=DType.BF16))
    one, near = Const(1.0, DType.F32), case.read(DType.F32, torch.linspace(-2, 9, COUNT))
    divisor = case.compute("add", one, case.compute("exp", case.compute("neg", a)))
    chains = {"sigmoid": ("div", one, divisor), "silu": ("div", a, divisor)}
    for label, chain in (chains | {"1 + erf": ("add", one, case.compute("erf", near))}).items():
        case.show(label, case.compute("cast", case.compute(*chain), to=DType.BF16))
    return case


def conversions(source: DType) -> Case:
    """Floats that an integer can't hold are left out, since C doesn't say what becomes of them."""
    case = Case()
    data = torch.arange(COUNT).to(torch.uint8).view(torch_dtype(source)) if source in FP8 else samples(source)
    value = tame = case.read(source, data)
    if source.is_float:
        tame = case.read(source, data.float().nan_to_num(0, 0, 0).clamp(0, 100))
    # PyTorch 2.11 makes NaN of what e4m3 can't hold. Later versions saturate, as castiron does.
    small = case.read(source, data.to(torch_dtype(source)).double().clamp(-448, 448))
    for result in DType:
        operand = tame if result.is_integer else small if result is DType.F8E4M3 else value
        case.show(f"cast to {result}", case.compute("cast", operand, to=result))
        if result.size == source.size:
            case.show(f"bitcast to {result}", case.compute("bitcast", value, to=result))
    case.show("rounded", case.compute("cast", case.compute("cast", value, to=DType.BF16), to=DType.F32))
    flag = case.read(DType.BOOL, samples(DType.BOOL))
    case.show("select", case.compute("select", flag, value, tame))
    case.show("masked", case.add(ir.Read(case.new(source), case.arguments[0], case.at, ir.Mask(flag=flag))))
    return case


def updates(dtype: DType) -> Case:
    """Every combining write. The values are such that the order of colliding ones doesn't matter."""
    case = Case(task=Var("task", 2))
    slot = Var("slot", 101)
    case.add(ir.Bind(slot, case.read(DType.I64, torch.arange(256) * 7 % 101)))
    data = (torch.arange(256) % 3 + (dtype is not DType.BOOL)).double()
    if dtype.is_float:
        data[5], data[6] = float("nan"), -2
    value, mask = case.read(dtype, data), ir.Mask((250 - case.at,))
    for op in ("max", "min") if dtype is DType.BOOL else ("add", "mul", "max", "min"):
        start = torch.arange(256) % 3
        case.add(ir.Write(case.buffer(dtype, start, f"atomic {op}"), slot, value, mask, op, atomic=True))
        case.add(ir.Write(case.buffer(dtype, start, op), case.at, value, mask, op))
    one = Const(True if dtype is DType.BOOL else 2, dtype)
    case.add(ir.Write(case.buffer(dtype, torch.ones(4), "one lane"), 1, one, op="max", atomic=True))
    return case


def folds(dtype: DType) -> Case:
    y, x = Var("y", 4), Var("x", 64)
    case = Case((y, x), Var("task", 2))
    at = case.task * 256 + y * 64 + x
    data = torch.randint(-1, 2, (512,), generator=torch.Generator().manual_seed(0)).double()
    data[70] = float("nan") if dtype.is_float else 1
    tile = case.add(ir.Read(case.new(dtype, (y, x)), case.buffer(dtype, data.long() if dtype.is_integer else data), at))
    for op in ("max", "min") if dtype is DType.BOOL else ("add", "mul", "max", "min"):
        for lane, kept, running in ((x, (y,), False), (y, (x,), False), (x, (y, x), True)):
            result = case.add(ir.Fold(case.new(dtype, kept), op, tile, lane, running))
            case.add(ir.Write(case.buffer(dtype, torch.zeros(512), f"{op} along {lane} {running}"), at, result))
    if dtype.is_float:
        result = case.add(ir.Fold(case.new(dtype, (y, x)), "logaddexp", tile, x, True))
        case.add(ir.Write(case.buffer(dtype, torch.zeros(512), "logaddexp"), at, result))
    return case


def indices(wide: bool) -> Case:
    n, big, zero = Symbol("n", 1), Symbol("big"), Symbol("in", None)
    case = Case(sizes={n: 96, big: 2**40 + 3, zero: 0}, wide=wide)
    at, shifted = case.at, Var("shifted", COUNT + 5)
    case.add(ir.Bind(shifted, at + 5))
    expressions = [at // n, at % n, (at - 2048) // n, (at - 2048) % n, at // -n, at % -n, at // zero, at % zero]
    expressions += [at * big, shifted * 2**33, at * at * at, minimum(at, n), maximum(at - n, 7), 7, big // n]
    for index in expressions:
        lanes = case.lanes if not isinstance(index, int) and index.varies else ()
        case.show(str(index), case.add(ir.Number(case.new(DType.I64, lanes), index)))
    for bounds in [(at - n,), (n - at, at % 3 - 1), (case.task - 3,)]:
        case.show(str(bounds), case.add(ir.Test(case.new(DType.BOOL), ir.Mask(bounds))))
    return case


def control(wide: bool) -> Case:
    """Sums over a range that depends on the task, with a branch and a check."""
    n = Symbol("n", 1)
    x = Var("x", 128)
    case = Case((x,), Var("task", n), {n: 5}, wide)
    source, step = case.buffer(DType.F32, torch.arange(128 * 8) % 11), Var("step", n + 3)
    total = case.add(ir.Declare(case.new(DType.F32), Const(0.0, DType.F32)))
    value, added = case.new(DType.F32), case.new(DType.F32)
    branch = ir.If(ir.Mask((step % 2 - 1,)), (ir.Compute(added, "add", (total, value)), ir.Assign(total, added)))
    case.add(ir.For(step, case.task, case.task + 3, (ir.Read(value, source, step * 128 + x, reuse=True), branch)))
    case.add(ir.For(Var("step", 2), 0, 2, (ir.Barrier(), ir.If(ir.Mask((n - 9,)), ()))))
    case.add(ir.Fail(1, ir.Mask((case.at - 9999,))))
    case.add(ir.Fail(2, ir.Mask((case.at - 600,))))
    case.add(ir.Write(case.buffer(DType.F32, torch.zeros(640), "total"), case.at, total, streaming=True))
    return case


def packed() -> Case:
    """Reads that repeat along either lane, with masks that cut across and within the runs."""
    y, x = Var("y", 8), Var("x", 256)
    case = Case((y, x), Var("task", 2))
    at, data = case.task * 2048 + y * 256 + x, torch.arange(COUNT) % 251
    for dtype, offset, bounds in [
        (DType.U8, at // 2, (x % 2 - 1, 223 - x)),
        (DType.BF16, at // 32, (6 - y,)),
        (DType.I8, y // 4 * 256 + x, (200 - x,)),
    ]:
        value = case.add(ir.Read(case.new(dtype, (y, x)), case.buffer(dtype, data), offset, ir.Mask(bounds)))
        case.add(ir.Write(case.buffer(dtype, torch.zeros(COUNT), str(offset)), at, value))
    return case


def chosen(count: int = 32) -> Case:
    case = Case((Var("x", 512),), Var("task", count))
    source, (x,) = ir.Chosen(0, DType.F32), case.lanes
    case.add(ir.Choose(source, tuple(case.buffer(DType.F32, torch.rand(512)) for _ in range(count)), case.task))
    value = case.add(ir.Read(case.new(DType.F32), source, x))
    case.add(ir.Write(case.buffer(DType.F32, torch.zeros(512 * count), "joined"), case.at, value))
    return case


def product(dtype: DType, tile: int = 64, depth: int = 32, stages: int = 3) -> Case:
    m, n, k, length = Var("m", tile), Var("n", tile), Var("k", depth), Symbol("length", 1)
    case = Case((m, n, k), Var("task", 1), {length: 5})
    wide = DType.I32 if dtype is DType.I8 else dtype.widened
    data = [torch.randint(-3, 4, (tile, 80), generator=torch.Generator().manual_seed(seed)) for seed in range(2)]
    total = case.add(ir.Declare(case.new(wide, (m, n)), Const(0, wide)))
    step = Var("step", ceildiv(16 * length, depth))
    along = step * depth + k
    reads = [
        ir.Read(
            case.new(dtype, (i, k)), case.buffer(dtype, x), i * 16 * length + along, ir.Mask((16 * length - 1 - along,))
        )
        for i, x in zip((n, m), data, strict=True)
    ]
    dot = ir.Dot(case.new(wide, (m, n)), reads[0].result, reads[1].result, total, k)
    case.add(ir.For(step, 0, step.extent, (*reads, dot, ir.Assign(total, dot.result)), stages))
    case.add(ir.Write(case.buffer(wide, torch.zeros(tile * tile), "product"), m * tile + n, total))
    return case


def _each(build: Callable, values: Sequence) -> dict[str, Callable[[], Case]]:
    return {f"{build.__name__}-{value}": lambda value=value: build(value) for value in values}


ARITHMETIC = [dtype for dtype in DType if not dtype.storage_only]
CASES = {
    **_each(operations, ARITHMETIC),
    "approximate_operations": approximate_operations,
    "chosen": chosen,
    "packed": packed,
    **_each(conversions, list(DType)),
    **_each(updates, [*ARITHMETIC, DType.F16, DType.BF16]),
    **_each(folds, [DType.BOOL, DType.I8, DType.I64, DType.F32, DType.F64]),
    **_each(indices, [False, True]),
    **_each(control, [False, True]),
    **_each(product, [DType.F32, DType.F64, DType.F16, DType.BF16, DType.I8, *FP8]),
}


def launch(binary: Binary, kernel: ir.Kernel, buffers: Sequence[torch.Tensor], sizes: Sequence[int]) -> int | None:
    """Runs a cubin through the driver alone, and gives the code of a Fail if there was one."""
    driver = ctypes.CDLL("libcuda.so.1")
    status = torch.zeros(1, dtype=torch.int32, device="cuda")
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuModuleLoadData(ctypes.byref(module), binary.image) == 0
    assert driver.cuModuleGetFunction(ctypes.byref(function), module, binary.symbol.encode()) == 0
    assert driver.cuFuncSetAttribute(function, 8, binary.shared_bytes) == 0  # the most dynamic shared memory
    tasks = evaluate(kernel.task.extent, dict(zip(kernel.sizes, sizes, strict=True)))
    values = [*(buffers[argument.slot].data_ptr() for argument in kernel.arguments), *sizes]
    values += [status.data_ptr(), 100, 0, 0] if ir.can_fail(kernel) else [0, 0]
    cells = [ctypes.c_int64(value) for value in values]
    parameters = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
    grid = (tasks, 1, 1, binary.threads, 1, 1)
    assert driver.cuLaunchKernel(function, *grid, binary.shared_bytes, None, parameters, None) == 0
    return int(status) - 100 if status else None
