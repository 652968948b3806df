"""From what the user gave to an ExportedProgram for each entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported


@dataclass(frozen=True)
class Traced:
    programs: Mapping[str, ExportedProgram]
    least: Mapping[tuple[int, int], int] = field(default_factory=dict)  # what the user asked, by input and dimension


def trace(model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Traced:
    if isinstance(model, torch.nn.Module):
        if not isinstance(args, tuple | list) and not (args is None and kwargs):
            raise TypeError(f"args must be a tuple of example inputs, such as (x,), and is {type(args).__name__}.")
        args, kwargs = exported.with_contiguous_tensors((tuple(args or ()), dict(kwargs or {})))
        with torch.no_grad():
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        return Traced({"forward": program}, exported.least_sizes(model, args, kwargs, dynamic_shapes))
    programs = model if isinstance(model, Mapping) else {"forward": model}
    if not programs or not all(isinstance(k, str) and isinstance(p, ExportedProgram) for k, p in programs.items()):
        raise TypeError("The model must be a torch.nn.Module, an ExportedProgram, or a dict of those programs by name.")
    if args is not None or kwargs is not None or dynamic_shapes is not None:
        raise TypeError(
            "An ExportedProgram has its inputs and sizes already, so args, kwargs and dynamic_shapes are None."
        )
    return Traced(programs)
