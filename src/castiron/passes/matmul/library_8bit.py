"""Hands a matmul of int8 or fp8 matrices to the vendor's library, through PyTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from castiron.ir.builder import Builder, bind_axes
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Contract, Map, Node, Result, Stored
from castiron.ir.index import Index, estimate
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.operators import Host
from castiron.ir.scalar import Apply, Const, Load, Scalar, rewrite
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import moves_within

# How much longer a generated fp8 matmul takes than the model says, beside the library's. Set from a few sizes on sm_90.
_FAST, _EXACT = 1.15, 1.7  # an exact one adds up the tensor cores' sums again in float32, and waits for each
_WGMMA_ROWS = 64  # with fewer, the weights' bytes decide the time
_SMALL = 1 << 26  # operations; with fewer, the launch does
_TRANSPOSING = 4.0  # the tensor cores take bytes only along K, so a generated kernel turns each tile; an estimate


@dataclass(frozen=True)
class IntegerMatmul:
    def __call__(self, left: Any, right: Any) -> Sequence[Any]:
        import torch

        return (torch.ops.aten._int_mm(left, right),)


@dataclass(frozen=True)
class ScaledMatmul:
    dtype: DType
    exact: bool

    def __call__(self, left: Any, right: Any, row_scales: Any, column_scales: Any, bias: Any = None) -> Sequence[Any]:
        import torch

        dtype = getattr(torch, self.dtype.label)
        return (torch.ops.aten._scaled_mm(left, right, row_scales, column_scales, bias, None, dtype, not self.exact),)


def slowdown(matmul: MatmulInfo, by_library: bool) -> float:
    """A factor on the modelled time. That of the library's int8 matmul is unknown, so only timing picks it."""
    if not matmul.problem.dtype.is_float:
        return math.inf if by_library else 1
    if by_library or matmul.problem.m < _WGMMA_ROWS or matmul.problem.operations < _SMALL:
        return 1
    return (_EXACT if matmul.problem.exact else _FAST) * (1 if matmul.layout == "kk" else _TRANSPOSING)


def _is_plain_matmul(node: Contract) -> bool:
    """With sizes that the library accepts. Tracing an fp8 matmul for a GPU guards symbolic ones to stay so."""
    if len(node.shape) != 2 or len(node.extents) != 1:
        return False
    if any((estimate(size) if node.left.dtype.is_float else size) % 16 != 0 for size in node.space[1:]):
        return False
    m, n, k = axes(node.space)
    return moves_within(node.left, (m, k)) and moves_within(node.right, (k, n))


def is_int8_matmul(node: Contract) -> bool:
    is_int8 = node.left.dtype is node.right.dtype is DType.I8 and node.dtype is DType.I32
    return is_int8 and _is_plain_matmul(node) and isinstance(node.shape[0], int) and node.shape[0] > 16


def _uncast(scalar: Scalar) -> Scalar:
    return scalar.operands[0] if isinstance(scalar, Apply) and scalar.op == "cast" else scalar


def _varies_within(scale: Scalar, allowed: Sequence[Index]) -> bool:
    return isinstance(scale, Const) or moves_within(scale, allowed)


def scaled_epilogue(node: Contract, reader: Node | None) -> tuple[Scalar, ...] | None:
    """If the library can make `reader` from a matmul in fp8: the scale of the rows, of the columns, and any bias."""
    if node.left.dtype not in (DType.F8E4M3, DType.F8E5M2) or node.right.dtype is not DType.F8E4M3:
        return None
    if not _is_plain_matmul(node) or not isinstance(reader, Map) or reader.shape != node.shape:
        return None
    (m, n), body = axes(node.shape), _uncast(reader.body)
    scaled, *added = body.operands if isinstance(body, Apply) and body.op == "add" else (body,)
    bias = list(map(_uncast, added))
    match scaled:
        case Apply("mul", (Apply("mul", (total, columns)), rows)) if total == Load(node, (m, n)):
            by_tensor = _varies_within(rows, ()) and _varies_within(columns, ())
            dtypes = (DType.BF16, DType.F16) if by_tensor else (DType.BF16,)
            if reader.dtype in dtypes and _varies_within(rows, (m,)) and _varies_within(columns, (n,)):
                if all(x.dtype is reader.dtype and moves_within(x, (n,)) for x in bias):
                    return rows, columns, *bias
    return None


def call_8bit_matmul(builder: Builder, node: Contract, reader: Node | None, exact: bool) -> Node:
    """The value of a matmul of integers, or of the `scaled_epilogue` of one in fp8."""
    rows, columns, k = node.space

    def stored(scalar: Scalar, shape: Shape, dims: Sequence[int], order: Sequence[int] | None = None) -> Stored:
        """`dims` says along which of the node's axes each dimension of `shape` runs."""
        place = dict(zip(dims, axes(shape), strict=True))
        body = rewrite(scalar, bind_axes(node.space, [place.get(dim, 0) for dim in range(3)]))
        return Stored(builder.map(shape, lambda _: body), dense_strides(shape, order))

    operands = [stored(node.left, (rows, k), (0, 2)), stored(node.right, (k, columns), (2, 1), (1, 0))]
    host, dtype = Host("aten._int_mm.default", "library", IntegerMatmul()), (reader or node).dtype
    if epilogue := scaled_epilogue(node, reader):
        by_tensor = all(_varies_within(scale, ()) for scale in epilogue[:2])
        shapes = ((1, 1), (1, 1)) if by_tensor else ((rows, 1), (1, columns))
        operands += [stored(scale, shape, (0, 1)) for scale, shape in zip(epilogue, shapes, strict=False)]
        operands += [stored(bias, (columns,), (1,)) for bias in epilogue[2:]]
        host = Host("aten._scaled_mm.default", "library", ScaledMatmul(dtype, exact))
    call = builder.add(Call((), DType.BOOL, node.device, host, tuple(operands), (), 1))
    return builder.add(Result(node.shape, dtype, node.device, call, 0, dense_strides(node.shape)))
