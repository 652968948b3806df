"""Detects side effects of a module's forward that torch.export would silently drop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from castiron.compat import exported
from castiron.compat.workarounds import Workaround
from castiron.errors import CastironError
from castiron.exporting.buffer_assignments import copy_assigned
from castiron.exporting.repeated_calls import is_stateless
from castiron.exporting.snapshot import Change, Snapshot


@dataclass
class Effects:
    problems: list[str] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)

    def reject_stateful(self, model: torch.nn.Module, program: ExportedProgram) -> None:
        """Raises if a later call would compute something else. Hold `tracing_lock`."""
        if self.problems:
            raise CastironError(self.problems[0])
        if (self.changes or self.hidden) and not is_stateless(model, program, self.changes):
            raise self.refusal()

    def refusal(self) -> CastironError:
        names = list(dict.fromkeys((*(change.name for change in self.changes), *self.hidden)))
        return CastironError(
            f"The model changes {', '.join(names[:8])}{' and more' * (len(names) > 8)}, so that a later call would "
            "compute something else, and an export always repeats the first. Keep such state in a buffer that holds "
            "a tensor from the start: see register_buffer."
        )


@contextmanager
def record_effects(model: torch.nn.Module) -> Iterator[Effects]:
    """Records side effects while a module is traced, and then restores its Python state."""
    effects, undo = Effects(), ExitStack()
    given: list[Any] = []
    buffers: dict[str, Any] = {}

    def assigns_data(line: str) -> None:
        effects.problems.append(f"{line} assigns to a tensor's .data, which an export can't do. Use copy_ instead.")

    def before(_: Any, args: Any, kwargs: Any) -> None:
        given.extend(exported.leaves((args, kwargs)))
        if Workaround.EXPORT_FORGETS_BUFFERS.is_on:
            buffers.update(exported.buffer_slots(model))
        if Workaround.EXPORT_FORGETS_STATE.is_on:
            snapshot = Snapshot(model)
            effects.hidden += snapshot.hidden
            undo.callback(lambda: effects.changes.extend(snapshot.restore()))

    def after(_: Any, args: Any, kwargs: Any, result: Any) -> None:
        if any(x.holder is model and x.name in model._buffers for x in effects.changes):  # torch.export would fail
            raise effects.refusal()
        copy_assigned(buffers, exported.leaves(result))
        known = set(map(id, (*given, *exported.leaves(result))))
        if Workaround.EXPORT_FORGETS_STATE.is_on and not known.issuperset(map(id, exported.leaves((args, kwargs)))):
            effects.problems.append(
                "The model puts something in a list, a dict or another container that it is given, and an export "
                "can't. Return it, or have forward copy the container first."
            )

    with (
        model.register_forward_pre_hook(before, with_kwargs=True, prepend=True),
        model.register_forward_hook(lambda *_: undo.close(), always_call=True),
        model.register_forward_hook(after, with_kwargs=True),
        exported.on_assigning_data(assigns_data),
    ):
        yield effects
