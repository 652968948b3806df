"""Finds the mask in the formula of an attention's score."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from castiron.ir.attention import has_scores, mentions
from castiron.ir.formulas import FALSE, TRUE, assuming, closed_form, conjuncts, negated, number_of
from castiron.ir.index import Call, Index, Var, coefficient, maximum, minimum, nonnegative, substitute, terms_of
from castiron.ir.scalar import Apply, Holds, Load, Scalar, const, rewrite, walk

FAR_BELOW = -1e30  # such as finfo.min; beside any ordinary score, its weight is exactly zero


def is_square(load: Load, query: Index, key: Index) -> bool:
    return all(axis == 0 or mentions(axis, load) for axis in (query, key))


def as_formula(scalar: Scalar, query: Index, key: Index) -> Scalar:
    """With its masks written out, so that they need no memory."""
    return closed_form(scalar, lambda load: is_square(load, query, key))


def _ceiling(score: Scalar) -> float:
    """-inf or a number far below any score, if it surely is that. Otherwise 0."""
    if (value := number_of(score)) is not None:
        return value if value <= FAR_BELOW else 0
    match score:
        case Apply("cast", (inner,)) if inner.dtype.is_float and score.dtype.is_float and score.dtype.size > 1:
            return _ceiling(inner)
        case Apply("add", operands):
            return min(map(_ceiling, operands))
        case Apply("max", operands) | Apply("select", (_, *operands)):
            return max(map(_ceiling, operands))
        case Apply("mul" | "div" as op, (inner, factor)) if 0 < (scale := number_of(factor) or 0) < math.inf:
            value = _ceiling(inner) * (scale if op == "mul" else 1 / scale)
            return value if value <= FAR_BELOW else 0
    return 0


def _addends(score: Scalar) -> list[Scalar]:
    """What is added last to the product, roundings aside."""
    match score:
        case Apply("cast", (inner,)) if inner.dtype.is_float:
            return _addends(inner)
        case Apply("add", operands) if has_scores(score):
            return [addend for operand in operands for addend in _addends(operand)]
    return [] if has_scores(score) else [score]


def _without_zeros(score: Scalar) -> Scalar:
    def rule(part: Scalar) -> Scalar:
        match part:
            case Apply("add", (kept, zero)) if number_of(zero) == 0:
                return kept
            case Apply("add", (zero, kept)) if number_of(zero) == 0:
                return kept
        return part

    return rewrite(score, rule=rule)


@dataclass(frozen=True)
class Mask:
    """The score is `plain` where `visible` holds, and `hidden` elsewhere.

    A pair that isn't `live` has no weight, provided that it is `dead` or that its query has an `anchor`. So with
    finfo.min for -inf, a query that sees no key still spreads its weight over them all, as it does in eager.
    """

    plain: Scalar
    visible: Scalar
    hidden: Scalar
    live: Scalar
    anchor: Scalar
    dead: Scalar

    @property
    def is_hard(self) -> bool:
        return number_of(self.hidden) == -math.inf


def key_range(condition: Scalar, axis: Index, size: Index) -> tuple[Index, Index, Scalar]:
    """The range along an axis that a condition allows, and what else it asks."""
    start: Index = 0
    stop, rest = size, TRUE
    for part in conjuncts(condition):
        for bound in _bounds(part.index) if isinstance(part, Holds) else [None]:
            step = coefficient(bound, axis) if bound is not None and isinstance(axis, Var) else None
            if bound is None or not isinstance(axis, Var) or step not in (1, -1):
                rest &= part if bound is None else Holds(bound)
                continue
            edge = substitute(bound, {axis: 0})
            start, stop = (maximum(start, -edge), stop) if step == 1 else (start, minimum(stop, edge + 1))
    return start, stop, rest


def _bounds(index: Index) -> list[Index]:
    """Takes a bound on an absolute value, a minimum or a maximum apart."""
    for monomial, factor in terms_of(index).items():
        if len(monomial) == 1 and isinstance(call := monomial[0], Call) and call.op == ("min" if factor > 0 else "max"):
            if call.varies:
                return [each for side in (call.a, call.b) for each in _bounds(index + (side - call) * factor)]
    return [index]


def mask_of(score: Scalar, key: Index, keys: Index, may_mask: Callable[[Scalar], bool]) -> Mask:
    """`score` is a formula. `may_mask` says whether a bias that comes from data is likely to be a mask."""
    plain, visible, is_hard = score, TRUE, True
    while found := _next_condition(plain):
        condition, truth, ceiling = found
        plain, is_hard = assuming(plain, condition, truth), is_hard and ceiling == -math.inf
        visible &= condition if truth else negated(condition)
    plain = _without_zeros(plain)
    live = anchor = visible
    dead = negated(visible) if is_hard else FALSE
    for bias in (x for x in _addends(plain) if any(isinstance(part, Load) for part in walk(x))):
        wide = bias.to(bias.dtype.widened)
        anchor &= ~(wide <= FAR_BELOW)
        if mentions(key, bias) and may_mask(bias):
            zero = const(0, bias.dtype)
            plain = _without_zeros(rewrite(plain, rule=lambda part: zero if part == bias else part))  # noqa: B023
            visible, live, dead, is_hard = (
                visible & wide.eq(0),
                live & ~(wide <= FAR_BELOW),
                dead | wide.eq(-math.inf),
                False,
            )
    start, stop, rest = key_range(anchor, key, keys)
    is_hard = is_hard or (rest == TRUE and nonnegative(stop - start - 1))
    return Mask(plain, visible, const(-math.inf, score.dtype) if is_hard else score, live, anchor, dead)


def _next_condition(score: Scalar) -> tuple[Scalar, bool, float] | None:
    """A condition, the truth without which the score is far below, and how far."""
    for part in walk(score):
        if isinstance(part, Apply) and part.op == "select" and not has_scores(condition := part.operands[0]):
            if_false, if_true = (_ceiling(assuming(score, condition, truth)) for truth in (False, True))
            if bool(if_false) != bool(if_true):
                return condition, bool(if_false), if_false or if_true
    return None
