"""Gives buffers with known lifetimes their offsets in a list of slabs, and says how large another slab must be."""

from bisect import insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple

SLAB = 1 << 44  # an address is its slab's number times this, plus an offset
FOREVER = 1 << 62


class Need(NamedTuple):
    """So many bytes, from the step `first` up to and including the step `last`."""

    size: int
    first: int
    last: int


class Packer:
    """First fit. What fits in none of the slabs goes in a new one, of `overflow` bytes."""

    def __init__(self, slabs: Sequence[int]) -> None:
        self._taken = [(n * SLAB + size, (n + 1) * SLAB, 0, FOREVER) for n, size in enumerate(slabs)]
        self._new = self._top = len(slabs) * SLAB

    def copy(self) -> "Packer":
        other = Packer(())
        other._taken, other._new, other._top = self._taken.copy(), self._new, self._top
        return other

    @property
    def overflow(self) -> int:
        return self._top - self._new

    def take(self, address: int, need: Need) -> int:
        insort(self._taken, (address, address + need.size, need.first, need.last))
        self._top = max(self._top, address + need.size)
        return address

    def _holes(self, need: Need) -> Iterator[tuple[int, int]]:
        """The ranges that are free throughout its lifetime and large enough, in order. The last has no end."""
        size, born, dies = need
        low = 0
        for start, end, first, last in self._taken:
            if first <= dies and born <= last and end > low:
                if start - low >= size:
                    yield low, start
                low = end
        yield low, FOREVER

    def take_lowest(self, need: Need) -> int:
        return self.take(next(self._holes(need))[0], need)

    def take_highest(self, need: Need) -> int:
        """The highest place that needs no more memory, if there is one."""
        places = [at for low, high in self._holes(need) if (at := min(high, self._top) - need.size) >= low]
        return self.take(places[-1], need) if places else self.take_lowest(need)

    def take_one_of(self, addresses: Sequence[int], need: Need) -> int | None:
        holes = [(low, min(high, self._top)) for low, high in self._holes(need)] if addresses else []
        free = (at for at in addresses if any(low <= at <= high - need.size for low, high in holes))
        return next((self.take(at, need) for at in free), None)
