"""Offsets and counts beyond 32 bits. On a CPU the memory is mapped but hardly touched."""

import mmap

import pytest
import torch

from helpers.scheduling import Compiled

HUGE = 2**31 + 1000
MACHINES = ["cpu", "interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def zeros(count, machine):
    if machine == "cuda":
        return torch.zeros(count, dtype=torch.uint8, device="cuda")
    return torch.frombuffer(mmap.mmap(-1, count, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), dtype=torch.uint8)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("machine", MACHINES)
def test_rows_that_lie_far_apart(machine, dynamic):
    def fn(x, index):
        x[:, 1:] += 1
        return x.sum(0), x.cumsum(1), x[index] * 2, x.flip(0).t().contiguous()

    compiled, memory = Compiled(fn, machine, dynamic), zeros(HUGE, machine)
    index = torch.tensor([4, 0, -1], device=memory.device)
    for step in (100, 2**29 + 8)[not dynamic :]:  # the kernels that were made for small offsets must not be kept
        x = memory.as_strided((5, 37), (step, 1)).copy_(torch.randint(100, (5, 37)))
        copy = x.clone()
        torch.testing.assert_close((compiled.run(x, index), x), (fn(copy, index), copy), check_stride=False)
    assert len(compiled.programs) == 1


@pytest.mark.parametrize("machine", MACHINES)
def test_indices_from_data_reach_the_far_end(machine):
    def fn(x, index):
        x.index_put_((index,), torch.ones_like(index, dtype=x.dtype), accumulate=True)
        return x[index - 1], x[-4:] + 0

    x = zeros(HUGE, machine)
    index = torch.tensor([HUGE - 1, HUGE - 2, -1, 2**31], device=x.device)
    assert [part.tolist() for part in Compiled(fn, machine).run(x, index)] == [[1, 0, 1, 0], [0, 0, 1, 2]]
    assert x[2**31] == 1


def test_reductions_count_and_find_every_element(device):
    x = zeros(HUGE, device)
    x[2**31 + 77] = 5
    count, place = Compiled(lambda x: ((x == 0).sum(), x.argmax()), device).run(x)
    assert (count, place) == (HUGE - 1, 2**31 + 77)


@pytest.mark.gpu
@pytest.mark.parametrize("dynamic", [False, True])
def test_huge_results(dynamic):
    def fn(rows, columns):
        grid = rows[:, None] ^ columns
        return grid, grid.t().contiguous(), grid.amax(1), torch.cat([grid.flatten(), rows])

    rows, columns = (torch.randint(256, (n,), dtype=torch.uint8, device="cuda") for n in (2**16 + 3, 2**15 + 1))
    assert all(map(torch.equal, Compiled(fn, "cuda", dynamic).run(rows, columns), fn(rows, columns)))
