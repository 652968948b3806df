"""The range of values that an integer or a boolean of a Graph can take. "Anything" is always a safe answer."""

from typing import NamedTuple

from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Node, Reduce, Scan, Sort
from castiron.ir.index import Index, estimate, interval, limit, maximum, minimum, nonnegative, product
from castiron.ir.scalar import Apply, Const, Ensure, Guard, Load, Position, Scalar


class Range(NamedTuple):
    """Both ends are included, and depend on sizes alone."""

    low: Index
    high: Index

    def __or__(self, other: "Range") -> "Range":
        return Range(minimum(self.low, other.low), maximum(self.high, other.high))


TRUE, FALSE = Range(1, 1), Range(0, 0)


def _anything(dtype: DType) -> Range:
    return Range(int(dtype.lowest), int(dtype.highest)) if dtype.is_integer else Range(0, 1)


def _unless_it_wraps(found: Range | None, dtype: DType) -> Range:
    """No size comes near the limits of int64, although a symbol may have no bound."""
    if found is not None:
        low, high = map(estimate, found) if dtype is DType.I64 else (interval(found.low)[0], interval(found.high)[1])
        if dtype.lowest <= low and high <= dtype.highest:
            return found
    return _anything(dtype)


class ValueRanges:
    def __init__(self, nodes: tuple[Node, ...]) -> None:
        self._nodes: dict[Node, Range] = {}
        for node in nodes:  # in order, so that no chain of them is followed by recursion
            if not node.dtype.is_float:
                self._nodes[node] = _unless_it_wraps(self._of_node(node), node.dtype)

    def _of_node(self, node: Node) -> Range | None:
        if isinstance(node, Sort) and node.positions:
            return Range(0, node.shape[-1] - 1)
        if not isinstance(node, Map | Reduce | Scan | Sort):
            return None
        each = self.of(node.body)
        if isinstance(node, Map | Sort) or node.op in ("min", "max"):
            return None if isinstance(node, Reduce) and not nonnegative(product(node.extents) - 1) else each
        count = product(node.extents) if isinstance(node, Reduce) else node.shape[-1]
        return Range(0, each.high * count) if node.op == "add" and nonnegative(each.low) else None

    def of(self, scalar: Scalar, *conditions: Scalar) -> Range:
        """Wherever all of `conditions` hold."""
        known: dict[Scalar, Range] = {}
        for condition in conditions:
            known = self._given(condition, True, known)
        return self._of(scalar, known)

    def _of(self, scalar: Scalar, known: dict[Scalar, Range]) -> Range:
        if scalar not in known:
            known[scalar] = _unless_it_wraps(self._find(scalar, known), scalar.dtype)
        return known[scalar]

    def _find(self, scalar: Scalar, known: dict[Scalar, Range]) -> Range | None:
        match scalar:
            case Const(value):
                return Range(int(value), int(value))
            case Position(index):
                low, high = limit(index, upper=False), limit(index, upper=True)
                return None if low is None or high is None else Range(low, high)
            case Load(node):
                return self._nodes.get(node)
            case Ensure():
                return self._of(scalar.value, known)
            case Guard(condition, then, otherwise) | Apply("select", (condition, then, otherwise)):
                if (truth := self._of(condition, known)) in (TRUE, FALSE):
                    return self._of(then if truth == TRUE else otherwise, known)
                taken, other = (self._given(condition, holds, known) for holds in (True, False))
                return self._of(then, taken) | self._of(otherwise, other)
            case Apply(op, operands) if not any(operand.dtype.is_float for operand in operands):
                return _applied(op, scalar.dtype, *(self._of(operand, known) for operand in operands))
        return None

    def _given(self, condition: Scalar, holds: bool, known: dict[Scalar, Range]) -> dict[Scalar, Range]:
        """What is known once a condition has come out this way. It is `known` itself if that is nothing new."""
        match condition:
            case Apply("not", (inner,)):
                return self._given(inner, not holds, known)
            case Apply("and" | "or" as op, (first, second)) if holds == (op == "and"):
                return self._given(second, holds, self._given(first, holds, known))
            case Apply("lt" | "le" as op, (small, large)) if small.dtype.is_integer:
                small, large, gap = (small, large, op == "lt") if holds else (large, small, op == "le")
                a, b = self._of(small, known), self._of(large, known)
                narrowed = Range(a.low, minimum(a.high, b.high - gap)), Range(maximum(b.low, a.low + gap), b.high)
                return known | {x: new for x, new in zip((small, large), narrowed, strict=True) if type(x) is not Const}
        return known


def _applied(op: str, dtype: DType, a: Range, b: Range = FALSE, *_: Range) -> Range | None:
    unsigned = nonnegative(a.low) and nonnegative(b.low)
    match op:
        case "cast" if dtype is not DType.BOOL:
            return a
        case "add":
            return Range(a.low + b.low, a.high + b.high)
        case "sub":
            return Range(a.low - b.high, a.high - b.low)
        case "mul" if unsigned:
            return Range(a.low * b.low, a.high * b.high)
        case "quotient" if unsigned and nonnegative(b.low - 1):
            return Range(0, a.high // b.low)
        case "remainder" if unsigned and nonnegative(b.low - 1):
            return Range(0, b.high - 1)
        case "min" | "max":
            return Range(*map(minimum if op == "min" else maximum, a, b))
        case "and" | "or" if dtype is DType.BOOL:
            return Range(*map(minimum if op == "and" else maximum, a, b))
        case "and" if nonnegative(b.low):
            return Range(0, b.high)
        case "xor" if dtype is DType.BOOL and {a, b} <= {TRUE, FALSE}:
            return FALSE if a == b else TRUE
        case "not" if dtype is DType.BOOL:
            return Range(1 - a.high, 1 - a.low)
        case "lt" | "le" | "ne" if nonnegative(b.low - a.high - (op != "le")):
            return TRUE
        case "lt" | "le" | "ne" if nonnegative(a.low - b.high - (op != "lt")):
            return TRUE if op == "ne" else FALSE
    return None
