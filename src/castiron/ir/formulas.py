"""Closed forms: writes a scalar out through the Maps that it loads, and folds what depends on positions alone.

Arithmetic on `arange` becomes an index, and a comparison of two indices a `Holds`, which the index algebra may settle.
"""

import functools
import math
import operator
import struct
from collections.abc import Callable

from castiron.ir.builder import in_place_of
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Scan
from castiron.ir.index import (
    Index,
    Var,
    below,
    calls,
    interval,
    leaves,
    maximum,
    minimum,
    nonnegative,
    substitute,
    terms_of,
)
from castiron.ir.scalar import (
    OPERATIONS,
    Apply,
    Const,
    Guard,
    Holds,
    Load,
    Number,
    Position,
    Scalar,
    const,
    holds,
    position,
    rewrite,
    select,
    walk,
)

TRUE, FALSE = const(True, DType.BOOL), const(False, DType.BOOL)
_LONGEST, _DEEPEST = 128, 48  # parts of one formula, and Maps behind one load; they bound compile time
_SHORT = 8  # parts; computing so few is about as quick as loading their result
_LARGEST_FACTOR = 1 << 24  # so that an index, which never wraps, stays far within int64
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "max": maximum,
    "min": minimum,
    "abs": lambda x: maximum(x, -x),
}
_ON_NUMBERS: dict[str, Callable[..., Number]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le")
}


def _rounded(value: Number, dtype: DType) -> Number | None:
    """None unless the result is sure and finite, or was infinite already."""
    if dtype is DType.BOOL:
        return bool(value)
    if not dtype.is_float:
        return int(value) if math.isfinite(value) and dtype.lowest <= value <= dtype.highest else None
    if dtype is DType.F64 or not math.isfinite(value):
        return float(value) if dtype.size > 1 else None
    if dtype.size < 2 or abs(value) > (65504 if dtype is DType.F16 else 3.4028234663852886e38):
        return None
    code = "e" if dtype is DType.F16 else "f"
    packed = struct.pack(code, value)
    return None if dtype is DType.BF16 and any(packed[:2]) else float(struct.unpack(code, packed)[0])


def number_of(scalar: Scalar) -> Number | None:
    """The value of a constant. One of 16 bits is a cast of a Const."""
    if isinstance(scalar, Apply) and scalar.op == "cast":
        value = number_of(scalar.operands[0])
        return None if value is None else _rounded(value, scalar.dtype)
    return scalar.value if isinstance(scalar, Const) else None


def _evaluated(part: Apply) -> Scalar | None:
    values = [value for value in map(number_of, part.operands) if value is not None]
    if len(values) < len(part.operands) or not (part.op in _ON_NUMBERS or part.op == "cast"):
        return None
    value = _rounded(values[0] if part.op == "cast" else _ON_NUMBERS[part.op](*values), part.dtype)
    return None if value is None else const(value, part.dtype)


def _fits(index: Index, dtype: DType) -> bool:
    is_small = all(abs(factor) <= _LARGEST_FACTOR for factor in terms_of(index).values())
    is_linear = all(sum(atom.varies for atom in monomial) < 2 for monomial in terms_of(index))
    low, high = interval(index)
    return is_small and is_linear and (dtype is DType.I64 or (dtype is DType.I32 and -(2**31) <= low and high < 2**31))


def _is_countable(index: Index) -> bool:
    """Whether it fits the 32 bits in which kernels test indices. An axis does, but any other number may be huge."""
    sizes = {size for leaf in leaves(index) if isinstance(leaf, Var) for size in (leaf, *leaves(leaf.extent))}
    sums = (index, *(side for call in calls(index) for side in (call.a, call.b)))
    is_plain = all(abs(factor) == 1 and len(atoms) == 1 for x in sums for atoms, factor in terms_of(x).items() if atoms)
    return (is_plain and leaves(index) <= sizes) or all(abs(end) < 2**30 for x in sums for end in interval(x))


def _index_of(scalar: Scalar) -> Index | None:
    match scalar:
        case Position(index):
            return index
        case Const(int() as index, dtype) | Apply("cast", (Position(index),), dtype) if _fits(index, dtype):
            return index
    return None


def _on_indices(part: Apply) -> Scalar | None:
    indices = [index for index in map(_index_of, part.operands) if index is not None]
    if len(indices) < len(part.operands):
        return None
    if part.op in ("lt", "le", "eq", "ne"):
        gap = indices[1] - indices[0]
        found = {"lt": holds(gap - 1), "le": holds(gap)}.get(part.op, holds(gap, -gap))
        found = negated(folded(found)) if part.op == "ne" else folded(found)
        return found if isinstance(found, Const) or _is_countable(gap) else None
    if part.op in ("quotient", "remainder") and nonnegative(indices[0]) and nonnegative(indices[1] - 1):
        index = indices[0] // indices[1] if part.op == "quotient" else indices[0] % indices[1]
    elif part.op in _ARITHMETIC or part.op == "cast":
        index = indices[0] if part.op == "cast" else _ARITHMETIC[part.op](*indices)
    else:
        return None
    return position(index).to(part.dtype) if _fits(index, part.dtype) else None


def negated(condition: Scalar) -> Scalar:
    match condition:
        case Const(value):
            return FALSE if value else TRUE
        case Holds(index):
            return holds(-1 - index)
        case Apply("not", (inner,)):
            return inner
        case Apply("or", (first, second)):
            return negated(first) & negated(second)
    return ~condition


def conjuncts(condition: Scalar) -> list[Scalar]:
    if isinstance(condition, Apply) and condition.op == "and":
        return list(dict.fromkeys(each for operand in condition.operands for each in conjuncts(operand)))
    return [] if condition == TRUE else [condition]


