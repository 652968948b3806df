"""Unpacks `auto_functionalized`, which is how a functional graph holds a call that mutates its arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload, OpOverloadPacket

LAUNCH_TRITON_KERNEL = triton_kernel_wrapper_mutation


@dataclass(frozen=True)
class Written:
    """An argument that is written: one of the call's bases, or a view of it."""

    base: int
    view: Any = None

    def of(self, bases: list[torch.Tensor]) -> torch.Tensor:
        tensor: torch.Tensor = bases[self.base] if self.view is None else self.view.regenerate_view(bases)
        return tensor


def unpack_functional(op: OpOverload, kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The operator's own arguments, with a Written for each that it writes, and the bases as they follow its results.

    `kwargs` are those of either version of `auto_functionalized`, with anything in place of the tensors.
    """
    names, types = auto_functionalize.get_mutable_args(op)
    arguments = dict(kwargs)
    bases = list(arguments.pop("_all_bases", ()))

    def written(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [written(item) for item in value]
        if value is None:
            return None
        if "_all_bases" in kwargs:
            return Written(value.base_index, None if isinstance(value, auto_functionalize.NotView) else value)
        bases.append(value)
        return Written(len(bases) - 1)

    if "_all_bases" in kwargs:
        arguments |= auto_functionalize.read_view_information_from_args(names, types, arguments, bases)
    returned = bases if "_all_bases" in kwargs else [kwargs[name] for name in names]
    return arguments | {name: written(arguments[name]) for name in names}, returned


def can_unpack(op: Any) -> bool:
    """False for a higher-order operator, and for one that allocates its own `out` tensors."""
    return isinstance(op, OpOverload) and getattr(torch.Tag, "out", None) not in op.tags


def overloads_of(op: Any) -> list[OpOverload]:
    """For what `torch.library.custom_op` returns, or anything under `torch.ops`. Nothing for anything else."""
    op = getattr(op, "_opoverload", op) if isinstance(op, torch.library.CustomOpDef) else op
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def positional_arguments(op: OpOverload, arguments: dict[str, Any]) -> list[Any]:
    """Takes out of `arguments` those that can be passed by position."""
    return [arguments.pop(arg.name, arg.default_value) for arg in op._schema.arguments if not arg.kwarg_only]
