"""torch.distributed's collectives, as two calls each: one starts it, and one waits for it.

Calls never change places in a program, so every rank issues them in the order in which they were traced.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from castiron.compat.operators import find_operator, is_operator, qualified_name, returns_view
from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lower import UnsupportedGraph
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value, flatten, map_leaves
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Result, Stored
from castiron.ir.index import Expr
from castiron.ir.layout import dense_strides
from castiron.ir.operators import Host

_SPACE = "_c10d_functional::"
_WAIT = f"{_SPACE}wait_tensor"
_COPYING = tuple(_SPACE + name for name in ("all_reduce", "all_reduce_coalesced", "broadcast"))  # work on a copy
_GATHERING = tuple(_SPACE + name for name in ("all_gather_into_tensor", "all_gather_into_tensor_coalesced"))
_SCATTERING = ("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced", "all_to_all_single")
_STARTS = (*_COPYING, *_GATHERING, *(_SPACE + name for name in _SCATTERING))


def _name(node: Node) -> str:
    return qualified_name(node.target).partition(".")[0] if is_operator(node.target) else ""


@dataclass(frozen=True)
class _Given:
    number: int  # among the call's operands and sizes


@dataclass(frozen=True)
class _Start:
    name: str
    args: tuple[Any, ...]
    waits: bool  # at once, because the graph doesn't

    def __hash__(self) -> int:
        return hash(self.name)

    def __call__(self, *values: Any) -> list[torch.Tensor]:
        args = map_leaves(lambda x: values[x.number] if isinstance(x, _Given) else x, self.args)
        results = list(flatten(find_operator(self.name)(*args)))
        return [_wait(result)[0] for result in results] if self.waits else results


def _wait(tensor: torch.Tensor, *_sent: torch.Tensor) -> tuple[torch.Tensor]:
    """What was sent is an operand too, so that nothing overwrites it while it may still be read."""
    find_operator(f"{_WAIT}.default")(tensor)
    return (tensor,)


def _only_waited_for(node: Node) -> bool:
    if isinstance(node.meta["val"], list | tuple):
        return len(node.users) == len(node.meta["val"]) and all(map(_only_waited_for, node.users))
    return [_name(user) for user in node.users] == [_WAIT]


@lowers(*_STARTS, raw=True)
def start(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    plain = all(isinstance(leaf, Value | Expr | int | str) for leaf in flatten(args))
    if kwargs or ctx.foreign or ctx.finds_sizes or not plain:
        raise UnsupportedGraph(f"castiron can't compile {ctx.builder.origin} with these arguments")
    tensors = [leaf for leaf in flatten(args) if isinstance(leaf, Value)]
    sizes = [leaf for leaf in flatten(args) if isinstance(leaf, Expr)]
    given = [*tensors, *sizes]
    slots = map_leaves(lambda x: _Given(given.index(x)) if isinstance(x, Value | Expr) else x, args)
    host = Host(str(ctx.op), "collective", _Start(qualified_name(ctx.op), slots, not _only_waited_for(ctx.node)))
    operands = [Stored(x.node, dense_strides(x.shape)) for x in tensors]
    results = [(out.shape, dense_strides(out.shape), out.dtype) for out in flatten(ctx.outs)]
    started = ctx.call(host, operands, results, sizes, pure=False)
    return started if isinstance(ctx.fake, list | tuple) else started[0]


@lowers(_WAIT, raw=True)
def wait(ctx: Context, x: Value) -> Any:
    node = x.node
    started = node.call.operator if isinstance(node, Result) else None
    if not isinstance(node, Result) or not isinstance(started, Host) or not isinstance(started.function, _Start):
        return call_eager(ctx, ctx.args, ctx.kwargs, "collective", pure=False)  # it began before this graph
    if started.function.waits:
        return x
    sent = () if started.function.name.startswith(_COPYING) else node.call.operands
    host = Host(str(ctx.op), "collective", _wait)
    call = ctx.builder.add(Call((), DType.BOOL, x.device, host, (Stored(node, node.strides), *sent), (), 1, pure=False))
    return Value(ctx.builder.add(Result(x.shape, x.dtype, x.device, call, 0, node.strides, overwrites=0)))


@lowers(*(_SPACE + name for name in ("isend", "irecv", "batch_p2p_ops")), raw=True)
def point_to_point(ctx: Context, *args: Any, **kwargs: Any) -> Any:
    raise UnsupportedGraph(f"castiron doesn't compile sends and receives, such as {ctx.builder.origin}")


def _sink(node: Node) -> None:
    """Move a wait, and the views of its result, to just before the first node that reads an element."""
    for user in list(node.users):
        if user.target is operator.getitem or (is_operator(user.target) and returns_view(user.target)):
            _sink(user)
    if node.users:
        min(node.users).prepend(node)


def overlap_collectives(gm: GraphModule) -> None:
    """Start each collective as soon as its operands exist, and wait only when its result is needed."""
    starts: Sequence[Node] = [node for node in gm.graph.nodes if _name(node) in _STARTS]
    if not starts:
        return
    for node in list(gm.graph.nodes):
        if _name(node) == _WAIT:
            _sink(node)
    for node in starts:
        before = node.prev
        while before.op != "placeholder" and before not in node.all_input_nodes and not _holds_back(before, node):
            before = before.prev
        while before.next.op == "placeholder":
            before = before.next
        if before.next is not node:
            before.append(node)


def _holds_back(node: Node, start: Node) -> bool:
    if node.op == "root" or (is_operator(node.target) and not _name(node).startswith(("aten::", "prims::", _WAIT))):
        return True  # another collective, or an operator that may hide one
    # A gathered tensor is larger than its shard, so only one is fetched ahead.
    return _name(node) == _WAIT and _name(start) in _GATHERING
