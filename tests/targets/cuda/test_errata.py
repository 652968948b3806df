"""Programs whose PTX, as LLVM writes it, some versions of ptxas get wrong."""

import pytest
import torch
import torch.nn.functional as F

from castiron.targets.cuda.errata import with_workarounds
from helpers.scheduling import check


def cropped(x):
    return F.pad(x, (-2, -2, -1, -1)).bfloat16()


def highest(a, b, c):
    return torch.maximum(torch.maximum(a, -b), c)


CASES = [(cropped, [torch.arange(378.0).view(2, 3, 7, 9)]), (highest, torch.randint(-99, 99, (3, 500)).int().unbind())]


@pytest.mark.gpu
@pytest.mark.parametrize(("fn", "args"), CASES)
def test_on_a_gpu(fn, args):
    check(fn, args, machine="cuda", tolerance=0)


@pytest.mark.parametrize(("fn", "args"), CASES)
def test_what_is_written_instead_means_the_same(fn, args, emulator):
    with emulator.in_use():
        check(fn, args, machine="interpreted-gpu", tolerance=0)


def test_the_instructions_are_gone():
    assert "x2" not in with_workarounds("add.s16x2 \t%r3, %r1, %r2;")
    assert "neg" not in with_workarounds("neg.s32 \t%r2, %r1;\nmax.s32 \t%r3, %r2, %r1;")
