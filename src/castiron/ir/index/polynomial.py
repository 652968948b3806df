"""Integer polynomials in canonical form, over sizes, loop variables, and calls for what they cannot express."""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from functools import cached_property
from typing import TypeAlias

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class Expr:
    """A sum of integer multiples of products of atoms."""

    # What `ranges` has found out. Neither can go in a table by key, as two symbols of one name may differ in range.
    known_interval: tuple[float, float] | None = None
    known_nonnegative: bool | None = None

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def key(self) -> str:
        parts = ("*".join([str(factor), *[atom.key for atom in monomial]]) for monomial, factor in self.terms.items())
        return "+".join(sorted(parts))

    @cached_property
    def leaves(self) -> frozenset[Symbol | Var]:
        """The sizes and loop variables that the value depends on."""
        return frozenset().union(*(atom.leaves for monomial in self.terms for atom in monomial))

    @cached_property
    def varies(self) -> bool:
        return any(isinstance(leaf, Var) for leaf in self.leaves)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        outermost = (atom for monomial, _ in ordered_terms(self) for atom in monomial if isinstance(atom, Call))
        return tuple(call for atom in outermost for call in (atom, *calls(atom.a), *calls(atom.b)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[object, ...]:
        return from_terms, (self.terms,)

    def __add__(self, other: Index) -> Index:
        if isinstance(other, int):
            return from_terms({**self.terms, (): self.terms.get((), 0) + other}) if other else self
        return total((self, other)) if isinstance(other, Expr) else NotImplemented

    def __mul__(self, other: Index) -> Index:
        if isinstance(other, int):
            return self if other == 1 else from_terms({m: c * other for m, c in self.terms.items()})
        if not isinstance(other, Expr):
            return NotImplemented
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=lambda atom: atom.key))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index) -> Index:
        return self + -other if isinstance(other, int) else _difference(self.terms, other.terms)

    def __rsub__(self, other: Index) -> Index:
        return _difference(terms_of(other), self.terms)

    def __floordiv__(self, other: Index) -> Index:
        return _divide("//", self, other)

    def __rfloordiv__(self, other: Index) -> Index:
        return _divide("//", other, self)

    def __mod__(self, other: Index) -> Index:
        return _divide("%", self, other)

    def __rmod__(self, other: Index) -> Index:
        return _divide("%", other, self)

    def __repr__(self) -> str:
        parts = []
        for monomial, factor in ordered_terms(self):
            names = [repr(atom) for atom in monomial]
            text = "*".join(names if abs(factor) == 1 and names else [str(abs(factor)), *names])
            parts.append(("- " if factor < 0 else "+ ") + text)
        return " ".join(parts).removeprefix("+ ")


Index: TypeAlias = int | Expr


class Atom(Expr):
    def __init__(self, key: str) -> None:
        self.key = key
        self.terms = {(self,): 1}


class Symbol(Atom):
    """An integer that is known at run time, within `low` and `high` (None: no limit). `hint` is a typical value."""

    def __init__(self, name: str, low: int | None = 0, high: int | None = None, hint: int | None = None) -> None:
        super().__init__(name)
        self.name, self.low, self.high, self.hint = name, low, high, hint
        self.leaves = frozenset((self,))

    def __reduce__(self) -> tuple[object, ...]:
        return Symbol, (self.name, self.low, self.high, self.hint)

    def __repr__(self) -> str:
        return self.name


class Var(Atom):
    """A loop variable: at least 0 and below `extent`."""

    def __init__(self, name: str, extent: Index) -> None:
        super().__init__(f"{name}<{key_of(extent)}>")
        self.name, self.extent = name, extent
        self.leaves = frozenset((self,))

    def __reduce__(self) -> tuple[object, ...]:
        return Var, (self.name, self.extent)

    def __repr__(self) -> str:
        return self.name


