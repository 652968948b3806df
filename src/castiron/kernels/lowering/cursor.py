"""Computes tiles at one position of a loop nest: an element, or a SIMD vector of them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from castiron.ir import kernel as ir
from castiron.ir.index import Atom, Call, Index, Var, coefficient, leaves, nonnegative, recombine, substitute, terms_of
from castiron.kernels.lowering.bufferize import Buffer, Dataflow
from castiron.kernels.writer import Writer


def is_multiple(index: Index, unit: int) -> bool:
    """It sees into the minimum that cuts a last block short."""
    for monomial, factor in terms_of(index).items():
        call = monomial[0] if len(monomial) == 1 else None
        ends = (call.a, call.b) if isinstance(call, Call) and call.op in ("min", "max") else ()
        if factor % unit and not (ends and all(is_multiple(end * factor, unit) for end in ends)):
            return False
    return True


@dataclass
class Tiles:
    """What is known of a kernel's tiles at the statement that is being lowered."""

    flow: Dataflow
    lanes: tuple[Var, ...]
    vector: Var
    width: int
    ranges: dict[Var, ir.Limit]
    fused: dict[Any, ir.Statement] = field(default_factory=dict)  # the definitions of those that aren't in scratch
    buffers: dict[Any, Buffer] = field(default_factory=dict)

    def inputs(self, statements: Iterable[ir.Statement]) -> list[Any]:
        """All that the statements read, and that the tiles which are fused into them read."""
        found, pending = dict[Any, None](), list(statements)
        for s in pending:
            pending += [self.fused[x] for x in self.flow.reads[id(s)] if x in self.fused and x not in found]
            found |= dict.fromkeys(self.flow.reads[id(s)])
        return list(found)


@dataclass
class Cursor:
    tiles: Tiles
    writer: Writer
    places: Mapping[Atom, Index] = field(default_factory=dict)  # where each lane stands
    # Lanes that are known to be within their Limit wherever these bounds hold. The others may be past it.
    within: Mapping[Var, tuple[Index, ...]] = field(default_factory=dict)
    buffers: Mapping[Any, Buffer] = field(default_factory=dict)  # transposed copies, in place of the kernel's own
    values: dict[Any, Any] = field(default_factory=dict)

    def at(self, lane: Var, place: Index, bounds: tuple[Index, ...] | None = ()) -> "Cursor":
        within = {x: found for x, found in {**self.within, lane: bounds}.items() if found is not None}
        return replace(self, places={**self.places, lane: place}, within=within, values={})

    def index(self, index: Index) -> Index:
        moving = [leaf for leaf in leaves(index) if leaf in self.tiles.flow.tiled]
        values: dict[Atom, Index] = {x: self.places[x] if x in self.places else self.value(x) for x in moving}
        return recombine(substitute(index, values)) if moving else index

    def mask(self, mask: ir.Mask, lanes: Iterable[Var] = ()) -> ir.Mask:
        """With the bounds that keep `lanes` within their Limits, and without those that the Limits imply."""
        kept = [self.index(bound) for bound in mask.bounds if not self._is_implied(bound)]
        tails = [bound for lane in lanes for bound in self.within.get(lane, ())]
        return self.writer.mask([*kept, *tails], mask.flag and self.value(mask.flag))

    def _is_implied(self, bound: Index) -> bool:
        for lane in self.within.keys() & leaves(bound):
            if coefficient(bound, lane) == -1:
                own = self.tiles.ranges[lane]
                bound = substitute(bound, {lane: own.start + own.count - 1})
        return nonnegative(bound)

    def value(self, thing: Any) -> Any:
        """Of a register, or as an index, of a variable."""
        if thing not in self.tiles.flow.tiled:
            return thing
        if thing not in self.values:
            buffer = self.buffers.get(thing) or self.tiles.buffers.get(thing)
            if buffer:
                self.values[thing] = self.writer.read(buffer.memory, buffer.offset(self.places))
            else:
                self.values[thing] = self._compute(self.tiles.fused[thing], thing)
        return self.values[thing]

    def _compute(self, s: ir.Statement, made: Any) -> Any:
        writer = self.writer
        match s:
            case ir.Compute(op="cast" | "bitcast"):
                return writer.cast(self.value(s.operands[0]), s.result.dtype, s.op)
            case ir.Compute():
                return writer.compute(s.op, *map(self.value, s.operands))
            case ir.Number():
                return writer.number(self.index(s.index), s.result.dtype)
            case ir.Test():
                return writer.test(self.mask(s.mask))
            case ir.Declare():
                return self.value(s.value)
            case ir.Read():  # scratch has room for a vector that runs past a Limit
                mask = self.mask(s.mask, () if isinstance(s.memory, ir.Scratch) else s.result.lanes)
                return writer.read(s.memory, self.index(s.offset), mask)
            case ir.Bind():
                value = self.value(s.value) if isinstance(s.value, ir.Register) else self.index(s.value)
                return writer.variable(s.var.name.rstrip("0123456789"), s.var.extent, value)
            case ir.Deinterleave():
                part, number = self.places[s.part], s.results.index(made)
                place = number * s.part.extent + part if s.in_runs else part * len(s.results) + number
                return self.at(s.lane, place, None).value(s.value)
        raise AssertionError(f"a {type(s).__name__} can't be fused")
