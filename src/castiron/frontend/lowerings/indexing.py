"""Gathers and scatters: reading and writing at positions that come from data."""

from collections.abc import Callable, Sequence
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.lowerings.pointwise import add, floored_quotient, times
from castiron.frontend.lowerings.views import reshaped
from castiron.frontend.registry import lowers
from castiron.frontend.values import At, InvalidArguments, Operand, Value, common_shape, element, padded, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index, maximum, product
from castiron.ir.layout import Shape
from castiron.ir.scalar import Scalar, apply, const, guard, identity, position, select

Target = Callable[[At], Sequence[Index | Scalar]]
_COMBINE = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


def _place(index: Value, at: At) -> Scalar:
    if not index.dtype.is_integer:
        raise InvalidArguments
    return index.at(at).to(DType.I64)


def _wrapped(place: Scalar, size: Index) -> Scalar:
    return select(place < 0, place + position(size), place)


def _row(ctx: Context, x: Value) -> Value:
    """A tensor with no dimensions is indexed as if it had one."""
    return x if x.shape else reshaped(ctx, x, (1,))


def _require_elements(ctx: Context, size: Index, accesses: Sequence[Index]) -> None:
    """A kernel that meets a bad position carries on at a good one, so there must be one."""
    ctx.require(maximum(size - 1, -product(accesses)), "index out of range: the dimension is empty")


@lowers("embedding")
def embedding(ctx: Context, table: Value, index: Value, *rest: Any) -> Value:
    _require_elements(ctx, table.shape[0], index.shape)
    return ctx.result(lambda at: table[(_place(index, at[: index.ndim]), *at[index.ndim :])])


@lowers("embedding_dense_backward")
def embedding_backward(
    ctx: Context, grad: Value, index: Value, rows: Index, padding: Index, by_frequency: bool
) -> Value:
    wide = grad.dtype.widened
    term = grad.wide
    if by_frequency:
        counts = ctx.update(
            ctx.full([rows], 0, wide), index.shape, lambda at: [_place(index, at)], lambda _: const(1, wide), "add"
        )

        def term(at: At) -> Scalar:
            return grad.wide(at) / counts[[_place(index, at[:-1])]]

    mask = None if padding == -1 else lambda at: _place(index, at[:-1]).ne(position(padding))
    zeros = ctx.full(ctx.out.shape, 0, wide)
    return ctx.update(zeros, grad.shape, lambda at: (_place(index, at[:-1]), at[-1]), term, "add", mask)


@lowers("index_select")
def index_select(ctx: Context, x: Value, dim: int, index: Value) -> Value:
    ctx.require_shape(index.shape or (1,), [index.node.numel])
    x = _row(ctx, x)
    dim = x.dim(dim)
    shape = replaced(x.shape, dim, index.node.numel)
    _require_elements(ctx, x.shape[dim], shape)
    return reshaped(ctx, ctx.map(shape, lambda at: x[replaced(at, dim, _place(index, [at[dim]]))]), ctx.out.shape)


