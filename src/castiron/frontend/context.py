"""The context that each lowering receives: its operator, and helpers that build Graph nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from castiron.compat.tracing import device_of
from castiron.frontend.host import Transfer
from castiron.frontend.registry import lowerings_of
from castiron.frontend.values import (
    DTYPES,
    INTEGERS,
    InvalidArguments,
    Meta,
    Operand,
    Value,
    element,
    flatten,
    map_leaves,
    may_be_one,
    padded,
)
from castiron.ir.builder import load
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Empty, Map, Result, Stored
from castiron.ir.index import Index, Symbol, maximum, minimum
from castiron.ir.layout import Shape, dense_strides, stride_order
from castiron.ir.operators import Host, Operator
from castiron.ir.scalar import Scalar, bitcast, position
from castiron.ir.target import Target

if TYPE_CHECKING:
    from castiron.frontend.lower import Lowerer


class Context:
    """One operator that is being lowered. What is built goes on `device`, which is that of its result."""

    def __init__(self, lowerer: Lowerer, node: torch.fx.Node, name: str, fake: Any, args: Any, kwargs: Any) -> None:
        self.lowerer = lowerer
        self.builder, self.sizes, self.options = lowerer.builder, lowerer.sizes, lowerer.options
        self.node, self.args, self.kwargs = node, args, kwargs
        self.name = name  # such as "aten::add.Tensor"
        self.op: Any = node.target
        self.fake = fake  # the result, as fake tensors
        given = list(flatten((args, kwargs)))
        operands = [leaf for leaf in given if isinstance(leaf, Value)]
        results = [leaf for leaf in flatten(fake) if isinstance(leaf, torch.Tensor)]
        self.device = str(device_of(results[0])) if results else operands[0].device if operands else "cpu"
        # Whether an argument or a result has a dtype that the IR lacks.
        self.foreign = (
            any(x.meta and x.meta.foreign for x in operands)
            or any(result.dtype not in DTYPES for result in results)
            or any(isinstance(leaf, complex) for leaf in given)
        )

    def lower(self) -> Any:
        """The result of the first lowering that takes the operator, or NotImplemented."""
        for lowering in (*lowerings_of(self.name), *lowerings_of("*")):
            if lowering.raw or not self.foreign:
                self.builder.device = self.device
                args, kwargs = (self.args, self.kwargs) if lowering.raw else self.local_arguments
                if (result := lowering.function(self, *args, **kwargs)) is not NotImplemented:
                    return result
        return NotImplemented

    def delegate(self, name: str, fake: Any, *args: Any, **kwargs: Any) -> Any:
        """Lower a part of this operator as another operator, whose result is like `fake`. It may be NotImplemented."""
        return Context(self.lowerer, self.node, name, fake, args, kwargs).lower()

    @cached_property
    def outs(self) -> Any:
        """The operator's result, with a Meta for each tensor. There is none yet if `finds_sizes`."""
        return map_leaves(lambda x: self.sizes.meta(x) if isinstance(x, torch.Tensor) else x, self.fake)

    @cached_property
    def out(self) -> Meta:
        """The first tensor of the result."""
        return next(leaf for leaf in flatten(self.outs) if isinstance(leaf, Meta))

    @cached_property
    def local_arguments(self) -> tuple[Any, Any]:
        """`args` and `kwargs`, with every tensor on this operator's device."""
        return map_leaves(lambda x: self.here(x) if isinstance(x, Value) else x, (self.args, self.kwargs))

    @property
    def target(self) -> Target:
        """The machine that will run this operator. A lowering asks this, and never the GPU that is installed."""
        return self.lowerer.targets[self.device]

    @property
    def runs_on_cpu(self) -> bool:
        return self.device == "cpu" and self.target.kind == "cpu"

    @property
    def finds_sizes(self) -> bool:
        """Whether the result's shape comes from data. The lowering then says what it is, by what it returns."""
        tensors = (leaf for leaf in flatten(self.fake) if isinstance(leaf, torch.Tensor))
        return any(self.sizes.is_new(size) for tensor in tensors for size in tensor.shape)

    # Computing.

    def map(self, shape: Sequence[Index], body: Callable[[Shape], Scalar]) -> Value:
        return Value(self.builder.map(shape, body))

    def result(self, body: Callable[[Shape], Scalar], like: Meta | None = None) -> Value:
        """A Map with the shape and dtype of the operator's result."""
        out = like or self.out
        return self.map(out.shape, lambda at: body(at).to(out.dtype))

    def full(self, shape: Sequence[Index], value: Operand, dtype: DType) -> Value:
        """A number or a tensor, broadcast and converted."""
        return self.map(shape, lambda at: element(value, at, dtype))

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype is dtype else self.full(x.shape, x, dtype)

    def empty(self, shape: Sequence[Index], dtype: DType) -> Value:
        return Value(self.builder.add(Empty(tuple(shape), dtype, self.device)))

    def reduce(
        self, op: str, shape: Sequence[Index], dims: Iterable[int], body: Callable[[Shape], Scalar], keep: bool = True
    ) -> Value:
        """`body`, given over `shape`, combined along `dims`. With `keep` they stay, with size one."""
        inner = sorted(dims)
        outer = [dim for dim in range(len(shape)) if dim not in inner]

        def placed(kept: Shape, combined: Shape) -> Scalar:
            at = dict(zip(outer + inner, kept + combined, strict=True))
            value = body(tuple(at[dim] for dim in range(len(shape))))
            alone = op == "add" and value.dtype.is_float and all(shape[dim] == 1 for dim in inner)
            return value + 0 if alone else value  # a sum starts from +0, so it is never -0

        node = self.builder.reduce(op, [shape[dim] for dim in outer], [shape[dim] for dim in inner], placed)
        if not keep:
            return Value(node)
        kept_shape = [1 if dim in inner else size for dim, size in enumerate(shape)]
        return self.map(kept_shape, lambda at: load(node, [at[dim] for dim in outer]))

    def update(
        self,
        base: Value,
        extents: Sequence[Index],
        target: Callable[[Shape], Sequence[Index | Scalar]],
        body: Callable[[Shape], Scalar],
        op: str | None = None,
        mask: Callable[[Shape], Scalar] | None = None,
    ) -> Value:
        """See `ir.graph.Update`. Values are combined in the widened dtype, which the result then has."""
        base = self.cast(base, base.dtype.widened) if op else base
        return Value(self.builder.update(base.node, extents, target, lambda at: body(at).to(base.dtype), op, mask))

    def decompose(self, function: Callable[..., Any]) -> Any:
        """Lower `function`, which takes the operator's arguments and is written in PyTorch, in the operator's place."""
        return self.lowerer.decompose(self, function)

    # The host.

    def read(self, x: Value, low: int | None = None, high: int | None = None, hint: int | None = None) -> Symbol:
        """The integer in a tensor of one element, or a float's bits as a float64. It must lie within the limits."""
        value = x[[0] * x.ndim]
        whole = bitcast(value.to(DType.F64), DType.I64) if x.dtype.is_float else value.to(DType.I64)
        same = x.dtype is DType.I64 and not x.shape
        return self.sizes.read(
            x.node if same else self.builder.add(Map((), DType.I64, x.device, whole)), low, high, hint
        )

    def require(self, condition: Index, message: str) -> None:
        """An error at run time unless condition >= 0."""
        self.sizes.require(condition, message)

    def require_shape(self, shape: Sequence[Index], wanted: Sequence[Index], broadcasts: bool = False) -> None:
        """A shape check that eager's kernel makes and its fake version doesn't. Without it, generated code would go out
        of bounds.
        """
        if broadcasts:
            rank = max(len(shape), len(wanted))
            shape, wanted = padded(shape, rank), padded(wanted, rank)
        if len(shape) != len(wanted):
            raise InvalidArguments
        for size, goal in zip(shape, wanted, strict=True):
            fits = minimum(size - goal, goal - size)
            if broadcasts and may_be_one(size):
                fits = maximum(fits, minimum(size - 1, 1 - size))
            if isinstance(fits, int) and fits < 0:
                raise InvalidArguments
            self.require(fits, "shape mismatch: the sizes of the arguments don't fit together")

    def call(
        self,
        operator: Operator,
        operands: Sequence[Value | Stored],
        results: Sequence[Meta | tuple[Shape, Shape, DType]],
        sizes: Sequence[Index] = (),
        defines: Sequence[Symbol] = (),
        pure: bool = True,
    ) -> list[Value]:
        """A Call. A Value is passed with eager's strides, and a result is a Meta, or a shape, strides and dtype."""
        stored = tuple(x.stored if isinstance(x, Value) else x for x in operands)
        call = Call((), DType.BOOL, self.device, operator, stored, tuple(sizes), len(results), tuple(defines), pure)
        call = self.builder.add(call)
        values = []
        for n, result in enumerate(results):
            device = result.device if isinstance(result, Meta) else self.device
            shape, strides, dtype = (
                (result.node_shape, result.node_strides, result.dtype) if isinstance(result, Meta) else result
            )
            values.append(Value(self.builder.add(Result(shape, dtype, device, call, n, strides))))
        return values

    def here(self, x: Value) -> Value:
        """The tensor on this operator's device."""
        if x.device == self.device:
            return x
        if 0 in x.shape or (isinstance(x.node, Map) and not x.node.sources):
            body = x.node.body if isinstance(x.node, Map) else None
            moved = self.empty(x.shape, x.dtype) if body is None else self.map(x.shape, lambda _: body)
        elif x.device == "cpu" and not x.shape:  # passed by value, as a kernel argument
            bits = DType.BOOL if x.dtype is DType.BOOL else INTEGERS[x.dtype.size]
            whole = self.builder.add(Map((), DType.I64, "cpu", bitcast(x[()], bits).to(DType.I64)))
            moved = self.map((), lambda _: bitcast(position(self.sizes.read(whole)).to(bits), x.dtype))
        else:
            strides = dense_strides(x.shape, stride_order(x.meta.node_strides) if x.meta else None)
            transfer = Host("aten._to_copy", "transfer", Transfer(self.device))
            (moved,) = self.call(transfer, [Stored(x.node, strides)], [(x.shape, strides, x.dtype)])
        return Value(moved.node, x.meta)
