"""Views, and their `_copy` variants. Each is a Map whose body is one Load."""

from collections.abc import Sequence
from typing import Any

from castiron.compat.symbolic import hint
from castiron.frontend.context import Context
from castiron.frontend.registry import lowers
from castiron.frontend.values import INTEGERS, At, Value, inserted, replaced
from castiron.ir.dtype import DType
from castiron.ir.index import Index, below, estimate, maximum, minimum, nonnegative
from castiron.ir.layout import Shape, dense_strides, offset, unflatten
from castiron.ir.scalar import Scalar, apply, bitcast, position


def with_copies(names: str) -> str:
    """`permute.default` brings `permute_copy.default`."""
    return " ".join(
        f"{name} {'_copy.'.join(name.split('.')) if '.' in name else name + '_copy'}" for name in names.split()
    )


def from_end(index: Index, size: Index) -> Index:
    """A position that counts from the end if it is negative."""
    if nonnegative(index):
        return index
    return index + size if nonnegative(-1 - index) else index + size * minimum(maximum(-index, 0), 1)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[int, int]]:
    """Where runs of dimensions end that hold equally many elements in both shapes."""
    ends, i, j = [], 0, 0
    left: Index = 1
    right: Index = 1
    while i < len(old) or j < len(new):
        if j == len(new) or (i < len(old) and estimate(left) <= estimate(right)):
            left, i = left * old[i], i + 1
        else:
            right, j = right * new[j], j + 1
        if left == right:
            ends.append((i, j))
            left = right = 1
    return [*ends, (len(old), len(new))]


def reshaped(ctx: Context, x: Value, shape: Sequence[Index]) -> Value:
    shape = tuple(shape)
    if 0 in shape or 0 in x.shape:
        return ctx.empty(shape, x.dtype)

    def body(at: At) -> Scalar:
        source: list[Index] = []
        start = 0
        for old_end, end in _matching_runs(x.shape, shape):
            old = x.shape[len(source) : old_end]
            if len(old) == 1 and end == start + 1:
                source.append(at[start])
            elif old:
                source += unflatten(offset(at[start:end], dense_strides(shape[start:end])), old)
            start = end
        return x[source]

    return x if shape == x.shape else ctx.map(shape, body)


def permuted(ctx: Context, x: Value, order: Sequence[int]) -> Value:
    order = [x.dim(dim) for dim in order]
    return ctx.map([x.shape[dim] for dim in order], lambda at: x[[at[order.index(dim)] for dim in range(x.ndim)]])


def narrowed(ctx: Context, x: Value, dim: int, start: Index, size: Index, step: Index = 1) -> Value:
    return ctx.map(replaced(x.shape, dim, size), lambda at: x[replaced(at, dim, start + at[dim] * step)])


