"""Reproducers for exports. They stop before any kernel is generated."""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from castiron.compat.workarounds import Workaround as W
from castiron.errors import CastironError
from castiron.exporting.capture import Entry, capture
from castiron.exporting.tracing import trace
from castiron.options import Options
from castiron.selfcheck.checks import raising, reproduces, require
from castiron.targets.cpu.features import host_target


def _module(forward: Callable[..., Any], **attributes: Any) -> Any:
    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    vars(model).update(attributes)
    return model


def _entry(model: Any, args: Any = None, sizes: Any = None, trusts: bool = False) -> Entry:
    return capture(trace(model, args, None, sizes, trusts), Options(libraries=False), host_target())[0][0]


def _reloaded(forward: Callable[..., Any], size: Any) -> Entry:
    torch.export.save(
        torch.export.export(_module(forward), (torch.ones(6, 2),), dynamic_shapes=({0: size},)), file := io.BytesIO()
    )
    return _entry(torch.export.load(io.BytesIO(file.getvalue())), trusts=True)


@reproduces(W.EXPORT_FORGETS_STATE)
def _() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        self.step += 1
        return x * self.step

    with raising(CastironError):
        _entry(_module(forward, step=0), (torch.ones(2),))


@reproduces(W.EXPORT_FORGETS_BUFFERS)
def _() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        self.total = self.total + x
        return self.total

    (layer := _module(forward)).register_buffer("total", torch.zeros(1))
    run = trace(torch.nn.Sequential(layer), (torch.ones(1),), None, None).programs["forward"].module()
    require([run(torch.ones(1)).item() for _ in range(2)] == [1, 2])


@reproduces(W.EXPORT_FORGETS_DATA)
def _() -> None:
    def forward(self: Any, x: Tensor) -> Tensor:
        x.data = x.sign()
        return x * 2

    with raising(CastironError):
        trace(_module(forward), (torch.ones(2),), None, None)


@reproduces(W.EXPORT_SKIPS_SIZE_ONE)
def _() -> None:
    model = _module(lambda self, x: x * 100 if x.shape[0] == 1 else x + 1)
    require(_entry(model, (torch.ones(4),), ({0: Dim("n")},)).signature.inputs[0].sizes[0][0] == 2)


@reproduces(W.SHARING_EXAMPLES)
def _() -> None:
    x = torch.ones(2)
    program = trace(_module(lambda self, a, b: a - b), (x, x), None, None).programs["forward"]
    require(program.module()(x, x * 3).tolist() == [-2, -2])


@reproduces(W.BUFFER_WITH_TWO_NAMES)
def _() -> None:
    layer = _module(lambda self, x: self.total.add_(x) * 1)
    layer.register_buffer("total", torch.zeros(1))
    _entry(torch.nn.Sequential(layer, layer), (torch.ones(1),))


@reproduces(W.LOADED_DERIVED_SIZES)
def _() -> None:
    _reloaded(lambda self, x: x.view(-1, 4).sum(0), 2 * Dim("pairs", max=9))


@reproduces(W.LOADED_SIZES_START_AT_ONE)
def _() -> None:
    require(not _reloaded(lambda self, x: x + 1, Dim("n", min=1, max=9)).conditions.found)
