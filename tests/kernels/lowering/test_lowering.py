"""A CPU's tile programs mean the same before and after they are lowered, for each instruction set."""

import random

import pytest
import torch
import torch.nn.functional as F

import castiron
from castiron import pipeline
from castiron.backends import backend_for
from castiron.backends.cpu import CpuBackend
from castiron.interpret.kernel import run_kernel
from castiron.ir import kernel as ir
from castiron.ir.dtype import DType
from castiron.ir.index import Symbol, Var
from castiron.ir.verify import verify_kernel
from castiron.kernels.lowering import lower_tiles
from castiron.kernels.writer import Writer
from castiron.targets.cpu.features import named_target
from helpers import scheduling
from helpers.experts_cases import layer, tokens

AMX = "x86-64-v4+vnni+bf16+amx"


def small(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


def attention(queries, keys, dtype=torch.float32, **settings):
    def fn(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, **settings)

    return fn, [torch.randn(1, 2, size, 20).to(dtype) for size in (queries, keys, keys)]


PROGRAMS = {
    "float32": lambda: (lambda a, b: (a @ b.T).relu(), [small(21, 45), small(35, 45)]),
    "bfloat16": lambda: (torch.mm, [small(33, 38, dtype=torch.bfloat16), small(38, 35, dtype=torch.bfloat16)]),
    "int8": lambda: (torch._int_mm, [small(33, 52, dtype=torch.int8) * 42, small(35, 52, dtype=torch.int8).T * 42]),
    "few int8": lambda: (torch._int_mm, [small(3, 271, dtype=torch.int8) * 42, small(35, 271, dtype=torch.int8).T]),
    "causal": lambda: attention(37, 70, is_causal=True),
    "decoding": lambda: attention(3, 75),
    "bfloat16 attention": lambda: attention(35, 41, torch.bfloat16),
    "experts": lambda: (
        castiron.mxfp4_experts,
        [*tokens(5, hidden=64, dtype=torch.float32), *layer(hidden=64, inner=32, dtype=torch.float32)],
    ),
}


def instructions(compiled):
    found = (s for step in compiled.launches for x in step.variants for s in ir.statements(x.kernel.body))
    return {s.op if isinstance(s, ir.Compute) else type(s).__name__ for s in found}


def run(name, arch, monkeypatch):
    monkeypatch.setattr(scheduling, "target_for", lambda _: named_target(arch))
    fn, args = PROGRAMS[name]()
    tolerance = 3e-2 if name == "bfloat16 attention" else 1e-4
    return scheduling.check(fn, args, machine="interpreted-cpu", tolerance=tolerance, libraries=False)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("arch", ["x86-64-v4+vnni+bf16", AMX])
def test_the_tile_program_itself_can_be_verified_and_run(name, arch, monkeypatch):
    monkeypatch.setattr(CpuBackend, "lower", lambda self, kernel: kernel)
    assert "Dot" in instructions(run(name, arch, monkeypatch))


@pytest.mark.parametrize(
    ("name", "arch", "instruction"),
    [
        ("float32", "armv8-a", "fma"),
        ("int8", "x86-64-v3", "dot2"),
        ("int8", "x86-64-v3+vnni", "dot4"),
        ("few int8", "x86-64-v4+vnni", "dot4"),
        ("bfloat16", "x86-64-v4+bf16", "dot2_bf16"),
        ("int8", AMX, "AmxDot"),
        ("bfloat16 attention", AMX, "AmxDot"),
    ],
)
def test_a_dot_becomes_the_targets_instruction(name, arch, instruction, monkeypatch):
    found = instructions(run(name, arch, monkeypatch))
    assert instruction in found and "Dot" not in found


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("arch", ["x86-64", AMX])
def test_random_configurations_for_other_cpus(name, arch, monkeypatch, request):
    pick = random.Random(request.node.name)

    def at_random(jobs, targets, options):
        families = {key: backend_for(targets["cpu"]).family_of(key.job, options, key.sizes) for key in jobs}
        return {key: (pick.choice(list(family.configs())), "at random") for key, family in families.items()}

    monkeypatch.setattr(pipeline, "tune_kernels", at_random)
    assert "Dot" not in instructions(run(name, arch, monkeypatch))


@pytest.mark.parametrize("rows", [1, 8, 13])
def test_a_tile_keeps_its_value_when_what_it_came_from_changes(rows):
    """It also sums along each lane, and stores a transpose, within a Limit that is only known at run time."""
    writer, count = Writer(), Symbol("count", 1, 16)
    source, result, sums = (ir.Argument(slot, DType.F32) for slot in range(3))
    m, n = writer.lane("m", 16), writer.lane("n", 11)
    writer.limit(m, count)
    tile = writer.declare(writer.read(source, m * 11 + n))
    before = writer.compute("neg", tile)
    writer.assign(tile, writer.compute("mul", tile, tile))
    writer.write(result, n * count + m, writer.compute("add", before, tile))
    writer.write(sums, n, writer.fold("add", tile, m))
    writer.write(sums, 11 + m, writer.fold("max", before, n))
    kernel = writer.finish("tiles", Var("task", 1), vector=writer.lane("lane", 8))
    x = small(rows, 11)
    for each in (kernel, lower_tiles(kernel)):
        verify_kernel(each, named_target("x86-64-v3"))
        found = torch.zeros(11, rows), torch.zeros(11 + rows)
        run_kernel(each, [x, *found], [rows])
        assert torch.equal(found[0], (x * x - x).T)
        assert torch.equal(found[1], torch.cat([(x * x).sum(0), (-x).amax(1)]))


def test_amx_starts_the_scores_from_a_zeroed_register(monkeypatch):
    (launch,) = run("bfloat16 attention", AMX, monkeypatch).launches
    dots = [s for s in ir.statements(launch.variants[0].kernel.body) if isinstance(s, ir.AmxDot)]
    assert {dot.adds for dot in dots} == {ir.Mask((-1,)), ir.Mask()}


@pytest.mark.parametrize(("use", "buffers"), [("last", 1), ("again", 2), ("in a loop", 2), ("under a Limit", 2)])
def test_a_tile_takes_the_scratch_of_an_operand_only_at_its_last_use(use, buffers):
    writer = Writer()
    source, result = (ir.Argument(slot, DType.F32) for slot in range(2))
    m, n = writer.lane("m", 4), writer.lane("n", 16)
    first = writer.stage(writer.read(source, m * 16 + n), m, n)
    with writer.loop("turn", 0, 2 if use == "in a loop" else 1):
        if use == "under a Limit":
            writer.limit(m, 4)
        second = writer.stage(writer.compute("neg", first), m, n)
        writer.write(result, m * 16 + n, writer.compute("mul", second, first if use == "again" else second))
    kernel = lower_tiles(writer.finish("chain", Var("task", 1), vector=writer.lane("lane", 8)))
    x, found = small(4, 16), torch.zeros(4, 16)
    run_kernel(kernel, [x, found], [])
    assert torch.equal(found, -x * x if use == "again" else x * x) and len(kernel.scratch) == buffers
