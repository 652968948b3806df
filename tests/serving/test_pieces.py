"""Cutting a program changes the order of its steps, and must not change what it does."""

from dataclasses import replace

import pytest
import torch

from castiron.ir.program import Require
from castiron.options import Options
from castiron.runtime.executable import Executable
from castiron.serving.pieces import cut
from castiron.targets.cpu.features import host_target
from castiron.targets.cpu.toolchain import compile_kernels
from castiron.targets.cuda.features import named_target
from helpers import runtime_cases as cases


def test_work_on_the_cpu_stays_behind_the_check_of_its_size():
    program = cut(cases.read_back("cpu"), Options(), {}).program
    run = Executable(program, lambda kernels, _: compile_kernels(kernels, host_target(), None))
    with pytest.raises(RuntimeError, match="the count is too large"):
        run([torch.tensor([3, 0, -1])[:2]])  # a kernel that read past the end would report the -1


def test_a_size_is_checked_before_a_piece_allocates_its_results():
    program = cases.read_back("cuda:0")
    program = replace(program, steps=(*program.steps, program.steps[-1]))
    plan = cut(program, Options(), {"cuda:0": named_target("sm_90")})
    assert len(plan.pieces) == 1 and isinstance(plan.program.steps[1], Require)
