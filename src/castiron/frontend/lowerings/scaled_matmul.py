"""Quantised matmuls. Per-tensor and per-row scales go in the epilogue, and per-block scales in the prologue."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import torch

from castiron.frontend.context import Context
from castiron.frontend.fallback import call_eager
from castiron.frontend.lowerings.matmul import contract
from castiron.frontend.registry import lowers
from castiron.frontend.values import Value
from castiron.ir.dtype import DType
from castiron.ir.index import Index, ceildiv, product
from castiron.ir.layout import Shape, unflatten
from castiron.ir.scalar import Scalar, apply, bitcast, position, select


class Recipe(IntEnum):
    """The numbers are those of `torch.nn.functional.ScalingType`."""

    TENSOR = 0
    ROW = 1
    BY_16 = 2
    BY_32 = 3
    BY_128 = 4
    SQUARE = 5


# The major compute capabilities on which the vendor's library supports each kind of block scale.
_IN_LIBRARY = {Recipe.BY_16: (10, 11, 12), Recipe.BY_32: (10, 11, 12), Recipe.BY_128: (9,), Recipe.SQUARE: (9,)}


def _flat(x: Value, number: Index) -> Scalar:
    return x[unflatten(number, x.shape)]


def _nibble(byte: Scalar, upper: Index) -> Scalar:
    return apply("shr", byte.to(DType.I32), position(4 * upper).to(DType.I32)) & 15


def _is_fp4(x: Value) -> bool:
    return x.eager.foreign is torch.float4_e2m1fn_x2


def _unpacked(x: Value, row: Index, k: Index, transposed: bool) -> Scalar:
    at = (row, k // 2 if _is_fp4(x) else k)
    stored = x[at[::-1] if transposed else at]
    if not _is_fp4(x):
        return stored
    code = _nibble(stored, k % 2)  # its bits, moved into a float16, are the value over 2**14
    bits = apply("shl", code & 7, 9) | apply("shl", code & 8, 12)
    return bitcast(bits.to(DType.I16), DType.F16).to(DType.F32) * 16384.0


def _swizzled_scale(scale: Value, row: Index, block: Index, blocks: Index) -> Scalar:
    """Scales lie in tiles of 128 rows by 4 blocks."""
    tile = row // 128 * ceildiv(blocks, 4) + block // 4
    stored = _flat(scale, tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4)
    if scale.eager.foreign is None:
        return stored.to(DType.F32)
    exponent = stored.to(DType.I32)  # e8m0
    bits = select(exponent.eq(0), 1 << 22, select(exponent.eq(255), 0x7FC00000, apply("shl", exponent, 23)))
    return bitcast(bits, DType.F32)


def _scaled_matmul(
    ctx: Context,
    matrices: Sequence[Value],
    scales: Sequence[Sequence[tuple[Recipe, Value]]],
    bias: Value | None,
    fast: bool,
) -> Any:
    """A scale by 128 is given as [row or column, block], and a square one as [block of those, block]."""
    if any(x.eager.foreign and not _is_fp4(x) for x in matrices) or ctx.out.foreign:
        return NotImplemented
    recipe = scales[0][0][0]
    if recipe in _IN_LIBRARY and ctx.device != "cpu" and ctx.options.libraries:
        if ctx.target.capability // 10 in _IN_LIBRARY[recipe]:
            return call_eager(ctx, ctx.args, ctx.kwargs, "library")
    k_size = matrices[0].shape[1] * (2 if _is_fp4(matrices[0]) else 1)

    def factor(side: int, at: Shape, k: Index) -> Scalar:
        value = _unpacked(matrices[side], at[side], k, side == 1)
        for recipe, scale in scales[side]:
            if recipe in (Recipe.BY_16, Recipe.BY_32):
                width = 16 if recipe is Recipe.BY_16 else 32
                found = _swizzled_scale(scale, at[side], k // width, ceildiv(k_size, width))
                value = (value.to(DType.F32) * found).to(DType.BF16)  # which holds every such product exactly
            elif recipe in (Recipe.BY_128, Recipe.SQUARE):
                value = value.to(DType.F32) * scale[at[side] // (128 if recipe is Recipe.SQUARE else 1), k // 128]
        return value

    exact = False if fast else None
    total = contract(
        ctx, ctx.out.shape, (k_size,), lambda at, k: factor(0, at, *k), lambda at, k: factor(1, at, *k), exact
    )

    def finish(at: Shape) -> Scalar:
        value = total[at]
        for side in (1, 0):
            for recipe, scale in scales[side]:
                if recipe in (Recipe.TENSOR, Recipe.ROW):
                    value = value * _flat(scale, at[side] if recipe is Recipe.ROW else 0).to(DType.F32)
        return value if bias is None else value + _flat(bias, at[1]).to(DType.F32)

    return ctx.result(finish)


def _transposed(ctx: Context, x: Value) -> Value:
    return ctx.map(x.shape[::-1], lambda at: x[at[::-1]])


@lowers("_scaled_mm", raw=True)
def scaled_matmul(
    ctx: Context,
    a: Value,
    b: Value,
    scale_a: Value,
    scale_b: Value,
    bias: Value | None = None,
    scale_result: Value | None = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
) -> Any:
    if scale_result is not None:  # PyTorch's devices and versions differ in what they do with it
        return NotImplemented if ctx.device == "cpu" else call_eager(ctx, ctx.args, ctx.kwargs, "library")
    blocks = ceildiv(a.shape[1], 128)
    scales = []
    for side, (scale, rows) in enumerate(((scale_a, a.shape[0]), (scale_b, b.shape[1]))):
        if scale.dtype is not DType.F32:
            recipe = Recipe.BY_32 if scale.eager.foreign else Recipe.BY_16
        elif product(scale.shape) == 1:
            recipe = Recipe.TENSOR
        elif scale.ndim != 2:
            return NotImplemented
        else:
            scale = _transposed(ctx, scale) if side else scale
            shapes = {(ceildiv(rows, 128), blocks): Recipe.SQUARE, (rows, blocks): Recipe.BY_128, (rows, 1): Recipe.ROW}
            if scale.shape not in shapes:
                return NotImplemented
            recipe = shapes[scale.shape[0], scale.shape[1]]
        scales.append([(recipe, scale)])
    return _scaled_matmul(ctx, (a, b), scales, bias, use_fast_accum)


@lowers("_scaled_mm_v2", raw=True)
def scaled_matmul_by_recipe(
    ctx: Context,
    a: Value,
    b: Value,
    scale_a: list[Value],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Value],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Value | None = None,
    out_dtype: Any = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Any:
    if contraction_dim:
        return NotImplemented
    scales = []
    for tensors, recipes, swizzles in ((scale_a, recipe_a, swizzle_a), (scale_b, recipe_b, swizzle_b)):
        if recipes[0] in (Recipe.BY_16, Recipe.BY_32) and list(swizzles[:1]) != [1]:
            return NotImplemented
        pairs = zip(map(Recipe, recipes), tensors, strict=True)
        scales.append([(recipe, _transposed(ctx, x) if recipe is Recipe.SQUARE else x) for recipe, x in pairs])
    return _scaled_matmul(ctx, (a, b), scales, bias, use_fast_accum)


@lowers("_weight_int8pack_mm")
def int8_weight_matmul(ctx: Context, x: Value, weight: Value, scales: Value) -> Any:
    total = contract(
        ctx, ctx.out.shape, x.shape[1:], lambda at, k: x[at[0], *k], lambda at, k: weight[at[1], *k].to(x.dtype)
    )
    return ctx.result(lambda at: total[at] * scales[at[1:]].to(total.dtype))


@lowers("_weight_int4pack_mm_for_cpu")
def int4_weight_matmul(ctx: Context, x: Value, packed: Value, group: int, scales_and_zeros: Value) -> Any:
    """PyTorch packs the weights in blocks of columns, whose form depends on the instructions that it runs with."""
    block = {"AVX512": 64, "AVX2": 32}.get(torch.backends.cpu.get_cpu_capability())
    k_size, columns = x.shape[1], ctx.out.shape[1]
    if block is None or columns % block != 0 or not isinstance(group, int):
        return NotImplemented
    half = block // 2

    def weight(at: Shape, k: Shape) -> Scalar:
        n = at[1]
        code = _nibble(_flat(packed, (n // block * k_size + k[0]) * half + n % half), n % block // half)
        scale, zero = (scales_and_zeros[k[0] // group, n, part].to(DType.F32) for part in range(2))
        return apply("fma", (code - 8).to(DType.F32), scale, zero)

    total = contract(ctx, ctx.out.shape, (k_size,), lambda at, k: x[at[0], *k].to(DType.F32), weight)
    return ctx.cast(total, ctx.out.dtype)
