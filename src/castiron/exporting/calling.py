"""Calls an exported library's C interface with torch tensors or NumPy arrays."""

import ctypes
import struct
import sys
import weakref
from collections import namedtuple
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_char, c_char_p, c_size_t, c_void_p
from dataclasses import fields, is_dataclass
from functools import cache
from typing import IO, Any

import numpy as np

from castiron.errors import CastironError
from castiron.exporting.signature import DTYPES, MAX_RANK

_CPU, _CUDA = 1, 2
_TENSOR = struct.Struct(f"P3i{MAX_RANK}q")  # a castiron_tensor
_UP_TO_RANK = [struct.Struct(f"P3i{rank}q").pack_into for rank in range(MAX_RANK + 1)]
_ERRORS = {1: ValueError, 2: ValueError, 3: IndexError, 6: MemoryError}
_NOT_IN_NUMPY = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}


class Library:
    """A loaded library and its model, which last until this and every Session are gone."""

    def __init__(self, image: IO[bytes], name: str) -> None:
        self._library, self._name = ctypes.CDLL(f"/proc/self/fd/{image.fileno()}"), name
        self.model = c_void_p()
        self._cleanup: list[Callable[[], object]] = []
        weakref.finalize(self, _unload, self._cleanup, self._library._handle, image).atexit = False
        self.run, self.copy = self.function("run"), self.function("copy")

    def function(self, name: str, result: Any = ctypes.c_int32) -> Any:
        function = self._library[f"{self._name}_{name}"]
        function.restype = result
        return function

    def check(self, code: int) -> None:
        if code:
            raise _ERRORS.get(code, CastironError)(self.function("last_error", c_char_p)().decode(errors="replace"))

    def create(self, options: Any) -> None:
        self.check(self.function("create")(byref(options), byref(self.model)))
        self.at_end("destroy", self.model)

    def at_end(self, name: str, handle: c_void_p) -> None:
        function = self.function(name, None)
        self._cleanup.append(lambda: function(handle))

    def arch(self) -> str:
        return str(self.function("arch", c_char_p)(self.model).decode())


def _unload(cleanup: Sequence[Callable[[], object]], handle: int, image: IO[bytes]) -> None:
    for function in reversed(cleanup):
        function()
    ctypes.CDLL(None).dlclose(c_void_p(handle))
    image.close()  # only now may another library have its path


class Session:
    def __init__(self, library: Library, flags: int) -> None:
        self.library, self.handle = library, c_void_p()
        library.check(library.function("open_session")(library.model, flags, byref(self.handle)))
        library.at_end("close_session", self.handle)
        self.interruptions: list[BaseException] = []
        self._polls = _polls(self.interruptions)
        next(self._polls)
        self._should_stop = ctypes.CFUNCTYPE(ctypes.c_int32, c_void_p)(self._polls.send)
        with suppress(AttributeError):  # the first exports of this interface can't be interrupted
            library.function("set_interrupt")(self.handle, self._should_stop, None)
        self.tensors: dict[int, tuple[Any, ...]] = {}  # by entry: its inputs and its outputs
        self.seen: tuple[int, bytes] | None = None  # the entry and the outputs that `views` look at
        self.views: list[tuple[np.ndarray, Any]] = []  # each with its port

    def check(self, code: int) -> None:
        if self.interruptions:
            next(self._polls)
            raise self.interruptions.pop()
        self.library.check(code)


def _polls(caught: list[BaseException]) -> Generator[int, Any, None]:
    """Catches Ctrl-C for the C interrupt callback. A plain function would get it before its `try`, and ctypes would
    drop it.
    """
    while True:
        try:
            while True:
                yield 0
        except GeneratorExit:
            return
        except BaseException as error:
            caught.append(error)
        yield 1


@cache
def _code(dtype: Any) -> int:
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        return 0
    return DTYPES.get(str(dtype).removeprefix("torch."), (0,))[0]


