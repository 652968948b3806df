"""Kernels whose loops follow the data: binary searches, and reductions over segments."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, interval, maximum, minimum, product
from castiron.ir.jagged import Search, Segments
from castiron.ir.kernel import Value
from castiron.ir.layout import Shape, axes
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.loops import bisect, bit_length, standing_at
from castiron.kernels.rows.kernel import neutral
from castiron.kernels.writer import Writer


@dataclass(frozen=True)
class JaggedConfig:
    lanes: int  # along the result's columns
    unroll: int = 1  # tiles of columns that are worked on side by side
    task_tiles: int = 1  # such groups for each task
    items: int = 1  # of a segment that are loaded at once
    warps: int = 4


class _Matrix:
    """Shares out a result among tasks, with the dimensions from `split` on as its columns."""

    def __init__(self, shape: Shape, split: int, lane: Var, config: JaggedConfig) -> None:
        self.position, self.split, self.lane, self.copies = axes(shape), split, lane, config.unroll
        self.rows, self.columns = product(shape[:split]), product(shape[split:])
        self.across, self.share = ceildiv(self.columns, lane.extent * self.copies), config.task_tiles
        self.task = Var("task", ceildiv(self.rows * self.across, self.share))

    def tiles(self, writer: Writer) -> Iterator[list[Point]]:
        total, first = self.rows * self.across, self.task * self.share
        last = first + 1 if self.share == 1 else minimum(first + self.share, total)
        with writer.loop("tile", first, last, total) as tile:
            row = 0 if self.rows == 1 else writer.variable("row", self.rows, tile // self.across)
            number = tile if self.rows == 1 else writer.variable("number", self.across, tile % self.across)
            point = standing_at(Point(), self.position[: self.split], row)
            columns = [(number * self.copies + n) * self.lane.extent + self.lane for n in range(self.copies)]
            yield [standing_at(point, self.position[self.split :], c, (self.columns - 1 - c,)) for c in columns]


def search_kernel(emitter: Emitter, node: Search, split: int, config: JaggedConfig) -> Var:
    writer, lane = emitter.writer, emitter.writer.lane("lane", config.lanes)
    matrix = _Matrix(node.shape, split, lane, config)
    length = writer.number(node.length, DType.I32 if interval(node.length)[1] < 2**31 else DType.I64)
    lanes = [lane] if config.lanes > 1 else []

    def goes_on(point: Point, at: Index, _: object) -> Value:
        return emitter.scalar(node, node.body, (*matrix.position, at), point.inside({}))

    for points in matrix.tiles(writer):
        searches = (partial(goes_on, point) for point in points)
        places = bisect(writer, length, node.length, bit_length(writer, node.length), lanes, *searches)
        for point, found in zip(points, places, strict=True):
            emitter.finish(matrix.position, writer.cast(found, DType.I64), point)
    return matrix.task


def segments_kernel(emitter: Emitter, node: Segments, config: JaggedConfig) -> Var:
    writer, length, items = emitter.writer, node.length, config.items
    item_lane, lane = writer.lane("item", items) if items > 1 else None, writer.lane("lane", config.lanes)
    matrix, item = _Matrix(node.shape, 1, lane, config), axes(node.space)[-1:]
    position = (*matrix.position, *item)
    for points in matrix.tiles(writer):
        limits = [emitter.scalar(node, limit, position, points[0]) for limit in (node.start, node.stop)]
        start, stop = (writer.variable("limit", length + 1, writer.clamp(limit, length)) for limit in limits)
        lanes = [each for each in (item_lane, lane) if each and each.extent != 1]
        totals = [writer.declare(neutral(node), lanes) for _ in points]
        with writer.loop("step", 0, ceildiv(maximum(stop - start, 0), items), length) as step:
            at = start + step * items + (item_lane or 0)
            real = (stop - 1 - at,) if item_lane else ()
            for total, point in zip(totals, points, strict=True):
                value = emitter.scalar(node, node.body, position, standing_at(point, item, at, real))
                writer.assign(total, writer.compute(node.op, total, writer.where(real, value, neutral(node))))
        for total, point in zip(totals, points, strict=True):
            emitter.finish(matrix.position, writer.fold(node.op, total, item_lane) if item_lane else total, point)
    return matrix.task
