"""The kernel and program interpreters, against PyTorch and on code that is wrong on purpose."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from castiron.errors import InternalError
from castiron.interpret.kernel import run_kernel
from castiron.interpret.program import run_program
from castiron.ir import kernel as k
from castiron.ir import program as p
from castiron.ir.dtype import DType
from castiron.ir.graph import Binding
from castiron.ir.index import Symbol, Var, ceildiv
from castiron.ir.kernel import Argument, Mask, Read, Register, Write
from castiron.ir.scalar import Const
from castiron.ir.text import show
from castiron.ir.verify import Malformed, verify_kernel, verify_program
from castiron.targets.cpu import features as cpu_features
from castiron.targets.cuda import features as cuda_features
from helpers.handmade import kernel_of

F32, I64 = DType.F32, DType.I64
CPU, GPU = cpu_features.named_target("x86-64"), cuda_features.named_target("sm_80")
n, task, lane = Symbol("n"), Var("task", 3), Var("lane", 4)
X, Y = Argument(0, F32), Argument(1, F32)
v0, v1, v2 = (Register(number, F32, (lane,)) for number in range(3))
ONE = Const(1.0, F32)


def run(kernel, buffers, sizes=(), target=None):
    verify_kernel(kernel, target)
    assert show(kernel).count("\n") > len(kernel.body)
    return run_kernel(kernel, buffers, sizes, target)


def doubling(aligned=False):
    block = Var("task", ceildiv(n, 4))
    at, x = 4 * block + lane, replace(X, aligned=aligned)
    inside = Mask((n - 1 - at,))
    body = Read(v0, x, at, inside), k.Compute(v1, "add", (v0, v0)), Write(Y, at, v1, inside)
    return kernel_of(block, (lane,), *body, sizes=(n,))


@pytest.mark.parametrize("size", [0, 1, 8, 11])
def test_a_masked_tail_in_place(size):
    x = torch.randn(size)
    y = x.clone()
    assert run(doubling(), [y, y], [size]) is None
    assert_close(y, x * 2)


def test_loops_and_branches_that_differ_between_tasks():
    j, total = Var("j", 3), Register(3, F32)
    loop = k.For(j, 0, task + 1, (Read(v1, X, 4 * j + lane), k.Compute(v2, "add", (v0, v1)), k.Assign(v0, v2)))
    finish = k.If(Mask((1 - task,)), (k.Fold(total, "add", v0, lane), Write(Y, task, total)))
    x, y = torch.randn(3, 4), torch.zeros(2)
    run(kernel_of(task, (lane,), k.Declare(v0, ONE), loop, finish), [x, y])
    assert_close(y, x.sum(1).cumsum(0)[:2] + 4)


def test_a_transpose_through_scratch():
    scratch = k.Scratch(0, F32, 16)
    rows, columns, back = ([Register(4 * group + i, F32, (lane,)) for i in range(4)] for group in range(3))
    body = [Read(row, X, 16 * task + 4 * i + lane) for i, row in enumerate(rows)]
    body.append(k.Transpose(tuple(columns), tuple(rows)))
    for i in range(4):
        at = 4 * i + lane
        body += [Write(scratch, at, columns[i]), Read(back[i], scratch, at), Write(Y, 16 * task + at, back[i])]
    x, y = torch.randn(3, 4, 4), torch.empty(3, 4, 4)
    run(kernel_of(task, (lane,), *body), [x, y], target=CPU)
    assert_close(y, x.mT)


def test_a_dot():
    row, inner = Var("row", 2), Var("inner", 8)
    a, b = Register(0, F32, (row, inner)), Register(1, F32, (inner, lane))
    start, c = Register(2, F32, (row, lane)), Register(3, F32, (row, lane))
    at = 2 * task + row
    body = Read(a, X, 8 * at + inner), Read(b, Y, 4 * inner + lane), k.Declare(start, ONE), k.Dot(c, a, b, start, inner)
    x, y, z = torch.randn(6, 8), torch.randn(8, 4), torch.empty(6, 4)
    run(kernel_of(task, (row, inner, lane), *body, Write(Argument(2, F32), 4 * at + lane, c)), [x, y, z], target=GPU)
    assert_close(z, x @ y + 1)


def test_each_task_uses_the_memory_that_it_chose():
    chosen, at = k.Chosen(0, F32), 4 * (task // 2) + lane
    body = k.Choose(chosen, (X, Y), task % 2), Read(v0, chosen, at), k.Compute(v1, "neg", (v0,)), Write(chosen, at, v1)
    x, y = torch.arange(8.0), torch.ones(4)
    run(k.Kernel("test", (X, Y), (), task, (lane,), body), [x, y])
    assert_close((x, y), (-torch.arange(8.0), -torch.ones(4)))


def scatter(**manner):
    index, at = Register(0, I64, (lane,)), Var("at", 2)
    body = Read(index, Argument(1, I64), 4 * task + lane), k.Bind(at, index), Write(X, at, ONE, **manner)
    return kernel_of(task, (lane,), *body)


def test_atomic_writes_all_take_effect():
    x = torch.zeros(2)
    run(scatter(op="add", atomic=True), [x, torch.arange(12) // 7], target=GPU)
    assert x.tolist() == [7, 5]


def test_a_failure_gives_its_code_and_the_kernel_carries_on():
    x = torch.zeros(3)
    kernel = kernel_of(task, (), k.Fail(1, Mask((task - 3,))), k.Fail(0, Mask((task - 2,))), Write(X, task, ONE))
    assert run(kernel, [x]) == 0
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "body, problem",
    [
        ([Read(v0, X, 4 * task + lane + 1)], "offset 12 is outside"),
        ([Write(X, task - 1, ONE)], "offset -1 is outside"),
        ([Write(k.Scratch(0, F32, 3), lane, ONE)], "offset 3 is outside"),
        ([k.Bind(Var("at", 5), task + lane)], "at leaves its extent"),
        ([k.For(Var("j", 2), 0, 3, ())], "j leaves its extent"),
        ([Read(v0, X, lane), Write(Y, 4 * task + lane, v0)], r"task 1 reads b0\[0\].*task 0 writes b1\[0\]"),
        ([Write(X, 0, ONE, op="add")], "tasks race"),
        ([Read(v0, X, 4 * task + lane), Write(X, 4 * task + lane + 1, v0, Mask((1 - task,)))], "tasks race"),
        ([Write(X, task, ONE, Mask((2**31 + task,)))], "more than 32 bits"),
        ([Write(X, task, ONE, Mask((lane,)), op="add")], "lanes collide"),
    ],
)
def test_faults_are_caught(body, problem):
    x, kernel = torch.randn(12), kernel_of(task, (lane,), *body, wide=False)
    with pytest.raises(InternalError, match=problem):
        run(kernel, [x, x], target=None if kernel.scratch else GPU)


def test_a_misaligned_argument_is_caught():
    with pytest.raises(InternalError, match="aligned"):
        run(doubling(aligned=True), [torch.ones(5)[1:], torch.ones(4)], [4])


def quadrupling(*more_steps):
    vector = p.Buffer(F32, (n,), (1,), "cpu")
    buffers = vector, p.Buffer(DType.U8, (64 + 4 * n,), (1,), "cpu"), replace(vector, within=(1, 64)), vector
    variants = p.Variant(doubling(aligned=True), (n,)), p.Variant(doubling(), (n,))
    steps = [p.Require(9 - n, p.Failure("value", "too long")), p.Allocate(1), p.Launch("cpu", variants, (0, 2))]
    steps += [p.Allocate(3), *more_steps, p.Launch("cpu", variants, (2, 3)), p.Release(1)]
    return p.Program(1, (Binding(n, 0, "size"),), {0: 0}, {}, buffers, tuple(steps), (p.View(3, F32, (n,), (1,)), n))


def test_a_program_chooses_variants_and_reports_failures():
    program, x, aligned = quadrupling(), torch.randn(10), []
    verify_program(program, {"cpu": CPU})
    assert "m2: f32[n] at byte 64" in show(program)
    results = run_program(program, [x[1:]], observe=lambda _, v, __: aligned.append(v.kernel.arguments[0].aligned))
    assert_close(results, [x[1:] * 4, 9])
    assert aligned == [False, True]
    with pytest.raises(RuntimeError, match="too long"):
        run_program(program, [x])


def test_released_memory_is_out_of_reach():
    program = quadrupling(p.Release(1))
    with pytest.raises(Malformed, match="after it is released"):
        verify_program(program)
    with pytest.raises(InternalError, match="after it is released"):
        run_program(program, [torch.ones(3)])
