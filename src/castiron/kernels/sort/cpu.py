"""A CPU's merge sort. Short runs are sorted in registers, and merged without branches from both ends at once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations

from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, estimate, maximum, minimum
from castiron.ir.kernel import Register, Value
from castiron.kernels.loops import Limits, bisect, bit_length, shifted, tiles
from castiron.kernels.sort.merge_sort import Row, Sorter

SCALAR_RUN = 8  # the shortest; longer runs without positions are sorted side by side, one in each lane
_ANYWHERE = 2**62

Put = Callable[[Index, Value, Value | None], None]


class CpuSorter(Sorter):
    masks_every_tile = False

    def sort(self, key_at: Callable[[Index, Limits], Value]) -> None:
        writer, unsorted = self.row.writer, self.side(1)
        for column, limits in self.tiles():
            unsorted.put(column, limits, key_at(column, limits), self.position(column))
        if not self.config.adaptive:
            self._sort_any(unsorted)
            return
        # A row that is in order already, or is two such rows joined, takes one merge.
        descents = self._descents(unsorted)
        with writer.when(writer.mask([2 * self.length - 1 - descents])):
            middle = writer.variable("middle", self.most + 1, maximum(descents - self.length, 0))
            self._merge_uneven(unsorted, middle)
        with writer.when(writer.mask([descents - 2 * self.length, self.length - 1])):
            self._sort_any(unsorted)

    def _descents(self, row: Row) -> Index:
        """The sum of `length` plus the column, over the keys that are less than the one before."""
        writer, zero = row.writer, row.writer.number(0)
        total = writer.declare(zero, [self.lane] if self.lane else [])
        for column, limits in tiles(writer, self.lane, maximum(self.length - 1, 0), self.most, gpu=False):
            descends = writer.compute("lt", row.key(column + 1, limits), row.key(column, limits))
            mark = writer.compute("select", descends, writer.number(self.length + column + 1), zero)
            writer.assign(total, writer.compute("add", total, mark))
        return writer.variable("descents", _ANYWHERE, writer.fold("add", total, self.lane) if self.lane else total)

    def _sort_any(self, unsorted: Row) -> None:
        writer, run = self.row.writer, self.config.run
        passes = bit_length(writer, maximum(self.length - 1, 0) // run)
        with writer.when(writer.mask([self.length - 1])):
            self._sort_runs(unsorted, self.side(passes), passes, run)
        if passes != 0:
            with writer.loop("pass", 0, passes, 64) as done:
                self._merge_runs(self.side(passes - done), self.side(passes - done - 1), passes - done - 1)

    def _edge(self, run: Index, level: Index) -> Index:
        """Where a run starts, if there are 2**level. Their lengths differ by one at most."""
        return shifted(self.row.writer, "shr", run * self.length, level, self.most + 1)

    def _sort_runs(self, source: Row, target: Row, level: Index, most: int) -> None:
        """The target may be the source."""
        writer = self.row.writer
        count = shifted(writer, "shl", 1, level, self.most + 2)
        static = isinstance(self.length, int)
        shortest, longest = (self.length // count, ceildiv(self.length, count)) if static else (1, most)
        assert isinstance(shortest, int) and isinstance(longest, int)
        lane = self.lane if most > SCALAR_RUN and not target.places else None
        step = lane.extent if lane else 1
        with writer.loop("run", 0, ceildiv(count, step), self.most + 1) as number:
            run = minimum(number * step + lane, count - 1) if lane else number
            start = self._edge(run, level)
            last = writer.variable("last", most, writer.number(self._edge(run + 1, level) - start - 1))
            # A run that is too short is filled with the highest key, and all of those go through its last column.
            columns = [start + (n if n < shortest else minimum(n, last)) for n in range(longest)]
            highest = writer.constant(DType.I64.highest, DType.I64)
            keys = [writer.where([last - n] * (n >= shortest), source.key(at), highest) for n, at in enumerate(columns)]
            if target.places:
                for n, rank in reversed(list(enumerate(_ranks(target, keys)))):
                    at = rank if n < shortest else minimum(rank, last)
                    target.put(start + at, (), keys[n], self.position(start + n))
            else:
                for at, key in reversed(list(zip(columns, _sorted(target, keys), strict=True))):
                    target.put(at, (), key, None)

    def _merge_runs(self, source: Row, target: Row, level: Index) -> None:
        """Leaves 2**level runs. A pair that is in order already is only copied."""
        writer = self.row.writer
        with writer.loop("pair", 0, shifted(writer, "shl", 1, level, self.most + 2), self.most + 1) as pair:
            start, middle, end = (self._edge(2 * pair + n, level + 1) for n in range(3))
            mixed = writer.compute("lt", source.key(middle), source.key(middle - 1))
            with writer.when(writer.mask((), mixed)):
                self._merge_even(source, target, start, middle, end)
            with writer.when(writer.mask((), writer.compute("not", mixed))):
                count = writer.variable("count", self.most + 1, end - start)
                # A pair has at least SCALAR_RUN keys, so its last tile can overlap the one before it.
                lane = self.lane if self.lane and estimate(self.lane.extent) <= SCALAR_RUN else None
                step = lane.extent if lane else 1
                with writer.loop("copy", 0, ceildiv(count, step), self.most) as number:
                    column = start + minimum(number * step, count - step) + (lane or 0)
                    target.put(column, (), source.key(column), source.place(column))

    def _merge_even(self, source: Row, target: Row, start: Index, middle: Index, end: Index) -> None:
        writer, whole = self.row.writer, replace(source, start=0)
        half = writer.variable("half", self.most, (end - start) // 2)
        left, right, left_last, _ = _merge_ends(source, target, (start, middle, end), half, self.most)
        with writer.when(writer.mask([end - start - 2 * half - 1])):
            cursor = writer.compute("select", writer.compute("le", left, left_last), left, right)
            left_over = writer.variable("at", _ANYWHERE, cursor)
            target.put(start + half, (), whole.key(left_over), whole.place(left_over))

    def _merge_uneven(self, source: Row, middle: Index) -> None:
        steps = source.writer.variable("steps", self.most + 1, minimum(middle, self.length - middle))
        left, right, _, _ = _merge_ends(source, self.row, (0, middle, self.length), steps, self.most)
        _merge_forwards(
            replace(source, start=0),
            (left, right),
            (source.start + middle, source.start + self.length),
            self.length - 2 * steps,
            self.most,
            lambda step, key, place: self.row.put(steps + step, (), key, place),
        )


def _network(size: int) -> Iterator[tuple[int, int]]:
    """The comparisons of Batcher's odd-even merge sort."""
    for run in (1 << n for n in range((size - 1).bit_length())):
        for gap in (run >> n for n in range(run.bit_length())):
            for low in range(gap % run, size - gap):
                if (low - gap % run) // gap % 2 == 0 and low // (2 * run) == (low + gap) // (2 * run):
                    yield low, low + gap


