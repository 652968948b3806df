"""Library calls that only timing or a file of choices picks: attention, and matmuls of int8 and fp8."""

import logging

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.frontend.lower import lower_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Invoke, Launch
from castiron.ir.verify import verify_graph, verify_program
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cuda.features import named_target
from castiron.tune.choices import add_choices, read_choices
from helpers.scheduling import Compiled, check
from helpers.tuner_stand_ins import inputs_of, tune_without_a_gpu

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
TUNED = "max-autotune-no-cudagraphs"


def calls(program):
    return [step.operator.name for step in program.steps if isinstance(step, Invoke)]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Stands in for a GPU on which a plan with a library call takes `library` microseconds, and any other takes 2."""

    class Bench:
        library, timed = 1, []

        def __init__(self, site, programs):
            self.inputs = [buffer.shape for buffer in inputs_of(programs[0])]

        def agrees(self, program):
            return True

        def microseconds(self, program, expected):
            self.timed.append((self.inputs, program))
            return self.library if calls(program) else 2

    class Executable:
        def __init__(self, program, build, store):
            verify_program(program, dict.fromkeys(("cpu", "cuda:0"), named_target("sm_90")))
            self.run = program

    tune_without_a_gpu(monkeypatch, tmp_path, Executable, Bench)
    return Bench


def whole(*shape, dtype=BF16):
    return torch.randint(-2, 3, shape).to(dtype)


def int8(a, b, scale):
    return torch._int_mm(a, b.t()) * scale


def fp8(a, b, scale_a, scale_b, bias=None):
    return torch._scaled_mm(a.to(FP8), b.to(FP8).t(), scale_a, scale_b, bias, out_dtype=BF16).relu()


BYTES = {
    "int8": (int8, whole(72, 96, dtype=torch.int8) * 60, whole(80, 96, dtype=torch.int8), torch.rand(80)),
    "fp8 by tensor": (fp8, whole(80, 160), whole(48, 160), torch.tensor(0.5), torch.tensor(0.25)),
    "fp8 by row": (fp8, whole(80, 160), whole(48, 160), 2.0 ** whole(80, 1).float(), torch.rand(1, 48), whole(48)),
}


@pytest.mark.parametrize("name", BYTES)
def test_only_timing_hands_bytes_to_the_library(gpu, name):
    if name == "fp8 by row" and torch.__version__ < "2.13":
        pytest.skip("this PyTorch has no such product on the CPU")
    fn, *args = BYTES[name]
    assert not calls(check(fn, args, machine="interpreted-gpu", tolerance=1e-2).programs[0])
    torch.compiler.reset()
    (program,) = check(fn, args, machine="interpreted-gpu", tolerance=1e-2, mode=TUNED).programs
    assert calls(program) == ["aten._int_mm.default" if fn is int8 else "aten._scaled_mm.default"]
    assert len(gpu.timed) > 1


@pytest.mark.parametrize(("rows", "columns", "libraries"), [(16, 80, True), (72, 75, True), (72, 80, False)])
def test_the_library_is_not_asked_for_what_it_refuses(gpu, rows, columns, libraries):
    args = whole(rows, 96, dtype=torch.int8), whole(columns, 96, dtype=torch.int8), torch.rand(columns)
    check(int8, args, machine="interpreted-gpu", mode=TUNED, libraries=libraries)
    assert gpu.timed and not any(calls(program) for _, program in gpu.timed)


def two_layers(packed, bias, statistics=False):
    """As a GPU's trace has it. The heads are views of one tensor."""
    for _ in range(2):
        q, k, v = (torch.ops.aten.select(packed, 2, n).transpose(1, 2) for n in range(3))
        out, logarithms, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, statistics)
        packed = packed + out.transpose(1, 2).unsqueeze(2)
    return [packed, *[logarithms] * statistics]


def attention_program(statistics=False, **options):
    with FakeTensorMode():
        args = [torch.empty(shape, dtype=torch.float16, device="cuda") for shape in [(1, 40, 3, 2, 16), (1, 2, 40, 40)]]
    targets = {"cuda:0": named_target("sm_90")}
    graph = lower_graph(
        make_fx(lambda *x: two_layers(*x, statistics), tracing_mode="fake")(*args), args, Options(**options), targets
    )
    verify_graph(graph)
    return compile_graph(graph, Options(**options), targets)


def reasons(program):
    origins = (x for step in program.steps for x in getattr(step, "origins", [getattr(step, "origin", None)]))
    return {origin.why for origin in origins if origin and origin.why}


@pytest.mark.parametrize("winner", ["library", "generated"])
def test_attention_is_timed_once_and_can_be_pinned(gpu, tmp_path, winner):
    gpu.library, path = 1 if winner == "library" else 3, str(tmp_path / "choices.json")
    program = attention_program(mode=TUNED, choices=path)
    assert len(calls(program)) == 2 * (winner == "library")
    assert [(sorted(inputs), len(calls(x))) for inputs, x in gpu.timed] == [
        ([(1, 2, 40, 40), (1, 40, 3, 2, 16)], count) for count in (1, 0)
    ]
    (why,) = reasons(program)
    assert why.startswith(winner) and "chosen by timing" in why and why.count("us measured") == 2
    ((name, plan),) = read_choices(path).items()
    assert name.startswith("sm_90 float16 efficient_attention query=1x2x40x16 ") and plan == winner

    add_choices(path, {name: "generated"})
    program = attention_program(choices=path)
    assert len(gpu.timed) == 2 and {type(step) for step in program.steps} & {Invoke, Launch} == {Launch}
    got = run_program(program, [want := torch.randn(1, 40, 3, 2, 16).half(), bias := torch.randn(1, 2, 40, 40).half()])
    for _ in range(2):
        want = want + F.scaled_dot_product_attention(*want.permute(2, 0, 3, 1, 4), bias).transpose(1, 2).unsqueeze(2)
    torch.testing.assert_close(got, [want], atol=2e-2, rtol=2e-2)


def test_attention_whose_backward_needs_the_library_keeps_it(gpu):
    gpu.library = 3
    assert len(calls(attention_program(statistics=True, mode=TUNED))) == 1  # the first layer's logarithms are unused


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*BYTES, "attention"])
def test_both_candidates_run_and_agree_on_a_gpu(name, caplog, monkeypatch, tmp_path):
    if name.startswith("fp8") and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a gpu with fp8")

    def attend(packed):
        return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4), is_causal=True).transpose(1, 2) * 2

    monkeypatch.setenv("CASTIRON_CACHE_DIR", str(tmp_path))
    fn, *args = BYTES.get(name, (attend, torch.randn(2, 320, 3, 4, 64).to(BF16)))
    args = [x.cuda() for x in args]
    with caplog.at_level(logging.INFO, "castiron.tune"):
        torch.testing.assert_close(Compiled(fn, "cuda", mode=TUNED).run(*args), fn(*args), atol=4e-2, rtol=2e-2)
    assert "dropped" not in caplog.text and "library takes" in caplog.text and caplog.text.count(" takes ") > 1
