"""Detects aliasing that AOTAutograd would get wrong, so that the graph falls back to eager.

AOTAutograd regenerates each returned view from its base. Where it can't replay the view's operators, as with dynamic
sizes, it uses as_strided with the traced strides. `argument_views` takes most views out of its hands, and this module
checks the rest.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import GraphModule
from torch.multiprocessing.reductions import StorageWeakRef

from castiron.compat.cache_key import has_only_builtin_derivatives
from castiron.compat.dynamo import example_of, memory_of
from castiron.compat.tracing_workarounds import is_contiguous
from castiron.compat.workarounds import Workaround


def merges_arguments(aten_gm: GraphModule) -> bool:
    """Whether AOTAutograd replaced overlapping arguments, one of them mutated, by their common (synthetic) base."""
    return any("BaseAOTInput" in repr(node.meta.get("desc")) for node in aten_gm.graph.find_nodes(op="placeholder"))


def _by_memory(values: Iterable[Any]) -> dict[object, list[torch.Tensor]]:
    groups: dict[object, list[torch.Tensor]] = defaultdict(list)
    for x in values:
        if type(x) is torch._subclasses.FakeTensor and x.layout is torch.strided:
            groups[StorageWeakRef(x.untyped_storage())].append(x)
    return groups


def _arguments(gm: GraphModule) -> dict[object, list[torch.Tensor]]:
    return _by_memory(map(example_of, gm.graph.find_nodes(op="placeholder")))


def _goes_by_strides(output: Any) -> bool:
    if (views := output.view_meta_sequence) is None:
        return output.output_type is OutputType.alias_of_input
    return any(view.has_symbolic_inputs for view in views.sequence)


def _is_signed(x: torch.Tensor) -> bool:
    return x.is_conj() or x.is_neg()


def _read_alike(view: torch.Tensor, base: torch.Tensor) -> bool:
    fits = view.dtype == base.dtype if view.is_complex() else view.itemsize == base.dtype.to_real().itemsize
    return fits and not _is_signed(view) and not _is_signed(base)


def _root(x: torch.Tensor) -> torch.Tensor:
    return x if x._base is None else x._base


def _faults_in_arguments(
    gm: GraphModule, merged: bool, inputs: Sequence[Any], role: str, meta: Any
) -> Iterator[Workaround]:
    if merged:
        if any(len(group) > 1 and any(map(_is_signed, group)) for group in _arguments(gm).values()):
            yield Workaround.OVERLAPPING_CONJUGATE
        histories = any(x.mutates_data and x.requires_grad and not x.is_leaf for x in meta.input_info)
        if histories and torch.is_grad_enabled() and role == "inference":
            yield Workaround.OVERLAPPING_NO_GRAD
    # AOTAutograd assumes that these matrices are disjoint. The runtime's overlap check would catch it, but doesn't see
    # a write that requires gradients.
    for group in _by_memory(inputs).values() if meta.num_mutated_inp_runtime_indices else ():
        if len(matrices := [x for x in group if x.ndim == 2]) > 1 and not all(map(is_contiguous, matrices)):
            yield Workaround.SLICES_OF_A_MATRIX


def _faults_in_results(gm: GraphModule, merged: bool, meta: Any) -> Iterator[Workaround]:
    by_strides = any(map(_goes_by_strides, meta.output_info))
    of_arguments = [output for output in meta.output_info if output.output_type is OutputType.alias_of_input]
    skips_backward = any(output.requires_grad for output in of_arguments) and not has_only_builtin_derivatives(gm)
    written = {n for n, argument in enumerate(meta.input_info) if argument.mutates_data}
    if merged and any(output.base_idx is not None for output in meta.output_info):
        yield Workaround.VIEW_BESIDE_OVERLAP  # it mixes up their bases
    if any(output.base_idx in written and _goes_by_strides(output) for output in of_arguments):
        yield Workaround.VIEW_OF_WRITTEN
    if not (written or by_strides or skips_backward):
        return
    arguments = _arguments(gm)
    for node in gm.graph.output_node().all_input_nodes:
        if (view := example_of(node)) is None:
            continue
        bases = arguments.get(memory_of(node), ())
        if by_strides and (view.is_neg() or not all(_read_alike(view, base) for base in bases)):
            yield Workaround.REINTERPRETED_VIEW
        if written and bases and _root(view).grad_fn and all(_root(view) is not _root(base) for base in bases):
            yield Workaround.DETACHED_AND_WRITTEN
        if skips_backward and bases and view.requires_grad:
            yield Workaround.VIEW_WITH_BACKWARD


def check_aliasing(gm: GraphModule, aten_gm: GraphModule, inputs: Sequence[Any], role: str, meta: Any) -> None:
    """`gm` is Dynamo's graph, `aten_gm` the forward that AOTAutograd traced from it, and `meta` its metadata."""
    merged = merges_arguments(aten_gm)
    for found in (*_faults_in_arguments(gm, merged, inputs, role, meta), *_faults_in_results(gm, merged, meta)):
        if found.is_on:
            raise NotImplementedError(f"it would misread {found.fault}")
