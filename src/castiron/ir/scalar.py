"""Scalar expressions: how one element of a Graph node is computed.

Operands of an operation have one dtype, and nothing is promoted or contracted behind the writer's back. Integers wrap.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

from castiron.ir.dtype import DType
from castiron.ir.index import Atom, Index, substitute, tighten

if TYPE_CHECKING:
    from castiron.ir.graph import Node

Number: TypeAlias = bool | int | float


@dataclass(frozen=True)
class Signature:
    arity: int
    accepts: str  # any of f (float32, float64), i (integers) and b (bool)
    cost: int = 1  # roughly, in additions
    compares: bool = False


def _each(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


# Besides these there are "cast", "bitcast" and "select", which take every dtype. A cast converts as PyTorch's does.
OPERATIONS: Mapping[str, Signature] = {
    **_each("add sub mul", Signature(2, "fi")),
    **_each("neg abs", Signature(1, "fi")),
    "fma": Signature(3, "f"),  # a*b + c, rounded once where the machine can
    "div": Signature(2, "f", 4),
    "quotient": Signature(2, "i", 20),  # rounds toward zero; never traps, and x / 0 is 0
    "remainder": Signature(2, "fi", 20),  # has the sign of the dividend; never traps, and for integers x % 0 is 0
    "mulhi": Signature(2, "i", 3),  # int32 only: the upper half of the product of the bits read as unsigned
    **_each("max min", Signature(2, "fib")),  # NaN wins
    **_each("eq ne lt le", Signature(2, "fib", compares=True)),
    **_each("and or xor", Signature(2, "ib")),
    "not": Signature(1, "ib"),
    **_each("shl shr", Signature(2, "i")),  # a count that is negative or too large shifts every bit out
    **_each("floor ceil trunc round", Signature(1, "f")),  # round takes halves to even
    "copysign": Signature(2, "f"),
    **_each("sqrt rsqrt", Signature(1, "f", 6)),
    **_each("exp exp2 expm1 log log2 log10 log1p tanh erf sin cos", Signature(1, "f", 16)),
    **_each("tan asin acos atan sinh cosh asinh acosh atanh erfc lgamma", Signature(1, "f", 40)),
    **_each("pow atan2 hypot nextafter logaddexp", Signature(2, "f", 40)),
}


def result_dtype(op: str, operands: tuple[DType, ...], target: DType | None = None) -> DType:
    """The dtype of an operation's result, or a TypeError. `target` is what a cast converts to."""
    if op in ("cast", "bitcast"):
        if target is not None and len(operands) == 1 and (op == "cast" or target.size == operands[0].size):
            return target
    elif op == "select":
        if len(operands) == 3 and operands[0] is DType.BOOL and operands[1] is operands[2]:
            return operands[1]
    elif op in ("dot2", "dot4"):
        # For CPU kernels. (a, b, c) gives c plus the products of the parts of a and b: their signed halves, or the
        # unsigned bytes of a and the signed bytes of b.
        if operands == (DType.I32,) * 3:
            return DType.I32
    elif op == "dot2_bf16":
        # Likewise, with halves that are bfloat16. It may take subnormal numbers for zero.
        if operands == (DType.I32, DType.I32, DType.F32):
            return DType.F32
    elif op == "e2m1_bits":
        # For CPU kernels: the bits of the float32 that equals the four-bit float in the lowest bits.
        if operands == (DType.I32,):
            return DType.I32
    elif op == "e2m1":
        # For GPU kernels. (word, scale, n) gives the word's nth four-bit float times scale. n is a Const.
        if operands == (DType.I16, DType.BF16, DType.I32):
            return DType.BF16
    elif (signature := OPERATIONS.get(op)) and operands == operands[:1] * signature.arity:
        dtype = operands[0]
        if (
            not dtype.storage_only
            and ("f" if dtype.is_float else "i" if dtype.is_integer else "b") in signature.accepts
        ):
            return DType.BOOL if signature.compares else dtype
    raise TypeError(f"{op} does not take {operands}")


