"""`interpolate`, where PyTorch's decompositions differ from its kernels."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F

import castiron
from castiron.ir.kernel import Read, Write, statements
from helpers.exporting_cases import module
from helpers.scheduling import check


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("mode", "shape"), [("linear", (5,)), ("bilinear", (4, 5)), ("trilinear", (3, 4, 5))])
def test_a_blend_with_an_infinity(agrees, mode, shape, dynamic):
    x = torch.randn(1, 2, *shape)
    x.view(-1)[::7] = -torch.inf
    agrees(lambda x: F.interpolate(x, size=[9, 7, 13][: x.ndim - 2], mode=mode), (x,), dynamic=dynamic)


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_centre_that_falls_on_an_element_has_eagers_neighbours(agrees, layout):
    x = torch.randn(1, 5, 3, 4).contiguous(memory_format=layout)
    x[:, :, 1] = -torch.inf
    agrees(lambda x: [F.interpolate(x, (9, width), mode="bilinear") for width in (7, 150)], (x,))


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_bytes_are_rounded_as_in_eager(agrees, mode):
    def fn(x):
        sizes = (11, 17), (14, 5), (31, 13)
        return [F.interpolate(x, size, mode=mode, align_corners=size[0] > 20) for size in sizes]

    image = torch.randint(256, (1, 3, 14, 13), dtype=torch.uint8)
    last = image.contiguous(memory_format=torch.channels_last)
    agrees(fn, (image,), (last,), (last[0][None],), tolerance=0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_a_factor_that_leaves_a_side_as_it_was(agrees, mode, dynamic):
    calls = (torch.randn(2, 3, 4, 6),), (torch.randn(2, 3, 70, 5),), (torch.randn(2, 3, 5, 9),)
    agrees(lambda x: F.interpolate(x, scale_factor=(2.5, 1.15), mode=mode), *calls[: 1 + 2 * dynamic], dynamic=dynamic)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_gradients(agrees, mode):
    x = torch.randn(2, 3, 4, 6, requires_grad=True)
    agrees(lambda x: (F.interpolate(x, scale_factor=2, mode=mode), F.interpolate(x, (7, 5), mode=mode)), (x,))


MODES = [("nearest", 1), ("nearest", 2), ("nearest-exact", 2), ("nearest", 3)]
MODES += [("linear", 1), ("bilinear", 2), ("bicubic", 2), ("trilinear", 3)]


def resizes(mode, rank):
    """Whole factors, fractions, shrinking, one result, and with corners aligned."""
    settings = [{"scale_factor": factors[:rank]} for factors in ((2, 2, 2), (3, 1, 4), (1.7, 0.6, 2.5))]
    settings += [{"size": sizes[:rank]} for sizes in ((23, 3, 4), (1, 17, 2))]
    settings += [] if "nearest" in mode else [each | {"align_corners": True} for each in settings[::3]]
    return lambda x: torch.cat([F.interpolate(x, mode=mode, **each).flatten() for each in settings])


def accesses(compiled, kind):
    kernels = (launch.variants[0].kernel for launch in compiled.launches)
    return [x for kernel in kernels for x in statements(kernel.body) if isinstance(x, kind)]


@pytest.mark.parametrize(("mode", "rank"), MODES)
def test_a_gradient_is_a_gather(machine, mode, rank):
    compiled = check(resizes(mode, rank), (torch.randn(2, 3, *(5, 7, 4)[:rank], requires_grad=True),), machine=machine)
    assert not any(write.op for write in accesses(compiled, Write))


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_gradients_at_any_size(agrees, mode):
    def fn(x):
        return [F.interpolate(x, mode=mode, **each) for each in ({"scale_factor": 2}, {"size": (19, 6)})]

    shapes = (2, 3, 5, 7), (2, 3, 2, 40), (2, 3, 19, 6)
    agrees(fn, *((torch.randn(shape, requires_grad=True),) for shape in shapes), dynamic=True)


@pytest.mark.parametrize(
    ("mode", "aligned"), [("nearest", None), ("nearest-exact", None), *product(("bilinear", "bicubic"), (False, True))]
)
def test_a_window_holds_every_result_that_reads_its_element(mode, aligned):
    def fn(x, like):
        return F.interpolate(x, like.shape, mode=mode, align_corners=aligned)

    pairs = [(5, 61), *product((2, 3, 7, 13, 64), (2, 5, 13, 37, 200))]
    calls = [(torch.randn(1, 1, m, n + 1).double().requires_grad_(), torch.zeros(n + 2, m + 2)) for m, n in pairs]
    check(fn, *calls, machine="interpreted-gpu", dynamic=True, tolerance=1e-9)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_an_antialiased_gradient_is_a_gather(machine, mode):
    def fn(x):
        settings = {"size": (4, 31)}, {"size": (83, 2), "align_corners": True}, {"scale_factor": (0.3, 2.6)}
        return torch.cat([F.interpolate(x, mode=mode, antialias=True, **each).flatten() for each in settings])

    compiled = check(fn, (torch.randn(2, 3, 17, 9, requires_grad=True),), machine=machine)
    assert not any(write.op for write in accesses(compiled, Write))


@pytest.mark.parametrize(("factor", "reads"), [(2, 5), (3, 10)])
def test_a_whole_factor_of_nearest_needs_no_indices(factor, reads):
    x = torch.randn(2, 16, 5, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    compiled = check(lambda x: F.interpolate(x, scale_factor=factor) * 2, (x,), machine="interpreted-gpu")
    assert len(compiled.launches) == 2 and not any(launch.failures for launch in compiled.launches)
    assert len(accesses(compiled, Read)) == reads


def test_a_whole_factor_keeps_eagers_rounding(agrees):
    x = torch.randn(1, 2, 9)
    agrees(lambda x: [F.interpolate(x, scale_factor=n) for n in (7, 41, 47, 55)], (x,), tolerance=0)


def test_an_infinite_gradient_stays_near_its_place():
    x, grad = torch.randn(1, 1, 9, requires_grad=True), torch.ones(1, 1, 20)
    grad[..., 9] = torch.inf

    def fn(x):
        return F.interpolate(x, 20, mode="linear")

    got, want = (torch.autograd.grad(each(x), x, grad) for each in (torch.compile(fn, backend="castiron"), fn))
    torch.testing.assert_close(got, want)


def test_a_result_that_is_changed_in_place_and_one_under_torch_func(agrees):
    def fn(x):
        inner = torch.func.grad(lambda y: F.interpolate(y, (7, 5), mode="bilinear").square().sum())
        return F.interpolate(x, scale_factor=2).relu_(), F.interpolate(x, scale_factor=1).add_(1), inner(x)

    agrees(fn, (torch.randn(2, 3, 4, 6, requires_grad=True),))


def test_an_export_repeats_pixels_at_any_size(tmp_path):
    model = module(lambda self, x: F.interpolate(x, scale_factor=2))
    images = [torch.randn(2, 3, *sides) for sides in ((5, 7), (2, 9), (1, 1))]
    sizes = {2: torch.export.Dim("height", min=1), 3: torch.export.Dim("width", min=1)}
    run = castiron.load(castiron.export(model, (images[0],), tmp_path / "out", (sizes,)))
    assert all(torch.equal(run(image), model(image)) for image in images)


def test_an_export_resizes_images_of_any_size(tmp_path):
    model = module(lambda self, x: F.interpolate(x, 16, mode="bilinear"))
    images = [torch.randint(256, (1, 3, *sides), dtype=torch.uint8) for sides in ((20, 30), (16, 9), (16, 16))]
    sizes = {2: torch.export.Dim("height", min=2), 3: torch.export.Dim("width", min=2)}
    run = castiron.load(castiron.export(model, (images[0],), tmp_path / "out", (sizes,)))
    assert all(torch.equal(run(image), model(image)) for image in images)
