"""Runs a graph whose constant part is done once for each set of weights."""

import operator
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from castiron.compat.weights import versions
from castiron.compat.wrapping import Boxed
from castiron.ir.program import Program


class Frozen:
    """Two instances of a module share their compiled code, so what is prepared is kept by the weights' identity.

    It is made again after a change that PyTorch counts, such as `load_state_dict`, and goes when a weight does.
    """

    def __init__(self, program: Program, prepare: Boxed, run: Boxed) -> None:
        self._prepare, self._run = prepare, run
        self._weights = [operator.itemgetter(argument) for argument in sorted(program.inputs)]
        self._devices = {buffer.device for buffer in program.buffers} - {"cpu"}
        self._prepared: dict[tuple[int, ...], tuple[object, Sequence[Any], object]] = {}

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        weights = [pick(args) for pick in self._weights]
        key, state = tuple(map(id, weights)), (versions(weights), list(map(torch.Tensor.data_ptr, weights)))
        known = self._prepared.get(key)
        args += known[1] if known is not None and known[0] == state else self._make(args, weights, key, state)
        return self._run(args)

    def _make(self, args: list[Any], weights: list[torch.Tensor], key: tuple[int, ...], state: object) -> Sequence[Any]:
        prepared = self._prepared
        prepared.pop(key, None)
        tensors = self._prepare(list(args))
        if self._devices and torch.cuda.is_current_stream_capturing():
            return tensors  # they hold nothing until the caller's graph is replayed
        for device in self._devices:  # a later call may be on another stream
            torch.cuda.current_stream(device).synchronize()
        # Once a weight or its memory is freed, another may get the same address.
        watched = (*weights, *(weight.untyped_storage() for weight in weights))
        prepared[key] = state, tensors, [weakref.ref(each, lambda _: prepared.pop(key, None)) for each in watched]
        return tensors
