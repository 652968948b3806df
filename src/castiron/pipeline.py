"""The whole compiler on one page: from a Graph to a Program."""

from collections.abc import Container, Mapping
from dataclasses import replace

from castiron.ir.graph import Graph
from castiron.ir.program import Launch, Program
from castiron.ir.target import Target
from castiron.kernels.routine import Routine
from castiron.options import Options
from castiron.passes.batch_read_backs import batch_read_backs
from castiron.passes.decompose_attention import decompose_attention
from castiron.passes.hoist_constants import hoist_constants
from castiron.passes.lay_out_operands import lay_out_operands
from castiron.passes.matmul.select import select_matmuls
from castiron.passes.pad_channels import pad_channels
from castiron.passes.prepack_scales import prepack_scales
from castiron.passes.prepack_weights import prepack_weights
from castiron.passes.prepare_sorts_and_scans import prepare_sorts_and_scans
from castiron.passes.propagate_layouts import propagate_layouts
from castiron.passes.recognise_attention import recognise_attention
from castiron.passes.select_attention import select_attention
from castiron.passes.simplify import simplify
from castiron.passes.split_kv import split_kv
from castiron.passes.split_reductions import split_reductions
from castiron.passes.tile_statistics import tile_statistics
from castiron.plan.checks import Policy, plan_checks
from castiron.plan.launches import Made
from castiron.plan.memory import plan_memory
from castiron.plan.steps import ProgramWriter
from castiron.schedule.placement import Placement


def compile_graph(
    graph: Graph,
    options: Options,
    targets: Mapping[str, Target],
    made: Made | None = None,
    checks: Policy | None = None,
) -> Program:
    """`targets` has the machine for each device that the graph names. With no `checks`, the host waits for them all."""
    return write_program(optimise(graph, options, targets), options, targets, made, checks)


def compile_frozen(
    graph: Graph,
    weights: Container[int],
    options: Options,
    targets: Mapping[str, Target],
    made: Made | None = None,
    checks: Policy | None = None,
) -> tuple[Program | None, Program]:
    """A program that runs once for a set of weights, and one that takes its results after the graph's own arguments."""
    graph = prepack_scales(graph, weights)
    graph = optimise(prepack_weights(graph, weights, targets), options, targets)
    prepare, rest = hoist_constants(graph, weights)
    once = write_program(prepare, options, targets, made) if prepare else None
    return once, write_program(rest, options, targets, made, checks)


def optimise(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Graph:
    graph = select_attention(graph, options, targets, lambda trial: compile_graph(trial, Options(), targets))
    graph = simplify(graph)
    graph = prepare_sorts_and_scans(graph, targets)
    graph = batch_read_backs(graph)
    graph = recognise_attention(graph, targets)
    graph = split_kv(decompose_attention(graph, targets), targets)
    graph = pad_channels(graph, targets)
    graph = propagate_layouts(graph)
    graph = lay_out_operands(graph, targets)
    untuned = replace(options, mode="default", choices="")
    return select_matmuls(graph, options, targets, lambda trial: write_program(trial, untuned, targets))


def write_program(
    graph: Graph,
    options: Options,
    targets: Mapping[str, Target],
    made: Made | None = None,
    checks: Policy | None = None,
) -> Program:
    """The part of the compiler that makes no more choices about what is computed."""
    graph = split_reductions(tile_statistics(graph, targets), targets)
    placement = Placement(graph, targets)
    gpus = [device for device, target in targets.items() if target.is_gpu and checks]

    def compile_body(body: Graph) -> Program:
        return compile_graph(body, options, targets, made)

    def made_for_good(routine: Routine, device: str) -> None:
        if made and not (routine.failures and device in gpus):  # planning the checks changes the others
            made(routine, device)

    program = ProgramWriter(graph, placement, targets, options, compile_body, made_for_good).write()
    if checks:
        program = plan_checks(graph, program, checks, gpus, compile_body)
        planned = (x for x in program.steps if isinstance(x, Launch) and x.failures and x.device in gpus)
        for variants, device in dict.fromkeys((launch.variants, launch.device) for launch in planned):
            made_for_good(Routine((variants,)), device)
    return plan_memory(program)