def _sorted(row: Row, unsorted: Sequence[Value]) -> list[Value]:
    """Equal keys may change places, which only shows if they carry positions."""
    compute, keys = row.writer.compute, list(unsorted)
    for a, b in _network(len(keys)):
        swap = compute("lt", keys[b], keys[a])
        keys[a], keys[b] = compute("select", swap, keys[b], keys[a]), compute("select", swap, keys[a], keys[b])
    return keys


def _ranks(row: Row, keys: Sequence[Value]) -> list[Index]:
    writer = row.writer
    ranks = [writer.number(n) for n in range(len(keys))]
    for a, b in combinations(range(len(keys)), 2):
        swap = writer.cast(writer.compute("lt", keys[b], keys[a]), DType.I64)
        ranks[a], ranks[b] = writer.compute("add", ranks[a], swap), writer.compute("sub", ranks[b], swap)
    return [writer.variable("rank", len(keys), rank) for rank in ranks]


def _merge_ends(
    source: Row, target: Row, edges: tuple[Index, Index, Index], steps: Index, most: Index
) -> list[Register]:
    """Takes `steps` keys at each end of two runs, of which neither is shorter, so no step has to look for an end.

    It gives the cursors at the runs' fronts and backs. They count from the start of the memory, which takes an addition
    out of each step's chain.
    """
    writer, whole, (start, middle, end) = source.writer, replace(source, start=0), edges
    compute, one = writer.compute, writer.number(1)

    def index(cursor: Value) -> Index:
        return writer.variable("at", _ANYWHERE, cursor)

    def take(to: Index, left: Register, right: Register, a: Value, b: Value, forwards: bool) -> None:
        swapped = compute("lt", b, a)
        # The cursor that moves if the two keys are out of order, and the one that moves if not.
        first, second = (right, left) if forwards else (left, right)
        place = whole.place(index(compute("select", swapped, first, second)))
        target.put(to, (), compute("min" if forwards else "max", a, b), place)
        step, (ahead, back) = writer.cast(swapped, DType.I64), ("add", "sub")[:: 1 if forwards else -1]
        writer.assign(first, compute(ahead, first, step))
        writer.assign(second, compute(back, compute(ahead, second, one), step))

    cursors = [writer.declare(writer.number(source.start + at)) for at in (start, middle, middle - 1, end - 1)]
    with writer.loop("step", 0, steps, most) as step:
        keys = [whole.key(index(cursor)) for cursor in cursors]
        take(start + step, cursors[0], cursors[1], keys[0], keys[1], True)
        take(end - 1 - step, cursors[2], cursors[3], keys[2], keys[3], False)
    return cursors


