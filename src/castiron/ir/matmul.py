"""Matmuls with their schedules, and the TMA loads and stores of their tiles."""

from dataclasses import dataclass, field

from castiron.ir.graph import Contract, Node
from castiron.ir.index import Index, Var, maximum
from castiron.ir.kernel import For, Read, Write
from castiron.ir.layout import Shape


@dataclass(frozen=True)
class MatmulConfig:
    """A GPU matmul's schedule. A thread block computes `block_m` by `block_n` results, `block_k` terms at a time."""

    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    persistent: int = 0  # persistent kernel: this many blocks per SM, each looping over output tiles, with TMA loads
    consumers: int = 0  # warp specialisation: so many groups of `warps` take turns at the tiles, and another warp loads
    subtile: int = 32  # the results in each thread that a consumer's epilogue takes at a time


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Contract):
    """Unless it is `exact`, float32 operands may be rounded to TF32, and products of fp8 summed in fewer bits.

    Two that are `paired` and differ only in `right` may share a kernel. Each then has half the columns of a tile.
    """

    exact: bool = True
    tiling: MatmulConfig | None = None
    paired: bool = False
    columns: int | None = None  # the axis that is all of N, where the epilogue may sum down the columns

    @property
    def column_axis(self) -> int | None:
        return self.columns

    def pairs_with(self, other: Node) -> bool:
        same = ("shape", "extents", "left", "exact", "tiling", "paired")
        return self.paired and isinstance(other, Matmul) and all(getattr(self, x) == getattr(other, x) for x in same)


@dataclass(frozen=True)
class Side:
    """One dimension of a tile: it covers `start + lane`, where that is below `size`."""

    lane: Var
    start: Index
    size: Index
    first: Index | None = None  # a ragged side never passes `size`, and covers nothing before this, which is from data

    @property
    def bound(self) -> Index:
        """It is at least zero for what is covered."""
        place = self.start + self.lane
        return self.size - 1 - place if self.first is None else place - self.first


@dataclass(frozen=True)
class TmaDescriptor:
    """A tile of the matrix that begins at element `base`, and whose rows are `pitch` apart.

    These two and the sizes depend on no variable, and but for `outer.size` they come to multiples of 16 bytes.

    The outer side of a load may be ragged. TMA checks only fixed bounds, so the matrix is then described as a stack of
    windows, each a tile high. Window i starts at row i, and a tile that starts before its window gets zeros there.
    """

    base: Index
    pitch: Index
    outer: Side
    inner: Side

    @property
    def layout(self) -> tuple[Index, Shape, Shape, Shape]:
        """What the hardware is told: the first element, and the sizes, strides and tile of each dimension."""
        outer, inner, pitch = self.outer, self.inner, self.pitch
        height, width = outer.lane.extent, inner.lane.extent
        if outer.first is None:
            return self.base, (outer.size, inner.size), (pitch, 1), (height, width)
        return self.base, (outer.size, height, inner.size), (pitch, pitch, 1), (1, height, width)

    @property
    def coordinates(self) -> Shape:
        outer, inner = self.outer, self.inner
        if outer.first is None:
            return outer.start, inner.start
        window = maximum(outer.first, outer.start)
        return window, outer.start - window, inner.start


@dataclass(frozen=True)
class TmaLoad(Read):
    """A Read whose offset and mask say just what `descriptor` does."""

    descriptor: TmaDescriptor = field(kw_only=True)


@dataclass(frozen=True)
class TmaStore(Write):
    descriptor: TmaDescriptor = field(kw_only=True)


@dataclass(frozen=True, kw_only=True)
class SpecialisedLoop(For):
    """A persistent kernel's loop over its tiles, with warp specialisation.

    A producer warp does the TmaLoads, into a ring of buffers. Groups of the kernel's warps, the consumers, take turns
    at all the rest, so that one's epilogue runs beside another's K loop. Dots take only TmaLoads, and only a
    Deinterleave reads their totals.
    """

    consumers: int
    buffers: int
    steps: Index  # how many buffers each turn fills; it may depend on what the turn reads before its K loop
