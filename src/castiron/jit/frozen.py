"""Runs a graph under `freeze`: work that depends only on the weights is cached until a weight changes."""

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from castiron.compat.aot_wrapper import Boxed
from castiron.compat.tensors import storage_address
from castiron.compat.weights import is_marked, mark, samples, versions
from castiron.ir.program import Program


class _Prepared:
    """The tensors computed from some weights, and the state needed to detect a change to those weights."""

    def __init__(self, tensors: Sequence[Any], weights: Sequence[torch.Tensor], forget: Callable[..., object]) -> None:
        self.tensors, self._places = tensors, _places(weights)
        self._marked = [mark(weight, forget) for weight in weights]
        # Memory that can't be resized is shared with NumPy, a file or another process, which may write it unseen.
        shared = (
            x for x in weights if x.is_cpu and x.numel() and (x.is_shared() or not x.untyped_storage().resizable())
        )
        self._samples = list(map(samples, shared))
        self._sampled = list(map(memoryview.tobytes, self._samples))
        # Once a weight or its memory is freed, another may get the same address.
        self._watches = [weakref.ref(each, forget) for x in weights for each in (x, x.untyped_storage())]

    def is_for(self, weights: Sequence[torch.Tensor]) -> bool:
        return (
            _places(weights) == self._places
            and list(map(is_marked, weights)) == self._marked
            and list(map(memoryview.tobytes, self._samples)) == self._sampled
        )


def _places(weights: Sequence[torch.Tensor]) -> object:
    return versions(weights), list(map(storage_address, weights)), list(map(torch.Tensor.storage_offset, weights))


class Frozen:
    """Instances of a module share compiled code, so prepared tensors are cached by the identity of the weights.

    An entry is recomputed after a weight is written, and dropped when a weight is freed.
    """

    def __init__(self, program: Program, prepare: Boxed, run: Boxed) -> None:
        self._prepare, self._run = prepare, run
        self._weights = [operator.itemgetter(argument) for argument in sorted(program.inputs)]
        self._devices = {buffer.device for buffer in program.buffers} - {"cpu"}
        self._prepared: dict[tuple[int, ...], _Prepared] = {}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        weights = [pick(args) for pick in self._weights]
        known = self._prepared.get(key := tuple(map(id, weights)))
        args += known.tensors if known is not None and known.is_for(weights) else self._make(args, weights, key)
        return self._run(args)

    def _make(self, args: list[Any], weights: list[torch.Tensor], key: tuple[int, ...]) -> Sequence[Any]:
        self._prepared.pop(key, None)
        tensors = self._prepare(list(args))
        if self._devices and torch.cuda.is_current_stream_capturing():
            return tensors  # they hold nothing until the caller's graph is replayed
        for device in self._devices:  # a later call may be on another stream
            torch.cuda.current_stream(device).synchronize()
        self._prepared[key] = _Prepared(tensors, weights, _Forget(weakref.ref(self), key))
        return tensors


@dataclass(frozen=True)
class _Forget:
    owner: weakref.ref[Frozen]
    key: tuple[int, ...]

    def __call__(self, _: object = None) -> None:
        if frozen := self.owner():
            frozen._prepared.pop(self.key, None)
