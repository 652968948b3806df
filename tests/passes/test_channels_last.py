"""Convolutional networks keep their channels innermost, and their norms read such data in two passes."""

import pytest
import torch
import torch.nn.functional as F

from castiron.ir.graph import Reduce, Template
from castiron.ir.index import estimate, product
from castiron.ir.partial import Moments, Partial
from helpers.scheduling import check


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def leaves(*shapes, scale=0.3):
    return tuple((torch.randn(shape) * scale).requires_grad_() for shape in shapes)


def jobs(compiled):
    return [request.job for launch in compiled.launches for request in launch.requests]


def across_channels(compiled, batch, rank):
    """The shapes of the images, in every program, whose channels aren't innermost."""
    buffers = (buffer for program in compiled.programs for buffer in program.buffers)
    images = (x for x in buffers if len(x.shape) == rank and x.shape[0] == batch and product(x.shape[2:]) > 16)
    return {x.shape for x in images if x.strides[1] != 1}


NORMS = {
    "batch": lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
    "group": lambda x, w, b: F.group_norm(x, 4, w, b),
    "group without weights": lambda x, w, b: F.group_norm(x, 2) * w.sum() + b.sum(),
    "instance": lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
}


@pytest.mark.parametrize("sizes", [(150,), (13, 11), (5, 6, 5)], ids=["1d", "2d", "3d"])
@pytest.mark.parametrize("norm", NORMS)
def test_norms_between_convolutions(machine, norm, sizes):
    convolve, taps = [F.conv1d, F.conv2d, F.conv3d][len(sizes) - 1], [3] * len(sizes)

    def fn(x, first, weight, bias, second):
        return convolve(F.silu(NORMS[norm](convolve(x, first, padding=1), weight, bias)), second).flatten(2).mean(2)

    args = leaves((3, 4, *sizes), (24, 4, *taps), 24, 24, (8, 24, *taps))
    compiled = check(fn, args, machine=machine, libraries=False, tolerance=2e-3)
    assert across_channels(compiled, 3, 2 + len(sizes)) <= {args[0].shape}


def test_pooling_resizing_joining_and_padding_keep_the_layout(machine):
    def fn(x, first, second, third):
        y = F.conv2d(x, first, padding=1).relu()
        z = F.conv2d(F.pad(F.max_pool2d(y, 2), (1, 1, 1, 1), mode="reflect"), second)
        z = torch.cat([F.interpolate(z, scale_factor=2.0, mode="bilinear"), F.avg_pool2d(y, 3, 1, 1)], 1)
        tokens = F.conv2d(z, third).flatten(2).mT
        return F.layer_norm(tokens, (8,)).tanh()

    args = leaves((3, 4, 12, 12), (16, 4, 3, 3), (20, 16, 3, 3), (8, 36, 1, 1))
    compiled = check(fn, args, machine=machine, libraries=False, tolerance=2e-3)
    assert across_channels(compiled, 3, 4) <= {args[0].shape}


def test_only_what_the_user_sees_has_eagers_strides():
    def fn(x, first, second):
        y = F.conv2d(x, first).tanh()
        return F.conv2d(F.conv2d(y, second).sigmoid(), second), y

    args, saved = leaves((2, 8, 9, 9), (8, 8, 3, 3), (8, 8, 3, 3)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x.contiguous(), lambda x: x):
        got = torch.compile(fn, backend="castiron")(*args)
    want = fn(*args)
    assert [x.stride() for x in got] == [x.stride() for x in want]
    assert any(x.shape == (2, 8, 5, 5) and x.stride(1) == 1 for x in saved)
    torch.testing.assert_close(*(torch.autograd.grad(x[0].sum() + x[1].sum(), args) for x in (got, want)))


def test_the_backward_has_a_say_in_what_the_forward_saves(machine):
    """The forward alone would keep eager's order for `pooled`. The backward reads it beside an input gradient."""

    def fn(x, scale, weight):
        pooled = F.avg_pool2d(x, 2)
        return F.conv2d(F.silu(pooled * scale), weight).mean((2, 3)), pooled * 2

    args = torch.randn(3, 16, 18, 18), *leaves((16, 1, 1), (8, 16, 3, 3))
    backward = check(fn, args, machine=machine, libraries=False, tolerance=1e-3).programs[1]
    images = [backward.buffers[n] for n in backward.inputs.values() if backward.buffers[n].shape == (3, 16, 9, 9)]
    assert images and all(image.strides[1] == 1 for image in images)


