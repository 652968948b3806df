"""Runs one Case through each stage of the compiler, tracing it only once, and compares each with eager."""

import collections
import contextlib
import functools
import traceback
import warnings
import zlib
from dataclasses import dataclass, replace

import torch
from torch._functorch.aot_autograd import aot_function

from castiron.cache.store import open_store
from castiron.compat.autograd import through_autograd
from castiron.frontend.boundary import boundary_of
from castiron.frontend.lower import UnsupportedGraph, lower_graph
from castiron.frontend.stride_corrections import stride_corrections
from castiron.interpret.graph import run_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Launch
from castiron.ir.verify import verify_graph, verify_program
from castiron.jit.autograd import autograd_adapter
from castiron.jit.backend import backend
from castiron.jit.machine import build, target_for
from castiron.jit.partition import partition
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.runtime.executable import Executable, OverlapError
from castiron.targets.cuda.features import named_target
from tools.emulator import shared_emulator

from .case import finds_sizes
from .oracle import Oracle, observe
from .recording import record

# The graph interpreter; the program interpreter for each target; Triton's PTX, emulated; generated code; and all of
# torch.compile.
STAGES = ("graph", "cpu", "cuda", "ptx", "compiled", "jit")
THREADS = 3
MOST_INTERPRETED = 20_000  # elements of a tensor, beyond which the loops of a CPU kernel take too long to interpret


@dataclass(frozen=True)
class Fault:
    stage: str
    message: str
    detail: str = ""

    @property
    def kind(self):
        return self.stage, self.message.split(":")[0]


def _last_variant(step):
    """The one that takes any sizes and alignment, which ordinary arguments seldom reach."""
    return replace(step, variants=(replace(step.variants[-1], likely=True),)) if isinstance(step, Launch) else step


class Traced:
    """The case's function, which runs its ATen graphs in whichever way `stage` names when it's called."""

    def __init__(self, case, device, recorded):
        self.stage, self.device, self.graphs = "aten", device, []
        # The choice of machine and mode is arbitrary but must survive the reduction of the case, like the first seed.
        choice = zlib.crc32(repr(case.gradients).encode() + repr(max(case.sizes[0])).encode())
        self.options = Options(deterministic=choice % 5 == 0)
        self.general = choice % 3 == 0
        processors = (1, 2, 16, 132)[choice // 5 % 4]
        self.native = {name: replace(target_for(name), processors=processors) for name in {"cpu", device}}
        if choice % 11 < 4:  # so that small tensors are prefetched and streamed too
            self.native["cpu"] = replace(self.native["cpu"], llc_bytes=64)
        self.gpu = {"cpu": named_target(("sm_80", "sm_120", "sm_90", "sm_90")[choice // 77 % 4], processors)}
        self.lowered_for = self.native | self.gpu if choice % 7 < 2 else self.native
        function = case.function(device)
        if recorded:
            run = self.compile(record(function, case.inputs(case.sizes[0], device)), ())
            self.function = lambda *args: run(list(args))
        elif len(case.sizes) > 1 or finds_sizes(case.text):
            torch.compiler.reset()
            self.function = torch.compile(function, backend=self.backend, dynamic=len(case.sizes) > 1, fullgraph=True)
        else:
            forward = functools.partial(self.compile, role="forward")
            self.function = aot_function(
                function, forward, self.compile, partition, stride_corrections(), keep_inference_input_mutations=True
            )

    def backend(self, gm, inputs):
        return through_autograd(gm, inputs, self.compile, partition, decompositions=stride_corrections())

    def compile(self, gm, inputs, role=None):
        graph = failure = None
        try:
            graph = lower_graph(gm, inputs, self.options, self.lowered_for)
            self.graphs.append(graph)
        except Exception as error:
            failure = error
        runner, boundary = functools.cache(functools.partial(self.runner, gm, role, graph)), boundary_of(gm)

        def run(args):
            if self.stage == "aten":
                return gm(*args)
            if failure:
                raise failure
            return boundary.call(runner(self.stage), args) if boundary else runner(self.stage)(args)

        run._boxed_call = True
        return run

    def runner(self, gm, role, graph, stage):
        verify_graph(graph)
        if stage == "graph":
            return functools.partial(run_graph, graph)
        targets = self.gpu if stage in ("cuda", "ptx") else self.native
        options = replace(self.options, libraries=stage != "ptx")
        program = compile_graph(graph, options, targets, donated=range(graph.arguments))
        verify_program(program, targets)
        if self.general:
            program = replace(program, steps=tuple(map(_last_variant, program.steps)))
        if stage == "compiled":
            run = Executable(program, functools.partial(build, store=None), open_store())
            return autograd_adapter(gm, role)(program, run) if role == "forward" else run
        run = functools.partial(run_program, program, targets=targets)
        return shared_emulator().in_use()(run) if stage == "ptx" else run


def _matching_trace(case, device, oracles):
    """The cheapest trace that agrees with eager when PyTorch runs it, if any does."""
    plain = len(case.sizes) == 1 and not case.gradients and not finds_sizes(case.text)
    for recorded in (True, False) if plain and all("data(" in line for line in case.setup) else (False,):
        with contextlib.suppress(Exception):
            if not _objection(oracles, (traced := Traced(case, device, recorded)).function):
                return traced
    return None


def check(case, stages=STAGES, device="cpu", tally=None):
    """The first Fault, or None. `tally` counts the stages that passed, and the cases that PyTorch itself gets wrong."""
    tally = collections.Counter() if tally is None else tally
    device = {"cuda": "cuda:0"}.get(device, device)
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as settings:
        settings.callback(torch.compiler.reset)
        settings.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # more only slow down the many small operations of eager and the interpreters
        try:
            oracles = [Oracle(case, sizes, "cpu") for sizes in case.sizes]  # first, as a bad index would poison a GPU
            oracles = oracles if device == "cpu" else [Oracle(case, sizes, device) for sizes in case.sizes]
            traced = _matching_trace(case, device, oracles)
        except Exception:
            traced = None
        if traced is None:
            tally["discarded"] += 1
            return None
        largest = max(x.numel() for oracle in oracles for x in oracle.expected.values())
        for stage in stages:
            if stage == "cpu" and largest > MOST_INTERPRETED and len(stages) > 1:
                continue
            traced.stage, function = stage, traced.function
            torch.set_num_threads(THREADS if stage in ("compiled", "jit") else 1)
            if stage == "jit":
                function = torch.compile(case.function(device), backend=backend, dynamic=len(case.sizes) > 1)
            try:
                if objection := _objection(oracles, function):
                    return Fault(stage, objection)
            except Exception as error:
                if stage == "jit" or not isinstance(error, OverlapError | UnsupportedGraph):  # left to torch.compile
                    return Fault(stage, f"{type(error).__name__}: {str(error)[:500]}", traceback.format_exc(-4))
                tally[f"left to PyTorch ({type(error).__name__})"] += 1
            else:
                tally[stage] += 1
    return None


def _objection(oracles, function):
    for oracle in oracles:
        if objection := oracle.objection(observe(oracle.case, function, oracle.sizes, oracle.device)):
            return f"{objection} at sizes {oracle.sizes}"
    return None
