"""The backend's entry point: checks a Dynamo graph, looks it up in the cache, and compiles it on a miss."""

import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.cache.store import open_store
from castiron.compat import dynamo, streams
from castiron.compat.gradients import has_no_memory
from castiron.compat.overrides import replaced_kernels
from castiron.errors import FallbackError
from castiron.jit.aot_compile import AotCallable
from castiron.jit.calling import Watcher
from castiron.jit.graph_cache import cache_entry_for
from castiron.jit.machine import check_tools
from castiron.options import Options
from castiron.runtime.native import start_build
from castiron.targets.cpu.fenv import ieee_arithmetic


def with_torch_settings(options: Options) -> Options:
    """Copies PyTorch's global settings into the options. All of its TF32 switches end up in `fp32_precision`."""
    return replace(
        options,
        deterministic=torch.are_deterministic_algorithms_enabled(),
        tf32_matmul=torch.backends.cuda.matmul.fp32_precision == "tf32",
        tf32_convolution=_convolves_in_tf32(),
        replaced=replaced_kernels(),
    )


def _convolves_in_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return bool((cudnn.conv if cudnn.enabled else torch.backends.cuda.matmul).fp32_precision == "tf32")


def _unsupported_reason(gm: GraphModule, example_inputs: Sequence[Any]) -> str | None:
    if not dynamo.compiling_ahead_of_time() and dynamo.in_forward_mode():
        return "castiron's kernels would drop the tangents of forward-mode AD."
    if streams.uses_streams(gm):
        return "The graph switches or waits for streams, and castiron queues all of its work on the current one."
    if any(map(has_no_memory, example_inputs)):
        return "An argument is a zero or batched gradient, which has no memory for castiron's kernels to read."
    if dynamo.uses_mkldnn_layout(gm, example_inputs):
        return "castiron has no kernels for tensors in oneDNN's layout."
    if dynamo.makes_quantized_tensors(gm):
        return "castiron has no kernels for quantized tensors."
    return None


@ieee_arithmetic()
def compile_captured(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Options,
    watch: Watcher | None = None,
    spent: dict[str, float] | None = None,
) -> Callable[..., Any]:
    """Each stage's seconds are added to `spent`. A backward's are added when it first runs."""
    check_tools({str(value.device) for value in example_inputs if isinstance(value, torch.Tensor)})
    options, store = with_torch_settings(options), open_store()
    if reason := _unsupported_reason(gm, example_inputs):
        if options.strict or dynamo.compiling_ahead_of_time():
            raise FallbackError(reason)
        warnings.warn(f"{reason} PyTorch runs this graph.", RuntimeWarning, stacklevel=1)
        return streams.run_with_streams(gm) if streams.uses_streams(gm) else gm.forward
    start_build(store)
    dynamo.guard_offsets(gm)
    if options.cuda_graphs and any("conv" in dynamo.name_of(node) for node in dynamo.all_calls(gm)):
        dynamo.guard_setting(_convolves_in_tf32)  # a CUDA graph keeps the kernel that cuDNN chose
    if watch is None and (folder := os.environ.get("CASTIRON_DUMP")):
        from castiron.jit.dump import dumping

        watch, options = dumping(folder), replace(options, dump=True)
    cache_entry = None if watch else cache_entry_for(gm, example_inputs, options, store)
    wrapped, compiled = None, cache_entry.load(example_inputs) if cache_entry else None
    if compiled is None:
        from castiron.jit.cold_start import ColdCompile, Untraceable  # a warm start imports none of the compiler

        try:
            compiled, wrapped = ColdCompile(gm, example_inputs, options, store, watch, cache_entry, spent).run()
        except Untraceable as reason:
            if options.strict or watch or dynamo.compiling_ahead_of_time():
                raise
            warnings.warn(f"{reason} PyTorch runs this graph.", RuntimeWarning, stacklevel=1)
            return gm.forward
    function = compiled.function(gm, wrapped)
    return AotCallable(compiled, function) if dynamo.compiling_ahead_of_time() else function
