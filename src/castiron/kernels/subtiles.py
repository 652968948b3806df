"""The epilogue of a warp-specialised matmul, which takes a tile in subtiles of columns and reads ahead for them."""

from collections.abc import Callable, Iterator, Sequence

from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, estimate
from castiron.ir.matmul import MatmulConfig
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Epilogue
from castiron.kernels.writer import mentions

_READ_AHEAD = 192  # bytes in each thread, of what the epilogue reads

# From a subtile's columns, counted from the tile's first, and its totals.
Epilogues = Callable[[Emitter, Index, Sequence[ir.Value]], Sequence[Epilogue]]


class Subtiles:
    def __init__(self, emitter: Emitter, columns: Var, config: MatmulConfig, target: Target) -> None:
        self._emitter, self._writer, self._columns = emitter, emitter.writer, columns
        threads, width = config.warps * target.warp_size, estimate(columns.extent)
        self.lane = self._writer.lane("j", min(config.subtile * threads // config.block_m, width // 2))
        self._each = estimate(self.lane.extent) * config.block_m // threads  # results in a thread
        self._count = width // estimate(self.lane.extent)

    def start(self, epilogues: Epilogues, totals: int) -> None:
        """Before a tile's K loop."""
        self._epilogues, self._zeros = epilogues, [self._writer.constant(0, DType.F32)] * totals
        each = sum(x.memory.dtype.size for x in self._reads(0) if len(x.result.lanes) > 1)
        self._ahead = max(_READ_AHEAD // (self._each * max(each, 2)), 1)
        for number in range(self._ahead):
            self._read_early(number)

    def finish(self, totals: Sequence[ir.Value]) -> Iterator[Sequence[Epilogue]]:
        """What to store for each subtile."""
        split = [self._writer.deinterleave(x, self._columns, self.lane, in_runs=True) for x in totals]
        for number, parts in enumerate(zip(*split, strict=True)):
            found = self._epilogues(self._emitter, number * self.lane.extent + self.lane, parts)
            self._read_early(number + self._ahead)
            yield found

    def _reads(self, number: int) -> list[ir.Read]:
        """Those of a subtile's epilogue whose addresses don't come from data."""
        trial = Emitter(self._emitter.shared, self._emitter.case)
        trial.writer = self._writer.fragment()
        self._epilogues(trial, number * self.lane.extent + self.lane, self._zeros)
        bound = {x.var for x in trial.writer.statements if isinstance(x, ir.Bind)}
        reads = (x for x in trial.writer.statements if isinstance(x, ir.Read) and not x.mask.flag)
        return [x for x in reads if bound.isdisjoint(mentions((x.offset, x.mask)))]

    def _read_early(self, number: int) -> None:
        """The epilogue then shares these reads, which have had time to arrive."""
        for read in self._reads(number) if number < self._count else ():
            self._writer.read(read.memory, read.offset, read.mask)
