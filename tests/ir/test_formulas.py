"""A folded formula has the values of the one that it came from."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.interpret.graph import run_graph
from castiron.ir.builder import transform
from castiron.ir.formulas import closed_form
from castiron.ir.graph import Map
from castiron.options import Options
from castiron.targets.cuda.features import named_target

ON_INTEGERS = [
    lambda a, b, n: a + b,
    lambda a, b, n: a - b * n,
    lambda a, b, n: (a - n).abs(),
    lambda a, b, n: torch.maximum(a, b).int().long(),
    lambda a, b, n: a // (abs(n) + 1),
    lambda a, b, n: torch.fmod(a, abs(n) + 1),
    lambda a, b, n: a.diff(prepend=a[..., :1] - n),
    lambda a, b, n: torch.where(a < b + n, a, n),
    lambda a, b, n: ((a != n) | (b <= a)).long(),
    lambda a, b, n: (a - a + n).cumsum(-1),
    lambda a, b, n: ((1 - (a >= b).bfloat16()) * -1e30 == 0).long(),
    lambda a, b, n: (~((a == b) & (a > n))).float().tril(n).long(),
]


@pytest.mark.parametrize("seed", range(4))
def test_random_formulas(seed):
    def program(data):
        choices = random.Random(seed)
        values = [*torch.broadcast_tensors(torch.arange(7)[:, None], torch.arange(9)), data]
        for _ in range(40):
            operands = choices.choices(values[:3] * 4 + values, k=2)
            values.append(choices.choice(ON_INTEGERS)(*operands, choices.randint(-3, 3)))
        return values[3:]

    def fold(builder, node):
        return (
            builder.map(node.shape, lambda _: closed_form(node.body, lambda _: True)) if isinstance(node, Map) else None
        )

    data = torch.randint(-3, 9, (7, 9))
    graph = lower_graph(make_fx(program, tracing_mode="fake")(data), [data], Options(), {"cpu": named_target("sm_90")})
    folded = transform(graph, fold)
    assert len(folded.nodes) < len(graph.nodes)
    torch.testing.assert_close(run_graph(folded, [data]), program(data))
