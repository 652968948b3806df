"""What the stable merge sorts of both targets share. Each sorts int64 keys within one task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var
from castiron.ir.kernel import Memory, Value
from castiron.kernels.loops import Limits, tiles
from castiron.kernels.writer import Writer


@dataclass(frozen=True)
class Row:
    """Keys in memory, and if `places` is given, the int32 position that each came from."""

    writer: Writer
    keys: Memory
    places: Memory | None
    start: Index
    bounds: Limits = ()  # on every access

    def moved(self, distance: Index) -> "Row":
        return replace(self, start=self.start + distance)

    def key(self, at: Index, bounds: Limits = (), flag: Value | None = None) -> Value:
        return self.writer.read(self.keys, self.start + at, self.writer.mask(self.bounds + bounds, flag), stable=False)

    def place(self, at: Index, bounds: Limits = ()) -> Value | None:
        mask = self.writer.mask(self.bounds + bounds)
        return self.writer.read(self.places, self.start + at, mask, stable=False) if self.places else None

    def put(self, at: Index, bounds: Limits, key: Value, place: Value | None) -> None:
        mask = self.writer.mask(self.bounds + bounds)
        self.writer.write(self.keys, self.start + at, key, mask)
        if self.places and place is not None:
            self.writer.write(self.places, self.start + at, place, mask)

    def result(self, key: Value, place: Value | None) -> Value:
        return key if place is None else self.writer.cast(place, DType.I64)


@dataclass(frozen=True)
class SortConfig:
    run: int  # keys that are sorted with no merging; a power of two from 8
    adaptive: bool = False  # CPU: first look whether the row is in order already, or is two such rows joined


@dataclass(frozen=True)
class Sorter:
    """Sorts `length` keys, never more than `most`, into `row`. It also uses as many, `spare` elements further on."""

    row: Row
    spare: Index
    length: Index
    most: Index
    lane: Var | None
    config: SortConfig
    first: Index = 0  # the position of the first key
    masks_every_tile: ClassVar[bool]

    def tiles(self) -> Iterator[tuple[Index, Limits]]:
        return tiles(self.row.writer, self.lane, self.length, self.most, self.masks_every_tile)

    def sort(self, key_at: Callable[[Index, Limits], Value]) -> None:
        raise NotImplementedError

    def side(self, passes_left: Index) -> Row:
        """Each pass moves the keys to the other side, and the last one to `row`."""
        return self.row.moved(self.row.writer.variable("side", self.spare + 1, passes_left % 2 * self.spare))

    def position(self, column: Index) -> Value:
        return self.row.writer.number(self.first + column, DType.I32)
