"""Quotients and remainders, simplified as they are made, and the rewritings that rest on them."""

import math
from collections.abc import Mapping
from typing import TypeVar, cast

from castiron.ir.index.polynomial import (
    Atom,
    Call,
    Index,
    Monomial,
    Terms,
    Var,
    calls,
    exact_quotient,
    from_terms,
    is_size,
    key_of,
    leaves,
    multiplier,
    ordered_terms,
    product,
    terms_of,
    total,
)
from castiron.ir.index.ranges import below, maximum, minimum, nonnegative, positive_wherever

_Size = TypeVar("_Size", int, Index)


def _by_variable(index: Index) -> dict[Monomial, Index]:
    """The sum as products of loop variables, each with a multiplier that is a size."""
    grouped: dict[Monomial, Terms] = {}
    for monomial, factor in terms_of(index).items():
        moving = tuple(atom for atom in monomial if atom.varies)
        grouped.setdefault(moving, {})[tuple(atom for atom in monomial if not atom.varies)] = factor
    return {moving: from_terms(terms) for moving, terms in grouped.items()}


def _split(a: Index, b: Index) -> tuple[Index, Index]:
    """q and r with a == q*b + r, where q takes the parts that b plainly divides."""
    if isinstance(b, int):
        terms = terms_of(a)
        divided = {m: c // b for m, c in terms.items() if not m or c % b == 0}
        return from_terms(divided), from_terms({m: c % b if m in divided else c for m, c in terms.items()})
    quotient: Index = 0
    for moving, scale in _by_variable(a).items():
        whole = exact_quotient(scale, b)
        if whole is None:
            whole = total(exact_quotient(from_terms({m: c}), b) or 0 for m, c in terms_of(scale).items())
        quotient = quotient + whole * product(moving)
    return quotient, a - quotient * b


def _factor_out(a: Index, b: Index) -> tuple[Index, Index, Index, Index] | None:
    """g, x, y and k with a == g*x + y, b == g*k and 0 <= y < g, for some g other than 1."""
    for moving, scale in sorted(_by_variable(a).items(), key=lambda item: key_of(item[1])):
        if isinstance(b, int):
            common: Index = math.gcd(b, *(c for m, c in terms_of(scale).items() if m or moving))
        else:
            common = scale if moving and (nonnegative(scale) or positive_wherever(scale, a)) else 1
        rest = exact_quotient(b, common)
        if common != 1 and rest is not None and rest != 1:
            x, y = _split(a, common)
            if below(y, common):
                return common, x, y, rest
    return None


def _can_simplify(a: Index, b: Index) -> bool:
    # Inside a loop a divisor is an extent or a step, which isn't zero wherever the result is used.
    return is_size(b) and ((not is_size(a) and nonnegative(b)) or positive_wherever(b, a))


def floordiv(a: Index, b: Index) -> Index:
    if b == 1 or a == 0:
        return a
    if b == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if not _can_simplify(a, b):
        return Call("//", a, b)
    quotient, rest = _split(a, b)
    if rest == 0 or below(rest, b):
        return quotient
    if below(rest + b, b):
        return quotient - 1
    if found := _factor_out(rest, b):
        return quotient + floordiv(found[1], found[3])
    inner = rest - terms_of(rest).get((), 0)
    if isinstance(inner, Call) and inner.op == "//" and _can_simplify(inner.a, inner.b):
        return quotient + floordiv(inner.a + (rest - inner) * inner.b, inner.b * b)
    if isinstance(rest, Call) and rest.op == "%" and _can_simplify(rest.a, rest.b):
        if (times := exact_quotient(rest.b, b)) is not None:
            return quotient + modulo(floordiv(rest.a, b), times)
    return quotient + Call("//", rest, b)


def modulo(a: Index, b: Index) -> Index:
    if b in (0, 1) or a == 0:
        return 0
    if isinstance(a, int) and isinstance(b, int):
        return a % b
    if not _can_simplify(a, b):
        return Call("%", a, b)
    _, rest = _split(a, b)
    if rest == 0 or below(rest, b):
        return rest
    if below(rest + b, b):
        return rest + b
    if found := _factor_out(rest, b):
        common, x, y, times = found
        return modulo(x, times) * common + y
    if isinstance(rest, Call) and rest.op == "%" and _can_simplify(rest.a, rest.b):
        if exact_quotient(rest.b, b) is not None:
            return modulo(rest.a, b)
    return Call("%", rest, b)


def round_up(size: _Size, unit: int) -> _Size:
    return cast(_Size, ceildiv(size, unit) * unit)


def ceildiv(a: Index, b: Index) -> Index:
    return floordiv(a + b - 1, b)


FUNCTIONS = {"//": floordiv, "%": modulo, "min": minimum, "max": maximum}


def substitute(index: Index, values: Mapping[Atom, Index]) -> Index:
    """Replace atoms, all at once, and simplify."""
    if isinstance(index, int) or not values:
        return index
    if not isinstance(index, Atom):
        terms: Terms = {}
        for monomial, factor in index.terms.items():
            for moved, scale in terms_of(product([substitute(atom, values) for atom in monomial])).items():
                terms[moved] = terms.get(moved, 0) + scale * factor
        return from_terms(terms)
    if index in values or not isinstance(index, Call):
        return values.get(index, index)
    a, b = substitute(index.a, values), substitute(index.b, values)
    return index if a == index.a and b == index.b else FUNCTIONS[index.op](a, b)


def evaluate(index: Index, values: Mapping[Atom, int]) -> int:
    result = substitute(index, values)
    if not isinstance(result, int):
        raise KeyError(f"no value for {result}")
    return result


def estimate(index: Index) -> int:
    """A typical value, for decisions that affect only speed."""
    typical: dict[Atom, int] = {}
    for leaf in leaves(index):
        if isinstance(leaf, Var):
            typical[leaf] = estimate(leaf.extent) // 2
        elif leaf.hint is None:
            typical[leaf] = max(leaf.low or 0, min(4096, 4096 if leaf.high is None else leaf.high))
        else:
            typical[leaf] = leaf.hint
    return evaluate(index, typical)


def recombine(index: Index) -> Index:
    """Undo the taking apart of a number into digits: (x // n)*n + x % n becomes x."""
    if not any(call.op == "%" for call in calls(index)):
        return index
    outermost = _outermost_calls(index)
    inner = {
        call: operands for call in outermost if (operands := (recombine(call.a), recombine(call.b))) != (call.a, call.b)
    }
    return _join_digits(substitute(index, {call: FUNCTIONS[call.op](*operands) for call, operands in inner.items()}))


def _outermost_calls(index: Index) -> list[Call]:
    return list(dict.fromkeys(atom for m, _ in ordered_terms(index) for atom in m if isinstance(atom, Call)))


def _join_digits(index: Index) -> Index:
    """Each step removes a remainder and what stood above it, so the result says no less about its range."""
    present = _outermost_calls(index)
    remainders = [call for call in present if call.op == "%" and _can_simplify(call.a, call.b)]
    for low in remainders if len(present) > 1 else ():
        scale, upper = multiplier(index, low), floordiv(low.a, low.b)
        joined = index + scale * (low.a - upper * low.b - low)
        if {low, *_outermost_calls(upper)}.isdisjoint(_outermost_calls(joined)) and weight(joined) < weight(index):
            return _join_digits(joined)
        for high in remainders:
            if high is not low and multiplier(index, high) == scale * low.b:
                whole = _join_digits(low + low.b * high.a)
                joined = index + scale * (modulo(whole, low.b * high.b) - low - low.b * high)
                if low not in calls(whole) and weight(joined) < weight(index):
                    return _join_digits(joined)
    return index


def weight(index: Index) -> int:
    """How many divisions, remainders, minima and maxima it takes to write out."""
    return len(calls(index))


def tighten(condition: Index) -> Index:
    """An index that is nonnegative exactly where `condition` is, with as few variables as can be.

    8*i + j - 64 becomes i - 8 if j is below 8. A condition that is settled becomes 0 or -1.
    """
    if nonnegative(condition):
        return 0
    if nonnegative(-1 - condition):
        return -1
    for step in sorted({abs(c) for m, c in terms_of(condition).items() if m} - {1}, reverse=True):
        whole, rest = _split(condition, step)
        if below(rest, step):
            return whole
    return condition
