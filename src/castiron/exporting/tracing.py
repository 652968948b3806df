"""From what the user gave to an ExportedProgram for each entry point."""

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.compat.dynamo import tracing_alone, uncompiled
from castiron.compat.faithful import mended_operators
from castiron.compat.operators import returns_view
from castiron.compat.size_one import questions_about_one
from castiron.errors import CastironError
from castiron.exporting.effects import warning_of_effects
from castiron.exporting.trees import dotted, input_paths


@dataclass(frozen=True)
class Traced:
    programs: Mapping[str, ExportedProgram]
    least: Mapping[tuple[int, int], int] = field(default_factory=dict)  # what the user asked, by input and dimension


def trace(model: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any) -> Traced:
    if isinstance(model, torch.nn.Module):
        traced = _trace_module(uncompiled(model), args, kwargs, dynamic_shapes)
    else:
        traced = Traced(model if isinstance(model, Mapping) else {"forward": model})
        pairs = traced.programs.items()
        if not pairs or not all(isinstance(name, str) and isinstance(x, ExportedProgram) for name, x in pairs):
            raise TypeError("The model must be a torch.nn.Module, an ExportedProgram, or a dict of those programs.")
        if args is not None or kwargs is not None or dynamic_shapes is not None:
            raise TypeError("An ExportedProgram has its inputs already, so args, kwargs and dynamic_shapes are None.")
    for program in traced.programs.values():
        _check_assignments(program)
    return traced


def _trace_module(model: torch.nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> Traced:
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("torch.export can't trace TorchScript. Export the module that was scripted.")
    if not isinstance(args, tuple | list) and not (args is None and kwargs):
        raise TypeError(f"args must be a tuple of example inputs, such as (x,), and is {type(args).__name__}.")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # it knows the tensors, and not their copies
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
    args, kwargs = exported.with_contiguous_tensors((args, kwargs))
    with (
        tracing_alone(),
        torch.no_grad(),
        mended_operators(),
        warning_of_effects(model),
        questions_about_one(model) as questions,
    ):
        program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    least = exported.least_sizes(model, args, kwargs, dynamic_shapes)
    for (number, dim), line in questions.items():
        if least.get((number, dim), 0) < 2:
            size = f"{dotted(input_paths(program)[number])}.shape[{dim}]"
            warnings.warn(
                f"{line} goes another way when {size} is 1, and the export never does. If that changes the result, "
                "give that size a Dim with min=2, and export an entry point of its own for 1.",
                stacklevel=1,
            )
    return Traced({"forward": program}, least)


def _check_assignments(program: ExportedProgram) -> None:
    """`self.buffer = value` is traced as a copy into the buffer, which doesn't always mean the same."""
    returned = set(map(_base, program.graph.output_node().all_input_nodes))
    for name, buffer, value in exported.assignments(program):
        old, new = (f"{x.dtype}{list(x.shape)}" for x in (buffer.meta["val"], value.meta["val"]))
        if old != new:
            raise CastironError(f"State keeps its dtype and shape, and the buffer {name}, a {old}, is given a {new}.")
        if buffer in returned and buffer is not value:
            raise CastironError(
                f"The model returns the buffer {name} and also assigns to it, which torch.export gets wrong. Return a "
                "clone of it."
            )


def _base(node: Any) -> torch.fx.Node:
    while node.target is operator.getitem or returns_view(node.target):
        node = node.args[0]
    return node
