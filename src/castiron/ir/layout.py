"""Shapes, strides and the conversions between a position and an offset."""

from collections.abc import Sequence
from typing import TypeAlias

from castiron.ir.index import Index, Var, estimate, floordiv, maximum, minimum, modulo, product, recombine, total

Shape: TypeAlias = tuple[Index, ...]


def axes(shape: Sequence[Index]) -> Shape:
    """The variables that range over a shape. Along a dimension of size one the position is simply 0."""
    return tuple(0 if size == 1 else Var(f"i{n}", size) for n, size in enumerate(shape))


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps. `order` lists the dimensions from outermost to innermost."""
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def stride_order(strides: Sequence[Index]) -> tuple[int, ...]:
    """Dimensions from outermost to innermost. A broadcast one counts as outermost."""
    return tuple(sorted(range(len(strides)), key=lambda dim: -(abs(estimate(strides[dim])) or float("inf"))))


def same_strides(shape: Sequence[Index], a: Sequence[Index], b: Sequence[Index]) -> bool:
    return 0 in shape or all(size == 1 or x == y for size, x, y in zip(shape, a, b, strict=True))


def is_dense(shape: Sequence[Index], strides: Sequence[Index]) -> bool:
    return same_strides(shape, strides, dense_strides(shape, stride_order(strides)))


def offset(position: Sequence[Index], strides: Sequence[Index]) -> Index:
    return recombine(total(index * stride for index, stride in zip(position, strides, strict=True)))


def unflatten(flat: Index, shape: Sequence[Index]) -> Shape:
    """The position of element number `flat`, counting with the last dimension fastest."""
    position: list[Index] = []
    outermost = True
    for size, stride in zip(shape, dense_strides(shape), strict=True):
        whole = 0 if size == 1 else floordiv(flat, stride)
        position.append(whole if outermost else modulo(whole, size))
        outermost = outermost and size == 1
    return tuple(position)


def span(shape: Sequence[Index], strides: Sequence[Index]) -> Index:
    """How many elements lie from the first to the last, gaps included."""
    if is_dense(shape, strides):
        return product(shape)
    reach = 1 + total((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return maximum(reach, 0) * minimum(product(shape), 1)
