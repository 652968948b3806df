"""Outputs that are views of arguments. They are cut from the graph, and the user's own view calls are replayed after
it.

AOTAutograd would regenerate them from traced strides. Those differ from eager's if the graph mutates the argument, and
don't capture a change of dtype or of the conjugate and negative bits.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import is_concrete_int
from torch.fx.node import map_aggregate, map_arg

from castiron.compat.dynamo import example_of, memory_of, name_of
from castiron.compat.operators import is_higher_order
from castiron.compat.output_aliases import share_memory
from castiron.compat.workarounds import Workaround

_PLAIN = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)  # vLLM hands over fake ones
# After one of these, replaying a view call could give a different view.
_METADATA_MUTATIONS = frozenset(
    "t_ transpose_ swapaxes_ swapdims_ squeeze_ unsqueeze_ as_strided_ resize_ resize_as_ set_ detach_ requires_grad_ "
    "register_hook retain_grad".split()
)


@dataclass(frozen=True)
class _Slot:
    number: int  # among the arguments, then the results, then what the steps have made


@dataclass(frozen=True)
class _Step:
    target: Callable[..., Any] | str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    grad_mode: bool | None  # if the graph changes it


@dataclass(frozen=True)
class Views:
    """The view calls to replay after the graph has run. It can be pickled."""

    count: int  # of the graph's own outputs; after them come values that the steps need, such as sizes
    steps: tuple[_Step, ...]
    results: tuple[tuple[int, int, set[int]], ...]  # each output's index, its slot and its dynamic dimensions

    def after(self, call: Callable[..., Any]) -> Callable[..., Any]:
        if any(varying for _, _, varying in self.results):
            from castiron.compat.autograd import mark_varying

        def with_views(*args: Any) -> list[Any]:
            values = [*args, *call(*args)]
            for step in self.steps:
                values.append(_take(step, values))
            results = values[len(args) : len(args) + self.count]
            for n, slot, varying in self.results:
                results[n] = values[slot]
                if varying:
                    mark_varying(results[n], varying)
            return results

        return with_views


def _take(step: _Step, values: Sequence[Any]) -> Any:
    def filled(leaf: Any) -> Any:
        return values[leaf.number] if type(leaf) is _Slot else leaf

    args: Any = map_aggregate(step.args, filled)
    kwargs: Any = step.kwargs and map_aggregate(step.kwargs, filled)
    with contextlib.nullcontext() if step.grad_mode is None else torch.set_grad_enabled(step.grad_mode):
        if isinstance(step.target, str):
            return getattr(args[0], step.target)(*args[1:], **kwargs)
        return step.target(*args, **kwargs)


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), int | torch.SymInt)


def _takes_views(node: Node) -> bool:
    """Whether the node is a pure view operation, and so is safe to replay."""
    if node.target in (operator.getitem, getattr):
        return True
    name = name_of(node)
    is_pytorchs = node.op == "call_method" or node.target in (vars(torch).get(name), vars(torch.ops.aten).get(name))
    packet = getattr(torch.ops.aten, name, None) if is_pytorchs else None
    return packet is not None and any(getattr(packet, overload).is_view for overload in packet.overloads())


def _is_view_of(node: Node, source: Node) -> bool:
    """`source` is a view, or some views of one tensor as `split` gives them."""
    if not name_of(node).endswith("_as") and not all(x is source or _is_size(x) for x in node.all_input_nodes):
        return False  # the values of another tensor may have changed by the end
    if (x := example_of(source)) is None:
        return node.target is operator.getitem
    value = node.meta.get("example_value")
    parts = value if isinstance(value, tuple | list) else [value]
    return _takes_views(node) and all(_is_mere_view(part, x) for part in parts)


def _is_mere_view(view: Any, source: torch.Tensor) -> bool:
    """A tensor that is detached and then written may gain its own grad_fn, which a replay would lose."""
    return (
        type(view) is type(source) and share_memory(view, source) and (view._base is not None or view.grad_fn is None)
    )


def _makers(gm: GraphModule, inputs: Sequence[Any]) -> dict[Node, Node]:
    """Maps each argument, or view of one, to the first node that returned the same tensor object."""
    unsettled = {
        memory_of(x) for node in gm.graph.nodes if name_of(node) in _METADATA_MUTATIONS for x in node.all_input_nodes
    }
    makers = {
        node: node
        for node, x in zip(gm.graph.find_nodes(op="placeholder"), inputs, strict=True)
        if type(x) in _PLAIN and example_of(node) is not None and memory_of(node) not in unsettled
    }
    for node in gm.graph.nodes:
        sources = [source for source in node.all_input_nodes if source in makers]
        if not sources or is_higher_order(node.target):
            continue
        if same := [source for source in sources if example_of(source) is node.meta.get("example_value", node)]:
            makers[node] = makers[same[0]]  # as a write does, or `contiguous`
        elif _is_view_of(node, sources[0]):
            makers[node] = node
    return makers


def _steps(gm: GraphModule, wanted: set[Node], place: Callable[[Node], Any]) -> Iterator[_Step]:
    switches = gm.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    mode = torch.is_grad_enabled() if switches else None
    for node in gm.graph.nodes:
        if node in switches:
            mode = bool(node.args[0])
        elif node in wanted:
            args, kwargs = map_arg((node.args, node.kwargs), place)
            yield _Step(node.target, args, dict(kwargs), mode)


@contextlib.contextmanager
def defer_argument_views(gm: GraphModule, inputs: Sequence[Any]) -> Iterator[Views | None]:
    """Temporarily makes the graph return None in place of each view of an argument."""
    output, arguments = gm.graph.output_node(), gm.graph.find_nodes(op="placeholder")
    given = {memory_of(node) for node in arguments} - {None}
    returns_some = any(memory_of(node) in given for node in output.all_input_nodes)
    makers = _makers(gm, inputs) if returns_some and Workaround.VIEWS_OF_ARGUMENTS.is_on else {}
    results: Any = output.args[0]
    if not (views := {n: node for n, node in enumerate(results) if isinstance(node, Node) and node in makers}):
        yield None
        return
    needed = {makers[node] for node in views.values()}
    for node in reversed(gm.graph.nodes):
        if node in needed and node in makers:
            needed.update(makers.get(source, source) for source in node.all_input_nodes)
    inner = [node for node in gm.graph.nodes if node in needed and node.op != "placeholder"]
    made, extras = [node for node in inner if node in makers], [node for node in inner if node not in makers]
    slots = {node: n for n, node in enumerate([*arguments, *[None] * len(results), *extras, *made])}
    steps = tuple(_steps(gm, set(made), lambda node: _Slot(slots[makers.get(node, node)])))
    found = tuple((n, slots[makers[node]], _varying(node)) for n, node in views.items())
    output.args = ((*(None if n in views else node for n, node in enumerate(results)), *extras),)
    gm.recompile()
    try:
        yield Views(len(results), steps, found)
    finally:
        output.args = (results,)
        gm.recompile()


def _varying(node: Node) -> set[int]:
    shape = () if (x := example_of(node)) is None else x.shape
    return {dim for dim, size in enumerate(shape) if not is_concrete_int(size)}
