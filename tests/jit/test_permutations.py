"""Sums that scatter by a sorted order become gathers."""

import pytest
import torch

from castiron.jit import joint_passes
from helpers.scheduling import check

aten = torch.ops.aten


def order_of(keys):
    return keys.argsort(stable=True)


@pytest.mark.parametrize(
    ("fn", "scatters"),
    [
        (lambda x, keys: x[order_of(keys) // 3].sin(), 0),
        (lambda x, keys: x.index_select(0, keys[:6].sort().indices).sin(), 0),
        (lambda x, keys: x.index_add(0, order_of(keys) // 3, x.repeat(3, 1).sin()), 0),
        (lambda x, keys: x[order_of(keys) // 4].sin(), 1),  # some rows get fewer than others
        (lambda x, keys: x[order_of(keys[:4])].sin(), 1),
        (lambda x, keys: x[keys.sort().values // 3].sin(), 1),
        (lambda x, keys: x.index_add(0, order_of(keys) // 3, x.repeat(3, 1), alpha=2), 1),
    ],
)
def test_only_permutations_are_inverted(fn, scatters, monkeypatch):
    left, usual = [], joint_passes.gather_by_inverses

    def watched(joint):
        usual(joint)
        left.extend(joint.graph.find_nodes(op="call_function", target=aten.index_add.default))
        puts = joint.graph.find_nodes(op="call_function", target=aten.index_put.default)
        left.extend(node for node in puts if any(node.args[3:]))

    monkeypatch.setattr(joint_passes, "gather_by_inverses", watched)
    check(fn, (torch.randn(6, 5, requires_grad=True), torch.randperm(18)), machine="interpreted-cpu")
    assert len(left) == scatters
