"""Hands a plain matmul to the vendor's library, through PyTorch."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from castiron.errors import CastironError
from castiron.ir.builder import Builder, bind_axes, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Call, Contract, Empty, Map, Node, Result, Stored
from castiron.ir.index import Index, Var, leaves
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.operators import Host
from castiron.ir.scalar import Apply, Load, Scalar, const, rewrite, walk

_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)


@dataclass(frozen=True)
class LibraryMatmul:
    """left @ right, plus a bias if there is a third operand. With `widen`, 16-bit operands give float32."""

    widen: bool = False

    def __call__(self, left: Any, right: Any, bias: Any = None) -> Sequence[Any]:
        if bias is not None:
            return (bias.addmm(left, right),)
        if not self.widen:
            return (left.mm(right) if left.ndim == 2 else left.bmm(right),)
        import torch

        function = torch.mm if left.ndim == 2 else torch.bmm
        return (function(left, right, torch.float32) if left.is_cuda else function(left.float(), right.float()),)

    def into(self, result: Any, left: Any, right: Any, bias: Any = None) -> Sequence[Any]:
        """The same on a GPU, written to a tensor that a CUDA graph's caller has allocated."""
        import torch

        if bias is not None:
            torch.addmm(bias, left, right, out=result)
        else:
            (torch.mm if left.ndim == 2 else torch.bmm)(left, right, *[torch.float32] * self.widen, out=result)
        return ()


@dataclass(frozen=True)
class UsersMatmul:
    """Calls `name`, which is "module:function", with left, right and a bias or None."""

    name: str

    def __call__(self, left: Any, right: Any, bias: Any = None) -> Sequence[Any]:
        result = pkgutil.resolve_name(self.name)(left, right, bias)
        wanted = (*left.shape[:-1], right.shape[-1]), left.dtype, left.device
        if tuple(getattr(result, field, None) for field in ("shape", "dtype", "device")) != wanted:
            raise CastironError(f"{self.name} must return a tensor with the shape, dtype and device {wanted}")
        return (result.contiguous(),)


def moves_within(scalar: Scalar, allowed: Sequence[Index]) -> bool:
    """Whether the scalar is a load whose position depends on no other axes."""
    if not isinstance(scalar, Load) or scalar.children:
        return False
    return all(leaf in allowed for index in scalar.indices for leaf in leaves(index) if isinstance(leaf, Var))


def is_plain(node: Contract) -> bool:
    """Whether it is a matmul of two matrices of one float dtype, or of two batches of them."""
    if len(node.extents) != 1 or len(node.shape) not in (2, 3):
        return False
    *batch, m, n, k = axes(node.space)
    same = node.left.dtype is node.right.dtype in _FLOATS and node.dtype is node.left.dtype.widened
    return same and moves_within(node.left, (*batch, m, k)) and moves_within(node.right, (*batch, k, n))


def library_epilogue(node: Contract, reader: Node) -> tuple[Scalar | None] | None:
    """If a library can make `reader` as it makes the matmul, a tuple of the bias or of None."""
    if not isinstance(reader, Map) or reader.shape != node.shape or reader.dtype is not node.left.dtype:
        return None
    total, body = Load(node, axes(node.shape)), reader.body
    body = body.operands[0] if isinstance(body, Apply) and body.op == "cast" else body
    if body == total:
        return (None,)
    if isinstance(body, Apply) and body.op == "add" and body.operands[0] == total and len(node.shape) == 2:
        bias = body.operands[1]
        bias = bias.operands[0] if isinstance(bias, Apply) and bias.op == "cast" else bias
        if bias.dtype is reader.dtype and moves_within(bias, axes(node.shape)):
            return (bias,) if all(part.node is not node for part in walk(bias) if isinstance(part, Load)) else None
    return None


