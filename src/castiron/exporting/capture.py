"""Lowers each traced program to an entry point: a Graph with contiguous inputs and outputs, and its signature."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from castiron.compat import exported
from castiron.compat.threads import tracing_lock
from castiron.errors import CastironError
from castiron.exporting.conditions import Conditions, Ranges, limits, size_range, symbol_ranges
from castiron.exporting.fallbacks import host_calls, refuse
from castiron.exporting.implicit_guards import unguarded
from castiron.exporting.pytrees import arguments_of, constant, dotted, input_paths, leaf_paths, spellings, structure
from castiron.exporting.signature import MAX_RANK, Port, Signature, dtype_name
from castiron.exporting.tracing import Traced
from castiron.exporting.weight_views import take_from_weight
from castiron.exporting.weights import Weights
from castiron.frontend.lower import UnsupportedGraph, lower_graph
from castiron.frontend.origins import origin_of
from castiron.frontend.stride_corrections import stride_corrections
from castiron.frontend.values import DTYPES
from castiron.ir.graph import Graph
from castiron.ir.target import Target
from castiron.options import Options

_NUMBERS = {torch.SymInt: "int64", torch.SymFloat: "float64", torch.SymBool: "bool"}
_HELD = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclass(frozen=True)
class Entry:
    signature: Signature
    graph: Graph
    sources: tuple[int, ...]  # for each argument: n for weight n, or ~n for input n
    conditions: Conditions
    guards: Graph | None  # of the conditions with floats


def capture(traced: Traced, options: Options, target: Target) -> tuple[list[Entry], Weights]:
    weights = Weights()
    for program in traced.programs.values():  # first, so that they keep state_dict's order
        for name, tensor in program.state_dict.items():
            weights.add(tensor, name, is_stored=True)
    with tracing_lock(), exported.no_backend_decompositions():
        entries = [_whole_entry(name, traced, weights, options, target) for name in traced.programs]
    refuse(call for entry in entries for call in host_calls(entry.graph))
    weights.check_state()
    return entries, weights


def _whole_entry(name: str, traced: Traced, weights: Weights, options: Options, target: Target) -> Entry:
    """First lets lowering decompose composite operators, which is fast and keeps their names.

    Lowering can't add guards or mutate tensors, so if a fallback remains, torch.export's decompositions are used
    instead.
    """
    with suppress(UnsupportedGraph):
        entry = _entry(name, traced, weights, options, target, stride_corrections())
        if not any(host_calls(entry.graph)):
            return entry
    return _entry(name, traced, weights, options, target, exported.composite_decompositions() | stride_corrections())


def _functional(original: ExportedProgram, decompositions: dict[Any, Any]) -> ExportedProgram:
    try:
        program = exported.functional_on_cpu(original, decompositions)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if "compiled_fn to be GraphModule" in reason:
            reason = "it writes to a tensor that shares memory with another input, buffer or parameter"
        raise CastironError(f"PyTorch can't prepare this model for export: {reason}") from error
    effects = (node for node in program.graph.nodes if str(node.target) == "with_effects")
    refuse([(str(node.args[1]), replace(origin_of(node), operator=str(node.args[1]))) for node in effects])
    return program


def _entry(
    name: str, traced: Traced, weights: Weights, options: Options, target: Target, decompositions: dict[Any, Any]
) -> Entry:
    original = traced.programs[name]
    program = _functional(original, decompositions)
    placeholders = program.graph.find_nodes(op="placeholder")
    ranges = symbol_ranges(program, [node.meta.get("val") for node in placeholders])
    written, returned = _edit(program)
    examples = [node.meta.get("val") for node in placeholders]

    paths, conditions, sources = input_paths(original), Conditions(ranges), []
    inputs: list[Port] = []
    leaves: list[Any] = []
    pairs = list(zip(program.graph_signature.input_specs, placeholders, strict=True))
    held = {spec.target: node for spec, node in pairs if spec.kind in _HELD}
    for argument, (spec, node) in enumerate(pairs):
        if spec.kind in _HELD:
            tensor = next(p[spec.target] for p in _tensors(original, program) if spec.target in p)
            label = None if spec.kind is InputKind.CONSTANT_TENSOR else spec.target
            is_stored = spec.target in original.state_dict
            around = None if is_stored or node in written or not node.users else weights.stored_around(tensor, held)
            if around and held.get(around) not in written:
                take_from_weight(node, tensor, held.get(around), weights.named(around), around)
                tensor, label = weights.named(around), None
            sources.append(weights.add(tensor, label, is_stored))
            weights.all[sources[-1]].is_state |= node in written
            continue
        if spec.kind is not InputKind.USER_INPUT:
            raise CastironError(f"castiron can't export a model with side effects or script objects ({node.name}).")
        path, example = paths[len(leaves)], examples[argument]
        sources.append(~len(inputs))
        if isinstance(example, torch.Tensor | torch.SymInt):
            port = _port(dotted(path), example, ranges)
            sizes = [
                (max(low, traced.least.get(name, {}).get((len(leaves), n), 0)), high)
                for n, (low, high) in enumerate(port.sizes)
            ]
            inputs.append(replace(port, sizes=tuple(sizes), is_written=node in written))
            conditions.add_input(argument, dotted(path), spellings(path, len(leaves)), example)
            leaves.append({"port": len(inputs) - 1})
        else:
            leaves.append(constant(dotted(path), getattr(spec.arg, "value", example)))
    conditions.finish([*exported.guards(original), *unguarded(program.graph_module, ranges)])
    (specs, count), parts = arguments_of(original), iter(leaves)
    arguments = tuple((key, structure(spec, parts)) for key, spec in specs.items())

    outputs, returns = _outputs(program, returned, ranges)
    for ports in (inputs, outputs):
        if len({port.name for port in ports}) < len(ports):
            raise CastironError(f"Two of these would have one name: {', '.join(port.name for port in ports)}.")
    words = (*conditions.found, *conditions.with_floats)
    signature = Signature(name, tuple(inputs), tuple(outputs), words, arguments, count, returns)
    graph = lower_graph(program.graph_module, examples, options, {"cpu": target})
    return Entry(signature, graph, tuple(sources), conditions, conditions.graph_of_floats(options, target))


def _outputs(program: ExportedProgram, returned: Sequence[Any], ranges: Ranges) -> tuple[list[Port], Any]:
    """The ports, and the structure that they are returned in."""
    ranges = {**{symbol: limits(bounds) for symbol, bounds in program.range_constraints.items()}, **ranges}
    ports: list[Port] = []
    leaves = []
    for path, value in zip(leaf_paths(program.call_spec.out_spec, ()), returned, strict=True):
        name = dotted(path) if any(isinstance(key, str) for key in path) else f"output_{len(ports)}"
        if isinstance(value, torch.fx.Node):
            leaves.append({"port": len(ports)})
            ports.append(_port(name, value.meta["val"], ranges))
        else:
            leaves.append(constant(name, value))
    return ports, structure(program.call_spec.out_spec, iter(leaves))


def _tensors(*programs: ExportedProgram) -> Iterator[Mapping[Any, Any]]:
    for program in programs:
        yield from (program.state_dict, program.constants)


def _edit(program: ExportedProgram) -> tuple[set[torch.fx.Node], list[Any]]:
    """Makes the graph take and return contiguous tensors and apply its mutations. Returns the mutated inputs and the
    outputs.
    """
    graph, aten = program.graph_module.graph, torch.ops.aten
    placeholders, end = graph.find_nodes(op="placeholder"), graph.output_node()

    def call(operator: Any, value: Any, *operands: Any) -> torch.fx.Node:
        node = graph.call_function(operator, operands)
        node.meta.update(val=value, stack_trace=operands[-1].meta.get("stack_trace"))
        return node

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in placeholders:
            if isinstance(traced := node.meta.get("val"), torch.Tensor):
                contiguous = exported.contiguous_like(traced)
                if str(contiguous.stride()) != str(traced.stride()) or traced.is_conj() or traced.is_neg():
                    node.meta["val"], copy = contiguous, call(aten.clone.default, traced, node)
                    node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)

    specs = program.graph_signature.input_specs
    held = {spec.target: node for spec, node in zip(specs, placeholders, strict=True) if spec.kind in _HELD}
    writes = {}
    returned: list[Any] = []
    with graph.inserting_before(end):
        for spec, value in zip(program.graph_signature.output_specs, end.args[0], strict=True):
            example = value.meta.get("val") if isinstance(value, torch.fx.Node) else value
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                writes[next(node for node in placeholders if node.name == spec.target)] = value
            elif spec.kind.name.endswith("_MUTATION"):
                writes[held[spec.target]] = value
            elif spec.kind is not OutputKind.USER_OUTPUT:
                raise CastironError(f"castiron can't export a model with an output of the kind {spec.kind.name}.")
            elif isinstance(example, torch.Tensor):
                returned.append(call(aten.clone.default, exported.contiguous_like(example), value))
            else:
                returned.append(value if type(example) in _NUMBERS else example)
        for node, value in writes.items():
            call(aten.copy_.default, node.meta["val"], node, value)
    end.args = (tuple(value for value in returned if isinstance(value, torch.fx.Node)),)
    return set(writes), returned


def _port(name: str, example: Any, ranges: Ranges) -> Port:
    if not isinstance(example, torch.Tensor):
        return Port(name, _NUMBERS[type(example)], (), is_number=True)
    if example.dtype not in DTYPES or example.dim() > MAX_RANK:
        raise CastironError(
            f"The C interface has no tensors like {name}, of {example.dtype} and rank {example.dim()}. Pass complex "
            "tensors through torch.view_as_real."
        )
    return Port(name, dtype_name(example), tuple(size_range(size, ranges) for size in example.shape))
