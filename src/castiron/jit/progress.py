"""The stages of a compile: logged, timed, and shown on a terminal while they take long."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

PATIENCE = 2.0  # seconds before anything is shown
_CLEAR = "\r\x1b[K"

log = logging.getLogger("castiron.compile")


@contextlib.contextmanager
def progress(doing: str, spent: dict[str, float] | None = None) -> Iterator[Callable[[str], None]]:
    """Gives a function that starts the next stage. The seconds of each are added to `spent`."""
    since = time.perf_counter()

    def set_stage(stage: str) -> None:
        nonlocal doing, since
        now = time.perf_counter()
        log.debug("%s: %.3f s", doing, now - since)
        if spent is not None:
            spent[doing] = spent.get(doing, 0) + now - since
        doing, since = stage, now

    with _showing(lambda: doing):
        yield set_stage
        set_stage(doing)


@contextlib.contextmanager
def _showing(doing: Callable[[], str]) -> Iterator[None]:
    stream, start, done = sys.stderr, time.monotonic(), threading.Event()
    if stream is None or stream.closed or not stream.isatty():
        yield
        return

    def show() -> None:
        if done.wait(PATIENCE):
            return
        with contextlib.suppress(OSError, ValueError):  # the terminal may go away
            while True:
                line = f"{_CLEAR}castiron: {doing()} ({time.monotonic() - start:.0f} s)"
                print(line, end="", file=stream, flush=True)
                if done.wait(0.25):
                    break
            print(_CLEAR, end="", file=stream, flush=True)

    thread = threading.Thread(target=show, name="castiron-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
