"""Small Programs built by hand, for the tests of the runtime."""

import subprocess
from pathlib import Path

from castiron.ir.dtype import DType
from castiron.ir.graph import Binding, Origin
from castiron.ir.index import Symbol, Var
from castiron.ir.kernel import Argument, Compute, Fail, Kernel, Mask, Read, Register, Write
from castiron.ir.layout import dense_strides
from castiron.ir.operators import Region
from castiron.ir.program import (
    Allocate,
    Buffer,
    Failure,
    Invoke,
    Launch,
    Program,
    ReadBack,
    Release,
    Require,
    Variant,
    View,
)
from castiron.ir.scalar import const

N, K = Symbol("n"), Symbol("k")
SIZE = (Binding(N, 0, "size", 0),)
I64 = DType.I64
BAD_INDEX = Failure("index", "index out of range", Origin("aten.index", "model.py", 7, "table[ids]"))


def buffer(device, *shape, dtype=I64, within=None):
    return Buffer(dtype, shape, dense_strides(shape), device, within)


def whole(buffers, number):
    return View(number, buffers[number].dtype, buffers[number].shape, buffers[number].strides)


def adder(amount, aligned=False):
    """Slot 1 becomes slot 0 plus `amount`, an element to a task. A negative element is failure 0."""
    task, x, y = Var("task", K), Register(0, I64), Register(1, I64)
    negative = Register(2, DType.BOOL)
    source, target = Argument(0, I64, aligned), Argument(1, I64)
    body = (
        Read(x, source, task),
        Compute(negative, "lt", (x, const(0, I64))),
        Fail(0, Mask(flag=negative)),
        Compute(y, "add", (x, const(amount, I64))),
        Write(target, task, y),
    )
    return Kernel(f"add_{amount}", (target, source), (K,), task, (), body)


def add(device, amount, source, target, size=N):
    return Launch(device, (Variant(adder(amount), (size,)),), (source, target), (BAD_INDEX,))


def one_launch(device, *variants):
    buffers = (buffer(device, N), buffer(device, N))
    steps = (Allocate(1), Launch(device, variants, (0, 1), (BAD_INDEX,)), Release(0))
    return Program(1, SIZE, {0: 0}, {}, buffers, steps, (whole(buffers, 1),))


def plus(device, amount):
    return one_launch(device, Variant(adder(amount), (N,)))


def read_back(device):
    """Adds 1 to as many elements as the first of them says, which must be at most all of them."""
    count = Symbol("count")
    buffers = (buffer(device, N), buffer(device, count))
    steps = (
        ReadBack((count,), (View(0, I64, (), ()),)),
        Require(N - count, Failure("value", "the count is too large")),
        Allocate(1),
        add(device, 1, 0, 1, count),
    )
    return Program(1, SIZE, {0: 0}, {}, buffers, steps, (whole(buffers, 1), count))


def region(device, kind, bodies, *sizes):
    buffers = (buffer(device, N), buffer(device, N))
    step = Invoke(Region(kind, bodies), (whole(buffers, 0),), sizes, (1,))
    bindings = (*SIZE, Binding(K, 1, "value"))
    return Program(2, bindings, {0: 0}, {}, buffers, (step, Release(0)), (whole(buffers, 1),))


def count_up(device):
    """Adds 1 to every element until the first reaches the second argument."""
    first, limit = Symbol("first"), Symbol("limit")
    steps = (ReadBack((first,), (View(0, I64, (), ()),)),)
    bindings = (*SIZE, Binding(limit, 1, "value"))
    going = Program(2, bindings, {0: 0}, {}, (buffer(device, N),), steps, (limit - first,))
    return region(device, "loop", (going, plus(device, 1)), K)


def build_mock_driver(folder):
    """Puts a libcuda.so.1 there that runs CPU kernels, and refuses what a real driver would."""
    source = Path(__file__).with_name("mock_driver.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", folder / "libcuda.so.1", "-ldl"], check=True)
