"""Dynamo's registry of backends. It works on unsupported versions of PyTorch too, so that castiron can report them."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.backends import registry


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    # When Dynamo is loading the entry point it knows the name already, and registers the function itself.
    if name not in registry._BACKENDS:
        registry.register_backend(backend, name=name)
