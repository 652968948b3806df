"""A backward's temporaries in the memory of saved activations. The interpreter donates every input that it may."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.program import View
from castiron.passes.matmul import select
from castiron.passes.matmul.plans import Plan
from helpers.scheduling import check


def replacements(compiled):
    return [buffer for buffer in compiled.programs[1].buffers if buffer.replaces is not None]


def classifier(x, weight, labels):
    return F.cross_entropy(x @ weight, labels)


def batch(rows, classes):
    weight = torch.randn(16, classes, requires_grad=True)
    return torch.randn(rows, 16, requires_grad=True), weight, torch.randint(classes, (rows,))


@pytest.fixture
def padded(monkeypatch):
    monkeypatch.setattr(select, "default_plan", lambda matmul: Plan("padded library"))


@pytest.mark.parametrize("dynamic", [False, None])
def test_padded_logits_are_saved_as_they_lie_and_replaced_by_their_gradient(machine, padded, dynamic):
    if machine == "cpu":
        pytest.skip("only a GPU's library pads")
    args = batch(96, 203)
    calls = [args] if dynamic is False else [args, batch(80, 203)]
    compiled = check(classifier, *calls, machine=machine, dynamic=dynamic, mode="reduce-overhead")
    for forward, backward in zip(compiled.programs[::2], compiled.programs[1::2], strict=True):
        assert [x.strides for x in forward.returns if isinstance(x, View) and x.shape[1:] == (203,)][-1] == (208, 1)
        assert [x.strides for x in backward.buffers if x.replaces is not None] == [(208, 1)]


def test_logits_that_the_user_sees_keep_their_strides(machine, padded):
    def with_logits(x, weight, labels):
        logits = x @ weight
        return F.cross_entropy(logits, labels), logits

    compiled = check(with_logits, batch(96, 203), machine=machine, mode="reduce-overhead")
    assert compiled.programs[0].returns[1].strides == (203, 1)


@pytest.mark.parametrize(
    ("mix", "count"),
    [(lambda y: y * y, 1), (lambda y: y * y.flip(0), 0), (lambda y: y * y.roll(1, 1), 0), (lambda y: y * y.T, 0)],
)
def test_an_activation_is_replaced_only_where_each_element_is_read_as_it_is_written(machine, mix, count):
    def loss(x, weight):
        return mix(x @ weight).sin().sum()

    args = [torch.randn(shape).div(4).requires_grad_() for shape in ((128, 16), (16, 128))]
    assert len(replacements(check(loss, args, machine=machine, mode="reduce-overhead", tolerance=1e-3))) == count


@pytest.mark.parametrize(("order", "count"), [((0, 1, 2), 1), ((0, 2, 1), 0)])
def test_a_gradient_may_have_another_shape_than_the_logits(machine, order, count):
    def loss(x, weight):
        y = x @ weight
        return (y.permute(order).contiguous() * y).sin().sum()

    args = [torch.randn(shape).div(4).requires_grad_() for shape in ((4, 64, 16), (16, 64))]
    assert len(replacements(check(loss, args, machine=machine, mode="reduce-overhead", tolerance=1e-3))) == count


def test_nothing_works_in_place_without_an_arena(machine):
    assert not replacements(check(classifier, batch(96, 203), machine=machine))
