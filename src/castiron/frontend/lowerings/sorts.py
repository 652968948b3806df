"""Sorting, choosing by rank, and searching in sorted values."""

import functools
import math
from collections.abc import Callable

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import is_nan
from castiron.frontend.lowerings.scans import moved_back, moved_last
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Operand, Value, element, promote, replaced
from castiron.ir.dtype import DType
from castiron.ir.graph import Sort
from castiron.ir.index import Index, ceildiv, estimate, maximum
from castiron.ir.jagged import Search
from castiron.ir.layout import axes
from castiron.ir.scalar import Scalar, apply, const, guard, holds, position, select
from castiron.ir.sort_keys import LONGEST_SORT, can_pack, packed_key, unpack_position

_LAST_KEY = DType.I64.highest
_MOST_ROUNDS = 8  # up to this many of the smallest keys are found by one reduction each


def sorted_along(ctx: Context, x: Value, dim: int, descending: bool = False) -> tuple[Value, Value]:
    """The values in stable order, and where each came from."""
    if not x.shape or 0 in x.shape:
        return x, ctx.full(x.shape, 0, DType.I64)
    space = moved_last(x.shape, dim)
    body = x[moved_back(axes(space), dim)]

    def result(dtype: DType, positions: bool) -> Value:
        ordered = Value(ctx.builder.add(Sort(space, dtype, ctx.device, body, descending, positions)))
        return ctx.map(x.shape, lambda at: ordered[moved_last(at, dim)])

    return result(x.dtype, False), result(DType.I64, True)


