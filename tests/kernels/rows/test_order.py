"""How a GPU's row kernels share out large tensors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.partial import Partial
from castiron.ir.text import show
from castiron.targets.cuda.features import named_target
from helpers import scheduling
from helpers.scheduling import check


@pytest.mark.parametrize("dynamic", [False, True])
def test_kernels_larger_than_the_cache_go_backwards(dynamic, monkeypatch):
    monkeypatch.setattr(scheduling, "named_target", lambda *a, **k: replace(named_target(*a, **k), llc_bytes=4096))

    def norm(x, weight):
        return F.layer_norm(x, (72,), weight).tanh()

    calls = [(torch.randn(n, 72, requires_grad=True), torch.randn(72, requires_grad=True)) for n in (203, 5)]
    compiled = check(norm, *calls[: 1 + dynamic], machine="interpreted-gpu", dynamic=dynamic, tolerance=1e-3)
    assert all("backwards" in show(program) for program in compiled.programs)


def test_a_sum_apart_from_a_norm_of_its_shape_keeps_few_parts():
    def parts(compiled):
        members = (x for launch in compiled.launches for request in launch.requests for x in request.job.members)
        return [x.node.parts for x in members if isinstance(x.node, Partial)]

    args = torch.randn(160, 512), torch.randn(160, 512)
    alone = check(lambda x, y: y.sum(0), args, machine="interpreted-gpu")
    apart = check(lambda x, y: (x.softmax(1), y.sum(0)), args, machine="interpreted-gpu")
    joined = check(lambda x, y: (x.softmax(1), x.sum(0)), args, machine="interpreted-gpu")
    assert parts(apart) == parts(alone) != parts(joined)
