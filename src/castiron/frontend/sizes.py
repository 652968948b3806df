"""Converts sympy's expressions: symbolic integers become Indices, and symbolic floats and booleans Scalars."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch

from castiron.compat import symbolic
from castiron.compat.tracing import device_of
from castiron.errors import InternalError
from castiron.frontend.values import DTYPES, Meta, carrier
from castiron.ir.builder import Builder
from castiron.ir.dtype import DType
from castiron.ir.graph import Binding, Check, Map, Node, Size
from castiron.ir.index import (
    Index,
    Symbol,
    calls,
    ceildiv,
    floordiv,
    maximum,
    minimum,
    modulo,
    nonnegative,
    product,
    substitute,
    total,
)
from castiron.ir.layout import Shape
from castiron.ir.scalar import Apply, Const, Holds, Position, Scalar, apply, bitcast, const, position, select


def _round_decimal(x: Scalar, digits: Scalar) -> Scalar:
    """As Python rounds: 0.15 lies below the tie that 0.15 * 10 makes of it."""
    up, down = (apply("pow", 10, apply("max", power, 0)) for power in (digits, -digits))
    scaled = x * up / down
    lost = select(digits < 0, -apply("fma", scaled, down, -x), apply("fma", x, up, -scaled))
    false_tie = (scaled - apply("floor", scaled)).eq(0.5) & lost.ne(0)
    return select(false_tie, scaled + apply("copysign", 0.5, lost), apply("round", scaled)) * down / up


def _is_whole_power(expr: Any) -> bool:
    return type(expr).__name__ in ("Pow", "PowByNatural") and bool(expr.args[1].is_Integer and expr.args[1] >= 0)


_BITWISE = "BitwiseFn_bitwise_"
# By the name of the sympy class.
_INTEGER: dict[str, Any] = {
    "Add": lambda *terms: total(terms),
    "Mul": lambda *factors: product(factors),
    "Max": lambda *items: functools.reduce(maximum, items),
    "Min": lambda *items: functools.reduce(minimum, items),
    "Abs": lambda x: maximum(x, -x),
    "Identity": lambda x: x,
    "CeilDiv": ceildiv,
    "ModularIndexing": lambda x, step, size: modulo(floordiv(x, step), size),
    "FloorDiv": floordiv,
    "CleanDiv": floordiv,
    "Mod": modulo,
    "PythonMod": modulo,
}
# An index that is at least zero exactly where the comparison of two integers holds, from their difference.
_RELATIONS: dict[str, Callable[[Index], Index]] = {
    "GreaterThan": lambda d: d,
    "StrictGreaterThan": lambda d: d - 1,
    "LessThan": lambda d: -d,
    "StrictLessThan": lambda d: -d - 1,
    "Equality": lambda d: minimum(d, -d),
    "Unequality": lambda d: maximum(d, -d) - 1,
}
_REAL: dict[str, Callable[..., Scalar]] = {
    "Add": lambda *terms: functools.reduce(operator.add, terms),
    "Mul": lambda *factors: functools.reduce(operator.mul, factors),
    "Max": lambda *items: functools.reduce(functools.partial(apply, "max"), items),
    "Min": lambda *items: functools.reduce(functools.partial(apply, "min"), items),
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "Equality": Scalar.eq,
    "Unequality": Scalar.ne,
    "RoundDecimal": _round_decimal,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), operator.truediv),
    **dict.fromkeys(("ToFloat", "Identity"), lambda x: x),
    **{
        name: functools.partial(apply, op)
        for op, names in {
            "pow": "Pow FloatPow PowByNatural",
            "floor": "floor FloorToInt",
            "ceil": "ceiling CeilToInt",
            "trunc": "TruncToInt TruncToFloat",
            "round": "RoundToInt",
            "abs": "Abs",
            **{
                op: f"OpaqueUnaryFn_{op}"
                for op in "sqrt exp log log2 sin cos tan sinh cosh tanh asin acos atan".split()
            },
        }.items()
        for name in names.split()
    },
}


class UnknownSymbol(InternalError):
    """A symbol was used before anything gave it a value."""


class Sizes:
    """The symbols of one graph, and the nodes that define and check them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.bindings: list[Binding] = []
        self._known: dict[Any, Index] = {}  # by sympy expression; a float symbol is known by its bits
        self._read: dict[Node, Symbol] = {}
        self._made = 0
        self._deferred: list[Check] | None = None

    # Converting.

    def convert(self, value: Any) -> Any:
        """An Index for a SymInt, a Scalar or a number for a SymFloat or a SymBool, and anything else as it is."""
        if not isinstance(value, symbolic.SYMBOLIC):
            return value
        if isinstance(value, torch.SymInt):
            return self.index(value)
        scalar = self._scalar(symbolic.expression(value))
        return scalar.value if isinstance(scalar, Const) else scalar

    def index(self, value: int | torch.SymInt) -> Index:
        return value if isinstance(value, int) else self._index(symbolic.expression(value))

    def meta(self, fake: torch.Tensor) -> Meta:
        shape = tuple(map(self.index, fake.shape))
        # A stride that is never stepped along can be one that only an export's example had.
        steps = zip(shape, fake.stride(), strict=True)
        known = (
            1 if (size == 1 or 0 in shape) and not self.is_known(step) else self.index(step) for size, step in steps
        )
        strides = tuple(_without_floor(stride, shape) for stride in known)
        dtype = fake.dtype
        return Meta(shape, strides, carrier(dtype), str(device_of(fake)), fake, None if dtype in DTYPES else dtype)

    def _index(self, expr: Any) -> Index:
        if (known := self._known.get(expr)) is None:
            known = self._known[expr] = self._new_index(expr)
        return known

    def _new_index(self, expr: Any) -> Index:
        kind = type(expr).__name__
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            raise UnknownSymbol(f"nothing gives the size {expr} a value")
        if _is_whole_power(expr):
            return product([self._index(expr.args[0])] * int(expr.args[1]))
        if kind == "PowByNatural":  # a float64 holds the power of half the exponent exactly
            base, exponent = map(self._index, expr.args)
            root = apply("pow", position(base).to(DType.F64), position(exponent // 2).to(DType.F64))
            return product([self.as_index(root.to(DType.I64))] * 2) * (1 + exponent % 2 * (base - 1))
        if kind.startswith(_BITWISE):
            return self.as_index(apply(kind.removeprefix(_BITWISE), *(position(self._index(x)) for x in expr.args)))
        if kind in _INTEGER and all(part.is_integer for part in expr.args):
            return _INTEGER[kind](*map(self._index, expr.args))
        return self.as_index(self._function(expr).to(DType.I64))

    def _scalar(self, expr: Any) -> Scalar:
        """A boolean, or else a float64."""
        if expr.is_Symbol or (expr.is_integer and type(expr).__name__ in _INTEGER):
            whole = position(self._index(expr))
            return whole.to(DType.F64) if expr.is_integer else bitcast(whole, DType.F64)
        return const(float(expr), DType.F64) if expr.is_number else self._function(expr)

    def _function(self, expr: Any) -> Scalar:
        kind = type(expr).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return const(bool(expr), DType.BOOL)
        if kind in _RELATIONS and all(part.is_integer for part in expr.args):
            left, right = map(self._index, expr.args)
            if any(isinstance(side, int) and abs(side) > 1 << 63 for side in (left, right)):
                # No size gets there. PyTorch makes such limits by multiplying its stand-in for infinity.
                left, right = (side if isinstance(side, int) else 0 for side in (left, right))
                return const(nonnegative(_RELATIONS[kind](left - right)), DType.BOOL)
            return Holds(_RELATIONS[kind](left - right))
        if kind.startswith(_BITWISE):
            return position(self._index(expr)).to(DType.F64)
        if kind == "Piecewise":
            result = self._scalar(expr.args[-1][0])
            for value, condition in reversed(expr.args[:-1]):
                result = select(self._scalar(condition), self._scalar(value), result)
            return result
        parts = [self._scalar(part) for part in expr.args]
        if kind in ("And", "Or", "Not"):
            conditions = [part.index if isinstance(part, Holds) else self.as_index(part) - 1 for part in parts]
            return Holds(
                -1 - conditions[0] if kind == "Not" else _INTEGER["Min" if kind == "And" else "Max"](*conditions)
            )
        if kind not in _REAL:
            raise InternalError(f"castiron can't compute the size {expr}")
        return _REAL[kind](*parts)

    def as_index(self, value: Scalar) -> Index:
        """A Scalar that loads nothing, on the host: an integer's value, 0 or 1, or the bits of a float64."""
        if isinstance(value, Holds):
            return minimum(maximum(value.index + 1, 0), 1)
        if isinstance(value, Apply) and value.op == "bitcast" and isinstance(value.operands[0], Position):
            return value.operands[0].index
        whole = bitcast(value, DType.I64) if value.dtype is DType.F64 else value.to(DType.I64)
        if isinstance(whole, Const):
            return int(whole.value)
        return self.read(self.builder.add(Map((), DType.I64, "cpu", whole)))

    # Defining.

    def fresh(self, low: int | None = None, high: int | None = None, hint: int | None = None) -> Symbol:
        self._made += 1
        return Symbol(f"n{self._made}", low, high, hint)

    def read(self, node: Node, low: int | None = None, high: int | None = None, hint: int | None = None) -> Symbol:
        """The value of an int64 node of shape (), on any device. It must be certain to lie within the limits."""
        if node not in self._read:
            self._read[node] = self.fresh(low, high, hint)
            self.builder.add(Size((), DType.I64, node.device, self._read[node], node))
        return self._read[node]

    def was_read(self, size: Index) -> bool:
        return isinstance(size, Symbol) and size in self._read.values()

    def require(self, condition: Index, message: str, trust_ranges: bool = True) -> None:
        """An error at run time unless condition >= 0."""
        if not ((trust_ranges or isinstance(condition, int)) and nonnegative(condition)):
            check = Check((), DType.BOOL, "cpu", condition, message)
            self.builder.add(check) if self._deferred is None else self._deferred.append(check)

    @contextmanager
    def checks_deferred(self) -> Iterator[None]:
        """Delays checks, for symbols that are needed to describe the very node that defines them."""
        self._deferred = []
        yield
        checks, self._deferred = self._deferred, None
        for check in checks:
            self.builder.add(check)

    def is_new(self, value: Any) -> bool:
        """Whether this is an unbacked symbol (a data-dependent number) that the current operator defines."""
        if not isinstance(value, symbolic.SYMBOLIC):
            return False
        first = symbolic.first_expression(value)
        if isinstance(value, torch.SymBool):
            return any(symbol not in self._known for symbol in symbolic.expression(value).free_symbols)
        return bool(first.is_Symbol) and first not in self._known and symbolic.comes_from_data(value, first)

    def is_known(self, value: Any) -> bool:
        return not isinstance(value, symbolic.SYMBOLIC) or symbolic.expression(value).free_symbols <= self._known.keys()

    def bounds(self, value: Any) -> tuple[int | None, int | None]:
        """The range that PyTorch assumes for a new number. `learn` checks it."""
        return symbolic.bounds(value, symbolic.expression(value)) if isinstance(value, torch.SymInt) else (None, None)

    def learn(self, value: Any, index: Index) -> None:
        """Binds an unbacked symbol to its value, and checks what PyTorch assumed about it."""
        expr = symbolic.expression(value)
        if isinstance(value, torch.SymBool):
            (expr,) = expr.free_symbols  # it reads "symbol == 1"
        if self.is_known(value):
            for difference in (self._index(expr) - index, index - self._index(expr)):
                self.require(difference, f"a size that comes from data must equal {expr}")
            index = self._index(expr)
        else:
            low, high = self.bounds(value)
            if low is not None:
                self.require(index - low, f"a number that comes from data must be at least {low}", trust_ranges=False)
            if high is not None:
                self.require(high - index, f"a number that comes from data must be at most {high}", trust_ranges=False)
        self._known[expr] = self._known[symbolic.first_expression(value)] = index

    def bind(self, examples: Sequence[Any], known: Mapping[str, int]) -> None:
        """Find every symbol's value among a graph's arguments, but for those that are `known` by name."""
        places: list[tuple[Any, int, Literal["value", "size", "stride"], int]] = []
        places += [(example, n, "value", 0) for n, example in enumerate(examples)]
        tensors = [(n, example) for n, example in enumerate(examples) if isinstance(example, torch.Tensor)]
        places += [(size, n, "size", dim) for n, tensor in tensors for dim, size in enumerate(tensor.shape)]
        places += [(step, n, "stride", dim) for n, tensor in tensors for dim, step in enumerate(tensor.stride())]
        places = [place for place in places if isinstance(place[0], symbolic.SYMBOLIC)]
        expressions = [symbolic.expression(place[0]) for place in places] if known else []
        self._known |= {expr: known[str(expr)] for expr in expressions if str(expr) in known}
        for value, argument, kind, dim in sorted(places, key=lambda place: not symbolic.expression(place[0]).is_Symbol):
            expr = symbolic.expression(value)
            if (
                self._unknowns(expr)
                if isinstance(value, torch.SymInt)
                else not (self.is_known(value) or expr in self._known)
            ):
                self.bindings.append(Binding(self._bound_symbol(value, kind != "value"), argument, kind, dim))
        # Only distances from an argument's first element matter, so any value will do for its offset.
        for _, tensor in tensors:
            if not self.is_known(start := tensor.storage_offset()):
                for symbol in symbolic.expression(start).free_symbols:
                    self._known.setdefault(symbol, symbolic.hint(start) or 0)

    def _unknowns(self, expr: Any) -> set[Any]:
        """The parts that have no value yet. One such as int(1.5 * n) counts, since computing it takes a kernel."""
        if expr.is_Integer or expr in self._known:
            return set()
        if type(expr).__name__ in _INTEGER or _is_whole_power(expr):
            return set().union(*map(self._unknowns, expr.args))
        return {expr}

    def _bound_symbol(self, value: Any, is_size: bool) -> Symbol:
        expr = symbolic.expression(value)
        if isinstance(value, torch.SymBool):
            symbol = self._known[next(iter(expr.free_symbols))] = self.fresh(0, 1)
            return symbol
        is_integer = isinstance(value, torch.SymInt)
        hint = symbolic.hint(value) if is_integer else None
        if expr.is_Symbol:
            low, high = self.bounds(value)
            # PyTorch says that sizes start at 2, but export and vLLM run the same code for 1.
            symbol = self._known[expr] = Symbol(str(expr), low if low is None else min(low, 1), high, hint)
            return symbol
        unknown = self._unknowns(expr)
        symbol = self._known[expr] = self.fresh(0 if is_size else None, None, hint)
        # A size such as 2*n + 1 also tells n, which may be in no other argument.
        start, rest = expr.as_independent(*unknown, as_Add=True)
        step, rest = rest.as_independent(*unknown, as_Add=False)
        if is_integer and rest != expr:
            self._known.setdefault(rest, floordiv(symbol - self._index(start), self._index(step)))
        return symbol


def _without_floor(stride: Index, shape: Shape) -> Index:
    """PyTorch writes max(1, size) in strides, which matters only if the tensor is empty."""
    if isinstance(stride, int):
        return stride
    floors = (call for call in calls(stride) if call.op == "max")
    return substitute(stride, {call: size for call in floors for size in shape if {call.a, call.b} == {1, size}})
