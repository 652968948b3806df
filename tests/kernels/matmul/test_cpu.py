"""Matmuls and convolutions, through every form of the CPU's kernel."""

import functools
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from castiron.interpret.program import run_program
from castiron.ir.builder import Builder, load
from castiron.ir.dtype import DType
from castiron.ir.graph import Binding, Contract
from castiron.ir.index import Symbol
from castiron.ir.layout import axes, dense_strides
from castiron.ir.scalar import apply, guard, holds
from castiron.ir.verify import verify_program
from castiron.kernels.matmul.cpu import CpuMatmul
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.runtime.executable import Executable
from castiron.targets.cpu.features import host_target, named_target
from castiron.targets.cpu.toolchain import compile_kernels
from helpers.cpu_machines import torch_dtype
from helpers.handmade import graph_of, tensor_input

HOST = replace(host_target(), processors=2, features=host_target().features - {"amx"})
LAYOUTS = {"n": (0, 1, 2), "t": (0, 2, 1)}


@pytest.fixture
def plans(monkeypatch):
    chosen, default = [], CpuMatmul.default
    monkeypatch.setattr(CpuMatmul, "default", lambda self: chosen.append(default(self)) or chosen[-1])
    return chosen


def runner(graph, target=HOST, interpreted=False):
    program = compile_graph(graph, Options(), {"cpu": target})
    verify_program(program, {"cpu": target})
    if interpreted:
        return functools.partial(run_program, program, targets={"cpu": target})
    return Executable(program, lambda kernels, device: compile_kernels(kernels, target, None), None)


def contract(builder, shape, extents, dtype, left, right):
    at = axes((*shape, *extents))
    return builder.add(Contract(shape, dtype, "cpu", extents, left(*at), right(*at)))


def matmul(sizes, layouts, dtypes=(DType.F32, DType.F32), total=DType.F32, bindings=()):
    """abs(a @ b + bias), in batches."""
    batch, m, n, k = sizes
    builder = Builder()
    a, b = (
        tensor_input(builder, number, shape, dtypes[number], dense_strides(shape, LAYOUTS[layouts[number]]))
        for number, shape in enumerate([(batch, m, k), (batch, k, n)])
    )
    bias = tensor_input(builder, 2, (n,), total)
    product = contract(
        builder,
        (batch, m, n),
        (k,),
        total,
        lambda z, i, j, r: load(a, (z, i, r)),
        lambda z, i, j, r: load(b, (z, r, j)),
    )
    result = builder.map(product.shape, lambda at: apply("abs", load(product, at) + load(bias, at[2:])))
    return graph_of(builder, [result], 3, bindings)


def whole_numbers(shape, dtype=DType.F32, layout="n"):
    """Sums of their products are exact in any order. Bytes take their extreme values."""
    if layout == "t":
        return whole_numbers((shape[0], shape[2], shape[1]), dtype).mT
    if dtype in (DType.I8, DType.U8):
        values = torch.randint(dtype.lowest, dtype.highest + 1, shape)
        values[:, ::2, ::1] = values[:, :, ::2] = dtype.lowest or dtype.highest
        return values.to(torch_dtype(dtype))
    return torch.randint(-4, 5, shape).to(torch_dtype(dtype))


def check_matmul(run, sizes, layouts, dtypes=(DType.F32, DType.F32), total=DType.F32):
    batch, m, n, k = sizes
    a, b = whole_numbers((batch, m, k), dtypes[0], layouts[0]), whole_numbers((batch, k, n), dtypes[1], layouts[1])
    bias = whole_numbers((n,), total)
    (got,) = run([a, b, bias])
    assert torch.equal(got.double(), (a.double() @ b.double() + bias).abs())


