"""Converts arguments and outputs whose types the IR lacks, at the boundary of a compiled graph."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from castiron.compat.operators import returns_view
from castiron.frontend.host import as_integer, from_carrier
from castiron.frontend.values import DTYPES, flatten


@dataclass(frozen=True)
class Boundary:
    """Converts on the way into and out of a compiled graph, with no copy. It can be pickled.

    Inside, a bool is 0 or 1, a float is its bits, a complex tensor is pairs of reals, and a tensor of any other dtype
    that the IR lacks is integers. Tensor arguments need nothing, since only their addresses are read.
    """

    numbers: tuple[int, ...]  # the arguments that are floats or bools
    returns: tuple[tuple[int, Any, bool, bool], ...]  # which, its type, and its conjugate and negative bits
    # Views of complex tensors. AOTAutograd regenerates each from its `_base`, which must not be the real-valued tensor.
    detached: tuple[int, ...] = ()

    def call(self, run: Callable[[list[Any]], Any], args: list[Any]) -> list[Any]:
        for n in self.numbers:
            args[n] = as_integer(args[n])
        results = list(run(args))
        for n, kind, conjugate, negative in self.returns:
            value = results[n] if kind is None else from_carrier(results[n], kind)
            value = value.detach() if n in self.detached else value
            value = value.conj() if conjugate else value
            results[n] = torch.ops.aten._neg_view(value) if negative else value
        return results


def _number_type(example: Any) -> type | None:
    if isinstance(example, float | torch.SymFloat):
        return float
    return bool if isinstance(example, bool | torch.SymBool) else None


def _owner(node: torch.fx.Node) -> torch.fx.Node:
    """The node whose memory this one shares."""
    while returns_view((source := node.all_input_nodes[0] if node.target is operator.getitem else node).target):
        node = source.all_input_nodes[0]
    return node


def boundary_of(gm: torch.fx.GraphModule) -> Boundary | None:
    """The conversions that `lower_graph`'s result needs in order to stand in for `gm`. Nearly always None."""
    arguments = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    numbers = tuple(n for n, example in enumerate(arguments) if _number_type(example))
    returns: list[tuple[int, Any, bool, bool]] = []
    detached: list[int] = []
    for n, returned in enumerate(flatten(gm.graph.output_node().args[0])):
        example = returned.meta.get("val") if isinstance(returned, torch.fx.Node) else returned
        if isinstance(example, torch.Tensor):
            if example.dtype not in DTYPES or example.is_neg():
                returns.append(
                    (n, None if example.dtype in DTYPES else example.dtype, example.is_conj(), example.is_neg())
                )
            if example.is_complex() and _owner(returned).meta["val"].is_complex():
                detached.append(n)
        elif kind := _number_type(example):
            returns.append((n, kind, False, False))
    return Boundary(numbers, tuple(returns), tuple(detached)) if numbers or returns else None
