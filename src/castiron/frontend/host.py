"""The functions that run PyTorch operators from a compiled program. They can be pickled, and are on the hot path."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from castiron.compat.operators import direct_call, find_operator
from castiron.compat.tensors import storage_address
from castiron.errors import InternalError
from castiron.frontend.values import TORCH_DTYPES, carrier, flatten, map_leaves


def float_from_bits(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


def as_integer(number: bool | int | float) -> int:
    """A float becomes its bits."""
    return struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else int(number)


def from_carrier(value: Any, kind: Any) -> Any:
    """A tensor or an integer as the dtype or the Python type that it stands for."""
    if isinstance(kind, torch.dtype):
        return torch.view_as_complex(value) if kind.is_complex else value.view(kind)
    return float_from_bits(value) if kind is float else kind(value)


@dataclass(frozen=True)
class Transfer:
    device: str

    def __call__(self, tensor: torch.Tensor) -> tuple[torch.Tensor]:
        return (tensor.to(self.device, copy=True),)


@dataclass(frozen=True)
class Slot:
    """An argument that is known only at run time: one of the call's operands and sizes."""

    number: int
    kind: Any = None  # for `from_carrier`


@dataclass(frozen=True)
class Named:
    """An operator as an argument."""

    name: str


@dataclass(frozen=True)
class Wanted:
    """One of the operator's results that the program uses, and the dense form in which it expects it."""

    leaf: int
    dtype: torch.dtype
    device: str
    order: tuple[int, ...]
    shape: tuple[int, ...] | None  # these two, if they are static
    strides: tuple[int, ...] | None
    foreign: bool

    def conform(self, tensor: torch.Tensor | None, shared: bool, name: str) -> torch.Tensor:
        if tensor is None:  # some kernels leave out what their fake versions return
            return torch.zeros(self.shape or [0] * len(self.order), dtype=self.dtype, device=self.device)
        if tensor.ndim != len(self.order) or (self.shape is not None and tensor.shape != self.shape):
            if self.shape is not None and 0 in self.shape:  # scratch space that only the operator's backward reads
                return tensor
            raise InternalError(f"{name} returned the shape {tuple(tensor.shape)}, but PyTorch promised {self.shape}")
        unresolved = tensor.is_conj() or tensor.is_neg() or tensor.dtype is not self.dtype
        if shared or unresolved or tensor.storage_offset() or not tensor.permute(self.order).is_contiguous():
            tensor = torch.empty_permuted(tensor.shape, self.order, dtype=self.dtype, device=tensor.device).copy_(
                tensor
            )
        if not self.foreign:
            return tensor
        return torch.view_as_real(tensor) if self.dtype.is_complex else tensor.view(TORCH_DTYPES[carrier(self.dtype)])


@dataclass(frozen=True)
class Eager:
    """Calls an operator, and ensures that its results have the expected layouts and alias nothing."""

    name: str
    args: tuple[Any, ...] = field(compare=False)
    kwargs: dict[str, Any] = field(compare=False)
    spelling: str  # repr of the arguments, since 1, 1.0 and True are equal but give different results
    operands: int
    wanted: tuple[Wanted, ...]
    numbers: tuple[tuple[int, int | None], ...]  # what the call defines: a result, or one of its sizes
    copies: bool = False  # the program clones a result, which the operator may keep and write again

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_invoke"}

    @cached_property
    def _invoke(self) -> Callable[[Sequence[Any]], Any]:
        function = direct_call(find_operator(self.name))
        args, kwargs = map_leaves(
            lambda x: find_operator(x.name) if isinstance(x, Named) else x, (self.args, self.kwargs)
        )
        plain = [(n, arg.number) for n, arg in enumerate(args) if isinstance(arg, Slot) and arg.kind is None]

        def invoke_plain(values: Sequence[Any]) -> Any:
            filled = list(args)
            for n, number in plain:
                filled[n] = values[number]
            return function(*filled, **kwargs)

        def invoke_nested(values: Sequence[Any]) -> Any:
            def fill(leaf: Any) -> Any:
                if not isinstance(leaf, Slot):
                    return leaf
                return values[leaf.number] if leaf.kind is None else from_carrier(values[leaf.number], leaf.kind)

            return function(*map_leaves(fill, args), **map_leaves(fill, kwargs))

        slots = sum(isinstance(leaf, Slot) for leaf in flatten((args, kwargs)))
        return invoke_plain if slots == len(plain) else invoke_nested

    def __call__(self, *values: Any) -> list[Any]:
        returned = self._invoke(values)
        leaves: Sequence[Any] = (returned,) if isinstance(returned, torch.Tensor) else list(flatten(returned))
        taken = list(map(storage_address, values[: self.operands]))
        results: list[Any] = []
        for wanted in self.wanted:
            tensor = leaves[wanted.leaf]
            address = 0 if tensor is None else storage_address(tensor)
            shared = self.copies or address in taken
            as_promised = (
                tensor is not None
                and not shared
                and tensor.stride() == wanted.strides
                and tensor.shape == wanted.shape
                and tensor.dtype is wanted.dtype
                and tensor.data_ptr() == address
                and not (wanted.foreign or tensor.is_neg())
            )
            results.append(tensor if as_promised else wanted.conform(tensor, shared, self.name))
            taken.append(address)
        for leaf, dim in self.numbers:
            results.append(as_integer(leaves[leaf]) if dim is None else leaves[leaf].shape[dim])
        return results
