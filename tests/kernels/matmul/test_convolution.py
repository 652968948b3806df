import pytest
import torch
import torch.nn.functional as F

from castiron.ir.program import Invoke
from helpers.scheduling import check


@pytest.fixture(autouse=True)
def without_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


PLAIN = {
    "1d": (F.conv1d, (2, 6, 67), (20, 6, 4), {"stride": 2, "padding": 3}),
    "pointwise": (F.conv2d, (2, 16, 7, 9), (24, 16, 1, 1), {"stride": 2}),
    "dilated": (F.conv2d, (2, 16, 9, 8), (17, 16, 3, 2), {"padding": (2, 1), "dilation": (2, 1), "stride": (1, 2)}),
    "grouped": (F.conv2d, (1, 12, 8, 8), (18, 4, 3, 3), {"padding": 1, "groups": 3}),
    "depthwise": (F.conv2d, (2, 10, 9, 9), (20, 1, 3, 3), {"padding": 1, "groups": 10, "stride": 2}),
    "wide depthwise": (F.conv2d, (1, 16, 9, 9), (16, 1, 7, 7), {"padding": 3, "groups": 16}),
    "strided depthwise": (F.conv2d, (3, 24, 11, 10), (24, 1, 5, 5), {"padding": 2, "groups": 24, "stride": 2}),
    "long depthwise": (F.conv1d, (2, 8, 601), (8, 1, 4), {"padding": 3, "groups": 8, "dilation": 2}),
    "depthwise volume": (F.conv3d, (1, 8, 4, 5, 6), (8, 1, 3, 1, 3), {"padding": (1, 0, 1), "groups": 8}),
    "strided": (F.conv2d, (2, 16, 10, 9), (24, 16, 3, 3), {"padding": 1, "stride": 2}),
    "whole image": (F.conv2d, (3, 16, 5, 5), (24, 16, 5, 5), {}),
    "padded lone window": (F.conv2d, (9, 16, 4, 3), (24, 16, 5, 4), {"padding": 1, "stride": 3}),
    "narrow groups": (F.conv2d, (2, 24, 7, 7), (48, 2, 3, 3), {"padding": 1, "groups": 12}),
    "patches": (F.conv2d, (2, 16, 9, 8), (24, 16, 2, 2), {"stride": 2}),
    "3d": (F.conv3d, (1, 3, 5, 6, 7), (9, 3, 2, 3, 3), {"padding": 1}),
    "transposed": (
        F.conv_transpose2d,
        (2, 8, 5, 6),
        (8, 9, 3, 4),
        {"stride": 2, "padding": 1, "output_padding": (1, 0)},
    ),
    "transposed dilated": (
        F.conv_transpose2d,
        (1, 8, 5, 6),
        (8, 6, 3, 3),
        {"stride": (1, 3), "padding": (3, 4), "dilation": 2, "groups": 2, "output_padding": (1, 2)},
    ),
    "transposed depthwise": (F.conv_transpose1d, (2, 4, 9), (4, 1, 2), {"stride": 3, "groups": 4}),
    "empty": (F.conv2d, (0, 3, 5, 5), (4, 3, 3, 3), {}),
}


def calls(compiled):
    return [step.operator.name for program in compiled.programs for step in program.steps if isinstance(step, Invoke)]


@pytest.mark.parametrize("name", PLAIN)
def test_generated_convolution_agrees_with_eager(machine, name):
    convolve, image, filters, settings = PLAIN[name]
    x, weight = torch.randn(image), torch.randn(filters)
    bias = torch.randn(convolve(x, weight, **settings).shape[1])
    compiled = check(
        lambda *args: convolve(*args, **settings).relu(),
        (x, weight, bias),
        machine=machine,
        strict=True,
        libraries=False,
    )
    assert not calls(compiled)


def test_one_compile_serves_all_image_sizes(machine):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.ConvTranspose2d(8, 5, 4, 2, 1))
    model.requires_grad_(False).to("cuda" if machine == "cuda" else "cpu")
    images = [(torch.randn(2, 3, 9, 12),), (torch.randn(4, 3, 14, 7),)]
    assert len(check(model, *images, machine=machine, dynamic=True, libraries=False).programs) == 1


