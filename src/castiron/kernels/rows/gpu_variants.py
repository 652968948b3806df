"""The variants that a GPU kernel of rows by columns comes in: by alignment, index width and row length."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from castiron.ir.index import Index, Symbol, estimate, interval, terms_of
from castiron.ir.target import Target
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.rows.nest import Nest, Stream, count
from castiron.kernels.variants import Case, gpu_cases
from castiron.schedule.members import Role

VECTOR = 8  # elements; enough for a 16-byte access to any type of two bytes or more
SMALL = 1 << 19  # points; a kernel with fewer waits for latency, and not for bandwidth; a guess


@dataclass(frozen=True)
class RowsCase(Case):
    longest: Mapping[Index, int] = field(default_factory=dict)  # a limit for each width, where there is one
    grown: bool = False  # it is for sizes far above the example's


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
    shares = {width: estimate(width) / power_of_two(widest) for width in free}
    return [{x: power_of_two(share * n) for x, share in shares.items()} for n in sorted(scales) if n <= longest]


def cases(nest: Nest, target: Target) -> Iterator[RowsCase]:
    """From the case of the example to the general one."""
    usual, general = gpu_cases(nest.job, *(2 * member.points for member in nest.job.members))
    longest = longest_held_row(nest, target)
    known = {width: int(interval(width)[1]) for width in nest.columns if interval(width)[1] <= longest}
    free = [width for width in nest.columns if width not in known and not isinstance(width, int) and nest.whole_rows]
    points = count(nest.rows) * count(nest.widest)
    may_grow = estimate(points) <= SMALL // 2 and interval(points)[1] > SMALL
    buckets: list[Mapping[Index, int]] = [*(_size_buckets(free, longest) if free else ()), {}]
    found_example = False
    for bucket, multiples in itertools.product(buckets, dict.fromkeys((_sizes_that_misalign(nest), ()))):
        when = (*usual.when, *(limit - width for width, limit in bucket.items()), *(-(x % VECTOR) for x in multiples))
        case = RowsCase(when, False, True, usual.wide, dict.fromkeys(multiples, VECTOR), {**known, **bucket})
        is_example = not found_example and all(estimate(condition) >= 0 for condition in when)
        found_example |= is_example
        if is_example and may_grow:
            yield replace(case, when=(*when, SMALL - points), likely=True)
        if all(interval(condition)[1] >= 0 for condition in when):
            yield replace(case, likely=is_example and not may_grow, grown=may_grow)
    yield RowsCase(likely=False, wide=general.wide, longest=known, grown=may_grow)
