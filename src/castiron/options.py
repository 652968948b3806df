"""The settings of one compile."""

import difflib
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
_SWITCHES = ("strict", "freeze", "eager_random")
_SIZES = ("capture_sizes", "compile_sizes")
_KEYS = ("mode", "choices", "matmul_candidates", "split_at", *_SIZES, *_SWITCHES)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


@dataclass(frozen=True)
class Options:
    mode: str = "default"
    strict: bool = False
    freeze: bool = False
    eager_random: bool = False
    libraries: bool = True  # an export may only use generated kernels
    libraries_8bit: bool = True  # an export's cuBLASLt takes no int8 or float8 matmuls
    choices: str = ""  # a file of pinned choices, to which max-autotune adds
    choices_stamp: str = ""  # changes with that file, so that a cached compile is never of an older one
    matmul_candidates: tuple[str, ...] = ()  # experimental: users' functions for max-autotune, as "module:name"
    split_at: tuple[str, ...] = ()  # operators, as "namespace.name" or "namespace.name.overload"
    capture_sizes: tuple[int, ...] = ()
    compile_sizes: tuple[int, ...] = ()
    known_sizes: tuple[tuple[str, int], ...] = ()  # symbols with their values, while one of those sizes is compiled
    verify: bool = field(default_factory=lambda: _is_set("CASTIRON_VERIFY"))  # run the verifiers between passes
    dump: bool = False  # keep what each pass gives, as text
    # These mirror PyTorch's global settings at the time of the compile.
    deterministic: bool = False
    tf32_matmul: bool = False
    tf32_convolution: bool = False
    replaced: tuple[str, ...] = ()  # ATen operators to which the program has given kernels of its own

    @property
    def autotunes(self) -> bool:
        """Candidates sum in different orders, so a choice by timing could give other bits in another process."""
        return self.mode.startswith("max-autotune") and not self.deterministic

    @property
    def cuda_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune") or (self.mode == "default" and bool(self.capture_sizes))


def _unknown(what: str, given: object, valid: Iterable[str]) -> ValueError:
    valid = list(valid)
    (nearest,) = difflib.get_close_matches(str(given), valid, n=1, cutoff=0)
    return ValueError(f"castiron has no {what} {given!r}. Did you mean {nearest!r}? All of them: {', '.join(valid)}.")


def _choices(path: object, mode: str) -> dict[str, str]:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"castiron's option 'choices' takes the path of a file, not {path!r}.")
    file = Path(path).absolute()
    if not file.is_file() and not mode.startswith("max-autotune"):
        raise ValueError(f"castiron's option 'choices' names {file}, which is no file. Mode 'max-autotune' writes one.")
    content = file.read_bytes() if file.is_file() else os.urandom(16)
    return {"choices": str(file), "choices_stamp": hashlib.sha256(content).hexdigest()}


def _importable(functions: object) -> tuple[str, ...]:
    """A compiled program is cached, so it finds these by name."""
    wanted = "castiron's option 'matmul_candidates' takes a list of functions defined at the top of a module"
    if not isinstance(functions, list | tuple):
        raise ValueError(f"{wanted}, not {functions!r}.")
    for function in functions:
        module = sys.modules.get(getattr(function, "__module__", ""))
        if not callable(function) or getattr(module, getattr(function, "__name__", ""), None) is not function:
            raise ValueError(f"{wanted}, and {function!r} isn't one.")
    return tuple(f"{function.__module__}:{function.__name__}" for function in functions)


def _sizes(key: str, sizes: Any) -> tuple[int, ...]:
    if isinstance(sizes, list | tuple | set | frozenset | range) and all(
        type(n) is int and 0 < n < 2**63 for n in sizes
    ):
        return tuple(sorted(set(sizes)))
    raise ValueError(f"castiron's option {key!r} takes a list of positive integers, not {sizes!r}.")


def _operators(names: Any) -> tuple[str, ...]:
    """An operator itself is as good as its name."""
    wanted = "castiron's option 'split_at' takes a list of operator names such as 'mylib::attention'"
    if not isinstance(names, list | tuple | set | frozenset):
        raise ValueError(f"{wanted}, not {names!r}.")
    spelled = {str(name).removeprefix("torch.ops.").replace("::", "."): name for name in names}
    for name, given in spelled.items():
        if not re.fullmatch(r"\w+\.\w+(\.\w+)?", name):
            raise ValueError(f"{wanted}, and {given!r} isn't one.")
    return tuple(sorted(spelled))


def parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    """Options from the arguments of torch.compile and from the environment."""
    given: dict[str, Any] = {"mode": mode or "default"}
    given["strict"] = _is_set("CASTIRON_STRICT")
    given |= options or {}
    for key, value in given.items():
        if key not in _KEYS:
            raise _unknown("option", key, _KEYS)
        if key in _SWITCHES and value not in (True, False):
            raise ValueError(f"castiron's option {key!r} takes True or False, not {value!r}.")
    if given["mode"] not in MODES:
        raise _unknown("mode", given["mode"], MODES)
    if "choices" in given:
        given |= _choices(given["choices"], str(given["mode"]))
    if "matmul_candidates" in given:
        given["matmul_candidates"] = _importable(given["matmul_candidates"])
    if "split_at" in given:
        given["split_at"] = _operators(given["split_at"])
    given |= {key: _sizes(key, given[key]) for key in _SIZES if key in given}
    return Options(**given)
