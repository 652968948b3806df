"""Multi-tensor apply: one kernel that does a pointwise job on many sets of tensors, as an optimizer's step needs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, minimum
from castiron.ir.kernel import Argument, Choose, Chosen, Memory, Register
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time, work
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import Family, variations
from castiron.kernels.variants import Case, Shared
from castiron.schedule.flat import LENGTH
from castiron.schedule.jobs import Slot


@dataclass(frozen=True)
class MultiTensorConfig:
    lanes: int
    task_points: int  # a multiple of the lanes
    warps: int = 1


@dataclass(eq=False)
class MultiTensor(Family[MultiTensorConfig]):
    """Its job is flat, and is done once for each of the lengths."""

    name = "multi-tensor"
    lengths: Sequence[int]

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(replace(x, shape=(length,) * len(x.shape)) for length in self.lengths for x in self.job.slots)

    def default(self) -> MultiTensorConfig:
        """A GPU's thread takes two 16-byte loads of float32. The sizes of the tasks are guesses."""
        if not self.target.is_simt:
            return MultiTensorConfig(self.target.vector_bytes // 4, 16384)
        return MultiTensorConfig(
            lanes := min(1024, 1 << max(self.lengths).bit_length()), 4096, 4 if lanes >= 128 else 1
        )

    def configs(self) -> Iterable[MultiTensorConfig]:
        default = self.default()
        sizes = [{"task_points": default.task_points * n // 4} for n in (1, 2, 8, 16)]
        warps = [{"warps": n} for n in (2, 4, 8) if self.target.is_simt and n * self.target.warp_size <= default.lanes]
        return variations(default, sizes, warps)

    def cost(self, config: MultiTensorConfig) -> float:
        tasks, simt = sum(-(-n // config.task_points) for n in self.lengths), self.target.is_simt
        traffic = sum(self.lengths) * sum(slot.dtype.size for slot in self.job.slots if slot.shape)
        vectors = sum(self.lengths) / (self.target.warp_size if simt else config.lanes)
        finding = tasks * config.warps * len(self.slots)  # each task selects its tensors
        issued = vectors * work(member.node for member in self.job.members) + finding
        return kernel_time(self.target, tasks, traffic, issued, simt * config.task_points / config.lanes, config.warps)

    def launches(self, config: MultiTensorConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        wide, alignments = max(self.lengths) >= 1 << 30, (True, False)[not self.target.is_simt :]
        cases = (Case(likely=aligned == alignments[0], aligned=aligned, wide=wide) for aligned in alignments)
        yield (_kernel(_ChoosingEmitter(shared, case), self.lengths, config) for case in cases)


class _ChoosingEmitter(Emitter):
    def argument(self, slot: int) -> Memory:  # type: ignore[override]
        return Chosen(slot, self.job.slots[slot].dtype)


def _kernel(emitter: Emitter, lengths: Sequence[int], config: MultiTensorConfig) -> Variant:
    width, share = config.lanes, config.task_points
    firsts = list(accumulate((-(-length // share) for length in lengths), initial=0))
    job, writer, aligned = emitter.job, emitter.writer, emitter.case.aligned
    task, lane = Var("task", firsts[-1]), writer.lane("lane", width)

    def of_this_task(name: str, values: Sequence[int]) -> Index:
        """The value that belongs to the task's set of tensors."""
        value = writer.constant(values[0], DType.I64)
        for first, later in zip(firsts[1:], values[1:], strict=False):
            value = writer.where([task - first], writer.number(later), value)
        return writer.bind(name, max(values) + 1, value) if isinstance(value, Register) else values[0]

    which = of_this_task("which", range(len(lengths)))
    for slot, layout in enumerate(job.slots):
        options = (Argument(n * len(job.slots) + slot, layout.dtype, aligned) for n in range(len(lengths)))
        writer.append(Choose(Chosen(slot, layout.dtype), tuple(options), which))
    start = (task - of_this_task("first", firsts[:-1])) * share
    length = minimum(of_this_task("length", lengths) - start, share)
    (column,) = axes([LENGTH])
    assert isinstance(column, Var)

    def visit(at: Index, limits: tuple[Index, ...]) -> None:
        point = Point({column: start + at}, {column: limits})
        values = []
        for member in job.members:
            values.append(emitter.body(member.node, (column,), point))
            point.members[member.node] = values[-1]
        if job.in_place:
            writer.barrier()
        for member, slot, value in zip(job.members, job.stores, values, strict=True):
            if slot is not None:
                emitter.write(member, emitter.argument(slot), column, value, point)

    if max(lengths) >= width:
        with writer.loop("tile", 0, length // width, share // width) as tile:
            visit(tile * width + lane, ())
    if any(length % width for length in lengths):
        with writer.when(writer.mask([length % width - 1])):
            visit(length // width * width + lane, (length % width - 1 - lane,))
    return emitter.variant(task, warps=config.warps)
