"""Finds the accesses of a kernel that are a constant distance apart, so that one address can serve them all."""

from collections import defaultdict

from castiron.ir import kernel as ir
from castiron.ir.index import Index, terms_of

_FEWEST = 4  # accesses; fewer read better written out
_FARTHEST = 1 << 20  # elements; the margin that a kernel which counts in 32 bits has


def first_neighbours(kernel: ir.Kernel) -> dict[tuple[ir.Memory, Index], Index]:
    """For the memory and the offset of such an access, the offset of the first. Both are aligned alike."""
    found: dict[object, dict[tuple[ir.Memory, Index], None]] = defaultdict(dict)
    for access in ir.statements(kernel.body):
        if isinstance(access, ir.Read | ir.Write) and not isinstance(access.offset, int):
            constant = terms_of(access.offset).get((), 0)
            key = (
                access.memory,
                access.offset - constant,
                constant * access.memory.dtype.size % 16,
                constant // _FARTHEST,
            )
            found[key][access.memory, access.offset] = None
    return {each: next(iter(group))[1] for group in found.values() if len(group) >= _FEWEST for each in group}
