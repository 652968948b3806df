"""What PyTorch knows about a SymInt, a SymFloat or a SymBool. Nothing here adds a guard."""

from typing import Any

import torch

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 4096


def expression(value: Any) -> Any:
    """The sympy expression, with symbols that were found to be equal replaced by one of them."""
    return value.node.expr


def first_expression(value: Any) -> Any:
    """The sympy expression as it was before anything was replaced."""
    return value.node._expr


def is_ragged(value: Any) -> bool:
    """Whether it stands for the uneven dimension of a nested tensor, and so is never a number."""
    return isinstance(value, torch.SymInt) and (value.node.is_nested_int() or isinstance(value.node.hint, torch.SymInt))


def hint(value: Any) -> int | None:
    """An integer's value in the example that is being traced, or None if it comes from data."""
    example = value if isinstance(value, int) else value.node.hint
    return None if example is None or is_ragged(value) else int(example)


def has_example(value: Any) -> bool:
    return not isinstance(value, SYMBOLIC) or (value.node.hint is not None and not is_ragged(value))


def typical(size: Any) -> int:
    """A size's example value, or else a guess."""
    return _UNKNOWN_SIZE if (example := hint(size)) is None else example


def comes_from_data(value: Any, symbol: Any) -> bool:
    """Whether `symbol`, a sympy expression met in `value`, is one unbacked symbol."""
    return bool(symbol.is_Symbol) and str(symbol).startswith(("u", "zuf")) and value.node.shape_env is not None


def bounds(value: Any, symbol: Any) -> tuple[int | None, int | None]:
    """The range of an integer symbol that was met in `value`. None is no limit."""
    known = value.node.shape_env.var_to_range.get(symbol)
    if known is None:
        return None, None
    low, high = (int(end) if end.is_Integer and abs(end) < 2**62 else None for end in (known.lower, known.upper))
    return low, high


def may_be(value: Any, number: int) -> bool:
    """Whether a symbol was traced so that it can have this value. Servers run the code for 2 and up on 1 as well."""
    symbol = expression(value)
    low, high = bounds(value, symbol)
    if number == 1 and (low or 0) <= 2:
        return True
    guards = (guard.expr for guard in value.node.shape_env.guards if guard.expr.free_symbols == {symbol})
    return (low or 0) <= number <= (high or number) and all(guard.subs(symbol, number) for guard in guards)
