"""Traces several consecutive calls of a module, to see whether the Python state that it changes affects later calls."""

from collections import deque
from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from castiron.compat import exported
from castiron.exporting.snapshot import Change, Snapshot
from castiron.exporting.value_numbering import calls_agree

_CALLS = 4  # the first, the second, and one for each outcome of a test on a counter
_LATER = 100_003  # calls


class _Counter:
    """Stands in for a counter at an arbitrary later call. Every comparison gives `truth[0]`."""

    def __init__(self, truth: list[bool]) -> None:
        self._truth = truth

    def __bool__(self) -> bool:
        return self._truth[0]

    def __index__(self) -> int:
        return _LATER

    def __format__(self, spec: str) -> str:
        return format(_LATER, spec)

    __hash__ = __index__


def _any_number(self: _Counter, *others: Any) -> Any:
    return NotImplemented if any(isinstance(x, torch.Tensor) for x in others) else self


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    setattr(_Counter, f"__{_name}__", _any_number)
    setattr(_Counter, f"__r{_name}__", _any_number)
for _name in "eq ne lt le gt ge neg abs round".split():
    setattr(_Counter, f"__{_name}__", _any_number)


def _much_later(old: Any, new: Any, truth: list[bool]) -> Any:
    if isinstance(new, int | float | np.number | torch.SymInt | torch.SymFloat):
        return new if old is new else _Counter(truth)
    if type(new) is type(old) is tuple and len(new) == len(old):
        return tuple(_much_later(*pair, truth) for pair in zip(old, new, strict=True))
    return new


def _skip_ahead(changes: Sequence[Change], truth: list[bool]) -> None:
    for change in changes:
        if isinstance(change.holder, list | deque) and len(change.new) > len(change.old):
            change.holder.extend(change.new[-1:] * 1000)
        elif (later := _much_later(change.old, change.new, truth)) is not change.new:
            change.write(later)


class _Calls(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, spec: Any, forms: list[Any]) -> None:
        super().__init__()
        self.model, self.spec, self.note = model, spec, forms.append

    def forward(self, marker: torch.Tensor, calls: list[list[Any]]) -> list[Any]:
        start, results, truth = Snapshot(self.model), [], [False]
        try:
            for n, leaves in enumerate(calls):
                marker.add_(1)
                before = Snapshot(self.model) if n == 1 else None
                results += self._call(leaves)
                if before and not (changes := list(before.changes())) and not start.hidden:
                    break
                if before:
                    _skip_ahead(changes, truth)
                truth[0] = n == 1
            marker.add_(1)
        finally:
            start.restore()
        return results

    def _call(self, leaves: list[Any]) -> list[Any]:
        """Values assigned to buffers count as outputs, and the buffers are restored for the next call."""
        buffers = exported.buffer_slots(self.model)
        args, kwargs = exported.unflatten(leaves, self.spec)
        results, form = exported.flatten(self.model(*args, **kwargs))
        for owner, key, tensor in buffers.values():
            if (assigned := getattr(owner, key)) is not tensor:
                results.append(assigned)
                setattr(owner, key, tensor)
        self.note((len(results), form))
        return results


def trace_calls(
    calling: torch.nn.Module, program: ExportedProgram, count: int, ones: Container[tuple[int, int]] = ()
) -> ExportedProgram:
    """`calling` takes a marker, and `count` lists of leaves like the program's. `ones` are sizes to be fixed at 1."""
    pairs = list(enumerate(zip(exported.leaves(program.example_inputs), exported.user_inputs(program), strict=True)))

    def example(n: int, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return x.new_empty([1 if (n, dim) in ones else size for dim, size in enumerate(x.shape)])

    def varying(n: int, x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return Dim.AUTO if isinstance(x, torch.SymInt) else None
        return {
            dim: Dim.AUTO for dim, size in enumerate(x.shape) if isinstance(size, torch.SymInt) and (n, dim) not in ones
        }

    calls = [[example(n, x) for n, (x, _) in pairs] for _ in range(count)]
    sizes = None, [[varying(n, x) for n, (_, x) in pairs] for _ in calls]
    with exported.quietly("torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"):
        return torch.export.export(calling, (torch.zeros(1), calls), dynamic_shapes=sizes)


def is_stateless(model: torch.nn.Module, program: ExportedProgram, changes: Sequence[Change]) -> bool:
    """Whether later calls compute the same as `program`, the first, which made `changes`. Hold `tracing_lock`."""
    arrays = [change.holder for change in changes if isinstance(change.holder, np.ndarray)]
    for tensor in program.constants.values():  # a constant may be such an array, and not a copy of it
        if any(0 <= tensor.data_ptr() - x.ctypes.data < x.nbytes for x in arrays):
            return False
    forms: list[Any] = []
    calling = _Calls(model, program.call_spec.in_spec, forms)
    try:
        repeated = trace_calls(calling, program, _CALLS)
    except Exception:
        if not forms:
            raise
        return False  # a later call fails, or really uses a counter
    return all(form == forms[0] for form in forms) and calls_agree(
        repeated, len(exported.user_inputs(program)), [n for n, _ in forms]
    )
