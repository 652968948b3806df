"""What the GPU's kernels of every kind share."""

from dataclasses import replace

from castiron.ir.index import leaves, round_up
from castiron.ir.kernel import Kernel, Read, Statement, Write, statements
from castiron.ir.target import Target

COLUMN_BLOCKS_PER_SM = 5  # that sum down columns: as many as are resident
_NARROWEST = 32  # columns; two sectors of 16-bit numbers
_LEAST_ROWS = 128  # for a block; a guess


def power_of_two(n: float) -> int:
    """The least one that is n or more."""
    return 1 << (max(int(n), 1) - 1).bit_length()


def fitting_tile(width: int, widest: int) -> int:
    """The widest tile of columns that leaves little hanging over the end, or else a narrow one."""
    tile = min(power_of_two(width), widest)
    while tile > _NARROWEST and 4 * width < 3 * round_up(width, tile):
        tile //= 2
    return tile


def column_tile(rows: int, width: int, target: Target) -> int:
    """For sums down columns. Few rows get narrow tiles, so that each block has many and the partial sums stay small."""
    widest = 256
    while widest > 64 and rows * width < _LEAST_ROWS * widest * COLUMN_BLOCKS_PER_SM * target.processors:
        widest //= 2
    return fitting_tile(width, widest)


def reading_first(kernel: Kernel) -> Kernel:
    """The assembler moves no read across a reduction or a loop, so the waits for reads on either side would add up."""
    written = {statement.memory for statement in statements(kernel.body) if isinstance(statement, Write)}
    known = {kernel.task, *kernel.lanes, *kernel.sizes}

    def can_go_first(statement: Statement) -> bool:
        if not isinstance(statement, Read) or statement.mask.flag or statement.memory in written:
            return False
        return all(known.issuperset(leaves(index)) for index in (statement.offset, *statement.mask.bounds))

    return replace(kernel, body=tuple(sorted(kernel.body, key=lambda statement: not can_go_first(statement))))
