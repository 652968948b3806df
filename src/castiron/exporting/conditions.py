"""The input sizes that an exported graph is valid for: a range for each, and guards that relate them."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, reduce
from typing import Any

import torch

from castiron.compat import exported, symbolic
from castiron.errors import CastironError
from castiron.exporting.float_guards import function_name, lower_guards, symbolic_value
from castiron.exporting.signature import UNLIMITED
from castiron.ir.graph import Binding, Graph
from castiron.ir.index import Index, Symbol, floordiv, maximum, minimum, modulo, nonnegative, product
from castiron.ir.target import Target
from castiron.options import Options

Ranges = Mapping[Any, tuple[int, int]]  # the least and the most of each of sympy's symbols
_ARITHMETIC: dict[type, Callable[[Index, Index], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floordiv,
    ast.Mod: modulo,
}
_FUNCTIONS = {"min": minimum, "max": maximum, "mod": modulo, "pythonmod": modulo}
# From the difference of the two sides, an index that is at least zero exactly where the comparison holds.
_COMPARISONS: dict[type, Callable[[Index], Index]] = {
    ast.GtE: lambda d: d,
    ast.Gt: lambda d: d - 1,
    ast.LtE: lambda d: -d,
    ast.Lt: lambda d: -d - 1,
    ast.Eq: lambda d: minimum(d, -d),
    ast.NotEq: lambda d: maximum(d, -d) - 1,
}


def limits(bounds: Any) -> tuple[int, int]:
    """The ends of one of an ExportedProgram's range_constraints."""
    low, high = (int(end) if end.is_Integer and abs(end) < 1 << 62 else None for end in (bounds.lower, bounds.upper))
    return -UNLIMITED if low is None else low, UNLIMITED if high is None else high


def symbol_ranges(program: Any, examples: Sequence[Any]) -> dict[Any, tuple[int, int]]:
    """Tracing assumes that every size is at least 2. A size may also be 1 if shape propagation still holds there."""
    sizes = [size for x in examples if isinstance(x, torch.Tensor) for size in x.shape]
    numbers = [x for x in (*sizes, *examples) if isinstance(x, torch.SymInt)]
    of_tensors = {s for size in sizes if isinstance(size, torch.SymInt) for s in symbolic.expression(size).free_symbols}
    ranges: dict[Any, tuple[int, int]] = {}
    typical = {}
    for number in numbers:
        for symbol in symbolic.expression(number).free_symbols - ranges.keys():
            low, high = symbolic.bounds(number, symbol)
            traced = -UNLIMITED if low is None else low, UNLIMITED if high is None else high
            ranges[symbol] = (
                limits(program.range_constraints[symbol]) if symbol in program.range_constraints else traced
            )
        if symbolic.expression(number).is_Symbol and symbolic.hint(number) is not None:
            typical[symbolic.expression(number)] = symbolic.hint(number)
    usual = {symbol: typical.get(symbol) or min(max(low, 2), high) for symbol, (low, high) in ranges.items()}

    @cache
    def may_be_one(*symbols: Any) -> bool:
        return exported.holds_at(program.graph_module, usual | dict.fromkeys(symbols, 1))

    ones = sorted((symbol for symbol in of_tensors if ranges[symbol][0] <= 2), key=str)
    if ones and not may_be_one(*ones):
        candidates, ones = ones, []
        for symbol in candidates:  # two that may each be 1 may still not both be
            ones += [symbol] * (may_be_one(symbol) and may_be_one(*ones, symbol))
    for symbol in of_tensors:
        ranges[symbol] = 1 if symbol in ones else max(ranges[symbol][0], 2), ranges[symbol][1]
    return ranges


def _linear(expression: Any) -> tuple[Any, int, int] | None:
    """The symbol, step and start of step*symbol + start."""
    start, term = expression.as_coeff_Add()
    step, symbol = term.as_coeff_Mul()
    return (symbol, int(step), int(start)) if symbol.is_Symbol and step.is_Integer and step > 0 else None


def size_range(size: int | torch.SymInt, ranges: Ranges) -> tuple[int, int]:
    expression = size if isinstance(size, int) else symbolic.expression(size)
    if isinstance(expression, int) or expression.is_number:
        return int(expression), int(expression)
    if not (found := _linear(expression)) or found[0] not in ranges:
        return 0, UNLIMITED
    symbol, step, start = found
    low, high = ranges[symbol]
    return max(step * low + start, 0), UNLIMITED if high == UNLIMITED else min(step * high + start, UNLIMITED)