@lowers("gather")
def gather(ctx: Context, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if 0 in index.shape:
        return ctx.empty(index.shape, x.dtype)
    x = _row(ctx, x)
    dim = x.dim(dim)
    _require_elements(ctx, x.shape[dim], index.shape)
    return ctx.result(lambda at: x[replaced(at, dim, _place(index, at))])


@lowers("take")
def take(ctx: Context, x: Value, index: Value) -> Value:
    flat = reshaped(ctx, x, [x.node.numel])
    _require_elements(ctx, x.node.numel, index.shape)
    return ctx.result(lambda at: flat[[_wrapped(_place(index, at), x.node.numel)]])


# Lists of index tensors.


def is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def advanced_indexing(ctx: Context, x: Value, indices: Sequence[Value | None]) -> tuple[Shape, Target]:
    """The shape of x[indices], and the position in x of each of its elements."""
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    common = common_shape(*(index.shape for index in given.values()))
    # The indexed dimensions are replaced where they stand if they are adjacent, and otherwise at the front.
    first = min(given) if max(given) - min(given) < len(given) else 0
    end = first + len(common)
    rest = [size for dim, size in enumerate(x.shape) if dim not in given]
    shape = (*rest[:first], *common, *rest[first:])
    for dim, index in given.items():
        ctx.require_shape(index.shape, common, broadcasts=True)
        _require_elements(ctx, x.shape[dim], shape)

    def source(at: At) -> list[Index | Scalar]:
        plain, inner = iter((*at[:first], *at[end:])), at[first:end]
        return [
            _wrapped(_place(given[dim], inner), size) if dim in given else next(plain)
            for dim, size in enumerate(x.shape)
        ]

    return shape, source


@lowers("index.Tensor _unsafe_index")
def index(ctx: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    if any(map(is_mask, indices)):
        return NotImplemented
    _, source = advanced_indexing(ctx, x, indices)
    return ctx.result(lambda at: x[source(at)])


@lowers("_unsafe_masked_index")
def masked_index(ctx: Context, x: Value, mask: Value, indices: Sequence[Value | None], fill: Operand) -> Value:
    if 0 in x.shape:
        return ctx.full(ctx.out.shape, fill, x.dtype)
    _, source = advanced_indexing(ctx, x, indices)

    def body(at: At) -> Scalar:
        place = [_clamp(i, size) if isinstance(i, Scalar) else i for i, size in zip(source(at), x.shape, strict=True)]
        return guard(mask.at(at), x[place], element(fill, (), x.dtype))

    return ctx.result(body)


def _clamp(place: Scalar, size: Index) -> Scalar:
    return apply("min", apply("max", place, 0), position(size - 1))


def fitted(ctx: Context, values: Value, shape: Shape) -> Value:
    """What is put into a selection of this shape, with the same rank."""
    ctx.require_shape(values.shape, shape, broadcasts=True)
    return reshaped(ctx, values, padded(values.shape, len(shape)))


def after_put(old: Scalar, value: Scalar, accumulate: bool) -> Scalar:
    new, wide = value.to(old.dtype), old.dtype.widened
    return add(old.to(wide), new.to(wide)).to(old.dtype) if accumulate else new


def _put_where(ctx: Context, x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    """One mask, with the same values for every element that it picks, needs no list of positions."""
    (first, mask), *others = ((dim, index) for dim, index in enumerate(indices) if index is not None)
    end = first + mask.ndim
    picked = end - x.ndim - 1  # the dimension of `values` that runs over the picked elements, from the end
    if others or (values.ndim >= -picked and values.shape[picked] != 1):
        return NotImplemented
    ctx.require_shape(mask.shape, x.shape[first:end])
    values = fitted(ctx, values, (*x.shape[:first], 1, *x.shape[end:]))

    def body(at: At) -> Scalar:
        new = after_put(x[at], values.at((*at[:first], 0, *at[end:])), accumulate)
        return select(mask[at[first:end]].to(DType.BOOL), new, x[at])

    return ctx.result(body)


@lowers("index_put _unsafe_index_put _index_put_impl")
def index_put(
    ctx: Context, x: Value, indices: Any, values: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    if any(map(is_mask, indices)):
        return _put_where(ctx, x, indices, values, accumulate)
    shape, target = advanced_indexing(ctx, x, indices)
    return ctx.update(x, shape, target, fitted(ctx, values, shape).at, "add" if accumulate else None)


@lowers("put")
def put(ctx: Context, x: Value, index: Value, values: Value, accumulate: bool = False) -> Value:
    size = x.node.numel
    ctx.require_shape([values.node.numel], [index.node.numel])
    _require_elements(ctx, size, index.shape)
    flat, values = reshaped(ctx, x, [size]), reshaped(ctx, values, index.shape)
    written = ctx.update(
        flat, index.shape, lambda at: [_wrapped(_place(index, at), size)], values.at, "add" if accumulate else None
    )
    return reshaped(ctx, written, x.shape)


# Along one dimension.


def _scattered(
    ctx: Context,
    x: Value,
    dim: int,
    extents: Shape,
    place: Callable[[At], Scalar],
    body: Callable[[At], Scalar],
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if 0 in extents:
        return x
    x, extents = _row(ctx, x), extents or (1,)
    dim, op = x.dim(dim), reduce and _COMBINE[reduce]
    _require_elements(ctx, x.shape[dim], extents)

    def target(at: At) -> Sequence[Index | Scalar]:
        return replaced(at, dim, place(at))

    if op and not include_self:
        x = ctx.update(x, extents, target, lambda _: identity(op, x.dtype))
    result = ctx.update(x, extents, target, body, op)
    if reduce == "mean":
        total, start = result, ctx.full(x.shape, int(include_self), DType.I32)
        counts = ctx.update(start, extents, target, lambda _: const(1, DType.I32), "add")
        divide = Scalar.__truediv__ if total.dtype.is_float else floored_quotient
        result = ctx.map(x.shape, lambda at: divide(total[at], apply("max", counts[at], 1).to(total.dtype)))
    return reshaped(ctx, result, ctx.out.shape)


@lowers("scatter scatter_reduce")
def scatter(
    ctx: Context,
    x: Value,
    dim: int,
    index: Value,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value:
    if reduce == "mean" and x.dtype is DType.BOOL:
        return NotImplemented

    def body(at: At) -> Scalar:
        return source[at[: source.ndim]] if isinstance(source, Value) else element(source, (), x.dtype)

    return _scattered(ctx, x, dim, index.shape, lambda at: _place(index, at), body, reduce, include_self)


@lowers("scatter_add")
def scatter_add(ctx: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter(ctx, x, dim, index, source, "add")


@lowers("index_copy index_reduce")
def index_reduce(
    ctx: Context, x: Value, dim: int, index: Value, source: Value, reduce: str | None = None, include_self: bool = True
) -> Value:
    if x.ndim != source.ndim and max(x.ndim, source.ndim) > 1:
        raise InvalidArguments
    ctx.require_shape(source.shape or (1,), replaced(x.shape, x.dim(dim), index.node.numel))
    return _scattered(ctx, x, dim, source.shape, lambda at: _place(index, [at[dim]]), source.at, reduce, include_self)


@lowers("index_add")
def index_add(ctx: Context, x: Value, dim: int, index: Value, source: Value, alpha: Operand = 1) -> Value:
    scaled = ctx.map(source.shape, lambda at: times(source.wide(at), element(alpha, (), source.dtype.widened)))
    return index_reduce(ctx, x, dim, index, scaled, "add")


@lowers("index_fill")
def index_fill(ctx: Context, x: Value, dim: int, index: Value, value: Operand) -> Value:
    shape, dim = x.shape or (1,), x.dim(dim)

    def place(at: At) -> Scalar:
        return _wrapped(_place(index, [at[dim]]), shape[dim])

    return _scattered(ctx, x, dim, replaced(shape, dim, index.node.numel), place, lambda _: element(value, (), x.dtype))
