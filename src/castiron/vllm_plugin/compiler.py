"""Compiles the pieces into which vLLM cuts a model. vLLM captures the CUDA graphs itself."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import vllm.envs
from torch.fx import GraphModule
from vllm.compilation.compiler_interface import CompilerInterface

from castiron.cache.source import own_source
from castiron.cache.store import open_store
from castiron.compat import subgraphs
from castiron.errors import SetupError
from castiron.jit.calling import Compiled
from castiron.jit.compile import with_torch_settings
from castiron.jit.graph_cache import CacheEntry
from castiron.jit.machine import check_tools
from castiron.jit.torch_version import check_torch
from castiron.options import parse_options
from castiron.runtime.native import start_build


class CastironCompiler(CompilerInterface):
    """A piece is kept in castiron's cache, and vLLM's cache holds the handle by which it is found there."""

    name = "castiron"

    def __init__(self) -> None:
        check_torch()
        if vllm.envs.VLLM_USE_MEGA_AOT_ARTIFACT:
            raise SetupError("vLLM's mega artifact can only hold Inductor's code. Set VLLM_USE_MEGA_AOT_ARTIFACT=0.")
        self._store, self._model, self._saves = open_store(), "", False
        self._ready: dict[str, Callable[..., Any]] = {}  # equal pieces, and a piece's ranges, share one
        self._options = with_torch_settings(parse_options())
        start_build(self._store)

    def initialize_cache(self, cache_dir: str, disable_cache: bool = False, prefix: str = "") -> None:
        self._model, self._saves = cache_dir, not disable_cache  # the folder's name is a hash of all that vLLM knows

    def compute_hash(self, vllm_config: Any) -> str:
        return _digest(own_source(), torch.__version__, self._options)

    def compile(
        self,
        graph: GraphModule,
        example_inputs: list[Any],
        compiler_config: dict[str, Any],
        compile_range: Any,
        key: str | None = None,
    ) -> tuple[Callable[..., Any], tuple[str, str] | None]:
        mode = "max-autotune-no-cudagraphs" if compile_range.is_single_size() else "default"
        name = _digest(self._model, mode, subgraphs.fingerprint(graph, example_inputs))
        cache_entry = self._place(name, graph) if self._saves and subgraphs.outlives_the_process(graph) else None
        if name not in self._ready:
            from castiron.jit.cold_start import ColdCompile  # a warm start imports none of the compiler

            check_tools({str(value.device) for value in example_inputs if isinstance(value, torch.Tensor)})
            copy, options = subgraphs.returning_a_tuple(graph), replace(self._options, mode=mode)
            with subgraphs.tracing_of(example_inputs):
                compiled, wrapped = ColdCompile(
                    copy, example_inputs, options, self._store, None, cache_entry, None
                ).run()
            self._ready[name] = _function(graph, compiled, wrapped)
        return self._ready[name], (self.name, name) if cache_entry else None

    def load(
        self, handle: Sequence[str], graph: GraphModule, example_inputs: list[Any], graph_index: int, compile_range: Any
    ) -> Callable[..., Any]:
        name = handle[1]
        if name not in self._ready:
            cache_entry = self._place(name, graph)
            if cache_entry and (compiled := cache_entry.load(example_inputs)):
                self._ready[name] = _function(graph, compiled)
            else:  # castiron's cache was cleared
                self._ready[name] = self.compile(graph, example_inputs, {}, compile_range)[0]
        return self._ready[name]

    def _place(self, name: str, graph: GraphModule) -> CacheEntry | None:
        parts = {"graph": repr(name), "castiron": self.compute_hash(None)}
        return None if self._store is None else CacheEntry(self._store, parts, graph)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _function(graph: GraphModule, compiled: Compiled, wrapped: Callable[..., Any] | None = None) -> Callable[..., Any]:
    # vLLM records no gradients, and its tensors share memory on every call as they did when they were traced.
    compiled = replace(compiled, direct=compiled.wrapper.is_trivial, aliasing=None)
    if subgraphs.returns_a_tuple(graph):
        return compiled.function(graph, wrapped)
    run = compiled.function(lambda *args: (graph(*args),), wrapped)
    return lambda *args: run(*args)[0]
