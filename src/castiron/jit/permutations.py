"""A rewrite of the joint graph: sums that scatter by a permutation become gathers by its inverse.

A mixture of experts sorts its rows, and the backward of each gather in that order is such a sum. Only the joint graph
knows that the saved order is a permutation. The gathers need no atomics, so they give the same bits every time.
"""

import operator
from functools import partial

import torch
from torch.fx import GraphModule, Node

from castiron.compat.joint import is_contiguous, surely_equal
from castiron.frontend.rewriting import insert_before, replace, sizes_of, without_aliases

aten = torch.ops.aten

_SORTS = (aten.sort.default, aten.sort.stable)
_ARGSORTS = (aten.argsort.default, aten.argsort.stable)
_ZEROS = (aten.new_zeros.default, aten.zeros.default, aten.zeros_like.default)


def _is_sorted_order(node: Node) -> bool:
    is_second = node.target is operator.getitem and node.args[1] == 1
    is_order = node.target in _ARGSORTS or (is_second and node.all_input_nodes[0].target in _SORTS)
    return bool(is_order and node.meta["val"].ndim == 1)


def _row_scatter(node: Node) -> tuple[Node, Node, Node, bool] | None:
    """If it writes a whole row for each of a list of indices: the base, those, the rows, and whether it adds them."""
    match node.args:
        case (Node() as base, [Node() as index], Node() as rows, *adds) if node.target is aten.index_put.default:
            found = base, without_aliases(index), rows, any(adds)
        case (Node() as base, 0, Node() as index, Node() as rows) if node.target is aten.index_add.default:
            found = base, without_aliases(index), rows, True
        case _:
            return None
    whole, order, part = (x.meta["val"] for x in found[:3])
    fits = order.ndim == 1 and whole.ndim == part.ndim > 0 and whole.dtype == part.dtype and not node.kwargs
    return found if fits and all(map(surely_equal, part.shape, (*order.shape, *whole.shape[1:]))) else None


def _divided(index: Node) -> tuple[Node, int]:
    """The numbers that are divided to give the index, and by what."""
    rounds = index.target is aten.div.Tensor_mode and index.kwargs.get("rounding_mode") in ("floor", "trunc")
    match index.args:
        case (Node() as numbers, int(divisor)) if rounds or index.target is aten.floor_divide.default:
            return without_aliases(numbers), divisor
    return index, 1


class _Permutations:
    def __init__(self) -> None:
        self._inverses: dict[Node, Node] = {}

    def __contains__(self, node: Node) -> bool:
        return node in self._inverses or _is_sorted_order(node)

    def note_inverse(self, node: Node, order: Node, values: Node) -> None:
        """`node` has had `values` written at `order`."""
        counts = values.target is aten.arange.default and values.meta["val"].dtype in (torch.int32, torch.int64)
        if counts and order in self and surely_equal(node.meta["val"].shape[0], order.meta["val"].shape[0]):
            self._inverses.setdefault(order, node)
            self._inverses[node] = order

    def inverse(self, order: Node) -> Node:
        """A new one is made beside the sort, where later passes can see that its writes don't collide."""
        if order not in self._inverses:
            anchor = order.next
            add, value = partial(insert_before, anchor), order.meta["val"]
            numbers = add(aten.arange.default, *sizes_of(anchor, order), dtype=value.dtype, device=value.device)
            self._inverses[order] = add(aten.index_put.default, add(aten.empty_like.default, numbers), [order], numbers)
        return self._inverses[order]


def gather_by_inverses(joint: GraphModule) -> None:
    permutations = _Permutations()
    for node in list(joint.graph.nodes):
        if not (scatter := _row_scatter(node)):
            continue
        (base, index, rows, adds), value = scatter, node.meta["val"]
        if not adds:
            permutations.note_inverse(node, index, rows)
            continue
        order, share = _divided(index)
        if order not in permutations or not surely_equal(value.shape[0] * share, rows.meta["val"].shape[0]):
            continue
        if not value.is_floating_point() or not is_contiguous(value) or not is_contiguous(rows.meta["val"]):
            continue
        add = partial(insert_before, node)
        new = add(aten.index_select.default, rows, 0, permutations.inverse(order))
        if share > 1:
            tokens, *rest = sizes_of(node, base)
            new = add(aten.sum.dim_IntList, add(aten.view.default, new, [tokens, share, *rest]), [1])
        replace(node, new if base.target in _ZEROS else add(aten.add.Tensor, base, new))