class Call(Atom):
    """What a polynomial can't express: `op` is "//", "%", "min" or "max". Made by `division`."""

    def __init__(self, op: str, a: Index, b: Index) -> None:
        super().__init__(f"{op}({key_of(a)},{key_of(b)})")
        self.op, self.a, self.b = op, a, b
        self.leaves = leaves(a) | leaves(b)

    def __reduce__(self) -> tuple[object, ...]:
        return Call, (self.op, self.a, self.b)

    def __repr__(self) -> str:
        if self.op in ("min", "max"):
            return f"{self.op}({self.a}, {self.b})"
        a, b = (repr(x) if isinstance(x, int | Atom) else f"({x})" for x in (self.a, self.b))
        return f"({a} {self.op} {b})"


def _divide(op: str, a: Index, b: Index) -> Index:
    from castiron.ir.index.division import FUNCTIONS  # which is built on this module

    return FUNCTIONS[op](a, b)


def _difference(a: Terms, b: Terms) -> Index:
    terms = dict(a)
    for monomial, factor in b.items():
        terms[monomial] = terms.get(monomial, 0) - factor
    return from_terms(terms)


def key_of(index: Index) -> str:
    return str(index) if isinstance(index, int) else index.key


def from_terms(terms: Terms) -> Index:
    """It keeps the dict, which must not change later."""
    if 0 in terms.values():
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
    if not terms:
        return 0
    if len(terms) == 1:
        ((monomial, factor),) = terms.items()
        if not monomial:
            return factor
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return Expr(terms)


def terms_of(index: Index) -> Terms:
    if isinstance(index, int):
        return {(): index} if index else {}
    return index.terms


def ordered_terms(index: Index) -> list[tuple[Monomial, int]]:
    """The terms in an order that doesn't depend on how the sum was built, with the constant last."""
    return sorted(terms_of(index).items(), key=lambda term: (not term[0], [atom.key for atom in term[0]]))


def leaves(index: Index) -> frozenset[Symbol | Var]:
    return frozenset() if isinstance(index, int) else index.leaves


def is_size(index: Index) -> bool:
    """Whether it depends on no loop variable."""
    return isinstance(index, int) or not index.varies


def calls(index: Index) -> tuple[Call, ...]:
    """Every division, remainder, minimum and maximum inside, outermost first."""
    return () if isinstance(index, int) else index.calls


def total(indices: Iterable[Index]) -> Index:
    terms: Terms = {}
    for index in indices:
        for monomial, factor in terms_of(index).items():
            terms[monomial] = terms.get(monomial, 0) + factor
    return from_terms(terms)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def coefficient(index: Index, var: Atom) -> Index | None:
    """How much the value grows when `var` grows by one, or None if that isn't the same everywhere."""
    terms: Terms = {}
    for monomial, factor in terms_of(index).items():
        rest = tuple(atom for atom in monomial if var not in atom.leaves)
        if len(rest) < len(monomial):
            if len(rest) + 1 < len(monomial) or var not in monomial:
                return None
            terms[rest] = factor
    return from_terms(terms)


def multiplier(index: Index, atom: Atom) -> Index:
    """What the atom is multiplied by in the terms that have it."""
    return from_terms({rest: c for m, c in terms_of(index).items() if (rest := _cancel(m, (atom,))) is not None})


def _cancel(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in divisor:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def _rank(monomial: Monomial) -> tuple[int, list[str]]:
    return -len(monomial), [atom.key for atom in monomial]


def exact_quotient(a: Index, b: Index) -> Index | None:
    """The polynomial q with a == q*b, if there is one."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    if a != 0 and not leaves(b) <= leaves(a):
        return None
    divisors, left = terms_of(b), dict(terms_of(a))
    divisor = min(divisors, key=_rank)
    quotient: Terms = {}
    waiting = sorted(left, key=_rank)
    for monomial in waiting:  # which only grows further on
        if not left[monomial]:
            continue
        rest = _cancel(monomial, divisor)
        if rest is None or left[monomial] % divisors[divisor]:
            return None
        times = quotient[rest] = left[monomial] // divisors[divisor]
        for part, factor in divisors.items():
            made = tuple(sorted(rest + part, key=lambda atom: atom.key))
            if made not in left:
                bisect.insort(waiting, made, key=_rank)
            left[made] = left.get(made, 0) - times * factor
    return from_terms(quotient)
