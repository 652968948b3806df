"""Indices and masks as C expressions."""

import re
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.index import (
    Atom,
    Call,
    Index,
    Symbol,
    Var,
    calls,
    coefficient,
    leaves,
    nonnegative,
    ordered_terms,
    product,
    substitute,
    terms_of,
    total,
)
from castiron.targets.cpu.values import Code, Held, integer

_SHORT = 64  # characters; a longer division, remainder, minimum or maximum gets a variable


@dataclass(frozen=True)
class Condition:
    """A mask in two pieces, of which either may be missing: a test that holds for all lanes or none, and the rest."""

    uniform: str | None
    by_lane: Held | None


class Indices:
    """Knows what each variable is called, and which of them differ from lane to lane."""

    def __init__(self, code: Code, lane: Var | None) -> None:
        self.code = code
        self.lane = lane
        self.lanes = lane.extent if lane and isinstance(lane.extent, int) else 1
        self._names: dict[Atom, str] = {}
        self._arrays: set[Atom] = set()  # variables that have an element for each lane
        self._aliases: dict[Atom, Index] = {lane: 0} if lane and self.lanes == 1 else {}

    def declare(self, var: Symbol | Var) -> str:
        self._arrays.discard(var)
        self._aliases.pop(var, None)
        self._names[var] = self.code.fresh(re.sub("[^A-Za-z0-9]|^[0-9]+", "", var.name) or "n")
        return self._names[var]

    def bind(self, var: Var, value: Index | Held) -> None:
        if isinstance(value, Held):
            value = self.code.cast(value, DType.I64)
            if value.lanes == 1:
                self.code.line(f"i64 {self.declare(var)} = {value.text};")
            else:
                value = self.code.named(value)
                self.code.line(f"i64 {self.declare(var)}[] = {{{', '.join(map(value.lane, range(self.lanes)))}}};")
                self._arrays.add(var)
        elif self.varies(value):
            self._aliases[var] = self._resolve(value)  # so that a later access can see that it is contiguous
        else:
            text = self.text(value)
            self.code.line(f"i64 {self.declare(var)} = {text};")

    def _resolve(self, index: Index) -> Index:
        return index if leaves(index).isdisjoint(self._aliases) else substitute(index, self._aliases)

    def varies(self, index: Index) -> bool:
        found = leaves(self._resolve(index))
        return self.lane in found or not found.isdisjoint(self._arrays)

    def split(self, index: Index) -> tuple[Index, Index]:
        """The terms that all lanes share, and the others."""
        index = self._resolve(index)
        moving = total(product((c, *m)) for m, c in terms_of(index).items() if any(map(self.varies, m)))
        return index - moving, moving

    def step(self, index: Index) -> int | None:
        """The difference between one lane and the next, if that is a constant."""
        index = self._resolve(index)
        if not leaves(index).isdisjoint(self._arrays):
            return None
        step = coefficient(index, self.lane) if self.lane else 0
        return step if isinstance(step, int) else None

    def text(self, index: Index, lane: int | str = 0) -> str:
        """The value in one lane, as an int64."""
        terms = []
        for monomial, factor in ordered_terms(self._resolve(index)):
            factors = [self._atom(atom, lane) for atom in monomial]
            terms.append(" * ".join(factors if factor == 1 and factors else [*factors, integer(factor)]))
        return " + ".join(terms).replace("+ -", "- ") or "0"

    def _atom(self, atom: Atom, lane: int | str) -> str:
        if atom == self.lane:
            return f"(i64){lane}"
        if not isinstance(atom, Call):
            return f"{self._names[atom]}[{lane}]" if atom in self._arrays else self._names[atom]
        key = atom, self.varies(atom) and str(lane)
        if key not in self.code.known:
            text = self._call(atom, lane)
            if len(text) <= _SHORT:
                return text
            self.code.known[key] = self.code.fresh("index")
            self.code.line(f"i64 {self.code.known[key]} = {text};")
        return self.code.known[key]

    def _call(self, atom: Call, lane: int | str) -> str:
        a, b = self.text(atom.a, lane), self.text(atom.b, lane)
        if atom.op in ("min", "max"):
            return f"{atom.op}_i64x1({a}, {b})"
        if (isinstance(atom.b, int) or not atom.b.varies) and nonnegative(atom.b - 1) and nonnegative(atom.a):
            return f"(i64)((u64)({a}) {atom.op[0]} (u64)({b}))"
        return f"{'floordiv' if atom.op == '//' else 'modulo'}_i64x1({a}, {b})"

    def each_lane(self, index: Index) -> list[str]:
        """The value in every lane. An involved one is worked out in a loop, which the C compiler reads only once."""
        index = self._resolve(index)
        if sum(map(self.varies, calls(index))) <= 2:
            return [self.text(index, lane) for lane in range(self.lanes)]
        array = self.code.fresh("lanes")
        self.code.line(f"i64 {array}[{self.lanes}];")
        self.code.line(f"for (int k = 0; k < {self.lanes}; k++) {{")
        self.code.line(f"{array}[k] = {self.text(index, 'k')};")
        self.code.line("}")
        return [f"{array}[{lane}]" for lane in range(self.lanes)]

    def number(self, index: Index, dtype: DType) -> Held:
        code, step = self.code, self.step(index)
        wide = DType.I64 if dtype.size == 8 or not dtype.is_integer else DType.I32
        start = Held(wide, (f"((i{8 * wide.size})({self.text(self.split(index)[0])}))",))
        if step == 0:
            return code.cast(start, dtype)
        moving = self.split(index)[1]
        lanes = [integer(step * lane) for lane in range(self.lanes)] if step else self.each_lane(moving)
        return code.cast(code.apply("add", start, code.from_lanes(wide, lanes)), dtype)

    def _without_division(self, bound: Index) -> Index:
        """A bound on a quotient of the lane, as the same bound on its dividend."""
        shared, moving = self.split(bound)
        for sign in (1, -1):
            call = moving * sign
            if isinstance(call, Call) and call.op == "//" and isinstance(call.b, int) and call.b > 0:
                return shared * call.b + (call.a if sign == 1 else call.b - 1 - call.a)
        return bound

    def condition(self, bounds: tuple[Index, ...], flag: Held | None) -> Condition:
        tests = [flag.text] if flag and flag.lanes == 1 else []
        masks = [flag.text] if flag and flag.lanes > 1 else []
        for bound in map(self._without_division, bounds):
            step = self.step(bound)
            if step == 0:
                tests.append(f"{self.text(bound)} >= 0")
            elif step is not None and abs(step) < 1 << 24:
                masks.append(f"ramp_i32x{self.lanes}({step}, {self.text(self.split(bound)[0])})")
            else:
                lanes = [f"-({value} >= 0)" for value in self.each_lane(bound)]
                masks.append(self.code.from_lanes(DType.BOOL, lanes).text)
        by_lane = Held(DType.BOOL, (f"({' & '.join(masks)})",), self.lanes) if masks else None
        return Condition(" && ".join(tests) or None, by_lane)
