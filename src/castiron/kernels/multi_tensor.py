"""Multi-tensor apply: one kernel that does a generic job on many sets of tensors, each with sizes of its own.

It serves an optimizer's step, casts and permutations of weights, and the second steps of split reductions. A task finds
its set of tensors, and takes a few tiles along the first loop and one along each of the others.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby

from castiron.ir.dtype import DType
from castiron.ir.graph import Input
from castiron.ir.index import Index, Var, coefficient, estimate, interval, leaves, maximum, minimum, substitute
from castiron.ir.kernel import Argument, Choose, Chosen, Memory, Register
from castiron.ir.layout import Shape, axes, offset, span
from castiron.ir.program import Variant
from castiron.ir.scalar import Load, walk
from castiron.kernels.costs import kernel_time, work
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.family import Family, variations
from castiron.kernels.generic_job import Sizes, values_of
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.loops import tiles
from castiron.kernels.rows.gpu_variants import VECTOR
from castiron.kernels.rows.kernel import Accumulators, neutral
from castiron.kernels.variants import Case, Shared
from castiron.schedule.jobs import Slot
from castiron.schedule.members import Role

_MOST_PADDING = 1.125  # by which a larger tile may multiply the points that are masked off or not
_WAVES = 8  # of tasks on each processor, so that the last ones leave little of the GPU idle


@dataclass(frozen=True)
class MultiTensorConfig:
    tile: tuple[int, ...]  # along each loop
    turns: int  # tiles that a task takes, one after another
    warps: int = 1


@dataclass(eq=False)
class MultiTensor(Family[MultiTensorConfig]):
    """Its job is generic, and is done once for each of the sizes. On a CPU it has a single loop."""

    name = "multi-tensor"
    sizes: Sequence[Sizes]

    def __post_init__(self) -> None:
        self.space = max((member.node.space for member in self.job.members), key=len)
        self.kept = len(self.job.members[0].node.shape)  # any further loop is reduced
        self.extents = [_ints(self.space, sizes) for sizes in self.sizes]

    @cached_property
    def slots(self) -> tuple[Slot, ...]:
        distinct = {
            sizes: [Slot(x.dtype, _ints(x.shape, sizes), _ints(x.strides, sizes)) for x in self.job.slots]
            for sizes in set(self.sizes)
        }
        return tuple(slot for sizes in self.sizes for slot in distinct[sizes])

    @cached_property
    def _contiguous(self) -> list[int]:
        """The loops along which a whole tensor lies in memory, innermost first."""
        loops, job = axes(self.space), self.job
        loads = (x for member in job.members for x in walk(*member.node.scalars) if isinstance(x, Load))
        offsets = [load.indices[0] for load in loads if isinstance(load.node, Input)]
        offsets += [offset(loops[: self.kept], job.slots[slot].strides) for slot in job.stores if slot is not None]
        whole = [at for at in offsets if leaves(at).issuperset(loops)]
        found = (n for n, x in enumerate(loops) if isinstance(x, Var) and any(coefficient(at, x) == 1 for at in whole))
        return sorted(found, reverse=True)[:2]

    def _tile(self, points: int, side: int) -> tuple[int, ...]:
        """Up to `side` along the contiguous loops, so that accesses are coalesced, and then up to `points` in all."""
        longest = [power_of_two(max(each)) for each in zip(*self.extents, strict=True)]
        if len(longest) == 1:
            return (min(points, longest[0]),)
        tile = [min(side, most) if n in self._contiguous else 1 for n, most in enumerate(longest)]
        # A task takes the whole of a reduced loop, so it is that which decides how long the task takes.
        for n in (*range(self.kept, len(tile)), *range(self.kept)):
            limit = _MOST_PADDING * self._padded(tile)
            while math.prod(tile) < points and tile[n] < longest[n]:
                larger = [*tile[:n], 2 * tile[n], *tile[n + 1 :]]
                if n < self.kept and self._padded(larger) > limit:
                    break
                tile = larger
        return tuple(tile)

    def _padded(self, tile: Sequence[int]) -> int:
        return sum(math.prod(-(-n // t) * t for n, t in zip(each, tile, strict=True)) for each in self.extents)

    def tasks(self, config: MultiTensorConfig) -> list[int]:
        """For each set of tensors."""
        shares = (config.tile[0] * config.turns, *config.tile[1 : self.kept])
        return [math.prod(-(-n // share) for n, share in zip(each, shares, strict=False)) for each in self.extents]

    def default(self) -> MultiTensorConfig:
        """A GPU's thread has 32 to 64 bytes of float32 in flight. The sizes of the tasks are guesses."""
        if not self.target.is_simt:
            lanes = self.target.vector_bytes // 4
            return MultiTensorConfig((lanes,), 16384 // lanes)
        reduces, warp = self.kept < len(self.space), self.target.warp_size
        if reduces:
            tile, warps = self._tile(4096, warp), 8
        else:
            tile, warps = self._tile(1024 if self.kept == 1 else 2048, 2 * warp), 4
        config = MultiTensorConfig(tile, 1, max(min(warps, math.prod(tile) // warp), 1))
        # More turns share the cost of finding the tensors.
        while not reduces and config.turns < 8:
            longer = replace(config, turns=2 * config.turns)
            if not _WAVES * self.target.processors <= sum(self.tasks(longer)) < sum(self.tasks(config)):
                break
            config = longer
        return config

    def configs(self) -> Iterable[MultiTensorConfig]:
        default, warp = self.default(), self.target.warp_size
        turns = [{"turns": max(default.turns * n // 4, 1)} for n in (1, 2, 8, 16)]
        if not self.target.is_simt:
            return variations(default, turns)
        shapes = [{"tile": self._tile(points, side)} for points in (1024, 2048, 4096) for side in (warp, 2 * warp)]
        warps = [{"warps": n} for n in (2, 4, 8) if n * warp <= math.prod(default.tile)]
        return variations(default, turns, shapes, warps)

    def cost(self, config: MultiTensorConfig) -> float:
        tasks, simt, points = sum(self.tasks(config)), self.target.is_simt, self._padded(config.tile)
        traffic = sum(estimate(math.prod(slot.shape)) * slot.dtype.size for slot in self.slots)
        vectors = points / (self.target.warp_size if simt else config.tile[0])
        finding = tasks * config.warps * len(self.slots)  # each task selects its tensors
        issued = vectors * work(member.node for member in self.job.members) + finding
        trips = simt * points / math.prod(config.tile) / tasks
        held = simt * math.prod(config.tile) / (self.target.warp_size * config.warps)
        return kernel_time(self.target, tasks, traffic, issued, trips, config.warps, held)

    def launches(self, config: MultiTensorConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        spans = (estimate(span(slot.shape, slot.strides)) for slot in self.slots)
        largest = max(*spans, *map(max, self.sizes), *map(math.prod, self.extents))
        wide, alignments = largest >= 1 << 30, (True, False)[not self.target.is_simt :]
        cases = (Case(likely=aligned == alignments[0], aligned=aligned, wide=wide) for aligned in alignments)
        yield (_Kernel(self, config, _ChoosingEmitter(shared, case)).build() for case in cases)


def _ints(shape: Shape, sizes: Sizes) -> tuple[int, ...]:
    """The most that each can be."""
    values = values_of(sizes)
    return tuple(int(interval(substitute(size, values))[1]) for size in shape)


class _ChoosingEmitter(Emitter):
    def argument(self, slot: int) -> Memory:  # type: ignore[override]
        return Chosen(slot, self.job.slots[slot].dtype)


class _Kernel:
    def __init__(self, family: MultiTensor, config: MultiTensorConfig, emitter: Emitter) -> None:
        self._family, self._config, self._emitter = family, config, emitter
        self._job, self._writer = family.job, emitter.writer
        self._loops = [loop for loop in axes(family.space) if isinstance(loop, Var)]
        self._tasks = family.tasks(config)
        self._firsts = list(accumulate(self._tasks, initial=0))
        self._task = Var("task", self._firsts[-1])
        # Neighbours with equal sizes form a run, and the code that looks sizes up grows only with the runs.
        self._runs = [next(run)[0] for _, run in groupby(enumerate(family.sizes), lambda pair: pair[1])]
        order = (*range(family.kept, len(self._loops)), *range(family.kept))
        self._lanes = {n: self._writer.lane(f"lane{n}", config.tile[n]) if config.tile[n] > 1 else None for n in order}

    def _of_this_run(self, name: str, values: Sequence[int]) -> Index:
        """Of a value for each set of tensors, that of the first in the task's run.

        Their common factor stays outside, where the index algebra and Triton see that accesses are aligned.
        """
        if len({values[n] for n in self._runs}) == 1:
            return values[0]
        writer, factor = self._writer, math.gcd(*(values[n] for n in self._runs))
        dtype = DType.I64 if self._emitter.case.wide else DType.I32
        value = writer.constant(values[0] // factor, dtype)
        for before, n in zip(self._runs, self._runs[1:], strict=False):
            if values[n] != values[before]:
                value = writer.where([self._task - self._firsts[n]], writer.constant(values[n] // factor, dtype), value)
        assert isinstance(value, Register)
        return factor * writer.bind(name, max(values) // factor + 1, value)

    def _count(self, name: str, values: Sequence[int]) -> Index:
        """Likewise, for a divisor. Dividing is simpler where that is plainly above zero."""
        return maximum(self._of_this_run(name, values), 1)

    def _choose_tensors(self) -> Index:
        """Gives the task's number among those of its tensors."""
        writer, tasks, slots = self._writer, self._tasks, self._job.slots
        number = writer.variable("number", self._firsts[-1], self._task - self._of_this_run("first", self._firsts))
        each, sets = self._count("tasks", tasks), range(len(tasks))
        which = writer.variable("which", len(sets), self._of_this_run("run", sets) + number // each)
        for slot, layout in enumerate(slots):
            options = (Argument(n * len(slots) + slot, layout.dtype, self._emitter.case.aligned) for n in sets)
            writer.append(Choose(Chosen(slot, layout.dtype), tuple(options), which))
        return writer.variable("part", max(tasks), number % each)

    def build(self) -> Variant:
        family, writer, tile = self._family, self._writer, self._config.tile
        part = self._choose_tensors()
        point = Point(values_of([self._of_this_run("size", each) for each in zip(*family.sizes, strict=True)]))
        for n in reversed(range(1, family.kept)):
            counts = [-(-each[n] // tile[n]) for each in family.extents]
            count, loop = self._count("tiles", counts), self._loops[n]
            at = writer.variable("at", max(counts), part % count) * tile[n] + (self._lanes[n] or 0)
            point = point.inside({loop: at}, {loop: (point.place(loop.extent) - 1 - at,)})
            part = writer.variable("part", max(self._tasks), part // count)
        loop, share, lengths = self._loops[0], tile[0] * self._config.turns, [each[0] for each in family.extents]
        start = writer.variable("start", -(-max(lengths) // share), part) * share
        length = minimum(point.place(loop.extent) - start, share)
        # A mask that may end within a vector makes all accesses narrow, so then only the last tile gets one.
        is_masked = family.target.is_simt and (len(tile) > 1 or math.gcd(*lengths) % VECTOR == 0)
        for at, limits in tiles(writer, self._lanes[0], length, min(share, max(lengths)), is_masked):
            self._visit(point.inside({loop: start + at}, {loop: limits}))
        return self._emitter.variant(self._task, warps=self._config.warps)

    def _reduce(self, point: Point) -> None:
        """Adds the values of the reductions to the point's."""
        writer, emitter, last = self._writer, self._emitter, len(self._loops) - 1
        members = [member for member in self._job.members if member.role is Role.REDUCE]
        sums = Accumulators(writer, members, [lane for lane in self._lanes.values() if lane])
        loop, most = self._loops[last], max(each[last] for each in self._family.extents)
        for at, limits in tiles(writer, self._lanes[last], point.place(loop.extent), most, True):
            inner = point.inside({loop: at}, {loop: limits})
            for node in sums.registers:
                sums.add(node, writer.where(limits, emitter.body(node, axes(node.space), inner), neutral(node)))
        point.members.update({node: sums.result(node, self._lanes[last]) for node in sums.registers})

    def _visit(self, point: Point) -> None:
        job, emitter, position = self._job, self._emitter, tuple(self._loops[: self._family.kept])
        if len(position) < len(self._loops):
            self._reduce(point)
        for member in job.members:
            point.members[member.node] = emitter.element(member.node, position, point)
        if job.in_place:
            self._writer.barrier()
        for member, slot in zip(job.members, job.stores, strict=True):
            if slot is not None:
                at = offset(position, job.slots[slot].strides)
                emitter.write(member, emitter.argument(slot), at, point.members[member.node], point)
