"""Grouped matmul (grouped GEMM), and the MXFP4 mixture of experts, which is two of them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lowerings.matmul import contract, matmul
from castiron.frontend.lowerings.views import permuted
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value
from castiron.ir.dtype import DType
from castiron.ir.grouped import BLOCK, Grouped, Swiglu
from castiron.ir.index import Index, interval
from castiron.ir.layout import Shape, axes
from castiron.ir.ragged import Candidates, RaggedK, RaggedM
from castiron.ir.scalar import Ensure, Scalar, apply, position, select

_MOST_GROUPS = 1024  # a thread block holds all their ends at once
_MOST_UNROLLED = 8  # so few experts for a token are added up element by element, which fuses with what follows


def _grouped(
    ctx: Context,
    sizes: Shape,
    group: Callable[[Index], Scalar],
    left: Callable[[Index, Index], Scalar],
    right: Callable[[Index, Index, Index], Scalar],
) -> Value:
    """`sizes` are M, the number of groups, N and K. `right` is indexed by the last three."""
    rows, groups, columns, k_size = sizes
    if 0 in sizes:
        return ctx.full((rows, columns), 0, DType.F32)
    row, _, *at = axes((rows, columns, groups, columns, k_size))
    node = Grouped((rows, columns), DType.F32, ctx.device, groups, k_size, group(row), left(row, at[-1]), right(*at))
    return Value(ctx.builder.add(node))


def _start_of(ends: Value, group: Index) -> Scalar:
    return select(position(group) > 0, ends[(group - 1) % ends.shape[0],].to(DType.I64), 0)


def _end_of(ends: Value, group: Index, least: Scalar | int) -> Scalar:
    end = ends[group,].to(DType.I64)
    return Ensure(end >= least, end, "the offsets of a grouped matmul run backwards")


def _groups_of(ctx: Context, ends: Value, rows: Index) -> Callable[[Index], Scalar]:
    """A row past the last end, which eager leaves as it finds it, goes with the last group."""

    def passed(at: Shape, group: Shape) -> Scalar:
        return (_end_of(ends, group[0], _start_of(ends, group[0])) <= position(at[0])).to(DType.I64)

    counts = Value(ctx.builder.reduce("add", [rows], ends.shape, passed))
    return lambda row: apply("min", counts[row,], position(ends.shape[0] - 1))


def _ragged(ctx: Context, a: Value, b: Value, offs: Value) -> Value | None:
    """On a GPU's tensor cores, if only the ragged dimension is symbolic."""
    if a.ndim == 3:  # the groups are of columns: the same, transposed
        total = _ragged(ctx, permuted(ctx, b, [1, 0]), permuted(ctx, a, [0, 2, 1]), offs)
        return total and permuted(ctx, total, [1, 0])
    groups, (rows, size_k), columns = offs.shape[0], a.shape, b.shape[-1]
    length, other = (rows, size_k) if b.ndim == 3 else (size_k, rows)
    is_static = all(isinstance(size, int) and size > 1 for size in (other, columns))
    has_groups = isinstance(groups, int) and 0 < groups <= _MOST_GROUPS
    if a.dtype is not b.dtype or a.dtype.size != 2 or not is_static or not has_groups or length in (0, 1):
        return None
    ends = ctx.map([groups], lambda at: _end_of(offs, at[0], _start_of(offs, at[0])).to(DType.I32))
    if b.ndim == 3:
        m, _, g, n, k = axes((rows, columns, groups, columns, size_k))
        operands = ends[g,].to(DType.I64), a[m, k], b[g, k, n]
        node = RaggedM((rows, columns), DType.F32, ctx.device, size_k, *operands, groups, columns)
        return Value(ctx.builder.add(node))
    g, m, n, k = axes((groups, rows, columns, size_k))
    operands = ends[g,].to(DType.I64), a[m, k], b[k, n]
    return Value(ctx.builder.add(RaggedK((groups, rows, columns), DType.F32, ctx.device, size_k, *operands)))


