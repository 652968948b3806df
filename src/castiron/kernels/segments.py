"""Kernels for Search and Segments, and the choice among this package's templates."""

from collections.abc import Iterator
from functools import partial

from castiron.ir.dtype import DType
from castiron.ir.graph import Node
from castiron.ir.index import Index, Var, ceildiv, estimate, interval, maximum, minimum, product
from castiron.ir.jagged import LongSort, Search, Segments
from castiron.ir.kernel import Value
from castiron.ir.layout import Shape, axes
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import bisect, bit_length, standing_at, variable
from castiron.kernels.routine import Routine
from castiron.kernels.rows.gpu_tiling import power_of_two
from castiron.kernels.rows.kernel import neutral
from castiron.kernels.sort import long_sort
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job

_TASK_STEPS = 1 << 14  # of a loop on a CPU; fewer aren't worth waking a thread for
_RESIDENT_WARPS = 64  # on one multiprocessor


def build(job: Job, target: Target, name: str) -> Routine | None:
    for member in job.members:
        node = member.node
        if isinstance(node, LongSort):
            return long_sort.build(job, node, target, name)
        if isinstance(node, Search | Segments):
            failures: list[tuple[Node, Failure]] = []
            emitter = Emitter(job, Writer(), failures, gpu=target.is_gpu)
            if isinstance(node, Search):
                kernel = emitter.writer.finish(name, _search(emitter, node, target))
            else:
                task, warps = _segments(emitter, node, target)
                kernel = emitter.writer.finish(name, task, warps=warps)
            return Routine(((Variant(kernel, kernel.sizes),),), tuple(failures))
    return None


class _Matrix:
    """Shares out a result among tasks, with the dimensions from `split` on as columns, `copies` lanes at a time."""

    def __init__(self, shape: Shape, split: int, lane: Var, copies: int, steps: int, gpu: bool) -> None:
        self.position, self.split, self.lane, self.copies = axes(shape), split, lane, copies
        self.rows, self.columns = product(shape[:split]), product(shape[split:])
        self.across = ceildiv(self.columns, lane.extent * copies)
        self.share = 1 if gpu else max(_TASK_STEPS // (steps * copies * estimate(lane.extent)), 1)
        self.task = Var("task", ceildiv(self.rows * self.across, self.share))

    def tiles(self, writer: Writer) -> Iterator[list[Point]]:
        total, first = self.rows * self.across, self.task * self.share
        last = first + 1 if self.share == 1 else minimum(first + self.share, total)
        with writer.loop("tile", first, last, total) as tile:
            row = 0 if self.rows == 1 else variable(writer, "row", self.rows, tile // self.across)
            number = tile if self.rows == 1 else variable(writer, "number", self.across, tile % self.across)
            point = standing_at(Point(), self.position[: self.split], row)
            columns = [(number * self.copies + n) * self.lane.extent + self.lane for n in range(self.copies)]
            yield [standing_at(point, self.position[self.split :], c, (self.columns - 1 - c,)) for c in columns]


def _search(emitter: Emitter, node: Search, target: Target) -> Var:
    writer, shape = emitter.writer, node.shape
    width = 1 if node.numel == 1 else 256 if target.is_gpu else target.vector_bytes // 4
    lane = writer.lane("lane", width)
    split = 0 if target.is_gpu or not shape or estimate(shape[-1]) < width else len(shape) - 1
    # Each round waits for the one before it, so a CPU runs several searches side by side.
    copies = 1 if target.is_gpu or estimate(product(shape[split:])) < 16 * width else 4
    matrix = _Matrix(shape, split, lane, copies, estimate(node.length).bit_length() + 1, target.is_gpu)
    length = writer.number(node.length, DType.I32 if interval(node.length)[1] < 2**31 else DType.I64)
    lanes = [lane] if width > 1 else []

    def goes_on(point: Point, at: Index, _: object) -> Value:
        return emitter.scalar(node, node.body, (*matrix.position, at), point.inside({}))

    for points in matrix.tiles(writer):
        searches = (partial(goes_on, point) for point in points)
        places = bisect(writer, length, node.length, bit_length(writer, node.length), lanes, *searches)
        for point, found in zip(points, places, strict=True):
            emitter.finish(matrix.position, writer.cast(found, DType.I64), point)
    return matrix.task


def _depth_and_warps(rows: int, typical: int, width: int, processors: int) -> tuple[int, int]:
    """How many items a block takes at once, to keep enough reads in flight, and how many warps it has.

    A row waits for its limits, then its ids, then their data. Where the rows outnumber the blocks that a card holds,
    blocks of one warp let more of them wait together.
    """
    items = power_of_two(typical)
    if 4 * rows <= _RESIDENT_WARPS * processors or width > 128:
        return min(items, 1024 // width), 4
    least = 32 if items >= 32 and width <= 64 else 1  # an id for each thread, if their rows fit in registers
    return max(min(items, 512 // width), least), 1


def _segments(emitter: Emitter, node: Segments, target: Target) -> tuple[Var, int]:
    writer, (rows, columns), length = emitter.writer, node.shape, node.length
    typical = estimate(length) // max(estimate(rows), 1) + 1
    width = (
        1 if columns == 1 else min(power_of_two(estimate(columns)), 256 if target.is_gpu else target.vector_bytes // 4)
    )
    depth, warps = _depth_and_warps(estimate(rows), typical, width, target.processors) if target.is_gpu else (1, 4)
    item_lane, lane = writer.lane("item", depth) if depth > 1 else None, writer.lane("lane", width)
    # A CPU keeps several totals, for whole lines.
    copies = 1 if target.is_gpu else min(estimate(ceildiv(columns, width)), 8) or 1
    matrix, item = _Matrix(node.shape, 1, lane, copies, typical, target.is_gpu), axes(node.space)[-1:]
    position = (*matrix.position, *item)
    for points in matrix.tiles(writer):
        limits = [emitter.scalar(node, limit, position, points[0]) for limit in (node.start, node.stop)]
        inside = (
            writer.compute("min", writer.compute("max", x, writer.number(0)), writer.number(length)) for x in limits
        )
        start, stop = (variable(writer, "limit", length + 1, limit) for limit in inside)
        lanes = [each for each in (item_lane, lane) if each and each.extent != 1]
        totals = [writer.declare(neutral(node), lanes) for _ in points]
        with writer.loop("step", 0, ceildiv(maximum(stop - start, 0), depth), length) as step:
            at = start + step * depth + (item_lane or 0)
            real = (stop - 1 - at,) if item_lane else ()
            for total, point in zip(totals, points, strict=True):
                value = emitter.scalar(node, node.body, position, standing_at(point, item, at, real))
                value = writer.compute("select", writer.test(writer.mask(real)), value, neutral(node))
                writer.assign(total, writer.compute(node.op, total, value))
        for total, point in zip(totals, points, strict=True):
            emitter.finish(matrix.position, writer.fold(node.op, total, item_lane) if item_lane else total, point)
    return matrix.task, warps
