"""The function that Dynamo calls on each run: a minimal Python wrapper around the compiled graphs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from castiron.compat.aot_wrapper import AotWrapper, Boxed, base_layout
from castiron.compat.argument_views import Views
from castiron.compat.output_aliases import AliasGroup
from castiron.compat.tensors import storage_address
from castiron.errors import FallbackError
from castiron.jit.code import Code, Runner
from castiron.jit.gradients import link_non_leaf_inputs
from castiron.jit.output_aliases import with_output_aliases
from castiron.runtime.executable import OverlapError

# A hook for reports and dumps. It gets a graph's role, the graph, its code (None if PyTorch runs it) and its callable,
# and returns the callable to use instead.
Watcher = Callable[[str, torch.fx.GraphModule, Code | None, Boxed], Boxed]
Aliasing = list[tuple[int, int, object]]
_SHARED = (
    "A tensor that the compiled graph writes shares memory with another argument, in a way that it wasn't compiled for"
)


def aliasing(args: Sequence[Any]) -> Aliasing:
    """For each argument that shares storage with another: its index, the first one's index, and its offset there."""
    tensors = [(n, arg) for n, arg in enumerate(args) if type(arg) in (torch.Tensor, torch.nn.Parameter)]
    dense = [(n, arg) for n, arg in tensors if arg.layout is torch.strided and not arg.is_meta and arg.numel()]
    groups: list[list[tuple[int, object]]] = []
    origin = end = 0
    for start, n, arg in sorted((storage_address(arg), n, arg) for n, arg in dense):
        if size := arg.untyped_storage().nbytes():
            if start >= end:
                groups.append([])
                origin = start
            groups[-1].append((n, (start + arg.storage_offset() * arg.itemsize - origin, size, base_layout(arg))))
            end = max(end, start + size)
    return sorted((n, min(group)[0], place) for group in groups if len(group) > 1 for n, place in group)


@dataclass(frozen=True)
class Compiled:
    """A Dynamo graph, compiled. It can be pickled, if it is `direct` or has an `entry`."""

    first: Runner  # the forward or the inference graph
    wrapper: AotWrapper
    direct: bool  # whether AOTAutograd's wrappers can be left out
    aliasing: Aliasing | None  # of the traced arguments, if every call must alias in the same way
    alias_groups: tuple[AliasGroup, ...]
    views: Views | None
    inner: tuple[int, ...]  # see `link_non_leaf_inputs`
    entry: Any = None

    def function(
        self, eager: Callable[..., Any] | None, wrapped: Callable[..., Any] | None = None
    ) -> Callable[..., Any]:
        """`eager` runs the graph in PyTorch, if arguments alias unexpectedly. `wrapped` is AOTAutograd's wrapper."""
        code = self.first.ready().code
        call = _direct(self.first.run, self.wrapper) if self.direct else wrapped or _wrapped(self.entry)
        call = link_non_leaf_inputs(self.inner, call)
        call = with_output_aliases(self.alias_groups, call) if code else call
        call = self.views.after(call) if self.views else call
        if code is None or (self.aliasing is None and not code.program.written):
            return call
        expected = self.aliasing

        def checked(*args: Any) -> Any:
            try:
                if expected is None or aliasing(args) == expected:
                    return call(*args)
            except OverlapError:
                pass
            if eager is None or code.options.strict:
                raise FallbackError(f"{_SHARED}. Pass a copy of one of them.")
            warnings.warn(f"{_SHARED}. castiron leaves such calls to PyTorch.", RuntimeWarning, stacklevel=1)
            return eager(*args)

        return checked


def _wrapped(entry: Any) -> Callable[..., Any]:
    from castiron.compat.autograd import from_entry

    return from_entry(entry)


def _direct(run: Callable[[list[Any]], Any], wrapper: AotWrapper) -> Callable[..., Any]:
    written, varying = wrapper.written, wrapper.varying
    increment_version = torch.autograd.graph.increment_version

    if varying:
        from castiron.compat.autograd import mark_varying

    def plain(*args: Any) -> Any:
        return run([*args])

    def noting(*args: Any) -> Any:
        if written:
            increment_version([args[n] for n in written])
        results = run([*args])
        for n, dims in varying:
            mark_varying(results[n], dims)
        return results

    return noting if written or varying else plain
