"""How each target lays out the tiles of flash attention, and brings its operands to the Dots."""

from collections.abc import Iterator
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, estimate, minimum, round_up
from castiron.ir.kernel import AMX_ROWS, MicroKernel, Value
from castiron.ir.target import Target
from castiron.kernels.attention.operands import Operands
from castiron.kernels.attention.tiles import covering, task_order
from castiron.kernels.writer import Writer


@dataclass(frozen=True)
class AttentionConfig:
    block_m: int  # query rows of a task
    block_n: int  # keys in a step
    warps: int = 0
    stages: int = 1
    # CPU: rows that go through a step together, across the SIMD lanes, so that their softmax needs no horizontal sum.
    # With 0, vectors run along keys and channels, which are read where they lie. That suits the few rows of decoding.
    sub_m: int = 0
    micro: int = 0  # CPU: the other side of a micro-kernel, in keys or channels; without `sub_m`, in vectors
    amx: bool = False


Visible = tuple[Value, Value | None, Value] | None  # a key's number, and the range of those that each row sees


def tail_lane(writer: Writer, lane: Var, steps: Index) -> Var:
    """For a last block that would be half empty, a narrower lane. Make it right after `lane`."""
    rest = steps % lane.extent
    return (
        writer.lane("t", covering(rest)) if isinstance(rest, int) and covering(rest) < estimate(lane.extent) else lane
    )


class Staging:
    """On a GPU every tile is in registers, and Triton pipelines the reads. Masks take care of the edges."""

    vector: Var | None = None
    peels = True  # steps that need no mask get a loop of their own

    def __init__(self, operands: Operands, config: AttentionConfig, target: Target) -> None:
        self.operands, self.node, self.writer, self.config = operands, operands.node, operands.writer, config
        self.counter = DType.I64 if operands.emitter.case.wide else DType.I32
        self.row_unit, self.key_unit = config.block_m, config.block_n  # so many are worked on, real or not
        self.target = target
        self._make_lanes(target)

    def _make_lanes(self, target: Target) -> None:
        lane, node = self.writer.lane, self.node
        self.row, self.key = lane("m", self.config.block_m), lane("n", self.config.block_n)
        self.tail = tail_lane(self.writer, self.key, node.length)
        self.along = [lane(f"d{n}", covering(size)) for n, size in enumerate(node.head_dims)]
        self.channel = lane("c", covering(node.width))

    def place(self, task: Var, count: Index) -> tuple[Index, Index]:
        """A task's place in the batch, and its rank among that place's `count` tiles."""
        return task_order(self.node, task, self.operands.batch, count, self.target)

    def begin(self, rows: Index) -> None:
        """So many rows are left from the task's first."""

    def begin_step(self, keys: Index) -> None:
        """So many keys are left from the step's first."""

    def end(self) -> None:
        """The results are about to be stored."""

    def operand(self, value: Value, *lanes: Var) -> Value:
        return value

    def row_tiles(self, first: Index, start: Value | None, stop: Value | None) -> Iterator[Visible]:
        """The rows of a step, some at a time. `first` is the step's first key."""
        start, stop = (None if end is None else self.writer.cast(end, self.counter) for end in (start, stop))
        yield None if stop is None else (self.writer.number(first + self.key, self.counter), start, stop)

    def micro_kernel(self, along: Var) -> MicroKernel | None:
        return None


class CpuStaging(Staging):
    """Each block of keys and values is packed once, for several tiles of rows. A tile skips the keys it can't see."""

    peels = False

    def _make_lanes(self, target: Target) -> None:
        lane, node, config = self.writer.lane, self.node, self.config
        width = self._width = target.vector_bytes // node.dtype.size
        self.row_unit, self.key_unit = config.sub_m or 1, AMX_ROWS if config.amx else 1
        unit = AMX_ROWS if config.amx else width
        first = None if config.sub_m else lane("m", config.block_m)
        self.key = lane("n", config.block_n)
        self.channel = lane("c", round_up(node.width, unit if config.sub_m else config.micro * width))
        self.along = [lane(f"d{n}", round_up(size, unit)) for n, size in enumerate(node.head_dims)]
        self.row, self.vector = first or lane("m", config.block_m), lane("lane", width)

    def place(self, task: Var, count: Index) -> tuple[Index, Index]:
        return task // count, task % count

    def begin(self, rows: Index) -> None:
        self._rows = minimum(self.config.block_m, rows)
        self.writer.limit(self.row, round_up(self._rows, self.row_unit))
        if not self.config.amx:  # which multiplies the zeros that pad them
            for lane, size in zip((self.channel, *self.along), (self.node.width, *self.node.head_dims), strict=True):
                self.writer.limit(lane, size)

    def begin_step(self, keys: Index) -> None:
        self.writer.limit(self.key, round_up(minimum(self.config.block_n, keys), self.key_unit))

    def end(self) -> None:
        self.writer.limit(self.row, self._rows)
        self.writer.limit(self.channel, self.node.width)

    def operand(self, value: Value, *lanes: Var) -> Value:
        value = value if self.config.amx else self.writer.cast(value, self.node.dtype)
        return self.writer.stage(value, *lanes) if self.config.sub_m or self.row in lanes else value

    def row_tiles(self, first: Index, start: Value | None, stop: Value | None) -> Iterator[Visible]:
        writer, operands, block, unit = self.writer, self.operands, self.config.block_n, self.key_unit
        height, number = self.config.sub_m or self.config.block_m, writer.number(self.key, DType.I32)

        def in_block(end: Value) -> Value:
            return writer.cast(writer.clamp(writer.compute("sub", end, writer.number(first)), block), DType.I32)

        with writer.steps("tile", self._rows, self.config.block_m, height) as row:
            writer.limit(self.row, height, row, height)
            if start is None or stop is None:
                yield None if stop is None else (number, None, in_block(stop))
                return
            start, stop = (writer.stage(in_block(end), self.row) for end in (start, stop))
            low, high = (operands.index(writer.fold(*x, self.row), block) for x in (("min", start), ("max", stop)))
            with writer.when(writer.mask([high - 1 - low])):
                writer.limit(self.key, round_up(high, unit) - low // unit * unit, low // unit * unit)
                yield number, start, stop

    def micro_kernel(self, along: Var) -> MicroKernel:
        config = self.config
        if config.sub_m:
            return MicroKernel(config.micro, config.sub_m, unroll=2, amx=config.amx)
        return MicroKernel(config.block_m, config.micro * (self._width if along == self.key else 1))
