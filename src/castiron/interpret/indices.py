"""The values of indices, where a variable may stand for a whole tensor of integers."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from castiron.errors import InternalError
from castiron.ir.graph import Binding
from castiron.ir.index import Atom, Call, Index, Symbol


class Variables:
    """What each symbol and loop variable stands for."""

    def __init__(self, values: dict[Atom, Any] | None = None) -> None:
        self.values = values or {}

    def define(self, symbols: Iterable[Symbol], values: Iterable[Any]) -> None:
        for symbol, value in zip(symbols, map(int, values), strict=True):
            self.values[symbol] = value

    def bind(self, bindings: Sequence[Binding], args: Sequence[Any]) -> None:
        for binding in bindings:
            value = args[binding.argument]
            if binding.kind != "value":
                value = value.size(binding.dim) if binding.kind == "size" else value.stride(binding.dim)
            self.define([binding.symbol], [value])
        self.check_ranges(binding.symbol for binding in bindings)

    def check_ranges(self, symbols: Iterable[Symbol]) -> None:
        for symbol in symbols:
            value, low, high = self.values[symbol], symbol.low, symbol.high
            if (low is not None and value < low) or (high is not None and value > high):
                raise InternalError(f"{symbol} is {value}, outside its range of {low} to {high}")

    def __call__(self, index: Index) -> Any:
        """An int if only ints go into it, and else a tensor."""
        if isinstance(index, int):
            return index
        whole, tensors = 0, []
        for monomial, factor in index.terms.items():
            term = None
            for value in map(self._atom, monomial):
                if isinstance(value, int):
                    factor *= value
                else:
                    term = value if term is None else term * value
            if term is None:
                whole += factor
            else:
                tensors.append(term if factor == 1 else term * factor)
        return sum(tensors, whole) if whole or not tensors else sum(tensors[1:], tensors[0])

    def tensor(self, index: Index) -> Tensor:
        return torch.as_tensor(self(index), device="cpu")

    def ints(self, indices: Iterable[Index]) -> tuple[int, ...]:
        return tuple(map(self, indices))

    def _atom(self, atom: Atom) -> Any:
        if not isinstance(atom, Call):
            if atom not in self.values:
                raise InternalError(f"{atom} is used where it has no value")
            return self.values[atom]
        a, b = self(atom.a), self(atom.b)
        if atom.op in ("min", "max"):
            if isinstance(a, int) and isinstance(b, int):
                return min(a, b) if atom.op == "min" else max(a, b)
            return (torch.minimum if atom.op == "min" else torch.maximum)(torch.as_tensor(a), torch.as_tensor(b))
        if isinstance(b, int):
            return 0 if b == 0 else a // b if atom.op == "//" else a % b
        divisor = b.masked_fill(b == 0, 1)
        return (a // divisor if atom.op == "//" else a % divisor).masked_fill(b == 0, 0)


def counting(start: int, stop: int, dim: int, rank: int) -> Tensor:
    """The integers from `start` up to `stop`, along one dimension of a tensor of that rank."""
    return torch.arange(start, stop, device="cpu").view([stop - start if d == dim else 1 for d in range(rank)])
