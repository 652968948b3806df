"""Compiles kernels on a background thread while the remaining ones are still being generated."""

import contextlib
import threading
from collections.abc import Iterator

from castiron.ir.kernel import Kernel
from castiron.jit.machine import build
from castiron.kernels.routine import Routine
from castiron.targets.binary import Binary, Store
from castiron.targets.cpu.features import available_cores

_MIN_BATCH = 4  # kernels; each batch pays for starting a compiler process
_MIN_CORES = 3  # with two cores, background compilers only slow down kernel generation


class BackgroundBuilds:
    """A kernel that fails is left out of `binaries`, so that its error comes when the program is loaded."""

    def __init__(self, store: Store | None) -> None:
        self.binaries: dict[Kernel, Binary] = {}
        self._store = store
        self._waiting: list[tuple[Kernel, str]] = []
        self._thread: threading.Thread | None = None

    def add(self, routine: Routine, device: str) -> None:
        self._waiting += [(x.kernel, device) for variants in routine.launches for x in variants if x.likely]
        busy = self._thread is not None and self._thread.is_alive()
        if len(self._waiting) >= _MIN_BATCH and not busy and available_cores() >= _MIN_CORES:
            batch, self._waiting = self._waiting, []
            self._thread = threading.Thread(target=self._build, args=(batch,), name="castiron-build")
            self._thread.start()

    def _build(self, batch: list[tuple[Kernel, str]]) -> None:
        for device in dict.fromkeys(device for _, device in batch):
            kernels = [kernel for kernel, where in batch if where == device]
            with contextlib.suppress(Exception):
                self.binaries.update(zip(kernels, build(kernels, device, self._store), strict=True))

    @contextlib.contextmanager
    def finishing(self) -> Iterator[None]:
        """Joins the background thread on exit."""
        try:
            yield
            if self._thread:  # the rest needn't wait for the batch that is under way
                self._build(self._waiting)
        finally:
            if self._thread:
                self._thread.join()
