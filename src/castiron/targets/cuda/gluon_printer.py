"""A warp-specialised matmul -> Gluon, the level of Triton that has shared memory, barriers and explicit layouts.

The kernel's body is printed twice: its loads for the producer, and the rest for the consumers. Each buffer of the ring
has a barrier that says it is full and one that says it is empty. A third kind hands the ring from consumer to consumer.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from castiron.ir import kernel as ir
from castiron.ir.index import Symbol, Var, estimate, is_size, leaves
from castiron.ir.matmul import SpecialisedLoop, TmaLoad
from castiron.ir.target import Target
from castiron.kernels.writer import mentions
from castiron.targets.cuda import operations
from castiron.targets.cuda.indices import Lanes, expand
from castiron.targets.cuda.printer import Printer

_CONSUMER_REGISTERS, _PRODUCER_REGISTERS = 232, 40  # for each thread; three warpgroups then take all that an SM has
_MMA_ROWS = 16  # for each warp


def _locating(everything: Sequence[ir.Statement]) -> set[ir.Statement]:
    """The statements that find where the tiles lie and how many steps they have. They are all on scalars."""
    needed: set[object] = set()
    found: set[ir.Statement] = set()
    for statement in reversed(everything):
        if isinstance(statement, TmaLoad):
            needed.update(*map(leaves, statement.descriptor.coordinates))
        elif isinstance(statement, ir.For | ir.If):
            needed.update(mentions(statement))
        elif (statement.var if isinstance(statement, ir.Bind) else getattr(statement, "result", None)) in needed:
            needed.update(mentions(statement))
            found.add(statement)
    return found


class GluonPrinter(Printer):
    imports = f"""{Printer.imports}
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

