"""What can be proved about the values of an index. "Can't tell" is always a safe answer."""

import math

from castiron.ir.index.polynomial import (
    Atom,
    Call,
    Expr,
    Index,
    Symbol,
    Var,
    exact_quotient,
    is_size,
    key_of,
    leaves,
    ordered_terms,
    product,
    terms_of,
    total,
)


def interval(index: Index) -> tuple[float, float]:
    """Numbers between which the value lies. Either may be infinite."""
    if isinstance(index, int):
        return index, index
    if index.known_interval is None:
        index.known_interval = _atom_interval(index) if isinstance(index, Atom) else _sum_interval(index)
    return index.known_interval


def _sum_interval(index: Expr) -> tuple[float, float]:
    low: float = 0
    high: float = 0
    for monomial, factor in index.terms.items():
        ends: tuple[float, ...] = (factor,)
        for atom in monomial:
            corners = [x * y if x and y else 0 for x in ends for y in interval(atom)]
            ends = (min(corners), max(corners))
        low, high = low + ends[0], high + ends[-1]
    return low, high


def _atom_interval(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return -math.inf if atom.low is None else atom.low, math.inf if atom.high is None else atom.high
    if isinstance(atom, Var):
        return 0, max(interval(atom.extent)[1] - 1, 0)
    assert isinstance(atom, Call)
    (a_low, a_high), (b_low, b_high) = interval(atom.a), interval(atom.b)
    if atom.op in ("min", "max"):
        choose = min if atom.op == "min" else max
        return choose(a_low, b_low), choose(a_high, b_high)
    if b_low < 0 and not (nonnegative(atom.b) or positive_wherever(atom.b, atom.a)):
        return -math.inf, math.inf
    if atom.op == "%":
        return 0, max(b_high - 1, 0)
    if a_low < 0 and nonnegative(atom.a):
        a_low = 0
    if isinstance(atom.b, int):
        return a_low if math.isinf(a_low) else a_low // atom.b, a_high if math.isinf(a_high) else a_high // atom.b
    return min(a_low, 0), max(a_high if math.isinf(a_high) else a_high // max(b_low, 1), 0)


def limit(index: Index, upper: bool) -> Index | None:
    """A bound in terms of sizes alone, or None if none is known."""
    parts: list[Index] = []
    for monomial, factor in terms_of(index).items():
        is_product = len(monomial) > 1 and any(atom.varies for atom in monomial)
        if is_product and any(interval(atom)[0] < 0 for atom in monomial):
            return None
        part: Index = factor
        for atom in monomial:
            bound = _atom_limit(atom, upper == (factor > 0)) if atom.varies else atom
            if is_product and upper != (factor > 0) and (bound is None or not nonnegative(bound)):
                bound = 0  # two lower bounds below zero would multiply to one that is too high
            if bound is None:
                return None
            part = part * bound
        parts.append(part)
    return total(parts)


def _atom_limit(atom: Atom, upper: bool) -> Index | None:
    if isinstance(atom, Var):
        return limit(atom.extent - 1, True) if upper else 0
    assert isinstance(atom, Call)
    if atom.op in ("min", "max"):
        a, b = limit(atom.a, upper), limit(atom.b, upper)
        if a is None or b is None:
            return (b if a is None else a) if upper == (atom.op == "min") else None
        return minimum(a, b) if atom.op == "min" else maximum(a, b)
    if not is_size(atom.b) or not positive_wherever(atom.b, atom.a):
        return None
    if atom.op == "%":
        return atom.b - 1 if upper else 0
    a = limit(atom.a, upper)
    if a is None:
        return None
    if isinstance(a, int) and isinstance(atom.b, int):
        return a // atom.b
    for rest in (0, atom.b - 1):
        if (quotient := exact_quotient(a - rest, atom.b)) is not None:
            return quotient
    return Call("//", a, atom.b)


def positive_wherever(size: Index, index: Index) -> bool:
    """Whether the size is positive wherever `index` has a value: a loop that runs has no factor of zero."""
    if interval(size)[0] > 0 or nonnegative(size - 1):
        return True
    others = (exact_quotient(leaf.extent, size) for leaf in leaves(index) if isinstance(leaf, Var))
    return any(other is not None and (nonnegative(size) or nonnegative(other)) for other in others)


def nonnegative(index: Index) -> bool:
    """True only if the value is never below zero."""
    if isinstance(index, int):
        return index >= 0
    if index.known_nonnegative is None:
        low, high = interval(index)
        index.known_nonnegative = low >= 0 or (high >= 0 and _prove_nonnegative(index))
    return index.known_nonnegative


def _prove_nonnegative(index: Expr) -> bool:
    if index.varies and (least := limit(index, upper=False)) is not None and nonnegative(least):
        return True
    for monomial, factor in ordered_terms(index):
        atom = monomial[0] if len(monomial) == 1 else None
        if isinstance(atom, Call) and atom.op in ("min", "max"):
            cases = (nonnegative(index + (x - atom) * factor) for x in (atom.a, atom.b))
            return any(cases) if (atom.op == "max") == (factor > 0) else all(cases)
        if isinstance(atom, Call) and atom.op == "//" and isinstance(atom.b, int) and atom.b > 0:
            times_b = atom.a - (atom.b - 1 if factor > 0 else 0)  # the worst case of the quotient, times its divisor
            if nonnegative((index - atom * factor) * atom.b + times_b * factor + atom.b - 1):
                return True
            break
    if index.varies or max(map(len, index.terms)) < 2:
        return False
    # Counting each atom from its least value shows, for one, that s*t - s is not negative.
    shifted = total(product([factor, *map(_from_least, monomial)]) for monomial, factor in index.terms.items())
    return interval(shifted)[0] >= 0


def _from_least(atom: Atom) -> Index:
    low = interval(atom)[0]
    return atom if math.isinf(low) else Symbol(atom.key + "'") + int(low)


def below(index: Index, end: Index) -> bool:
    """True only if 0 <= index < end always holds."""
    return nonnegative(index) and (interval(index)[1] < interval(end)[0] or nonnegative(end - 1 - index))


def minimum(a: Index, b: Index) -> Index:
    if nonnegative(b - a):
        return a
    return b if nonnegative(a - b) else Call("min", *sorted((a, b), key=key_of))


def maximum(a: Index, b: Index) -> Index:
    if nonnegative(a - b):
        return a
    return b if nonnegative(b - a) else Call("max", *sorted((a, b), key=key_of))
