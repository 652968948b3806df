"""Running sums, products and extremes."""

import functools
from collections.abc import Callable
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import is_nan
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, Value, inserted, replaced
from castiron.ir.dtype import DType
from castiron.ir.graph import Scan
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Scalar, position, select


def moved_last(items: At, dim: int) -> Shape:
    return (*replaced(items, dim), items[dim])


def moved_back(items: At, dim: int) -> Shape:
    return inserted(items[:-1], dim, items[-1])


def scan(ctx: Context, op: str, shape: At, dim: int, body: Callable[[At], Scalar]) -> Value:
    """The running `op` along `dim` of `body`, which is given over `shape`."""
    if not shape or 0 in shape:
        return ctx.map(shape, body)
    if shape[dim] == 1 and op == "add":
        return ctx.reduce(op, shape, [dim], body)
    space = moved_last(shape, dim)
    term = body(moved_back(axes(space), dim))
    op = {"add": "max", "mul": "min"}.get(op, op) if term.dtype is DType.BOOL else op
    running = Value(ctx.builder.add(Scan(space, term.dtype, ctx.device, op, term)))
    return ctx.map(shape, lambda at: running[moved_last(at, dim)])


def _cumulative(op: str, ctx: Context, x: Value, dim: int, dtype: Any = None) -> Value:
    out = ctx.out.dtype
    return scan(ctx, op, x.shape, x.dim(dim), lambda at: x[at].to(out).to(out.widened))


def _extreme(op: str, ctx: Context, x: Value, dim: int) -> tuple[Value, Value]:
    values = scan(ctx, op, x.shape, x.dim(dim), x.wide)

    def record(at: At) -> Scalar:
        """A tie goes to the later position, and so does each NaN."""
        return select(x.wide(at).eq(values[at]) | is_nan(x.wide(at)), position(at[dim] if at else 0), 0)

    return values, scan(ctx, "max", x.shape, x.dim(dim), record)


lowers("cumsum")(functools.partial(_cumulative, "add"))
lowers("cumprod")(functools.partial(_cumulative, "mul"))
lowers("logcumsumexp _logcumsumexp")(functools.partial(_cumulative, "logaddexp"))
lowers("cummax")(functools.partial(_extreme, "max"))
lowers("cummin")(functools.partial(_extreme, "min"))
