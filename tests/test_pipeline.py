import logging
import re
from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from castiron import pipeline
from castiron.frontend.lower import lower_graph
from castiron.ir.program import Launch, Release
from castiron.ir.verify import Malformed
from castiron.kernels.rows.gpu_family import GpuRows
from castiron.options import Options, parse_options
from castiron.pass_manager import Unit, run_passes
from castiron.plan.checks import Policy
from castiron.targets.cpu.features import named_target as cpu_target
from castiron.targets.cuda.features import named_target

GPU = {"cpu": named_target("sm_90")}


def two_kernels(x):
    return [x.cumsum(0).cumsum(1).sin()]


def graph_of(fn, *args):
    args = args or (torch.randn(70, 90),)
    return lower_graph(make_fx(fn, tracing_mode="fake")(*args), args, Options(), {"cpu": named_target("sm_90")})


def test_the_environment_switches_verification_on(monkeypatch):
    assert Options().verify and parse_options().verify  # as conftest.py asks
    monkeypatch.setenv("CASTIRON_VERIFY", "0")
    assert not parse_options().verify


FAULTS = {
    "simplify": lambda graph: replace(graph, nodes=graph.nodes[::-1]),
    "place": lambda placement: replace(placement, nodes=placement.nodes[:-1]),
    "fuse": lambda schedule: replace(schedule, groups=schedule.groups[::-1]),
    "write_steps": lambda program: replace(program, buffers=program.buffers[:1]),
    "bind_kernels": lambda program: replace(program, steps=tuple(replace(x, variants=()) for x in program.steps)),
    "plan_memory": lambda program: replace(program, steps=(Release(0), *program.steps)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_verification_names_the_pass_at_fault(monkeypatch, name):
    right = getattr(pipeline, name)
    monkeypatch.setattr(pipeline, name, lambda *args: FAULTS[name](right(*args)))
    with pytest.raises(Malformed, match=f"after the pass {name}$"):
        pipeline.compile_graph(graph_of(two_kernels), Options(verify=True), GPU)


def test_a_malformed_kernel_is_found_only_with_verification(monkeypatch):
    build = GpuRows.build

    def without_its_first_statement(*args):
        routine = build(*args)
        (variant, *others), *rest = routine.launches
        broken = replace(variant, kernel=replace(variant.kernel, body=variant.kernel.body[1:]))
        return replace(routine, launches=((broken, *others), *rest))

    monkeypatch.setattr(GpuRows, "build", without_its_first_statement)
    graph = graph_of(lambda x: [x.sin()])
    assert pipeline.compile_graph(graph, Options(verify=False), GPU).steps
    with pytest.raises(Malformed, match=r"after the pass build_kernels$"):
        pipeline.compile_graph(graph, Options(verify=True), GPU)


def test_a_cpu_matmul_is_verified_and_dumped_before_and_after_its_lowering():
    graph, seen = graph_of(lambda a, b: [a @ b], torch.randn(70, 90), torch.randn(90, 50)), []
    targets = {"cpu": cpu_target("x86-64-v3")}
    unit = Unit(graph, Options(verify=True), targets, on_routine=lambda x, _: seen.append(x), records=[])
    texts = {record.name: record.text for record in run_passes(pipeline.PASSES, unit).records}
    assert "dot" in texts["build_kernels"] and "dot" not in texts["lower_kernels"] and "fma" in texts["lower_kernels"]
    assert seen == list(unit.routines.values())


def test_each_pass_is_timed_in_the_log(caplog):
    with caplog.at_level(logging.DEBUG, "castiron.compile"):
        pipeline.compile_frozen(graph_of(two_kernels), (), Options(), GPU)
    records = [record for record in caplog.records if record.name == "castiron.compile"]
    timed = [re.fullmatch(r"pass (\w+): \d+\.\d+ s", record.getMessage())[1] for record in records]
    assert timed == [each.name for each in pipeline.PASSES]
    assert {record.levelno for record in records} == {logging.DEBUG}


def test_the_work_on_frozen_weights_goes_through_the_same_passes():
    graph = graph_of(lambda x, w: [x * w.softmax(1)], torch.randn(8, 40), torch.randn(8, 40))
    unit = run_passes(pipeline.PASSES, Unit(graph, Options(), GPU, {1}, records=[]))
    texts = {record.name: record.text for record in unit.records}
    assert "exp" in texts["constants.fuse"] and "exp" not in texts["fuse"]


def test_each_routine_is_handed_on_before_the_next_is_written(monkeypatch):
    events, build = [], GpuRows.build
    monkeypatch.setattr(GpuRows, "build", lambda *args: events.append("write") or build(*args))
    unit = Unit(graph_of(two_kernels), Options(), GPU, on_routine=lambda *_: events.append("hand on"))
    run_passes(pipeline.PASSES, unit)
    assert events == ["write", "hand on"] * 2


def test_a_kernel_with_checks_is_handed_on_only_as_it_will_run():
    graph, seen = graph_of(lambda x, at: [x[at]], torch.randn(70, 90), torch.randint(70, (33,))), []
    unit = Unit(graph, Options(), GPU, None, Policy(early=True, traps=True), lambda x, _: seen.extend(x.kernels))
    steps = run_passes(pipeline.PASSES, unit).program.steps
    (launch,) = (step for step in steps if isinstance(step, Launch))
    (written,) = unit.routines.values()
    assert launch.variants[0].kernel in seen and written.kernels[0] not in seen


def test_a_dump_has_the_ir_after_each_pass_that_changed_it(monkeypatch, tmp_path):
    monkeypatch.setenv("CASTIRON_DUMP", str(tmp_path))
    torch.compile(lambda x: x.cumsum(0).cumsum(1).sum(), backend="castiron")(torch.randn(700, 900))
    (folder,) = tmp_path.glob("*/passes")
    texts = {path.stem.partition("_")[2]: path.read_text() for path in sorted(folder.glob("0*"))}
    assert {"input", "split_reductions", "place", "fuse", "write_steps", "build_kernels", "plan_memory"} <= set(texts)
    assert not {"split_kv", "propagate_layouts", "fuse_horizontally", "plan_checks"} & set(texts)
    assert "partial" in texts["split_reductions"] and "partial" not in texts["input"]
    assert "not fused with" in texts["fuse"]
    timed = [line.split()[2].partition("_")[2] for line in (folder / "seconds.txt").read_text().splitlines()]
    assert {"split_kv", *texts} <= set(timed)
