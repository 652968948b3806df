"""A short, seeded run of the fuzzer, and the proof that it can see a fault."""

import collections
import os

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from castiron.frontend.lower import lower_graph
from tools.fuzz import stages
from tools.fuzz.case import Case
from tools.fuzz.generate import generate
from tools.fuzz.reduce import reduce

PROGRAMS = int(os.environ.get("FUZZ_PROGRAMS", 30))


def fuzz(chosen, device, programs):
    tally = collections.Counter()

    # `reduce` knows what a program is made of, and needs far fewer tries than Hypothesis's own shrinking.
    @settings(max_examples=programs, deadline=None, derandomize=True, phases=[Phase.generate], database=None)
    @given(st.randoms(use_true_random=True).map(generate))
    def trial(case):
        if fault := stages.check(case, chosen, device, tally):
            case, fault = reduce(case, fault, device, seconds=20)
            pytest.fail(f"{fault.stage}: {fault.message}\n{fault.detail}{case}", pytrace=False)

    trial()
    assert tally[chosen[-1]] > programs // 2


def test_random_programs_through_every_interpreter_and_compiled():
    fuzz(["graph", "cpu", "cuda", "compiled"], "cpu", 3 * PROGRAMS)


def test_random_programs_through_triton_and_the_emulator():
    fuzz(["ptx"], "cpu", PROGRAMS)


def test_random_programs_through_torch_compile(device):
    fuzz(["jit"], device, PROGRAMS // 3 if device == "cuda" else PROGRAMS)


def test_a_planted_fault_is_found_and_reduced(monkeypatch):
    def lower_wrongly(gm, inputs, options, targets):
        nodes = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.amax.default)
        for node in nodes:
            node.target = torch.ops.aten.amin.default
        graph = lower_graph(gm, inputs, options, targets)
        for node in nodes:
            node.target = torch.ops.aten.amax.default
        return graph

    monkeypatch.setattr(stages, "lower_graph", lower_wrongly)
    case = Case(
        """
        x0 = data([a, b], 'float32', 1)
        v0 = x0.exp()
        v0.add_(1)
        v2 = v0.amax(0)
        v3 = v2.softmax(0)
        return [v0, v3]
        """,
        ((5, 7, 1),),
    )
    small, fault = reduce(case, stages.check(case, ["graph"]))
    assert fault.kind == ("graph", "wrong value")
    assert len(small.lines) == 3 and "amax" in small.lines[1]
