"""Symbolic sizes that only a guard makes 1, such as that of the last of four chunks, are broadcast as any 1 is."""

import pytest
import torch
import torch.nn.functional as F

from helpers.scheduling import check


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
    "mask": lambda x, one: (one.masked_scatter(x > 0, x), x.masked_scatter(one > 0, x)),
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


def every_other_positive_row(y):
    rows = y[y[:, 0] > 0][::2]
    torch._check(len(rows) == 1)
    return rows


@pytest.mark.parametrize("one_row", [lambda y: y[: int(len(y) * 0.1)], every_other_positive_row], ids=["float", "data"])
@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_with_no_traced_value(one_row):
    def fn(x, y):
        one = one_row(y)
        return x + one, x[places(one), places(x)], one.masked_select(x > 0)

    x, y = torch.randn(13, 5), torch.randn(13, 5)
    y[:, 0] = 1.5 - torch.arange(13)
    check(fn, (x, y), machine="cpu", dynamic=True)


def test_attention_over_batches_that_only_a_guard_makes_equal():
    def fn(q, k):
        k = k[: (len(k) + 1) // 2]
        return F.scaled_dot_product_attention(q[: len(q) // 2], k, k)

    check(fn, [torch.randn(6, 2, 5, 8, requires_grad=True) for _ in range(2)], machine="cpu", dynamic=True)
