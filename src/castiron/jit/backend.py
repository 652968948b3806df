"""The function that torch.compile calls. Importing this module registers it if the entry point hasn't."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from castiron.compat.registry import register_backend
from castiron.jit.torch_version import check_torch
from castiron.options import parse_options


def backend(
    gm: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    check_torch()
    from castiron.jit.compile import compile_captured

    return compile_captured(gm, example_inputs, parse_options(mode, options))


register_backend("castiron", backend)
