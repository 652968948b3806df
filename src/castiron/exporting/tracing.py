"""Traces what the user passed to `export` into an ExportedProgram for each entry point."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.compat.dynamo import uncompiled
from castiron.compat.size_one import record_size_one_branches
from castiron.compat.threads import tracing_lock
from castiron.compat.tracing_workarounds import patched_operators
from castiron.compat.workarounds import Workaround
from castiron.exporting.buffer_assignments import check_assignments
from castiron.exporting.effects import record_effects
from castiron.exporting.size_one import refused_in_module, refused_in_program

Least = Mapping[tuple[int, int], int]  # each size's minimum, by input and dimension


@dataclass(frozen=True)
class Traced:
    programs: Mapping[str, ExportedProgram]
    least: Mapping[str, Least] = field(default_factory=dict)  # by entry point


def trace(
    model: Any,
    args: Sequence[Any] | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    trust_size_one: bool = False,
) -> Traced:
    trust_size_one |= not Workaround.EXPORT_SKIPS_SIZE_ONE.is_on
    if isinstance(model, torch.nn.Module):
        traced = _trace_module(uncompiled(model), args, kwargs, dynamic_shapes, trust_size_one)
    else:
        traced = Traced(model if isinstance(model, Mapping) else {"forward": model})
        pairs = traced.programs.items()
        if not pairs or not all(isinstance(name, str) and isinstance(x, ExportedProgram) for name, x in pairs):
            raise TypeError("The model must be a torch.nn.Module, an ExportedProgram, or a dict of those programs.")
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise TypeError("An ExportedProgram has its inputs already, so args, kwargs and dynamic_shapes are None.")
        if not trust_size_one:
            traced = Traced(traced.programs, {name: dict.fromkeys(refused_in_program(x), 2) for name, x in pairs})
    for program in traced.programs.values():
        check_assignments(program)
    return traced


def _trace_module(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any, trusts: bool) -> Traced:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("torch.export can't trace TorchScript. Export the module that was scripted.")
    if not isinstance(args, tuple | list) and not (args is None and kwargs):
        raise TypeError(f"args must be a tuple of example inputs, such as (x,), and is {type(args).__name__}.")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the tensors, and not their copies
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    args, kwargs = exported.with_contiguous_tensors((args, kwargs))
    with tracing_lock(), torch.no_grad(), patched_operators():
        with record_size_one_branches(model) as questions, record_effects(model) as effects:
            program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        effects.reject_stateful(model, program)
        least = exported.least_sizes(model, args, kwargs, dynamic_shapes)
        open_questions = {size: line for size, line in questions.items() if least.get(size, 0) < 2 and not trusts}
        least |= dict.fromkeys(refused_in_module(model, program, open_questions), 2)
    return Traced({"forward": program}, {"forward": least})
