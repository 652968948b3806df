"""The whole compiler on one page: the passes from a Graph to a Program, in order."""

from collections.abc import Container, Mapping
from dataclasses import replace

from castiron.ir.graph import Graph
from castiron.ir.program import Program
from castiron.ir.target import Target
from castiron.options import Options
from castiron.pass_manager import Pass, Unit, run_passes
from castiron.passes.assign_layouts import assign_layouts
from castiron.passes.batch_read_backs import batch_read_backs
from castiron.passes.chunking.accumulate import accumulate_in_library, terms_to_library
from castiron.passes.chunking.padded_sums import sum_padded_columns
from castiron.passes.chunking.rows import chunk_rows
from castiron.passes.decompose_attention import decompose_attention, split_attention_gradients
from castiron.passes.hoist_constants import hoist_constants
from castiron.passes.lay_out_operands import lay_out_operands
from castiron.passes.mask_attention import mask_attention
from castiron.passes.matmul.select import select_matmuls
from castiron.passes.pad_channels import pad_channels
from castiron.passes.prepack_scales import prepack_scales
from castiron.passes.prepack_weights import prepack_weights
from castiron.passes.prepare_sorts_and_scans import prepare_sorts_and_scans
from castiron.passes.ragged.gates import fuse_gates
from castiron.passes.ragged.gathers import fuse_gathers
from castiron.passes.ragged.select import select_grouped_matmuls
from castiron.passes.recognise_attention import recognise_attention
from castiron.passes.reduce_by_rows import reduce_by_rows
from castiron.passes.save_padded import save_padded
from castiron.passes.scatter.permutations import mark_permutations
from castiron.passes.scatter.segments import scatter_by_segments
from castiron.passes.scatter.small_keys import sort_by_counting
from castiron.passes.scatter_onto_addend import scatter_onto_addend
from castiron.passes.select_attention import select_attention
from castiron.passes.simplify import simplify
from castiron.passes.split_kv import split_kv
from castiron.passes.split_reductions import split_reductions
from castiron.passes.sum_bias_gradients import sum_bias_gradients
from castiron.passes.tile_statistics import tile_statistics
from castiron.plan.buffer_reuse import reuse_buffers
from castiron.plan.checks import Policy, plan_checks, unless_checked
from castiron.plan.horizontal_fusion import fuse_horizontally
from castiron.plan.launches import bind_kernels, build_kernels, distinct_jobs, lower_kernels
from castiron.plan.memory import plan_memory
from castiron.plan.steps import compile_regions, write_steps
from castiron.schedule.groups import fuse
from castiron.schedule.jobs import make_jobs
from castiron.schedule.placement import place
from castiron.tune.jobs import tune_kernels


def _is_frozen(unit: Unit) -> bool:
    return unit.weights is not None


def _untuned(options: Options) -> Options:
    return replace(options, mode="default", choices="")


