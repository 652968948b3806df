"""Finds, among launches that follow one another, those that do the same on unrelated tensors."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

FEWEST = 4  # below this a kernel for each shape is the better deal
_MOST_BUFFERS = 400  # a GPU kernel's parameters must fit in 4 kB


@dataclass(frozen=True)
class Work:
    kind: Hashable  # equal for launches that could share a kernel
    reads: frozenset[int]
    writes: frozenset[int]
    slots: int


def packs(works: Sequence[Work]) -> Iterator[list[int]]:
    """The numbers of the works for each launch, in an order that respects what they read and write."""
    written: dict[int, int] = defaultdict(int)  # buffer -> the first level at which it may be touched again
    read: dict[int, int] = defaultdict(int)
    alike: dict[tuple[int, Hashable], list[int]] = defaultdict(list)
    for number, work in enumerate(works):
        level = max([0, *(written[b] for b in work.reads | work.writes), *(read[b] for b in work.writes)])
        written |= dict.fromkeys(work.writes, level + 1)
        read |= {buffer: max(read[buffer], level + 1) for buffer in work.reads}
        alike[level, work.kind].append(number)
    if all(len(numbers) < FEWEST for numbers in alike.values()):
        yield from ([number] for number in range(len(works)))  # the given order needs the least memory
        return
    for _, numbers in sorted(alike.items(), key=lambda item: item[0][0]):
        most = max(_MOST_BUFFERS // works[numbers[0]].slots, 1) if len(numbers) >= FEWEST else 1
        yield from (numbers[start : start + most] for start in range(0, len(numbers), most))
