"""Compiles a Dynamo graph that the cache doesn't have."""

import contextlib
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.compat import argument_views, autograd, dynamo
from castiron.compat.relatives import families
from castiron.compat.threads import tracing_alone
from castiron.compat.weights import weight_arguments
from castiron.compat.wrapping import Boxed, Wrapping
from castiron.errors import CastironError
from castiron.frontend.layers import LAYERS
from castiron.frontend.lower import UnsupportedGraph
from castiron.frontend.lowerings.collectives import overlap_collectives
from castiron.frontend.randomness import draw_from_seeds
from castiron.frontend.true_strides import stride_corrections
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, all_steps
from castiron.jit.aten import compile_aten
from castiron.jit.autograd import around
from castiron.jit.calling import Compiled, Watcher, sharing
from castiron.jit.code import Code, Runner
from castiron.jit.curvature import is_curved
from castiron.jit.failure import explaining_failures
from castiron.jit.partition import partition
from castiron.jit.progress import progress
from castiron.jit.serving import compile_for_sizes
from castiron.jit.warm import Place
from castiron.options import Options
from castiron.targets.binary import Store
from castiron.targets.cpu.fenv import ieee_arithmetic

log = logging.getLogger("castiron.compile")
_TRACING = "tracing with AOTAutograd"


class Untraceable(CastironError):
    """AOTAutograd can't turn the graph into a functional one."""


@contextlib.contextmanager
def _naming_refusals() -> Iterator[None]:
    try:
        yield
    except autograd.REFUSALS as error:
        if type(error) not in autograd.REFUSALS:  # others are castiron's own, or tell Dynamo what to do next
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise Untraceable(f"AOTAutograd, which castiron traces with, fails: {cause}.") from error


@contextlib.contextmanager
def _with_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """A graph's Python floats mean what they did when it was traced, although its backward is lowered later."""
    if (current := torch.get_default_dtype()) is dtype:  # the setting is every thread's, so it is left alone
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(current)


class Compile:
    """One Dynamo graph on its way through AOTAutograd, which calls back with one ATen graph or with two."""

    def __init__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        options: Options,
        store: Store | None,
        watch: Watcher | None,
        place: Place | None,
        spent: dict[str, float] | None,
    ) -> None:
        self.gm, self.inputs, self.options, self.store = gm, example_inputs, options, store
        self.watch, self.place, self.spent = watch, place, spent
        self.say: Callable[[str], None]
        self.first: tuple[Runner, Wrapping]
        self.has_backward = False
        self.curved = False
        self.default_dtype = torch.get_default_dtype()
        self.save: Callable[[], None] = lambda: None

    @ieee_arithmetic()
    def run(self) -> tuple[Compiled, Callable[..., Any]]:
        keep = self.place is not None or dynamo.compiling_ahead_of_time()
        related = families(self.gm)
        with (
            tracing_alone(),
            _naming_refusals(),
            argument_views.set_aside(self.gm, self.inputs) as views,
            progress(_TRACING, self.spent) as self.say,
            autograd.keeping_unused_random() if self.options.eager_random else contextlib.nullcontext(),
        ):
            table = stride_corrections() | LAYERS
            wrapped = autograd.through_autograd(self.gm, self.inputs, self._runner, self._partition, keep, table)
        first, wrapping = self.first
        direct = wrapping.only_this and self._needs_no_modes(first.code)
        shared = sharing(self.inputs) if wrapping.assumes_sharing else None
        entry = None if direct else autograd.entry_of(wrapped)
        inner = tuple(n for n, x in enumerate(self.inputs) if self.curved and _may_have_history(x))
        compiled = Compiled(first, wrapping, direct, shared, related, views, inner, entry)
        if self.place and (direct or compiled.entry):
            self.save = partial(self.place.save, compiled, dynamo.assumptions(self.inputs))
            if not self.has_backward:
                self.save()
        self.inputs = ()  # a backward that is yet to be compiled holds on to all of this
        return compiled, wrapped

    def _needs_no_modes(self, code: Code | None) -> bool:
        """Whether the graph can run without turning autograd and autocast off, on arguments just as they come."""
        tensors = [value for value in self.inputs if not isinstance(value, int | torch.SymInt)]
        if code is None or any(type(value) not in (torch.Tensor, torch.nn.Parameter) for value in tensors):
            return False
        records = torch.is_grad_enabled() and any(value.requires_grad for value in tensors)
        return not (code.calls_pytorch and (records or autograd.autocast_is_on()))

    def _partition(self, joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        with explaining_failures(joint, "joint", self.options):
            self.curved = is_curved(joint, kwargs["num_fwd_outputs"])
            if not self.options.eager_random:
                draw_from_seeds(joint)
            self.say("choosing what the backward recomputes")
            halves = partition(joint, *args, **kwargs)
            self.say(_TRACING)
            return halves

    def _runner(self, gm: GraphModule, inputs: Sequence[Any], role: str) -> Runner:
        if role == "backward":
            self.has_backward = True
            return Runner(partial(self._backward, gm, inputs), lambda: self.save())
        runner = Runner(partial(self._make, gm, inputs, role, self.say)).ready()
        self.say(_TRACING)
        if role == "forward":
            autograd.mend_detached_views()
            if runner.code and not runner.code.border:  # which returns real views
                autograd.keep_counts_of_writes()
        self.first = runner, autograd.current_wrapping(gm, role, len(self.inputs))
        return runner

    @ieee_arithmetic()
    def _backward(self, gm: GraphModule, inputs: Sequence[Any]) -> tuple[Code | None, Boxed]:
        with progress("lowering", self.spent) as say, _with_default_dtype(self.default_dtype):
            return self._make(gm, inputs, "backward", say)

    def _make(
        self, gm: GraphModule, inputs: Sequence[Any], role: str, say: Callable[[str], None]
    ) -> tuple[Code | None, Boxed]:
        start = time.perf_counter()
        try:
            with explaining_failures(gm, role, self.options):
                say("lowering")
                if role == "inference" and not self.options.eager_random:
                    draw_from_seeds(gm)
                overlap_collectives(gm)
                frozen = self.options.freeze and role == "inference"
                weights = weight_arguments(self.gm, self.inputs, gm) if frozen else frozenset()
                compile_one = partial(
                    compile_aten, gm, inputs, weights=weights, say=say, is_backward=role == "backward"
                )
                code = compile_for_sizes(gm, self.options, compile_one, say)
                code = replace(code, around=around(gm, role, self.curved))
                run = code.load_all(self.store, self.watch and partial(self.watch, role, gm))
            _log(role, gm, code, time.perf_counter() - start)
            return code, run
        except UnsupportedGraph as reason:
            if self.options.strict:
                raise
            warnings.warn(f"{reason}. PyTorch runs this graph.", RuntimeWarning, stacklevel=1)
            gm.recompile()
            run = partial(_in_pytorch, gm)
            return None, self.watch(role, gm, None, run) if self.watch else run


def _may_have_history(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and not isinstance(value, torch.nn.Parameter)


def _in_pytorch(gm: GraphModule, args: list[Any]) -> Any:
    return gm(*args)


def _log(role: str, gm: GraphModule, code: Code, seconds: float) -> None:
    steps = list(all_steps(code.program))
    counts = len(gm.graph.nodes), len(code.binaries), sum(isinstance(step, Launch) for step in steps)
    log.info("%s graph: %d nodes, %d kernels, %d launches, in %.2f s", role, *counts, seconds)
    for step in steps:
        if isinstance(step, Invoke) and isinstance(step.operator, Host) and step.operator.kind == "fallback":
            log.info("fallback: %s", step.origin or step.operator.name)
