import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import castiron
from castiron.frontend.lower import lower_graph
from castiron.interpret.graph import run_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Launch
from castiron.options import Options
from castiron.pipeline import compile_frozen, compile_graph
from castiron.plan.checks import Policy
from castiron.serving.experts import decode
from castiron.targets.cpu.features import host_target
from castiron.targets.cuda.features import named_target
from castiron.targets.cuda.toolchain import compile_kernels
from helpers.experts_cases import layer, tokens
from helpers.scheduling import Compiled


def assert_near(got, want):
    """Sums in another order round a few results the other way. Anything systematic shows in the mean."""
    step = torch.finfo(want.dtype).eps if want.itemsize == 2 else 1e-5
    torch.testing.assert_close(got, want, rtol=0, atol=step * want.abs().max().item())
    assert (got - want).float().abs().mean() <= step / 4 * want.float().abs().mean()


def moved(args, machine):
    def to_gpu(x):
        whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).cuda()
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    return list(map(to_gpu, args)) if machine == "cuda" else args


def agree(compiled, *args):
    args = moved(args, compiled.machine)
    assert_near(compiled.run(*args), castiron.mxfp4_experts(*args))


def graph_of(*args):
    return lower_graph(
        make_fx(lambda *x: [castiron.mxfp4_experts(*x)], tracing_mode="fake")(*args),
        args,
        Options(),
        {"cpu": host_target()},
    )


def test_codes_mean_what_the_format_says():
    blocks = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE] * 2, dtype=torch.uint8)[None]
    values = [0, 1, 2, 3, 4, 6, 8, 12]
    assert decode(blocks, torch.tensor([128], dtype=torch.uint8)).tolist() == (values + [-x for x in values]) * 2


def test_one_compile_serves_every_count(machine):
    compiled, weights = Compiled(castiron.mxfp4_experts, machine, dynamic=True, strict=True), layer(4, 64, 32)
    for number in (7, 2, 3, 20, 65, 300):
        agree(compiled, *tokens(number, hidden=64), *weights)
    for number in (2, 9, 66):  # one expert has every token, twice over, and the others have none
        x, experts, shares = tokens(number, hidden=64)
        agree(compiled, x, torch.full_like(experts, number % 4), shares, *weights)
    (program,) = compiled.programs
    assert {type(step).__name__ for step in program.steps} <= {"Launch", "Allocate", "Release", "Require"}

    x, experts, shares = tokens(2, hidden=64)
    experts[1, 1] = 4
    with pytest.raises(RuntimeError, match="expert is out of range"):
        compiled.run(*moved((x, experts, shares, *weights), machine))


def test_the_experts_that_a_call_is_given_are_checked_first():
    compiled = Compiled(castiron.mxfp4_experts, "interpreted-gpu", checks=Policy(early=True, traps=True))
    x, experts, shares = tokens(2, hidden=64)
    agree(compiled, x, experts, shares, *layer(4, 64, 32))
    assert compiled.programs[0].steps[0].operator.kind == "checks"
    assert {failure.on_gpu for launch in compiled.launches for failure in launch.failures} == {"ruled out"}


@pytest.mark.parametrize("number", [1, 70])
def test_several_tiles_each_way(machine, number):
    compiled = Compiled(castiron.mxfp4_experts, machine, strict=True)
    agree(compiled, *tokens(number, 2, hidden=288), *layer(2, 288, 160))


@pytest.mark.parametrize(("dtype", "top", "number"), [(torch.float32, 9, 1), (torch.float16, 1, 130)])
def test_other_dtypes(machine, dtype, top, number):
    x, experts, shares = tokens(number, 9, top, 32, dtype)
    agree(Compiled(castiron.mxfp4_experts, machine, strict=True), x, experts.int(), shares, *layer(9, 32, 32, dtype))


def test_any_layout(machine):
    x, experts, shares = tokens(3, hidden=32)
    weights = list(layer(hidden=32, inner=64))
    weights[0] = weights[0].transpose(1, 3).contiguous().transpose(1, 3)
    weights[4] = weights[4].mT.contiguous().mT
    if machine != "interpreted-gpu":  # which can't look at words that aren't aligned
        weights[3] = torch.cat([weights[3].new_zeros(1), weights[3].flatten()])[1:].view(weights[3].shape)
    agree(Compiled(castiron.mxfp4_experts, machine, strict=True), x.T.contiguous().T, experts, shares, *weights)


@pytest.mark.parametrize("exponent", [-115, -80, 40, 115])
@pytest.mark.parametrize("hidden", [32, 96])  # a GPU decodes whole words only for the larger
def test_far_scales(machine, exponent, hidden):
    x, experts, shares = tokens(2, hidden=hidden)
    blocks, scales, *rest = layer(hidden=hidden, inner=32)
    scales = (scales.int() + exponent + 3).to(torch.uint8)
    agree(Compiled(castiron.mxfp4_experts, machine), x * 2.0**-exponent, experts, shares, blocks, scales, *rest)