def _logic(part: Apply) -> Scalar | None:
    match part:
        case Apply("not", (inner,)):
            return negated(inner)
        case Apply("and" | "min" | "or" | "max" as op, (first, second)):
            decisive = TRUE if op in ("or", "max") else FALSE
            if decisive in (first, second):
                return decisive
            return first if first == second else first | second if decisive is TRUE else first & second
    return None


def _chosen(condition: Scalar, then: Scalar, otherwise: Scalar) -> Scalar:
    if then == otherwise:
        return then
    if then.dtype is DType.BOOL and isinstance(otherwise, Const):
        return folded(negated(condition) | then if otherwise.value else condition & then)
    if then.dtype is DType.BOOL and isinstance(then, Const):
        return _chosen(negated(condition), otherwise, then)
    return select(condition, then, otherwise)


def _branches(scalar: Scalar) -> tuple[Scalar, ...] | None:
    match scalar:
        case Apply("select", operands):
            return operands
        case Apply("cast", (flag,), dtype) if flag.dtype is DType.BOOL:
            return flag, const(1, dtype), const(0, dtype)
    return None


def _into_branches(part: Apply) -> Scalar | None:
    """An operation on a choice between constants is a choice between constants. A cast moves into one that has any."""
    unknown = [operand for operand in part.operands if number_of(operand) is None]
    if len(unknown) != 1 or not (found := _branches(unknown[0])):
        return None
    condition, *branches = found
    moved = [
        Apply(part.op, tuple(x if each is unknown[0] else each for each in part.operands), part.dtype) for x in branches
    ]
    known = [_evaluated(each) for each in moved]
    if sum(each is not None for each in known) < (1 if part.op == "cast" else 2):
        return None
    return _chosen(
        condition, *(_fold(each) if value is None else value for each, value in zip(moved, known, strict=True))
    )


def _joined(condition: Index, edge: Index, rest: Index) -> bool:
    """Whether `edge` is chosen only at one end of an axis, where it equals `rest`, as after prepending to an arange."""
    for axis in (leaf for leaf in leaves(condition) if isinstance(leaf, Var)):
        for end, only_there in ((0, -axis), (axis.extent - 1, axis - axis.extent + 1)):
            if condition == only_there and substitute(edge - rest, {axis: end}) == 0:
                return True
    return False


def _unguarded(part: Guard) -> Scalar:
    then, otherwise = _index_of(part.then), _index_of(part.otherwise)
    if isinstance(part.condition, Holds) and then is not None and otherwise is not None:
        if _joined(part.condition.index, then, otherwise):
            return part.otherwise
        if _joined(-1 - part.condition.index, otherwise, then):
            return part.then
    is_pure = all(isinstance(x, Apply | Const | Position | Holds) for x in walk(part.then, part.otherwise))
    return _chosen(*part.children) if is_pure else part


def _unchecked(place: Index | Scalar, size: Index) -> Index | Scalar:
    """A position that is surely in range needs no check, and its load can be a vector."""
    index = _index_of(place) if isinstance(place, Scalar) else None
    return index if index is not None and below(index, size) else place


def _fold(part: Scalar) -> Scalar:
    """Its operands are folded already."""
    match part:
        case Load(node, at) if part.children:
            return Load(node, tuple(map(_unchecked, at, node.shape)))
        case Guard():
            return _unguarded(part)
        case Apply("select", operands):
            return _chosen(*operands)
        case Apply("cast", (Apply("cast", (inner,)) as wide,), dtype) if (
            inner.dtype is dtype and wide.to(dtype) is inner
        ):
            return inner
        case Apply():
            rules = (_evaluated, _on_indices, _into_branches, *[_logic] * (part.dtype is DType.BOOL))
            return next((found for rule in rules if (found := rule(part)) is not None), part)
    return part


def folded(scalar: Scalar) -> Scalar:
    return rewrite(scalar, rule=_fold)


def assuming(scalar: Scalar, condition: Scalar, truth: bool) -> Scalar:
    known = {negated(condition): FALSE if truth else TRUE, condition: TRUE if truth else FALSE}
    return rewrite(scalar, rule=lambda part: known[part] if part in known else _fold(part))


def _is_cheap(body: Scalar) -> bool:
    parts = list(walk(body))
    is_gather = any(isinstance(part, Load) and part.children for part in parts)
    return not is_gather and all(
        OPERATIONS[x.op].cost == 1 for x in parts if isinstance(x, Apply) and x.op in OPERATIONS
    )


def closed_form(scalar: Scalar, is_large: Callable[[Load], bool]) -> Scalar:
    """What `is_large` is written out, unless it is floats that are costly to make. Other Maps are if that is short."""
    depth = 0

    @functools.cache
    def through(load: Load) -> Scalar:
        nonlocal depth
        node = load.node
        if depth > _DEEPEST or not isinstance(node, Map | Scan):
            return load
        if node.dtype.is_float and (isinstance(node, Scan) or not _is_cheap(node.body)):
            return load
        depth += 1
        body = rewrite(node.body if isinstance(node, Scan) else in_place_of(load, node.body), rule=rule)
        depth -= 1
        if isinstance(node, Scan):
            step = _index_of(body) if node.op == "add" else None
            return position(step * (load.indices[-1] + 1)).to(node.dtype) if isinstance(step, int) else load
        length = sum(1 for _ in walk(body))
        return body if length <= (_LONGEST if is_large(load) else _SHORT if _is_cheap(body) else 0) else load

    def rule(part: Scalar) -> Scalar:
        part = _fold(part)
        return through(part) if isinstance(part, Load) and not part.children else part

    return rewrite(scalar, rule=rule)
