"""A Tally on a GPU: each key takes its rank from its bucket's counter, by an atomic addition."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate
from castiron.ir.jagged import Tally
from castiron.ir.kernel import FetchAdd, Mask, Register, Value
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import TemplateFamily
from castiron.kernels.loops import standing_at
from castiron.kernels.variants import Shared, gpu_cases

_WARPS = 4
_FREQUENT_KEYS = 4  # that a thread block counts itself; a guess


@dataclass(frozen=True)
class TallyConfig:
    keys: int  # for each thread


class GpuTally(TemplateFamily[TallyConfig, Tally]):
    name = "tally"

    def configs(self) -> Iterable[TallyConfig]:
        return map(TallyConfig, (2, 4, 8))

    def default(self) -> TallyConfig:
        """A guess. A larger tile shows more of the frequent keys, and makes fewer thread blocks."""
        return TallyConfig(4)

    def cost(self, config: TallyConfig) -> float:
        target, keys = self.target, estimate(self.node.items)
        counting = kernel_time(target, keys / self._tile(config), keys * target.sector_bytes, 0, 2, _WARPS)
        return 2 * target.launch_time + counting

    def _tile(self, config: TallyConfig) -> int:
        return config.keys * _WARPS * self.target.warp_size

    def launches(self, config: TallyConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        node, tile = self.node, self._tile(config)
        wanted = {member.node.ranks for member in self.job.members if isinstance(member.node, Tally)}
        cases = gpu_cases(self.job, node.items, node.buckets)
        yield [_Launch(node, Emitter(shared, case), tile, node.buckets).zero() for case in cases]
        yield [_Launch(node, Emitter(shared, case), tile, node.items).count(True in wanted) for case in cases]
        if False in wanted:
            yield [_Launch(node, Emitter(shared, case), tile, node.buckets).give_counts() for case in cases]


class _Launch:
    """It runs over the items or over the buckets, of which there are `length`."""

    def __init__(self, node: Tally, emitter: Emitter, tile: int, length: Index) -> None:
        self.node, self.emitter, self.writer, self.length = node, emitter, emitter.writer, length
        self.task, self.lane = Var("task", ceildiv(length, tile)), self.writer.lane("lane", tile)
        self.at = self.task * tile + self.lane
        self.exists = self.writer.mask([length - 1 - self.at])
        self.counters = emitter.temporary("counters", node.dtype, node.buckets)

    def zero(self) -> Variant:
        self.writer.write(self.counters, self.at, self._number(0), self.exists)
        return self.emitter.variant(self.task, "_zero", warps=_WARPS)

    def give_counts(self) -> Variant:
        self._finish(self.writer.read(self.counters, self.at, self.exists))
        return self.emitter.variant(self.task, "_counts", warps=_WARPS)

    def count(self, gives_ranks: bool) -> Variant:
        """Atomics on one address take turns, so a block adds to the counter of a frequent key just once.

        A key that equals the next is likely to be frequent. Where none does, that costs one reduction.
        """
        writer, lane, compute = self.writer, self.lane, self.writer.compute
        key, no = self._key(self.at), writer.constant(False, DType.BOOL)
        repeats = writer.where([self.length - 2 - self.at], compute("eq", key, self._key(self.at + 1)))
        pending, rank = writer.declare(writer.test(self.exists), [lane]), writer.declare(self._number(0), [lane])
        with writer.when(Mask(flag=self._any(repeats))), writer.loop("round", 0, _FREQUENT_KEYS):
            places = compute("select", compute("and", repeats, pending), self._number(lane), self._number(lane.extent))
            is_first = compute("eq", self._number(lane), writer.fold("min", places, lane))
            frequent = writer.fold("max", compute("select", is_first, key, writer.constant(0, key.dtype)), lane)
            same = compute("and", pending, compute("eq", key, frequent))
            ones = writer.cast(same, self.node.dtype)
            before = self._fetch_add(frequent, writer.fold("add", ones, lane), self._any(same))
            among = compute("sub", writer.fold("add", ones, lane, running=True), ones)
            writer.assign(rank, compute("select", same, compute("add", before, among), rank))
            writer.assign(pending, compute("select", same, no, pending))
        alone = self._fetch_add(key, self._number(1), pending)
        if gives_ranks:
            self._finish(compute("select", pending, alone, rank))
        return self.emitter.variant(self.task, warps=_WARPS)

    def _number(self, index: Index) -> Value:
        return self.writer.number(index, self.node.dtype)

    def _any(self, flags: Value) -> Register:
        return self.writer.fold("max", flags, self.lane)

    def _key(self, at: Index) -> Register:
        """Kept in range, since lanes past the end hold anything, and so do the tensors that the tuner makes up."""
        node, writer, position = self.node, self.writer, axes(self.node.space)
        point = standing_at(Point(), position[-1:], at, (self.length - 1 - at,))
        key = self.emitter.scalar(node, node.key, position, point)
        key = writer.compute("max", key, writer.constant(0, key.dtype))
        return writer.spread(writer.compute("min", key, writer.number(node.buckets - 1, key.dtype)), self.lane)

    def _fetch_add(self, key: Register, amount: Value, where: Register) -> Register:
        bucket, found = (
            self.writer.bind("bucket", self.node.buckets, key),
            self.writer.register(amount.dtype, key.lanes),
        )
        self.writer.append(FetchAdd(self.counters, bucket, amount, Mask(flag=where), result=found))
        return found

    def _finish(self, value: Value) -> None:
        position = axes([self.length])
        point = standing_at(Point(), position, self.at, (self.length - 1 - self.at,))
        self.emitter.finish(position, value, point, points=self.length)
