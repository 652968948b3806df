"""Two gloo processes on loopback, or one NCCL process for the sake of its streams. Each of them runs this file."""

import copy
import datetime
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

RANKS = {"cpu": 2, "cuda": 1}


def compiled(fn, **settings):
    return torch.compile(fn, backend="castiron", options={"strict": True}, **settings)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(520, 520), nn.GELU(), nn.Linear(520, 520))  # each fills a bucket of 1 MiB


def whole_mesh():
    return dist.init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def train_alike(parallel, rank, **settings):
    """Two steps and an inference, compiled and in eager."""
    outcomes = []
    for wrap in (lambda model: compiled(model, **settings), lambda model: model):
        model = parallel(copy.deepcopy(network()))
        run, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(rank)
        for x in torch.randn(2, 4, 520):
            optimizer.zero_grad()
            run(x).square().mean().backward()
            optimizer.step()
        with torch.no_grad():
            outcomes.append([run(x) + 0, *map(whole, model.parameters())])
    assert_close(*outcomes)


def collectives(rank):
    from torch.distributed import _functional_collectives as functional

    import castiron
    from castiron.ir.program import Invoke

    group = dist.group.WORLD

    def fn(x, y):
        sent = x * 2
        busy = y.softmax(0).cumsum(1)
        total = functional.all_reduce(sent, "sum", group)
        gathered = functional.all_gather_tensor(x.t().contiguous(), 0, group)
        x.add_(1)
        dist.all_reduce(y, dist.ReduceOp.MAX)
        return total.t() + 1, gathered * 3, functional.all_to_all_single(busy, None, None, group) - 1

    torch.manual_seed(rank)
    for dynamic in (False, True, False):  # the last comes from the cache
        torch.compiler.reset()
        args = torch.randn(300, 200), torch.randn(6, 4)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        assert_close((compiled(fn, fullgraph=True, dynamic=dynamic)(*ours), ours), (fn(*theirs), theirs))

    def overlapped(x, y):
        sent = x * 2
        busy = y.softmax(0)
        total = functional.all_reduce(sent, "sum", group)
        return busy, y.t().cumsum(1), total + 1

    steps = [timed.step for timed in castiron.explain(overlapped, *args).runs[0].steps]
    start, wait = (step for step in steps if isinstance(step, Invoke))
    assert (steps.index(start), steps.index(wait)) == (1, len(steps) - 2) and len(steps) > 4
    assert wait.operands[0].buffer == start.results[0]


def data_parallel(rank):
    train_alike(lambda model: nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), rank)


def fully_sharded(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = whole_mesh()

    def shard(model):
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    train_alike(shard, rank)


def tensor_parallel(rank):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, plan = whole_mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train_alike(lambda model: parallelize_module(model, mesh, plan), 0, fullgraph=True)


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_ranks_agree_with_eager(tmp_path, device):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["NCCL_SOCKET_IFNAME"] = "lo"
    commands = ([sys.executable, __file__, str(n), str(tmp_path / "meeting"), device] for n in range(RANKS[device]))
    with open(tmp_path / "errors", "a") as errors:
        ranks = [subprocess.Popen(command, env=env, stderr=errors) for command in commands]
    try:
        assert [process.wait(280) for process in ranks] == [0] * len(ranks), (tmp_path / "errors").read_text()
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    import castiron.jit.backend  # noqa: F401

    number, meeting, device = int(sys.argv[1]), f"file://{sys.argv[2]}", sys.argv[3]
    if device == "cuda":
        torch.set_default_device(device)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", meeting, datetime.timedelta(seconds=200), RANKS[device], number
    )
    for scenario in (collectives, data_parallel, fully_sharded, tensor_parallel):
        scenario(number)
    dist.destroy_process_group()
