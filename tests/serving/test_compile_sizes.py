"""One compile for every size, and code of its own for chosen sizes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._guards import TracingContext
from torch.testing import assert_close

from castiron.jit.compile import compile_captured
from castiron.options import parse_options


class Layer(nn.Module):
    """A server's layer: the tokens of all requests lie in one dimension."""

    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 32), nn.RMSNorm(32)
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 64), nn.Linear(32, 32)

    def forward(self, ids):
        x = self.embedding(ids)
        q, k, v = (part.view(1, -1, 2, 16).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        low, high = q.chunk(2, -1)
        attended = F.scaled_dot_product_attention(torch.cat([-high, low], -1), k, v, is_causal=True)
        gate, up = self.up(x + attended.transpose(1, 2).reshape(-1, 32)).chunk(2, -1)
        return self.down(F.silu(gate) * up).log_softmax(-1)


def tokens(count, device):
    ids = torch.randint(20, (count,), device=device)
    torch._dynamo.maybe_mark_dynamic(ids, 0)
    return ids


@torch.no_grad()
def test_no_guard_is_added_and_one_compile_serves_a_single_token(device):
    model, guards = Layer().to(device), []

    def counting(name):
        def backend(gm, inputs):
            compiled = torch._dynamo.lookup_backend(name)(gm, inputs)
            guards.append({str(guard.expr) for guard in TracingContext.get().fake_mode.shape_env.guards})
            return compiled

        return backend

    torch.compile(model, backend=counting("aot_eager"))(tokens(24, device))
    torch.compiler.reset()
    fast = torch.compile(model, backend=counting("castiron"), options={"guard_filter_fn": lambda x: [False] * len(x)})
    for count in (24, 1, 2, 3, 17, 64, 300):
        ids = tokens(count, device)
        assert_close(fast(ids), model(ids), rtol=1e-3, atol=1e-4)
    assert len(guards) == 2 and guards[1] <= guards[0]


def test_compile_sizes_get_their_own_code_forward_and_backward(device):
    ran, weight = [], torch.randn(8, device=device, requires_grad=True)

    def watch(role, gm, code, run):
        return lambda args: ran.append([size for _, size in code.options.known_sizes]) or run(args)

    def fn(x):
        return (x * weight).view(-1, 2, 8).softmax(1).cumsum(0).sin().sum()

    options = parse_options(options={"compile_sizes": [4, 5]})  # tracing has assumed that the size is even
    fast = torch.compile(fn, backend=lambda gm, inputs: compile_captured(gm, inputs, options, watch))
    for size in (6, 4, 10):
        x = torch.randn(size, 8, device=device)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        got, want = ((loss, *torch.autograd.grad(loss, weight)) for loss in (fast(x), fn(x)))
        assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert ran == [[], [], [4], [4], [], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture_sizes": 8}, "list of positive integers, not 8"),
        ({"compile_sizes": [1, 0]}, "list of positive integers"),
        ({"capture_sizes": ["8"]}, "list of positive integers"),
        ({"split_at": "aten::mm"}, "list of operator names"),
        ({"split_at": ["attention"]}, "'attention' isn't one"),
        ({"split_at": ["aten::softmx"]}, "Did you mean 'aten.softmax'"),
        ({"capture_size": [8]}, "Did you mean 'capture_sizes'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(Exception, match=message):
        torch.compile(lambda x: x + 1, backend="castiron", options=options)(torch.ones(2))


def test_an_operator_can_be_named_in_three_ways():
    names = ["aten::mm", "aten.mm", torch.ops.aten.mm]
    assert parse_options(options={"split_at": names}).split_at == ("aten.mm",)
