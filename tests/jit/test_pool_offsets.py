"""Max pooling saves a byte for each window."""

import pytest
import torch
import torch.nn.functional as F

from castiron.frontend.lowerings.pool_offsets import BACKWARD, OFFSETS
from castiron.ir.dtype import DType
from helpers.scheduling import check

POOLS = {
    "resnet": (lambda x: F.max_pool2d(x, 3, 2, 1), (2, 5, 9, 12)),
    "no batch": (lambda x: F.max_pool2d(x, 2), (3, 7, 8)),
    "dilated": (lambda x: F.max_pool2d(x, (3, 2), (1, 2), (1, 0), (2, 3), ceil_mode=True), (2, 3, 9, 12)),
    "wide": (lambda x: F.max_pool2d(x, 13, 4, 6), (1, 2, 15, 14)),
    "one dimension": (lambda x: F.max_pool1d(x, 4, 3, 1), (2, 3, 20)),
    "three dimensions": (lambda x: F.max_pool3d(x, (2, 3, 2), 2, 1), (2, 3, 5, 6, 7)),
}


def with_ties(shape, least=-torch.inf):
    x = torch.randn(shape).round()
    x.view(-1)[::37], x.view(-1)[5:40] = torch.nan, least
    return x.requires_grad_()


def saved_integers(compiled):
    backward = compiled.programs[-1]
    return {backward.buffers[n].dtype for n in backward.inputs.values()} & {DType.U8, DType.I64}


@pytest.mark.parametrize("name", POOLS)
def test_the_backward_reads_bytes(machine, name):
    fn, shape = POOLS[name]
    assert saved_integers(check(fn, (with_ties(shape),), machine=machine)) == {DType.U8}


def test_any_size_and_channels_last(machine):
    shapes = (2, 5, 9, 12), (3, 4, 6, 5)
    # In this layout alone, eager's CUDA kernel loses the gradient of a window that holds only -inf.
    images = (with_ties(shape, -9).contiguous(memory_format=torch.channels_last) for shape in shapes)
    compiled = check(POOLS["resnet"][0], *((x,) for x in images), machine=machine, dynamic=True)
    assert saved_integers(compiled) == {DType.U8}


@pytest.mark.parametrize(
    "fn",
    [lambda x: F.max_pool2d(x, 3, 2, return_indices=True), lambda x: F.max_pool2d(x, 17, 2)],
    ids=["used", "large"],
)
def test_indices_stay_if_they_are_used_or_need_more_than_a_byte(fn):
    assert saved_integers(check(fn, (with_ties((1, 2, 18, 20)),), machine="interpreted-gpu")) == {DType.I64}


def test_the_operators_also_run_in_pytorch():
    x, settings = with_ties((2, 3, 9, 12)), ([3, 2], [1, 2], [1, 0], [2, 3], True)
    y = F.max_pool2d(x, *settings)
    grad = torch.randn_like(y)
    with torch.no_grad():
        found = BACKWARD(grad, x, OFFSETS(x, *settings), *settings)
    torch.testing.assert_close(found, torch.autograd.grad(y, x, grad)[0])