def padded_size(size: Index) -> Index:
    """The library is several times slower on rows that aren't multiples of 16 bytes, and fastest on those of 128.

    Only a long row is padded that far, by a sixteenth at most.
    """
    if not isinstance(size, int) or size % 8 == 0:
        return size
    return size + -size % (64 if size > 1024 else 8)


class Library:
    """Adds calls to one graph. An operand that two of them pad is padded once."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._padded: dict[tuple[Shape, Shape, Scalar], Node] = {}

    def _pad(self, shape: Shape, sizes: Shape, element: Callable[[Shape], Scalar]) -> Node:
        """The data and the zeros are written apart, so that whatever computes the data needs no guard."""
        builder, body = self._builder, element(axes(shape))
        if (shape, sizes, body) not in self._padded:
            node: Node = builder.add(Empty(sizes, body.dtype, builder.device))
            for dim, (size, padded) in enumerate(zip(shape, sizes, strict=True)):
                strip = (*sizes[:dim], padded - size, *sizes[dim + 1 :])
                target = tuple(index + size * (n == dim) for n, index in enumerate(axes(strip)))
                node = builder.update(node, strip, lambda _: target, lambda _: const(0, body.dtype))  # noqa: B023
            self._padded[shape, sizes, body] = builder.update(node, shape, lambda at: at, element)
        return self._padded[shape, sizes, body]

    def _matrix(
        self, node: Contract, sizes: Shape, scalar: Scalar, dims: Sequence[int], transposed: bool = False
    ) -> Stored:
        """The scalar over some of the node's axes. If `transposed`, the last but one of them runs along memory."""

        def turn(items: Sequence[Any]) -> tuple[Any, ...]:
            return (*items[:-2], items[-1], items[-2]) if transposed else tuple(items)

        def element(at: Shape) -> Scalar:
            position = dict(zip(dims, at, strict=True))
            return rewrite(scalar, bind_axes(node.space, [position.get(dim, 0) for dim in range(len(node.space))]))

        shape, padded = (tuple(space[dim] for dim in dims) for space in (node.space, sizes))
        if shape == padded:
            return Stored(self._builder.map(shape, element), None)
        copy = self._pad(turn(shape), turn(padded), lambda at: element(turn(at)))
        return Stored(self._builder.map(padded, lambda at: load(copy, turn(at))), None)

    def call(self, node: Contract, reader: Node | None, padded_layout: str | None = None, function: str = "") -> Node:
        """The value of a plain matmul, or of a reader of it that is a `library_epilogue`.

        To have odd sizes padded, give the layout: for each operand, "k" if the sum runs along its memory.
        """
        *batch, m, n, k = range(len(node.space))
        left_along, right_along = (letter == "k" for letter in padded_layout or "k-")
        along_memory = {n, k if left_along else m, k if right_along else n} if padded_layout else set()
        sizes = tuple(padded_size(size) if dim in along_memory else size for dim, size in enumerate(node.space))
        operands = [
            self._matrix(node, sizes, node.left, (*batch, m, k), not left_along),
            self._matrix(node, sizes, node.right, (*batch, k, n), right_along),
        ]
        (bias,) = (reader and library_epilogue(node, reader)) or (None,)
        if bias is not None:  # only a bias of one dimension is added by the matmul's own kernel
            operands.append(
                self._matrix(node, sizes, bias, (n,) if moves_within(bias, axes(node.shape)[1:]) else (m, n))
            )
        dtype, builder = (reader or node).dtype, self._builder
        name = "aten.bmm.default" if batch else "aten.mm.default" if bias is None else "aten.addmm.default"
        host = Host(
            name, "library", UsersMatmul(function) if function else LibraryMatmul(widen=dtype is not node.left.dtype)
        )
        call = builder.add(Call((), DType.BOOL, node.device, host, tuple(operands), (), 1))
        result = builder.add(Result(sizes[:-1], dtype, node.device, call, 0, dense_strides(sizes[:-1])))
        return builder.map(node.shape, lambda at: load(result, at))
