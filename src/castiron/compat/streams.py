"""Streams and events in Dynamo's graphs. `with stream:` only annotates each node, and `forward` ignores that."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import torch
from torch._dynamo.graph_bytecode_inputs import get_external_object_by_index
from torch.fx import GraphModule, Node

from castiron.compat.dynamo import all_calls, name_of
from castiron.compat.workarounds import Workaround


def _stream_of(node: Node) -> int | None:
    number: int | None = node.meta.get("custom", {}).get("stream")
    return number


def uses_streams(gm: GraphModule) -> bool:
    return Workaround.STREAMS.is_on and any(
        _stream_of(node) is not None
        or getattr(node.target, "_qualified_op_name", getattr(node.target, "_name", "")).startswith("streams::")
        or (name_of(node) == "synchronize" and node.target is not torch.cpu.synchronize)
        or any(isinstance(x.meta.get("example_value"), torch.Stream | torch.Event) for x in node.all_input_nodes)
        for node in all_calls(gm)
    )


def _object(number: int) -> Any:
    """Dynamo's current stream is a plain torch.Stream, and one of those doesn't wait for a torch.cuda.Event."""
    found = get_external_object_by_index(number)
    if type(found) is torch.Stream and found.device.type == "cuda":
        return torch.cuda.Stream(
            stream_id=found.stream_id, device_index=found.device_index, device_type=found.device_type
        )
    return found


def _record(event: int, stream: int) -> None:
    _object(stream).record_event(_object(event))


def _wait(event: int, stream: int) -> None:
    _object(stream).wait_event(_object(event))


_REPLACEMENTS = {"get_external_object_by_index": _object, "record_event": _record, "wait_event": _wait}


def _switch(entered: ExitStack, number: int | None, *held: Any) -> None:
    entered.close()
    if number is not None and (stream := _object(number)).device.type == "cuda":
        entered.enter_context(torch.cuda.stream(stream))


def _insert_switches(gm: GraphModule, outer: int | None) -> None:
    """`outer` is the stream on which the graph is called."""
    graph, calls = gm.graph, [node for node in gm.graph.nodes if node.op.startswith("call")]
    for node in calls:
        if node.op == "call_function":
            node.target = _REPLACEMENTS.get(name_of(node).partition(".")[0], node.target)
        for body in (getattr(gm, x.target, None) for x in node.all_input_nodes if x.op == "get_attr"):
            if isinstance(body, GraphModule):
                _insert_switches(body, _stream_of(node))
    if all(_stream_of(node) == outer for node in calls):
        gm.recompile()
        return
    with graph.inserting_before(calls[0]):
        entered = graph.call_function(ExitStack)
    for number, (first, *_) in groupby(calls, _stream_of):
        with graph.inserting_before(first):
            graph.call_function(_switch, (entered, None if number == outer else number))
    # A tensor that another stream reads must not be freed sooner than the user's variable would have been.
    held = {x: None for node in calls for x in node.all_input_nodes if _stream_of(x) != _stream_of(node)}
    with graph.inserting_before(graph.output_node()):
        graph.call_function(_switch, (entered, None, *held))
    gm.recompile()


def run_with_streams(gm: GraphModule) -> Callable[..., Any]:
    """Runs the graph in PyTorch, each node on the stream that was current at its line."""
    _insert_switches(gm, None)

    def run(*args: Any) -> Any:
        with torch.cuda.stream(torch.cuda.current_stream() if torch.cuda.is_initialized() else None):  # for errors
            return gm(*args)

    return run
