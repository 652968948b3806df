"""A CountingSort on a GPU: each key takes the next free place of its bucket, by an atomic addition."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from castiron.ir.index import Index, Var, ceildiv, estimate
from castiron.ir.jagged import CountingSort
from castiron.ir.kernel import FetchAdd, Value
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.ir.scalar import Scalar
from castiron.kernels.costs import kernel_time
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import TemplateFamily
from castiron.kernels.loops import Limits, standing_at
from castiron.kernels.variants import Shared, gpu_cases

_WARPS = 4


@dataclass(frozen=True)
class CountingConfig:
    keys: int  # for each thread


class GpuCountingSort(TemplateFamily[CountingConfig, CountingSort]):
    name = "counting_sort"

    def configs(self) -> Iterable[CountingConfig]:
        return map(CountingConfig, (1, 2, 4))

    def cost(self, config: CountingConfig) -> float:
        target, keys = self.target, estimate(self.node.numel)
        traffic = 2 * keys * target.sector_bytes  # the counter and the place
        return target.launch_time + kernel_time(target, keys / self._tile(config), traffic, 0, 2, _WARPS)

    def _tile(self, config: CountingConfig) -> int:
        return config.keys * _WARPS * self.target.warp_size

    def launches(self, config: CountingConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        node, tile = self.node, self._tile(config)
        cases = gpu_cases(self.job, node.buckets)
        yield [_Launch(node, Emitter(shared, case), tile, 1).start_buckets() for case in cases]
        yield [_Launch(node, Emitter(shared, case), tile, 0).place_keys() for case in cases]


class _Launch:
    """It runs along one axis of the node's space."""

    def __init__(self, node: CountingSort, emitter: Emitter, tile: int, axis: int) -> None:
        self.node, self.emitter, self.writer, self.axis = node, emitter, emitter.writer, axes(node.space)[axis]
        self.task, self.lane = Var("task", ceildiv(node.space[axis], tile)), self.writer.lane("lane", tile)
        self.at: Index = self.task * tile + self.lane
        self.limits: Limits = (node.space[axis] - 1 - self.at,)
        self.free = emitter.temporary("free", node.dtype, node.buckets)

    def _value(self, scalar: Scalar) -> Value:
        point = standing_at(Point(), [self.axis], self.at, self.limits)
        return self.emitter.scalar(self.node, scalar, axes(self.node.space), point)

    def _below(self, name: str, extent: Index, value: Value) -> Index:
        """Lanes past the end hold anything, and so do the tensors that the tuner makes up."""
        writer, highest = self.writer, self.writer.number(extent - 1, value.dtype)
        within = writer.compute("min", writer.compute("max", value, writer.constant(0, value.dtype)), highest)
        return writer.variable(name, extent, writer.spread(within, self.lane))

    def start_buckets(self) -> Variant:
        self.writer.write(self.free, self.at, self._value(self.node.start), self.writer.mask(self.limits))
        return self.emitter.variant(self.task, "_starts", warps=_WARPS)

    def place_keys(self) -> Variant:
        node, writer, position = self.node, self.writer, axes(self.node.shape)
        bucket, place = (
            self._below("bucket", node.buckets, self._value(node.key)),
            writer.register(node.dtype, [self.lane]),
        )
        writer.append(
            FetchAdd(self.free, bucket, writer.constant(1, node.dtype), writer.mask(self.limits), result=place)
        )
        point = standing_at(Point(), position, self._below("place", node.numel, place), self.limits)
        self.emitter.finish(position, writer.number(self.at, node.dtype), point)
        return self.emitter.variant(self.task, warps=_WARPS)