class EntryPoint:
    def __init__(
        self, number: int, facts: Any, take: Callable[[], Session], give: Callable[[Session], None], gpu: int | None
    ) -> None:
        self._number, self._take, self._give, self._gpu = number, take, give, gpu
        self._inputs, self._outputs = facts["inputs"], facts["outputs"]
        self.inputs, self.outputs = ([port["name"] for port in ports] for ports in (self._inputs, self._outputs))
        self._written = [n for n, port in enumerate(self._inputs) if port["written"]]
        self._arguments, self._positional = dict(facts["arguments"]), facts["positional"]
        self._build = _builder(facts["returns"])
        is_flat = all("port" in part for part in self._arguments.values()) and self._positional == len(self._arguments)
        self._flat = self._positional if is_flat else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._build(self.run(args if len(args) == self._flat and not kwargs else self._flatten(args, kwargs)))

    def run(self, leaves: Sequence[Any]) -> list[Any]:
        """Takes a value for each of `inputs`, and gives one for each of `outputs`."""
        if len(leaves) != len(self.inputs):
            raise TypeError(f"the model has the inputs {self.inputs}, and was given {len(leaves)}")
        session = self._take()
        try:
            if self._number not in session.tensors:
                session.tensors[self._number] = tuple(
                    ctypes.create_string_buffer(_TENSOR.size * len(ports)) for ports in (self._inputs, self._outputs)
                )
            inputs, outputs = session.tensors[self._number]
            held, stream, as_numpy, on_gpu = [], None, False, None
            for n, leaf in enumerate(leaves):
                memory = _CPU
                if isinstance(leaf, np.ndarray):
                    as_numpy, flags = True, leaf.flags
                    if not flags.carray:
                        leaf = self._copied(n, leaves, np.array(leaf, order="C"))
                    address = ctypes.addressof(c_char.from_buffer(leaf)) if leaf.size else 0
                elif self._inputs[n]["number"] and isinstance(leaf, int | np.integer):
                    leaf = np.array(leaf, np.int64)
                    address = leaf.ctypes.data
                elif (torch := sys.modules.get("torch")) and isinstance(leaf, torch.Tensor):
                    if not leaf.is_contiguous() or leaf.is_neg():
                        leaf = self._copied(n, leaves, leaf.resolve_neg().contiguous())
                    if not leaf.is_cpu:
                        memory, on_gpu = _CUDA, self._device_of(n, leaf)
                        stream = c_void_p(torch.cuda.current_stream(on_gpu).cuda_stream)
                    address = leaf.data_ptr()
                elif isinstance(leaf, np.generic):  # NumPy gives these in place of arrays of rank 0
                    as_numpy, leaf = True, self._copied(n, leaves, np.array(leaf))
                    address = leaf.ctypes.data
                else:
                    kind = "an integer" if self._inputs[n]["number"] else "a tensor"
                    raise TypeError(f"input {self.inputs[n]!r} must be {kind}, and is {type(leaf).__name__}")
                held.append(leaf)
                shape = leaf.shape[:MAX_RANK] if leaf.ndim > MAX_RANK else leaf.shape
                _UP_TO_RANK[len(shape)](inputs, n * _TENSOR.size, address, _code(leaf.dtype), memory, leaf.ndim, *shape)
            library = session.library
            if self._written:
                self._count_writes(leaves)
            if code := library.run(
                session.handle, self._number, inputs, len(held), outputs, len(self._outputs), stream
            ):
                session.check(code)
            if self._gpu is not None:  # the run is only queued, and a copy waits for it
                if not self._outputs:
                    library.check(library.function("wait")(session.handle))
                return [self._fetch(session, outputs, n, as_numpy, on_gpu) for n in range(len(self._outputs))]
            if session.seen != (seen := (self._number, outputs.raw)):
                session.views = [(self._view(outputs, n), port) for n, port in enumerate(self._outputs)]
                session.seen = seen
            return [_result(view.copy(), port, as_numpy) for view, port in session.views]
        finally:
            self._give(session)

    def _count_writes(self, leaves: Sequence[Any]) -> None:
        """Bumps version counters, so that autograd rejects a backward that saved the old values."""
        torch: Any = sys.modules.get("torch")
        for n in (n for n in self._written if torch and isinstance(leaves[n], torch.Tensor)):
            if leaves[n].requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"the model writes to input {self.inputs[n]!r}, which needs gradients, and an export gives none. "
                    "Call it under torch.no_grad()"
                )
            torch.autograd.graph.increment_version(leaves[n])

    def _copied(self, n: int, leaves: Sequence[Any], copy: Any) -> Any:
        """Returns the contiguous copy of input `n`, unless copying would hide a write by the model."""
        for written in self._written:
            words = f"the model writes to input {self.inputs[written]!r}, so it"
            if written == n:
                raise ValueError(f"{words} must be contiguous and writable")
            if np.shares_memory(_addresses(leaves[written]), _addresses(leaves[n])):
                raise ValueError(f"{words} may not share memory with input {self.inputs[n]!r}")
        return copy

    def _device_of(self, n: int, tensor: Any) -> Any:
        if not tensor.is_cuda or tensor.device.index != self._gpu:
            where = "the CPU" if self._gpu is None else f"the CPU or cuda:{self._gpu}"
            raise ValueError(f"input {self.inputs[n]!r} must be on {where}, and is on {tensor.device}")
        return tensor.device

    def _layout(self, outputs: Any, n: int) -> tuple[int, list[int], np.dtype]:
        address, _, _, rank, *shape = _TENSOR.unpack_from(outputs, n * _TENSOR.size)
        dtype = self._outputs[n]["dtype"]
        return address, shape[:rank], np.dtype(_NOT_IN_NUMPY.get(dtype, dtype))

    def _view(self, outputs: Any, n: int) -> np.ndarray:
        address, shape, dtype = self._layout(outputs, n)
        interface = {"version": 3, "data": (address, False), "shape": tuple(shape), "typestr": dtype.str}
        return np.empty(shape, dtype) if 0 in shape else np.asarray(_Memory(interface))

    def _fetch(self, session: Session, outputs: Any, n: int, as_numpy: bool, device: Any) -> Any:
        (_, shape, dtype), port = self._layout(outputs, n), self._outputs[n]
        if device is None or port["number"]:
            array = np.empty(shape, dtype)
            destination = c_void_p(array.ctypes.data), c_size_t(array.nbytes), _CPU
        else:
            torch = sys.modules["torch"]
            tensor = torch.empty(shape, dtype=getattr(torch, port["dtype"]), device=device)
            destination = c_void_p(tensor.data_ptr()), c_size_t(tensor.nbytes), _CUDA
        session.library.check(session.library.copy(session.handle, byref(outputs, n * _TENSOR.size), *destination))
        return _result(array, port, as_numpy) if destination[2] == _CPU else tensor

    def _flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self._arguments, args, strict=False))
        if len(given) < len(args) or kwargs.keys() & given.keys() or not kwargs.keys() <= self._arguments.keys():
            names = ", ".join([*["_"] * len(args), *(f"{name}=" for name in kwargs)])
            raise TypeError(f"the model takes ({', '.join(self._arguments)}), and was given ({names})")
        if len(args) > self._positional:
            raise TypeError(f"{list(self._arguments)[self._positional]!r} was exported as a keyword, so give it as one")
        given.update(kwargs)
        leaves: list[Any] = []
        for name, structure in self._arguments.items():
            if name in given:
                _match(structure, given[name], name, leaves)
            elif not structure.keys() & {"constant", "float"}:
                raise TypeError(f"the argument {name!r} is missing")
        return leaves


