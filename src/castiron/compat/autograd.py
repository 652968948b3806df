"""AOTAutograd, which turns a Dynamo graph into functional ATen graphs and wraps what they compile to."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import aot_autograd_result, autograd_cache, runtime_wrappers
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType, SerializableAOTDispatchCompiler
from torch._guards import TracingContext
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from castiron.compat.alias_checks import check_aliasing, merges_arguments
from castiron.compat.aot_wrapper import AotWrapper, Boxed
from castiron.compat.cache_key import has_only_builtin_derivatives
from castiron.compat.tracing_workarounds import tracing_workarounds
from castiron.compat.workarounds import Workaround

# What AOTAutograd raises for a graph that eager can run but it can't trace.
REFUSALS = (RuntimeError, AssertionError, NotImplementedError, ZeroDivisionError, GuardOnDataDependentSymNode)
# Tells Dynamo that these dimensions of a result vary, so that the graph after a break is dynamic from the start.
mark_varying: Callable[[torch.Tensor, set[int]], None] = (
    getattr(runtime_wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    or runtime_wrappers.__dict__["maybe_mark_dynamic_helper"]
)


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def current_wrapper(gm: GraphModule, role: str, arguments: int) -> AotWrapper:
    """Call this from the compiler callback for `gm`. `arguments` is the Dynamo graph's number of arguments."""
    meta = _metadata()
    inputs = [node.meta.get("desc") for node in gm.graph.find_nodes(op="placeholder")]
    outputs = list(gm.graph.output_node().meta.get("desc", ()))
    is_trivial = (
        role == "inference"
        and inputs == [PlainAOTInput(n) for n in range(arguments)]
        and outputs == [PlainAOTOutput(n) for n in range(len(meta.output_info))]
        and not (meta.num_mutated_inp_runtime_indices or meta.num_outputs_aliased or meta.num_intermediate_bases)
        and meta.grad_enabled_mutation is None
    )
    return AotWrapper(
        is_trivial,
        tuple(meta.mutated_graph_handled_indices_seen_by_autograd),
        tuple((n, info.dynamic_dims) for n, info in enumerate(meta.output_info) if info.dynamic_dims),
        bool(meta.num_mutated_inp_runtime_indices) or merges_arguments(gm),
    )


def keep_version_counters() -> None:
    """Call this from the compiler callback of a forward whose outputs autograd doesn't see as views.

    AOTAutograd would give an output that was traced as a view its own version counter, separate from the saved
    tensor's.
    """
    if Workaround.VERSION_COUNTERS.is_on:
        meta = _metadata()
        meta.unsafe_view_out_indices, meta.num_unsafe_view_outputs = [], 0


def fix_detached_views() -> None:
    """Call this from the compiler callback of a forward.

    If it returns y.t() and y.t().detach(), AOTAutograd regenerates the second from the first by replaying its views,
    and so transposes twice. With no views to replay, it uses the strides.
    """
    outputs = _metadata().output_info
    for n, info in enumerate(outputs if Workaround.DETACHED_VIEWS.is_on else ()):
        if info.output_type is OutputType.alias_of_intermediate_base_is_user_output and not info.requires_grad:
            outputs[n] = dataclasses.replace(info, view_meta_sequence=None)


def autocast_is_on() -> bool:
    return bool(torch._C._is_any_autocast_enabled())


class _Output(OutputCode):
    """A compiled graph, in the form that AOTAutograd can save."""

    _boxed_call = True
    _time_taken_ns = 0

    def __init__(self, run: Boxed) -> None:
        self.run = run
        self._boxed_call = True  # functools.wraps copies only what the instance has

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        return self.run(args)

    def __deepcopy__(self, memo: object) -> "_Output":
        return self

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: object) -> None:
        pass

    def set_triton_bundle(self, _: object) -> None:
        pass


