"""Turns a functional ATen graph, from AOTAutograd or torch.export, into a Graph."""

import operator
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_arg

from castiron.compat import operators, symbolic, tracing
from castiron.errors import CastironError, InternalError
from castiron.frontend.checks import has_checks, partly_used
from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager, is_pytorchs
from castiron.frontend.host import as_integer
from castiron.frontend.origins import is_the_users_own, origin_of
from castiron.frontend.probing import Probe, require_fill_to_fit
from castiron.frontend.registry import lowerings_of
from castiron.frontend.sizes import Sizes
from castiron.frontend.values import InvalidArguments, Meta, Value, flatten, map_leaves
from castiron.ir.builder import Builder, defined_symbols, has_effect
from castiron.ir.graph import Computed, Constant, Graph, Input, Node, Stored, Window
from castiron.ir.index import Expr, Index, maximum, minimum, terms_of
from castiron.ir.scalar import Scalar, const, holds, select
from castiron.ir.target import Target
from castiron.options import Options

# PyTorch's decompositions of these are slower than its kernels, or differ from them.
_NOT_DECOMPOSED = ("fft", "lstm", "gru", "rnn", "attention", "convolution", "linalg_matrix", "embedding_bag")


class UnsupportedGraph(CastironError):
    """The graph holds something that isn't a strided tensor or a number, so only PyTorch can run it."""


class _WouldFallBack(Exception):
    """A part of a decomposition has no lowering, so the whole operator is better left to PyTorch."""


def _decomposition(op: Any) -> Callable[..., Any] | None:
    if operators.is_higher_order(op) or operators.is_random(op) or any(word in str(op) for word in _NOT_DECOMPOSED):
        return None
    return operators.decomposition(op) if is_pytorchs(op) else None


def can_lower(node: torch.fx.Node) -> bool:
    """Whether an operator is expected to become generated code."""
    op = node.target
    return operators.is_operator(op) and bool(lowerings_of(operators.qualified_name(op)) or _decomposition(op))


def lower_graph(
    gm: torch.fx.GraphModule, example_inputs: Sequence[Any], options: Options, targets: Mapping[str, Target]
) -> Graph:
    """The Graph has the same arguments and flattened outputs as `gm`, up to the conversions of `boundary_of`.

    `targets` says, by device, where the graph will run. An export maps "cpu" to a GPU, to trace with no GPU present.
    """
    placeholders = gm.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] if "val" in node.meta else example_inputs[n] for n, node in enumerate(placeholders)]
    examples = [None if _is_token(node) else example for node, example in zip(placeholders, examples, strict=True)]
    lowerer = Lowerer(options, targets)
    returned = lowerer.run(gm, lowerer.take_arguments(examples))
    return lowerer.finish(len(examples), list(flatten(returned)))


def _is_token(node: torch.fx.Node) -> bool:
    """A token only orders operators with effects. It is traced as a tensor, but AOTAutograd passes None."""
    return any(str(user.target) == "with_effects" and user.args[0] is node for user in node.users)


