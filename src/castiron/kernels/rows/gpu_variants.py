"""The variants that a GPU kernel of rows by columns comes in: by alignment, index width and row length."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from castiron.ir.index import Atom, Index, Symbol, estimate, interval, terms_of
from castiron.ir.target import Target
from castiron.kernels.gpu_parts import fits_32_bits, power_of_two
from castiron.kernels.rows.nest import Nest, Stream, count
from castiron.schedule.members import Role

VECTOR = 8  # elements; enough for a 16-byte access to any type of two bytes or more
SMALL = 1 << 19  # points; a kernel with fewer waits for latency, and not for bandwidth; a guess


@dataclass(frozen=True)
class Case:
    """What one variant may assume."""

    aligned: bool
    wide: bool
    multiples: tuple[Symbol, ...]  # sizes that VECTOR divides
    longest: Mapping[Index, int]  # a limit for each width, where there is one
    when: tuple[Index, ...]
    likely: bool
    grown: bool = False  # it is for sizes far above the example's

    @property
    def scaled(self) -> dict[Atom, Index]:
        """Writing a size as 8*n shows its factor to the index algebra and to Triton alike."""
        return {size: eighth(size) * VECTOR for size in self.multiples}


def eighth(size: Symbol) -> Symbol:
    return Symbol(f"{size.name}_{VECTOR}", min(size.low or 0, 1), None, estimate(size) // VECTOR)


def _sizes_that_misalign(nest: Nest) -> tuple[Symbol, ...]:
    """Sizes that are multiples of VECTOR in the example, and which accesses need to be so to be aligned."""
    largest = max((stream.bytes for stream in nest.streams), default=0)
    indices = [count(nest.widest), *(stream.offset for stream in nest.streams if 4 * stream.bytes >= largest)]
    found: dict[Symbol, None] = {}
    for index in indices:
        for monomial, factor in terms_of(index).items():
            sizes = [a for a in monomial if isinstance(a, Symbol) and a.hint and a.hint % VECTOR == 0]
            if factor % VECTOR and sizes and found.keys().isdisjoint(sizes):
                found[max(sizes, key=estimate)] = None
    return tuple(found)


def large_reads(nest: Nest) -> list[Stream]:
    largest = max((stream.bytes // stream.element_bytes for stream in nest.streams), default=0)
    return [s for s in nest.streams if not s.is_write and 2 * (s.bytes // s.element_bytes) > largest]


def longest_held_row(nest: Nest, target: Target) -> int:
    """Half of an SM's registers can hold data, in one tile or in two."""
    plain = all(member.role in (Role.MAP, Role.REDUCE) and member.node.dtype.size <= 4 for member in nest.job.members)
    return target.sm_registers // (2 if plain and len(large_reads(nest)) <= 1 else 4)


def _size_buckets(free: Sequence[Index], longest: int) -> list[dict[Index, int]]:
    """Limits for widths that aren't known: a close one for the example, and powers of four, to bound the variants."""
    widest = max(map(estimate, free))
    scales = {power_of_two(widest), *(4**n for n in range(1, 8))}
    return [
        {width: power_of_two(estimate(width) * scale / power_of_two(widest)) for width in free}
        for scale in sorted(scales)
        if scale <= longest
    ]


def cases(nest: Nest, target: Target) -> Iterator[Case]:
    """From the case of the example to the general one."""
    narrow = fits_32_bits(nest.job, *(2 * member.points for member in nest.job.members))
    wide = any(estimate(condition) < 0 for condition in narrow)
    longest = longest_held_row(nest, target)
    known = {width: int(interval(width)[1]) for width in nest.columns if interval(width)[1] <= longest}
    free = [width for width in nest.columns if width not in known and not isinstance(width, int) and nest.whole_rows]
    points = count(nest.rows) * count(nest.widest)
    may_grow = estimate(points) <= SMALL // 2 and interval(points)[1] > SMALL
    buckets: list[Mapping[Index, int]] = [*(_size_buckets(free, longest) if free else ()), {}]
    found_example = False
    for bucket, multiples in itertools.product(buckets, dict.fromkeys((_sizes_that_misalign(nest), ()))):
        when = (
            *(() if wide else narrow),
            *(limit - width for width, limit in bucket.items()),
            *(-(size % VECTOR) for size in multiples),
        )
        is_example = not found_example and all(estimate(condition) >= 0 for condition in when)
        found_example |= is_example
        if is_example and may_grow:
            yield Case(True, wide, multiples, {**known, **bucket}, (*when, SMALL - points), True)
        if all(interval(condition)[1] >= 0 for condition in when):
            yield Case(True, wide, multiples, {**known, **bucket}, when, is_example and not may_grow, may_grow)
    yield Case(False, bool(narrow), (), known, (), False, may_grow)
