"""Losses. Those that are plain arithmetic come from PyTorch's decompositions."""

from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, element, inserted, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index, product
from castiron.ir.scalar import Ensure, Scalar, apply, const, guard, position, select

_NONE, _MEAN = 0, 1  # PyTorch's numbers for `reduction`


def _label(target: Value, at: At) -> Scalar:
    return target.at(at or [0]).to(DType.I64)


def _weighted(value: Scalar, label: Scalar, weight: Value | None, ignored: Index) -> Scalar:
    return guard(label.ne(position(ignored)), value if weight is None else value * weight[[label]].to(value.dtype), 0)


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(ctx: Context, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index) -> Any:
    classes, wide = min(x.ndim - 1, 1), x.dtype.widened
    shape = replaced(x.shape, classes)
    ctx.require_shape(target.shape or (1,), shape or (1,))

    def share(at: At) -> Scalar:
        label = _label(target, at)
        counted = label.ne(position(ignored))
        return counted.to(wide) if weight is None else guard(counted, weight[[label]].to(wide), 0)

    def loss(at: At) -> Scalar:
        label = _label(target, at)
        return _weighted(-x[inserted(at, classes, label)].to(wide), label, weight, ignored)

    if reduction == _NONE and shape:
        return ctx.result(loss), ctx.full((), 0, x.dtype)
    total, shares = (ctx.reduce("add", shape, range(len(shape)), body, keep=False) for body in (loss, share))
    return ctx.result(lambda _: total[()] / shares[()]) if reduction == _MEAN else total, shares


@lowers("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    ctx: Context,
    grad: Value,
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignored: Index,
    shares: Value,
) -> Value:
    classes, wide = min(x.ndim - 1, 1), x.dtype.widened

    def at_label(at: At) -> Scalar:
        value = -grad.wide(at or [0])
        value = value / shares.wide(()) if reduction == _MEAN else value
        return _weighted(value.to(wide), _label(target, at), weight, ignored)

    rows = ctx.map(replaced(x.shape, classes), at_label)

    def body(at: At) -> Scalar:
        row = replaced(at, classes)
        return select(position(at[classes]).eq(_label(target, row)), rows[row], const(0, wide))

    return ctx.result(body)


@lowers("binary_cross_entropy")
def binary_cross_entropy(
    ctx: Context, x: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    def probability(value: Scalar, name: str) -> Scalar:
        return Ensure((value >= 0) & (value <= 1), value, f"all elements of {name} should be between 0 and 1")

    def loss(at: At) -> Scalar:
        p, y = probability(x.wide(at), "input"), probability(target.wide(at), "target")
        value = (y - 1) * apply("max", apply("log1p", -p), -100) - y * apply("max", apply("log", p), -100)
        return value if weight is None else value.to(x.dtype).to(p.dtype) * weight.at(at).to(p.dtype)

    ctx.require_shape(target.shape, x.shape)
    if reduction == _NONE:
        return ctx.result(loss)
    total = ctx.reduce("add", x.shape, range(x.ndim), loss, keep=False)
    return ctx.result(lambda _: total[()] / element(product(x.shape), (), total.dtype)) if reduction == _MEAN else total
