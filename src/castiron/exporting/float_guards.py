"""Guards that compute with floats, such as `int(0.7 * n) == 7`. They become a graph of assertions, which rounds as
Python does."""

import ast
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import torch

from castiron.frontend.lower import lower_graph
from castiron.ir.graph import Graph
from castiron.ir.target import Target
from castiron.options import Options

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.GtE: operator.ge,
    ast.Gt: operator.gt,
    ast.LtE: operator.le,
    ast.Lt: operator.lt,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (math.floor, math.ceil, math.trunc, round, abs)},
    "float": torch.sym_float,
    "sqrt": torch.sym_sqrt,
    "min": lambda *items: reduce(torch.sym_min, items),
    "max": lambda *items: reduce(torch.sym_max, items),
}


def function_name(node: ast.expr) -> str:
    """The same for torch.sym_min, min and sympy's Min."""
    return ast.unparse(node).rpartition(".")[2].lstrip("_").removeprefix("sym_").lower()


def symbolic_value(node: ast.expr, sizes: Mapping[str, Any]) -> Any:
    """A guard or a part of one, computed from `sizes`, which has SymInts by the text that stands for each."""
    if (text := ast.unparse(node)) in sizes:
        return sizes[text]
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](symbolic_value(operand, sizes))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](symbolic_value(left, sizes), symbolic_value(right, sizes))
        case ast.BoolOp(op, parts):
            return reduce(_OPERATORS[type(op)], (symbolic_value(part, sizes) for part in parts))
        case ast.Call(function, parts) if function_name(function) in _FUNCTIONS:
            return _FUNCTIONS[function_name(function)](*(symbolic_value(part, sizes) for part in parts))
    raise NotImplementedError


def lower_guards(conditions: Mapping[str, Any], sizes: Sequence[Any], options: Options, target: Target) -> Graph:
    """`conditions` has SymBools by their words. The graph takes one integer that it ignores, and then `sizes`."""
    graph = torch.fx.Graph()
    for number, size in enumerate((1, *sizes)):
        graph.placeholder(f"size{number}").meta["val"] = size
    for words, condition in conditions.items():
        holds = graph.call_function(operator.truth)
        holds.meta["val"] = condition  # lowering reads a symbolic value from this alone
        graph.call_function(torch.ops.aten._assert_scalar.default, (holds, f"the inputs must satisfy {words}"))
    graph.output(())
    return lower_graph(torch.fx.GraphModule({}, graph), [1, *sizes], options, {"cpu": target})
