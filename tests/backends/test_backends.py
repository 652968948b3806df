import ast
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import castiron
from castiron.backends import BACKENDS, backend_for
from castiron.backends.cpu import CpuBackend
from castiron.frontend.lower import lower_graph
from castiron.interpret.program import run_program
from castiron.ir.program import Launch
from castiron.options import Options
from castiron.pipeline import compile_graph
from castiron.targets.cpu.features import named_target as cpu_target
from castiron.targets.cuda.features import named_target as gpu_target

MIDDLE = ("ir", "interpret", "passes", "schedule", "kernels", "plan", "tune", "pipeline.py", "pass_manager.py")


def questions_about_the_kind(source):
    """The lines that read a target's kind, test or look up by a device's name, or import one target's code."""

    def names_a_kind(node):
        return isinstance(node, ast.Constant) and str(node.value).partition(":")[0] in BACKENDS

    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value, "kind") if "target" in ast.unparse(value):
                yield node.lineno
            case ast.Attribute(_, "is_gpu"):
                yield node.lineno
            case ast.Compare() | ast.MatchValue() if any(map(names_a_kind, ast.walk(node))):
                yield node.lineno
            case ast.Dict(keys) | ast.Call(ast.Attribute(_, "startswith"), keys) if any(map(names_a_kind, keys)):
                yield node.lineno
            case ast.ImportFrom(str(module)) if module.split(".")[1:3] in (
                [folder, kind] for folder in ("targets", "backends") for kind in BACKENDS
            ):
                yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        "x = targets[device].kind",
        "x = target.is_gpu",
        "x = device != 'cpu'",
        "x = device.startswith('cuda')",
        "x = {'cpu': 1, 'cuda': 2}[name]",
        "from castiron.targets.cuda.features import capability",
    ],
)
def test_each_way_to_ask_is_noticed(line):
    assert list(questions_about_the_kind(line)) == [1]


def test_the_middle_of_the_compiler_never_asks_for_the_kind_of_target():
    root = Path(castiron.__file__).parent
    files = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] in MIDDLE]
    assert {path.relative_to(root).parts[0] for path in files} == set(MIDDLE)
    assert [f"{path}:{line}" for path in files for line in questions_about_the_kind(path.read_text())] == []


def test_a_third_kind_of_target_needs_only_a_backend(monkeypatch):
    lowered = []

    class Third(CpuBackend):
        def row_parts(self, length, rows, strided):
            return 40

        def needs_lowering(self, kernel):
            return True

        def lower(self, kernel):
            lowered.append(kernel := replace(kernel, name="lowered"))
            return kernel

    monkeypatch.setitem(BACKENDS, "third", Third)
    x, targets = torch.randn(3, 4000), {"cpu": replace(cpu_target("x86-64-v3"), kind="third")}
    graph = lower_graph(make_fx(lambda x: [x.sum(1)], tracing_mode="fake")(x), [x], Options(), targets)
    program = compile_graph(graph, Options(), targets)
    kernels = [variant.kernel for step in program.steps if isinstance(step, Launch) for variant in step.variants]
    assert kernels == lowered and (40, 3) in [buffer.shape for buffer in program.buffers]
    torch.testing.assert_close(run_program(program, [x], targets)[0], x.sum(1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("named", "here", "compiled_for", "runs"),
    [
        (cpu_target, "x86-64-v4", "x86-64-v3", True),
        (cpu_target, "x86-64-v3", "x86-64-v4", False),
        (cpu_target, "armv8-a", "x86-64", False),
        (gpu_target, "sm_90", "sm_90", True),
        (gpu_target, "sm_90", "sm_80", False),
    ],
)
def test_which_code_a_machine_can_run(named, here, compiled_for, runs):
    assert backend_for(named(here)).can_run(named(compiled_for)) is runs


def test_loading_compiled_code_imports_none_of_the_compiler():
    script = "import sys, castiron.jit.compile, castiron.jit.code; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    compiler = tuple(f"castiron.{name}" for name in ("pipeline", "pass", "schedule", "kernels", "tune"))
    assert "castiron.backends.cuda" in modules and [name for name in modules if name.startswith(compiler)] == []