@lowers("sort.default sort.stable")
def sort(
    ctx: Context, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    return sorted_along(ctx, x, x.dim(dim), descending)


@lowers("argsort")
def argsort(ctx: Context, x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> Value:
    return sorted_along(ctx, x, x.dim(dim), descending)[1]


def _smallest(ctx: Context, keys: Value, count: Index) -> Value:
    """At least the `count` smallest packed keys of each row, in order."""
    *rows, length = keys.shape
    group = 1 << int(math.log2(max(estimate(length) / max(estimate(count), 1), 1)) / 2)
    if group >= 8 and estimate(length) >= 1024:
        return _smallest(ctx, _candidates(ctx, keys, count, group), count)
    if not isinstance(count, int) or count > min(_MOST_ROUNDS, estimate(length) // 2):
        return sorted_along(ctx, keys, len(rows))[0]
    found = [ctx.reduce("min", keys.shape, [len(rows)], keys.at)]

    def remaining(at: At) -> Scalar:
        return select(found[-1].at(at) < keys[at], keys[at], _LAST_KEY)

    while len(found) < count:
        found.append(ctx.reduce("min", keys.shape, [len(rows)], remaining))

    def column(at: At) -> Scalar:
        choices = reversed(list(enumerate(found[:-1])))
        return functools.reduce(
            lambda rest, x: select(holds(x[0] - at[-1]), x[1].at(at), rest), choices, found[-1].at(at)
        )

    return ctx.map((*rows, count), column)


def _candidates(ctx: Context, keys: Value, count: Index, group: int) -> Value:
    """The smallest keys all lie in the `count` groups whose own smallest are least."""
    *rows, length = keys.shape

    def grouped(at: At) -> Scalar:
        column = at[-2] * group + at[-1]
        return guard(holds(length - 1 - column), keys[(*at[:-2], column)], _LAST_KEY)

    def numbered(at: At) -> Scalar:
        return (least[at] & -(2**32)) | position(at[-1])

    def member(at: At) -> Scalar:
        column = unpack_position(best[at[:-1]]) * group + position(at[-1])
        return guard(column < position(length), keys[(*at[:-2], column)], _LAST_KEY)

    least = ctx.reduce("min", (*rows, maximum(ceildiv(length, group), count), group), [len(rows) + 1], grouped, False)
    best = _smallest(ctx, ctx.map(least.shape, numbered), count)
    return reshaped(ctx, ctx.map((*rows, count, group), member), (*rows, count * group))


def _picked(ctx: Context, x: Value, dim: int, order: Value) -> tuple[Value, Value]:
    values = ctx.map(order.shape, lambda at: x[replaced(at, dim, order[at])])
    return reshaped(ctx, values, ctx.out.shape), reshaped(ctx, order, ctx.out.shape)


@lowers("topk")
def topk(
    ctx: Context, x: Value, k: Index, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    if not x.shape or 0 in ctx.out.shape:
        return ctx.full(ctx.out.shape, x if not x.shape else 0, x.dtype), ctx.full(ctx.out.shape, 0, DType.I64)
    dim = x.dim(dim)
    ctx.require(x.shape[dim] - k, "selected index k out of range")
    if not can_pack(x.dtype):
        return _picked(ctx, x, dim, ctx.map(ctx.out.shape, sorted_along(ctx, x, dim, largest)[1].__getitem__))
    ctx.require(
        LONGEST_SORT - x.shape[dim], f"castiron can't choose among more than {LONGEST_SORT} elements in one row"
    )
    keys = ctx.map(moved_last(x.shape, dim), lambda at: packed_key(x[moved_back(at, dim)], largest, at[-1]))
    best = _smallest(ctx, keys, k)
    last = position(x.shape[dim] - 1)  # the bound changes nothing, but shows later passes the range
    order = ctx.map(ctx.out.shape, lambda at: apply("min", unpack_position(best[moved_last(at, dim)]), last))
    return _picked(ctx, x, dim, order)


def _by_rank(ctx: Context, x: Value, dim: int, rank: Callable[[At], Index | Scalar]) -> tuple[Value, Value]:
    order = sorted_along(ctx, x, dim)[1]
    return _picked(ctx, x, dim, ctx.map(replaced(x.shape, dim, 1), lambda at: order[replaced(at, dim, rank(at))]))


@lowers("kthvalue")
def kthvalue(ctx: Context, x: Value, k: Index, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    x = reshaped(ctx, x, x.shape or (1,))
    for margin in (k - 1, x.shape[dim] - k):
        ctx.require(margin, "kthvalue(): selected number k out of range for dimension")
    return _by_rank(ctx, x, x.dim(dim), lambda _: k - 1)


def _median(skips_nan: bool, ctx: Context, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    x = reshaped(ctx, x, x.shape or (1,))
    dim, length = x.dim(dim), x.shape[dim]
    if length == 0:
        return NotImplemented
    ctx.require(length - 1, "median(): the dimension to reduce is empty")
    if not x.dtype.is_float:
        return _by_rank(ctx, x, dim, lambda _: (length - 1) // 2)
    numbers = ctx.reduce("add", x.shape, [dim], lambda at: (~is_nan(x.wide(at))).to(DType.I64))

    def rank(at: At) -> Scalar:
        middle = apply("shr", apply("max", numbers[at] - 1, 0), 1)
        return middle if skips_nan else select(numbers[at] < position(length), numbers[at], middle)

    return _by_rank(ctx, x, dim, rank)


def _median_of_all(skips_nan: bool, ctx: Context, x: Value) -> Value:
    count = x.node.numel
    missing = const(math.nan, DType.F32).to(x.dtype) if x.dtype.is_float else const(x.dtype.lowest, x.dtype)
    if count == 0:
        return ctx.result(lambda _: missing)
    flat = reshaped(ctx, x, [count])
    never_empty = ctx.map([maximum(count, 1)], lambda at: guard(holds(count - 1 - at[0]), flat[at], missing))
    return _median(skips_nan, ctx, never_empty, 0)[0]


for _name in ("median", "nanmedian"):
    lowers(f"{_name}.dim")(functools.partial(_median, _name == "nanmedian"))
    lowers(f"{_name}.default")(functools.partial(_median_of_all, _name == "nanmedian"))


def search(ctx: Context, shape: At, length: Index, goes_on: Callable[[At, Index], Scalar]) -> Value:
    """For each position in `shape`, the first place below `length` at which `goes_on` is false, or else `length`."""
    if length == 0 or 0 in shape:
        return ctx.full(shape, 0, DType.I64)
    *at, place = axes((*shape, length))
    return Value(ctx.builder.add(Search(tuple(shape), DType.I64, ctx.device, length, goes_on(at, place))))


@lowers("searchsorted")
def searchsorted(
    ctx: Context,
    ordered: Value,
    x: Operand,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    dtype = promote(ordered, x)

    def goes_on(at: At, place: Index) -> Scalar:
        row = at[: ordered.ndim - 1]
        there = ordered[(*row, sorter[(*row, place)] if sorter else place)].to(dtype).to(dtype.widened)
        value = element(x, at, dtype).to(dtype.widened)
        return ~(there > value if right or side == "right" else there >= value)  # so that NaN goes last

    return search(ctx, ctx.out.shape, ordered.shape[-1], goes_on)


@lowers("bucketize")
def bucketize(ctx: Context, x: Operand, boundaries: Value, out_int32: bool = False, right: bool = False) -> Value:
    if boundaries.ndim != 1:
        raise InvalidArguments
    return searchsorted(ctx, boundaries, x, right=right)