@pytest.mark.parametrize("libraries", [False, True])
@pytest.mark.parametrize("name", PLAIN)
def test_gradients_are_generated_or_the_librarys(machine, name, libraries, monkeypatch):
    if libraries:  # which would otherwise lose at these sizes
        monkeypatch.setattr("castiron.passes.matmul.costs._SMALL", 0)
    convolve, image, filters, geometry = PLAIN[name]
    args = torch.randn(image, requires_grad=True), torch.randn(filters, requires_grad=True)
    settings = {"machine": machine, "strict": True, "tolerance": 1e-3, "libraries": libraries}
    compiled = check(lambda *args: convolve(*args, **geometry).tanh(), args, **settings)
    assert libraries or not calls(compiled)


@pytest.mark.parametrize(("name", "generated"), [("pointwise", True), ("patches", True), ("strided", False)])
def test_a_cpu_generates_the_gradients_that_are_plain_matmuls(name, generated):
    convolve, image, filters, geometry = PLAIN[name]
    args = torch.randn(image, requires_grad=True), torch.randn(filters, requires_grad=True)
    compiled = check(lambda *args: convolve(*args, **geometry), args, machine="cpu", tolerance=1e-3)
    assert calls(compiled) == ([] if generated else ["aten.convolution_backward.default"])


@pytest.mark.parametrize("libraries", [False, True])
@pytest.mark.parametrize("channels", [3, 10])
def test_gradients_of_an_image_with_padded_channels(machine, channels, libraries, monkeypatch):
    if libraries:
        monkeypatch.setattr("castiron.passes.matmul.costs.trusts_model", lambda matmul: not matmul.has_library)
    shapes = (2, channels, 12, 12), (16, channels, 3, 3)
    args = tuple((torch.randn(shape) / 4).bfloat16().requires_grad_() for shape in shapes)
    check(lambda x, w: F.conv2d(x, w, None, 2, 1), args, machine=machine, libraries=libraries, tolerance=0.03)


@pytest.mark.parametrize("machine", ["interpreted-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_library_serves_all_image_sizes(machine):
    def fn(x, weight):
        return F.conv2d(x, weight, None, 2, 1).tanh()

    images = (2, 8, 9, 12), (4, 8, 14, 7)
    args = [[torch.randn(shape, requires_grad=True) for shape in (image, (16, 8, 3, 3))] for image in images]
    compiled = check(fn, *args, machine=machine, dynamic=True, tolerance=1e-3)
    assert len(compiled.programs) == 2 and len(calls(compiled)) == 3


def test_only_the_input_and_the_weights_are_copied(machine):
    def fn(x, first, second, third):
        y = F.max_pool2d(F.conv2d(x, first, padding=1).relu(), 2)
        z = F.conv2d(y, second, padding=1).relu()
        return (F.conv2d(z, third) + y).relu().mean((2, 3))

    args = (
        torch.randn(2, 3, 16, 16),
        torch.randn(16, 3, 3, 3) / 4,
        torch.randn(32, 16, 3, 3) / 8,
        torch.randn(16, 32, 1, 1),
    )
    compiled = check(fn, args, machine=machine, libraries=False)
    (program,) = compiled.programs
    pictures = [buffer for buffer in program.buffers if buffer.shape[:1] == (2,) and len(buffer.shape) == 4]
    assert [buffer.shape for buffer in pictures if buffer.strides[1] != 1] == [(2, 3, 16, 16)]
    assert len(compiled.launches) <= 3 + 3 + 2


def test_a_volume_is_compiled_for_each_stride():
    compiled = torch.compile(F.conv_transpose3d, backend="castiron", dynamic=True, options={"strict": True})
    x, weight = torch.randn(1, 2, 3, 4, 5), torch.randn(2, 1, 1, 1, 1)
    for stride in (2, 3):
        torch.testing.assert_close(compiled(x, weight, None, stride), F.conv_transpose3d(x, weight, None, stride))