class Scalar:
    """`==` compares structure. To compare values, use `eq` and `ne`."""

    dtype: DType

    @property
    def children(self) -> tuple[Scalar, ...]:
        return ()

    @property
    def label(self) -> object:
        """All that tells this from another of its class with the same children."""
        return None

    @cached_property
    def _hash(self) -> int:
        return hash((type(self), self.label, self.children))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scalar):
            return False
        # Visiting each pair once keeps this linear on expressions that share much.
        pending, seen = [(self, other)], set()
        while pending:
            a, b = pending.pop()
            if a is not b and (id(a), id(b)) not in seen:
                if a._hash != b._hash or type(a) is not type(b) or a.label != b.label:
                    return False
                seen.add((id(a), id(b)))
                pending.extend(zip(a.children, b.children, strict=True))
        return True

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_hash"}  # hashes differ between processes

    def __bool__(self) -> bool:
        raise TypeError("a Scalar has no truth value while compiling; use select or guard")

    def to(self, dtype: DType) -> Scalar:
        return cast(self, dtype)

    def eq(self, other: Operand) -> Scalar:
        return apply("eq", self, other)

    def ne(self, other: Operand) -> Scalar:
        return apply("ne", self, other)

    def __lt__(self, other: Operand) -> Scalar:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Scalar:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Scalar:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Scalar:
        return apply("le", other, self)

    def __add__(self, other: Operand) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: Number) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: Number) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: Number) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Scalar:
        return apply("div", other, self)

    def __and__(self, other: Operand) -> Scalar:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Scalar:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Scalar:
        return apply("xor", self, other)

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __invert__(self) -> Scalar:
        return apply("not", self)


Operand: TypeAlias = Scalar | Number


@dataclass(frozen=True, eq=False)
class Const(Scalar):
    """Made by `const`, which sees that `dtype` can hold the value exactly."""

    value: Number
    dtype: DType

    @property
    def label(self) -> object:
        return repr(self.value), self.dtype  # as text, -0.0 differs from 0.0 and NaN equals NaN


@dataclass(frozen=True, eq=False)
class Position(Scalar):
    """An index as a value."""

    index: Index
    dtype = DType.I64

    @property
    def label(self) -> object:
        return self.index


@dataclass(frozen=True, eq=False)
class Holds(Scalar):
    """Whether index >= 0."""

    index: Index
    dtype = DType.BOOL

    @property
    def label(self) -> object:
        return self.index


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """One element of a node.

    An Index must be in range wherever the load is reached. A Scalar (int64) comes from data, so it is checked against
    its dimension when the program runs, and a value below zero or past the end is an error.
    """

    node: Node
    position: tuple[Index | Scalar, ...]

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.node.dtype

    @cached_property
    def children(self) -> tuple[Scalar, ...]:
        return tuple(index for index in self.position if isinstance(index, Scalar))

    @property
    def indices(self) -> tuple[Index, ...]:
        """The position, with 0 for any part of it that comes from data."""
        return tuple(0 if isinstance(index, Scalar) else index for index in self.position)

    @property
    def label(self) -> object:
        return self.node, tuple(None if isinstance(index, Scalar) else index for index in self.position)


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    op: str
    operands: tuple[Scalar, ...]
    dtype: DType

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.operands

    @property
    def label(self) -> object:
        return self.op, self.dtype, len(self.operands)


@dataclass(frozen=True, eq=False)
class Guard(Scalar):
    """Like select, but the loads and checks of the branch that isn't taken don't happen."""

    condition: Scalar
    then: Scalar
    otherwise: Scalar

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.then.dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.condition, self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Ensure(Scalar):
    """`value`, and an error with `message` wherever `condition` is false."""

    condition: Scalar
    value: Scalar
    message: str

    @property
    def dtype(self) -> DType:  # type: ignore[override]
        return self.value.dtype

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.condition, self.value

    @property
    def label(self) -> object:
        return self.message


def const(value: Number, dtype: DType) -> Scalar:
    if dtype is DType.BOOL:
        return Const(bool(value), dtype)
    if dtype.is_integer:
        low = int(dtype.lowest)
        return Const((int(value) - low) % (1 << 8 * dtype.size) + low, dtype)
    if dtype.storage_only:
        return Apply("cast", (const(value, DType.F32),), dtype)
    if dtype is DType.F32:
        return Const(struct.unpack("f", struct.pack("f", value))[0], dtype)
    return Const(float(value), dtype)


