"""Tensors as lowerings see them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from castiron.ir.builder import load
from castiron.ir.dtype import DType
from castiron.ir.graph import Node, Stored
from castiron.ir.index import Expr, Index, estimate, leaves, maximum, minimum
from castiron.ir.layout import Shape
from castiron.ir.scalar import Number, Scalar, const, position

TORCH_DTYPES = {dtype: getattr(torch, dtype.label) for dtype in DType}
DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
INTEGERS = {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}  # by width

At: TypeAlias = Sequence[Index]


def carrier(dtype: torch.dtype) -> DType:
    """The IR's dtype for PyTorch's. Complex numbers are pairs of reals, and what else it lacks is integers."""
    return DTYPES.get(dtype) or (DTYPES[dtype.to_real()] if dtype.is_complex else INTEGERS[dtype.itemsize])


class InvalidArguments(Exception):
    """Eager rejects these arguments, although tracing accepted them. The operator falls back, so that eager raises."""


def may_be_one(size: Index) -> bool:
    """A guard can make a size such as n // 4 be 1, as only its traced value shows.

    That value is the estimate only for PyTorch's s0, s1 and so on. The hint of any other symbol is a guess.
    """
    return estimate(size) == 1 or not all(leaf.name.startswith("s") for leaf in leaves(size))


def broadcast(place: Index, size: Index) -> Index:
    """The index at which a dimension of `size` is read, given that it may be broadcast."""
    if size == 1 or place == 0:
        return 0
    return minimum(place, size - 1) if may_be_one(size) else place


def common_size(sizes: Iterable[Index]) -> Index:
    """The size that these broadcast to."""
    common: Index = 1
    for size in dict.fromkeys(sizes):
        if not may_be_one(size):
            return size
        if size != 1:
            common = size if common == 1 else maximum(common, size) * minimum(minimum(common, size), 1)
    return common


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    return tuple(map(common_size, zip(*(padded(shape, rank) for shape in shapes), strict=True)))


@dataclass(frozen=True, eq=False)
class Meta:
    """A tensor's shape, strides, dtype and device in eager."""

    shape: Shape
    strides: Shape
    dtype: DType
    device: str
    fake: torch.Tensor
    foreign: torch.dtype | None = None  # the true dtype, where `dtype` only carries it

    @property
    def is_complex(self) -> bool:
        return self.foreign is not None and self.foreign.is_complex

    @property
    def node_shape(self) -> Shape:
        return (*self.shape, 2) if self.is_complex else self.shape

    @property
    def node_strides(self) -> Shape:
        return (*(2 * stride for stride in self.strides), 1) if self.is_complex else self.strides


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor. An operator's arguments have a `meta`, and what a lowering builds needs none."""

    node: Node
    meta: Meta | None = None
    base: Value | None = None  # for a view, the tensor whose memory it shares in eager

    @property
    def shape(self) -> Shape:
        """The node's shape, which for a complex tensor ends in an extra 2."""
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def device(self) -> str:
        return self.node.device

    @property
    def eager(self) -> Meta:
        assert self.meta is not None, "only an operator's arguments have a layout"
        return self.meta

    @property
    def owner(self) -> Value:
        return self.base or self

    @property
    def stored(self) -> Stored:
        """The tensor in memory with eager's strides, as the operand of a Call."""
        return Stored(self.node, self.meta.node_strides if self.meta else None)

    def __getitem__(self, at: Sequence[Index | Scalar]) -> Scalar:
        """The element at a position, which has an entry for each dimension."""
        return load(self.node, at)

    def at(self, at: At) -> Scalar:
        """The element at a position in a shape to which this one is broadcast."""
        shape = self.node.shape
        return load(self.node, [broadcast(i, size) for size, i in zip(shape, at[len(at) - len(shape) :], strict=True)])

    def wide(self, at: At) -> Scalar:
        """Like `at`, in the dtype that arithmetic is done in."""
        return self.at(at).to(self.dtype.widened)

    def dim(self, dim: int) -> int:
        """One of eager's dimensions, counted from the front."""
        rank = max(self.ndim - (self.meta is not None and self.meta.is_complex), 1)
        if not -rank <= dim < rank:
            raise InvalidArguments
        return dim % rank


Operand: TypeAlias = Value | Scalar | Expr | Number


def element(operand: Operand, at: At, dtype: DType) -> Scalar:
    """Any operand of a pointwise operator, broadcast and converted."""
    if isinstance(operand, Value):
        return operand.at(at).to(dtype)
    if isinstance(operand, Scalar):
        return operand.to(dtype)
    return position(operand).to(dtype) if isinstance(operand, Expr) else const(operand, dtype)


def promote(*operands: Operand) -> DType:
    """PyTorch's common dtype: tensors with dimensions count most, then those without, then numbers."""
    levels: list[torch.dtype | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Value):
            level, dtype = int(not operand.shape), TORCH_DTYPES[operand.dtype]
        elif isinstance(operand, float) or (isinstance(operand, Scalar) and operand.dtype.is_float):
            level, dtype = 2, torch.get_default_dtype()
        else:
            level, dtype = 2, torch.bool if isinstance(operand, bool | Scalar) else torch.int64
        known = levels[level]
        levels[level] = dtype if known is None or known is dtype else torch.promote_types(known, dtype)
    found = [DTYPES[dtype] for dtype in levels if dtype is not None]
    return max(found, key=lambda dtype: 2 * dtype.is_float + dtype.is_integer)


def replaced(items: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    """A shape or a position with one entry replaced by any number of others."""
    return (*items[:dim], *new, *items[dim + 1 :])


def inserted(items: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:dim], *new, *items[dim:])


def padded(shape: Sequence[Index], rank: int) -> Shape:
    """The shape padded with leading ones, or with its leading sizes dropped, to have this rank."""
    return (*[1] * (rank - len(shape)), *shape[max(len(shape) - rank, 0) :])


def flatten(tree: Any) -> Iterator[Any]:
    """The leaves of nested lists, tuples and dictionaries."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from flatten(item)
    else:
        yield tree


def map_leaves(function: Any, tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return function(tree)
