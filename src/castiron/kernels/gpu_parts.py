"""What the GPU's kernels of every kind share."""

from dataclasses import replace

from castiron.ir.index import leaves
from castiron.ir.kernel import Kernel, Read, Statement, Write, statements


def power_of_two(n: float) -> int:
    """The least one that is n or more."""
    return 1 << (max(int(n), 1) - 1).bit_length()


def reading_first(kernel: Kernel) -> Kernel:
    """The assembler moves no read across a reduction or a loop, so the waits for reads on either side would add up."""
    written = {statement.memory for statement in statements(kernel.body) if isinstance(statement, Write)}
    known = {kernel.task, *kernel.lanes, *kernel.sizes}

    def can_go_first(statement: Statement) -> bool:
        if not isinstance(statement, Read) or statement.mask.flag or statement.memory in written:
            return False
        return all(known.issuperset(leaves(index)) for index in (statement.offset, *statement.mask.bounds))

    return replace(kernel, body=tuple(sorted(kernel.body, key=lambda statement: not can_go_first(statement))))