_copy_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared"""

    def __init__(self, kernel: ir.Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        self.repeats, self.pipelined = {}, False
        self._loop = next(x for x in kernel.body if isinstance(x, SpecialisedLoop))
        everything = list(ir.statements(kernel.body))
        self._loads = {x.result: x for x in everything if isinstance(x, TmaLoad)}
        self._splits = [x for x in everything if isinstance(x, ir.Deinterleave)]  # one for each half of a dual matmul
        self._totals = {x.value for x in self._splits}
        self._rows, self._columns = self._splits[0].results[0].lanes
        self._first = next(x for x in everything if isinstance(x, ir.Dot))
        self._locating = _locating(everything)
        self._early: set[ir.Register] = set()  # values that exist in the accumulator's layout too
        self._beside: ir.Register | None = None  # one of those, while an operation on it is printed in that layout

    def module(self, symbol: str) -> str:
        """Triton's other functions work in Gluon as they are."""
        return super().module(symbol).replace("tl.full(", "gl.full(")

    def function(self, symbol: str) -> None:
        kernel, loop = self.kernel, self._loop
        blocks = f"{kernel.task.extent} blocks of {loop.consumers} x {kernel.warps} warps and a producer"
        with self.entry(symbol, f"@gluon.jit  # {blocks}"):
            self._allocate()
            self.make_tma_descriptors()
            names = dict(self.indices.names)
            known = [x for atom, name in names.items() for x in (name.text, name.long)[: 1 + isinstance(atom, Symbol)]]
            ring = [*known, "_left", "_right", "_full", "_empty"]
            failing = ("status", "site") if ir.can_fail(kernel) else ()
            loading = ", ".join([*self.descriptors.values(), *map(repr, kernel.arguments), *ring])
            computing = ", ".join([*map(repr, kernel.arguments), *failing, *ring, "_turns"])
            roles = [f"(_consume, ({computing}, gl.constexpr({n})))" for n in range(loop.consumers)]
            others = loop.consumers - 1
            sizes = [kernel.warps] * others + [1], [_CONSUMER_REGISTERS] * others + [_PRODUCER_REGISTERS]
            self.line(f"gl.warp_specialize([{', '.join(roles)}, (_produce, ({loading}))], {sizes[0]}, {sizes[1]})")
        with self._role(f"_produce({loading})"):
            self.indices.names = dict(names)
            self.line("_count = 0")
            self._produce(kernel.body)
        with self._role(f"_consume({computing}, _consumer: gl.constexpr)"):
            self.indices.names = dict(names)
            self._name_layouts()
            self.statements(kernel.body)

    @contextmanager
    def _role(self, signature: str) -> Iterator[None]:
        self.lines += ["", "", "@gluon.jit"]
        with self.block(f"def {signature}:"):
            yield

    # Shared memory.

    def _buffer_shape(self, operand: ir.Register, side_by_side: int = 1) -> list[int]:
        descriptor = self._loads[operand].descriptor
        lanes = descriptor.outer.lane, descriptor.inner.lane
        return [estimate(lane.extent) * (1 if lane == self._first.lane else side_by_side) for lane in lanes]

    def _allocate(self) -> None:
        loop, first = self._loop, self._first
        dtype = operations.type_name(first.left.dtype, self.target)
        self.line(f"_swizzled: gl.constexpr = gl.NVMMASharedLayout(128, {8 * first.left.dtype.size})")
        for name, operand, count in (("_left", first.left, 1), ("_right", first.right, len(self._splits))):
            sizes = [loop.buffers, *self._buffer_shape(operand, count)]
            self.line(f"{name} = gl.allocate_shared_memory({dtype}, {sizes}, _swizzled)")
        for name, count in (("_full", loop.buffers), ("_empty", loop.buffers), ("_turns", loop.consumers)):
            self.line(f"{name} = gl.allocate_shared_memory(tl.int64, [{count}, 1], mbarrier.MBarrierLayout())")
            with self.block(f"for _n in gl.static_range({count}):"):
                self.line(f"mbarrier.init({name}.index(_n), count=1)")

    def make_tma_descriptors(self) -> None:
        for load in self._loads.values():
            self.descriptors[load] = name = self.indices.fresh(f"{load.memory}_tiles")
            layout = f"gl.NVMMASharedLayout(128, {8 * load.memory.dtype.size}, {len(load.descriptor.coordinates)})"
            self.line(f"{name} = tma.make_tensor_descriptor({self.descriptor_arguments(load)}, {layout})")

    def _steps(self, body: Iterable[ir.Statement]) -> Iterator[ir.Statement | list[ir.Dot]]:
        """The statements but for loads and accumulators, with the Dots of each step of K in a list."""
        kept = (
            x
            for x in body
            if not isinstance(x, TmaLoad)
            and not (isinstance(x, ir.Assign) and x.register in self._totals)
            and not (isinstance(x, ir.Declare) and x.result in self._totals)
        )
        for left, group in groupby(kept, lambda x: x.left if isinstance(x, ir.Dot) else None):
            run = list(group)
            yield from run if left is None else [[x for x in run if isinstance(x, ir.Dot)]]

    # The producer.

    def _produce(self, body: Iterable[ir.Statement]) -> None:
        indices = self.indices
        for item in self._steps(body):
            match item:
                case list(dots):
                    self._fill(dots)
                case _ if item in self._locating:
                    self.statement(item)
                case ir.For(var, start, stop, inner):
                    limits = f"{indices.text(start)}, {indices.text(stop)}"
                    with self.block(f"for {indices.define(var)} in range({limits}):"):
                        self._produce(inner)
                case ir.If(mask, inner):
                    with self.block(f"if {self.mask(mask, ())}:"):
                        self._produce(inner)

    def _fill(self, dots: list[ir.Dot]) -> None:
        buffers, first = self._loop.buffers, dots[0]
        slot, size = f"index(_count % {buffers})", first.left.dtype.size
        places = {first.left: f"_left.{slot}"}
        for n, dot in enumerate(dots):
            dim = self._loads[dot.right].descriptor.outer.lane == dot.lane
            width = self._buffer_shape(dot.right)[dim]
            places[dot.right] = f"_right.{slot}" + f".slice({n * width}, {width}, {dim:d})" * (len(dots) > 1)
        total = sum(size * rows * columns for rows, columns in map(self._buffer_shape, places))
        self.line(f"mbarrier.wait(_empty.{slot}, (_count // {buffers} + 1) & 1)")
        self.line(f"mbarrier.expect(_full.{slot}, {total})")
        for operand, place in places.items():
            load = self._loads[operand]
            at = self.listed(load.descriptor.coordinates)
            place += f".reshape({self.listed(load.descriptor.layout[-1])})" * (load.descriptor.outer.first is not None)
            self.line(f"_copy_tile({self.descriptors[load]}, {at}, _full.{slot}, {place})")
        self.line("_count += 1")

    # The consumers.

    def _name_layouts(self) -> None:
        """An epilogue has runs of 16 bytes in each thread, so that its loads and stores are coalesced."""
        warps, rows, columns = self.kernel.warps, self._rows, self._columns
        tiles = [x for x in ir.statements(self.kernel.body) if isinstance(x, ir.Read | ir.Write)]
        sizes = [x.memory.dtype.size for x in tiles if {rows, columns} <= leaves(x.offset)]
        run = 4 if max(sizes, default=2) > 2 else 8
        across = estimate(columns.extent) // run
        self.line(
            f"_tile: gl.constexpr = gl.BlockedLayout([1, {run}], [{32 // across}, {across}], [{warps}, 1], [1, 0])"
        )
        instruction = [_MMA_ROWS, self._width, 32 // self._first.left.dtype.size]
        self.line(f"_mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [{warps}, 1], {instruction})")
        for other, lane in enumerate((columns, rows)):
            name = self.indices.define(lane, (lane,))
            self.line(f"{name} = gl.arange(0, {lane.extent}, gl.SliceLayout({other}, _tile))")

    @property
    def _width(self) -> int:
        return estimate(self._splits[0].lane.extent) * len(self._splits)

    def loop(self, loop: ir.For) -> None:
        if loop is not self._loop:
            super().loop(loop)
            return
        indices, consumers, steps = self.indices, self._loop.consumers, self._loop.steps
        first = next(n for n, x in enumerate(loop.body) if any(isinstance(y, ir.Dot) for y in ir.statements([x])))
        turn, stop = indices.define(loop.var), indices.text(loop.stop)
        if is_size(steps):
            with self.block(f"for {turn} in range(_consumer, {stop}, {consumers}):"):
                self.line(f"_start = {turn} * {indices.tile(steps)}")
                self._take_turn(turn, loop.body[:first], loop.body[first:])
            return
        self.line("_start = 0")  # so each consumer counts the steps of every turn
        with self.block(f"for {turn} in range({stop}):"):
            self.statements(x for x in loop.body[:first] if x in self._locating)
            with self.block(f"if {turn} % {consumers} == _consumer:"):
                self._take_turn(turn, [x for x in loop.body[:first] if x not in self._locating], loop.body[first:])
            self.line(f"_start += {indices.tile(steps)}")

    def _take_turn(self, turn: str, before: Sequence[ir.Statement], rest: Sequence[ir.Statement]) -> None:
        """`rest` is the K loop and the epilogue."""
        consumers, dtype = self._loop.consumers, operations.type_name(self._first.result.dtype, self.target)
        self.line("_count = _start")
        self.line(f"_total = gl.zeros([{self._rows.extent}, {self._width}], {dtype}, _mma)")
        last = rest.index(self._splits[0])
        self.statements(before)
        if consumers > 1:
            self.line(f"mbarrier.wait(_turns.index(_consumer), ({turn} - 1) // {consumers} & 1, {turn} > 0)")
        self.statements(rest[:last])
        if consumers > 1:
            self.line(f"mbarrier.arrive(_turns.index((_consumer + 1) % {consumers}))")
        self._release(0)
        self.statements(rest[last:])

    def statements(self, body: Iterable[ir.Statement]) -> None:
        for item in self._steps(body):
            match item:
                case list(dots):
                    self._multiply(dots[0])
                case ir.Deinterleave():
                    self._split(item)
                case ir.Compute():
                    self._compute(item)
                case _:
                    self.statement(item)

    def _multiply(self, dot: ir.Dot) -> None:
        buffers = self._loop.buffers
        slot = f"index(_count % {buffers})"
        is_k_first = [self._loads[x].descriptor.outer.lane == dot.lane for x in (dot.left, dot.right)]
        left = f"_left.{slot}" + ".permute((1, 0))" * is_k_first[0]
        right = f"_right.{slot}" + ".permute((1, 0))" * (not is_k_first[1])
        self.line(f"mbarrier.wait(_full.{slot}, _count // {buffers} & 1)")
        self._release(1, f"hopper.warpgroup_mma({left}, {right}, _total, is_async=True)")
        self.line("_count += 1")

    def _release(self, running: int, total: str = "_total") -> None:
        """Waits until only so many MMAs are running, and gives back the buffer of the last step."""
        self.line(f"_total = hopper.warpgroup_mma_wait({running}, [{total}])")
        buffers = self._loop.buffers
        self.line(f"mbarrier.arrive(_empty.index((_count + {buffers - 1}) % {buffers}), pred=_count > _start)")

    def _split(self, split: ir.Deinterleave) -> None:
        if len(self._splits) == 1:
            self.line(f"{split.value} = _total")
        elif split is self._splits[0]:
            width = Var("width", self._width)
            both = ir.Register(0, split.value.dtype, (self._rows, width))
            self.line(f"{both} = _total")
            self.statement(ir.Deinterleave(tuple(x.value for x in self._splits), both, width, split.lane, True))
        self.statement(split)
        for result in split.results:
            self._convert(result, repr(result))

    def _convert(self, register: ir.Register, text: str) -> None:
        """Names a value in the accumulator's layout, and in the epilogue's. Triton drops whichever isn't used."""
        self.line(f"{register}_mma = {text}")
        self.line(f"{register} = gl.convert_layout({register}_mma, _tile)")
        self._early.add(register)

    def _compute(self, compute: ir.Compute) -> None:
        """A bias, a scale and the rounding come before the change of layout, which then moves half the bytes."""
        tiles = [x for x in compute.operands if isinstance(x, ir.Register) and len(x.lanes) > 1]
        is_early = bool(tiles) and self._early.issuperset(tiles)
        if is_early and compute.op in ("add", "mul", "cast") and all(x.dtype.size > 2 for x in tiles):
            self._beside = tiles[0]
            self._convert(compute.result, self.compute(compute))
            self._beside = None
        elif is_early:  # a peephole would go back to the wide value
            self.line(f"{compute.result} = {self.compute(compute)}")
        else:
            self.statement(compute)

    def value(self, value: ir.Value, lanes: Lanes) -> str:
        if self._beside is None or not isinstance(value, ir.Register) or not value.lanes:
            return super().value(value, lanes)
        if value in self._early:
            return f"{value}_mma"
        layout = f"gl.SliceLayout({1 - lanes.index(value.lanes[0])}, {self._beside}_mma.type.layout)"
        return expand(f"gl.convert_layout({value}, {layout})", value.lanes, lanes)