@contextlib.contextmanager
def _making_an_entry() -> Iterator[None]:
    """Makes AOTAutograd build a cache entry without reading or writing its own cache.

    That cache's folder isn't private, it has no checksums, and its keys are too slow to compute for a warm start.
    """
    key, save = os.urandom(16).hex(), autograd_cache.AOTAutogradCache.save

    def save_others(under: str, *args: Any, **kwargs: Any) -> None:
        if under != key:  # another backend's backward, compiled on another thread
            save(under, *args, **kwargs)

    with (
        torch._functorch.config.patch(
            enable_autograd_cache=True,
            enable_remote_autograd_cache=False,
            bundled_autograd_cache=True,
            force_non_lazy_backward_lowering=True,
        ),
        patch.object(autograd_cache, "autograd_cache_key", lambda *_, **__: (key, [])),
        patch.object(autograd_cache.AOTAutogradCache, "save", staticmethod(save_others)),
    ):
        yield


def keeping_unused_random() -> contextlib.AbstractContextManager[None]:
    """Keeps FX from eliminating an unused random operator, which must still advance the generator."""
    patched: contextlib.AbstractContextManager[None] = torch._inductor.config.patch(fallback_random=True)
    return patched if Workaround.UNUSED_RANDOM.is_on else contextlib.nullcontext()


def _backward_without_autocast(gm: GraphModule) -> contextlib.AbstractContextManager[None]:
    """By default the backward is traced under the caller's autocast, which rounds values that the forward kept in
    float32.

    A user's own backward may count on that autocast, if `backward()` is called under it.
    """
    config: Any = torch._functorch.config
    if (
        not autocast_is_on()
        or not Workaround.BACKWARD_AUTOCAST.is_on
        or config.backward_pass_autocast != "same_as_forward"
        or not has_only_builtin_derivatives(gm)
    ):
        return contextlib.nullcontext()
    patched: contextlib.AbstractContextManager[None] = config.patch(backward_pass_autocast="off")
    return patched


def through_autograd(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: Callable[[GraphModule, Sequence[Any], str], Boxed],
    partition: Callable[..., tuple[GraphModule, GraphModule]],
    keep: bool = False,
    decompositions: dict[Any, Callable[..., Any]] | None = None,
) -> Callable[..., Any]:
    """`compile_aten` is told whether its graph is an "inference", a "forward" or a "backward".

    With `keep`, the backward is passed to `compile_aten` at once, and the result can be saved with `entry_of`.
    """

    def compiler(role: str) -> Callable[[GraphModule, Sequence[Any]], Boxed]:
        def compile_one(aten_gm: GraphModule, inputs: Sequence[Any]) -> Boxed:
            if role != "backward":
                check_aliasing(gm, aten_gm, inputs, role, _metadata())
            if role == "forward":
                # No backward of ours overwrites what was saved, and saying so allows retain_graph.
                _metadata().bw_donated_idxs = []
            return _Output(compile_aten(aten_gm, inputs, role))

        return SerializableAOTDispatchCompiler(_Output, compile_one) if keep else compile_one

    with (
        _making_an_entry() if keep else contextlib.nullcontext(),
        _backward_without_autocast(gm),
        tracing_workarounds(gm),
    ):
        wrapped: Callable[..., Any] = aot_autograd(
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            inference_compiler=compiler("inference"),
            partition_fn=partition,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )(gm, example_inputs)
    return wrapped


def entry_of(wrapped: Any) -> Any:
    """The cache entry from which `from_entry` rebuilds the wrapper, or None. It pickles if its graphs do."""
    entry = wrapped.serialize() if getattr(wrapped, "serialize", None) else None
    # Tokens order the operators that have effects, and AOTAutograd doesn't pass them to a graph from its cache.
    if entry is None or entry.runtime_metadata.tokens:
        return None
    entry.aot_joint_graph_str = entry.aot_forward_graph_str = entry.aot_backward_graph_str = None
    return entry


def from_entry(entry: Any) -> Callable[..., Any]:
    if entry.compiled_bw is not None:
        backward = entry.compiled_bw.result
        backward.run = _Untraced(backward.run)
    wrapped: Callable[..., Any] = aot_autograd_result.deserialize_bundled_cache_entry(entry)
    return wrapped


class _Untraced:
    """A backward may be run from inside a compiled function, where Dynamo would trace its Python."""

    def __init__(self, run: Boxed) -> None:
        self._run, self._untraced = run, torch.compiler.disable(lambda args: run(args))

    def __call__(self, args: list[Any]) -> Any:
        return self._untraced(args)

    def __reduce__(self) -> tuple[object, ...]:
        return _Untraced, (self._run,)
