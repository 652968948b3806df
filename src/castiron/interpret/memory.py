"""Tensors as raw memory, the way that compiled code sees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.interpret.operations import bits, torch_dtype
from castiron.ir.dtype import DType

_POISON = 0x7FFF  # repeated, this is NaN in every float type and a large integer


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def byte_span(tensor: Tensor) -> int:
    return _span(tensor.shape, tensor.stride()) * tensor.element_size()


def window(base: Tensor, dtype: DType, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """A strided view of the memory from the first element of `base` to its last. `offset` counts in `dtype`."""
    result = torch.empty(0, dtype=torch_dtype(dtype), device=base.device)
    if min(shape, default=0) < 0:
        raise InternalError(f"a tensor can't have the shape {list(shape)}")
    if 0 in shape:
        return result.as_strided(shape, [max(stride, 0) for stride in strides])
    start, misaligned = divmod(int(base.storage_offset()) * base.element_size(), dtype.size)
    if misaligned or min((offset, *strides)) < 0 or (offset + _span(shape, strides)) * dtype.size > byte_span(base):
        look = f"{dtype}{list(shape)} with strides {list(strides)} at offset {offset}"
        raise InternalError(f"{look} doesn't lie within its {byte_span(base)} bytes of memory")
    return result.set_(base.untyped_storage(), start + offset, tuple(shape), tuple(strides))


def returned_window(base: Tensor, dtype: DType, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """Like `window`, but anywhere in the storage: `as_strided` can return more of it than an argument covers."""
    storage = torch.empty(0, dtype=torch.uint8, device=base.device).set_(base.untyped_storage())
    return window(
        storage, dtype, shape, strides, offset + int(base.storage_offset()) * base.element_size() // dtype.size
    )


def flat(base: Tensor, dtype: DType) -> Tensor:
    return window(base, dtype, [byte_span(base) // dtype.size], [1])


def fresh(dtype: DType, shape: Sequence[int], strides: Sequence[int] | None = None) -> Tensor:
    """New memory, filled with values that stand out if they are ever used."""
    if strides is None:
        strides = torch.empty(tuple(shape), device="meta").stride()
    pairs = max(_span(shape, strides) * dtype.size + 1, 0) // 2
    return window(torch.full([pairs], _POISON, dtype=torch.int16, device="cpu"), dtype, shape, strides)


def from_bytes(data: bytes) -> Tensor:
    memory = fresh(DType.U8, [len(data)])
    memory.numpy().data[:] = data
    return memory


def overwrite(target: Tensor, values: Tensor) -> Tensor:
    """Copies exactly, even into a tensor that is broadcast."""
    once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
    bits(target)[once].copy_(bits(values)[once])
    return target


def check_layout(what: object, tensor: Tensor, dtype: DType, shape: Sequence[int], strides: Sequence[int]) -> None:
    """Raises unless a tensor from outside is laid out as the IR says. One of another dtype is read as raw memory."""
    if tensor.element_size() != dtype.size or tensor.dim() != len(shape):
        return
    pairs = zip(shape, strides, tensor.stride(), strict=True)
    if tensor.shape != tuple(shape) or (tensor.numel() and any(size != 1 and a != b for size, a, b in pairs)):
        found = f"{list(tensor.shape)} and {list(tensor.stride())}"
        raise InternalError(f"{what} should have shape {list(shape)} and strides {list(strides)}, but has {found}")
