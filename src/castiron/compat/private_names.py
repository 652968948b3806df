"""Checks that the installed PyTorch has every private name that this folder's source mentions."""

import ast
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_ABSENT = object()


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Attribute) and (start := _dotted(node.value)):
        return [*start, node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def _names_in(tree: ast.Module) -> Iterator[str]:
    imported = {"torch": "torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "torch":
            imported |= {name.asname or name.name: f"{node.module}.{name.name}" for name in node.names}
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name("patch"), "object"), [owner, ast.Constant(str() as name), *_]):
                parts = [*_dotted(owner), name]
            case ast.Attribute():
                parts = _dotted(node)
            case _:
                continue
        if parts and parts[0] in imported:
            yield ".".join((imported[parts[0]], *parts[1:]))


@functools.cache
def _used() -> list[str]:
    names = {name for file in Path(__file__).parent.glob("*.py") for name in _names_in(ast.parse(file.read_bytes()))}
    return sorted(name for name in names if "cuda" not in name)  # a build for the CPU lacks some of those


def _is_submodule(package: object, name: str) -> bool:
    folders = vars(package).get("__path__", ()) if isinstance(package, ModuleType) else ()
    return any(Path(folder, file).exists() for folder in folders for file in (name, f"{name}.py"))


def _is_missing(name: str) -> bool:
    """Names in modules that aren't imported yet are assumed to exist, since importing those takes seconds."""
    found: object = sys.modules["torch"]
    path, *parts = name.split(".")
    for part in parts:
        path = f"{path}.{part}"
        if _is_submodule(found, part):
            if (found := sys.modules.get(path)) is None:
                return False
        elif (found := getattr(found, part, _ABSENT)) is _ABSENT:
            return True
    return False


def missing_names() -> list[str]:
    return [name for name in _used() if _is_missing(name)]
