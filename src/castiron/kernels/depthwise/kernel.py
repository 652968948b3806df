"""A direct convolution with register tiling: each thread has a few channels of several neighbouring pixels.

A tile is blocks of pixels by channels. The pixels of a block and the taps along a row are unrolled, so that what one
load brings serves every tap that meets it. The weight gradient is the same program, with the pixels summed and the taps
kept.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from castiron.ir.builder import bind_axes
from castiron.ir.convolution import Depthwise
from castiron.ir.index import Atom, Index, Var, ceildiv, estimate, product, substitute, tighten
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import Shape, unflatten
from castiron.ir.program import Variant
from castiron.ir.scalar import rewrite
from castiron.kernels.column_sums import ColumnSums, partials_of
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.operands import load_operand, operands_of

Offsets = Mapping[int, int]  # for each unrolled axis, the place within its block

MOST_TAPS = 32  # that are unrolled along a row; it bounds compile time


@dataclass(frozen=True)
class DepthwiseConfig:
    channels: int  # in a tile
    blocks: int  # of pixels, in a tile
    warps: int
    width: int  # pixels along a block's row
    height: int = 1  # its rows
    tap_rows: int = 1  # that are unrolled too. They divide the filter's.


def pixel_axes(node: Depthwise) -> tuple[int, ...]:
    """Outermost first. Neighbouring threads go down the image, so that the rows that they share are in L1."""
    rank = len(node.shape)
    if node.sums_pixels:
        return rank + 1, rank
    return (0, *range(2, rank - 2), rank - 1, rank - 2) if rank > 3 else (0, 2)


def row_axis(node: Depthwise) -> int:
    """The axis along a row of pixels."""
    return len(node.space if node.sums_pixels else node.shape) - 1


def tap_axes(node: Depthwise) -> range:
    return range(2, len(node.shape)) if node.sums_pixels else range(len(node.shape), len(node.space))


def unrolling(node: Depthwise, config: DepthwiseConfig) -> dict[int, int]:
    """By how much each axis is unrolled."""
    *others, along = tap_axes(node)
    taps, last = estimate(node.space[along]), row_axis(node)
    factors = {last: config.width, along: max(n for n in range(1, MOST_TAPS + 1) if taps % n == 0)}
    if others:
        factors |= {others[-1]: config.tap_rows} | ({} if node.sums_pixels else {last - 1: config.height})
    return factors


class DepthwiseKernel:
    def __init__(self, emitter: Emitter, node: Depthwise, config: DepthwiseConfig) -> None:
        self._emitter, self._writer, self._node, self._config = emitter, emitter.writer, node, config
        self._factors, self._operands = unrolling(node, config), operands_of(node)
        counts = (ceildiv(size, self._factors.get(axis, 1)) for axis, size in enumerate(node.space))
        self._blocks: Shape = tuple(0 if count == 1 else Var(f"B{axis}", count) for axis, count in enumerate(counts))
        self._pixels, self._taps = pixel_axes(node), tap_axes(node)
        self._lanes = self._writer.lane("block", config.blocks), self._writer.lane("channel", config.channels)

    def _count(self, axes: Sequence[int]) -> Index:
        return product(block.extent for axis in axes if isinstance(block := self._blocks[axis], Var))

    def _at(self, point: Point, axes: Sequence[int], flat: Index) -> Point:
        """The point whose blocks along these axes together count to `flat`. Naming each keeps the addresses short."""
        blocks = [block for axis in axes if isinstance(block := self._blocks[axis], Var)]
        limit, indices = self._count(axes) - 1 - flat, unflatten(flat, [block.extent for block in blocks])
        places: dict[Atom, Index] = dict(zip(blocks, indices, strict=True))
        for block in blocks[1:]:  # the first may run past its extent
            places[block] = self._writer.variable("at", block.extent, places[block])
        return point.inside(places, dict.fromkeys(blocks, (limit,)))

    def _offsets(self, axes: Sequence[int]) -> list[Offsets]:
        unrolled = sorted(axis for axis in axes if axis in self._factors)
        each = itertools.product(*(range(self._factors[axis]) for axis in unrolled))
        return [dict(zip(unrolled, offsets, strict=True)) for offsets in each]

    def _position(self, offsets: Offsets) -> Shape:
        return tuple(x * self._factors.get(axis, 1) + offsets.get(axis, 0) for axis, x in enumerate(self._blocks))

    def _within(self, point: Point, pixel: Offsets) -> Point:
        """Where that pixel of a block exists."""
        position, limits = self._position(pixel), {}
        for axis in pixel:
            block, limit = self._blocks[axis], self._node.space[axis] - 1 - position[axis]
            if isinstance(block, Var):
                limits[block] = (*point.limits[block], point.place(tighten(limit)))
        return point.inside({}, limits)

    def _real(self, point: Point) -> Value:
        return self._writer.test(self._emitter.mask(point, [self._blocks[axis] for axis in self._pixels]))  # type: ignore[misc]

    def _products(self, point: Point) -> Iterator[tuple[int, int, Point, list[Value]]]:
        """For each pixel of a block and each unrolled tap that meets anything: their numbers, and the two factors."""
        node, loaded = self._node, dict[object, Value]()
        for p, pixel in enumerate(self._offsets(self._pixels)):
            here = self._within(point, pixel)
            for t, tap in enumerate(self._offsets(self._taps)):
                position = self._position({**pixel, **tap})
                at = bind_axes(node.space, position)
                bounds = [tuple(tighten(substitute(bound, at)) for bound in x.bounds) for x in self._operands]
                if any(-1 in each for each in bounds):
                    continue
                # The first pixel to need an element loads it. That one exists wherever a later one does.
                keys = [(rewrite(x.core, at), each) for x, each in zip(self._operands, bounds, strict=True)]
                for key, operand in zip(keys, self._operands, strict=True):
                    if key not in loaded:
                        value, _ = load_operand(self._emitter, node, operand, position, here, self._lanes[0])
                        loaded[key] = self._writer.cast(value, node.dtype)
                yield p, t, here, [loaded[key] for key in keys]

    def _accumulators(self, axes: Sequence[int]) -> list[Register]:
        zero = self._writer.constant(0, self._node.dtype)
        return [self._writer.declare(zero, self._lanes) for _ in self._offsets(axes)]

    def build(self) -> Variant:
        node, (block, channel) = self._node, self._lanes
        across, tiles = ceildiv(node.shape[1], channel.extent), ceildiv(self._count(self._pixels), block.extent)
        parts = next((partial.parts for partial in partials_of(self._emitter)), tiles)
        kept = (0, *self._taps)
        task = Var("task", (self._count(kept) if node.sums_pixels else parts) * across)
        number, columns = task // across, self._at(Point(), [1], task % across * channel.extent + channel)
        if node.sums_pixels:
            self._sum_pixels(self._at(columns, kept, number), tiles)
        else:
            sums = ColumnSums(self._emitter, block, channel)
            turns = 1 if parts == tiles else ceildiv(tiles - number, parts)
            with self._writer.loop("turn", 0, turns, ceildiv(tiles, parts)) as turn:
                self._sum_taps(self._at(columns, self._pixels, (turn * parts + number) * block.extent + block), sums)
            sums.store_columns(number, self._blocks[1], columns)
        return self._emitter.variant(task, warps=self._config.warps)

    def _sum_taps(self, point: Point, sums: ColumnSums) -> None:
        writer, totals, rank = self._writer, self._accumulators(self._pixels), len(self._node.shape)
        with writer.loop("tap", 0, self._count(self._taps)) as step:
            for pixel, _, _, factors in self._products(self._at(point, self._taps, step)):
                writer.assign(totals[pixel], writer.compute("fma", *factors, totals[pixel]))
        # Every read comes before the first write, which the assembler would not move it across.
        points = [(self._position(pixel)[:rank], self._within(point, pixel)) for pixel in self._offsets(self._pixels)]
        epilogues = [self._emitter.epilogue(at, total, here) for (at, here), total in zip(points, totals, strict=True)]
        self._emitter.store(*epilogues)
        sums.add(*((each.values, self._real(here)) for each, (_, here) in zip(epilogues, points, strict=True)))

    def _sum_pixels(self, point: Point, tiles: Index) -> None:
        writer, totals, block = self._writer, self._accumulators(self._taps), self._lanes[0]
        with writer.loop("tile", 0, tiles) as tile:
            pixels = self._at(point, self._pixels, tile * block.extent + block)
            for _, n, here, factors in self._products(pixels):
                total = writer.compute("fma", *factors, totals[n])
                if self._real(here) != self._real(pixels):  # it shares a load with a pixel that exists
                    total = writer.compute("select", self._real(here), total, totals[n])
                writer.assign(totals[n], total)
        for tap, total in zip(self._offsets(self._taps), totals, strict=True):
            self._emitter.finish(self._position(tap)[: len(self._node.shape)], writer.fold("add", total, block), point)
