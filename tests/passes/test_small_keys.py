"""Sorts whose keys are provably few become counting sorts on a GPU."""

import pytest
import torch

from castiron.ir.graph import Update
from castiron.passes.scatter import small_keys
from helpers.scheduling import check


@pytest.fixture
def counted(monkeypatch):
    calls, usual = [], small_keys._Counts
    monkeypatch.setattr(small_keys, "_Counts", lambda *args: calls.append(args) or usual(*args))
    return calls


@pytest.mark.parametrize("gpu", ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_order_is_stable_at_every_length(gpu, counted, dynamic):
    lengths = (700, 2, 64, 3001) if dynamic else (1024,)
    calls = [[torch.randint(-9, 30, (n,))] for n in lengths]
    check(lambda x: x.clamp(0, 11).sort(stable=True), *calls, machine=gpu, dynamic=dynamic)
    assert counted


def test_keys_that_may_be_negative_are_merged(counted):
    check(lambda x: x.clamp(-1, 11).sort(stable=True), [torch.randint(-9, 30, (700,))], machine="interpreted-gpu")
    assert not counted


def test_routing_has_no_long_serial_scatter_in_deterministic_mode(counted):
    def route(scores, rows):
        ordered, order = scores.topk(2).indices.flatten().sort(stable=True)
        others = torch.zeros(9, dtype=torch.int64).index_add(0, ordered, order)  # not a function of the keys alone
        return torch.histc(ordered.float(), 3, 1, 6), torch.empty_like(rows).index_copy(0, order, rows), others

    compiled = check(route, (torch.randn(333, 9), torch.randn(666, 4)), machine="interpreted-gpu", deterministic=True)
    updates = {node for launch in compiled.launches for nodes in launch.checked for node in nodes}
    assert sorted(x.extents for x in updates if isinstance(x, Update) and x.may_collide) == [(9,), (666,)]
