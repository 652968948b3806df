"""Builds and loads binding.c, once in a process, and loads compiled kernels."""

import ctypes
import hashlib
import os
import platform
import subprocess
import tempfile
import threading
import weakref
from concurrent.futures import Future
from ctypes import POINTER, Structure, byref, c_char_p, c_int32, c_int64, c_void_p, py_object
from functools import cache
from pathlib import Path
from typing import Any

import torch

from castiron.compat import tensors
from castiron.errors import CastironError, SetupError
from castiron.runtime.encode import DTYPES
from castiron.targets.binary import Binary, Store

_FOLDER = Path(__file__).parent
_SOURCES = ("binding.c", "capture.c", "core.c", "driver.c", "replay.c", "status.c", "tensors.c")
_FLAGS = ("-O1", "-std=gnu11", "-pipe", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")
_builds: dict[int, Future[bytes]] = {}  # by process, since a forked child inherits no thread to wait for


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CKernel(Structure):
    _fields_ = [("function", c_void_p), *_fields(c_int64, "threads shared_bytes scratch_bytes uses_pdl")]


class CProgram(Structure):
    _fields_ = [
        *_fields(POINTER(c_int32), "code layouts inputs bindings"),
        ("registers", POINTER(c_int64)),
        *_fields(c_int32, "input_count binding_count register_count slot_count widest"),
    ]


class CTorch(Structure):
    _fields_ = [
        *_fields(c_void_p, "data data_to_read numel dtype rank sizes strides element_bytes reinterpret discard wrap"),
        *_fields(c_void_p, "threads parallel_for profiling begin_range end_range"),
        *_fields(py_object, "none tensor_type dtypes empty_cpu empty_cuda workspace restride realign"),
        *_fields(py_object, "enter_device leave_device stream"),
        ("tensor_offset", c_int64),
        ("scalar_types", c_int32 * 16),
    ]


class CGraphs(Structure):
    _fields_ = [("newest", c_void_p), *_fields(c_int64, "kept patience misses in_use replays patches")]


class CStatus(Structure):
    pass


CStatus._fields_ = [
    ("next", POINTER(CStatus)),
    ("word", POINTER(c_int32)),
    *_fields(c_void_p, "event stream"),
    *_fields(c_int64, "is_claimed in_use"),
]


class CExecutable(Structure):
    _fields_ = [
        ("program", CProgram),
        ("torch", POINTER(CTorch)),
        ("kernels", POINTER(c_void_p)),
        ("names", POINTER(c_char_p)),
        ("statuses", POINTER(CStatus)),
        ("contexts", POINTER(c_void_p)),
        ("graphs", POINTER(CGraphs)),
        *_fields(py_object, "constants functions prepare fail overlap_error capturer"),
        *_fields(c_int64, "arguments writes first_gpu last_gpu"),
    ]


@cache
def _key() -> str:
    digest = hashlib.sha256(repr((_FLAGS, platform.machine(), platform.libc_ver())).encode())
    for name in (*_SOURCES, "binding.h", "core.h", "driver.h", "replay.h"):
        digest.update((_FOLDER / name).read_bytes())
    return digest.hexdigest()


def _compile() -> bytes:
    from castiron.targets.cpu.toolchain import explain_failure, find_compiler

    with tempfile.TemporaryDirectory(prefix="castiron-") as folder:
        output = Path(folder, "runtime.so")
        command = [*find_compiler(), *_FLAGS, *_SOURCES, "-o", str(output), "-ldl"]
        done = subprocess.run(command, cwd=_FOLDER, capture_output=True, text=True, errors="replace")
        if done.returncode:
            problem = f"{command[0]} could not build castiron's runtime:\n{done.stderr[-2000:]}"
            raise explain_failure(find_compiler(), problem)
        return output.read_bytes()


def start_build(store: Store | None) -> Future[bytes]:
    """Starts on the binding's library in the background, unless this process already has."""

    def build() -> None:
        try:
            future.set_result((store is not None and store.get("runtime", _key())) or _compile())
        except BaseException as error:
            del _builds[os.getpid()]  # the user may fix the cause and try again
            future.set_exception(error)

    future: Future[bytes] = Future()
    if (found := _builds.setdefault(os.getpid(), future)) is future:
        threading.Thread(target=build, name="castiron-runtime").start()
    return found


def _open(image: bytes) -> ctypes.PyDLL:
    with tempfile.NamedTemporaryFile(prefix=f"castiron-{os.urandom(8).hex()}-", suffix=".so") as file:
        file.write(image)
        file.flush()
        try:
            return ctypes.PyDLL(file.name)
        except OSError as error:
            raise SetupError(
                f"castiron could not load the code that it compiled: {error}. If that folder is mounted noexec, set "
                "TMPDIR to one that isn't."
            ) from None


class Library:
    """Compiled CPU kernels, which stay loaded while this lives."""

    def __init__(self, image: bytes) -> None:
        self._library = _open(image)
        weakref.finalize(self, ctypes.CDLL(None).dlclose, c_void_p(self._library._handle)).atexit = False

    def kernel(self, symbol: str) -> CKernel:
        return CKernel(ctypes.cast(self._library[symbol], c_void_p))


class Binding:
    """The loaded binding. What it loads on a GPU is never freed: queued work or a CUDA graph may still use it."""

    def __init__(self, image: bytes) -> None:
        self._library = _open(image)
        self._library.ci_bind.restype = py_object
        self._contexts: dict[int, c_void_p] = {}
        self._kernels: dict[tuple[int, bytes, str], CKernel] = {}
        self.drop_spares = self._library.ci_drop_spares
        self.drop_graphs = self._library.ci_drop_graphs
        self.torch = CTorch(
            **tensors.c_functions(),
            **{name: py_object(function) for name, function in tensors.python_functions().items()},
            none=py_object(None),
            tensor_type=torch.Tensor,
            dtypes=py_object(tuple(getattr(torch, dtype.label) for dtype in DTYPES)),
            tensor_offset=tensors.tensor_offset(),
            scalar_types=tuple(tensors.scalar_type(dtype.label) for dtype in DTYPES),
        )

    def bind(self, executable: CExecutable) -> Any:
        """A built-in function that runs it."""
        return self._library.ci_bind(py_object((ctypes.addressof(executable), executable)))

    def _drive(self, what: str, name: str, *arguments: Any) -> None:
        # Without the GIL: the driver may wait for a GPU, whose work may be waiting for another thread.
        if problem := ctypes.CFUNCTYPE(c_char_p)((name, self._library))(*arguments):
            raise CastironError(f"castiron could not {what}: {problem.decode()}.")

    def context(self, gpu: int) -> c_void_p:
        if gpu not in self._contexts:
            context = c_void_p()
            self._drive(f"use GPU {gpu}", "ci_open_gpu", gpu, byref(context))
            self._contexts[gpu] = context
        return self._contexts[gpu]

    def gpu_kernel(self, gpu: int, binary: Binary) -> CKernel:
        key = gpu, hashlib.sha256(binary.image).digest(), binary.symbol
        if key not in self._kernels:
            kernel = CKernel(None, binary.threads, binary.shared_bytes, binary.scratch_bytes, binary.uses_pdl)
            arguments = self.context(gpu), binary.image, binary.symbol.encode(), byref(kernel)
            self._drive(f"load the kernel {binary.symbol} on GPU {gpu}", "ci_load_kernel", *arguments)
            self._kernels.setdefault(key, kernel)
        return self._kernels[key]

    def new_stream(self, gpu: int) -> int:
        stream = c_void_p()
        self._drive("create a stream", "ci_new_stream", self.context(gpu), byref(stream))
        return stream.value or 0

    def statuses(self, gpu: int) -> Any:
        """A linked list of two status words: one for captured calls, and one for the first stream."""
        head = None
        for _ in range(2):
            head = ctypes.pointer(CStatus(head))
            self._drive("allocate pinned memory", "ci_map_status", self.context(gpu), head)
        return head


_load = cache(Binding)


def finish_build(build: Future[bytes], store: Store | None) -> Binding:
    image = build.result()
    if store is not None and store.get("runtime", _key()) is None:
        store.put("runtime", _key(), image)
    return _load(image)
