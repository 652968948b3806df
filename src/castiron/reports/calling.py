"""Compiles a user's function from scratch and calls it once, leaving no compiled state or gradients behind."""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import GradientEdge, get_gradient_edge

from castiron.cache.store import open_store
from castiron.compat.aot_wrapper import Boxed
from castiron.compat.diagnostics import DynamoEvents, record_dynamo_events
from castiron.compat.dynamo import tensors_in, uncompiled, unlimited_recompiles
from castiron.compat.gradients import made_before, next_node_number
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
) -> DynamoEvents:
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
    first = next_node_number()
    with unlimited_recompiles(), record_dynamo_events() as events:
        result = torch.compile(fresh, backend=backend, **settings)(*args, **kwargs)
    if backward:
        _differentiate([tensor for tensor in tensors_in(result) if tensor.requires_grad], first)
    return events


def load_without_cuda_graphs(code: Code) -> Boxed:
    """A CUDA graph would skip the instrumentation that was inserted between the steps."""
    return replace(code, options=replace(code.options, mode="default", capture_sizes=())).load(open_store())


def _differentiate(outputs: list[torch.Tensor], first: int) -> None:
    """Runs the backward. It stops at autograd nodes numbered below `first`, which are the caller's."""
    if not outputs:
        raise ValueError("backward=True, but no output of the function requires a gradient.")
    ends: list[Any] = []
    seen = set()
    pending: list[Any] = [get_gradient_edge(output)[:2] for output in outputs]
    while pending:
        node, number = edge = pending.pop()
        if node is None or edge in seen:
            continue
        seen.add(edge)
        if hasattr(node, "variable"):
            ends.append(node.variable)
        elif made_before(node, first):
            ends.append(GradientEdge(node, number))
        else:
            pending += node.next_functions
    # The caller's nodes still run where one end was computed from another.
    retain = any(isinstance(end, GradientEdge) for end in ends)
    torch.autograd.grad(outputs, ends, list(map(torch.ones_like, outputs)), retain_graph=retain, allow_unused=True)
