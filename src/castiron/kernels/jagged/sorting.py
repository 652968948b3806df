"""Stable merge sorts of int64 keys within one task.

A CPU merges without branches, from both ends of a pair of runs at once. On a GPU each key finds its own new place, by a
search in the other run. Both start from short runs that are sorted in registers.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, estimate, maximum, minimum
from castiron.ir.kernel import Memory, Register, Value
from castiron.kernels.jagged.loops import Limits, bisect, bit_length, shifted, tiles, variable
from castiron.kernels.writer import Writer

_CPU_RUN, _GPU_RUN = 8, 16
_ANYWHERE = 2**62
# Batcher's odd-even merge sort of eight.
_NETWORK = [(int(pair[0]), int(pair[1])) for pair in "01 23 45 67 02 13 46 57 12 56 04 15 26 37 24 35 12 34 56".split()]


@dataclass(frozen=True)
class Row:
    """Keys in memory, and if `places` is given, the int32 position that each came from."""

    writer: Writer
    keys: Memory
    places: Memory | None
    start: Index
    bounds: Limits = ()  # on every access

    def moved(self, distance: Index) -> "Row":
        return replace(self, start=self.start + distance)

    def key(self, at: Index, bounds: Limits = (), flag: Value | None = None) -> Value:
        return self.writer.read(self.keys, self.start + at, self.writer.mask(self.bounds + bounds, flag), stable=False)

    def place(self, at: Index, bounds: Limits = ()) -> Value | None:
        mask = self.writer.mask(self.bounds + bounds)
        return self.writer.read(self.places, self.start + at, mask, stable=False) if self.places else None

    def put(self, at: Index, bounds: Limits, key: Value, place: Value | None) -> None:
        mask = self.writer.mask(self.bounds + bounds)
        self.writer.write(self.keys, self.start + at, key, mask)
        if self.places and place is not None:
            self.writer.write(self.places, self.start + at, place, mask)

    def result(self, key: Value, place: Value | None) -> Value:
        return key if place is None else self.writer.cast(place, DType.I64)


@dataclass(frozen=True)
class Sorter:
    """Sorts `length` keys, never more than `most`, into `row`. It also uses as many, `spare` elements further on."""

    row: Row
    spare: Index
    length: Index
    most: Index
    lane: Var | None
    gpu: bool
    first: Index = 0  # the position of the first key

    def tiles(self) -> Iterator[tuple[Index, Limits]]:
        return tiles(self.row.writer, self.lane, self.length, self.most, self.gpu)

    def sort(self, key_at: Callable[[Index, Limits], Value]) -> None:
        writer = self.row.writer
        passes = bit_length(writer, maximum(self.length - 1, 0) // (_GPU_RUN if self.gpu else _CPU_RUN))

        def side(steps_left: Index) -> Row:
            return self.row.moved(variable(writer, "side", self.spare + 1, steps_left % 2 * self.spare))

        unsorted, runs = side(passes + 1), side(passes)
        for column, limits in self.tiles():
            unsorted.put(column, limits, key_at(column, limits), None)
        if self.gpu:
            writer.barrier()
            self._rank_tiles(unsorted, runs)
            writer.barrier()
        else:
            self._rank_runs(unsorted, runs, passes)
        if passes == 0:
            return
        with writer.loop("pass", 0, passes, 64) as done:
            source, target = side(passes - done), side(passes - done - 1)
            if not self.gpu:
                self._merge_runs(source, target, passes - done - 1)
            else:
                width = shifted(writer, "shl", _GPU_RUN, done, self.most + _GPU_RUN + 1)
                for column, limits in self.tiles():
                    to, key = merged_place(source, column, limits, width, self.length, self.most)
                    target.put(to, limits, key, source.place(column, limits))
                writer.barrier()

    def _position(self, column: Index) -> Value:
        return self.row.writer.number(self.first + column, DType.I32)

    def _rank_tiles(self, source: Row, target: Row) -> None:
        writer = self.row.writer
        for column, limits in self.tiles():
            key, start = source.key(column, limits), column // _GPU_RUN * _GPU_RUN
            rank = writer.declare(writer.constant(0, DType.I32), writer.lanes_of(key))
            with writer.loop("other", 0, minimum(self.most, _GPU_RUN)) as n:
                exists = (self.length - 1 - start - n,)
                ahead = _goes_first(writer, source.key(start + n, exists), key, column - start - n - 1)
                counts = writer.compute("and", ahead, writer.test(writer.mask(exists)))
                writer.assign(rank, writer.compute("add", rank, writer.cast(counts, DType.I32)))
            target.put(start + variable(writer, "rank", _GPU_RUN + 1, rank), limits, key, self._position(column))

    def _edge(self, run: Index, level: Index) -> Index:
        """Where a run starts, if there are 2**level. Their lengths differ by one at most."""
        return shifted(self.row.writer, "shr", run * self.length, level, self.most + 1)

    def _rank_runs(self, source: Row, target: Row, level: Index) -> None:
        writer = self.row.writer
        count = shifted(writer, "shl", 1, level, self.most + 2)
        static = isinstance(self.length, int)
        shortest, longest = (self.length // count, ceildiv(self.length, count)) if static else (0, _CPU_RUN)
        assert isinstance(shortest, int) and isinstance(longest, int)
        with writer.loop("run", 0, count, self.most + 1) as run:
            start = self._edge(run, level)
            exists = [(self._edge(run + 1, level) - start - 1 - n,) * (n >= shortest) for n in range(longest)]
            last = writer.constant(DType.I64.highest, DType.I64)
            keys = [
                writer.compute("select", writer.test(writer.mask(bounds)), source.key(start + n, bounds), last)
                for n, bounds in enumerate(exists)
            ]
            places = [self._position(start + n) for n in range(longest)]
            if target.places:
                _put_by_rank(target.moved(start), keys, places, exists)
            else:
                _put_by_network(target.moved(start), keys, exists)

    def _merge_runs(self, source: Row, target: Row, level: Index) -> None:
        """Leaves 2**level runs. A pair that is in order already is only copied."""
        writer = self.row.writer
        with writer.loop("pair", 0, shifted(writer, "shl", 1, level, self.most + 2), self.most + 1) as pair:
            start, middle, end = (self._edge(2 * pair + n, level + 1) for n in range(3))
            mixed = writer.compute("lt", source.key(middle), source.key(middle - 1))
            with writer.when(writer.mask((), mixed)):
                self._merge(source, target, start, middle, end)
            with writer.when(writer.mask((), writer.compute("not", mixed))):
                count = variable(writer, "count", self.most + 1, end - start)
                # A pair has at least _CPU_RUN keys, so its last tile can overlap the one before it.
                lane = self.lane if self.lane and estimate(self.lane.extent) <= _CPU_RUN else None
                step = lane.extent if lane else 1
                with writer.loop("copy", 0, ceildiv(count, step), self.most) as number:
                    column = start + minimum(number * step, count - step) + (lane or 0)
                    target.put(column, (), source.key(column), source.place(column))

    def _merge(self, source: Row, target: Row, start: Index, middle: Index, end: Index) -> None:
        """Each end takes half of the keys, so neither can use up a run before its last step."""
        writer = self.row.writer
        compute, one = writer.compute, writer.number(1)
        # The cursors count from the start of the memory, which takes an addition out of each step's chain.
        whole = replace(source, start=0)

        def index(cursor: Value) -> Index:
            return variable(writer, "at", _ANYWHERE, cursor)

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
        half = variable(writer, "half", self.most, (end - start) // 2)
        with writer.loop("step", 0, half, self.most) as step:
            keys = [whole.key(index(cursor)) for cursor in cursors]
            take(start + step, cursors[0], cursors[1], keys[0], keys[1], True)
            take(end - 1 - step, cursors[2], cursors[3], keys[2], keys[3], False)
        with writer.when(writer.mask([end - start - 2 * half - 1])):
            left_over = index(compute("select", compute("le", cursors[0], cursors[2]), *cursors[:2]))
            target.put(start + half, (), whole.key(left_over), whole.place(left_over))


def _put_by_network(target: Row, keys: list[Value], exists: Sequence[Limits]) -> None:
    """Equal keys may change places, which only shows if they carry positions."""
    compute = target.writer.compute
    for a, b in _NETWORK:
        if b < len(keys):
            keys[a], keys[b] = compute("min", keys[a], keys[b]), compute("max", keys[a], keys[b])
    for n, key in enumerate(keys):
        target.put(n, exists[n], key, None)


def _put_by_rank(target: Row, keys: Sequence[Value], places: Sequence[Value], exists: Sequence[Limits]) -> None:
    writer = target.writer
    compute, ranks = writer.compute, [writer.number(n) for n in range(len(keys))]

    def put() -> None:
        for key, place, rank, bounds in zip(keys, places, ranks, exists, strict=True):
            target.put(variable(writer, "rank", len(keys), rank), bounds, key, place)

    mixed = writer.constant(False, DType.BOOL)
    for key, following in pairwise(keys):
        mixed = compute("or", mixed, compute("lt", following, key))
    with writer.when(writer.mask((), compute("not", mixed))):
        put()
    with writer.when(writer.mask((), mixed)):
        held = [writer.declare(key) for key in keys]  # or else the comparisons would move out of the condition
        for a, b in combinations(range(len(keys)), 2):
            swap = writer.cast(compute("lt", held[b], held[a]), DType.I64)
            ranks[a], ranks[b] = compute("add", ranks[a], swap), compute("sub", ranks[b], swap)
        put()


def _goes_first(writer: Writer, other: Value, key: Value, was_first: Index) -> Value:
    """Whether `other` belongs before `key`. It wins a tie where `was_first` is at least zero."""
    wins_ties = writer.test(writer.mask([was_first]))
    return writer.compute("select", wins_ties, writer.compute("le", other, key), writer.compute("lt", other, key))


def merged_place(
    row: Row, column: Index, limits: Limits, width: Index, length: Index, most: Index
) -> tuple[Index, Value]:
    """Where the key in `column` goes when runs of `width` are merged in pairs, and that key."""
    writer = row.writer
    key = row.key(column, limits)
    run = variable(writer, "run", most + 1, minimum(column // width, most))
    is_second, other = run % 2, (run + 1 - run % 2 * 2) * width
    count = writer.number(maximum(minimum(length - other, width), 0), DType.I32)

    def goes_on(at: Index, searching: Value) -> Value:
        return _goes_first(writer, row.key(other + at, limits, searching), key, is_second - 1)

    (ahead,) = bisect(writer, count, most, bit_length(writer, width), writer.lanes_of(key), goes_on)
    return column - is_second * width + variable(writer, "ahead", most + 1, ahead), key


def merge_stretch(
    row: Row, start: Index, count: Index, width: Index, length: Index, put: Callable[[Index, Value, Value | None], None]
) -> None:
    """On a CPU: `count` keys from `start` of what merging runs of `width` in pairs gives. They lie within one pair."""
    writer = row.writer
    compute = writer.compute
    pair = variable(writer, "pair", length + 1, minimum(start // (2 * width) * (2 * width), length))
    middle, end = minimum(pair + width, length), minimum(pair + 2 * width, length)
    # Of the keys that come before `start`, this many are surely from the first run, and a search finds the rest.
    before = minimum(start, length) - pair
    sure = variable(writer, "sure", length + 1, maximum(before - (end - middle), 0))

    def goes_on(at: Index, searching: Value) -> Value:
        second = row.key(middle + before - sure - at - 1, (), searching)
        return compute("le", row.key(pair + sure + at, (), searching), second)

    doubtful = writer.number(minimum(before, middle - pair) - sure)
    (found,) = bisect(writer, doubtful, length, bit_length(writer, width), (), goes_on)
    taken = sure + variable(writer, "found", length + 1, found)
    left, right = writer.declare(writer.number(pair + taken)), writer.declare(writer.number(middle + before - taken))
    with writer.loop("step", 0, count, length) as step:
        i, j = (variable(writer, "at", length + 1, cursor) for cursor in (left, right))
        a, b = row.key(i, (middle - 1 - i,)), row.key(j, (end - 1 - j,))
        smaller = compute("and", compute("lt", b, a), writer.test(writer.mask([end - 1 - j])))
        from_right = compute("or", smaller, writer.test(writer.mask([i - middle])))
        chosen = variable(writer, "at", length, compute("select", from_right, right, left))
        put(start + step, row.key(chosen), row.place(chosen))
        writer.assign(right, compute("add", right, writer.cast(from_right, DType.I64)))
        writer.assign(left, compute("add", left, writer.cast(compute("not", from_right), DType.I64)))
