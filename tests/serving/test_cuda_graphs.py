"""CUDA graphs. Each test runs on a real GPU, and on a mock driver in a process of its own."""

import io
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from torch.testing import assert_close

import castiron
from castiron.serving.cuda_graphs import GraphedExecutable
from helpers.runtime_cases import build_mock_driver
from helpers.serving_mock import MockGpu, alias

MOCKED = "CASTIRON_TEST_MOCK_GPU" in os.environ
CALLS, SYNCHRONIZE = [], [torch.cuda.synchronize]


def operator(function, fake=lambda x, *_: torch.empty_like(x), **settings):
    op = torch.library.custom_op(f"serving::{function.__name__}", function, **{"mutates_args": ()} | settings)
    op.register_fake(fake)
    return op


@operator
def library_twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


library_twice.register_autograd(lambda ctx, grad: library_twice(grad))


@partial(operator, fake=lambda x, weight: x.new_empty(x.shape[0], weight.shape[1]))
def matmul(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


def matmul_backward(ctx, grad):
    x, weight = ctx.saved_tensors
    return matmul(grad, weight.T), matmul(x.T, grad)


matmul.register_autograd(
    matmul_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@operator
def attention(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(len(x))
    return x.flip(0)


@operator
def waits(x: torch.Tensor) -> torch.Tensor:
    SYNCHRONIZE[0]()
    return x + 1


@pytest.mark.skipif(MOCKED or torch.version.cuda is not None, reason="this PyTorch would load the real driver")
def test_on_a_mock_driver(tmp_path):
    build_mock_driver(tmp_path)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CASTIRON_TEST_MOCK_GPU": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "--basetemp", tmp_path / "inner", __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module", params=["mock"] if MOCKED else [pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, tmp_path_factory):
    if request.param == "cuda":
        SYNCHRONIZE[0] = lambda: torch.cuda.current_stream().synchronize()
        return SimpleNamespace(device="cuda", backend="castiron", matmul=torch.mm)
    mock = MockGpu(tmp_path_factory.mktemp("kernels"))
    SYNCHRONIZE[0] = mock.synchronize
    return SimpleNamespace(device="cpu", backend=mock.backend, matmul=matmul)


@pytest.fixture
def gpu(machine, monkeypatch):
    """`graphed` lists what has been loaded. `count` adds up one of the runtime's counters."""
    graphed, start = [], GraphedExecutable.__init__
    monkeypatch.setattr(
        GraphedExecutable, "__init__", lambda self, *args, **named: start(self, *args, **named) or graphed.append(self)
    )

    def compile(fn, dynamic=False, **options):
        options = {"mode": "reduce-overhead"} | options
        return torch.compile(fn, backend=machine.backend, fullgraph=True, dynamic=dynamic, options=options)

    return SimpleNamespace(
        compile=compile,
        graphed=graphed,
        matmul=machine.matmul,
        device=machine.device,
        randn=lambda *shape: torch.randn(*shape, device=machine.device),
        count=lambda name: sum(getattr(piece, name) for each in graphed for piece in each.executable.graphs),
        reasons=lambda: [f"{gap.operator}: {gap.reason}" for each in graphed for gap in each.cut.gaps],
    )


def two_kernels(x):
    return x.softmax(0).sum(1).cumsum(0), x + 1


def test_inputs_are_not_copied_and_held_outputs_are_not_overwritten(gpu):
    fast, inputs = gpu.compile(two_kernels), [gpu.randn(64, 32) for _ in range(6)]
    outputs = [fast(x) for x in inputs]
    assert_close(outputs, [two_kernels(x) for x in inputs])
    assert gpu.count("replays") == 5 and gpu.count("patches") >= 4
    assert not any("copy" in str(getattr(step, "origins", "")) for step in gpu.graphed[0].cut.program.steps)


def test_a_misaligned_input_gets_a_graph_of_its_own(gpu):
    fast, memory = gpu.compile(two_kernels), gpu.randn(64 * 32 + 8)
    for start in (0, 4, 8, 1, 5, 0, 1):
        x = memory[start : start + 64 * 32].view(64, 32)
        assert_close(fast(x), two_kernels(x))
    assert gpu.count("replays") == 5


def test_library_calls_are_captured_and_their_results_are_fresh(gpu):
    def fn(x, weight):
        return library_twice(gpu.matmul(x.sin(), weight).relu())

    fast, weight, inputs = gpu.compile(fn), gpu.randn(256, 256), [gpu.randn(256, 256) for _ in range(5)]
    assert_close([fast(x, weight) for x in inputs], [fn(x, weight) for x in inputs], rtol=1e-3, atol=1e-3)
    assert gpu.count("replays") == 4 and not gpu.reasons()


@pytest.mark.parametrize("rows", [512, 2048])
def test_addresses_that_a_library_sees_may_keep_changing(gpu, rows, monkeypatch):
    monkeypatch.setattr("castiron.serving.pieces._PATIENCE", 12)

    def fn(x, weight):
        return gpu.matmul(library_twice(gpu.matmul(x, weight)).sin(), weight), x.cos()

    fast, weight = gpu.compile(fn), torch.nn.Parameter(gpu.randn(256, 256) / 16, requires_grad=False)
    inputs = [gpu.randn(rows, 256) for _ in range(30)]
    assert_close([fast(x, weight) for x in inputs], [fn(x, weight) for x in inputs], rtol=1e-3, atol=1e-3)
    assert gpu.count("replays") >= 2
    assert rows > 1024 or not gpu.reasons()


def test_training_with_two_forwards_before_their_backwards(gpu):
    def loss(x, first, second):
        return gpu.matmul(gpu.matmul(x.cos(), first).tanh(), second).square().mean()

    fast, weights = gpu.compile(loss), [(gpu.randn(64, 64) / 8).requires_grad_() for _ in range(2)]
    for _ in range(8):
        inputs = gpu.randn(16, 64), gpu.randn(16, 64)
        got, want = (torch.autograd.grad(sum(f(x, *weights) for x in inputs), weights) for f in (fast, loss))
        assert_close(got, want, rtol=1e-3, atol=1e-4)
        with torch.no_grad():
            weights[0].sub_(got[0])
        del got, want
    assert len(gpu.graphed) == 2 and all(each.executable.graphs[0].replays for each in gpu.graphed)


def perceptron(gpu, breaks=False, **options):
    """A compiled loss, the same one in eager, and a copy of the weights for each."""

    def layers(x, *weights):
        for weight in weights:
            x = gpu.matmul(x.tanh(), weight).softmax(0) * 16 + x
        return x

    def loss(x, *weights, inner=layers):
        x = inner(inner(x, *weights[:2]), *weights[2:])
        return x.square().mean()

    weights = [gpu.randn(64, 64) / 8 for _ in range(4)]
    fast = partial(loss, inner=gpu.compile(layers, **options)) if breaks else gpu.compile(loss, **options)
    return [(f, [torch.nn.Parameter(weight.clone()) for weight in weights]) for f in (fast, loss)]


def zero_grad(weights):
    for weight in weights:
        weight.grad = None


def plain_step(f, weights, x, step):
    zero_grad(weights)
    f(x, *weights).backward()


def zeroing_after_the_forward(f, weights, x, step):
    loss = f(x, *weights)
    zero_grad(weights)
    loss.backward()


def accumulating(f, weights, x, step):
    zero_grad(weights)
    for scale in (1, 2, 3):
        f(x * scale, *weights).backward()


def accumulating_and_zeroing_late(f, weights, x, step):
    zeroing_after_the_forward(f, weights, x, step)
    f(x * 2, *weights).backward()


def two_forwards(f, weights, x, step):
    zero_grad(weights)
    for loss in [f(x, *weights), f(x * 2, *weights)]:
        loss.backward()


def retaining_the_graph(f, weights, x, step):
    zero_grad(weights)
    loss = f(x, *weights)
    for retain in (True, True, False)[step % 3 :]:
        loss.backward(retain_graph=retain)


def checkpointing(f, weights, x, step):
    zero_grad(weights)
    torch.utils.checkpoint.checkpoint(f, x, *weights, use_reentrant=False).backward()


@pytest.mark.parametrize(
    ("loop", "breaks"),
    [(loop, False) for loop in (accumulating, two_forwards, retaining_the_graph, checkpointing)]
    + [(x, y) for x in (plain_step, zeroing_after_the_forward, accumulating_and_zeroing_late) for y in (False, True)],
)
def test_a_training_loop_is_right_and_settles_on_its_addresses(gpu, loop, breaks):
    models, placements = perceptron(gpu, breaks), []
    optimizers = [torch.optim.SGD(weights, lr=0.1, momentum=0.5) for _, weights in models]
    for step in range(9):
        x = gpu.randn(128, 64)
        for (f, weights), optimizer in zip(models, optimizers, strict=True):
            loop(f, weights, x, step)
            optimizer.step()
        assert_close(*([weight.grad for weight in weights] for _, weights in models), rtol=1e-3, atol=1e-4)
        placements.append(sum(each.placer.count for each in gpu.graphed))
    assert placements[2] == placements[-1] > 0 and gpu.count("replays")


def test_training_replays_from_the_second_step_in_the_memory_of_its_activations(gpu):
    (fast, weights), _ = perceptron(gpu)
    x = gpu.randn(128 if MOCKED else 16384, 64)  # on a GPU, small temporaries lie in one workspace
    for step in range(5):
        plain_step(fast, weights, x, step)
    assert [each.executable.graphs[0].replays for each in gpu.graphed] == [4, 4]
    zero_grad(weights)
    loss = fast(x, *weights)
    saved = [alias(t) for t in loss.grad_fn.saved_tensors]
    before = [t.clone() for t in saved]
    loss.backward()
    assert not all(map(torch.equal, saved, before))


@pytest.mark.parametrize(
    "hold", [lambda t: t, torch.Tensor.detach, lambda t: t.detach()[..., :1], torch.Tensor.untyped_storage]
)
def test_held_activations_and_gradients_are_not_overwritten(gpu, hold):
    def contents(held):
        storage = held if isinstance(held, torch.UntypedStorage) else held.untyped_storage()
        return torch.empty(0, dtype=torch.uint8, device=gpu.device).set_(storage).clone()

    (fast, weights), _ = perceptron(gpu)
    held = []
    for step in range(8):
        loss = fast(gpu.randn(128, 64), *weights)
        if step in (2, 5):
            held += [(x, contents(x)) for x in map(hold, loss.grad_fn.saved_tensors)]
        gradients = torch.autograd.grad(loss, weights)
        if step == 3:
            held += [(x, contents(x)) for x in map(hold, gradients)]
        del gradients
    assert all(torch.equal(contents(x), before) for x, before in held)


@pytest.mark.parametrize(
    ("loop", "dynamic"), [(plain_step, False), (plain_step, True), (two_forwards, False), (retaining_the_graph, False)]
)
def test_the_gradient_of_logits_is_written_over_them_unless_they_are_held(gpu, loop, dynamic):
    def loss(x, weight):
        return -gpu.matmul(x.tanh(), weight).log_softmax(1)[:, 1].mean()

    rows, classes = (48, 500) if MOCKED else (4096, 5003)
    fast, start, held = gpu.compile(loss, dynamic), gpu.randn(32, classes), []
    models = [(f, [torch.nn.Parameter(start.clone())]) for f in (fast, loss)]
    for step in range(6):
        x = gpu.randn(rows - 8 * (step % 2) * dynamic, 32)
        for f, weights in models:
            loop(f, weights, x, step)
        assert_close(*(weights[0].grad for _, weights in models), rtol=1e-3, atol=1e-4)
    for hold in (lambda t: t, alias):
        result = fast(x, *models[0][1])
        logits = hold(max(result.grad_fn.saved_tensors, key=torch.numel))
        before = logits.clone()
        result.backward()
        held.append((logits.clone(), before))
    assert_close(*held[0], rtol=0, atol=0)
    assert_close(held[1][0][:, 2:], held[1][1].softmax(1)[:, 2:] / len(x), rtol=1e-3, atol=1e-7)


def test_training_with_a_dynamic_batch(gpu):
    models = perceptron(gpu, dynamic=True)
    for rows in (48, 96, 16, 33) * 3 + (200, 96, 16, 200, 96):
        x = gpu.randn(rows, 64)
        assert_close(*(torch.autograd.grad(f(x, *weights), weights) for f, weights in models), rtol=1e-3, atol=1e-4)
    assert [each.placer.count for each in gpu.graphed] == [3, 3]  # one for each new largest size
    assert gpu.count("replays")


def test_a_result_with_no_out_variant_is_saved_for_the_backward(gpu, monkeypatch):
    monkeypatch.setattr("castiron.serving.pieces._LARGE", 1024)

    def loss(x):
        return library_twice(library_twice(x.sin()).sin()).sin().sum()

    fast = gpu.compile(loss)
    for _ in range(4):
        x = gpu.randn(64, 64).requires_grad_()
        assert_close(*(torch.autograd.grad(f(x), x) for f in (fast, loss)), rtol=1e-3, atol=1e-4)
    assert gpu.count("replays") >= 3


def test_written_inputs_and_random_numbers(gpu):
    def fn(total, x):
        noise = torch.rand_like(x)
        total.add_(noise.sum(0).sum(0, keepdim=True).cumsum(0))
        return noise

    fast, total, x = gpu.compile(fn), gpu.randn(1).zero_(), gpu.randn(32, 8)
    noises = [fast(total, x) for _ in range(4)]
    assert_close(total[0], torch.stack(noises).sum())
    assert len({float(noise[0, 0]) for noise in noises}) == 4 and gpu.count("replays") == 3
    for _ in range(2):
        torch.manual_seed(1)
        noises.append(fast(total, x))
    assert torch.equal(*noises[-2:])


def test_a_bad_index_in_a_replay_is_reported(gpu):
    def fn(table, ids):
        return table[ids].softmax(0).sum(1).cumsum(0)

    fast, table, ids = gpu.compile(fn), gpu.randn(8, 4), torch.tensor([1, 2], device=gpu.device)
    for _ in range(3):
        fast(table, ids)
    with pytest.raises(IndexError, match="test_cuda_graphs.py"):
        fast(table, ids + 7)
    assert_close(fast(table, ids), fn(table, ids))
    assert gpu.count("replays") == 4


def test_a_kernel_that_uses_no_memory(gpu):
    def fn(x):
        return torch.histc(x.cumsum(0), bins=4, min=-2, max=2).softmax(0)  # which checks that its range is finite

    fast, x = gpu.compile(fn), gpu.randn(64)
    for _ in range(3):
        assert_close(fast(x), fn(x))


def test_split_at_and_capture_sizes(gpu, monkeypatch):
    def fn(x):
        for _ in range(2):
            x = attention(library_twice(x.sin()).cos())
        return x

    fast = gpu.compile(fn, split_at=["serving::attention"], capture_sizes=[2, 4])
    monkeypatch.setattr(sys, "stderr", terminal := io.StringIO())
    terminal.isatty = lambda: True
    for size in (3, 2, 4, 5) * 6:
        x = gpu.randn(size, 8)
        torch._dynamo.mark_dynamic(x, 0)
        want, CALLS[:], before = fn(x), [], gpu.count("replays")
        assert_close(fast(x), want)
        assert set(CALLS) == {size}
        assert size in (2, 4) or gpu.count("replays") == before
    assert gpu.count("replays") == 2 * 2 * 5
    assert gpu.reasons() == ["serving.attention.default: it is in split_at"] * 2
    assert re.findall(r"CUDA graphs for (.*?) sizes", terminal.getvalue()) == ["1 of 2", "2 of 2"]


def test_a_read_back_runs_between_graphs(gpu):
    def fn(x):
        return x[x.softmax(0).sum(1) > 0.25].softmax(0).sum(1).cumsum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        fast = gpu.compile(fn)
        for x in [gpu.randn(16, 4) for _ in range(4)] * 3:
            assert_close(fast(x), fn(x))
    assert gpu.count("replays") >= 11 and "depends on data" in gpu.reasons()[0]


def test_an_operator_that_spoils_a_capture_is_moved_out_of_it(gpu):
    def fn(x):
        return library_twice(waits(library_twice(x.sin()).cos()).exp()).neg()

    fast, x = gpu.compile(fn), gpu.randn(16)
    with pytest.warns(RuntimeWarning, match="could not capture serving.waits"):
        for _ in range(8):
            assert_close(fast(x), fn(x))
    assert gpu.count("replays") >= 2 and "capturing it failed" in gpu.reasons()[0]
    assert gpu.randn(4).isfinite().all()


@pytest.mark.gpu
def test_inside_the_callers_own_graph_and_on_two_streams():
    fast, x = torch.compile(two_kernels, backend="castiron", mode="reduce-overhead"), torch.randn(64, 32, device="cuda")
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(3):
                assert_close(fast(x), two_kernels(x))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = fast(x)
    x.normal_()
    graph.replay()
    assert_close(outputs, two_kernels(x))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_a_model_with_attention_and_convolution(dtype):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, dropout=0, batch_first=True)
    model = torch.nn.Sequential(torch.nn.Conv1d(64, 64, 3, padding=1), layer).to("cuda", dtype)
    plain, graphs = (torch.compile(model, backend="castiron", mode=mode) for mode in ("default", "reduce-overhead"))
    for _ in range(20):
        x = torch.randn(4, 64, 128, device="cuda", dtype=dtype)
        got, want = (torch.autograd.grad((f(x) * x).mean(), list(model.parameters())) for f in (graphs, plain))
        assert_close(got, want, rtol=0.02, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_convolutional_net_trains_in_about_the_memory_of_the_default_mode(dtype):
    nn = torch.nn
    blocks = [(nn.Conv2d(64, 64, 3, padding=1, groups=n), nn.BatchNorm2d(64), nn.ReLU()) for n in (1, 64, 1, 4)]
    model = nn.Sequential(*(layer for block in blocks for layer in block)).to("cuda", dtype)
    x, reserved, gradients = torch.randn(64, 64, 56, 56, device="cuda", dtype=dtype), [], []

    def loss(x):
        return (model(x) * x).mean()

    for mode in ("default", "reduce-overhead"):
        fast = torch.compile(loss, backend="castiron", mode=mode)
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        for _ in range(5):
            model.zero_grad()
            fast(x).backward()
        reserved.append(torch.cuda.memory_reserved() - before)
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
    assert_close(*gradients, rtol=0.02, atol=1e-3)
    assert reserved[1] < 1.25 * reserved[0] + (64 << 20)  # the capture stream has cuBLAS workspaces of its own


@pytest.mark.gpu
def test_the_report_says_what_runs_between_graphs():
    x, options = torch.randn(8, device="cuda"), {"mode": "reduce-overhead", "split_at": ["serving::attention"]}
    assert "it is in split_at" in str(castiron.explain(lambda x: attention(x.sin()).cos(), x, options=options))


@pytest.mark.gpu
def test_attention_with_dropout_draws_anew_on_each_call():
    def fn(q):
        return torch.nn.functional.scaled_dot_product_attention(q.sin(), q.cos(), q, dropout_p=0.5).exp().sum(1)

    fast = torch.compile(fn, backend="castiron", mode="reduce-overhead")
    for dtype in (torch.float32, torch.bfloat16):
        q = torch.randn(2, 2, 64, 64, device="cuda", dtype=dtype, requires_grad=True)
        grads = []
        for seed in (0, 1, 2, 3, 0):
            torch.manual_seed(seed)
            grads += torch.autograd.grad(fast(q).sum(), q)
        assert_close(grads[4], grads[0], rtol=0.02, atol=0.02)
        assert not torch.allclose(grads[3], grads[2], rtol=0.02, atol=0.02)


@pytest.mark.gpu
def test_threads_share_a_compiled_function():
    def fn(x, weight):
        return (x.sin() @ weight).softmax(0)

    fast, weight = torch.compile(fn, backend="castiron", mode="reduce-overhead"), torch.randn(512, 512, device="cuda")
    inputs = [torch.randn(512, 512, device="cuda") for _ in range(64)]
    fast(inputs[0], weight)
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda x: fast(x, weight), inputs))
    assert_close(outputs, [fn(x, weight) for x in inputs], rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_graphs_share_one_pool():
    def fn(x):
        return library_twice(x.expand(4096, -1, -1).sin().contiguous()).sum(0)

    fast, reserved = torch.compile(fn, backend="castiron", mode="reduce-overhead", dynamic=True), []
    for size in range(40, 32, -1):
        x = torch.randn(size, 64, device="cuda")
        for _ in range(3):
            assert_close(fast(x), fn(x), rtol=1e-3, atol=1e-2)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 4096 * 40 * 64 * 4 * 2  # what one graph needs
