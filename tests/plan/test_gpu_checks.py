"""No value of a call that fails on a GPU reaches the caller. Its checks are proved, or go first, or trap."""

import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from castiron.interpret.program import run_program
from castiron.ir.kernel import can_fail
from castiron.ir.program import Invoke
from castiron.plan.checks import Policy
from castiron.targets.cuda.features import named_target
from helpers.scheduling import Compiled

ROWS = 6
# Each takes a matrix of ROWS rows and as many indices.
FROM_INPUTS = {
    "embedding": lambda x, at: F.embedding(at, x).sum(1),
    "negative indices": lambda x, at: x[at] * 2,
    "two tables": lambda x, at: F.embedding(at, x) + F.embedding(at // 2, x[:2]),
    "arithmetic": lambda x, at: x.index_select(0, at * 2 - 1).exp(),
    "a running sum": lambda x, at: F.embedding((at > 1).cumsum(0), x[:4]) + F.embedding((at < 0).cumsum(0) * ROWS, x),
    "indices of indices": lambda x, at: F.embedding(at.flip(0).gather(0, at), x),
    "gather": lambda x, at: x.softmax(0).gather(0, at[:, None].expand(-1, 3)),
    "scatter": lambda x, at: x.sin().scatter_add(0, at[:, None].expand_as(x), x),
    "index_put": lambda x, at: x.index_put((at,), x[0], accumulate=True),
    "a loss": lambda x, at: F.cross_entropy(x @ x.T, at, ignore_index=-1),
    "shifted labels": lambda x, at: F.cross_entropy(x @ x.T, F.pad(at[1:], (0, 1), value=-100)),
    "one_hot": lambda x, at: F.one_hot(at, ROWS).float() @ x,
    "a matmul": lambda x, at: x.repeat(1, 40)[at.repeat(50)] @ x.repeat(9, 40).T,
    "a bag": lambda x, at: F.embedding_bag(at[None], x),
}
PROVED = {
    "argmax": lambda x, at: x[(x @ x.T).argmax(1)],
    "a sort of doubles": lambda x, at: x.gather(1, x.double().argsort(1)),
    "clamp": lambda x, at: F.embedding((x[:, 0] * 9).long().clamp(0, 3), x[:4]),
    "remainder": lambda x, at: x[:4][x.argmax(1) % 4],
    "positions": lambda x, at: F.embedding(torch.arange(len(x)), x.cos()),
}


def planned(fn, dynamic=False):
    compiled = Compiled(fn, "interpreted-gpu", dynamic, Policy(early=True, traps=True))
    x, at = torch.randn(ROWS, 5), torch.tensor([1, 2, 3, 1, 2, 1])
    torch.testing.assert_close(compiled.run(x, at), fn(x, at))
    first = compiled.programs[0].steps[0]
    failing = [launch for launch in compiled.launches if any(can_fail(x.kernel) for x in launch.variants)]
    early = first if isinstance(first, Invoke) and first.operator.kind == "checks" else None
    return compiled, early, {failure.on_gpu for launch in failing for failure in launch.failures}


def fails(call, *args):
    try:
        call(*args)
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize("name", FROM_INPUTS)
def test_the_checks_that_go_first_fail_just_when_eager_does(name):
    compiled, early, others = planned(FROM_INPUTS[name])
    assert early and not others
    alone = replace(compiled.programs[0], steps=(early,), returns=())
    targets, x, seen = {"cpu": named_target("sm_90", processors=4)}, torch.randn(ROWS, 5), set()
    for place in (0, 3, ROWS - 1):
        for value in (-100, -ROWS - 1, -ROWS, -2, -1, 0, 1, 3, 4, ROWS - 1, ROWS, 1 << 40):
            at = torch.ones(ROWS, dtype=torch.long).index_fill(0, torch.tensor(place), value)
            args = [x, at] if alone.buffers[alone.inputs.get(0, -1)].dtype.is_float else [at, x]
            seen.add(expected := fails(FROM_INPUTS[name], x, at))
            assert fails(run_program, alone, args, targets) == expected, at
    assert seen == {True, False}


@pytest.mark.parametrize("name", FROM_INPUTS)
def test_checks_go_first_with_dynamic_sizes(name):
    _, early, others = planned(FROM_INPUTS[name], dynamic=True)
    assert early and not others


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", PROVED)
def test_an_index_that_is_proved_needs_no_check(name, dynamic):
    _, early, others = planned(PROVED[name], dynamic)
    assert not early and not others


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, at: x[(x @ x.T).sigmoid().mean(1).long()],
        lambda x, at: x[(x @ x.T).argmax(1) % 2 + (x @ x.T).gt(1e9).sum(1)],
        lambda x, at: x[((x @ x.T)[0] * 0).to(torch.int8).clamp(0, 100).mul(2).clamp(max=3).long()],
    ],
    ids=["a matmul", "beyond what is proved", "arithmetic that wraps"],
)
def test_any_other_index_traps(fn):
    assert planned(fn)[2] == {"traps"}


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_the_call_raises_and_the_next_works(mode):
    def fill(rows, at):
        rows[at] = 1.0

    compiled, memory = torch.compile(fill, backend="castiron", mode=mode), torch.zeros(12, 300, device="cuda")
    for _ in range(4):
        with pytest.raises(IndexError, match=r"test_gpu_checks.py:\d+: rows\[at\]"):
            compiled(memory[4:8], on_gpu(1, 4, -5))
        compiled(memory[4:8], on_gpu(0, 2, 3))
        assert memory[4:8].all() and not memory[:4].any() and not memory[8:].any()


@pytest.mark.gpu
def test_a_read_back_raises_in_the_same_call():
    compiled = torch.compile(lambda x, at: x[at].nonzero(), backend="castiron", fullgraph=True)
    with pytest.raises(IndexError, match="test_gpu_checks.py"):
        compiled(on_gpu(0, 5), on_gpu(1, 2))
    assert compiled(on_gpu(0, 5), on_gpu(0, 1)).tolist() == [[1]]


@pytest.mark.gpu
def test_the_host_runs_ahead_of_what_follows_the_checks():
    def fn(table, at):
        x = table[at]
        for _ in range(20):
            x = (x @ table).tanh()
        return x

    compiled, table = torch.compile(fn, backend="castiron"), torch.randn(4096, 4096, device="cuda")
    for _ in range(2):
        torch.cuda.synchronize()
        compiled(table, torch.arange(4096, device="cuda"))
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call",
    [
        "torch.compile(lambda x: x[(x @ x).sum(1).long()], backend='castiron')(x)",
        "(at.fill_(9), graph.replay(), result)[2]",
    ],
    ids=["a computed index", "in the caller's CUDA graph"],
)
def test_a_trap_leaves_no_value_to_read(call):
    script = f"""
        import torch, castiron.jit.backend
        x, at = torch.ones(4, 4, device="cuda"), torch.tensor([1], device="cuda")
        lookup = torch.compile(lambda x, at: x[at] + 1, backend="castiron")
        lookup(x, at)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = lookup(x, at)
        graph.replay()
        print(result.sum().item(), flush=True)
        print(({call}).tolist())
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode and done.stdout == "8.0\n" and "CUDA" in done.stderr, done.stderr
