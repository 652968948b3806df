"""Finds where a model branches on whether a dynamic size is 1. torch.export assumes not, and adds no guard."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice, pairwise
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_leaves

from castiron.compat import symbolic

_DEPTH = 10  # calls from such a line down to _line_that_asks
# Ignored: PyTorch, Dynamo's guards, and Hugging Face's test that only skips a causal mask which hides nothing.
_HARMLESS = torch.__path__[0] + os.sep, "<string>", "transformers/integrations/sdpa_attention.py"


@contextmanager
def record_size_one_branches(model: torch.nn.Module) -> Iterator[dict[tuple[int, int], str]]:
    """Yields a dict, filled in on exit: by input and dimension, a line that would branch differently at size 1."""
    found: dict[tuple[int, int], str] = {}
    places: dict[Any, tuple[int, int]] = {}
    asked: dict[tuple[Any, Any], str | None] = {}  # with no line if it left a guard

    def note(expression: Any, answer: Any, is_guarded: bool) -> None:
        if is_guarded or (line := _line_that_asks()):
            asked.setdefault((expression, answer), None if is_guarded else line)

    def watch(_: Any, args: Any, kwargs: Any) -> None:
        for n, leaf in enumerate(tree_leaves((args, kwargs))):
            for dim, size in enumerate(leaf.shape if isinstance(leaf, torch.Tensor) else ()):
                if isinstance(size, torch.SymInt):
                    places.setdefault(symbolic.expression(size), (n, dim))
                    watched.enter_context(_noting(size.node.shape_env, note))

    with ExitStack() as watched, model.register_forward_pre_hook(watch, with_kwargs=True):
        yield found
    for (expression, answer), line in asked.items():
        symbols = expression.free_symbols & places.keys()
        alone = [symbol for symbol in symbols if _differs_at_one(expression, answer, [symbol])]
        if line and (alone or _differs_at_one(expression, answer, symbols)):  # numel() is only 1 if they all are
            found |= {places[symbol]: line for symbol in alone or symbols if places[symbol] not in found}


def _differs_at_one(expression: Any, answer: Any, symbols: Iterable[Any]) -> bool:
    try:
        at_one = expression.subs(dict.fromkeys(symbols, 1))
    except (ArithmeticError, AssertionError):  # it divides by zero, so a guard rules that size out
        return False
    return bool(at_one.is_Atom and at_one != answer)


def _line_that_asks() -> str | None:
    """The line outside PyTorch that is converting a symbolic value to bool, if there is one."""
    # It keeps no frame: a tensor that outlives its function changes what PyTorch traces.
    stack = [(x.f_code, line) for x, line in islice(traceback.walk_stack(inspect.currentframe()), _DEPTH)]
    callers = [caller for (code, _), caller in pairwise(stack) if code.co_name == "__bool__"]
    if not callers or any(part in callers[-1][0].co_filename for part in _HARMLESS):
        return None
    return f"{callers[-1][0].co_filename}:{callers[-1][1]}"


@contextmanager
def _noting(shape_env: Any, note: Callable[[Any, Any, bool], None]) -> Iterator[None]:
    """Calls `note` with each expression that this ShapeEnv evaluates, its value, and whether that added a guard."""

    def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
        before = len(shape_env.guards)
        answer = ShapeEnv.evaluate_sym_node(shape_env, node, *args, **kwargs)
        note(node.expr, answer, len(shape_env.guards) > before)
        return answer

    shape_env.evaluate_sym_node = evaluate
    try:
        yield
    finally:
        vars(shape_env).pop("evaluate_sym_node", None)
