"""Compiles a Dynamo graph after a cache miss: traces it with AOTAutograd, and compiles each ATen graph."""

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
from castiron.compat.aot_wrapper import AotWrapper, Boxed
from castiron.compat.garbage import collecting_rarely
from castiron.compat.output_aliases import alias_groups
from castiron.compat.threads import tracing_lock
from castiron.compat.weights import weight_arguments
from castiron.errors import CastironError
from castiron.frontend.fused_layers import LAYERS
from castiron.frontend.lower import UnsupportedGraph
from castiron.frontend.lowerings.collectives import overlap_collectives
from castiron.frontend.randomness import functionalize_random
from castiron.frontend.stride_corrections import stride_corrections
from castiron.ir.operators import Host
from castiron.ir.program import Invoke, Launch, all_steps
from castiron.jit.aten import compile_aten, lowering_targets
from castiron.jit.attention import plan_attention
from castiron.jit.attention_tracing import deferring_attention
from castiron.jit.autograd import autograd_adapter
from castiron.jit.calling import Compiled, Watcher, aliasing
from castiron.jit.code import Code, Runner
from castiron.jit.compile_sizes import compile_for_sizes
from castiron.jit.double_backward import has_second_derivative
from castiron.jit.failure import explaining_failures
from castiron.jit.graph_cache import CacheEntry
from castiron.jit.joint_loss import gradients_in_forward
from castiron.jit.machine import target_for
from castiron.jit.partition import partition
from castiron.jit.progress import progress
from castiron.jit.saved_layouts import SavedLayouts
from castiron.options import Options
from castiron.serving.training import Training, training_roles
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
    """Restores the default dtype that the graph was traced under, since its backward is lowered later."""
    if (current := torch.get_default_dtype()) is dtype:  # the setting is process-wide, so avoid writing it
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(current)


class ColdCompile:
    """The state of one Dynamo graph's compile. AOTAutograd calls back with an inference graph, or a forward and a
    backward.
    """

    def __init__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        options: Options,
        store: Store | None,
        watch: Watcher | None,
        cache_entry: CacheEntry | None,
        spent: dict[str, float] | None,
    ) -> None:
        self.gm, self.inputs, self.options, self.store = gm, example_inputs, options, store
        self.watch, self.cache_entry, self.spent = watch, cache_entry, spent
        self.set_stage: Callable[[str], None]
        self.first: tuple[Runner, AotWrapper]
        self.saved_layouts: SavedLayouts
        self.has_backward = False
        self.is_nonlinear = False
        self.training: dict[str, Training] = {}  # by role
        self.default_dtype = torch.get_default_dtype()
        self.save: Callable[[], None] = lambda: None

    @ieee_arithmetic()
    @collecting_rarely()
    def run(self) -> tuple[Compiled, Callable[..., Any]]:
        keep = self.cache_entry is not None or dynamo.compiling_ahead_of_time()
        related = alias_groups(self.gm)
        with (
            tracing_lock(),
            _naming_refusals(),
            argument_views.defer_argument_views(self.gm, self.inputs) as views,
            progress(_TRACING, self.spent) as self.set_stage,
            deferring_attention(self.options, target_for),
            autograd.keeping_unused_random() if self.options.eager_random else contextlib.nullcontext(),
        ):
            table = stride_corrections() | LAYERS
            wrapped = autograd.through_autograd(self.gm, self.inputs, self._runner, self._partition, keep, table)
        first, wrapper = self.first
        direct = wrapper.is_trivial and self._needs_no_modes(first.code)
        shared = aliasing(self.inputs) if wrapper.assumes_aliasing else None
        entry = None if direct else autograd.entry_of(wrapped)
        inner = tuple(n for n, x in enumerate(self.inputs) if self.is_nonlinear and _may_have_history(x))
        compiled = Compiled(first, wrapper, direct, shared, related, views, inner, entry)
        if self.cache_entry and (direct or compiled.entry):
            self.save = partial(self.cache_entry.save, compiled, dynamo.assumptions(self.inputs))
            if not self.has_backward:
                self.save()
        self.inputs = ()  # or a backward that isn't compiled yet would keep the inputs alive
        return compiled, wrapped

    def _needs_no_modes(self, code: Code | None) -> bool:
        """Whether the graph can run without AOTAutograd's wrapper, which turns autograd and autocast off."""
        tensors = [value for value in self.inputs if not isinstance(value, int | torch.SymInt)]
        if code is None or any(type(value) not in (torch.Tensor, torch.nn.Parameter) for value in tensors):
            return False
        records = torch.is_grad_enabled() and any(value.requires_grad for value in tensors)
        return not (code.calls_pytorch and (records or autograd.autocast_is_on()))

    def _partition(self, joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        with explaining_failures(joint, "joint", self.options):
            self.is_nonlinear = has_second_derivative(joint, kwargs["num_fwd_outputs"])
            self.training = training_roles(kwargs["num_fwd_outputs"])
            if not self.options.eager_random:
                functionalize_random(joint)
            plan_attention(joint, self.options, target_for, kwargs["num_fwd_outputs"])
            self.set_stage("choosing what the backward recomputes")
            gradients_in_forward(joint, lowering_targets(joint))
            forward, backward = partition(joint, *args, **kwargs)
            self.saved_layouts = SavedLayouts(backward, kwargs["num_fwd_outputs"])
            self.set_stage(_TRACING)
            return forward, backward

    def _runner(self, gm: GraphModule, inputs: Sequence[Any], role: str) -> Runner:
        if role == "backward":
            self.has_backward = True
            return Runner(partial(self._backward, gm, inputs), lambda: self.save())
        runner = Runner(partial(self._make, gm, inputs, role, self.set_stage)).ready()
        self.set_stage(_TRACING)
        if role == "forward":
            autograd.fix_detached_views()
            if runner.code and not runner.code.boundary:  # which returns real views
                autograd.keep_version_counters()
        self.first = runner, autograd.current_wrapper(gm, role, len(self.inputs))
        return runner

    @ieee_arithmetic()
    @collecting_rarely()
    def _backward(self, gm: GraphModule, inputs: Sequence[Any]) -> tuple[Code | None, Boxed]:
        with progress("lowering", self.spent) as set_stage, _with_default_dtype(self.default_dtype):
            return self._make(gm, inputs, "backward", set_stage)

    def _make(
        self, gm: GraphModule, inputs: Sequence[Any], role: str, set_stage: Callable[[str], None]
    ) -> tuple[Code | None, Boxed]:
        start = time.perf_counter()
        try:
            with explaining_failures(gm, role, self.options):
                set_stage("lowering")
                if role == "inference" and not self.options.eager_random:
                    functionalize_random(gm)
                if role == "inference":
                    plan_attention(gm, self.options, target_for)
                overlap_collectives(gm)
                frozen = self.options.freeze and role == "inference"
                weights = weight_arguments(self.gm, self.inputs, gm) if frozen else frozenset()
                saved = self.saved_layouts if role == "forward" else None
                compile_one = partial(compile_aten, gm, inputs, weights=weights, set_stage=set_stage)
                compile_one = partial(compile_one, is_backward=role == "backward", saved=saved)
                code = compile_for_sizes(gm, self.options, compile_one, set_stage)
                if saved:
                    saved.adopt(gm, code.program)
                adapter = autograd_adapter(gm, role, self.is_nonlinear)
                code = replace(code, autograd_adapter=adapter, training=self.training.get(role))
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
