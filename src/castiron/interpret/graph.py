"""The Graph interpreter.

A Template other than Contract says what it means in plainer nodes: its method `decompose(builder)` adds them, and
returns the one that equals the template.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.interpret.indices import Variables
from castiron.interpret.memory import check_layout, fresh, from_bytes, overwrite, returned_window, window
from castiron.interpret.operations import bits, constant, fold, running_fold, store
from castiron.interpret.operators import run_operator
from castiron.interpret.scalars import Space, error_of
from castiron.ir.builder import Builder
from castiron.ir.dtype import DType
from castiron.ir.graph import (
    Call,
    Check,
    Constant,
    Contract,
    Empty,
    Graph,
    Input,
    Map,
    Node,
    Origin,
    Reduce,
    Result,
    Scan,
    Size,
    Sort,
    Stored,
    Template,
    Update,
    Window,
)
from castiron.ir.layout import dense_strides
from castiron.ir.program import Failure
from castiron.ir.scalar import Const, Scalar

Observer = Callable[[Node, Tensor], None]


def run_graph(graph: Graph, args: Sequence[Any], observe: Observer | None = None) -> list[Any]:
    """What the graph returns, after it has written its inputs. `observe` sees each tensor, and must not change it."""
    if len(args) != graph.arguments:
        raise InternalError(f"the graph takes {graph.arguments} arguments, not {len(args)}")
    run = Evaluation(args, observe)
    run.sizes.bind(graph.bindings, args)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        for node in graph.nodes:
            run.step(node, graph.origins.get(node))
            if observe and node in run.values:
                observe(node, run.values[node])
        outputs = [run.stored(output) for output in graph.outputs]
        for target, value in [(target, run.values[value].clone()) for target, value in graph.writes]:
            overwrite(run.values[target], value)

    def returned(item: Window) -> Tensor:
        base = outputs[item.base] if isinstance(item.base, int) else args[item.base.argument]
        sizes = run.sizes
        return returned_window(base, item.dtype, sizes.ints(item.shape), sizes.ints(item.strides), sizes(item.offset))

    return [None if x is None else returned(x) if isinstance(x, Window) else run.sizes(x) for x in graph.returns]


class Evaluation:
    """The values of the nodes so far. If it is `precise`, computed floats are float64 and are never rounded to less."""

    def __init__(self, args: Sequence[Any] = (), observe: Observer | None = None, precise: bool = False) -> None:
        self.args, self.observe, self.precise = args, observe, precise
        self.sizes = Variables()
        self.values: dict[Node, Tensor] = {}
        self.calls: dict[Call, tuple[Sequence[Tensor], Sequence[Any]]] = {}  # the operands and the results

    def stored(self, item: Stored) -> Tensor:
        """A copy in memory of its own."""
        value = self.values[item.node]
        strides = None if item.strides is None else self.sizes.ints(item.strides)
        return overwrite(fresh(item.node.dtype, value.shape, strides), value)

    def step(self, node: Node, origin: Origin | None) -> None:
        if isinstance(node, Call):
            operands = [self.stored(operand) for operand in node.operands]
            sizes = self.sizes.ints(node.sizes)
            results = run_operator(node.operator, operands, sizes, node.results, self._run_body)
            self.sizes.define(node.defines, results[len(results) - len(node.defines) :])
            self.calls[node] = operands, results
        elif isinstance(node, Size):
            self.sizes.define([node.symbol], [self.values[node.value]])
        elif isinstance(node, Check):
            if self.sizes(node.condition) < 0:
                raise error_of(Failure("value", node.message, origin))
        else:
            self.values[node] = self._tensor(node, self.sizes.ints(node.shape), origin)

    def _run_body(self, body: Graph, args: list[Any]) -> list[Any]:
        return run_graph(body, args, self.observe)

    def _tensor(self, node: Node, shape: tuple[int, ...], origin: Origin | None) -> Tensor:
        match node:
            case Input():
                return self._outside(node, self.args[node.argument], shape)
            case Result():
                operands, results = self.calls[node.call]
                value = results[node.number] if node.overwrites is None else operands[node.overwrites]
                return self._outside(node, value, shape)
            case Constant():
                return window(from_bytes(node.data), node.dtype, shape, self.sizes.ints(dense_strides(node.shape)))
            case Update():
                return self._update(node, origin)
            case _ if isinstance(node, Empty) or 0 in shape:
                return fresh(DType.F64 if self.precise and node.dtype.is_float else node.dtype, shape)
            case Map() | Reduce() | Scan() | Sort() | Contract():
                space = Space(node.space, self.sizes, self.values, origin, self.precise)
                return space.cast(_computed(node, space, shape), node.dtype).expand(shape)
            case Template() if decompose := getattr(node, "decompose", None):
                builder = Builder()
                result = decompose(builder)
                for part in builder.nodes:
                    self.step(part, origin)
                return self.values[result]
        raise InternalError(f"the interpreter doesn't know {type(node).__name__}")

    def _outside(self, node: Input | Result, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        strides = self.sizes.ints(node.strides)
        check_layout(
            f"argument {node.argument}" if isinstance(node, Input) else node, tensor, node.dtype, shape, strides
        )
        return window(tensor, node.dtype, shape, strides)

    def _update(self, node: Update, origin: Origin | None) -> Tensor:
        space = Space(node.extents, self.sizes, self.values, origin, self.precise)
        base = self.values[node.base]
        result = overwrite(fresh(space.held_as(node.dtype), base.shape), base)
        if 0 in space.shape:
            return result
        where = torch.tensor(True) if node.mask is None else space.evaluate(node.mask)
        for index in node.target:
            if isinstance(index, Scalar):
                space.evaluate(index, where)
        values = space.evaluate(node.body, where)
        space.check_position(node.target, result.shape, where)
        terms = (space.coordinate(index) * stride for index, stride in zip(node.target, result.stride(), strict=True))
        where = where.expand(space.shape)
        offsets = sum(terms, torch.tensor(0)).expand(space.shape)[where]
        if not any(isinstance(index, Scalar) for index in node.target) and len(offsets.unique()) < len(offsets):
            raise InternalError(f"two points of an update have the same target, in {origin}")
        values = bits(values).expand(space.shape)[where].view(values.dtype)
        if node.op and node.dtype.storage_only:
            wide = space.cast(result, node.dtype.widened)
            store(wide.view(-1), offsets, values.to(wide.dtype), node.op)
            return wide.to(result.dtype)
        store(result.view(-1), offsets, values, node.op)
        return result


def _computed(node: Map | Reduce | Scan | Sort | Contract, space: Space, shape: tuple[int, ...]) -> Tensor:
    if isinstance(node, Map):
        return space.evaluate(node.body)
    wide = node.dtype.widened
    if 0 in space.shape:
        op = node.op if isinstance(node, Reduce) else "add"
        return constant(Const({"add": 0, "mul": 1, "min": wide.highest, "max": wide.lowest}[op], wide))
    if isinstance(node, Contract):
        left, right = (space.cast(space.cast(space.evaluate(x), node.dtype), wide) for x in node.scalars)
        return _contract(left, right, space.shape, len(shape))
    values = space.cast(space.evaluate(node.body), node.body.dtype.widened).expand(space.shape)
    if isinstance(node, Reduce):
        return fold(node.op, values.reshape(*shape, math.prod(space.shape[len(shape) :])), -1).squeeze(-1)
    if isinstance(node, Scan):
        return running_fold(node.op, values, -1)
    ordered = values.sort(dim=-1, descending=node.descending, stable=True)
    return ordered.indices if node.positions else ordered.values


def _contract(left: Tensor, right: Tensor, space: tuple[int, ...], kept: int) -> Tensor:
    """The sum of products over all but the first `kept` axes, without making a tensor of the whole space."""
    left = left.expand([a if dim < kept or b > 1 else space[dim] for dim, (a, b) in enumerate(_sizes(left, right))])
    dims = [[dim for dim, size in enumerate(side.shape) if size > 1] for side in (left, right)]
    shape = [max(pair) for pair in _sizes(left, right)[:kept]]
    result = [dim for dim, size in enumerate(shape) if size > 1]
    return torch.einsum(left.squeeze(), dims[0], right.squeeze(), dims[1], result).reshape(shape)


def _sizes(left: Tensor, right: Tensor) -> list[tuple[int, int]]:
    return list(zip(left.shape, right.shape, strict=True))