@pytest.mark.parametrize("layouts", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(
    "sizes", [(1, 131, 203, 899), (3, 17, 70, 33), (1, 1, 301, 2100), (1, 5, 67, 77), (1, 90, 2, 45)], ids=str
)
def test_layouts_and_odd_sizes(sizes, layouts):
    check_matmul(runner(matmul(sizes, layouts)), sizes, layouts)


@pytest.mark.parametrize("sizes, layouts", [((1, 16, 16, 20_001), "nn"), ((1, 3, 3, 50_003), "nt")], ids=str)
def test_tasks_share_a_long_sum(sizes, layouts, plans):
    check_matmul(runner(matmul(sizes, layouts), replace(HOST, processors=8)), sizes, layouts)
    assert plans[0].split_k > 1


@pytest.mark.parametrize("sizes", [(1, 37, 101, 2403), (1, 2, 40, 2403)], ids=str)
@pytest.mark.parametrize("layouts", ["nt", "tn"])
@pytest.mark.parametrize(
    "dtypes, total",
    [
        ((DType.I8, DType.I8), DType.I32),
        ((DType.U8, DType.I8), DType.I32),
        ((DType.BF16, DType.BF16), DType.F32),
        ((DType.F64, DType.F64), DType.F64),
        ((DType.I64, DType.I64), DType.I64),
    ],
    ids=str,
)
def test_dtypes(sizes, layouts, dtypes, total):
    check_matmul(runner(matmul(sizes, layouts, dtypes, total)), sizes, layouts, dtypes, total)


@pytest.mark.parametrize(
    "sizes, interpreted",
    [((1, 9, 35, 44), True), ((2, 37, 70, 44), False), ((1, 2, 40, 2404), False), ((1, 7, 33, 3400), False)],
    ids=str,
)
@pytest.mark.parametrize("layouts", ["nt", "nn", "tt"])
@pytest.mark.parametrize("dtype, total", [(DType.I8, DType.I32), (DType.BF16, DType.F32)], ids=str)
def test_operands_that_lie_in_whole_words(sizes, layouts, dtype, total, interpreted):
    target = named_target("x86-64-v4+vnni+bf16") if interpreted else HOST
    run = runner(matmul(sizes, layouts, (dtype, dtype), total), target, interpreted)
    check_matmul(run, sizes, layouts, (dtype, dtype), total)


@pytest.mark.parametrize("dtype, product", [(torch.int8, torch._int_mm), (torch.bfloat16, torch.mm)])
def test_words_at_an_odd_address_that_the_epilogue_reads_too(dtype, product):
    x = torch.randint(-2, 3, (40 * 40 + 1,)).to(dtype)[1:].view(40, 40)
    found = torch.compile(lambda x: product(x, x.t()) + x, backend="castiron")(x)
    assert torch.equal(found.double(), x.double() @ x.double().T + x)


@pytest.mark.parametrize("layouts", ["nt", "tn"])
def test_one_compile_serves_every_size(layouts):
    symbols = [Symbol(name, hint=20) for name in ("z", "x", "y", "r")]
    bindings = [
        Binding(symbol, *at)
        for symbol, at in zip(symbols, [(0, "size", 0), (0, "size", 1), (1, "size", 2), (0, "size", 2)], strict=True)
    ]
    run = runner(matmul(symbols, layouts, bindings=tuple(bindings)))
    for sizes in [(2, 20, 20, 20), (1, 1, 1, 1), (1, 3, 600, 2500), (1, 700, 3, 9), (1, 257, 513, 1030)]:
        check_matmul(run, sizes, layouts)
    for sizes in [(0, 5, 5, 5), (1, 0, 5, 5), (1, 5, 0, 5), (2, 9, 5, 0), (2, 2, 5, 0)]:
        check_matmul(run, sizes, layouts)


@pytest.fixture(params=[True, False], ids=["interpreted", "run"])
def amx_runner(request):
    if not request.param and "amx" not in host_target().features:
        pytest.skip("needs a CPU with AMX")
    target = replace(named_target("x86-64-v4+vnni+bf16+amx"), processors=2)
    return functools.partial(runner, target=target, interpreted=request.param)


@pytest.mark.parametrize(
    ("sizes", "layouts"),
    [((2, 45, 70, 140), "nt"), ((1, 33, 65, 77), "tn"), ((1, 70, 31, 70), "nn"), ((1, 40, 36, 132), "tt")],
    ids=str,
)
@pytest.mark.parametrize("dtype, total", [(DType.I8, DType.I32), (DType.BF16, DType.F32)], ids=str)
def test_amx(amx_runner, plans, sizes, layouts, dtype, total):
    check_matmul(amx_runner(matmul(sizes, layouts, (dtype, dtype), total)), sizes, layouts, (dtype, dtype), total)
    assert plans[0].form == "amx"


@pytest.mark.parametrize("splits", [1, 4])
def test_amx_adds_up_rounds_and_splits_of_which_some_are_empty(amx_runner, monkeypatch, splits):
    default, sizes, types = CpuMatmul.default, (1, 33, 40, 75), ((DType.BF16, DType.BF16), DType.F32)
    shallow = {"mc": 64, "nc": 64, "kc": 16, "split_k": splits}
    monkeypatch.setattr(CpuMatmul, "default", lambda self: replace(default(self), **shallow))
    check_matmul(amx_runner(matmul(sizes, "nn", *types)), sizes, "nn", *types)


@pytest.mark.parametrize("arch", ["x86-64", "x86-64-v4+vnni+bf16", "armv8-a"])
@pytest.mark.parametrize(
    "dtype, total", [(DType.F32, DType.F32), (DType.BF16, DType.F32), (DType.I8, DType.I32)], ids=str
)
def test_other_machines_in_the_interpreter(arch, dtype, total):
    sizes = (1, 19, 35, 21)
    run = runner(matmul(sizes, "nt", (dtype, dtype), total), named_target(arch), interpreted=True)
    check_matmul(run, sizes, "nt", (dtype, dtype), total)


@pytest.mark.parametrize("rows", [3, 50])
def test_a_prologue_counts_for_nothing_past_the_end(rows):
    builder = Builder()
    a, b = tensor_input(builder, 0, (rows, 21)), tensor_input(builder, 1, (30, 21))
    left, right = (lambda i, j, r: 1 / load(a, (i, r))), (lambda i, j, r: load(b, (j, r)) + 1)
    graph = graph_of(builder, [contract(builder, (rows, 30), (21,), DType.F32, left, right)], 2)
    x, y = torch.rand(rows, 21) + 1, torch.rand(30, 21)
    torch.testing.assert_close(runner(graph)([x, y])[0], (1 / x) @ (y + 1).T)


@pytest.mark.parametrize("rows", [2, 100])
def test_weights_in_panels_are_read_in_place(rows, plans):
    width, builder = HOST.vector_bytes // 2, Builder()
    columns = 5 * width - 3
    a, b = tensor_input(builder, 0, (rows, 70)), tensor_input(builder, 1, (5, 70, width))
    left, right = (lambda i, j, r: load(a, (i, r))), (lambda i, j, r: load(b, (j // width, r, j % width)))
    graph = graph_of(builder, [contract(builder, (rows, columns), (70,), DType.F32, left, right)], 2)
    x, panels = whole_numbers((rows, 70)), whole_numbers((5, 70, width))
    assert torch.equal(runner(graph)([x, panels])[0], x @ panels.transpose(0, 1).flatten(1)[:, :columns])
    assert not plans[0].pack_b


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["channels_first", "channels_last"])
@pytest.mark.parametrize("channels, size, stride", [(48, 13, 1), (3, 30, 2), (21, 6, 1), (160, 5, 1)])
def test_convolution(order, channels, size, stride):
    builder, shapes = Builder(), [(2, channels, size, size), (40, channels, 3, 3)]
    image, weight = (tensor_input(builder, n, x, strides=dense_strides(x, order)) for n, x in enumerate(shapes))

    def window(z, o, y, x, c, p, q):
        y, x = y * stride + p - 1, x * stride + q - 1
        return guard(holds(y, x, size - 1 - y, size - 1 - x), load(image, (z, c, y, x)), 0)

    side = (size - 1) // stride + 1
    result = contract(
        builder, (2, 40, side, side), (channels, 3, 3), DType.F32, window, lambda z, o, y, x, *r: load(weight, (o, *r))
    )
    args = [torch.empty_strided(x, dense_strides(x, order)).copy_(whole_numbers(x)) for x in shapes]
    expected = F.conv2d(*(x.double() for x in args), stride=stride, padding=1)
    assert torch.equal(runner(graph_of(builder, [result], 2))(args)[0].double(), expected)
