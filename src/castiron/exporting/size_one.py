"""torch.export traces a dynamic size as at least 2. This decides for which sizes an export must reject a value of 1."""

import operator
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.compat.size_one import record_size_one_branches
from castiron.exporting.buffer_assignments import copy_assigned
from castiron.exporting.pytrees import dotted, input_paths
from castiron.exporting.repeated_calls import trace_calls
from castiron.exporting.size_one_source import find_size_one_branch
from castiron.exporting.snapshot import Snapshot
from castiron.exporting.value_numbering import calls_agree

Size = tuple[int, int]  # an input and one of its dimensions


class _Both(torch.nn.Module):
    """Calls a module, and then the graph that was traced from it."""

    def __init__(self, model: torch.nn.Module, program: ExportedProgram, counts: list[int]) -> None:
        super().__init__()
        self.model, self.program, self.note = model, lambda: program, counts.append

    def forward(self, marker: torch.Tensor, calls: list[list[Any]]) -> list[Any]:
        program, state, buffers = self.program(), Snapshot(self.model), exported.buffer_slots(self.model)
        marker.add_(1)
        try:
            args, kwargs = exported.unflatten(calls[0], program.call_spec.in_spec)
            copy_assigned(buffers, own := exported.leaves(self.model(*args, **kwargs)))
        finally:
            state.restore()
        marker.add_(1)
        held = [
            program.constants[x.target]
            if x.kind.name == "CONSTANT_TENSOR"
            else operator.attrgetter(x.target)(self.model)
            for x in program.graph_signature.input_specs
            if x.target
        ]
        traced = program.graph_module(*held, *calls[1])
        marker.add_(1)
        for results in (own, traced):
            self.note(len(results))
        return [*own, *traced]


def _dynamic_sizes(program: ExportedProgram) -> dict[Size, str]:
    inputs = [(n, x) for n, x in enumerate(exported.user_inputs(program)) if isinstance(x, torch.Tensor)]
    return {(n, d): str(size) for n, x in inputs for d, size in enumerate(x.shape) if isinstance(size, torch.SymInt)}


def _holds_at_one(
    model: torch.nn.Module, program: ExportedProgram, ones: Collection[Size], asked: Collection[Size]
) -> bool:
    """Whether the module and its graph agree when these sizes are 1, and the module branches on no other size."""
    sizes, counts, inputs = _dynamic_sizes(program), list[int](), len(exported.user_inputs(program))
    ones, asked = ({size for size in sizes if sizes[size] in map(sizes.get, each)} for each in (ones, asked))
    both = _Both(model, program, counts)
    try:
        with record_size_one_branches(both) as questions:
            traced = trace_calls(both, program, 2, ones)
    except Exception:  # one of the two fails at that size
        return False
    return all((n - 1, dim) in asked for n, dim in questions) and calls_agree(traced, inputs, counts)


def refused_in_module(model: torch.nn.Module, program: ExportedProgram, questions: Mapping[Size, str]) -> list[Size]:
    """`questions` gives, for each size, a line that branches on it. Hold `tracing_lock`."""
    refused = [size for size in questions if not _holds_at_one(model, program, [size], questions)]
    rest = [size for size in questions if size not in refused]
    if len(rest) > 1 and not _holds_at_one(model, program, rest, questions):
        refused += rest
    for number, dim in refused:
        _warn(f"{questions[number, dim]} goes another way", f"{dotted(input_paths(program)[number])}.shape[{dim}]")
    return refused


def refused_in_program(program: ExportedProgram) -> list[Size]:
    if not (sizes := _dynamic_sizes(program)) or not (doubt := find_size_one_branch(program)):
        return []
    _warn(doubt, "a dynamic size")
    return list(sizes)


def _warn(cause: str, size: str) -> None:
    warnings.warn(
        f"{cause} when {size} is 1, and torch.export never traces that. So the export refuses a size of 1 there. "
        "Export an entry point of its own for 1, or set trust_size_one if the result is the same.",
        stacklevel=1,
    )