def test_attention_after_a_convolution_saves_heads_that_need_no_copy():
    def fn(x, filters, weight):
        tokens = F.conv2d(x, filters, stride=2).flatten(2).mT
        q, k = ((tokens @ each).float().unflatten(2, (4, 16)).transpose(1, 2) * 0.3 for each in weight)
        return (q @ k.mT).sum(-1).tanh()

    args = [x.detach().half().requires_grad_() for x in leaves((6, 8, 40, 40), (32, 8, 2, 2), (2, 32, 64))]
    compiled = check(fn, tuple(args), machine="interpreted-gpu", tolerance=0.1)
    saved = (compiled.programs[1].buffers[n] for n in compiled.programs[1].inputs.values())
    heads = [x for x in saved if x.shape[:2] == (6, 4) and len(x.shape) == 4]
    assert heads and all(x.strides[0] == 4 * x.strides[1] for x in heads)


def test_a_forward_for_one_size_saves_what_the_backward_expects():
    def fn(x, first, second):
        return F.conv2d(F.conv2d(x, first).tanh(), second).square().sum()

    compiled = torch.compile(fn, backend="castiron", options={"compile_sizes": [4]})
    for batch in 3, 4:
        args = leaves((batch, 16, 9, 9), (16, 16, 3, 3), (8, 16, 1, 1))
        torch._dynamo.mark_dynamic(args[0], 0)
        torch.testing.assert_close(*(torch.autograd.grad(f(*args), args) for f in (compiled, fn)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("groups", [1, 24], ids=["dense", "depthwise"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_statistics_come_from_the_convolutions_epilogue(machine, groups, dynamic):
    def fn(x, first, weight, bias, second):
        y = F.batch_norm(F.conv2d(x, first, padding=1, groups=groups), None, None, weight, bias, True)
        return F.conv2d(y.relu(), second, padding=1, groups=groups)

    filters = 24, 24 // groups, 3, 3
    calls = [leaves((batch, 24, 9, 10), filters, 24, 24, filters) for batch in (5, 2, 7)[: 3 if dynamic else 1]]
    for args in calls if dynamic else ():
        torch._dynamo.mark_dynamic(args[0], 0)
    compiled = check(fn, *calls, machine=machine, dynamic=None if dynamic else False, libraries=False, tolerance=3e-3)
    if machine != "cpu":
        kinds = [{type(member.node) for member in job.members} for job in jobs(compiled)]
        summing = [kind for kind in kinds if any(issubclass(x, Template) for x in kind) and kind & {Moments, Partial}]
        assert {Moments, Partial} <= set().union(*summing)


def test_each_image_has_its_own_mean_where_its_size_is_a_sum_of_symbols(machine):
    def fn(x, weight, margin):
        return F.pad(F.conv2d(x, weight, padding=margin), (margin, 1, 0, margin)).flatten(2).mean(2)

    check(fn, (torch.randn(3, 8, 14, 12), torch.randn(24, 8, 5, 5), 2), machine=machine, dynamic=True, tolerance=1e-3)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_norm_reads_its_input_twice_each_way(norm):
    x, *affine = leaves((4, 32, 16, 16), 32, 32)
    x = x.detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    compiled = check(lambda *args: NORMS[norm](*args).relu(), (x, *affine), machine="interpreted-gpu", tolerance=2e-3)
    large = [job for job in jobs(compiled) if any(estimate(member.points) == x.numel() for member in job.members)]
    assert len(large) == 4
    assert not any(isinstance(member.node, Reduce) for job in large for member in job.members)


@pytest.mark.parametrize("case", ["large mean", "first is far", "constant", "infinite", "nan"])
def test_one_pass_variance_keeps_its_digits(machine, case):
    x = torch.randn(1500, 40) + 1e4 * (case == "large mean")
    x[0, :20] += 1e5 * (case == "first is far")
    x[:, 3] = 1234.567 if case == "constant" else x[:, 3]
    x[700, 5] = {"infinite": float("inf"), "nan": float("nan")}.get(case, x[700, 5])

    def fn(x):
        mean = x.mean(0)
        return mean, (x - mean).square().mean(0)

    compiled = check(fn, (x,), machine=machine, tolerance=1e-3)
    assert machine == "cpu" or any(isinstance(m.node, Moments) for job in jobs(compiled) for m in job.members)


@pytest.mark.parametrize("padding", [(1, 1, 1, 1), (0, 1, 0, 1), (2, 0, 1, 3)])
def test_zero_padding_is_a_part_of_a_depthwise_convolution(machine, padding):
    def fn(x, weight):
        return F.hardtanh(F.conv2d(F.pad(x, padding), weight, stride=2, groups=16), 0, 6)

    x = torch.randn(2, 16, 12, 12).contiguous(memory_format=torch.channels_last)
    compiled = check(fn, (x, torch.randn(16, 1, 3, 3)), machine=machine)
    assert len(compiled.launches) == 2  # the other copies the filters
