"""Finds reads that give each element to a run of neighbours, as those of packed weights and of their scales do.

Triton would load every neighbour's copy apart. Reading the run once makes the load contiguous, and so wide.
"""

import math
from dataclasses import dataclass

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, calls, evaluate, leaves, substitute, tighten


@dataclass(frozen=True)
class Repeats:
    """The same read over `coarse`, each of whose values stands for `times` of `lane`."""

    lane: Var
    coarse: Var
    times: int
    offset: Index
    bounds: tuple[Index, ...]
    needs_mask: bool  # the read's own mask also chooses within a run


def _over_runs(read: ir.Read, lane: Var, times: int) -> Repeats | None:
    assert isinstance(lane.extent, int)
    coarse, fine = Var(f"{lane.name}/{times}", lane.extent // times), Var("/", times)
    offset = substitute(read.offset, {lane: coarse * times + fine})
    bounds = [tighten(substitute(bound, {lane: coarse * times + fine})) for bound in read.mask.bounds]
    within = [bound for bound in bounds if fine in leaves(bound)]
    if fine in leaves(offset) or any(len(leaves(bound)) > 1 for bound in within):
        return None
    # So long as some place in each run is read, the element may be read for all of them.
    if not any(all(evaluate(bound, {fine: place}) >= 0 for bound in within) for place in range(times)):
        return None
    return Repeats(lane, coarse, times, offset, tuple(x for x in bounds if x not in within and x != 0), bool(within))


def _repeats(read: ir.Read, bound: set[Var]) -> Repeats | None:
    mentioned = leaves(read.offset).union(*map(leaves, read.mask.bounds))
    if read.mask.flag or not bound.isdisjoint(mentioned):
        return None
    for call in calls(read.offset):
        for lane in (lane for lane in read.result.lanes if lane in call.leaves):
            times = math.gcd(call.b, lane.extent) if isinstance(call.b, int) and isinstance(lane.extent, int) else 1
            if call.op == "//" and 1 < times != lane.extent and (found := _over_runs(read, lane, times)):
                return found
    return None


def repeating_reads(kernel: ir.Kernel) -> dict[ir.Read, Repeats]:
    """Spreading a tile out again has a cost, which is taken to be worth it only beside a Dot or packed bytes."""
    everything = list(ir.statements(kernel.body))
    hides_lanes = set(kernel.lanes)
    for bind in (statement for statement in everything if isinstance(statement, ir.Bind)):
        if hides_lanes.intersection(bind.value.lanes if isinstance(bind.value, ir.Register) else leaves(bind.value)):
            hides_lanes.add(bind.var)
    bound = hides_lanes.difference(kernel.lanes)
    found = {read: repeats for read in everything if type(read) is ir.Read and (repeats := _repeats(read, bound))}
    packed = any(
        read.memory.dtype.size == 1 and repeats.times <= 4 for read, repeats in found.items()
    )  # 2 bits or more
    return found if packed or any(isinstance(statement, ir.Dot) for statement in everything) else {}
