"""The memory that forwards and backwards share on one stream, and which parts of it still have holders."""

import sys
import threading
import weakref
from bisect import bisect_left
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

from castiron.compat import cuda_graphs
from castiron.serving.packing import SLAB


class Cell:
    """A buffer's place in a slab. It has a storage of its own, whose references tell who may still read it."""

    __slots__ = ("_ours", "_storage", "end", "key", "start", "tensor")

    def __init__(self, start: int, tensor: torch.Tensor) -> None:
        self.tensor, self._storage, self.key = tensor, tensor.untyped_storage(), cuda_graphs.storage_key(tensor)
        self.start, self.end, self._ours = start, start + self._storage.nbytes(), 0

    def count_from_now(self) -> None:
        """Takes the references that there are now for the cell's own."""
        self._ours += self.holders()

    def holders(self) -> int:
        """Tensors refer to the C++ storage, and all that hold `untyped_storage()` share one Python object."""
        return cuda_graphs.storage_users(self.key) + sys.getrefcount(self._storage) - self._ours


class Placement:
    """The cells of one program's buffers, for one state of the arena.

    A backward may reuse the cells of the `donated` arguments, each once it has read it for the last time. It writes
    over the `replaced` ones element by element, as it reads them.
    """

    def __init__(
        self,
        argument: object,
        cells: Iterable[Cell],
        returned: Sequence[Cell],
        donated: Mapping[int, Cell],
        replaced: Sequence[int],
        gradients: Collection[tuple[int, int]],
    ) -> None:
        self.argument = argument  # what the runtime takes
        self.returned = returned
        self.gradients = gradients  # the address and size of each, in any of this backward's placements
        ranges = sorted((cell.start, cell.end) for cell in cells)
        self._starts, self._reach = [start for start, _ in ranges], [0, *accumulate((end for _, end in ranges), max)]
        self._donated = {argument: cell for argument, cell in donated.items() if self._overlaps(cell)}
        self._replaced = replaced
        self._conflicts: dict[object, tuple[list[Cell], int]] = {}
        self._name = object()  # as a key, it makes no reference cycle

    def _overlaps(self, cell: Cell) -> bool:
        return self._reach[bisect_left(self._starts, cell.end)] > cell.start

    def is_safe(self, args: list[Any], lent: Sequence["Placement"]) -> bool:
        """Whether a run with these arguments would overwrite nothing that anyone else can read."""
        if self in lent:  # the quick answer for layers that share a program
            return False
        key_of, is_last = cuda_graphs.storage_key, cuda_graphs.is_last_reference
        if not all(key_of(args[n]) == cell.key and is_last(args, n) for n, cell in self._donated.items()):
            return False
        if any(args[n].storage_offset() for n in self._replaced):
            return False
        for other in lent:
            if other._name not in self._conflicts:
                cells, donated = list(filter(self._overlaps, other.returned)), set(self._donated.values())
                self._conflicts[other._name] = cells, sum(cell in donated for cell in cells)
            cells, expected = self._conflicts[other._name]  # a donated cell has its argument, and the rest no holder
            if sum(map(Cell.holders, cells)) != expected:
                return False
        return True


@dataclass
class Plans:
    """One program's placements in one arena, the oldest first."""

    room: Mapping[int, int]  # the bytes that they give each buffer
    placements: list[Placement] = field(default_factory=list)
    gradients: dict[tuple[int, int], int] = field(default_factory=dict)  # each address and size so far, with its buffer


class Arena:
    """Slabs from PyTorch's allocator. Each goes back when no program and no tensor uses it."""

    def __init__(self, gpu: int) -> None:
        self.lock = threading.Lock()  # held while a program queues its work
        self.plans: weakref.WeakKeyDictionary[object, Plans] = weakref.WeakKeyDictionary()  # by program
        self._gpu = gpu
        self._slabs: list[torch.UntypedStorage] = []
        self._lent: list[Placement] = []

    @property
    def sizes(self) -> list[int]:
        return [slab.nbytes() for slab in self._slabs]

    def grow(self, size: int) -> None:
        self._slabs.append(cuda_graphs.new_storage(self._gpu, size))

    def cell(self, address: int, size: int, dtype: torch.dtype) -> Cell:
        number, offset = divmod(address, SLAB)
        slab = self._slabs[number]
        tensor = torch.empty(0, dtype=dtype, device=slab.device).set_(slab[offset : offset + size])
        cell = Cell(address, tensor)
        cell.count_from_now()
        return cell

    def reset_if_idle(self) -> None:
        if not self.lent():
            self.plans.clear()
            self._slabs.clear()

    def lend(self, placement: Placement) -> None:
        if placement not in self._lent:
            self._lent.append(placement)

    def lent(self) -> list[Placement]:
        """The placements that have returned a tensor which is still alive."""
        self._lent = [placement for placement in self._lent if any(map(Cell.holders, placement.returned))]
        return self._lent
