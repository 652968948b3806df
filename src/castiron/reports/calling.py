"""Compiles a user's function afresh and calls it once, leaving nothing behind on it."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from castiron.cache.store import open_store
from castiron.compat.diagnostics import Notes, on_trial
from castiron.compat.dynamo import tensors_in, uncompiled, unlimited_recompiles
from castiron.compat.wrapping import Boxed
from castiron.jit.calling import Watcher
from castiron.jit.code import Code
from castiron.jit.compile import compile_captured
from castiron.options import parse_options


def call_once(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backward: bool,
    settings: Mapping[str, Any],
    watch: Watcher,
    spent: dict[str, float] | None = None,
) -> Notes:
    """`settings` are arguments of torch.compile. Each graph runs as `watch` says, and no tensor's `grad` changes."""
    if not callable(fn):
        raise TypeError(f"castiron needs a function or a module first, then its arguments, not a {type(fn).__name__}.")
    if unknown := sorted(settings.keys() - inspect.signature(torch.compile).parameters.keys()):
        raise TypeError(f"torch.compile has no setting {unknown[0]!r}. The function's keywords go in kwargs={{...}}.")
    fn = uncompiled(fn)  # or else, at a graph break, its own backend would take over unseen
    settings = {"dynamic": False, **settings}  # or else the shapes of earlier calls would change the answer
    if settings.pop("backend", "castiron") != "castiron":
        raise ValueError("castiron can only look into what it compiles itself: leave `backend` out.")
    options = parse_options(settings.pop("mode", None), settings.pop("options", None))

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    def backend(gm: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        return compile_captured(gm, inputs, options, watch, spent)

    # Dynamo keeps what it compiles with the code object, so this one is a copy.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    starts = [get_gradient_edge(x) for x in tensors_in((args, dict(kwargs))) if backward and x.grad_fn]
    with unlimited_recompiles(), on_trial() as notes:
        result = torch.compile(fresh, backend=backend, **settings)(*args, **kwargs)
    if backward:
        _differentiate([tensor for tensor in tensors_in(result) if tensor.requires_grad], starts)
    return notes


def load_plainly(code: Code) -> Boxed:
    """Without CUDA graphs, which would hide their steps from the calls that were added between them."""
    return replace(code, options=replace(code.options, mode="default", capture_sizes=())).load(open_store())


def _differentiate(outputs: list[torch.Tensor], starts: Sequence[GradientEdge]) -> None:
    """It stops at `starts`, the arguments that the caller computed, since going on would use up the caller's graph."""
    if not outputs:
        raise ValueError("backward=True, but no output of the function requires a gradient.")
    ends: list[Any] = list(starts)
    seen = {start.node for start in starts}
    pending: list[Any] = [get_gradient_edge(output).node for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            ends += [node.variable] if hasattr(node, "variable") else []
            pending += [source for source, _ in node.next_functions]
    torch.autograd.grad(outputs, ends, [torch.ones_like(output) for output in outputs], allow_unused=True)
