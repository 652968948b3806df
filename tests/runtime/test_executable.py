import gc
import itertools
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from castiron.cache.store import open_store
from castiron.ir.dtype import DType
from castiron.ir.graph import Binding
from castiron.ir.index import Symbol, Var, evaluate, maximum, minimum
from castiron.ir.kernel import Argument, For, Kernel, Number, Read, Register, Scratch, Write
from castiron.ir.operators import Host
from castiron.ir.program import Allocate, Invoke, Program, Release, Variant, View
from castiron.jit import machine
from castiron.runtime.executable import Executable, OverlapError
from helpers import runtime_cases as cases
from helpers.runtime_cases import I64, SIZE, K, N, buffer, whole


def load(program, built=None):
    def build(kernels, device):
        if built is not None:
            built.extend(kernel.name for kernel in kernels)
        return machine.build(kernels, device, open_store())

    return Executable(program, build, open_store())


def host(function):
    return Host("test", "custom", function)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def test_sizes_follow_the_index_algebra():
    a, b = Symbol("a", None), Symbol("b", None)
    indices = (a // b, a % b, minimum(a, b), maximum(a, b), 3 * a * a * b - b + 7, -a, 1 << 62)
    run = load(Program(2, (Binding(a, 0, "value"), Binding(b, 1, "value")), {}, {}, (), (), (*indices, None)))
    for x, y in itertools.product((-7, -6, -1, 0, 1, 3, 1 << 20), repeat=2):
        assert run([x, y]) == [*(evaluate(index, {a: x, b: y}) for index in indices), None]
    with pytest.raises(RuntimeError, match="does not fit in 64 bits"):
        run([1 << 40, 1])


def test_bad_arguments_are_errors():
    run = load(cases.plus("cpu", 1))
    for arguments in ([], (torch.arange(3),), [3]):
        with pytest.raises(TypeError, match="castiron expected"):
            run(arguments)
    with pytest.raises(RuntimeError, match="too few dimensions"):
        run([torch.tensor(1)])
    with pytest.raises(RuntimeError, match="no memory"):
        run([torch.arange(3, device="meta")])


@pytest.mark.parametrize("size", [0, 1, 2, 17, 100_003])
def test_every_task_runs(place, size):
    arguments = [torch.arange(size, device=place)]
    (result,) = load(cases.plus(place, 5))(arguments)
    assert arguments == [] and torch.equal(result, torch.arange(size, device=place) + 5)


def test_variants_are_chosen_by_size_and_alignment_and_compiled_when_needed(place):
    built, x = [], torch.zeros(9, dtype=torch.int64, device=place)
    variants = (
        Variant(cases.adder(1), (N,), when=(N - 8,), likely=False),
        Variant(cases.adder(2, aligned=True), (N,)),
        Variant(cases.adder(3), (N,), likely=False),
    )
    run = load(cases.one_launch(place, *variants), built)
    assert run([x[:2]])[0].tolist() == [2, 2] and built == ["add_2"]
    assert [run([part])[0][0] for part in (x[1:3], x[:8], x[:7], x[1:3])] == [3, 1, 2, 3]
    assert built == ["add_2", "add_3", "add_1"]


def test_each_thread_has_its_own_scratch_and_no_task_runs_twice():
    task, i, j = Var("task", K), Var("i", 3 * K), Var("j", 3 * K)
    out, block, mine, seen = Argument(0, I64), Scratch(0, I64, 3 * K), Register(0, I64), Register(1, I64)
    fill = For(i, 0, 3 * K, (Write(block, i, mine),))
    total = For(j, 0, 3 * K, (Read(seen, block, j), Write(out, task, seen, op="add")))
    kernel = Kernel("tally", (out,), (K,), task, (), (Number(mine, task), fill, total), (block,))
    run, before = load(cases.one_launch("cpu", Variant(kernel, (N,)))), torch.get_num_threads()
    try:
        for threads, size in itertools.product((1, 3, 5), (2, 1001)):
            torch.set_num_threads(threads)
            run([sums := torch.zeros(size, dtype=torch.int64)])
            assert torch.equal(sums, torch.arange(size) * 3 * size)
    finally:
        torch.set_num_threads(before)


def test_a_failure_names_the_line_and_leaves_the_program_usable(place):
    run = load(cases.plus(place, 1))
    with pytest.raises(IndexError, match=r"index out of range.*model.py:7: table\[ids\]"):
        run([torch.tensor([0, -1], device=place)])
    assert run([torch.tensor([0, 1], device=place)])[0].tolist() == [1, 2]


def test_read_back_and_require(place):
    run = load(cases.read_back(place))
    result, count = run([torch.tensor([2, 5, 9], device=place)])
    assert (result.tolist(), count) == ([3, 6], 2)
    with pytest.raises(RuntimeError, match="the count is too large"):
        run([torch.tensor([4, 5, 9], device=place)])
    with pytest.raises(RuntimeError, match="negative"):
        run([torch.tensor([-1], device=place)])


def test_branch_and_loop(place):
    x = torch.arange(4, device=place)
    branch = load(cases.region(place, "branch", (cases.plus(place, 1), cases.plus(place, 2)), K))
    assert [branch([x, flag])[0].tolist() for flag in (1, 0, -3)] == [[1, 2, 3, 4], [2, 3, 4, 5], [1, 2, 3, 4]]
    loop = load(cases.count_up(place))
    assert loop([x[1:], 6])[0].tolist() == [6, 7, 8]
    (unchanged,) = loop([x, 0])
    assert unchanged.tolist() == x.tolist() == [0, 1, 2, 3] and unchanged.data_ptr() != x.data_ptr()


def test_host_calls_see_inputs_workspaces_and_constants(place):
    x, extra = torch.arange(6, device=place), Symbol("extra")

    def function(itself, odd, part, halves, constant, size):
        assert itself is x and odd.tolist() == [1, 3, 5] and size == 12
        assert halves.dtype == torch.int32 and halves.tolist() == [1, 2, 3, 4, 5, 6]
        part += constant
        return None, torch.cat([part, part])[1:7], 41  # the kernel after it would refuse that address

    buffers = (
        buffer(place, N),
        buffer(place, 64 + 8 * N, dtype=DType.U8),
        buffer(place, N, within=(1, 64)),
        buffer(place, 1),
        buffer(place, N),
        buffer(place, N),
    )
    views = (whole(buffers, 0), View(0, I64, (N // 2,), (2,), 1), whole(buffers, 2), View(2, DType.I32, (N,), (2,)))
    steps = (
        Allocate(1),
        cases.add(place, 1, 0, 2),
        Invoke(host(function), (*views, whole(buffers, 3)), (2 * N,), (None, 4), (extra,)),
        Release(1),
        Allocate(5),
        replace(cases.add(place, 0, 4, 5), variants=(Variant(cases.adder(0, aligned=True), (N,)),)),
    )
    returns = (whole(buffers, 5), extra + 1, View(5, DType.U8, (2,), (8,), 8))
    run = load(Program(1, SIZE, {0: 0}, {3: (10).to_bytes(8, "little")}, buffers, steps, returns))
    for inference in (True, False):
        with torch.inference_mode(inference):
            result, answer, low_bytes = run([x])
        assert (result.tolist(), answer, low_bytes.tolist()) == ([12, 13, 14, 15, 16, 11], 42, [13, 14])


def test_a_complex_input_can_be_described_as_real():
    buffers = (buffer("cpu", N, 2, dtype=DType.F32),)
    x = torch.randn(5, dtype=torch.complex64)[1:]
    (result,) = load(Program(1, SIZE, {0: 0}, {}, buffers, (), (whole(buffers, 0),)))([x])
    assert torch.equal(result, torch.view_as_real(x))


def test_inputs_go_at_their_release_and_after_an_error():
    def function():
        assert [reference() is None for reference in references] == [True, False, True]
        raise KeyError("from the operator")

    steps = (Release(0), Invoke(host(function), (), (), ()))
    run = load(Program(3, (), {0: 0, 1: 1}, {}, (buffer("cpu", 2),) * 2, steps, ()))
    arguments = [torch.arange(2) for _ in range(3)]
    references = [weakref.ref(x) for x in arguments]
    with pytest.raises(KeyError, match="from the operator"):
        run(arguments)
    assert references[1]() is None
    dead = weakref.ref(function)
    del run, steps, function
    gc.collect()
    assert dead() is None


def test_a_written_input_may_not_overlap_another():
    buffers = (buffer("cpu", 3),) * 3
    steps = (cases.add("cpu", 1, 0, 1, 3),)
    run, x = load(Program(3, (), {0: 0, 1: 1, 2: 2}, {}, buffers, steps, (), frozenset({1}))), torch.arange(9)
    for starts in ((0, 2, 6), (6, 0, 2), (3, 3, 6)):
        arguments = [x[start : start + 3] for start in starts]
        with pytest.raises(OverlapError):
            run(arguments)
        assert len(arguments) == 3
    run([x[0:3], x[4:7], x[1:4]])
    assert x.tolist() == [0, 1, 2, 3, 1, 2, 3, 7, 8]


def test_threads_share_an_executable(place):
    run = load(cases.count_up(place))

    def count(limit):
        x = torch.arange(20_000, device=place)
        return torch.equal(run([x, limit])[0], x + limit)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(count, range(16)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_with_one_thread_can_run():
    run, x = load(cases.plus("cpu", 1)), torch.arange(1000)
    run([x])
    if not (child := os.fork()):
        torch.set_num_threads(1)
        os._exit(run([x])[0].tolist() != list(range(1, 1001)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.gpu
def test_launches_follow_the_current_stream_into_a_cuda_graph():
    run, x, graph = load(cases.plus("cuda:0", 2)), torch.arange(1000, device="cuda"), torch.cuda.CUDAGraph()
    run([x])
    with torch.cuda.graph(graph):
        (result,) = run([x])
    x += 5
    graph.replay()
    assert torch.equal(result, x + 2)
