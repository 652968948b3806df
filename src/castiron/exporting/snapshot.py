"""The Python state that a call of a module can reach: attributes, containers, objects, classes, globals and cells."""

import random
import sys
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "castiron"}  # their own state changes no result
_NO_STATE = ("torch", "sympy", "castiron", "logging", "threading", "typing", "enum")  # nor does that of their objects
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_TABLES = ("_modules", "_parameters", "_buffers")
_DRAWING = (random.Random, np.random.RandomState, np.random.Generator)
_ABSENT = object()


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and isinstance(old, tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in _PLAIN and repr(old) == repr(new))


@dataclass(frozen=True)
class _Place:
    """Something that holds values by key."""

    holder: Any
    name: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], object]  # `_ABSENT` deletes


@dataclass(frozen=True)
class Change:
    name: str
    holder: Any
    old: Any
    new: Any
    write: Callable[[Any], object]


def _set_item(holder: Any, key: Any, value: Any) -> None:
    holder.pop(key) if value is _ABSENT else holder.__setitem__(key, value)


def _set_attribute(holder: Any, key: str, value: Any) -> None:
    base: Any = type if isinstance(holder, type) else object  # past the checks of a frozen dataclass
    base.__delattr__(holder, key) if value is _ABSENT else base.__setattr__(holder, key, value)


def _refill(holder: Any, _: Any, items: Any) -> None:
    holder.clear()
    (holder.update if isinstance(holder, set) else holder.extend)(items)


