"""The floating-point environment that the compiler's own arithmetic runs in."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_DEFAULT = ctypes.c_void_p(-1)  # FE_DFL_ENV


@contextmanager
def ieee_arithmetic() -> Iterator[None]:
    """Meanwhile this thread keeps denormals and rounds to nearest, so that folded constants suit any process."""
    libm, before = ctypes.CDLL("libm.so.6"), ctypes.create_string_buffer(64)
    libm.fegetenv(before)
    libm.fesetenv(_DEFAULT)
    try:
        yield
    finally:
        libm.fesetenv(before)
