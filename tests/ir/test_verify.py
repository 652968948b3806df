"""Each verifier refuses IR that breaks a rule, and says where."""

from dataclasses import replace

import pytest

from castiron.ir import kernel as k
from castiron.ir import program as p
from castiron.ir.builder import Builder
from castiron.ir.dtype import DType
from castiron.ir.graph import Map, Reduce
from castiron.ir.index import Symbol, Var
from castiron.ir.scalar import Apply, Const, Load, position
from castiron.ir.verify import Malformed, verify_graph, verify_kernel, verify_program
from castiron.targets.cuda.features import named_target
from helpers.handmade import graph_of, kernel_of, tensor_input

F32, F16, I64 = DType.F32, DType.F16, DType.I64


@pytest.mark.parametrize(
    "make, rule",
    [
        (lambda x: Map((), F32, "cpu", Load(x, (0,))), "the body gives f16"),
        (lambda x: Map((), F16, "cpu", Load(x, (0, 0))), "2 coordinates"),
        (lambda x: Map((3,), F16, "cpu", Load(x, (Var("i0", 4),))), "i0<4> is used where"),
        (lambda x: Map((), I64, "cpu", position(Symbol("s"))), "s is used where"),
        (lambda x: Map((), F16, "cpu", Apply("neg", (Load(x, (0,)),), F16)), "neg does not take"),
        (lambda x: Map((), F16, "cpu", Load(replace(x), (0,))), "after its sources"),
        (lambda x: Reduce((), F16, "cpu", (4,), "add", Load(x, (0,))), "no arithmetic"),
    ],
)
def test_graphs(make, rule):
    builder = Builder()
    node = builder.add(make(tensor_input(builder, 0, (4,), F16)))
    with pytest.raises(Malformed, match=rule + r"(.|\n)*in `n\d"):
        verify_graph(graph_of(builder, [node], 1))


task, lane, X = Var("task", 2), Var("lane", 4), k.Argument(0, F32)
tile, single, ONE = k.Register(0, F32, (lane,)), k.Register(1, F32), Const(1.0, F32)


@pytest.mark.parametrize(
    "body, rule",
    [
        ([k.If(k.Mask((task,)), (k.Read(tile, X, lane),)), k.Write(X, lane, tile)], "v0 isn't defined"),
        ([k.Read(single, X, lane)], r"should have the lanes \[lane\]"),
        ([k.Read(tile, X, lane), k.Write(X, task, tile)], "other lanes"),
        ([k.Read(tile, X, lane), k.Assign(tile, ONE)], "wasn't made by Declare"),
        ([k.Declare(single, ONE), k.Declare(single, ONE)], "defined twice"),
        ([k.Write(X, 0, Const(1, I64))], "i64 is written to f32"),
        ([k.Write(X, Symbol("n"), ONE)], "n is used where"),
        ([k.For(Var("j", 4), 0, lane, ())], "a limit has lanes"),
        ([k.Write(k.Scratch(0, F32, 1), 0, ONE)], "only for CPUs"),
    ],
)
def test_kernels(body, rule):
    with pytest.raises(Malformed, match=rule + r"(.|\n)*in kernel test"):
        verify_kernel(kernel_of(task, (lane,), *body), named_target("sm_90"))


def launch(buffer, *body, when=()):
    return p.Launch("cpu", (p.Variant(kernel_of(task, (), k.Write(X, task, ONE), *body), (), when),), (buffer,))


@pytest.mark.parametrize(
    "steps, rule",
    [
        ([launch(1)], "before it is made"),
        ([launch(0)], "writes what it may not"),
        ([p.Allocate(1), p.Allocate(1)], "already has memory"),
        ([p.Allocate(1), launch(1, k.Fail(0, k.Mask()))], "no failure 0"),
        ([p.Allocate(1), launch(1, when=(-1,))], "isn't general"),
    ],
)
def test_programs(steps, rule):
    buffers = (p.Buffer(F32, (2,), (1,), "cpu"),) * 2
    with pytest.raises(Malformed, match=rule + r"(.|\n)*in step"):
        verify_program(p.Program(1, (), {0: 0}, {}, buffers, tuple(steps), ()))
