"""The function that torch.compile calls. Importing this module registers it, where no entry point has."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from castiron.compat.registry import register_backend
from castiron.errors import SetupError
from castiron.options import parse_options

OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)


def check_torch() -> None:
    """Call this before importing the rest of the compiler, which leans on private parts of PyTorch."""
    if not OLDEST_TORCH <= tuple(map(int, torch.__version__.split(".")[:2])) <= NEWEST_TORCH:
        oldest, newest = ("{}.{}".format(*version) for version in (OLDEST_TORCH, NEWEST_TORCH))
        raise SetupError(
            f"castiron works with PyTorch {oldest} to {newest}, and this is {torch.__version__}. "
            f"Install one that it works with: pip install 'torch=={newest}.*'"
        )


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