# fmt: off
PASSES: tuple[Pass, ...] = (
    # What is computed.
    Pass("prepack_scales", "graph", lambda u: prepack_scales(u.graph, u.weights or ()), _is_frozen),
    Pass("prepack_weights", "graph", lambda u: prepack_weights(u.graph, u.weights or (), u.targets), _is_frozen),
    Pass("select_attention", "graph", lambda u: select_attention(
        u.graph, u.options, u.targets, lambda trial: compile_graph(trial, Options(), u.targets))),
    Pass("simplify", "graph", lambda u: simplify(u.graph)),
    Pass("recognise_attention", "graph", lambda u: recognise_attention(u.graph, u.targets)),
    Pass("sum_bias_gradients", "graph", lambda u: sum_bias_gradients(u.graph), lambda u: not u.options.deterministic),
    Pass("split_attention_gradients", "graph", lambda u: split_attention_gradients(
        u.graph, u.targets, u.options.deterministic)),
    Pass("decompose_attention", "graph", lambda u: decompose_attention(u.graph, u.targets)),
    Pass("mask_attention", "graph", lambda u: mask_attention(u.graph, u.targets)),
    Pass("split_kv", "graph", lambda u: split_kv(u.graph, u.targets)),
    Pass("select_grouped_matmuls", "graph", lambda u: select_grouped_matmuls(u.graph, u.targets)),
    Pass("fuse_gates", "graph", lambda u: fuse_gates(u.graph)),
    Pass("fuse_gathers", "graph", lambda u: fuse_gathers(u.graph, u.targets)),
    Pass("mark_permutations", "graph", lambda u: mark_permutations(u.graph)),
    Pass("scatter_by_segments", "graph", lambda u: scatter_by_segments(u.graph, u.targets, u.options.deterministic)),
    Pass("scatter_onto_addend", "graph", lambda u: scatter_onto_addend(u.graph)),
    Pass("sort_by_counting", "graph", lambda u: sort_by_counting(u.graph, u.targets)),
    Pass("prepare_sorts_and_scans", "graph", lambda u: prepare_sorts_and_scans(u.graph, u.targets)),
    Pass("batch_read_backs", "graph", lambda u: batch_read_backs(u.graph)),
    Pass("chunk_rows", "graph", lambda u: chunk_rows(u.graph, u.targets)),
    Pass("pad_channels", "graph", lambda u: pad_channels(u.graph, u.targets)),
    Pass("assign_layouts", "graph", lambda u: assign_layouts(u.graph)),
    Pass("lay_out_operands", "graph", lambda u: lay_out_operands(u.graph, u.targets)),
    Pass("terms_to_library", "graph", lambda u: terms_to_library(u.graph, u.options, u.targets)),
    Pass("select_matmuls", "graph", lambda u: select_matmuls(
        u.graph, u.options, u.targets, lambda trial: write_program(trial, _untuned(u.options), u.targets))),
    Pass("accumulate_in_library", "graph", lambda u: accumulate_in_library(u.graph)),
    Pass("sum_padded_columns", "graph", lambda u: sum_padded_columns(u.graph)),
    Pass("save_padded", "graph", lambda u: save_padded(u.graph)),

    # The work on frozen weights alone becomes a program of its own, which runs once.
    Pass("hoist_constants", "constants, graph", lambda u: hoist_constants(u.graph, u.weights or ()), _is_frozen),
    Pass("compile_constants", "prepare", lambda u: u.constants and run_passes(
        SCHEDULING, u.part("constants", u.constants)).program, _is_frozen),

    # What is computed together, and in which memory.
    Pass("tile_statistics", "graph", lambda u: tile_statistics(u.graph, u.targets)),
    Pass("reduce_by_rows", "graph", lambda u: reduce_by_rows(u.graph, u.targets)),
    Pass("split_reductions", "graph", lambda u: split_reductions(u.graph, u.targets)),
    Pass("place", "placement", lambda u: place(u.graph, u.targets)),
    Pass("fuse", "schedule", lambda u: fuse(u.placement, u.targets, u.options.deterministic)),
    Pass("reuse_buffers", "sharing", lambda u: reuse_buffers(u.placement, u.schedule, u.donated)),
    Pass("make_jobs", "instances", lambda u: make_jobs(u.placement, u.schedule, u.sharing.in_place)),

    # What the host does.
    Pass("compile_regions", "regions", lambda u: compile_regions(
        u.schedule, lambda body: run_passes(PASSES, u.part("body", body)).program)),
    Pass("write_steps", "steps", lambda u: write_steps(
        u.graph, u.placement, u.schedule, u.sharing, u.instances, u.regions)),
    Pass("fuse_horizontally", "steps", lambda u: fuse_horizontally(u.steps, u.targets)),

    # How each distinct job is computed.
    Pass("distinct_jobs", "jobs", lambda u: distinct_jobs(u.steps)),
    Pass("tune_kernels", "tuned", lambda u: tune_kernels(u.jobs, u.targets, u.options)),
    Pass("build_kernels", "routines", lambda u: build_kernels(
        u.jobs, u.tuned, u.targets, u.options, unless_checked(u.on_routine, u.checks, u.targets))),
    Pass("lower_kernels", "routines", lambda u: lower_kernels(
        u.routines, u.targets, unless_checked(u.on_routine, u.checks, u.targets))),
    Pass("bind_kernels", "launches", lambda u: bind_kernels(u.steps, u.routines)),

    # How errors reach the caller, and where each buffer lies.
    Pass("plan_checks", "launches", lambda u: plan_checks(
        u.graph, u.launches, u.checks, u.targets, lambda body: run_passes(PASSES, u.part("checks", body)).program,
        u.on_routine)),
    Pass("plan_memory", "program", lambda u: plan_memory(u.launches, u.targets)),
)
# fmt: on


def _between(first: str, last: str) -> tuple[Pass, ...]:
    names = [each.name for each in PASSES]
    return PASSES[names.index(first) : names.index(last) + 1]


OPTIMISING = _between("select_attention", "select_matmuls")
SCHEDULING: tuple[Pass, ...] = _between("tile_statistics", "plan_memory")


def compile_graph(
    graph: Graph,
    options: Options,
    targets: Mapping[str, Target],
    checks: Policy | None = None,
    donated: Container[int] = (),
) -> Program:
    """`targets` has the machine for each device that the graph names. With no `checks`, the host waits for them all."""
    return run_passes(PASSES, Unit(graph, options, targets, checks=checks, donated=donated)).program


def compile_frozen(
    graph: Graph, weights: Container[int], options: Options, targets: Mapping[str, Target], checks: Policy | None = None
) -> tuple[Program | None, Program]:
    """A program that runs once for a set of weights, and one that takes its results after the graph's own arguments."""
    unit = run_passes(PASSES, Unit(graph, options, targets, weights, checks))
    return unit.prepare, unit.program


def optimise(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Graph:
    return run_passes(OPTIMISING, Unit(graph, options, targets)).graph


def write_program(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Program:
    """Compiles an optimised graph."""
    return run_passes(SCHEDULING, Unit(graph, options, targets)).program
