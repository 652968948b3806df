"""Bounds how much moving steps may add to a program's peak memory."""

from collections.abc import Iterator, Sequence, Set
from itertools import accumulate

from castiron.ir.index import estimate
from castiron.ir.program import Invoke, Program
from castiron.ir.target import Target
from castiron.plan.memory import buffers_of, size_of

_GROWTH = 0.025  # of the peak, for tensors and again for the workspace


class _RangeMinima:
    """A segment tree of numbers that can be lowered, and searched for the least, over a range."""

    def __init__(self, values: Sequence[float]) -> None:
        self._size, self._least, self._lowered = len(values), min(values), 0.0
        middle = len(values) // 2
        self._halves = [(0, _RangeMinima(values[:middle])), (middle, _RangeMinima(values[middle:]))] if middle else []

    def least(self, start: int, stop: int) -> float:
        if stop <= 0 or start >= self._size:
            return float("inf")
        if start <= 0 and stop >= self._size:
            return self._least
        return min(half.least(start - first, stop - first) for first, half in self._halves) - self._lowered

    def lower(self, start: int, stop: int, amount: float) -> None:
        if start <= 0 and stop >= self._size:
            self._least -= amount
            self._lowered += amount
        elif stop > 0 and start < self._size:
            for first, half in self._halves:
                half.lower(start - first, stop - first, amount)
            self._least = min(half._least for _, half in self._halves) - self._lowered


class MemoryBudget:
    """For one device. Times are the numbers of the program's steps.

    A buffer that lives longer is charged for the extra time, against a few percent of the peak. One that is returned is
    alive at the end anyway, so it may also use whatever room there is below the peak. The workspace stays allocated
    throughout, so its growth at any time adds to the peak, and it has an account of its own.
    """

    def __init__(self, program: Program, device: str, target: Target) -> None:
        self._end = len(program.steps)
        self._returned = program.returned_buffers
        self._inputs = inputs = {*program.inputs.values(), *program.constants}
        self._lives: dict[int, tuple[int, int]] = {}
        for time, step in enumerate(program.steps):
            for buffer in (n for n in buffers_of(step) if program.buffers[n].device == device):
                self._lives[buffer] = self._lives.get(buffer, (0 if buffer in inputs else time, 0))[0], time
        # An input may be freed after its last use, as a saved activation is, unless the caller must see it again.
        lasting = self._returned | {program.inputs[n] for n in program.written if n in program.inputs}
        self._lives |= {n: (self._lives[n][0], self._end) for n in lasting if n in self._lives}
        self._sizes = {n: estimate(size_of(program.buffers[n])) for n in self._lives}

        changes = [0] * (self._end + 2)
        for buffer, (first, last) in self._lives.items():
            changes[first] += self._sizes[buffer]
            changes[(self._end if buffer in inputs else last) + 1] -= self._sizes[buffer]
        live, small = list(accumulate(changes[:-1])), target.heuristics.largest_in_workspace
        peak = max(live)
        spare = max(_GROWTH * peak, small)
        self._spare, self._workspace = _RangeMinima([spare] * len(live)), _RangeMinima([spare] * len(live))
        self._room = _RangeMinima([peak + spare - x for x in live])
        lent = {buffer for step in program.steps if isinstance(step, Invoke) for buffer in buffers_of(step)}
        self._in_workspace = {n for n, size in self._sizes.items() if size <= small} - inputs - lent - self._returned

    def move(self, reads: Set[int], writes: Set[int], old: int, new: int) -> bool:
        """Accounts for a step that moves past others with which it has no conflict, if the budget allows that."""
        lives = {x: (min(self._lives[x][0], new), max(self._lives[x][1], new)) for x in reads | writes}
        for buffer in writes - self._inputs:
            if self._lives[buffer][0] == old:  # it is allocated where the step is
                lives[buffer] = new, lives[buffer][1]
        charges = [charge for buffer, life in lives.items() for charge in self._charges(buffer, *life)]
        for account, start, stop, size in charges:
            account.lower(start, stop, size)
        if any(account.least(start, stop) < 0 for account, start, stop, _ in charges):
            for account, start, stop, size in charges:
                account.lower(start, stop, -size)
            return False
        self._lives |= lives
        return True

    def _charges(self, buffer: int, first: int, last: int) -> Iterator[tuple[_RangeMinima, int, int, int]]:
        """For a buffer's new life: each account with a range of time, and the bytes by which memory grows in that."""
        (was_first, was_last), size = self._lives[buffer], self._sizes[buffer]
        for start, stop, change in (first, was_first, size), (was_first, first, -size), (was_last + 1, last + 1, size):
            if buffer in self._in_workspace:
                accounts = [self._workspace]
            else:
                accounts = [self._room] if buffer in self._returned and change > 0 else [self._room, self._spare]
            yield from ((account, start, stop, change) for account in accounts if start < stop)
