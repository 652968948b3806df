"""Registers and their operations, as C expressions.

Every dtype is held in lanes of 32 or 64 bits: a narrow integer extended, a narrow float as its bits, and a bool as a
mask. No C vector is wider than a machine register, since gcc would work on such a one lane by lane, so 64-bit values
may come in two parts.
"""

import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from castiron.ir.dtype import DType
from castiron.ir.scalar import Const

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_PREFIX = {"neg": "-", "not": "~"}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_ON_MASKS = {
    **dict.fromkeys(("max", "add"), "({} | {})"),
    **dict.fromkeys(("min", "mul"), "({} & {})"),
    "eq": "(~{} ^ {})",
    "ne": "({} ^ {})",
    "lt": "(~{} & {})",
    "le": "(~{} | {})",
}
_FOR_ANY_FLOAT = frozenset("abs fma max min floor ceil trunc round copysign sqrt rsqrt".split())
_FOR_FLOAT32 = frozenset("exp exp2 expm1 log log2 log1p tanh erf sin cos".split())
_MAY_OVERFLOW = frozenset("add sub mul neg abs not shl quotient".split())


def memory_type(dtype: DType) -> str:
    """The C type of an element in memory."""
    if dtype.size >= 4:
        return f"{'f' if dtype.is_float else 'i'}{8 * dtype.size}"
    return f"{'i' if dtype.is_signed else 'u'}{8 * dtype.size}"


def lane_type(dtype: DType) -> str:
    """The C type of one lane of a register."""
    return memory_type(dtype) if dtype.size >= 4 else "i32"


def integer(value: int) -> str:
    return f"({value + 1} - 1)" if value in (-(1 << 63), -(1 << 31)) else str(value)


@dataclass(frozen=True)
class Held:
    """A value in C: one expression for each part, of `width` lanes. With a width of one it is a plain scalar."""

    dtype: DType
    parts: tuple[str, ...]
    width: int = 1

    @property
    def lanes(self) -> int:
        return self.width * len(self.parts)

    @property
    def type(self) -> str:
        return f"{lane_type(self.dtype)}x{self.width}"

    @property
    def mask_type(self) -> str:
        return "i" + self.type[1:]

    @property
    def text(self) -> str:
        (text,) = self.parts
        return text

    def lane(self, number: int) -> str:
        return self.text if self.width == 1 else f"{self.parts[number // self.width]}[{number % self.width}]"

    def each(self, pattern: str, *others: "Held", dtype: DType | None = None) -> "Held":
        """`pattern` filled in with each part, and with the same part of the others."""
        rows = zip(self.parts, *(other.parts for other in others), strict=True)
        return Held(dtype or self.dtype, tuple(pattern.format(*row) for row in rows), self.width)


def literal(const: Const) -> Held:
    value, dtype = const.value, const.dtype
    if dtype is DType.BOOL:
        text = str(-int(value))
    elif dtype.is_float:
        text = repr(abs(float(value))) if math.isfinite(value) else "__builtin_inf()"
        text = '__builtin_nan("")' if math.isnan(value) else text
        text = "-" * (math.copysign(1, value) < 0) + text
    else:
        half = 1 << 8 * max(dtype.size, 4) - 1
        text = integer((int(value) + half) % (2 * half) - half)
    if dtype.is_float and dtype.storage_only:
        return Held(dtype, (f"to_{dtype}_f32x1({text})",))
    return Held(dtype, (f"(({lane_type(dtype)}){text})",))


def _wrapped(value: Held) -> Held:
    """A narrow integer, from a lane whose upper bits may be anything."""
    bits = 8 * value.dtype.size
    if bits >= 32 or value.dtype is DType.BOOL:
        return value
    if value.dtype.is_signed:
        return value.each(f"({{}} << {32 - bits} >> {32 - bits})")
    return value.each(f"({{}} & {(1 << bits) - 1})")


def shuffle(like: Held, a: str, b: str, order: Iterable[int]) -> str:
    return f"SHUFFLE({like.mask_type}, {a}, {b}, {', '.join(map(str, order))})"


