"""Keeps Python's garbage collector out of a compile."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_RARELY = 500_000  # allocations between two collections


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Makes garbage collection rare. Scanning PyTorch's millions of objects otherwise takes a quarter of the time."""
    usual = gc.get_threshold()
    with ExitStack() as undo:
        if 0 < usual[0] < _RARELY:  # otherwise the user, or another thread's compile, has already changed it
            gc.set_threshold(_RARELY, *usual[1:])
            undo.callback(gc.set_threshold, *usual)
        yield