def test_no_tokens():
    assert Compiled(castiron.mxfp4_experts, "cpu", strict=True).run(*tokens(0), *layer()).shape == (0, 96)


def test_the_graph_means_the_same():
    args = *tokens(5), *layer()
    assert_near(run_graph(graph_of(*args), args)[0], castiron.mxfp4_experts(*args))


def test_gradients_come_from_the_reference():
    x, experts, shares = tokens(3, dtype=torch.float32)
    weights = layer(dtype=torch.float32)
    castiron.mxfp4_experts(x, experts, shares.requires_grad_(), *weights).sum().backward()
    first = castiron.mxfp4_experts(x, experts[:, :1], torch.ones(3, 1), *weights)
    torch.testing.assert_close(shares.grad[:, 0], first.sum(1), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("number", "change", "error", "message"),
    [
        (0, lambda x: x[:, :64], ValueError, r"x to have the shape \[3, 96\], not \[3, 64\]"),
        (0, lambda x: x[None], ValueError, "dimensions"),
        (1, torch.Tensor.float, TypeError, "experts to be torch.int64"),
        (1, lambda x: x - 4, RuntimeError, "expert is out of range"),
        (3, torch.Tensor.char, TypeError, "gate_up_blocks to be torch.uint8"),
        (6, lambda x: x[:, :90], ValueError, "multiples of 32"),
        (7, lambda x: x.mT, ValueError, "down_scales to have the shape"),
    ],
)
def test_bad_arguments(number, change, error, message):
    args = [*tokens(3), *layer()]
    args[number] = change(args[number])
    with pytest.raises(error, match=message):
        castiron.mxfp4_experts(*args)


@pytest.mark.parametrize("layout", ["rows", "turned", "columns"])
def test_grouped_matmuls_of_any_size(machine, layout):
    compiled = Compiled(torch._grouped_mm, machine, dynamic=True, libraries=False)
    for ends in ([8, 8, 40], [0, 8, 8, 152, 160]):
        rows, groups = torch.randint(-3, 4, (ends[-1], 88)).bfloat16(), torch.randint(-3, 4, (len(ends), 88, 24))
        groups = groups.bfloat16().mT.contiguous().mT if layout == "turned" else groups.bfloat16()
        args = *((groups.mT, rows.T) if layout == "columns" else (rows, groups)), torch.tensor(ends).int()
        assert torch.equal(compiled.run(*moved(args, machine)).cpu(), torch._grouped_mm(*args))
    assert len(compiled.programs) == 1


@pytest.mark.parametrize(("right", "good", "bad"), [((3, 24, 8), 8, [16, -8]), ((24, 8), 16, [-8])])
def test_offsets_that_run_backwards_give_eagers_result_or_an_error(right, good, bad):
    fast, args = Compiled(torch._grouped_mm, "cpu").run, (torch.ones(24, 24).bfloat16(), torch.ones(right).bfloat16())
    assert torch.equal(fast(*args, ends := torch.tensor([good, 8, 24]).int()), torch._grouped_mm(*args, ends))
    for first in bad:
        with pytest.raises(RuntimeError, match="run backwards"):
            fast(*args, torch.tensor([first, 8, 24]).int())


def test_a_negative_limit_clamps_as_pytorch_does():
    args = *tokens(3), *layer()
    fast = Compiled(lambda *args: castiron.mxfp4_experts(*args, limit=-1.0), "cpu").run
    assert_near(fast(*args), castiron.mxfp4_experts(*args, limit=-1.0))


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_assembles(arch):
    """The product with the gate, for the fewest rows, and for the most on each kind of tensor core."""
    target = named_target(arch)
    for number, launch in ((1, 0), (4096, 2)) if arch in ("sm_86", "sm_90", "sm_100") else ((1, 0),):
        program = compile_graph(graph_of(*tokens(number, 4, 2, 640), *layer(4, 640, 640)), Options(), {"cpu": target})
        kernel = [step for step in program.steps if isinstance(step, Launch)][launch].variants[0].kernel
        (binary,) = compile_kernels([kernel], target)
        assert "bf16x2" in binary.source


def test_freezing_copies_the_scales_and_never_the_codes():
    args, targets = [*tokens(1), *layer()], {"cpu": named_target("sm_90")}
    want = castiron.mxfp4_experts(*args)
    prepare, rest = compile_frozen(graph_of(*args), range(3, 9), Options(), targets)
    made = run_program(prepare, list(args), targets)
    assert [(x.shape, x.stride(1)) for x in made] == [(args[4].shape, 1), (args[7].shape, 1)]
    assert_near(run_program(rest, [*args, *made], targets)[0], want)
