"""Decides which tiles are kept in scratch, and how they lie there. The rest are computed where they are used."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, round_up, total
from castiron.kernels.writer import Writer, mentions

_LINE = 64  # bytes in a cache line


@dataclass(frozen=True)
class Buffer:
    memory: ir.Scratch
    strides: Mapping[Var, Index]  # the last lane's is 1
    starts: Mapping[Var, Index]  # the value of each lane at the first element

    @property
    def contiguous(self) -> Var:
        return list(self.strides)[-1]

    def offset(self, places: Mapping[Any, Index]) -> Index:
        return total((places[lane] - self.starts[lane]) * stride for lane, stride in self.strides.items())


def allocate(writer: Writer, like: ir.Register, ranges: Sequence[ir.Limit], units: Mapping[Var, int]) -> Buffer:
    """Loops run on to the next multiple of a lane's unit, so there is room for that."""
    size: Index = 1
    strides: dict[Var, Index] = {}
    for each in reversed(ranges):
        unit, is_last = units[each.lane], not strides
        if isinstance(size, int) and size * like.dtype.size > 2 * _LINE and size * like.dtype.size % (2 * _LINE) == 0:
            size += _LINE // like.dtype.size  # rows an odd number of lines apart use all the sets of a cache
        strides = {each.lane: size} | strides
        size *= round_up(each.most, unit) + (0 if is_last else unit)
    return Buffer(writer.scratch(like.dtype, size), strides, {each.lane: each.start for each in ranges})


def loop_units(kernel: ir.Kernel, width: int) -> dict[Var, int]:
    """For each lane, a multiple of every step that a loop along it may take."""
    units = dict.fromkeys(kernel.lanes, width)
    for dot in ir.statements(kernel.body):
        if isinstance(dot, ir.Dot) and dot.micro:
            for lane, step in zip(dot.result.lanes, (dot.micro.rows, dot.micro.columns), strict=True):
                units[lane] = math.lcm(units[lane], step)
    return units


class Dataflow:
    """Of a kernel's tiles. A *sink* is a statement that gets loops of its own; the others are fused into its loops."""

    def __init__(self, kernel: ir.Kernel) -> None:
        self._order = list(ir.statements(kernel.body))
        self.tiled: set[Any] = {*kernel.lanes} - {kernel.vector}  # and all that has one of them
        self.reads: dict[int, list[Any]] = {}  # by the statement's id
        self.stored: set[object] = set()
        self.sinks: dict[object, set[int]] = defaultdict(set)  # the positions of those that use a value
        self._changes: dict[object, list[int]] = defaultdict(list)
        self._accumulated: set[object] = set()  # what comes from a Dot, a Fold or an Assign, and is costly to repeat
        for position, s in enumerate(self._order):
            if isinstance(s, ir.Assign | ir.Write):
                self._changes[s.register if isinstance(s, ir.Assign) else s.memory].append(position)
        for s in self._order:
            made = results(s)
            reads = self.reads[id(s)] = [x for x in mentions(s) if x not in made]
            if isinstance(s, ir.Bind) and not self.tiled.isdisjoint(reads):
                self.tiled.add(s.var)
            self.tiled.update(x for x in made if not self.tiled.isdisjoint(getattr(x, "lanes", ())))
            is_source = isinstance(s, ir.Dot | ir.Fold) or any(x in self._changes for x in made)
            if is_source or not self._accumulated.isdisjoint(reads):
                self._accumulated |= self.tiled.intersection(made)
        for position, s in reversed(list(enumerate(self._order))):
            made, sinks = results(s), {position}
            if made and made[0] in self.tiled:
                used_by = set().union(*(self.sinks[x] for x in made))
                if self._needs_storing(s, position, used_by):
                    assert not isinstance(s, ir.Bind | ir.Deinterleave), "its operand changes while it is needed"
                    self.stored.update(made)
                else:
                    sinks = used_by
            for x in self.reads[id(s)]:
                self.sinks[x] |= sinks

    def dies_in(self, tile: object, sinks: Sequence[ir.Statement]) -> bool:
        """Whether it is never assigned, and the last use of it in the text is one of these."""
        return tile not in self._changes and id(self._order[max(self.sinks[tile])]) in map(id, sinks)

    def _needs_storing(self, s: ir.Statement, position: int, sinks: set[int]) -> bool:
        made = results(s)[0]
        if isinstance(s, ir.Dot | ir.Fold | ir.Stage) or made in self._changes:
            return True
        changes = [at for x in self.reads[id(s)] for at in self._changes.get(x, ()) if at > position]
        if changes and sinks and min(changes) < self._last_use(position, max(sinks)):
            return True
        if not isinstance(s, ir.Compute | ir.Declare) or made not in self._accumulated:
            return False
        users = [self._order[at] for at in sinks]
        if any(isinstance(user, ir.Dot) and made in (user.left, user.right) for user in users):
            return True
        return len(users) > 1 and not all(isinstance(user, ir.Write | ir.Fail) for user in users)  # which share loops

    def _last_use(self, definition: int, use: int) -> int:
        """A use in a loop that starts after the definition comes round again, until the loop's end."""
        loops = ((at, s) for at, s in enumerate(self._order[:use]) if at > definition and isinstance(s, ir.For))
        return max([use, *(end for at, s in loops if (end := at + 1 + len(list(ir.statements(s.body)))) > use)])


def results(s: ir.Statement) -> tuple[Any, ...]:
    if isinstance(s, ir.Deinterleave | ir.Transpose):
        return s.results
    made = s.var if isinstance(s, ir.Bind | ir.For) else getattr(s, "result", None)
    return () if made is None else (made,)
