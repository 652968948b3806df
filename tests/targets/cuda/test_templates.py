"""Every template is scheduled and assembled for each architecture, with no GPU, and a refusal is survived."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from castiron.errors import InternalError
from castiron.frontend.lower import lower_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Launch
from castiron.options import Options
from castiron.passes.matmul import select
from castiron.passes.matmul.costs import plans_for
from castiron.pipeline import compile_graph
from castiron.plan.variant_fallback import build_with_fallback
from castiron.targets.cuda import assembler
from castiron.targets.cuda.features import named_target
from castiron.targets.cuda.source import print_kernel
from castiron.targets.cuda.toolchain import compile_kernels

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
aten = torch.ops.aten


def attend(q, k, v):
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=q.shape[2] > 1)[0]


def by_blocks(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.t(), scale_a.t(), scale_b.t(), out_dtype=BF16)


# A function, and the dtype and shape of each argument.
TEMPLATES = {
    "large": (torch.mm, [(BF16, 4096, 4096)] * 2),
    "long sum": (torch.mm, [(BF16, 16, 65536), (BF16, 65536, 16)]),
    "one row": (F.linear, [(BF16, 1, 2048), (BF16, 2048, 2048)]),
    "gated": (lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), [(BF16, 4, 512), *[(BF16, 8192, 512)] * 2]),
    "int8": (lambda a, b: torch._int_mm(a, b.t()), [(torch.int8, 64, 256)] * 2),
    "fp8": (by_blocks, [(FP8, 128, 256), (FP8, 128, 256), (torch.float32, 2, 128), (torch.float32, 128, 2)]),
    "int8 weights": (aten._weight_int8pack_mm, [(BF16, 8, 256), (torch.int8, 64, 256), (BF16, 64)]),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), [(BF16, 2, 64, 8, 8), (BF16, 64, 64, 3, 3)]),
    "attention": (attend, [(BF16, 1, 2, 256, 32)] * 3),
    "decoding": (attend, [(BF16, 1, 2, 1, 32), *[(BF16, 1, 2, 1024, 32)] * 2]),
    "sort and scan": (lambda x: x.sort().values.cumsum(1), [(torch.int32, 64, 16)]),
}


def program_of(function, args, arch):
    options, targets = Options(libraries=False, strict=True), {"cpu": named_target(arch)}
    graph = lower_graph(make_fx(function, tracing_mode="fake")(*args), args, options, targets)
    return compile_graph(graph, options, targets)


def likely(program):
    launches = (step for step in program.steps if isinstance(step, Launch))
    return [variant.kernel for launch in launches for variant in launch.variants if variant.likely]


def examples(name):
    function, tensors = TEMPLATES[name]
    return function, [torch.empty(shape, dtype=dtype) for dtype, *shape in tensors]


@pytest.fixture
def persistent(monkeypatch):
    """Large matmuls take TMA where the GPU has it."""
    usual = select.default_plan

    def default_plan(site):
        plans = (plan for plan in plans_for(site) if plan.tiling and plan.tiling.persistent)
        return next(plans, usual(site)) if site.problem.m > 200 and site.problem.k > 100 else usual(site)

    monkeypatch.setattr(select, "default_plan", default_plan)


@pytest.mark.filterwarnings("error:castiron uses")
@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_every_template_assembles_and_fits(arch, persistent):
    target, kernels = named_target(arch), []
    for name in TEMPLATES:
        kernels += likely(program_of(*examples(name), arch))
    general = next(x for x in program_of(*examples("int8"), arch).steps if isinstance(x, Launch)).variants[-1].kernel
    binaries = compile_kernels([*kernels, general], target)
    assert all(
        binary.image.startswith(b"\x7fELF") and binary.shared_bytes <= target.shared_bytes for binary in binaries
    )
    assert ("make_tensor_descriptor" in binaries[0].source) == ("tma" in target.features)
    assert all(("_grid(" in binary.source) == ("pdl" in target.features) for binary in binaries)


def test_only_small_blocks_start_early_and_only_on_gpus_that_can():
    def early(name, arch):
        kernels = likely(program_of(*examples(name), arch))
        return [binary.uses_pdl for binary in compile_kernels(kernels, named_target(arch))]

    assert early("one row", "sm_90") == ["pdl" in named_target("sm_90").features]
    assert early("one row", "sm_80") == early("large", "sm_90") == [False]


def test_only_rows_that_a_task_reads_are_fetched_early():
    def fetched(function, *shapes):
        (kernel,) = likely(program_of(function, [torch.empty(shape, dtype=BF16) for shape in shapes], "sm_90"))[:1]
        return re.findall(r"_fetch\(b\d \+ (.*)\)", print_kernel(kernel, named_target("sm_90"), "f"))

    def two(x, first, second):
        return torch.cat([F.linear(x, first).flip(1), F.linear(x, second).flip(1)], 1)

    first, second = fetched(two, (1, 2048), (128, 2048), (64, 2048))
    assert first.startswith("(2048 * task), 4096, ") and first.endswith("(task < 128)")
    assert second.startswith("(2048 * task - 262144), 4096, ") and second.endswith("(task >= 128)")
    assert not fetched(lambda x: x.sum(1), (512, 2048))


def refusing(monkeypatch, refuses):
    to_cubin = assembler.to_cubin
    monkeypatch.setattr(assembler, "to_cubin", lambda job, ptx, path: to_cubin(job, "?" if refuses(job) else ptx, path))


def test_a_gpu_that_refuses_tma_gets_plain_reads(monkeypatch, persistent):
    refusing(monkeypatch, lambda job: "descriptor" in job.source)
    args = torch.empty(256, 128, dtype=BF16), torch.empty(128, 128, dtype=BF16)
    with pytest.warns(RuntimeWarning, match="simpler kernel, because ptxas refused") as caught:
        (binary,) = compile_kernels(likely(program_of(torch.mm, args, "sm_120")), named_target("sm_120"))
    assert len(caught) == 1 and "tl.dot" in binary.source and "descriptor" not in binary.source


def test_a_refused_variant_gives_way_to_the_next(monkeypatch):
    target, args = named_target("sm_120"), [torch.randint(-2, 3, (32, 64)).to(BF16) for _ in range(2)]
    program = program_of(F.linear, args, "sm_120")

    def build(program):
        (launch,) = (step for step in program.steps if isinstance(step, Launch))
        compile_kernels([launch.variants[0].kernel], target)
        return program

    refusing(monkeypatch, lambda job: job.aligned)
    with pytest.warns(RuntimeWarning, match="more general kernel, because ptxas refused") as caught:
        rest = build_with_fallback(program, build)
    assert len(caught) == 1 and torch.equal(run_program(rest, list(args), {"cpu": target})[0], F.linear(*args))
    refusing(monkeypatch, lambda job: True)
    with warnings.catch_warnings(action="ignore"), pytest.raises(InternalError, match="ptxas refused"):
        build_with_fallback(program, build)