@lowers("_grouped_mm")
def grouped_matmul(
    ctx: Context, a: Value, b: Value, offs: Value | None = None, bias: Value | None = None, out_dtype: Any = None
) -> Any:
    if bias is not None:
        return NotImplemented
    if offs is None:
        return matmul(ctx, a, b)
    if ctx.target.is_simt and (ragged := _ragged(ctx, a, b, offs)):
        generated, at = ctx.cast(ragged, ctx.out.dtype), axes(ragged.shape)
        if not ctx.options.libraries:
            return generated
        body = Candidates.body_of(generated[at], call_eager(ctx, ctx.args, ctx.kwargs, "library")[at])
        return Value(ctx.builder.add(Candidates(generated.shape, generated.dtype, ctx.device, body)))
    if ctx.device != "cpu" and ctx.options.libraries:
        return call_eager(ctx, ctx.args, ctx.kwargs, "library")
    if b.ndim == 3:
        sizes: Shape = a.shape[0], b.shape[0], b.shape[2], a.shape[1]
        total = _grouped(ctx, sizes, _groups_of(ctx, offs, sizes[0]), lambda m, k: a[m, k], lambda g, n, k: b[g, k, n])
        return ctx.cast(total, ctx.out.dtype)
    if a.ndim == 3:  # the groups are of columns: the same, transposed
        sizes = b.shape[1], *a.shape
        total = _grouped(ctx, sizes, _groups_of(ctx, offs, sizes[0]), lambda n, k: b[k, n], lambda g, m, k: a[g, m, k])
        return ctx.result(lambda at: total[at[::-1]])

    def within(x: Scalar, group: Index, k: Index) -> Scalar:
        return select((_start_of(offs, group) <= position(k)) & (position(k) < _end_of(offs, group, 0)), x, 0)

    def left(at: Shape, k: Shape) -> Scalar:
        return within(a[at[1], *k], at[0], k[0])

    total = contract(ctx, ctx.out.shape, a.shape[1:], left, lambda at, k: within(b[*k, at[2]], at[0], k[0]))
    return ctx.cast(total, ctx.out.dtype)


@lowers("castiron::mxfp4_experts")
def mxfp4_experts(
    ctx: Context,
    x: Value,
    chosen: Value,
    weights: Value,
    gate_up_blocks: Value,
    gate_up_scales: Value,
    gate_up_bias: Value,
    down_blocks: Value,
    down_scales: Value,
    down_bias: Value,
    alpha: float,
    limit: float,
) -> Any:
    (tokens, top), experts = chosen.shape, down_blocks.shape[0]
    if not isinstance(top, int) or not isinstance(alpha, int | float) or not isinstance(limit, int | float):
        return NotImplemented
    if interval(tokens * top)[1] == 0:
        return ctx.full(x.shape, 0, x.dtype)

    def matmul(left: Value, share: int, blocks: Value, scales: Value, bias: Value, gate: Swiglu | None) -> Value:
        """A row for each token and each of its experts."""
        shape, k_size = (tokens * top, blocks.shape[1] // (2 if gate else 1)), left.shape[1]
        row, _, g, n, k = axes((*shape, *blocks.shape[:2], k_size))
        expert = chosen[row // top, row % top].to(DType.I64)
        group = apply("max", apply("min", expert, position(experts - 1)), 0)
        if gate:  # the first matmul checks for both
            group = Ensure(group.eq(expert), group, "a token's expert is out of range")
        operands = group, left[row // share, k], blocks[g, n, k // BLOCK, k % BLOCK // 2]
        node = Grouped(shape, DType.F32, ctx.device, experts, k_size, *operands, share, scales[g, n, k // BLOCK])
        return Value(ctx.builder.add(replace(node, bias=bias[g, n], gate=gate)))

    hidden = ctx.cast(matmul(x, top, gate_up_blocks, gate_up_scales, gate_up_bias, Swiglu(alpha, limit)), x.dtype)
    total = matmul(hidden, 1, down_blocks, down_scales, down_bias, None)
    shares = ctx.map(total.shape, lambda at: (total[at] * weights[at[0] // top, at[0] % top].to(DType.F32)).to(x.dtype))

    def share(at: Shape, number: Index) -> Scalar:
        return shares[at[0] * top + number, at[1]].to(DType.F32)

    if top > _MOST_UNROLLED:
        return ctx.cast(Value(ctx.builder.reduce("add", x.shape, [top], lambda at, n: share(at, *n))), x.dtype)
    return ctx.result(lambda at: sum((share(at, n) for n in range(1, top)), share(at, 0)))