def position(index: Index) -> Scalar:
    return const(index, DType.I64) if isinstance(index, int) else Position(index)


def holds(*conditions: Index) -> Scalar:
    """Whether every index is at least zero."""
    result = const(True, DType.BOOL)
    for condition in map(tighten, conditions):
        result = result & (const(condition >= 0, DType.BOOL) if isinstance(condition, int) else Holds(condition))
    return result


def _same_dtype(operands: Iterable[Operand]) -> tuple[Scalar, ...]:
    operands = tuple(operands)
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Scalar))
    return tuple(operand if isinstance(operand, Scalar) else const(operand, dtype) for operand in operands)


def apply(op: str, *operands: Operand) -> Scalar:
    """One of OPERATIONS. A Python number takes the dtype of the other operands."""
    scalars = _same_dtype(operands)
    dtype = result_dtype(op, tuple(scalar.dtype for scalar in scalars))
    if op in ("and", "or") and dtype is DType.BOOL:
        for known, other in (scalars, scalars[::-1]):
            if isinstance(known, Const) and known.value == (op == "and"):
                return other
    return Apply(op, scalars, dtype)


def cast(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const) and (dtype.is_float if value.dtype.is_float else abs(value.value) < 2**53):
        return const(value.value, dtype)
    if isinstance(value, Apply) and value.op == "cast" and value.operands[0].dtype is dtype:
        if dtype.is_float and value.dtype.is_float and value.dtype.size > dtype.size:
            return value.operands[0]  # widening and narrowing again loses nothing
    return Apply("cast", (value,), dtype)


def bitcast(value: Scalar, dtype: DType) -> Scalar:
    return value if value.dtype is dtype else Apply("bitcast", (value,), result_dtype("bitcast", (value.dtype,), dtype))


def select(condition: Scalar, then: Operand, otherwise: Operand) -> Scalar:
    a, b = _same_dtype((then, otherwise))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Apply("select", (condition, a, b), result_dtype("select", (condition.dtype, a.dtype, b.dtype)))


def guard(condition: Scalar, then: Operand, otherwise: Operand) -> Scalar:
    a, b = _same_dtype((then, otherwise))
    result_dtype("select", (condition.dtype, a.dtype, b.dtype))
    if isinstance(condition, Const):
        return a if condition.value else b
    return Guard(condition, a, b)


def identity(op: str, dtype: DType) -> Scalar:
    """The value that leaves others unchanged under "add", "mul", "max", "min" or "logaddexp"."""
    return const({"add": 0, "mul": 1, "min": dtype.highest}.get(op, dtype.lowest), dtype)


def walk(*roots: Scalar) -> Iterator[Scalar]:
    """Every distinct part, each after those that it is made of."""
    seen: set[Scalar] = set()
    pending = [(root, False) for root in reversed(roots)]
    while pending:
        scalar, finished = pending.pop()
        if finished:
            yield scalar
        elif scalar not in seen:
            seen.add(scalar)
            pending.append((scalar, True))
            pending.extend((child, False) for child in reversed(scalar.children))


def rewrite(
    root: Scalar,
    indices: Mapping[Atom, Index] | None = None,
    rule: Callable[[Scalar], Scalar] | None = None,
) -> Scalar:
    """Rebuild from the bottom up, with `indices` substituted and `rule` applied to each rebuilt part."""
    done: dict[Scalar, Scalar] = {}

    def moved(index: Index) -> Index:
        return substitute(index, indices) if indices else index

    for old in walk(root):
        new = old
        if isinstance(old, Position):
            new = position(moved(old.index))
        elif isinstance(old, Holds):
            new = holds(moved(old.index))
        elif isinstance(old, Load):
            new = Load(old.node, tuple(done[i] if isinstance(i, Scalar) else moved(i) for i in old.position))
        elif isinstance(old, Apply):
            new = Apply(old.op, tuple(done[operand] for operand in old.operands), old.dtype)
        elif isinstance(old, Guard):
            new = guard(done[old.condition], done[old.then], done[old.otherwise])
        elif isinstance(old, Ensure):
            new = Ensure(done[old.condition], done[old.value], old.message)
        done[old] = rule(new) if rule else new
    return done[root]