class _Memory:
    def __init__(self, interface: dict[str, Any]) -> None:
        self.__array_interface__ = interface


def _addresses(leaf: Any) -> Any:
    """A NumPy array over a tensor's addresses, for overlap tests. It may point to GPU memory, so it is never read."""
    if not hasattr(leaf, "data_ptr"):
        return leaf
    strides = tuple(stride * leaf.itemsize for stride in leaf.stride())
    layout = {"shape": tuple(leaf.shape), "strides": strides, "typestr": f"|V{leaf.itemsize}"}
    return np.asarray(_Memory({"version": 3, "data": (leaf.data_ptr(), True), **layout})) if leaf.data_ptr() else ()


def _result(array: np.ndarray, port: Mapping[str, Any], as_numpy: bool) -> Any:
    if port["number"]:
        return array.item()
    if as_numpy:
        if port["dtype"] in _NOT_IN_NUMPY:
            raise TypeError(f"output {port['name']!r} is {port['dtype']}, which NumPy lacks. Pass torch tensors.")
        return array
    import torch

    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, port["dtype"])) if port["dtype"] in _NOT_IN_NUMPY else tensor


def _match(structure: Mapping[str, Any], value: Any, name: str, leaves: list[Any]) -> None:
    ((kind, contents),) = structure.items()
    if kind == "port":
        leaves.append(value)
    elif kind in ("constant", "float"):
        wanted = float(contents) if kind == "float" else contents
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, int | float | str | None) or (value != wanted and repr(value) != repr(wanted)):
            raise ValueError(f"{name!r} was fixed at {wanted!r} by the export, and is {value!r}")
    elif kind in ("tuple", "list"):
        if not isinstance(value, tuple | list) or len(value) != len(contents):
            raise TypeError(f"{name!r} must be a {kind} of {len(contents)}")
        for n, (part, item) in enumerate(zip(contents, value, strict=True)):
            _match(part, item, f"{name}.{n}", leaves)
    else:
        keys = [key for key, _ in contents]
        if not isinstance(value, Mapping):
            # A field that was None in the example is no part of the model, and must not be dropped in silence.
            extras = (
                [x.name for x in fields(value) if getattr(value, x.name) is not None] if is_dataclass(value) else []
            )
            value = {key: getattr(value, key) for key in (*keys, *extras) if hasattr(value, str(key))}
        if value.keys() != set(keys):
            raise TypeError(f"{name!r} must have exactly {keys}, and has {list(value)}")
        for key, part in contents:
            _match(part, value[key], f"{name}.{key}", leaves)


class Fields(dict[Any, Any]):
    """A dict that also allows access by attribute and by position, like the outputs of Hugging Face's models."""

    def __missing__(self, key: Any) -> Any:
        if isinstance(key, int) and all(isinstance(name, str) for name in self):
            return tuple(self.values())[key]
        raise KeyError(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _builder(structure: Mapping[str, Any]) -> Callable[[Sequence[Any]], Any]:
    ((kind, contents),) = structure.items()
    if kind == "port":
        return lambda ports: ports[contents]
    if kind in ("constant", "float"):
        return lambda _: float(contents) if kind == "float" else contents
    if kind in ("tuple", "list"):
        parts, sequence = [_builder(part) for part in contents], tuple if kind == "tuple" else list
        return lambda ports: sequence(part(ports) for part in parts)
    items = {key: _builder(part) for key, part in contents}
    if kind == "dict":
        return lambda ports: Fields((key, part(ports)) for key, part in items.items())
    named = _named_tuple(map(str, items))
    return lambda ports: named(*(part(ports) for part in items.values()))


def _named_tuple(names: Iterable[str]) -> Callable[..., Any]:
    return namedtuple("Outputs", names, rename=True)
