"""The index algebra: integer polynomials over sizes, loop variables, floor divisions, remainders, minima and maxima.

An `Index` is a plain int wherever it is constant, so static shapes cost nothing. Every other value is an `Expr` in
canonical form, and two that are equal as written compare equal.

Division rounds down. Dividing by zero gives zero, and printed code must never trap on it. But `floordiv` and `modulo`
take it that a dividend with a loop variable isn't divided by zero, so that (i*s) // s is i even if s may be 0.
"""

from castiron.ir.index.division import (
    ceildiv,
    estimate,
    evaluate,
    floordiv,
    modulo,
    recombine,
    round_up,
    substitute,
    tighten,
    weight,
)
from castiron.ir.index.polynomial import (
    Atom,
    Call,
    Expr,
    Index,
    Monomial,
    Symbol,
    Terms,
    Var,
    calls,
    coefficient,
    exact_quotient,
    is_size,
    leaves,
    ordered_terms,
    product,
    terms_of,
    total,
)
from castiron.ir.index.ranges import below, interval, limit, maximum, minimum, nonnegative

__all__ = [
    "Atom",
    "Call",
    "Expr",
    "Index",
    "Monomial",
    "Symbol",
    "Terms",
    "Var",
    "below",
    "calls",
    "ceildiv",
    "coefficient",
    "estimate",
    "evaluate",
    "exact_quotient",
    "floordiv",
    "interval",
    "is_size",
    "leaves",
    "limit",
    "maximum",
    "minimum",
    "modulo",
    "nonnegative",
    "ordered_terms",
    "product",
    "recombine",
    "round_up",
    "substitute",
    "terms_of",
    "tighten",
    "total",
    "weight",
]
