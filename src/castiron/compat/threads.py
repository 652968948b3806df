"""Confines FX tracing, which changes process-wide state, to the thread that traces."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch._dynamo
from torch.fx import _symbolic_trace

from castiron.compat.workarounds import Workaround


def _ask(*, answer: Callable[[], bool]) -> bool:
    return answer()


@contextmanager
def _flag_confined(thread: int) -> Iterator[None]:
    """Compiled functions refuse to run while FX traces. They hold a direct reference to the flag's getter, so its code
    is replaced.
    """
    function: Any = _symbolic_trace.is_fx_symbolic_tracing
    plain = FunctionType(function.__code__, function.__globals__)
    function.__kwdefaults__ = {"answer": lambda: threading.get_ident() == thread and plain()}
    function.__code__ = _ask.__code__
    try:
        yield
    finally:
        function.__code__ = plain.__code__


@contextmanager
def _patches_confined(thread: int) -> Iterator[None]:
    """FX replaces methods of nn.Module, and would record what other threads call."""
    plain = _symbolic_trace._Patcher.patch_method

    def patch_method(patcher: Any, cls: type, name: str, tracing: Any, *args: Any, **kwargs: Any) -> None:
        usual = getattr(cls, name)

        @wraps(tracing)
        def either(*values: Any, **named: Any) -> Any:
            return (tracing if threading.get_ident() == thread else usual)(*values, **named)

        plain(patcher, cls, name, either if threading.get_ident() == thread else tracing, *args, **kwargs)

    with patch.object(_symbolic_trace._Patcher, "patch_method", patch_method):
        yield


@contextmanager
def tracing_lock() -> Iterator[None]:
    """Holds Dynamo's compile lock, and hides the tracing from other threads."""
    with torch._dynamo.convert_frame.compile_lock, ExitStack() as stack:
        if (
            Workaround.GLOBAL_TRACING_FLAG.is_on
            and _symbolic_trace.is_fx_symbolic_tracing.__code__ is not _ask.__code__
        ):
            stack.enter_context(_flag_confined(threading.get_ident()))
        if Workaround.GLOBAL_MODULE_PATCHES.is_on:
            stack.enter_context(_patches_confined(threading.get_ident()))
        yield