@lowers(with_copies("alias detach lift_fresh"), "clone lift prims::clone prims::view_of _lazy_clone", raw=True)
def same(ctx: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    return Value(x.node)


@lowers(
    with_copies("view.default unsqueeze _reshape_alias"),
    "_unsafe_view _reshape_copy prims::reshape prims::collapse prims::collapse_view prims::split_dim prims::squeeze",
    raw=True,
)
def reshape(ctx: Context, x: Value, *args: Any) -> Value:
    return reshaped(ctx, x, ctx.out.node_shape)


@lowers(with_copies("squeeze"), raw=True)
def squeeze(ctx: Context, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    """Tracing assumes that a data-dependent size isn't 1, and a graph's ranks are fixed."""
    shape = x.eager.shape
    dims = range(len(shape)) if dim is None else [dim] if isinstance(dim, int) else dim
    problem = "squeeze can't drop a size of 1 that comes from data. Name the other dimensions that it should drop"
    for n in dims:
        if shape and hint(x.eager.fake.shape[n]) is None and (size := shape[n]) != 1:
            ctx.require(maximum(size - 2, -size), problem)
    return reshape(ctx, x)


@lowers(with_copies("expand"), raw=True)
def expand(ctx: Context, x: Value, size: Any, *, implicit: bool = False) -> Value:
    return ctx.map(ctx.out.node_shape, x.at)


@lowers("prims::broadcast_in_dim")
def broadcast_in_dim(ctx: Context, x: Value, shape: Any, dims: Sequence[int]) -> Value:
    return ctx.result(lambda at: x.at([at[dim] for dim in dims]))


@lowers(with_copies("permute"), "prims::transpose")
def permute(ctx: Context, x: Value, order: Sequence[int]) -> Value:
    return permuted(ctx, x, order)


@lowers(with_copies("transpose t"))
def transpose(ctx: Context, x: Value, first: int = 0, second: int = -1) -> Value:
    swap = {x.dim(first): x.dim(second), x.dim(second): x.dim(first)}
    return permuted(ctx, x, [swap.get(dim, dim) for dim in range(x.ndim)])


def slice_start(start: Index | None, size: Index) -> Index:
    return 0 if start is None else maximum(from_end(start, size), 0)


def slice_length(start: Index, end: Index | None, step: Index, size: Index) -> Index:
    """`start` is from `slice_start`."""
    end = size if end is None or (isinstance(end, int) and end >= 2**62) else minimum(from_end(end, size), size)
    return (maximum(end - start, 0) + step - 1) // step


def _learn_offset(ctx: Context, x: Value, dim: int, start: Index) -> None:
    """PyTorch makes up a symbol for the offset of a view whose start comes from data."""
    if ctx.sizes.is_new(own := ctx.fake.storage_offset()):
        ctx.sizes.learn(own, ctx.sizes.index(x.eager.fake.storage_offset()) + start * x.eager.strides[dim])


@lowers(with_copies("slice"), raw=True)
def slice_(ctx: Context, x: Value, dim: int = 0, start: Any = None, end: Any = None, step: Index = 1) -> Value:
    dim = x.dim(dim)
    size = x.shape[dim]
    start = slice_start(start, size)
    _learn_offset(ctx, x, dim, minimum(start, size))
    length = slice_length(start, end, step, size) if ctx.finds_sizes else ctx.out.shape[dim]
    return narrowed(ctx, x, dim, start, length, step)


def checked_position(ctx: Context, index: Index, size: Index) -> Index:
    index = from_end(index, size)
    if not below(index, size):
        for condition in (index, size - 1 - index):
            ctx.require(condition, "select(): index out of range")
    return index


@lowers(with_copies("select"), raw=True)
def select(ctx: Context, x: Value, dim: int, index: Index) -> Value:
    dim = x.dim(dim)
    index = checked_position(ctx, index, x.shape[dim])
    _learn_offset(ctx, x, dim, index)
    return ctx.map(ctx.out.node_shape, lambda at: x[inserted(at, dim, index)])


@lowers(with_copies("split.Tensor split_with_sizes"), "unsafe_split unsafe_split_with_sizes")
def split(ctx: Context, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    dim = x.dim(dim)
    start: Index = 0
    parts = []
    for out in ctx.outs:
        parts.append(narrowed(ctx, x, dim, start, out.shape[dim]))
        start = start + out.shape[dim]
    return parts


@lowers(with_copies("unbind"))
def unbind(ctx: Context, x: Value, dim: int = 0) -> list[Value]:
    def part(n: int) -> Value:
        return ctx.result(lambda at: x[inserted(at, x.dim(dim), n)])

    return [part(n) for n in range(len(ctx.outs))]


def on_diagonal(at: At, shift: Index, first: int, second: int) -> list[Index]:
    """Where an element of a diagonal lies in the whole."""
    rest = iter(at[:-1])
    ends = {first: at[-1] + maximum(-shift, 0), second: at[-1] + maximum(shift, 0)}
    return [ends[dim] if dim in ends else next(rest) for dim in range(len(at) + 1)]


@lowers(with_copies("diagonal"))
def diagonal(ctx: Context, x: Value, shift: Index = 0, first: int = 0, second: int = 1) -> Value:
    return ctx.result(lambda at: x[on_diagonal(at, shift, x.dim(first), x.dim(second))])


@lowers(with_copies("unfold"))
def unfold(ctx: Context, x: Value, dim: int, size: Index, step: Index) -> Value:
    dim = x.dim(dim)
    return ctx.result(lambda at: x[replaced(at[:-1], dim, at[dim] * step + at[-1]) if x.shape else ()])


def reinterpreted(ctx: Context, x: Value, dtype: DType) -> Value:
    """The same bytes. If the widths differ, the last dimension is contiguous in eager, and it grows or shrinks."""
    old, new = INTEGERS[x.dtype.size], INTEGERS[dtype.size]
    if old is new:
        return ctx.map(x.shape, lambda at: bitcast(x[at], dtype))

    def part(at: At) -> Scalar:
        count = old.size // new.size
        whole = bitcast(x[(*at[:-1], at[-1] // count)], old)
        return bitcast(apply("shr", whole, position(at[-1] % count * 8 * new.size).to(old)).to(new), dtype)

    def joined(at: At) -> Scalar:
        count = new.size // old.size
        parts = [
            bitcast(x[(*at[:-1], at[-1] * count + n)], old).to(new) & (1 << 8 * old.size) - 1 for n in range(count)
        ]
        whole = parts[0]
        for n in range(1, count):
            whole = whole | apply("shl", parts[n], 8 * old.size * n)
        return bitcast(whole, dtype)

    return ctx.map((*x.shape[:-1], x.shape[-1] * old.size // new.size), part if new.size < old.size else joined)


@lowers(with_copies("view.dtype"), "prims::view_of_dtype", raw=True)
def view_dtype(ctx: Context, x: Value, dtype: Any) -> Value:
    if x.eager.is_complex and x.ndim > 1:
        x = reshaped(ctx, x, (*x.shape[:-2], x.shape[-2] * 2))
    elif not x.shape:
        x = reshaped(ctx, x, (1,))
    return reshaped(ctx, reinterpreted(ctx, x, ctx.out.dtype), ctx.out.node_shape)
