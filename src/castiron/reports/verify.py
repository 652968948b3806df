"""Runs a function once, checking each kernel and each graph, and tracks down the first fault."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat.threads import tracing_lock
from castiron.errors import InternalError
from castiron.frontend.lower import lower_graph
from castiron.frontend.origins import origin_of
from castiron.interpret.graph import run_graph
from castiron.ir.graph import Graph, Origin
from castiron.ir.program import Launch, Program, all_steps
from castiron.jit.aten import compile_aten, lowering_targets
from castiron.jit.code import Code
from castiron.pipeline import optimise
from castiron.reports.calling import call_once, load_without_cuda_graphs
from castiron.reports.minifier import Subgraph, minify
from castiron.reports.probes import Probes, Suspect
from castiron.reports.references import References
from castiron.reports.tolerance import allowance


@dataclass(frozen=True)
class Verdict:
    """True if nothing is wrong. Otherwise the fields describe the first fault."""

    launches: int = 0  # how many were checked
    problem: str | None = None
    kernel: str | None = None  # None if no generated kernel computes the operators
    stage: str | None = None
    operators: tuple[str, ...] = ()  # each with the user's line
    reproducer: Path | None = None

    def __bool__(self) -> bool:
        return self.problem is None

    def __str__(self) -> str:
        if self and not self.launches:
            return "No fault, but no generated kernel ran. castiron.explain says what did."
        if self:
            return f"No fault: every result agrees with eager, and {self.launches} kernel launches were checked."
        lines = [f"{f'Kernel {self.kernel}' if self.kernel else 'A result'} is wrong: {self.problem}."]
        lines += [f"The fault is in {self.stage}, and shows in:", *(f"  {line}" for line in self.operators)]
        return "\n".join([*lines, f"This script reproduces it: {self.reproducer}"])


@dataclass(frozen=True)
class _Finding:
    problem: str
    references: References
    suspect: Suspect | None


class _CheckedGraph:
    """One ATen graph's code, with probes around its kernels."""

    def __init__(self, gm: GraphModule, code: Code) -> None:
        self.gm, self.code, self.probes = gm, code, Probes()
        prepare = code.prepare and self.probes.instrument(code.prepare)
        self.probed = load_without_cuda_graphs(
            replace(code, program=self.probes.instrument(code.program), prepare=prepare)
        )
        self.least = allowance(torch.float16) if code.options.tf32_matmul else 0

    def run(self, args: list[Any]) -> tuple[Sequence[Any], _Finding | None]:
        references = References(self.gm, args, self.code.program.written)
        written = [args[n] for n in references.written]
        self.probes.checked, self.probes.suspect = 0, None
        results = self.probed(args)
        suspect: Suspect | None = self.probes.suspect
        if suspect and suspect.certain:
            return results, _Finding(suspect.problem, references, suspect)
        problem = references.find_mismatch([*results, *written], self.least)
        return results, _Finding(problem, references, suspect) if problem else None

    def _interprets_wrongly(self, graph: Graph, references: References) -> bool:
        def run(args: list[Any]) -> Any:
            args[:] = (x.cpu() if isinstance(x, torch.Tensor) and x.is_cuda else x for x in args)
            boundary = self.code.boundary
            return boundary.call(partial(run_graph, graph), list(args)) if boundary else run_graph(graph, args)

        try:
            return references.find_mismatch(references.again(run), self.least) is not None
        except InternalError:
            return True

    def stage_at_fault(self, finding: _Finding) -> str:
        """The first stage whose IR gives a wrong result when interpreted, or the following stage if none does."""
        if finding.suspect:
            snapshot = finding.suspect.snapshot
            try:
                wrong = snapshot.judge(snapshot.interpreted(self.code.targets)) is not None
            except InternalError:
                wrong = True
            return "kernel generation" if wrong else "code generation"
        with tracing_lock():
            graph = lower_graph(self.gm, [], self.code.options, lowering_targets(self.gm))
        if self._interprets_wrongly(graph, finding.references):
            return "lowering"
        if self._interprets_wrongly(optimise(graph, self.code.options, self.code.targets), finding.references):
            return "graph optimisation"
        return "memory planning"


def _kernel_for(program: Program, origins: Sequence[Origin]) -> str | None:
    launches = [step for step in all_steps(program) if isinstance(step, Launch)]
    return next(
        (x.variants[0].kernel.name for origin in reversed(origins) for x in launches if origin in x.origins), None
    )


def _investigate(checked_graph: _CheckedGraph, finding: _Finding, settings: Mapping[str, Any]) -> Verdict:
    smallest = checked_graph, finding

    def fails(part: Subgraph) -> bool:
        nonlocal smallest
        try:
            smaller = _CheckedGraph(part.gm, compile_aten(part.gm, [], checked_graph.code.options))
            _, found = smaller.run(References(part.gm, part.args, smaller.code.program.written).arguments())
        except Exception:  # not every cut makes a graph that can run
            return False
        smallest = (smaller, found) if found else smallest
        return found is not None

    part = minify(checked_graph.gm, finding.references.values(), fails)
    origins = list(dict.fromkeys(map(origin_of, part.operators)))
    suspect = finding.suspect
    kernel = (
        suspect.snapshot.launches[0].variants[0].kernel.name
        if suspect
        else _kernel_for(checked_graph.code.program, origins)
    )
    stage = smallest[0].stage_at_fault(smallest[1])
    return Verdict(0, smallest[1].problem, kernel, stage, tuple(map(str, origins)), part.save(settings))


def verify(
    fn: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **compile_settings: Any,
) -> Verdict:
    """Compile `fn` with these arguments of torch.compile, call it once, and check what it computes."""
    verdict, launches = Verdict(), 0

    def watch(role: str, gm: GraphModule, code: Code | None, run: Any) -> Any:
        if code is None:  # PyTorch runs this graph
            return run
        checked_graph = _CheckedGraph(gm, code)

        def examined(args: list[Any]) -> Sequence[Any]:
            nonlocal verdict, launches
            if not verdict:
                return run(args)
            with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
                results, finding = checked_graph.run(args)
                launches += checked_graph.probes.checked
                verdict = _investigate(checked_graph, finding, compile_settings) if finding else verdict
            return results

        return examined

    call_once(fn, args, kwargs or {}, backward, compile_settings, watch)
    return replace(verdict, launches=launches)
