"""Handles `self.buffer = value`, which an export turns into a copy at the end of the call, and rejects unsafe cases."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.compat.operators import returns_view
from castiron.compat.output_aliases import share_memory
from castiron.errors import CastironError


def _check(name: str, buffer: torch.Tensor, value: Any, is_returned: bool) -> None:
    old, new = (f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else repr(x) for x in (buffer, value))
    if old != new:
        raise CastironError(f"State keeps its dtype and shape, and the buffer {name}, a {old}, is given a {new}.")
    if is_returned:
        raise CastironError(
            f"The model returns the buffer {name} and also assigns to it, which torch.export gets wrong. Return a "
            "clone of it."
        )


def copy_assigned(buffers: Mapping[str, tuple[torch.nn.Module, str, torch.Tensor]], results: Sequence[Any]) -> None:
    """Copies assigned values into their buffers. torch.export does so only for the root module, one by one."""
    now: dict[str, Any] = {name: getattr(owner, key, None) for name, (owner, key, _) in buffers.items()}
    values = {}
    for name, (_, _, old) in buffers.items():
        if now[name] is not old:
            _check(name, old, now[name], any(isinstance(x, torch.Tensor) and share_memory(x, old) for x in results))
            if twin := next((other for other, slot in buffers.items() if slot[2] is old and now[other] is old), None):
                raise CastironError(f"The model assigns to the buffer {name}, which is also {twin}. Clone one of them.")
            values[name] = now[name].clone()
    for name, value in values.items():
        owner, key, old = buffers[name]
        setattr(owner, key, old.copy_(value))


def check_assignments(program: ExportedProgram) -> None:
    returned = set(map(_base, program.graph.output_node().all_input_nodes))
    for name, buffer, value in exported.assignments(program):
        _check(name, buffer.meta["val"], value.meta["val"], buffer in returned and buffer is not _base(value))


def _base(node: Any) -> torch.fx.Node:
    while node.target is operator.getitem or returns_view(node.target):
        node = node.args[0]
    return node
