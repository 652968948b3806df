import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from castiron.interpret.kernel import run_kernel
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Symbol, Var, ceildiv
from castiron.targets.cuda import assembler
from castiron.targets.cuda.features import named_target
from castiron.targets.cuda.source import print_kernel
from castiron.targets.cuda.toolchain import compile_kernels, job_for
from helpers.cuda_cases import CASES, Case, launch

# What is printed differs between GPUs only where fp8 or a product is involved.
BY_ARCH = ["conversions-f8e4m3", "conversions-f8e5m2", "conversions-f32", "product-bf16", "product-f8e4m3"]
INEXACT = "exp exp2 expm1 log log2 log10 log1p tanh erf sin cos tan asin acos atan sinh cosh asinh acosh atanh".split()
INEXACT += "erfc lgamma pow atan2 hypot rsqrt fma logaddexp".split()


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_cases_assemble(arch):
    kernels = [CASES[name]().kernel for name in (CASES if arch == "sm_80" else BY_ARCH)]
    for binary in compile_kernels(kernels, named_target(arch)):
        assert binary.image.startswith(b"\x7fELF") and binary.symbol.encode() in binary.image


def ptx(case, tmp_path):
    job = job_for(case.kernel, named_target("sm_90"))
    return assembler.to_ptx(job, assembler.parse(job, tmp_path / "kernel.py"))


@pytest.mark.parametrize("wide", [False, True])
def test_masked_accesses_take_sixteen_bytes(wide, tmp_path):
    rows, eighths, x = Symbol("rows", 1), Symbol("eighths", 1), Var("x", 1024)
    count = rows * eighths * 8
    case = Case((x,), Var("task", ceildiv(count, 1024)), {rows: 1, eighths: 1}, wide)
    mask = ir.Mask((count - 1 - case.at, case.at - 8 * eighths))
    source, result = (case.buffer(DType.BF16, torch.zeros(8)) for _ in range(2))
    offset = case.at // (8 * eighths) * 24 * eighths + case.at % (8 * eighths)
    case.add(ir.Write(result, case.at, case.add(ir.Read(case.new(DType.BF16), source, offset, mask)), mask))
    assert re.findall(r"(?:ld|st)\.global\S*", ptx(case, tmp_path)) == ["ld.global.v4.b32", "st.global.v4.b32"]


def test_a_chosen_argument_stays_aligned(tmp_path):
    assert re.findall(r"ld\.global\S*", ptx(CASES["chosen"](), tmp_path)) == ["ld.global.v4.b32"]


def test_a_run_of_equal_elements_is_read_once():
    source = print_kernel(CASES["packed"]().kernel, named_target("sm_90"), "f")
    assert source.count("tl.reshape") == 3 and "//" not in source


def test_nothing_is_contracted_and_max_keeps_nan(tmp_path):
    case = Case()
    a = case.read(DType.F32, torch.zeros(1))
    case.show("result", case.compute("max", case.compute("add", case.compute("mul", a, a), a), a))
    text = ptx(case, tmp_path)
    assert "max.NaN.f32" in text and "fma" not in text


@pytest.mark.parametrize(("last", "accurate"), [(DType.BF16, False), (DType.F32, True), (DType.I32, True)])
def test_division_is_approx_only_where_that_cannot_be_seen(last, accurate):
    case = Case()
    a = case.read(DType.F32, torch.zeros(1))
    case.show("result", case.compute("cast", case.compute("div", a, a), to=last))
    assert ("_divide" in print_kernel(case.kernel, named_target("sm_90"), "f")) == accurate


def test_short_forms_of_activations():
    source = print_kernel(CASES["approximate_operations"]().kernel, named_target("sm_90"), "f").partition("def f")[2]
    assert source.count("_approx_sigmoid(") == 2 and source.count("_approx_erf_plus_one(") == 1


@pytest.mark.parametrize("changes", [False, True])
def test_a_rounding_is_one_instruction_unless_its_source_has_changed(changes, tmp_path):
    case = Case()
    total = case.add(ir.Declare(case.new(DType.F32), case.read(DType.F32, torch.zeros(1))))
    narrow = case.compute("cast", total, to=DType.BF16)
    case.body += [ir.Assign(total, case.compute("neg", total))] * changes
    case.show("result", case.compute("cast", narrow, to=DType.F32))
    assert ("cvt.rn.bf16x2.f32" in ptx(case, tmp_path)) != changes


@pytest.fixture(scope="module", params=["as it is", "without fp8"])
def compiled(request):
    target = named_target("sm_{}{}".format(*torch.cuda.get_device_capability()))
    if request.param == "without fp8":
        target = replace(target, features=target.features - {"fp8"})
    binaries = compile_kernels([build().kernel for build in CASES.values()], target)
    return dict(zip(CASES, binaries, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_cases_agree_with_pytorch(name, compiled):
    case = CASES[name]()
    on_gpu = [buffer.cuda() for buffer in case.buffers]
    code = launch(compiled[name], case.kernel, on_gpu, list(case.sizes.values()))
    check_case(name, case, code, [buffer.cpu() for buffer in on_gpu])


@pytest.mark.parametrize(("name", "arch"), [*((x, "sm_90") for x in CASES), *((x, "sm_80") for x in BY_ARCH)])
def test_emulated_cases_agree_with_pytorch(name, arch, emulator):
    case = CASES[name]()
    buffers = [buffer.clone() for buffer in case.buffers]
    check_case(
        name, case, emulator.run_kernel(case.kernel, buffers, list(case.sizes.values()), named_target(arch)), buffers
    )


def check_case(name, case, code, buffers):
    assert code == run_kernel(case.kernel, case.buffers, list(case.sizes.values()))
    wrong = {}
    for slot, label in case.labels.items():
        actual, expected = buffers[slot], case.buffers[slot]
        if label == "sqrt" and name.startswith("operations"):  # PyTorch's own is an ulp off on some CPUs
            with np.errstate(invalid="ignore"):
                expected = torch.from_numpy(np.sqrt(case.buffers[0].numpy()))
        if not expected.is_floating_point():
            good = actual.long() == expected.long()
        else:
            info = torch.finfo(expected.dtype)
            actual, expected = actual.double(), expected.double()
            if label in INEXACT or name == "approximate_operations":
                slack = info.eps * (1 if info.bits == 16 else 8)
                good = actual.isclose(
                    expected, slack, slack if label in ("lgamma", "logaddexp") else info.tiny, equal_nan=True
                )
            else:
                same_sign = (actual.signbit() == expected.signbit()) | bool(re.search("max|min|along", label))
                good = ((actual == expected) & same_sign) | (actual.isnan() & expected.isnan())
        if not good.all():
            at = int((~good).nonzero()[0])
            wrong[label] = f"{int((~good).sum())} wrong; at {at}, {actual[at].item()} for {expected[at].item()}"
    assert not wrong, str(wrong)
