"""Control flow. A body that can't become a graph of its own leaves the whole operator to PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from castiron.frontend.context import Context
from castiron.frontend.lower import Lowerer
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value, flatten
from castiron.ir.dtype import DType
from castiron.ir.graph import Graph, Stored
from castiron.ir.index import Expr, Index
from castiron.ir.layout import is_dense, same_strides
from castiron.ir.operators import Region
from castiron.ir.scalar import Scalar, position


def _examples(body: GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in body.graph.find_nodes(op="placeholder")]


def _truth(lowerer: Lowerer, condition: Any) -> Index:
    if not isinstance(condition, Value):
        return lowerer.sizes.as_index(condition) if isinstance(condition, Scalar) else int(condition)
    lowerer.builder.device = condition.device
    whole = lowerer.builder.map((), lambda _: condition[[0] * condition.ndim].to(DType.BOOL).to(DType.I64))
    return lowerer.sizes.read(whole, 0, 1)


def _as_tensor(lowerer: Lowerer, value: Value | Index) -> Value:
    """A loop carries only tensors, so an integer goes round in one."""
    if isinstance(value, Value):
        return value
    lowerer.builder.device = "cpu"
    return Value(lowerer.builder.map((), lambda _: position(value)))


class _Bodies:
    """Lowers the bodies of one Region. Each takes the tensors among the operands, then `lead` sizes, then the rest."""

    def __init__(self, ctx: Context, operands: Sequence[Any], examples: Sequence[Any], lead: Sequence[Index]) -> None:
        self.ctx, self.operands, self.examples, self.lead = ctx, operands, examples, lead
        self.tensors = [n for n, operand in enumerate(operands) if isinstance(operand, Value)]
        self.numbers = [n for n, operand in enumerate(operands) if isinstance(operand, Expr)]

    def fits(self, bodies: Sequence[GraphModule], results: Sequence[Any]) -> bool:
        """Whether all is plain tensors and integers, of known sizes, which every body expects in the same form."""
        sizes = self.ctx.sizes
        if self.ctx.foreign or not all(isinstance(operand, Value | Expr | int) for operand in self.operands):
            return False
        pairs = [(self.examples[n], examples[n]) for examples in map(_examples, bodies) for n in self.tensors]
        pairs = [pair for pair in pairs if isinstance(pair[1], torch.Tensor)]
        for fake in (*results, *flatten(pairs)):
            if not isinstance(fake, torch.Tensor) or fake.is_neg():
                return False
            if not all(map(sizes.is_known, (*fake.shape, *fake.stride()))):
                return False
        metas = [(sizes.meta(a), sizes.meta(b)) for a, b in pairs]
        alike = all(a.shape == b.shape and same_strides(a.shape, a.strides, b.strides) for a, b in metas)
        return alike and all(is_dense(meta.shape, meta.strides) for meta in map(sizes.meta, results))

    def lower(self, body: GraphModule, like: Sequence[torch.Tensor] | None) -> Graph:
        """The results are laid out `like` those, in memory of their own. With None, the result is a condition."""
        lowerer = Lowerer(self.ctx.options, self.ctx.lowerer.targets)
        order = [*self.tensors, *(None for _ in self.lead), *self.numbers]
        taken = dict(
            zip(order, lowerer.take_arguments([0 if n is None else self.examples[n] for n in order]), strict=True)
        )
        arguments = [taken.get(n, operand) for n, operand in enumerate(self.operands)]
        for n, example in enumerate(_examples(body)):
            if isinstance(example, torch.SymInt) and isinstance(arguments[n], Value):
                arguments[n] = lowerer.sizes.read(arguments[n].node)
                lowerer.sizes.learn(example, arguments[n])
        results = list(flatten(lowerer.run(body, arguments)))
        if like is None:
            return lowerer.finish(len(order), [_truth(lowerer, results[0])])
        pairs = zip(results, like, strict=True)
        return lowerer.finish(
            len(order), [Value(_as_tensor(lowerer, x).node, lowerer.sizes.meta(fake)) for x, fake in pairs]
        )

    def call(self, region: Region, like: Sequence[torch.Tensor]) -> Any:
        if any(graph.writes for graph in region.bodies):
            return NotImplemented
        ctx, meta = self.ctx, self.ctx.sizes.meta
        operands = [Stored(self.operands[n].node, meta(self.examples[n]).strides) for n in self.tensors]
        sizes = [*self.lead, *(self.operands[n] for n in self.numbers)]
        ctx.builder.device = ctx.device
        return ctx.call(region, operands, list(map(meta, like)), sizes, pure=not any(g.effects for g in region.bodies))


@lowers("higher_order::cond", raw=True)
def cond(ctx: Context, condition: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]) -> Any:
    bodies = _Bodies(ctx, operands, _examples(then), [_truth(ctx.lowerer, condition)])
    if not bodies.fits((then, otherwise), ctx.fake):
        return NotImplemented
    return bodies.call(Region("branch", (bodies.lower(then, ctx.fake), bodies.lower(otherwise, ctx.fake))), ctx.fake)


@lowers("higher_order::while_loop", raw=True)
def while_loop(ctx: Context, test: GraphModule, step: GraphModule, carried: Sequence[Any], more: Sequence[Any]) -> Any:
    if not all(isinstance(value, Value | Expr | int) for value in carried):
        return NotImplemented
    examples = _examples(step)
    counters = [n for n, value in enumerate(carried) if not isinstance(value, Value)]
    for n in counters:
        examples[n] = torch.empty((), dtype=torch.int64, device="cpu")
    bodies = _Bodies(ctx, [*(_as_tensor(ctx.lowerer, value) for value in carried), *more], examples, [])
    like = examples[: len(carried)]
    if not bodies.fits((test, step), like):
        return NotImplemented
    results = bodies.call(Region("loop", (bodies.lower(test, None), bodies.lower(step, like))), like)
    for n in () if results is NotImplemented else counters:
        results[n] = ctx.read(results[n])
        ctx.sizes.learn(ctx.fake[n], results[n])
    return results


@lowers("higher_order::invoke_subgraph", raw=True)
def invoke_subgraph(ctx: Context, body: GraphModule, _name: str, *operands: Any) -> Any:
    """Equal kernels are compiled once anyway, so a repeated region is simply lowered in line."""
    if any(node.meta.get("unbacked_bindings") for node in body.graph.nodes):
        return NotImplemented  # each call would need symbols of its own
    return ctx.lowerer.run(body, operands)
