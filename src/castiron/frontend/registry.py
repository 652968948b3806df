"""The table of lowerings.

    @lowers("softplus", "prims::abs", aten.add.Tensor)
    def softplus(ctx: Context, x: Value, beta: Number = 1, threshold: Number = 20) -> Value: ...

A name without an overload stands for all of them, and one without a namespace is in `aten`. A higher-order operator is
"higher_order::cond", or the object itself.

A lowering gets a `Context` and then the operator's arguments: a tensor is a `Value`, a SymInt an `Index`, and a
SymFloat or SymBool a `Scalar` that loads nothing. It returns Values in the structure of the operator's result, and the
caller gives them eager's dtypes and strides. If it returns NotImplemented, the operator's other lowerings are tried,
then PyTorch's decomposition, and at last the operator becomes a fallback. Tracing doesn't check every
argument, so a lowering calls `ctx.require_shape`, or raises `InvalidArguments`, where it relies on more than that.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from castiron.compat.operators import qualified_name
from castiron.frontend import lowerings

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    raw: bool


_TABLE: dict[str, list[Lowering]] = {}  # written only while the families are imported


def lowers(*operators: Any, raw: bool = False) -> Callable[[F], F]:
    """Register a lowering. A string may hold several names, and "*" is any operator, once its own have declined.

    An ordinary lowering gets its tensors on the device of its result, and is skipped if any has a dtype that the IR
    lacks. A `raw` one gets them as they are.
    """

    def register(function: F) -> F:
        for operator in operators:
            for name in operator.split() if isinstance(operator, str) else [qualified_name(operator)]:
                key = name if "::" in name or name == "*" else f"aten::{name}"
                _TABLE.setdefault(key, []).append(Lowering(function, raw))
        return function

    return register


@functools.cache
def _table() -> dict[str, list[Lowering]]:
    for module in pkgutil.iter_modules(lowerings.__path__):
        importlib.import_module(f"{lowerings.__name__}.{module.name}")
    return _TABLE


@functools.cache
def lowerings_of(name: str) -> tuple[Lowering, ...]:
    """For a name such as "aten::add.Tensor", or "*". Those for this very overload come first."""
    return tuple(
        lowering for key in dict.fromkeys((name, name.partition(".")[0])) for lowering in _table().get(key, ())
    )
