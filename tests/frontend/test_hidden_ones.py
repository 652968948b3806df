"""Symbolic sizes that only a guard makes 1, such as that of the last of four chunks, are broadcast as any 1 is."""

import pytest
import torch
import torch.nn.functional as F
from scheduling import check


def put(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def places(x):
    return (x > 0).long()


PROGRAMS = {
    "pointwise": lambda x, one: (x + one, torch.where(one > 0, x, one), torch.lerp(x, one, one)),
    "expand": lambda x, one: (one.expand_as(x) * 2, one.repeat(2, 1), one.squeeze(0) * x, one.squeeze() + 1),
    "write": lambda x, one: (x.clone().copy_(one), put(x, slice(1, None), one), x.masked_fill(one > 0, 3)),
    "index": lambda x, one: (x[places(one), places(x)], x[places(x), places(one)]),
    "put": lambda x, one: (put(x, torch.arange(len(x)), one), put(x, x[:, 0] > 0, one)),
    "product": lambda x, one: (one[:, None] @ x[:, :, None], torch.addmm(one[:, :1], x, x.t())),
    "attention": lambda x, one: F.scaled_dot_product_attention(*[x[None, None]] * 3, attn_mask=one @ x.t()),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_broadcasting(name):
    calls = [(torch.randn(rows, 5), torch.randn(rows, 5)) for rows in (13, 10, 3)]
    check(lambda x, y: PROGRAMS[name](x, y.chunk(4)[-1]), *calls, machine="cpu", dynamic=True)


def test_one_row_for_the_one_place_of_a_mask():
    x = torch.randn(13, 5)
    check(lambda x, y: put(x, x[:, 0] == x[:, 0].max(), y.chunk(4)[-1]), (x, x + 1), machine="cpu", dynamic=True)


def test_gradients():
    args = [torch.randn(13, 5, requires_grad=True) for _ in range(2)]
    check(lambda x, y: (x * y.chunk(4)[-1]).tanh(), args, machine="cpu", dynamic=True)
