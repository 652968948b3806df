"""The configurations of a CPU kernel of rows by columns, their costs, and the rules that give the default.

The numbers in the rules were tuned by hand on x86-64, against the workloads of benchmarks/. None was searched, so at
other sizes and on other CPUs each is a guess, which max-autotune can overrule.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Sort
from castiron.ir.index import coefficient, estimate, exact_quotient
from castiron.ir.layout import offset
from castiron.ir.program import Variant
from castiron.kernels.costs import kernel_time, work
from castiron.kernels.family import Family, variations
from castiron.kernels.rows.cpu import CpuRowKernel, CpuRowsConfig, LoopConfig, loops_of, may_repeat, split_columns
from castiron.kernels.rows.kernel import ALONG_ROWS
from castiron.kernels.rows.nest import Nest, Sweep, count, find_nest
from castiron.kernels.sort.family import CPU_SORTS, default_cpu_sort, sort_work
from castiron.kernels.variants import Shared
from castiron.schedule.footprints import Footprints
from castiron.schedule.members import Member, Role

_TASK_WORK = 1 << 18  # additions; less than this isn't worth waking a thread for
_HEAVY = 16  # additions for each element, beyond which a sweep waits for arithmetic and not for memory
_PREFETCH = 2048  # bytes; about as far as a sweep gets while memory answers
_BLOCK = 64  # columns of a transpose's blocks, which then stay in L1. Every task's share is a multiple.
_SUMMED_COLUMNS = 2048  # for a task that sums down the columns, so that its partial sums stay in L1
# The weights and column sums of wide rows overflow L1, and a pair of rows shares their trip from L2.
_WIDE = range(4096, 16384 + 1)  # where pairs were measured to gain; rows of 2,048 don't
# A short row is one chain of dependent results, and four such chains overlap.
_SHORT = {1: 256, 2: 256, 4: 64}  # columns, by the size of an element; longer rows wait for memory
_CHAIN = 40  # instructions' worth of waiting for the end of a reduction; an estimate
_PAGE = 4096  # bytes, after which the hardware's prefetcher starts anew


class CpuRows(Family[CpuRowsConfig]):
    name = "rows"

    @cached_property
    def _found(self) -> tuple[Nest, int]:
        """The loops, and the lanes that fill a register with the elements that make up most of the traffic."""
        nest = find_nest(self.job)
        mostly_long = 2 * sum(stream.bytes for stream in nest.streams if stream.element_bytes == 8) > nest.bytes
        lanes = self.target.vector_bytes // (8 if mostly_long else 4)
        if nest.is_pointwise:
            long_enough = tuple(loop for loop in nest.widest if 2 * estimate(loop.extent) > lanes)
            nest = nest.with_lane(nest.best_lane(long_enough or nest.widest))
        return nest, lanes

    @property
    def nest(self) -> Nest:
        return self._found[0]

    @cached_property
    def _work(self) -> dict[Sweep, int]:
        return {sweep: work((x.node for x in sweep), self.nest.members) for sweep in loops_of(self.nest)}

    def launches(self, config: CpuRowsConfig, shared: Shared) -> Iterator[Iterable[Variant]]:
        yield [CpuRowKernel(shared, self.nest, config, self.target).build()]

    def default(self) -> CpuRowsConfig:
        (nest, lanes), members = self._found, self.job.members
        across = nest.prefers_across(least=lanes // 2 + 1)
        transposes = nest.is_pointwise and nest.contiguous_rows is not None
        points = max(1024, _TASK_WORK // (8 + work(member.node for member in members)))  # 8 for its loads and stores
        columns = _SUMMED_COLUMNS if nest.with_role(Role.COLUMNS) else points // _BLOCK * _BLOCK
        room = self.target.l2_bytes // (lanes if across else 1)
        sizes = {n: estimate(members[n].width) * members[n].node.dtype.size for n in self._read_later()}
        buffered = tuple(n for n, size in sizes.items() if size <= room)
        # Where a kernel's traffic overflows the cache, an ordinary store would first read each line from memory.
        overflows = nest.bytes >= self.target.llc_bytes and not across and not transposes
        streaming = tuple(n for n in self._streamable() if self._pays_to_stream(members[n])) if overflows else ()
        config = CpuRowsConfig(lanes, across, points, _BLOCK if transposes else columns, 1, buffered, streaming)
        config = replace(config, together=self._default_together(config))
        loops = tuple(self._default_loop(sweep, config) for sweep in self._work)
        sorts = (default_cpu_sort(x.width, lanes, x.node.positions) for x in members if isinstance(x.node, Sort))
        return replace(config, loops=loops, sorts=tuple(sorts))

    def _read_later(self) -> Iterable[int]:
        """The members whose rows a later stage reads."""
        known, found = self.nest.members, []
        footprints = Footprints(lambda node: node in known or not isinstance(node, Map))
        for reader in (member for member in self.job.members if member.stage):
            read = filter(None, (known.get(access.node) for access in footprints[reader.node].accesses))
            found += [x for x in read if x.stage < reader.stage and not x.is_row_value and not x.gathered]
        return map(self.job.members.index, dict.fromkeys(found))

    def _streamable(self) -> Iterable[int]:
        """The members whose results are contiguous along the lanes, and which the kernel doesn't read back."""
        for number, (member, slot) in enumerate(zip(self.job.members, self.job.stores, strict=True)):
            lane, is_read = self.nest.best_lane(self.nest.columns[member.width]), self.job.in_place or member.gathered
            if slot is not None and lane and isinstance(member.node, Map) and not is_read:
                if coefficient(offset(self.nest.positions[member.node], self.job.slots[slot].strides), lane) == 1:
                    yield number

    def _pays_to_stream(self, member: Member) -> bool:
        """Parts of cache lines must be rare, and the result a good share of the cache."""
        length, size = self.nest.lane_last(self.nest.columns[member.width])[-1].extent, member.node.dtype.size
        whole_lines = exact_quotient(length * size, self.target.cache_line) is not None or estimate(length) >= 4096
        return whole_lines and estimate(member.points) * size >= self.target.llc_bytes // 4

    def _can_take(self, together: int, config: CpuRowsConfig) -> bool:
        """Row buffers hold one row, and a row that adds to the sums of columns can't be repeated."""
        nest, members = self.nest, self.job.members
        if not nest.rows or config.across or config.buffered or self.job.in_place or any(x.gathered for x in members):
            return False
        roles = {member.role for member in members} - {Role.MAP}
        if roles == {Role.REDUCE, Role.COLUMNS}:
            return len(nest.rows) == 1 and exact_quotient(nest.rows[-1].extent, together) is not None
        return roles == {Role.REDUCE} and may_repeat(self.job, members)

    def _default_together(self, config: CpuRowsConfig) -> int:
        nest, width = self.nest, estimate(count(self.nest.widest))
        if nest.with_role(Role.COLUMNS):
            return 2 if width in _WIDE and self._can_take(2, config) else 1
        is_chain = any(member.stage and not member.is_row_value for member in self.job.members)
        if not is_chain or width > _SHORT.get(nest.element_bytes, 0) or not self._can_take(4, config):
            return 1
        return 4 if estimate(nest.rows[-1].extent) >= 8 and estimate(count(nest.rows)) >= 256 else 1

    def _default_loop(self, sweep: Sweep, config: CpuRowsConfig) -> LoopConfig:
        cost, loops = self._work[sweep], self.nest.lane_last(self.nest.columns[sweep[0].width])
        if sweep[0].role is Role.SCAN:  # so few int64 fit in a vector that shuffling them costs more than it saves
            return LoopConfig(sweep[0].node.dtype is not DType.I64 or cost >= _HEAVY)
        if not loops or config.across:
            return LoopConfig()
        if cost < _HEAVY and not _reduces(sweep) and any(member.follows_data for member in sweep):
            return LoopConfig(False)  # it does little but gather or scatter
        is_busy, unroll = 2 * cost >= _HEAVY, 1
        # Two vectors at once hide each other's latency, until they would run out of registers.
        if config.together == 1 and cost < 2 * _HEAVY and (is_busy or any(x.role in ALONG_ROWS for x in sweep)):
            last = self.nest.columns[sweep[0].width][-1] if any(x.role is Role.SCATTER for x in sweep) else loops[-1]
            cut, parts, size = split_columns(self.nest, config)
            unroll += estimate(size if last == cut and parts != 1 else last.extent) >= 8 * config.lanes
        streams = any(self.job.members[number] in sweep for number in config.streaming)
        return LoopConfig(True, unroll, _PREFETCH if is_busy or streams else 0)

    def configs(self) -> Iterable[CpuRowsConfig]:
        default, nest = self.default(), self.nest

        def loops(**change: int) -> dict[str, object]:
            return {"loops": tuple(replace(loop, **change) for loop in default.loops)}  # type: ignore[arg-type]

        sizes = ((default.task_points * n // 4, -(-default.task_columns * n // (4 * _BLOCK))) for n in (1, 16))
        found = variations(
            default,
            [{"lanes": self.target.vector_bytes // size} for size in (4, 8)],
            [{"across": not default.across}] * nest.can_go_across,
            [{"task_points": points, "task_columns": blocks * _BLOCK} for points, blocks in sizes],
            [{"together": together} for together in (1, 2, 4)],
            [{"buffered": ()}],
            [{"streaming": ()}, {"streaming": tuple(self._streamable())}],
            [
                *(loops(unroll=unroll, prefetch=ahead) for unroll in (1, 2, 4) for ahead in (0, _PREFETCH)),
                *(loops(vectorize=vectorize) for vectorize in (False, True)),
            ],
            [{"sorts": (sort,) * len(default.sorts)} for sort in CPU_SORTS],
        )
        return filter(self._is_valid, found)

    def _is_valid(self, config: CpuRowsConfig) -> bool:
        scalar = [sweep for sweep, loop in zip(self._work, config.loops, strict=True) if not loop.vectorize]
        if any(map(_reduces, scalar)) or (config.streaming and (config.across or scalar)):
            return config == self.default()
        return config.together == 1 or self._can_take(config.together, config)

    def cost(self, config: CpuRowsConfig) -> float:
        nest, target, members = self.nest, self.target, self.job.members
        rows, width = estimate(count(nest.rows)), max(estimate(count(nest.widest)), 1)
        parts = estimate(split_columns(nest, config)[1])
        blocks = estimate(nest.parts_of(Role.COLUMNS) or 0) or -(-rows // max(config.task_points * parts // width, 1))
        lane = nest.best_lane(nest.rows if config.across else nest.widest)
        contiguous = nest.contiguous_bytes(lane) / nest.bytes if lane and nest.bytes else 1
        accesses = len(nest.streams) * (1 + max(1 - contiguous, 0) * config.lanes)  # a strided one goes lane by lane
        again = work(members[n].node for n in self._read_later() if n not in config.buffered)
        each = again * width / config.lanes  # instructions for a row
        for (sweep, cost), loop in zip(self._work.items(), config.loops, strict=True):
            lanes, chains = config.lanes if loop.vectorize or config.across else 1, loop.unroll * config.together
            spills = max(chains * (2 + cost / 4) / max(target.vector_registers, 1), 1)
            vectors = estimate(sweep[0].width) / lanes + (not config.across) * loop.unroll / 2
            each += vectors * ((cost + accesses / len(config.loops)) * spills * (1 + 1 / chains) + bool(loop.prefetch))
            each += _CHAIN / config.together * (_reduces(sweep) and not config.across)
        each += sum(width * sort_work(width, sort, gpu=False) for sort in config.sorts)
        # An ordinary store reads its line first, but leaves a result that fits in the cache, which is thrice as fast.
        streamed = sum(estimate(members[n].points) * members[n].node.dtype.size for n in config.streaming)
        written, fits = sum(stream.bytes for stream in nest.streams if stream.is_write), nest.bytes < target.llc_bytes
        traffic = nest.bytes / 3 + 2 * streamed if fits else nest.bytes + written - streamed
        misses = 0 if fits or any(loop.prefetch for loop in config.loops) else nest.bytes / _PAGE
        return kernel_time(target, blocks * parts, traffic, rows * each, misses / max(blocks * parts, 1))


def _reduces(sweep: Sweep) -> bool:
    return any(member.role in (*ALONG_ROWS, Role.COLUMNS) for member in sweep)
