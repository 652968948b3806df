"""The Kernel interpreter.

Many tasks run in step: a register is a tensor with one broadcast dimension for the task and one for each lane, and a
task that has left a loop or skips a branch is masked off.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.interpret.indices import Variables, counting
from castiron.interpret.memory import flat, fresh
from castiron.interpret.operations import (
    bits,
    compute,
    constant,
    fold,
    from_bits,
    running_fold,
    select,
    store,
    torch_dtype,
)
from castiron.interpret.races import Kind, Races
from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, leaves
from castiron.ir.kernel import Argument, Kernel, Mask, Memory, Register, Statement, Value
from castiron.ir.scalar import Const, identity
from castiron.ir.target import Target
from castiron.ir.text import show_statement
from castiron.ir.verify.kernel import written_arguments

Access = TypeVar("Access", ir.Read, ir.Write)
_BATCH = 1 << 22  # about how many elements a register or a scratch may hold for the tasks that run in step


def run_kernel(
    kernel: Kernel, buffers: Sequence[Tensor], sizes: Sequence[int], target: Target | None = None
) -> int | None:
    """Runs every task on the buffers, by slot, and gives the code of a Fail if there was one.

    Writes that collide mean different things on a CPU and on a GPU. With a `target`, its rules are enforced too.
    """
    run = _Run(kernel, buffers, sizes, target)
    tasks = run.variables(kernel.task.extent)
    tiles = (s.result.lanes for s in ir.statements(kernel.body) if isinstance(s, ir.Compute | ir.Read | ir.Dot))
    sizes = [math.prod(run.variables(lane.extent) for lane in lanes) for lanes in set(tiles)]
    widest = max([1, *run.extents, *sizes, *(run.variables(scratch.size) for scratch in kernel.scratch)])
    step = max(_BATCH // widest, 1)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for first in range(0, tasks, step):
            run.tasks(first, min(first + step, tasks))
    if tasks > 1 and (race := run.races.find()):
        raise InternalError(f"kernel {kernel.name}: tasks race: {race}")
    return run.code


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a & b


def _somewhere(flags: Tensor, live: Tensor | None) -> bool:
    return bool(flags.any()) and (live is None or bool((flags & live).any()))


class _Run:
    """Throughout, a mask of None stands for one that is true everywhere."""

    def __init__(self, kernel: Kernel, buffers: Sequence[Tensor], sizes: Sequence[int], target: Target | None) -> None:
        self.kernel, self.target = kernel, target
        self.variables = Variables()
        self.variables.define(kernel.sizes, sizes)
        self.variables.check_ranges(kernel.sizes)
        self.extents = self.variables.ints(lane.extent for lane in kernel.lanes)
        self.rank = 1 + len(kernel.lanes)
        for dim, lane in enumerate(kernel.lanes, 1):
            self.variables.values[lane] = counting(0, self.extents[dim - 1], dim, self.rank)
        arguments = {argument: flat(buffers[argument.slot], argument.dtype) for argument in kernel.arguments}
        for argument, tensor in arguments.items():
            if argument.aligned and tensor.data_ptr() % 16:
                raise InternalError(f"kernel {kernel.name}: {argument} must be aligned, and isn't")
        self.races = Races(arguments, written_arguments(kernel))
        self.memory: dict[Memory, Tensor] = dict(arguments.items())
        self.registers: dict[Register, Tensor] = {}
        self.choices: dict[Memory, tuple[Sequence[Argument], Tensor]] = {}
        self.from_data: set[Var] = set()
        self.lanes_of: dict[Var, set[Var]] = {lane: {lane} for lane in kernel.lanes}
        self.code: int | None = None
        self.limits: dict[Var, Tensor] = {}  # where each lane that has a Limit is within it

    def tasks(self, first: int, stop: int) -> None:
        self.task = self.variables.values[self.kernel.task] = counting(first, stop, 0, self.rank)
        self.place = self.task - first
        for scratch in self.kernel.scratch:
            self.memory[scratch] = fresh(scratch.dtype, [(stop - first) * self.variables(scratch.size)])
        self._block(self.kernel.body, None)

    def _block(self, body: Sequence[Statement], active: Tensor | None) -> None:
        outer = dict(self.limits)
        for statement in body:
            self.current = statement
            self._statement(statement, self._limited(statement, active) if self.limits else active)
        self.limits = outer

    def _limited(self, s: Statement, active: Tensor | None) -> Tensor | None:
        """Where a statement that touches memory or a variable acts."""
        lanes: set[Var] = set()
        if isinstance(s, ir.Read | ir.Write | ir.Fail):
            lanes = self._lanes(getattr(s, "offset", 0), *s.mask.bounds).union(s.mask.flag.lanes if s.mask.flag else ())
        elif isinstance(s, ir.Bind | ir.Assign):
            changed = s.value if isinstance(s, ir.Bind) else s.register
            lanes = set(changed.lanes) if isinstance(changed, Register) else self._lanes(changed)
        return functools.reduce(_both, (self.limits.get(lane) for lane in lanes), active)

    def _fault(self, problem: str) -> NoReturn:
        raise InternalError(f"kernel {self.kernel.name}: {problem}, in `{show_statement(self.current)}`")

    def _statement(self, s: Statement, active: Tensor | None) -> None:
        registers = self.registers
        match s:
            case ir.Compute():
                registers[s.result] = compute(s.op, [self._value(x) for x in s.operands], s.result.dtype)
            case ir.Read():
                parts = [self._read(*each) for each in self._resolved(s, self._mask(s.mask, active))]
                registers[s.result] = from_bits(sum(parts[1:], parts[0]), s.result.dtype)
            case ir.FetchAdd():
                self._fetch_add(s, self._mask(s.mask, active))
            case ir.Write():
                for each in self._resolved(s, self._mask(s.mask, active)):
                    self._write(*each)
            case ir.Choose():
                index = self.variables.tensor(s.index)
                if _somewhere((index < 0) | (index >= len(s.options)), active):
                    self._fault("there is no such option")
                self.choices[s.result] = s.options, index.clamp(0, len(s.options) - 1)
            case ir.Bind():
                self._bind(s, active)
            case ir.Number():
                registers[s.result] = self.variables.tensor(s.index).to(torch_dtype(s.result.dtype))
            case ir.Test():
                live = self._mask(s.mask, active)
                registers[s.result] = torch.tensor(True) if live is None else live
            case ir.Stage(value=None):
                registers[s.result] = fresh(s.result.dtype, [])
            case ir.Limit():
                place = self.variables.tensor(s.lane - s.start)
                self.limits[s.lane] = (place >= 0) & (place < self.variables.tensor(s.count))
            case ir.Declare():
                registers[s.result] = self._value(s.value)
            case ir.Assign():
                value = self._value(s.value)
                registers[s.register] = value if active is None else select(active, value, registers[s.register])
            case ir.Fold():
                combine = running_fold if s.running else fold
                registers[s.result] = combine(s.op, self._terms(s.value, s.lane, s.op), self._dim(s.lane))
            case ir.Transpose():
                lane = s.results[0].lanes[0]
                rows = torch.broadcast_tensors(*(bits(self._along(x, lane)) for x in s.values))
                columns = torch.stack(rows, self._dim(lane) + 1).unbind(self._dim(lane))
                for result, column in zip(s.results, columns, strict=True):
                    registers[result] = from_bits(column, result.dtype)
            case ir.AmxDot():
                self._amx_dot(s, active)
            case ir.Deinterleave():
                dim, whole, count = self._dim(s.lane), self._along(s.value, s.lane), len(s.results)
                hands = whole.chunk(count, dim) if s.in_runs else whole.unflatten(dim, (-1, count)).unbind(dim + 1)
                for result, hand in zip(s.results, hands, strict=True):
                    registers[result] = hand.transpose(dim, self._dim(s.part))
            case ir.Dot():
                registers[s.result] = self._dot(s)
            case ir.For():
                self._loop(s, active)
            case ir.If():
                live = self._mask(s.mask, active)
                if live is None or live.any():
                    self._block(s.body, live)
            case ir.Fail():
                live = self._mask(s.mask, active)
                if self.code is None and (live is None or live.any()):
                    self.code = s.code
            case ir.Barrier() | ir.Prefetch():
                pass
            case _:
                raise InternalError(f"the interpreter doesn't know {type(s).__name__}")

    def _value(self, value: Value) -> Tensor:
        return self.registers[value] if isinstance(value, Register) else constant(value)

    def _dim(self, lane: Var) -> int:
        return 1 + self.kernel.lanes.index(lane)

    def _along(self, register: Register, lane: Var) -> Tensor:
        """The register at full length along a lane, whether or not it varies there."""
        return torch.broadcast_tensors(self.registers[register], self.variables(lane))[0]

    def _terms(self, register: Register, lane: Var, op: str) -> Tensor:
        """The same, but neutral to `op` outside the lane's Limit."""
        values = self._along(register, lane)
        if lane not in self.limits:
            return values
        neutral = identity(op, register.dtype.widened)
        assert isinstance(neutral, Const)
        return select(self.limits[lane], values, constant(neutral).to(values.dtype))

    def _mask(self, mask: Mask, active: Tensor | None) -> Tensor | None:
        live = _both(active, None if mask.flag is None else self.registers[mask.flag])
        narrow = live
        for bound in mask.bounds:
            value = self.variables.tensor(bound)
            live = _both(live, value >= 0)
            narrow = live if self.kernel.wide else _both(narrow, value.int() >= 0)
        if live is None or narrow is None:
            return None
        if narrow is not live and not live.equal(narrow):
            self._fault("a bound needs more than 32 bits, and the kernel isn't wide")
        return None if live.all() else live

    def _bind(self, s: ir.Bind, active: Tensor | None) -> None:
        if isinstance(s.value, Register) or not self.from_data.isdisjoint(leaves(s.value)):
            self.from_data.add(s.var)
        self.lanes_of[s.var] = set(s.value.lanes) if isinstance(s.value, Register) else self._lanes(s.value)
        value = self.registers[s.value].long() if isinstance(s.value, Register) else self.variables(s.value)
        self._assign(s.var, value, active)

    def _assign(self, var: Var, value: Any, active: Tensor | None) -> None:
        # An empty extent leaves no value that would do, so there the variable is 0 and its uses are masked off.
        outside = (value < 0) | ((value >= self.variables(var.extent)) & (value != 0))
        if outside is not False and _somewhere(torch.as_tensor(outside), active):
            self._fault(f"{var} leaves its extent of {self.variables(var.extent)}")
        self.variables.values[var] = value

    def _loop(self, s: ir.For, active: Tensor | None) -> None:
        start = self.variables(s.start)
        rounds = self.variables.tensor(s.stop) - start
        counts = rounds if active is None else rounds * active
        least = int(counts.min())
        for n in range(int(counts.max())):
            live = None if n < least else counts > n
            self.current = s
            self._assign(s.var, start + n, live)
            self._block(s.body, live)

    def _dot(self, s: ir.Dot) -> Tensor:
        dim, dtype = self._dim(s.lane), torch_dtype(s.result.dtype)
        left, right = (self._terms(x, s.lane, "add").transpose(dim, -1) for x in (s.left, s.right))
        if s.packed:
            left, right = (
                x.flatten().clone().view(torch_dtype(y)).view(*x.shape[:-1], -1)
                for x, y in zip((left, right), s.packed, strict=True)
            )
        total, adds = self._value(s.total), self._mask(s.accumulates, None)
        products = torch.einsum("...k,...k->...", left.to(dtype), right.to(dtype)).unsqueeze(-1).transpose(dim, -1)
        return products + (total if adds is None else select(adds, total, torch.zeros((), dtype=dtype)))

    def _amx_dot(self, s: ir.AmxDot, active: Tensor | None) -> None:
        def places(matrix: ir.Matrix, rows: Tensor, columns: Tensor) -> Tensor:
            within = rows[:, None] * matrix.pitch + columns
            if len(rows) and len(columns):
                self._offsets(matrix.memory, matrix.offset + int(within.max()), live)
            return of_task(self._offsets(matrix.memory, matrix.offset, live)) + within

        def of_task(values: Tensor) -> Tensor:
            return values.expand(self.task.shape).flatten()[task]

        sums, adds = self.memory[s.sums.memory], self._mask(s.adds, None)
        down, across = torch.arange(ir.AMX_ROWS), torch.arange(s.columns)
        part, wide = (torch.bfloat16, torch.float64) if sums.is_floating_point() else (torch.int8, torch.int64)
        for task in range(len(self.task)):
            live = self.place == task
            if _somewhere(live, active):
                size_k = int(of_task(self.variables.tensor(s.k)))
                words = torch.arange(max(size_k + -size_k % ir.AMX_K, 0))
                left = self.memory[s.left.memory][places(s.left, down, words)]
                right = self.memory[s.right.memory][places(s.right, words, across).T.contiguous()]
                total, at = left.view(part).to(wide) @ right.view(part).to(wide).T, places(s.sums, down, across)
                sums[at] = (total + sums[at] if _somewhere(live, adds) else total).to(sums.dtype)

    def _resolved(self, s: Access, live: Tensor | None) -> list[tuple[Access, Tensor | None]]:
        """An access to chosen memory as one access to each argument, by the tasks that chose it."""
        if s.memory not in self.choices:
            return [(s, live)]
        options, index = self.choices[s.memory]
        return [(replace(s, memory=options[n]), _both(live, index == n)) for n in index.unique().tolist()]

    def _offsets(self, memory: Memory, offset: Index, live: Tensor | None) -> Tensor:
        """Offsets into the memory, checked where they are live and 0 elsewhere."""
        offsets = self.variables.tensor(offset)
        size = self.variables(memory.size) if isinstance(memory, ir.Scratch) else len(self.memory[memory])
        if live is not None:
            offsets = offsets * live
        low, high = map(int, torch.aminmax(offsets))
        if low < 0 or high >= size:
            self._fault(f"offset {low if low < 0 else high} is outside the {size} elements of {memory}")
        if high >= 1 << 31 and not self.kernel.wide:
            self._fault(f"offset {high} needs more than 32 bits, and the kernel isn't wide")
        return offsets if isinstance(memory, Argument) else offsets + self.place * size

    def _live_points(self, live: Tensor | None, *tiles: Tensor) -> list[Tensor]:
        """The task and each tile at every live point, in order."""
        if live is None:
            return [tile.flatten() for tile in torch.broadcast_tensors(self.task, *tiles)]
        live, *whole = torch.broadcast_tensors(live, self.task, *tiles)
        return [tile[live] for tile in whole]

    def _read(self, s: ir.Read, live: Tensor | None) -> Tensor:
        """The bits that are read."""
        memory = bits(self.memory[s.memory])
        if live is not None and not live.any():
            return memory.new_zeros(())
        offsets = self._offsets(s.memory, s.offset, live)
        if isinstance(s.memory, Argument) and s.memory in self.races.watched:
            tasks, places = self._live_points(live, offsets)
            self.races.record(s.memory, "read", places, tasks, None)
        values = memory.take(offsets)
        return values if live is None else values * live

    def _write(self, s: ir.Write, live: Tensor | None) -> None:
        if live is not None and not live.any():
            return
        # A tile that happens to be uniform along a lane still writes once for each of the lane's values.
        lanes = map(
            self.variables, self._lanes(s.offset, *s.mask.bounds).union(s.mask.flag.lanes if s.mask.flag else ())
        )
        offsets = self._offsets(s.memory, s.offset, live)
        tasks, offsets, values, *_ = self._live_points(live, offsets, bits(self._value(s.value)), *lanes)
        is_simt = self.target is not None and self.target.is_simt
        scatters = not self.from_data.isdisjoint(leaves(s.offset))
        if is_simt and s.op and not s.atomic and len((offsets * (tasks.max() + 1) + tasks).unique()) < len(offsets):
            self._fault("lanes collide in a write that isn't atomic")
        if isinstance(s.memory, Argument):
            may_collide = s.atomic or (scatters and not s.op and (is_simt or self.target is None))
            kind: Kind = "shared" if may_collide else "update" if s.op else "store"
            self.races.record(s.memory, kind, offsets, tasks, values if kind == "store" else None)
        memory = self.memory[s.memory]
        store(memory, offsets, values.view(memory.dtype), s.op)

    def _fetch_add(self, s: ir.FetchAdd, live: Tensor | None) -> None:
        """The additions take effect in the order of tasks and lanes."""
        added = self._value(s.value) if live is None else self._value(s.value) * live
        tiles = self._offsets(s.memory, s.offset, live), added, self.task, *map(self.variables, s.result.lanes)
        offsets, added, *_ = torch.broadcast_tensors(*tiles)
        places, order = offsets.flatten().sort(stable=True)
        earlier = added.take(order).cumsum(0) - added.take(order)
        found = self.memory[s.memory][places] + earlier - earlier[torch.searchsorted(places, places)]
        self.registers[s.result] = found[order.argsort()].view(offsets.shape).to(added.dtype)
        self._write(s, live)

    def _lanes(self, *indices: Index) -> set[Var]:
        variables = (leaf for index in indices for leaf in leaves(index) if isinstance(leaf, Var))
        return {lane for var in variables for lane in self.lanes_of.get(var, ())}
