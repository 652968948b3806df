"""Indices and masks as Triton, written so that its analysis sees which accesses are contiguous and aligned."""

import keyword
import re
from dataclasses import dataclass
from typing import TypeAlias

from castiron.ir.index import (
    Atom,
    Call,
    Index,
    Symbol,
    Var,
    calls,
    interval,
    leaves,
    nonnegative,
    ordered_terms,
    product,
    total,
)

Lanes: TypeAlias = tuple[Var, ...]

_RESERVED = re.compile(r"[bpv][0-9]+|_.*|tl|triton|libdevice|float|range|status|site")


@dataclass(frozen=True)
class Name:
    text: str
    lanes: Lanes
    long: str  # the same as an int64


def shape(lanes: Lanes) -> str:
    return f"[{', '.join(str(lane.extent) for lane in lanes)}]"


def expand(text: str, own: Lanes, lanes: Lanes) -> str:
    """A tile with dimensions of size one for the lanes that it lacks. Scalars broadcast as they are."""
    if not own or own == lanes:
        return text
    return f"{text}[{', '.join(':' if lane in own else 'None' for lane in lanes)}]"


def _parts(index: Index) -> list[Index]:
    """Every sum that is computed on the way."""
    return [index, *(part for call in calls(index) for part in (call.a, call.b))]


def fits_int32(index: Index) -> bool:
    return all(abs(end) < 2**31 for part in _parts(index) for end in interval(part))


class Indices:
    """Knows the name and the lanes of each size and variable. A tile has one dimension for each of its own lanes."""

    def __init__(self, lanes: Lanes, wide: bool) -> None:
        self.lanes, self.wide = lanes, wide
        self.type = "tl.int64" if wide else "tl.int32"
        self.names: dict[Atom, Name] = {}
        self._taken: set[str] = set()

    def fresh(self, hint: str) -> str:
        name = hint = re.sub(r"\W", "_", hint, flags=re.ASCII)
        if not hint.isidentifier() or keyword.iskeyword(hint) or _RESERVED.fullmatch(hint):
            name = hint = "x" + hint
        count = 1
        while name in self._taken:
            name, count = f"{hint}_{count}", count + 1
        self._taken.add(name)
        return name

    def define(self, atom: Symbol | Var, lanes: Lanes = (), long: str | None = None) -> str:
        """A name for `atom`, to which the caller gives a value of `self.type`."""
        text = self.fresh(atom.name)
        self.names[atom] = Name(text, lanes, text if self.wide else long or f"{text}.to(tl.int64)")
        return text

    def lanes_of(self, *indices: Index, also: Lanes = ()) -> Lanes:
        found = {lane for index in indices for leaf in leaves(index) for lane in self.names[leaf].lanes}
        return tuple(lane for lane in self.lanes if lane in found or lane in also)

    def is_long(self, *indices: Index) -> bool:
        """Whether int64 is needed: Triton refuses a literal that the tile beside it can't hold."""
        factors = (factor for index in indices for part in _parts(index) for _, factor in ordered_terms(part))
        return self.wide or any(abs(factor) >= 2**31 for factor in factors)

    def text(self, index: Index, lanes: Lanes = (), long: bool | None = None) -> str:
        """A sum that broadcasts against tiles of `lanes`. A constant is a Python number."""
        long = self.is_long(index) if long is None else long
        # Scalars are added first, while that is one addition and not one for each element.
        terms = sorted(ordered_terms(index), key=lambda term: [self.lanes.index(x) for x in self.lanes_of(*term[0])])
        parts = []
        for monomial, factor in terms:
            atoms = [self._atom(atom, lanes, long) for atom in sorted(monomial, key=lambda x: len(self.lanes_of(x)))]
            factors = atoms if abs(factor) == 1 and atoms else [str(abs(factor)), *atoms]
            parts.append(("- " if factor < 0 else "+ ") + " * ".join(factors))
        return re.sub(r"^\+ |(?<=^-) ", "", " ".join(parts)) or "0"

    def tile(self, index: Index, lanes: Lanes = (), long: bool | None = None) -> str:
        """Like `text`, but never a Python number, and in brackets if it is a sum or a product."""
        long = self.is_long(index) if long is None else long
        if isinstance(index, int):
            return f"tl.full([], {index}, tl.int{64 if long else 32})"
        return self._operand(index, lanes, long)

    def _operand(self, index: Index, lanes: Lanes, long: bool) -> str:
        text = self.text(index, lanes, long)
        return text if isinstance(index, int | Atom) else f"({text})"

    def _atom(self, atom: Atom, lanes: Lanes, long: bool) -> str:
        if not isinstance(atom, Call):
            name = self.names[atom]
            return expand(name.long if long else name.text, name.lanes, lanes)
        own = self.lanes_of(atom)
        a, b = atom.a, atom.b
        if atom.op in ("min", "max"):
            text = f"tl.{atom.op}imum({self.tile(a, own, long)}, {self.tile(b, own, long)})"
        elif nonnegative(a) and (nonnegative(b - 1) or _is_extent(a, b)):
            text = f"({self._operand(a, own, long)} {atom.op} {self._operand(b, own, long)})"
        else:
            function = "_floor_divide" if atom.op == "//" else "_floor_modulo"
            text = f"{function}({self.tile(a, own, long)}, {self.tile(b, own, long)})"
        return expand(text, own, lanes)

    def holds(self, bound: Index, lanes: Lanes) -> str:
        """bound >= 0. Triton only sees that it is constant along runs if it reads `moving < limit` or `>=`."""
        if isinstance(bound, int):
            return f"tl.full([], {bound >= 0}, tl.int1)"
        own = self.lanes_of(bound)
        terms = [(product([factor, *m]), factor) for m, factor in ordered_terms(bound) if m]
        moving = [(term, factor) for term, factor in terms if not own or own[-1] in self.lanes_of(term)]
        left, long = total(term for term, _ in moving), self.is_long(bound, bound + 1)
        if moving[0][1] < 0:
            text = f"({self.text(-left, own, long)} < {self.text(bound - left + 1, own, long)})"
        else:
            text = f"({self.text(left, own, long)} >= {self.text(left - bound, own, long)})"
        return expand(text, own, lanes)


def _is_extent(a: Index, b: Index) -> bool:
    """Whether b is a size that divides a loop variable. It then can't be zero where the quotient matters."""
    return not isinstance(a, int) and a.varies and nonnegative(b) and (isinstance(b, int) or not b.varies)
