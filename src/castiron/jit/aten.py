"""Compiles one ATen graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.cache.store import open_store
from castiron.compat.symbolic import SYMBOLIC
from castiron.compat.threads import tracing_lock
from castiron.compat.tracing import device_of
from castiron.frontend.boundary import boundary_of
from castiron.frontend.lower import UnsupportedGraph, lower_graph
from castiron.frontend.values import flatten
from castiron.ir.graph import Graph
from castiron.ir.target import Target
from castiron.jit.background_build import BackgroundBuilds
from castiron.jit.code import Code
from castiron.jit.machine import devices_of, target_for
from castiron.jit.opaque_arguments import Passthrough
from castiron.jit.saved_layouts import SavedLayouts
from castiron.options import Options
from castiron.pass_manager import PassRecord, Unit, run_passes
from castiron.pipeline import PASSES
from castiron.plan.checks import Policy


def compile_aten(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    weights: Set[int] = frozenset(),
    set_stage: Callable[[str], None] = lambda stage: None,
    is_backward: bool = False,
    saved: SavedLayouts | None = None,
) -> Code:
    """`weights` are the arguments that may be treated as constants, and `saved` is given for a forward.

    `set_stage` is called as each stage begins.
    """
    boundary = boundary_of(gm)
    options = replace(options, freeze=options.freeze and bool(weights) and boundary is None)

    def lower(module: GraphModule, inputs: Sequence[Any]) -> Graph:
        return lower_graph(module, inputs, options, lowering_targets(module))

    with tracing_lock(), _without_objects(gm) as passthrough:
        graph = replace(lower(gm, example_inputs), is_backward=is_backward)
        graph = saved.join(gm, graph, lower) if saved else graph
    targets = {device: target_for(device) for device in sorted({"cpu", *devices_of(graph)})}
    builds = BackgroundBuilds(open_store())
    checks = Policy(early=not is_backward, traps=True)  # a backward's checks repeat those that its forward passed
    records: list[PassRecord] | None = [] if options.dump else None
    unit = Unit(graph, options, targets, weights if options.freeze else None, checks, builds.add, records)
    unit.donated = _activations(gm) if is_backward and options.cuda_graphs else ()  # only the arena can tell
    with builds.finishing():
        set_stage("optimising and writing kernels")
        run_passes(PASSES, unit)
        set_stage("building kernels")
    passes = tuple(records or ())
    return Code(unit.program, boundary, options, targets, passthrough, unit.prepare, builds.binaries, passes=passes)


def _activations(backward: GraphModule) -> set[int]:
    """The arguments that the forward made."""
    nodes = backward.graph.find_nodes(op="placeholder")
    return {n for n, node in enumerate(nodes) if not node.name.startswith(("primals", "tangents"))}


def lowering_targets(gm: GraphModule) -> dict[str, Target]:
    """This machine's CPU, and each GPU that the graph has a tensor on. Lowering itself rejects any other device."""
    graphs = (module.graph for module in gm.modules() if isinstance(module, GraphModule))
    values = (value for graph in graphs for node in graph.nodes for value in flatten(node.meta.get("val")))
    devices = {device_of(value) for value in values if isinstance(value, torch.Tensor)}
    return {name: target_for(name) for name in ("cpu", *(str(device) for device in devices if device.type == "cuda"))}


@contextlib.contextmanager
def _without_objects(gm: GraphModule) -> Iterator[Passthrough]:
    """Temporarily makes the graph return None in place of each opaque argument that it only passes through."""
    output, objects = gm.graph.output_node(), {}
    for n, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        if not isinstance(value := node.meta.get("val"), (torch.Tensor, *SYMBOLIC, int, float, type(None))):
            if any(user is not output for user in node.users):
                raise UnsupportedGraph(f"castiron can't pass a {type(value).__name__} to an operator")
            objects[node] = n
    before: Any = output.args
    results = list(enumerate(before[0])) if objects else []
    passthrough = tuple((n, objects[node]) for n, node in results if isinstance(node, Node) and node in objects)
    if passthrough:
        output.args = (tuple(None if n in dict(passthrough) else node for n, node in results),)
    try:
        yield passthrough
    finally:
        output.args = before