class Lowerer:
    """The state of one graph's lowering."""

    def __init__(self, options: Options, targets: Mapping[str, Target]) -> None:
        self.options, self.targets = options, targets
        self.builder = Builder()
        self.sizes = Sizes(self.builder)
        self.inputs: dict[Value, Input] = {}
        self.writes: dict[Input, Node] = {}
        self.effects: list[Node] = []  # computed although nothing reads them
        self._checking: set[Node] = set()  # the results of the user's operators that can meet a bad index or divisor
        self._traces: dict[object, torch.fx.GraphModule] = {}
        self._decomposing: list[Any] = []  # the operators whose parts are being lowered
        self._all_or_nothing = False
        self._probe = Probe(for_gpu="cpu" in targets and targets["cpu"].kind != "cpu")

    # Inputs and outputs.

    def take_arguments(self, examples: Sequence[Any]) -> list[Any]:
        _refuse_exotic(examples)
        examples = [None if symbolic.is_ragged(example) else example for example in examples]
        self.sizes.bind(examples, dict(self.options.known_sizes))
        arguments = []
        for n, example in enumerate(examples):
            if not isinstance(example, torch.Tensor):
                arguments.append(self.sizes.convert(example))
                continue
            meta = self.sizes.meta(example)
            node = self.builder.add(Input(meta.node_shape, meta.dtype, meta.device, n, meta.node_strides))
            arguments.append(Value(self.with_sign_bits(node, meta), meta))
            self.inputs[arguments[-1]] = node
        return arguments

    def with_sign_bits(self, node: Node, meta: Meta) -> Node:
        """Converts between a tensor's values and its memory, which differ if its conjugate or negative bit is set."""
        conjugate, negative = meta.fake.is_conj(), meta.fake.is_neg()
        if not conjugate and not negative:
            return node

        def flipped(at: Sequence[Index]) -> Scalar:
            x = Value(node).wide(at)
            x = -x if negative else x
            return (select(holds(-at[-1]), x, -x) if conjugate else x).to(node.dtype)

        self.builder.device = node.device
        return self.builder.map(node.shape, flipped)

    def start_of(self, value: Value) -> Index:
        """A view's offset from its base, in elements of its node's dtype."""
        if value.base is None:
            return 0
        own, base = (
            self.sizes.index(x.eager.fake.storage_offset()) * x.eager.fake.itemsize for x in (value, value.base)
        )
        return (own - base) // value.dtype.size

    def finish(self, arguments: int, returned: Sequence[Any]) -> Graph:
        outputs: dict[Value, int] = {}
        returns: list[Window | Index | None] = []
        for value in returned:
            if isinstance(value, Value):
                owner = value.owner
                base = self.inputs[owner] if owner in self.inputs else outputs.setdefault(owner, len(outputs))
                returns.append(Window(base, value.dtype, value.shape, value.eager.node_strides, self.start_of(value)))
            elif isinstance(value, Scalar):
                returns.append(self.sizes.as_index(value))
            elif value is None or isinstance(value, Expr | int | float):
                returns.append(as_integer(value) if isinstance(value, int | float) else value)
            else:
                raise UnsupportedGraph(f"castiron can't compile a graph that returns a {type(value).__name__}")
        stored = tuple(Stored(self.with_sign_bits(x.node, x.eager), x.eager.node_strides) for x in outputs)
        ends = stored, tuple(returns), tuple(self.writes.items()), tuple(self.effects)
        graph = Graph((), arguments, tuple(self.sizes.bindings), *ends)
        if self._checking:
            roots = [*(x.node for x in stored), *self.writes.values(), *self.effects]
            roots += [node for node in self.builder.nodes if has_effect(node) or defined_symbols(node)]
            graph = replace(graph, effects=(*self.effects, *partly_used(self.builder.nodes, roots, self._checking)))
        return self.builder.finish(graph)

    # Nodes.

    def run(self, gm: torch.fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Lower a graph's nodes in line, given the values of its arguments, and return the values of its returns."""
        values: dict[torch.fx.Node, Any] = dict(zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in gm.graph.nodes:
            if node.op == "call_function":
                if not self._decomposing:
                    self.builder.origin = origin_of(node)
                values[node] = self._call(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            elif node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(gm)
                values[node] = self._constant(attribute) if isinstance(attribute, torch.Tensor) else attribute
            elif node.op not in ("placeholder", "output"):
                raise InternalError(f"{node.format_node()} is not an ATen operator")
        return map_arg(gm.graph.output_node().args[0], values.__getitem__)

    def forget_checks(self, nodes: Iterable[Node]) -> None:
        """Drops the checks of nodes that only stand for an expression, which is checked where it is used."""
        self._checking.difference_update(nodes)

    def _constant(self, tensor: torch.Tensor) -> Value:
        _refuse_exotic([tensor])
        meta = self.sizes.meta(tensor)
        self.builder.device = meta.device
        data = tracing.contents(tensor)
        if len(data) == meta.dtype.size and not meta.foreign and not meta.dtype.storage_only:
            (number,) = struct.unpack(_FORMATS[meta.dtype.label], data)
            return Value(self.builder.map(meta.shape, lambda _: const(number, meta.dtype)), meta)
        return Value(self.builder.add(Constant(meta.node_shape, meta.dtype, meta.device, data)), meta)

    def _call(self, node: torch.fx.Node, args: Any, kwargs: Any) -> Any:
        op, fake = node.target, node.meta.get("val")
        if op is operator.getitem:
            return args[0][args[1]]
        if not operators.is_operator(op) or (isinstance(fake, _NUMBERS) and str(op).startswith("aten.sym_")):
            if not isinstance(fake, _NUMBERS):
                raise InternalError(f"{node.format_node()} is not an ATen operator")
            if op in _DIVISIONS and isinstance(args[1], Expr) and is_the_users_own(node):
                self.sizes.require(maximum(args[1], -args[1]) - 1, "ZeroDivisionError: division by zero")
            if op in _SHRINKING and isinstance(args[0], Expr) and is_the_users_own(node) and _multiplies(args[0]):
                self.sizes.require(maximum(args[0], -args[0]), "", trust_ranges=False)  # only the host would notice
            return self.sizes.convert(fake)  # arithmetic on sizes: PyTorch has the answer as an expression
        _refuse_exotic(list(flatten(fake)))
        if op is _ITEM and _example(node.all_input_nodes[0]).dtype is torch.uint64:
            raise UnsupportedGraph(f"castiron's integers have 63 bits and a sign, too few for {self.builder.origin}")
        ctx = Context(self, node, operators.qualified_name(op), fake, args, kwargs)
        return self._settle(ctx, self._lower(ctx), fake, args[0].owner if operators.returns_view(op) else None)

    def _lower(self, ctx: Context) -> Any:
        op = ctx.op
        if ctx.name in self.options.replaced and not operators.writes_arguments(op) and not operators.returns_view(op):
            if self._all_or_nothing:
                raise _WouldFallBack
            return call_eager(ctx, ctx.args, ctx.kwargs, "custom")
        if not (self._decomposing or operators.is_higher_order(op)) and (
            can_lower(ctx.node) or operators.is_composite(op)
        ):
            if error := self._probe.refusal(op, *map_arg((ctx.node.args, ctx.node.kwargs), _example), ctx.fake):
                return self._refused(ctx, error)
            require_fill_to_fit(ctx)
        try:
            if (result := ctx.lower()) is not NotImplemented:
                return result
        except InvalidArguments:
            return self._refused(ctx, "its arguments don't fit together")
        if operators.writes_arguments(op):
            raise UnsupportedGraph(f"castiron can't compile {self.builder.origin}, which changes a tensor in place")
        if op not in self._decomposing:
            if operators.is_composite(op) and (result := self._attempt(ctx, op.decompose, False)) is not NotImplemented:
                return result
            if (function := _decomposition(op)) and (
                result := self._attempt(ctx, function, True)
            ) is not NotImplemented:
                return result
        if self._all_or_nothing:
            raise _WouldFallBack
        self.builder.device = ctx.device
        return call_eager(ctx, ctx.args, ctx.kwargs, "fallback" if is_pytorchs(op) else "custom")

    def _refused(self, ctx: Context, error: str) -> Any:
        """PyTorch runs the operator, so that the caller gets eager's own error."""
        self.builder.device = ctx.device
        self.builder.origin = self.builder.origin and replace(self.builder.origin, refusal=error)
        return call_eager(ctx, ctx.args, ctx.kwargs, "custom", pure=False)

    def _attempt(self, ctx: Context, function: Callable[..., Any], all_or_nothing: bool) -> Any:
        try:
            traced = self._trace(ctx, function)
        except (Exception, tracing.NeedsGuard):  # decompositions refuse cases that kernels take, with any error
            return NotImplemented
        before, self._all_or_nothing = self._all_or_nothing, self._all_or_nothing or all_or_nothing
        try:
            return self._inline(ctx, traced)
        except _WouldFallBack:
            return NotImplemented
        finally:
            self._all_or_nothing = before

    def decompose(self, ctx: Context, function: Callable[..., Any]) -> Any:
        try:
            return self._inline(ctx, self._trace(ctx, function))
        except tracing.NeedsGuard:
            return NotImplemented

    def _trace(self, ctx: Context, function: Callable[..., Any]) -> torch.fx.GraphModule:
        examples = map_arg((ctx.node.args, ctx.node.kwargs), _example)
        key = function, repr(map_leaves(_signature, examples))

        def with_constants(*variables: Any) -> Any:
            rest = iter(variables)
            args, kwargs = map_leaves(lambda x: next(rest) if isinstance(x, _VARIABLES) else x, examples)
            result = function(*args, **kwargs)
            if result is NotImplemented:
                raise NotImplementedError(f"{ctx.op} has no decomposition for these arguments")
            return list(flatten(result))

        if key not in self._traces or ctx.finds_sizes:
            variables = [leaf for leaf in flatten(examples) if isinstance(leaf, _VARIABLES)]
            self._traces[key] = tracing.trace(with_constants, variables, list(flatten(ctx.fake)))
        return self._traces[key]

    def _inline(self, ctx: Context, traced: torch.fx.GraphModule) -> Any:
        examples = flatten(map_arg((ctx.node.args, ctx.node.kwargs), _example))
        pairs = zip(flatten((ctx.args, ctx.kwargs)), examples, strict=True)
        self._decomposing.append(ctx.op)
        try:
            results = flatten(self.run(traced, [value for value, example in pairs if isinstance(example, _VARIABLES)]))
        finally:
            self._decomposing.pop()
            self.builder.device = ctx.device
        return map_leaves(lambda _: next(results, None), ctx.fake)

    def _settle(self, ctx: Context, result: Any, fake: Any, base: Value | None) -> Any:
        """Gives a lowering's result eager's dtypes, shapes, strides and aliasing."""
        if isinstance(fake, list | tuple):
            return [self._settle(ctx, item, part, base) for item, part in zip(result, fake, strict=True)]
        if isinstance(fake, dict):
            return {key: self._settle(ctx, result[key], part, base) for key, part in fake.items()}
        if not isinstance(fake, torch.Tensor):
            return self.sizes.convert(fake) if result is None and self.sizes.is_known(fake) else result
        if result is None:
            return None
        for size, found in zip(fake.shape, result.shape, strict=False):
            if self.sizes.is_new(size):
                self.sizes.learn(size, found)
            elif isinstance(size, int) and self.sizes.was_read(found) and fake.ndim == len(result.shape):
                self.sizes.require(minimum(found - size, size - found), f"tracing took a size from data to be {size}")
        meta = ctx.out if fake is ctx.fake else self.sizes.meta(fake)
        node = result.node
        if node.shape != meta.node_shape or node.dtype is not meta.dtype:
            self.builder.device = node.device
            node = (
                ctx.empty(meta.node_shape, meta.dtype)
                if 0 in meta.shape
                else ctx.full(meta.node_shape, result, meta.dtype)
            ).node
        if ctx.name.partition(".")[0] in _CHECKING and not self._decomposing and has_checks(node):
            self._checking.add(node)
        if base is None and isinstance(node, Computed):
            self.builder.layouts.setdefault(node, meta.node_strides)
        return Value(node, meta, result.base if ctx.op is _COPY_INTO else base)


_NUMBERS = (*symbolic.SYMBOLIC, int, float)
_VARIABLES = (*symbolic.SYMBOLIC, torch.Tensor)
_DIVISIONS = (operator.floordiv, operator.mod, operator.truediv)
_SHRINKING = (*_DIVISIONS, operator.rshift, operator.and_)
_CHECKING = {
    f"aten::{name}" for name in "index index_select embedding gather take div floor_divide remainder fmod".split()
}
_COPY_INTO, _ITEM = torch.ops.aten.copy_.default, torch.ops.aten._local_scalar_dense.default
_FORMATS = {
    "bool": "?",
    "uint8": "B",
    "int8": "b",
    "int16": "h",
    "int32": "i",
    "int64": "q",
    "float32": "f",
    "float64": "d",
}


def _multiplies(number: Expr) -> bool:
    return any(len(atoms) > 1 or (atoms and abs(factor) > 1 << 16) for atoms, factor in terms_of(number).items())


def _example(node: torch.fx.Node) -> Any:
    return node.meta["val"] if "val" in node.meta else operator.attrgetter(str(node.target))(node.graph.owning_module)


def _signature(example: Any) -> object:
    if not isinstance(example, torch.Tensor):
        return example
    bits = example.is_conj(), example.is_neg()
    return example.shape, example.stride(), example.storage_offset(), example.dtype, tracing.device_of(example), bits


def _refuse_exotic(examples: Sequence[Any]) -> None:
    for tensor in examples:
        if isinstance(tensor, torch.Tensor):
            if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
                raise UnsupportedGraph("castiron compiles only dense tensors, not sparse, nested or quantized ones")
            if (kind := tracing.device_of(tensor).type) not in ("cpu", "cuda"):
                raise UnsupportedGraph(
                    f"castiron compiles for the CPU and for NVIDIA GPUs, not for the device {kind!r}"
                )
