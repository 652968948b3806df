"""Losses. Those that are plain arithmetic come from PyTorch's decompositions."""

from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, inserted, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index
from castiron.ir.scalar import Scalar, const, guard, position, select

_NONE, _MEAN = 0, 1  # PyTorch's numbers for `reduction`


@lowers("nll_loss_forward nll_loss2d_forward")
def nll_loss(ctx: Context, x: Value, target: Value, weight: Value | None, reduction: int, ignored: Index) -> Any:
    classes, wide = min(x.ndim - 1, 1), x.dtype.widened
    shape = replaced(x.shape, classes)
    ctx.require_shape(target.shape or (1,), shape or (1,))

    def label(at: At) -> Scalar:
        return target.at(at or [0]).to(DType.I64)

    def share(at: At) -> Scalar:
        counted = label(at).ne(position(ignored))
        return counted.to(wide) if weight is None else guard(counted, weight[[label(at)]].to(wide), 0)

    def loss(at: At) -> Scalar:
        value = -x[inserted(at, classes, label(at))].to(wide)
        return guard(
            label(at).ne(position(ignored)), value if weight is None else value * weight[[label(at)]].to(wide), 0
        )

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

    def label(at: At) -> Scalar:
        return target.at(at or [0]).to(DType.I64)

    def at_label(at: At) -> Scalar:
        value = -grad.wide(at or [0])
        value = value / shares.wide(()) if reduction == _MEAN else value
        return guard(
            label(at).ne(position(ignored)), value if weight is None else value * weight[[label(at)]].to(wide), 0
        )

    rows = ctx.map(replaced(x.shape, classes), at_label)

    def body(at: At) -> Scalar:
        row = replaced(at, classes)
        return select(position(at[classes]).eq(label(row)), rows[row], const(0, wide))

    return ctx.result(body)
