"""Into how many chunks the rows of an output head are cut."""

from dataclasses import dataclass

from castiron.backends import wants
from castiron.ir.target import Target

_COUNTS = (2, 4, 8)  # each chunk has kernels of its own, which take time to compile
_TILE = 128  # rows and columns of a matmul's result for one processor, at full speed
_LEAST_CACHES = 4  # times the last-level cache; smaller logits are neither a burden nor slow to read again
_LEAST_ROWS = 8192  # for each of more than two chunks; on an H100, halving them once more took 3 to 12% longer


@dataclass(frozen=True)
class Head:
    """A matmul of [rows, depth] by [depth, columns], whose result is used row by row."""

    rows: int
    columns: int
    depth: int
    element_bytes: int
    accumulated: int  # elements in the sums over all rows, such as the weight's gradient


def chunk_count(head: Head, target: Target) -> int:
    """A power of two, which keeps the usual sizes whole multiples of a tile. 1 leaves the logits whole."""
    logits = head.rows * head.columns * head.element_bytes
    if not wants("chunk_rows", target) or logits < _LEAST_CACHES * target.llc_bytes:
        return 1
    if head.rows // 2 * head.depth < target.processors * _TILE**2:
        return 1  # the input's gradient would leave processors idle
    if 2 * head.element_bytes * head.accumulated > logits:
        return 1  # adding to the sums would take more traffic than the backward's read of the logits, which is saved

    def memory(count: int) -> int:
        return logits // count + head.accumulated * (4 if sums_in_float32(count) else head.element_bytes)

    counts = [count for count in _COUNTS if count == 2 or head.rows // count >= _LEAST_ROWS]
    return min(counts, key=memory)


def sums_in_float32(count: int) -> bool:
    """Whether a bfloat16 matmul's sum over the chunks is stored wide. With two, it is only rounded once more."""
    return count > 2
