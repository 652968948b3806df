"""A Program, ready to be called with PyTorch's tensors."""

import ctypes
import warnings
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeAlias

import torch

from castiron.compat.tensors import real_tensors, restride
from castiron.errors import CastironError
from castiron.ir.index import evaluate
from castiron.ir.kernel import Kernel
from castiron.ir.program import Buffer, Failure, Program
from castiron.runtime import native
from castiron.runtime.encode import Tables, device_number, encode
from castiron.runtime.piece import Capturer, Piece
from castiron.targets.binary import Binary, Store

Build: TypeAlias = Callable[[Sequence[Kernel], str], Sequence[Binary]]
_TRAPPED = "A GPU kernel found this and trapped, as PyTorch's own do. This process can't use CUDA again."


class OverlapError(CastironError):
    """A mutated input may alias another. Nothing has run, and the argument list is unchanged."""


class Executable:
    """Takes a list of arguments, which it clears, and gives the list of returns. Threads may call it at once.

    `build(kernels, device)` compiles: the likely kernels now, and each of the others when it is first chosen.
    `run` is the call itself, with no Python in between. It reports what the kernels of one that it `replaces` found.

    The list may end in a placement: a number above 0 that names it, and a tuple that has None or a tensor for each of
    the `slots`. Allocating such a buffer gives a new tensor on that one's storage, which must be large enough.
    """

    def __init__(
        self,
        program: Program,
        build: Build,
        store: Store | None = None,
        pieces: Sequence[Piece] = (),
        capturer: Callable[[native.Binding, Tables], Capturer] | None = None,
        replaces: "Executable | None" = None,
    ) -> None:
        pending = native.start_build(store)
        tables = encode(program, replaces._failures if replaces else None, pieces=pieces)
        kernels = _Kernels(tables, build)
        binaries = kernels.compile(sorted(tables.likely))
        binding = native.finish_build(pending, store)
        contexts = (ctypes.c_void_p * (max(tables.gpus, default=-1) + 1))()
        for gpu in tables.gpus:
            contexts[gpu] = binding.context(gpu)
        kernels.load(binding, binaries)
        with real_tensors():
            constants = tuple(_constant(buffer, data) for buffer, data in tables.constants)
        self._status: Any = replaces._status if replaces else None
        if self._status is None and tables.gpu_can_fail:
            self._status = binding.statuses(min(tables.gpus))
        self._failures: list[Failure] = tables.failures
        words = (_array(ctypes.c_int32, x) for x in (tables.code, tables.layouts, tables.inputs, tables.bindings))
        self.graphs = (native.CGraphs * len(pieces))(
            *(native.CGraphs(None, piece.kept, piece.patience) for piece in pieces)
        )
        executable = native.CExecutable(
            program=native.CProgram(*words, _array(ctypes.c_int64, tables.registers), *tables.counts),
            torch=ctypes.pointer(binding.torch),
            kernels=kernels.table,
            names=(ctypes.c_char_p * len(tables.kernels))(*(kernel.name.encode() for kernel, _ in tables.kernels)),
            statuses=self._status,
            contexts=contexts,
            graphs=self.graphs,
            constants=ctypes.py_object(constants),
            functions=ctypes.py_object(tuple(host.function for host in tables.functions)),
            prepare=partial(kernels.prepare, binding),
            fail=partial(_fail, tables.failures),
            overlap_error=OverlapError,
            capturer=ctypes.py_object(capturer and capturer(binding, tables)),
            arguments=program.arguments,
            writes=len(program.written),
            first_gpu=min(tables.gpus, default=0),
            last_gpu=max(tables.gpus, default=0),
        )
        self.program, self.slots = program, tables.buffer_slots
        self.run: Callable[[list[Any]], list[Any]] = binding.bind(executable)
        weakref.finalize(self.run, _retire, binding, self._status, tables.failures)
        weakref.finalize(self.run, binding.drop_graphs, self.graphs, len(pieces)).atexit = False

    def __call__(self, arguments: list[Any]) -> list[Any]:
        return self.run(arguments)


class _Kernels:
    """The table in which the runtime finds each kernel. An entry is null until that kernel is loaded."""

    def __init__(self, tables: Tables, build: Build) -> None:
        self.table = (ctypes.c_void_p * len(tables.kernels))()
        self._kernels, self._build = tables.kernels, build
        self._loaded: list[object] = []

    def compile(self, numbers: Iterable[int]) -> dict[int, Binary]:
        by_device: dict[str, list[int]] = {}
        for number in numbers:
            by_device.setdefault(self._kernels[number][1], []).append(number)
        binaries: dict[int, Binary] = {}
        for device, group in by_device.items():
            binaries.update(zip(group, self._build([self._kernels[n][0] for n in group], device), strict=True))
        return binaries

    def load(self, binding: native.Binding, binaries: dict[int, Binary]) -> None:
        libraries: dict[bytes, native.Library] = {}
        self._loaded.append(libraries)
        for number, binary in binaries.items():
            device = self._kernels[number][1]
            if device == "cpu":
                if binary.image not in libraries:
                    libraries[binary.image] = native.Library(binary.image)
                kernel = libraries[binary.image].kernel(binary.symbol)
            else:
                kernel = binding.gpu_kernel(device_number(device), binary)
            self._loaded.append(kernel)
            self.table[number] = ctypes.addressof(kernel)

    def prepare(self, binding: native.Binding, number: int) -> None:
        # Two threads may both get here for one kernel. Both copies are good, and both are kept.
        self.load(binding, self.compile([number]))


def _array(kind: Any, values: list[int]) -> Any:
    return (kind * len(values)).from_buffer_copy(array(kind._type_, values))


def _constant(buffer: Buffer, data: bytes) -> torch.Tensor:
    memory = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    ctypes.memmove(memory.data_ptr(), data, len(data))
    shape, strides = ([evaluate(index, {}) for index in part] for part in (buffer.shape, buffer.strides))
    return restride(memory.to(buffer.device), getattr(torch, buffer.dtype.label), shape, strides, 0)


def _fail(failures: Sequence[Failure], number: int, trapped: bool) -> NoReturn:
    failure = failures[number]
    raise (IndexError if failure.kind == "index" else RuntimeError)(
        f"{failure}\n{_TRAPPED}" if trapped else str(failure)
    )


def _retire(binding: native.Binding, status: Any, failures: Sequence[Failure]) -> None:
    binding.drop_spares()
    while status:
        if number := status[0].word[0]:  # CUDA's own error names no source line, and no later call will report it
            warnings.warn(f"{failures[number - 1]}\n{_TRAPPED}", RuntimeWarning, stacklevel=1)
        status = status[0].next