class Code:
    """The lines of one function, and the operations that go in them."""

    def __init__(self, vector_bytes: int) -> None:
        self.vector_bytes = vector_bytes
        self.lines: list[str] = []
        self.known: ChainMap[object, str] = ChainMap()  # variables that are in scope, by what they hold
        self._names = 0

    def line(self, text: str) -> None:
        if text.startswith("}"):
            self.known = self.known.parents
        self.lines.append("  " * len(self.known.maps) + text)
        if text.endswith("{"):
            self.known = self.known.new_child()

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}_{self._names}"

    def let(self, value: Held, name: str | None = None) -> Held:
        """The value in variables of its own."""
        name = name or self.fresh("x")
        names = (name,) if len(value.parts) == 1 else (name + "a", name + "b")
        for variable, part in zip(names, value.parts, strict=True):
            self.line(f"{value.type if value.width > 1 else lane_type(value.dtype)} {variable} = {part};")
        return replace(value, parts=names)

    def named(self, value: Held) -> Held:
        """The value in a form that is cheap to mention often."""
        return value if all(part.isidentifier() for part in value.parts) else self.let(value)

    def width(self, dtype: DType, lanes: int) -> int:
        return min(lanes, self.vector_bytes // max(dtype.size, 4))

    def from_lanes(self, dtype: DType, lanes: Sequence[str]) -> Held:
        width = self.width(dtype, len(lanes))
        if width == 1:
            return Held(dtype, tuple(lanes))
        groups = (", ".join(lanes[start : start + width]) for start in range(0, len(lanes), width))
        return Held(dtype, tuple(f"(({lane_type(dtype)}x{width}){{{group}}})" for group in groups), width)

    def spread(self, value: Held, lanes: int) -> Held:
        if value.lanes == lanes:
            return value
        width = self.width(value.dtype, lanes)
        return Held(value.dtype, (f"splat_{lane_type(value.dtype)}x{width}({value.text})",) * (lanes // width), width)

    def mask_for(self, mask: Held, dtype: DType) -> Held:
        """A bool in lanes as wide as those of `dtype`."""
        return self._convert(mask, DType.I64) if dtype.size == 8 else mask

    def apply(self, op: str, *operands: Held) -> Held:
        lanes = max(operand.lanes for operand in operands)
        if op == "select" and operands[0].lanes == 1:
            condition = operands[0].text
            then, otherwise = (self.spread(operand, lanes) for operand in operands[1:])
            return then.each(f"({condition} ? {{}} : {{}})", otherwise)
        first, *rest = (self.spread(operand, lanes) for operand in operands)
        dtype = first.dtype
        if op == "select":
            return rest[0].each(
                f"select_{rest[0].type}({{2}}, {{0}}, {{1}})", rest[1], self.mask_for(first, rest[0].dtype)
            )
        if op == "logaddexp":
            return self._log_add_exp(self.named(first), self.named(rest[0]))
        if op == "dot2_bf16":
            return first.each(f"{op}_{rest[1].type}({{}}, {{}}, {{}})", *rest, dtype=DType.F32)
        if dtype is DType.BOOL and op in _ON_MASKS:
            return first.each(_ON_MASKS[op], *rest)
        if op in _COMPARISONS:
            if lanes == 1:
                return first.each(f"(-({{}} {_COMPARISONS[op]} {{}}))", *rest, dtype=DType.BOOL)
            pattern = f"(({first.mask_type})({{}} {_COMPARISONS[op]} {{}}))"
            return self._convert(
                first.each(pattern, *rest, dtype=DType.I64 if dtype.size == 8 else DType.I32), DType.BOOL
            )
        if op in _INFIX:
            pattern = f"({{}} {_INFIX[op]} {{}})"
        elif op in _PREFIX:
            pattern = f"({_PREFIX[op]}{{}})"
        elif not dtype.is_float or op in _FOR_ANY_FLOAT or (dtype is DType.F32 and op in _FOR_FLOAT32):
            pattern = f"{op}_{first.type}({', '.join(['{}'] * len(operands))})"
        else:
            return self._call_library(op, [first, *rest])
        result = first.each(pattern, *rest)
        return _wrapped(result) if op in _MAY_OVERFLOW else result

    def _log_add_exp(self, a: Held, b: Held) -> Held:
        apply = self.apply
        # Two equal infinities are no distance apart, though their difference is NaN.
        gap = apply("select", apply("eq", a, b), literal(Const(0, a.dtype)), apply("abs", apply("sub", a, b)))
        return apply("add", apply("max", a, b), apply("log1p", apply("exp", apply("neg", gap))))

    def _call_library(self, op: str, operands: Sequence[Held]) -> Held:
        first = operands[0]
        function = f"__builtin_{'fmod' if op == 'remainder' else op}{'f' * (first.dtype is DType.F32)}"
        if first.lanes == 1:
            return Held(first.dtype, (f"{function}({', '.join(operand.text for operand in operands)})",))
        result, *others = self.let(first), *map(self.named, operands[1:])
        for parts in zip(result.parts, *(other.parts for other in others), strict=True):
            arguments = ", ".join(f"{part}[k]" for part in parts)
            self.line(f"for (int k = 0; k < {first.width}; k++) {parts[0]}[k] = {function}({arguments});")
        return result

    def combine(self, op: str, a: Held, b: Held) -> Held:
        """Like `apply`, for dtypes that have no arithmetic of their own too."""
        wide = a.dtype.widened
        return self.cast(self.apply(op, self.cast(a, wide), self.cast(b, wide)), a.dtype)

    def bitcast(self, value: Held, dtype: DType) -> Held:
        if value.dtype is DType.BOOL:
            value = value.each("({} & 1)", dtype=DType.U8)
        if dtype is DType.BOOL:
            return self.cast(replace(value, dtype=DType.I32), dtype)
        result = replace(value, dtype=dtype)
        if result.type != value.type:
            return self.named(value).each(f"AS({result.type}, {{}})", dtype=dtype)
        return _wrapped(result)

    def cast(self, value: Held, dtype: DType) -> Held:
        source = value.dtype
        if source is dtype:
            return value
        if source.is_float and source.storage_only:
            return self.cast(value.each(f"from_{source}_{value.type}({{}})", dtype=DType.F32), dtype)
        if dtype.is_float and dtype.storage_only:
            value = self.cast(value, DType.F32)
            return value.each(f"to_{dtype}_{value.type}({{}})", dtype=dtype)
        if dtype is DType.BOOL:
            return self.apply("ne", value, literal(Const(0, source)))
        if source is DType.BOOL:
            return self.cast(value.each("(-{})", dtype=DType.I32), dtype)
        if source.is_float and dtype.is_integer and not dtype.is_signed and dtype.size < 8:
            if dtype is DType.U32 or source is DType.F64:  # a negative value wraps
                return self.cast(self.cast(value, DType.I64), dtype)
        return _wrapped(self._convert(value, dtype))

    def _convert(self, value: Held, dtype: DType) -> Held:
        """C's conversion between the types of the lanes."""
        source, to = lane_type(value.dtype), lane_type(dtype)
        if source == to:
            return replace(value, dtype=dtype)
        lanes, width = value.lanes, self.width(dtype, value.lanes)
        if (source, to, len(value.parts)) == ("i64", "i32", 2):
            result = Held(dtype, (), width)
            a, b = (f"({result.type}){part}" for part in value.parts)
            return replace(result, parts=(shuffle(result, a, b, range(0, 2 * lanes, 2)),))
        if width < value.width:
            whole = self.named(value).text
            value = Held(value.dtype, (f"low_{value.type}({whole})", f"high_{value.type}({whole})"), width)
        count = value.width
        if value.dtype in (DType.U32, DType.U64):
            source = "u" + source[1:]
        exact = "u64" if dtype is DType.U64 and value.dtype.is_float else to
        if count == 1:
            pattern = f"(({to})({exact})({source}){{}})"
        elif (source, to) in (("i32", "i64"), ("i32", "f64"), ("f32", "f64")):
            pattern = f"to_{to}_{source}x{count}({{}})"
        else:
            pattern = f"(({to}x{count})__builtin_convertvector(({source}x{count}){{}}, {exact}x{count}))"
        result = value.each(pattern, dtype=dtype)
        return result if width == count else Held(dtype, (f"join_{to}x{width}({', '.join(result.parts)})",), width)
