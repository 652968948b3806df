"""What PyTorch's dispatcher knows about an operator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

# These return views although their schemas don't say so.
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")


def is_operator(target: object) -> bool:
    return isinstance(target, OpOverload | HigherOrderOperator)


def is_higher_order(target: object) -> bool:
    return isinstance(target, HigherOrderOperator)


@functools.cache
def qualified_name(op: Any) -> str:
    """Such as "aten::add.Tensor", "aten::relu.default", "aten::add" for every overload, or "higher_order::cond"."""
    if isinstance(op, OpOverloadPacket):
        return op._qualified_op_name
    if isinstance(op, OpOverload):
        return f"{op._schema.name}.{op._overloadname}"
    return f"higher_order::{op.name()}"


def find_operator(name: str) -> Any:
    return functools.reduce(getattr, name.replace("::", ".").split("."), torch.ops)


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def schema_argument(node: torch.fx.Node, name: str) -> Any:
    """An argument of an ATen node by its name, with its default filled in. None if the operator has no such one."""
    op: Any = node.target
    for position, argument in enumerate(op._schema.arguments):
        if argument.name == name:
            return node.args[position] if position < len(node.args) else node.kwargs.get(name, argument.default_value)
    return None


def direct_call(op: Any) -> Callable[..., Any]:
    """The operator without its Python wrapper."""
    return op._op if type(op) is OpOverload else op


@functools.cache
def returns_view(op: Any) -> bool:
    """Whether the results share memory with the first argument."""
    return isinstance(op, OpOverload) and (op.is_view or op._schema.name in _UNDECLARED_VIEWS)


def writes_arguments(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def is_composite(op: Any) -> bool:
    """Whether the operator is CompositeImplicitAutograd: defined only in terms of others, as `linear` is."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not isinstance(op, OpOverload) or not torch._C._dispatch_has_kernel(op.name()):
        return False
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def decomposition(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own definition of the operator in terms of others."""
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)
