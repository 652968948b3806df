"""`interpolate`, where PyTorch's decompositions differ from its kernels."""

import pytest
import torch
import torch.nn.functional as F

import castiron
from helpers.exporting_cases import module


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


def test_an_export_resizes_images_of_any_size(tmp_path):
    model = module(lambda self, x: F.interpolate(x, 16, mode="bilinear"))
    images = [torch.randint(256, (1, 3, *sides), dtype=torch.uint8) for sides in ((20, 30), (16, 9), (16, 16))]
    sizes = {2: torch.export.Dim("height", min=2), 3: torch.export.Dim("width", min=2)}
    run = castiron.load(castiron.export(model, (images[0],), tmp_path / "out", (sizes,)))
    assert all(torch.equal(run(image), model(image)) for image in images)
