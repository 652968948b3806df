"""Repeating elements by counts, and counting repeated elements."""

from castiron.frontend.context import Context
from castiron.frontend.lowerings.masks import Picks, spread
from castiron.frontend.lowerings.scans import scan
from castiron.frontend.lowerings.sorts import search, sorted_along
from castiron.frontend.lowerings.views import permuted, reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import DTYPES, At, InvalidArguments, Value, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index, estimate, maximum, product
from castiron.ir.scalar import Ensure, Scalar, apply, const, guard, holds, position

_MOST_SORT_KEYS = 16  # unique slices take one sort for each of their elements


def _not_negative(count: Scalar, message: str) -> Scalar:
    whole = count.to(DType.I64)
    return Ensure(whole >= 0, apply("max", whole, 0), message)


@lowers("repeat_interleave.Tensor")
def repeat_interleave(ctx: Context, repeats: Value, output_size: Index | None = None) -> Value:
    if repeats.dtype not in (DType.I32, DType.I64):
        raise InvalidArguments
    length = repeats.node.numel
    counts = reshaped(ctx, repeats, [length])

    def count(at: At) -> Scalar:
        if length == 0:
            return const(0, DType.I64)
        return guard(holds(length - 1 - at[0]), _not_negative(counts[at], "repeats can not be negative"), 0)

    # There is always a last sum to read, even with no counts.
    ends = scan(ctx, "add", [maximum(length, 1)], 0, count)
    total = ctx.map((), lambda _: ends[[ends.shape[0] - 1]])
    if output_size is None:
        size: Index = 0 if length == 0 else ctx.read(total, 0, None, 2 * estimate(length))
    else:
        size, message = output_size, "repeat_interleave: output_size differs from the sum of the repeats"
        if size == 0:
            ctx.lowerer.effects.append(ctx.map((), lambda _: Ensure(total[()].eq(0), total[()], message)).node)
    owners = search(ctx, [size], length, lambda at, place: ends[[place]] <= position(at[0]))
    if output_size is None:
        return owners
    return ctx.map([size], lambda at: Ensure(total[()].eq(position(size)), owners[at], message))


@lowers("bincount")
def bincount(ctx: Context, x: Value, weights: Value | None = None, minlength: Index = 0) -> Value:
    dtype, message = DTYPES[ctx.fake.dtype], "bincount only supports 1-d non-negative integral inputs"
    if x.ndim != 1 or not x.dtype.is_integer:
        raise InvalidArguments
    if weights:
        ctx.require_shape(weights.shape, x.shape)
    if x.shape == (0,):
        return ctx.full([minlength], 0, dtype)
    highest = ctx.reduce("max", x.shape, [0], lambda at: _not_negative(x[at], message), keep=False)
    bins = ctx.map((), lambda _: apply("max", highest[()] + 1, position(minlength)))
    zeros = ctx.full([ctx.read(bins, 0, None, max(estimate(minlength), 256))], 0, dtype)
    return ctx.update(
        zeros, x.shape, lambda at: [x[at].to(DType.I64)], weights.at if weights else lambda _: const(1, dtype), "add"
    )


def _runs(ctx: Context, x: Value, dim: int) -> tuple[Value, Value, Value]:
    """One of each run of equal slices along `dim`, the run that each slice is in, and the runs' lengths."""
    length = x.shape[dim]
    if length == 0:
        return x, ctx.empty([0], DType.I64), ctx.empty([0], DType.I64)

    def differs(at: At) -> Scalar:
        return guard(holds(at[dim] - 1), x.wide(at).ne(x.wide(replaced(at, dim, at[dim] - 1))), True)

    picks = Picks(ctx, ctx.reduce("max", x.shape, replaced(range(x.ndim), dim), differs, keep=False))
    (starts,), size = picks.coordinates(), picks.size

    def run_length(at: At) -> Scalar:
        return guard(holds(size - 2 - at[0]), starts[[at[0] + 1]], position(length)) - starts[at]

    return picks.take(x, dim), ctx.map([length], picks.rank), ctx.map([size], run_length)


def _wanted(ctx: Context, *results: Value) -> list[Value]:
    """Results that weren't asked for are empty."""
    lengths = [fake.shape[0] if fake.ndim == 1 else None for fake in ctx.fake]
    empty = [isinstance(length, int) and length == 0 for length in lengths]
    return [ctx.empty([0], x.dtype) if unwanted else x for x, unwanted in zip(results, empty, strict=False)]


@lowers("unique_consecutive")
def unique_consecutive(
    ctx: Context, x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> list[Value]:
    if dim is not None and x.shape:
        return _wanted(ctx, *_runs(ctx, x, x.dim(dim)))
    values, inverse, counts = _runs(ctx, reshaped(ctx, x, [x.node.numel]), 0)
    return _wanted(ctx, values, reshaped(ctx, inverse, x.shape), counts)


def _unsorted(ctx: Context, x: Value, order: Value) -> Value:
    return spread(ctx, ctx.empty(x.shape, x.dtype), x.shape, lambda at: [order[at]], x.at)


@lowers("_unique _unique2")
def unique(ctx: Context, x: Value, *flags: bool, **named: bool) -> list[Value]:
    ordered, order = sorted_along(ctx, reshaped(ctx, x, [x.node.numel]), 0)
    values, inverse, counts = _runs(ctx, ordered, 0)
    return _wanted(ctx, values, reshaped(ctx, _unsorted(ctx, inverse, order), x.shape), counts)


@lowers("unique_dim")
def unique_slices(ctx: Context, x: Value, dim: int, *flags: bool, **named: bool) -> list[Value]:
    """Stable sorts by each element in turn, from the last, put the slices in dictionary order."""
    dim = x.dim(dim)
    width = product(replaced(x.shape, dim))
    if not x.shape or 0 in x.shape or not isinstance(width, int) or width > _MOST_SORT_KEYS:
        return NotImplemented
    length = x.shape[dim]
    table = reshaped(ctx, permuted(ctx, x, [dim, *replaced(range(x.ndim), dim)]), [length, width])

    def sorted_by(column: int, order: Value) -> Value:
        step = sorted_along(ctx, ctx.map([length], lambda at: table[order[at], column]), 0)[1]
        return ctx.map([length], lambda at: order[[step[at]]])

    order = sorted_along(ctx, ctx.map([length], lambda at: table[at[0], width - 1]), 0)[1]
    for column in reversed(range(width - 1)):
        order = sorted_by(column, order)
    values, inverse, counts = _runs(ctx, ctx.map(x.shape, lambda at: x[replaced(at, dim, order[[at[dim]]])]), dim)
    return _wanted(ctx, values, _unsorted(ctx, inverse, order), counts)
