"""Compiles a model's entry points for one architecture, into runtime tables and kernel sources or binaries."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from castiron.exporting import cublaslt
from castiron.exporting.capture import Entry
from castiron.exporting.fallbacks import refuse
from castiron.exporting.machines import Arch
from castiron.exporting.weights import Weights
from castiron.ir.kernel import Kernel
from castiron.ir.operators import Region
from castiron.ir.program import NOTHING, Failure, Invoke, Launch, Program, Require, Step, all_steps
from castiron.options import Options
from castiron.pipeline import compile_frozen, compile_graph
from castiron.plan.checks import Policy
from castiron.plan.variant_fallback import build_with_fallback
from castiron.runtime.encode import Tables, encode
from castiron.targets.binary import Binary, Store


@dataclass(frozen=True)
class Routine:
    """An entry's program, or one that prepares weights for it. Prepared tensors are numbered within their build."""

    tables: Tables
    sources: tuple[int, ...]  # as in Entry
    matmuls: tuple[tuple[int, ...], ...]  # a ci_matmul for each of its calls
    takes: range = range(0)  # as further arguments
    gives: range = range(0)


@dataclass
class Build:
    arch: Arch
    routines: list[Routine] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    prepared: int = 0
    codes: list[Binary] = field(default_factory=list)  # distinct kernels; on a CPU, each is source with no image
    kernels: list[int] = field(default_factory=list)  # the code of each routine's kernels in turn

    @property
    def uses_cublaslt(self) -> bool:
        return any(routine.matmuls for routine in self.routines)


def _checked(program: Program, entry: Entry, arch: Arch, options: Options) -> Program:
    """Prepends the checks of input sizes, so that a rejected call reads and writes nothing."""
    bindings, found = entry.conditions.bindings, entry.conditions.found.items()
    checks: list[Step] = [Require(x, Failure("value", f"the inputs must satisfy {words}")) for words, x in found]
    if entry.guards:  # a branch that is always taken is how one program calls another
        bodies = compile_graph(entry.guards, options, {"cpu": arch.target}), NOTHING
        checks.append(Invoke(Region("branch", bodies), (), (1, *(binding.symbol for binding in bindings)), ()))
    return replace(program, bindings=(*program.bindings, *bindings), steps=(*checks, *program.steps))


def _calls(program: Program | None) -> list[Invoke]:
    steps = all_steps(program) if program else ()
    return [step for step in steps if isinstance(step, Invoke) and not isinstance(step.operator, Region)]


def _compile(
    entry: Entry, weights: Weights, arch: Arch, options: Options, checks: Policy | None
) -> tuple[Program | None, Program]:
    frozen = {n for n, source in enumerate(entry.sources) if source >= 0 and not weights.all[source].is_state}
    programs = compile_frozen(entry.graph, frozen, options, {"cpu": arch.target}, checks=checks)
    others = [step for program in programs for step in _calls(program) if not cublaslt.is_supported(step)]
    if others and options.libraries:
        place = others[0].origin or others[0].operator.name
        warnings.warn(f"cuBLASLt can't compute {place}, so {entry.signature.name} uses none of it.", stacklevel=1)
        return _compile(entry, weights, arch, replace(options, libraries=False), checks)
    refuse([(step.operator.name, step.origin) for step in others])
    return programs


def make_build(
    entries: Sequence[Entry], weights: Weights, arch: Arch, options: Options, store: Store | None, runs_ahead: bool
) -> Build:
    """With `options.libraries`, plain matmuls may go to cuBLASLt.

    A host that `runs_ahead` takes the results before the GPU has finished, so it waits only for the checks.
    """
    build, preparing = Build(arch), []
    binaries: dict[Kernel, Binary] = {}

    def generate(program: Program) -> Program:
        launches = (step for step in all_steps(program) if isinstance(step, Launch))
        new = list(dict.fromkeys(x.kernel for step in launches for x in step.variants if x.kernel not in binaries))
        binaries.update(zip(new, arch.backend.export_kernels(new, store), strict=True))
        return program

    def routine(program: Program, entry: Entry, **prepared: range) -> Routine:
        matmuls = tuple(cublaslt.matmul_types(step, options) for step in _calls(program))
        tables = encode(
            build_with_fallback(program, generate), build.failures, not arch.backend.is_host, marks=runs_ahead
        )
        return Routine(tables, entry.sources, matmuls, **prepared)

    for entry in entries:
        prepare, program = _compile(entry, weights, arch, options, Policy(early=True) if runs_ahead else None)
        prepared = range(build.prepared, build.prepared + (len(prepare.returns) if prepare else 0))
        build.prepared = prepared.stop
        build.routines.append(routine(_checked(program, entry, arch, options), entry, takes=prepared))
        if prepare:
            preparing.append(routine(prepare, entry, gives=prepared))
    build.routines += preparing

    numbers: dict[str, int] = {}
    for binary in (binaries[kernel] for each in build.routines for kernel, _ in each.tables.kernels):
        if binary.source not in numbers:
            numbers[binary.source] = len(build.codes)
            build.codes.append(binary if binary.image else _named(binary, f"{identifier(arch)}_{len(build.codes)}"))
        build.kernels.append(numbers[binary.source])
    return build


def identifier(arch: Arch) -> str:
    return arch.name.replace("-", "_").replace("+", "_")


def _named(binary: Binary, tag: str) -> Binary:
    symbol = f"ci_{tag}_{binary.symbol}"
    return Binary(binary.source.replace(f"void {binary.symbol}(", f"void {symbol}(", 1), b"", symbol)


def describe_failure(failure: Failure) -> str:
    """The failure's message, with the base name of the user's file in place of its full path."""
    origin = failure.origin and replace(failure.origin, file=os.path.basename(failure.origin.file))
    return str(replace(failure, origin=origin))
