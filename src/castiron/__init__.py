"""An optimising compiler for PyTorch. Use it as `torch.compile(model, backend="castiron")`."""

import importlib
from typing import TYPE_CHECKING, Any

from castiron.errors import CastironError, FallbackError, InternalError, SetupError

if TYPE_CHECKING:
    from castiron.exporting.api import export, load
    from castiron.frontend.lowerings.custom import register_lowering
    from castiron.reports.explain import explain
    from castiron.reports.verify import verify
    from castiron.serving.experts import mxfp4_experts
    from castiron.serving.gpt_oss import load_gpt_oss

__version__ = "0.1.0"
__all__ = [
    "CastironError",
    "FallbackError",
    "InternalError",
    "SetupError",
    "explain",
    "export",
    "load",
    "load_gpt_oss",
    "mxfp4_experts",
    "register_lowering",
    "verify",
]

# These load on first use, since most of them import torch.
_HOMES = {
    "explain": "reports.explain",
    "export": "exporting.api",
    "load": "exporting.api",
    "load_gpt_oss": "serving.gpt_oss",
    "mxfp4_experts": "serving.experts",
    "register_lowering": "frontend.lowerings.custom",
    "verify": "reports.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'castiron' has no attribute {name!r}")
    return getattr(importlib.import_module(f"castiron.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
