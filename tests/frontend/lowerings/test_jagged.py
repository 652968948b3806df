"""Padding jagged rows and back, and bags of embeddings."""

import re

import pytest
import torch
import torch.nn.functional as F

import castiron
from helpers import ROOT
from helpers.scheduling import Compiled, check

to_padded = torch.ops.aten._jagged_to_padded_dense_forward
to_jagged = torch.ops.aten._padded_dense_to_jagged_forward
OFFSETS = torch.tensor([0, 3, 3, 8, 9, 9])


def test_padding_joins_its_neighbours(machine):
    def fn(values, offsets):
        return to_padded(values * 3, [offsets], [4], -1.5).softmax(-1)

    assert len(check(fn, (torch.randn(9, 8), OFFSETS), machine=machine, strict=True).launches) == 1


def test_back_to_jagged_with_and_without_the_total(machine):
    def fn(dense, offsets):
        return to_jagged(dense * 2, [offsets], 9) + 1, to_jagged(dense[..., :1] + 1, [offsets])

    check(fn, (torch.randn(5, 6, 3), OFFSETS), machine=machine, strict=True)


def test_nested_tensors_with_gradients(machine):
    def fn(values, offsets):
        nested = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=5)
        return nested.sin().to_padded_tensor(0.5, (5, 5, 4)).cumsum(1), nested.softmax(1).values()

    check(fn, (torch.randn(9, 4, requires_grad=True), OFFSETS), machine=machine, strict=True)


def test_nested_tensors_as_arguments_and_results(device):
    def fn(nested):
        return nested.cos().to_padded_tensor(0.0) * 2, nested * 2

    compiled = torch.compile(fn, backend="castiron", fullgraph=True, options={"strict": True})
    for lengths in ([3, 5, 2], [2, 0, 7]):
        rows = [torch.randn(n, 4, device=device) for n in lengths]
        nested = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
        seen = [
            (padded, doubled.values(), torch.autograd.grad(padded.sum(), nested)[0].values())
            for padded, doubled in (compiled(nested), fn(nested))
        ]
        torch.testing.assert_close(*seen)


def test_a_row_is_padded_sorted_scanned_scattered_and_reduced_in_one_kernel(machine):
    def fn(values, offsets):
        padded = to_padded(values, [offsets], [6], 9.0)[..., 0]
        ordered, order = padded.sort(stable=True)
        return (torch.zeros_like(padded).scatter_add(1, order // 2, ordered.cumsum(1)) * padded).sum(1)

    assert len(check(fn, (torch.randn(9, 1), OFFSETS), machine=machine, strict=True).launches) == 1


@pytest.mark.parametrize(
    ("fn", "launches"),
    [
        (lambda x, w: torch.cat([(x @ w).tanh(), (x @ w.t()).relu()], 1), 2),
        (lambda x, w: torch.cat([x.sum(0), w.amax(1)]), 2),
        (lambda x, w: torch.cat([x.softmax(1), w.cumsum(1)]), 2),
        (lambda x, w: torch.cat([x.softmax(1), x.cumsum(1), x.sort().values], 1), 1),
    ],
)
def test_producers_write_straight_into_a_join(machine, fn, launches):
    compiled = check(fn, (torch.randn(24, 32), torch.randn(32, 32)), machine=machine, strict=True)
    assert len(compiled.launches) <= launches


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_gradients(machine, mode):
    def fn(table, ids, offsets, weights):
        plain = F.embedding_bag(
            ids, table, offsets[:-1], mode=mode, per_sample_weights=weights if mode == "sum" else None
        )
        padded = F.embedding_bag(ids, table, offsets, mode=mode, include_last_offset=True, padding_idx=2)
        return plain * padded + weights.sum()

    ids = torch.tensor([1, 2, 1, 0, 6, 2, 5, 5, 2])
    args = torch.randn(7, 19, requires_grad=True), ids, OFFSETS, torch.randn(9, requires_grad=True)
    check(fn, args, machine=machine, strict=True, dynamic=mode == "mean")


@pytest.mark.parametrize(
    "fn",
    [
        lambda offsets: to_padded(torch.ones(9, 2), [offsets], [4]),
        lambda offsets: to_jagged(torch.ones(3, 9, 2), [offsets], 9),
        lambda offsets: F.embedding_bag(torch.arange(9), torch.ones(9, 2), offsets, include_last_offset=True),
    ],
)
def test_bad_offsets_are_errors(fn):
    compiled = Compiled(fn, "cpu")
    for offsets in ([0, 6, 3, 9], [0, 3, 6, 10], [-1, 3, 6, 9], [0, 2**62, -(2**62), 9]):
        with pytest.raises(RuntimeError, match="offset"):
            compiled.run(torch.tensor(offsets))
    assert torch.equal(compiled.run(torch.tensor([0, 3, 6, 9])), fn(torch.tensor([0, 3, 6, 9])))


def test_the_documented_custom_operator_is_fused_both_ways():
    page = (ROOT / "docs" / "guide" / "jagged.md").read_text()
    names = {}
    exec(next(code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "custom_op" in code), names)

    def fn(values, offsets):
        return names["jagged_to_padded_dense"](values * 2, offsets, 4, 0.0).relu()

    values = torch.randn(9, 64, requires_grad=True)
    check(fn, (values, OFFSETS), machine="cpu", strict=True)
    assert castiron.explain(fn, values.detach(), OFFSETS).launches == 1


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_more_bags_than_a_gpu_holds_at_once(machine, mode):
    bags = 70 if machine == "interpreted-gpu" else 5000
    offsets = F.pad(torch.randint(40, (bags,)).cumsum(0), (1, 0))
    args = torch.randint(50, (int(offsets[-1]),)), torch.randn(50, 48), offsets[:-1]
    check(lambda ids, table, offsets: F.embedding_bag(ids, table, offsets, mode=mode), args, machine=machine)