def _attributes(holder: Any, members: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for key, member in members.items():
        try:
            found[key] = member.__get__(holder)
        except (AttributeError, ValueError):  # an empty slot or cell
            continue
    return found


class Snapshot:
    def __init__(self, model: torch.nn.Module) -> None:
        self.hidden: list[str] = []  # iterators, clocks and random numbers, whose state can't be seen
        self._places: list[_Place] = []
        self._seen: dict[int, object] = {}
        self._names = {"forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__enter__", "__exit__"}
        self._unnamed: dict[str, list[tuple[str, Any]]] = defaultdict(list)  # followed once some code has that name
        self._pending: deque[tuple[str, Any]] = deque([("", model)])
        while self._pending:
            name, value = self._pending.popleft()
            if type(value) not in _PLAIN and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(name, value)
        self._before = [place.read() for place in self._places]

    def changes(self) -> Iterator[Change]:
        for place, before in zip(self._places, self._before, strict=True):
            now = place.read()
            for key in {**before, **now}:
                if not _same(old := before.get(key, _ABSENT), new := now.get(key, _ABSENT)):
                    yield Change(place.name(key), place.holder, old, new, partial(place.write, key))

    def restore(self) -> list[Change]:
        changes = list(self.changes())
        for change in changes:
            change.write(change.old)
        return changes

    def _add(self, place: _Place, follow: bool = True) -> None:
        self._places.append(place)
        held = place.read().items() if follow else ()
        self._pending += ((place.name(key), x) for key, x in held if type(x) not in _PLAIN)

    def _visit(self, name: str, value: Any) -> None:
        kind = type(value)  # `isinstance` would run the user's `__class__`

        def dotted(key: str) -> str:
            return f"{name}.{key}".lstrip(".")

        if issubclass(kind, dict):
            self._add(_Place(value, lambda key: f"{name}[{key!r}]", partial(_items, value), partial(_set_item, value)))
        elif issubclass(kind, list | deque | set | bytearray):
            self._add(_Place(value, lambda _: name, lambda: {0: tuple(value)}, partial(_refill, value)), follow=False)
        if issubclass(kind, list | deque | set | tuple | frozenset):
            self._pending += ((f"{name}[{n}]", x) for n, x in enumerate(value) if type(x) not in _PLAIN)
        elif issubclass(kind, np.ndarray):
            self._array(name, value)
        elif issubclass(kind, _DRAWING) or (issubclass(kind, Iterator) and _package(kind.__module__) != "_io"):
            self.hidden.append(name)
        if kind is types.FunctionType:
            self._function(value)
        elif kind is types.CellType:
            read = partial(_attributes, value, {"cell_contents": vars(kind)["cell_contents"]})
            self._add(_Place(value, lambda _: name, read, partial(_set_attribute, value)))
        elif issubclass(kind, type | types.ModuleType):
            self._namespace(value)
        elif issubclass(
            kind, types.MethodType | types.BuiltinMethodType | staticmethod | classmethod | property | partial
        ):
            parts = ("__self__", "__func__", "fget", "fset", "func", "args", "keywords")
            self._pending += ((name, getattr(value, part, None)) for part in parts)
        elif issubclass(kind, torch.nn.Module) or _package(kind.__module__) not in _NO_STATE:
            self._object(value, dotted)

    def _array(self, name: str, array: np.ndarray) -> None:
        def write(_: Any, data: bytes) -> None:
            array[...] = np.frombuffer(data, array.dtype).reshape(array.shape)

        if array.flags.writeable and not array.dtype.hasobject and not isinstance(array, np.memmap):
            self._add(_Place(array, lambda _: name, lambda: {0: array.tobytes()}, write), follow=False)

    def _object(self, value: Any, dotted: Callable[[str], str]) -> None:
        kind = type(value)
        self._pending += (("", base) for base in kind.__mro__)
        members = {
            k: x for base in kind.__mro__ for k, x in vars(base).items() if type(x) is types.MemberDescriptorType
        }
        if members and hasattr(kind, "__slots__"):
            self._add(_Place(value, dotted, partial(_attributes, value, members), partial(_set_attribute, value)))
        own: Any = getattr(value, "__dict__", None)
        if not isinstance(own, dict):
            return
        tables: list[Any] = [
            own[key] for key in _TABLES if issubclass(kind, torch.nn.Module) and isinstance(own.get(key), dict)
        ]
        table: Any
        for table in (own, *tables):
            self._seen[id(table)] = table
            # A buffer that holds a tensor is state that the export keeps.
            kept = {key for key in table if table[key] is not None and table is own.get("_buffers")}
            self._add(_Place(value, dotted, partial(_items, table, kept), partial(_set_item, table)))

    def _function(self, function: types.FunctionType) -> None:
        code, label = function.__code__, function.__qualname__
        if _package(function.__globals__.get("__name__")) in _LIBRARIES:  # it may be a decorator of the user's function
            self._pending.append((label, vars(function).get("__wrapped__")))
            return
        self._pending += (*zip(code.co_freevars, function.__closure__ or (), strict=True), (label, vars(function)))
        self._pending += ((f"a default of {label}", x) for x in (function.__defaults__, function.__kwdefaults__))
        codes, scope = [code], function.__globals__
        for each in codes:
            codes += (inner for inner in each.co_consts if isinstance(inner, types.CodeType))
        names = {name for each in codes for name in each.co_names}
        self._add(_Place(scope, "the global {}".format, partial(_only, scope, names), partial(_set_item, scope)))
        self._names |= names
        self._pending += (item for name in names for item in self._unnamed.pop(name, ()))
        if "random" in names and any(scope.get(name) is np for name in names):
            self.hidden.append("numpy.random")

    def _namespace(self, value: Any) -> None:
        """A class or a module. Most of what it holds is never used, so only what some code names is followed."""
        own, label = vars(value), value.__name__
        if _package(value.__module__ if isinstance(value, type) else label) in _LIBRARIES:
            self.hidden += [label] * (label in ("random", "numpy.random", "time", "datetime", "secrets", "uuid"))
            return
        write = partial(_set_attribute, value) if isinstance(value, type) else partial(_set_item, own)
        self._add(_Place(value, f"{label}.{{}}".format, partial(_only, own, self._names), write), follow=False)
        for key, item in list(own.items()):
            (self._pending if key in self._names else self._unnamed[key]).append((f"{label}.{key}", item))


def _items(table: dict[Any, Any], but: set[Any] | None = None) -> dict[Any, Any]:
    return {key: x for key, x in list(dict.items(table)) if not but or key not in but}


def _only(scope: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {key: x for key, x in list(scope.items()) if key in names}
