"""The emulator catches what would fail on a GPU, and every template gives right results on it."""

from dataclasses import replace

import pytest
import torch

from castiron.errors import InternalError
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Var
from castiron.targets.cuda.features import named_target
from helpers.cuda_cases import COUNT, Case
from helpers.random_templates import check

TARGET = named_target("sm_90")


def copy():
    case = Case((Var("x", 1024),), Var("task", COUNT // 1024))
    case.show("copy", case.read(DType.F32, torch.rand(COUNT)))
    return case


@pytest.mark.parametrize(
    ("slot", "spoil", "words"),
    [
        (0, lambda x: x[:-1], "outside what the kernel may read, in block 3"),
        (1, lambda x: x[:-1], "outside what the kernel may write, in block 3"),
        (0, lambda x: torch.cat([x, x])[1:], "not aligned to 16 bytes"),
    ],
)
def test_a_bad_access_is_a_fault(emulator, slot, spoil, words):
    case = copy()
    case.buffers[slot] = spoil(case.buffers[slot])
    with pytest.raises(InternalError, match=words):
        emulator.run_kernel(case.kernel, case.buffers, [], TARGET)


@pytest.mark.parametrize("waits", [True, False])
def test_a_missing_barrier_shows(emulator, waits):
    case, data = Case(task=Var("task", 1)), torch.rand(128)
    memory = case.buffer(DType.F32, data)
    value = case.add(ir.Read(case.new(DType.F32), memory, 127 - case.at))
    case.body += [*[ir.Barrier()] * waits, ir.Write(memory, case.at, value)]
    emulator.run_kernel(replace(case.kernel, warps=4), case.buffers, [], TARGET)
    assert torch.equal(case.buffers[0], data.flip(0)) == waits


@pytest.mark.parametrize("machine", ["sm_80", "sm_90", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_random_templates(machine):
    first = {"sm_80": 0, "sm_90": 8, "cpu": 20, "cuda": 0}[machine]
    for seed in range(first, first + 8):
        check(seed, machine)
