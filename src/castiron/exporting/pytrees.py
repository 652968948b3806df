"""A program's arguments and results as pytrees: the name of each leaf, and the structure stored in the manifest."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.errors import CastironError

Path = tuple[Any, ...]


def arguments_of(program: ExportedProgram) -> tuple[dict[str, Any], int]:
    """The TreeSpec of each of forward's arguments, by name, and how many of them were given by position."""
    (positional, keywords), names = exported.children(program.call_spec.in_spec) or [], exported.argument_names(program)
    specs = [*(exported.children(positional) or ()), *(exported.children(keywords) or ())]
    count = positional.num_children
    names = [*(names[n] if n < len(names) else f"input_{n}" for n in range(count)), *keywords.context]
    return dict(zip(names, specs, strict=True)), count


def input_paths(program: ExportedProgram) -> list[Path]:
    """One for each leaf of the arguments."""
    return [path for key, spec in arguments_of(program)[0].items() for path in leaf_paths(spec, (key,))]


def input_names(program: ExportedProgram) -> list[str]:
    """Those of an export's inputs: every leaf of the arguments that isn't constant."""
    pairs = zip(input_paths(program), exported.user_inputs(program), strict=True)
    return [dotted(path) for path, traced in pairs if isinstance(traced, torch.Tensor | torch.SymInt)]


def constant(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}  # JSON has no such numbers
    if value is not None and not isinstance(value, int | float | str):
        raise CastironError(f"castiron can't export {name}, which is a {type(value).__name__}.")
    return {"constant": value}


def leaf_paths(spec: Any, path: Path) -> Iterator[Path]:
    if (parts := exported.children(spec)) is None:
        yield path
    else:
        for key, part in zip(exported.keys(spec) or range(len(parts)), parts, strict=True):
            yield from leaf_paths(part, (*path, key))


def structure(spec: Any, leaves: Iterator[Any]) -> Any:
    if (children := exported.children(spec)) is None:
        return next(leaves)
    parts = [structure(child, leaves) for child in children]
    is_dict = isinstance(spec.type, type) and issubclass(spec.type, dict)
    if (keys := exported.keys(spec)) is None:
        if is_dict:
            raise CastironError(f"castiron can export only dicts whose keys are str or int, and not {spec.context}.")
        return {"list" if spec.type is list else "tuple": parts}
    return {"dict" if is_dict else "namedtuple": [[key, part] for key, part in zip(keys, parts, strict=True)]}


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def spellings(path: Path, position: int) -> list[str]:
    """How a guard may name an input: by key or by attribute, and inside *args or **kwargs."""
    name, *rest = path
    stem, _, number = name.rpartition("_")
    starts = [f"L[{name!r}]", f"L['kwargs'][{name!r}]", *[f"L[{stem!r}][{number}]"] * number.isdigit()]
    for key in rest:
        starts = [start + step for start in starts for step in (f"[{key!r}]", f".{key}")]
    return [*starts, f"L['flat_args'][{position}]"]
