"""What a module's forward may do that torch.export drops without a word."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from castiron.compat import exported

_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool


def _attributes(model: torch.nn.Module) -> dict[str, object]:
    """Those that aren't traced as state. PyTorch itself warns of a plain attribute that is given a tensor."""
    found: dict[str, object] = {name: id(value) for name, value in exported.fixed_slots(model)}
    for path, module in model.named_modules():
        numbers = {key: x for key, x in vars(module).items() if isinstance(x, _NUMBERS) and key != "training"}
        found |= {f"{path}.{key}".lstrip("."): str(number) for key, number in numbers.items()}  # == would guard
    return found


@contextmanager
def warning_of_effects(model: torch.nn.Module) -> Iterator[None]:
    """Around the tracing of a module."""
    attributes: dict[str, object] = {}
    given: list[Any] = []
    problems = []

    def assigns_data(line: str) -> None:
        problems.append(f"{line} assigns to a tensor's .data, which the export leaves out. Use copy_ instead.")

    def before(_: Any, args: Any, kwargs: Any) -> None:
        attributes.update(_attributes(model))
        given.extend(exported.leaves((args, kwargs)))

    def after(_: Any, args: Any, kwargs: Any, result: Any) -> None:
        now = _attributes(model)
        if changed := [name for name, old in attributes.items() if now.get(name) != old]:
            problems.append(
                f"The model assigns to {', '.join(changed)}, and each call of the export starts from the old value. "
                "If a later call needs the new one, keep it in a buffer that holds a tensor from the start."
            )
        known = set(map(id, (*given, *exported.leaves(result))))
        if any(isinstance(x, torch.Tensor) and id(x) not in known for x in exported.leaves((args, kwargs))):
            problems.append(
                "The model puts a tensor in a list, a dict or another container that it is given, and the export "
                "doesn't. If the caller needs that tensor, return it."
            )

    with (
        model.register_forward_pre_hook(before, with_kwargs=True),
        model.register_forward_hook(after, with_kwargs=True),
        exported.on_assigning_data(assigns_data),
    ):
        yield
    for problem in dict.fromkeys(problems):
        warnings.warn(problem, stacklevel=1)