class Conditions:
    """`found` maps each condition's text to an index that is nonnegative exactly where it holds.

    `with_floats` has those that no index can express, each with a SymBool.
    """

    def __init__(self, ranges: Ranges) -> None:
        self.bindings: list[Binding] = []
        self.found: dict[str, Index] = {}
        self.with_floats: dict[str, Any] = {}
        self._ranges = ranges
        self._values: dict[str, tuple[Index, str]] = {}  # by the text that stands for one in a guard or an expression
        self._traced: dict[str, Any] = {}  # the same, as PyTorch has them
        self._sizes: list[tuple[Any, Symbol, str]] = []

    def add_input(self, argument: int, name: str, spellings: Sequence[str], example: Any) -> None:
        is_tensor = isinstance(example, torch.Tensor)
        for dim, size in enumerate(example.shape if is_tensor else [example]):
            value: Index = size
            words = f"{name}.shape[{dim}]" if is_tensor else name
            if not isinstance(size, int):
                value = Symbol(f"given{argument}_{dim}", 0 if is_tensor else None)
                self.bindings.append(Binding(value, argument, "size" if is_tensor else "value", dim))
                self._sizes.append((symbolic.expression(size), value, words))
                self._traced[value.name] = size
                if not is_tensor:
                    self._limit(symbolic.expression(size), value, words)
            for spelling in spellings:
                text = f"{spelling}.size()[{dim}]" if is_tensor else spelling
                self._values[text], self._traced[text] = (value, words), size

    def _limit(self, expression: Any, value: Symbol, words: str) -> None:
        low, high = self._ranges.get(expression, (-UNLIMITED, UNLIMITED))
        if low > -UNLIMITED:
            self.found[f"{words} >= {low}"] = value - low
        if high < UNLIMITED:
            self.found[f"{words} <= {high}"] = high - value

    def finish(self, guards: Sequence[str]) -> None:
        for expression, value, words in sorted(self._sizes, key=lambda size: not size[0].is_Symbol):
            self._values[value.name] = value, words
            if (found := _linear(expression)) and str(found[0]) not in self._values:
                symbol, step, start = found
                traced = self._traced[value.name]
                if not expression.is_Symbol:
                    words, traced = f"(({words} - {start}) // {step})", (traced - start) // step
                self._traced[str(symbol)] = traced
                self._values[str(symbol)] = floordiv(value - start, step), words
        for expression, value, _ in self._sizes:
            self._add(f"{value.name} == {expression}")
        for guard in guards:
            if ".stride()" not in guard and ".storage_offset()" not in guard:  # the library chooses those itself
                self._add(guard)

    def graph_of_floats(self, options: Options, target: Target) -> Graph | None:
        """It checks `with_floats`, given a number and then the symbol of each of `bindings`."""
        sizes = [self._traced[binding.symbol.name] for binding in self.bindings]
        return lower_guards(self.with_floats, sizes, options, target) if self.with_floats else None

    def _add(self, text: str) -> None:
        try:
            self._add_tree(ast.parse(text, mode="eval").body)
        except (SyntaxError, NotImplementedError):
            raise CastironError(
                f"The exported model would be right only if {text}, which it can't check. Make those sizes static."
            ) from None

    def _add_tree(self, tree: ast.expr) -> None:
        try:
            condition = self._condition(tree)
        except NotImplementedError:
            holds = symbolic_value(tree, self._traced)
            self.with_floats[self._words(tree)] = holds
        else:
            if not nonnegative(condition) and condition not in self.found.values():
                self.found[self._words(tree)] = condition

    def _words(self, tree: ast.expr) -> str:
        values = self._values

        class Rename(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> Any:
                known = values.get(ast.unparse(node)) if isinstance(node, ast.expr) else None
                return ast.Name(known[1]) if known else self.generic_visit(node)

        return ast.unparse(Rename().visit(tree))

    def _condition(self, node: ast.expr) -> Index:
        match node:
            case ast.Constant(bool() as truth):
                return truth - 1
            case ast.BoolOp(op, parts):
                return reduce(minimum if isinstance(op, ast.And) else maximum, map(self._condition, parts))
            case ast.UnaryOp(ast.Not(), operand):
                return -1 - self._condition(operand)
            case ast.Compare(left, ops, rest) if all(type(op) in _COMPARISONS for op in ops):
                sides = [self._index(side) for side in (left, *rest)]
                return reduce(minimum, (_COMPARISONS[type(op)](sides[n] - sides[n + 1]) for n, op in enumerate(ops)))
        raise NotImplementedError

    def _index(self, node: ast.expr) -> Index:
        if known := self._values.get(ast.unparse(node)):
            return known[0]
        match node:
            case ast.Constant(int() as number) if abs(number) <= UNLIMITED:
                return int(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._index(operand)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() as power)) if 0 <= power < 64:
                return product([self._index(left)] * power)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _ARITHMETIC[type(op)](self._index(left), self._index(right))
            case ast.Call(function, [_, *_] as arguments) if function_name(function) in _FUNCTIONS:
                return reduce(_FUNCTIONS[function_name(function)], map(self._index, arguments))
        raise NotImplementedError