def _merge_forwards(
    row: Row, cursors: tuple[Register, Register], ends: tuple[Index, Index], count: Index, most: Index, put: Put
) -> None:
    """Takes `count` keys from two runs, of which either may end on the way."""
    writer, (left, right), (middle, end) = row.writer, cursors, ends
    compute = writer.compute
    with writer.loop("step", 0, count, most) as step:
        i, j = (writer.variable("at", _ANYWHERE, cursor) for cursor in cursors)
        a, b = row.key(i, (middle - 1 - i,)), row.key(j, (end - 1 - j,))
        smaller = compute("and", compute("lt", b, a), writer.test(writer.mask([end - 1 - j])))
        from_right = compute("or", smaller, writer.test(writer.mask([i - middle])))
        chosen = writer.variable("at", _ANYWHERE, compute("select", from_right, right, left))
        put(step, row.key(chosen), row.place(chosen))
        writer.assign(right, compute("add", right, writer.cast(from_right, DType.I64)))
        writer.assign(left, compute("add", left, writer.cast(compute("not", from_right), DType.I64)))


def merge_stretch(row: Row, start: Index, count: Index, width: Index, length: Index, put: Put) -> None:
    """`count` keys from `start` of what merging runs of `width` in pairs gives. They lie within one pair."""
    writer = row.writer
    compute = writer.compute
    pair = writer.variable("pair", length + 1, minimum(start // (2 * width) * (2 * width), length))
    middle, end = minimum(pair + width, length), minimum(pair + 2 * width, length)
    # Of the keys that come before `start`, this many are surely from the first run, and a search finds the rest.
    before = minimum(start, length) - pair
    sure = writer.variable("sure", length + 1, maximum(before - (end - middle), 0))

    def goes_on(at: Index, searching: Value) -> Value:
        second = row.key(middle + before - sure - at - 1, (), searching)
        return compute("le", row.key(pair + sure + at, (), searching), second)

    doubtful = writer.number(minimum(before, middle - pair) - sure)
    (found,) = bisect(writer, doubtful, length, bit_length(writer, width), (), goes_on)
    taken = sure + writer.variable("found", length + 1, found)
    left, right = writer.declare(writer.number(pair + taken)), writer.declare(writer.number(middle + before - taken))
    _merge_forwards(row, (left, right), (middle, end), count, length, lambda step, *found: put(start + step, *found))
