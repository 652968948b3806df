"""Which arguments of a graph are a module's parameters and buffers, and whether they have changed."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.fx import GraphModule
from torch.optim.optimizer import register_optimizer_step_post_hook

from castiron.compat.tensors import storage_address
from castiron.ir.index import estimate
from castiron.ir.layout import span

_SAMPLES = 16
_WORDS: dict[int, Any] = {1: "B", 2: "H", 4: "I", 8: "Q"}


def which_are_weights(captured: GraphModule, inputs: Sequence[Any]) -> list[bool]:
    """For each argument of Dynamo's graph, whether it is a parameter or a buffer. A static address isn't enough."""
    return [
        isinstance(value, torch.nn.Parameter)
        or "._buffers[" in getattr(getattr(node, "_dynamo_source", None), "name", "")
        for node, value in zip(captured.graph.find_nodes(op="placeholder"), inputs, strict=True)
    ]


def weight_arguments(captured: GraphModule, inputs: Sequence[Any], aten: GraphModule) -> frozenset[int]:
    """The indices of the weights among the arguments of the ATen graph that AOTAutograd traced from Dynamo's."""
    held = which_are_weights(captured, inputs)
    found = set()
    for number, node in enumerate(aten.graph.find_nodes(op="placeholder")):
        source = node.meta.get("desc")
        while isinstance(source, SubclassGetAttrAOTInput):
            source = source.base
        if isinstance(source, PlainAOTInput) and held[source.idx]:
            found.add(number)
    return frozenset(found)


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Each tensor's version counter, or 0 for an inference tensor."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


# The version counter misses writes through `.data`, by fused optimizers, and to batch norm's statistics. So weights are
# marked copy-on-write, which is free with one owner: PyTorch clears the mark whenever it hands out a writable pointer.
is_marked: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@functools.cache
def _watch_optimizers() -> None:
    """CUDA's fused optimizers write through read-only pointers, so a hook clears the marks after each step."""

    def unmark(optimizer: torch.optim.Optimizer, *_: object) -> None:
        for group in () if torch.compiler.is_compiling() else optimizer.param_groups:
            for weight in group["params"]:
                if (
                    type(weight) in (torch.Tensor, torch.nn.Parameter)
                    and weight.layout is torch.strided
                    and is_marked(weight)
                ):
                    weight.untyped_storage().data_ptr()

    register_optimizer_step_post_hook(unmark)


def mark(tensor: torch.Tensor, forget: Callable[[], object]) -> bool:
    """Marks the tensor copy-on-write, and returns whether that worked. `forget` is called when a cleared mark is next
    set.
    """
    if tensor.is_cuda:
        _watch_optimizers()
    watchers = vars(tensor.untyped_storage()).setdefault("castiron_watchers", set())
    while watchers and not is_marked(tensor):
        watchers.pop()()
    with contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())
        watchers.add(forget)
    return is_marked(tensor)


def samples(tensor: torch.Tensor) -> memoryview:
    """A few of a CPU tensor's words, spread over all of it. Read them only while it keeps its memory."""
    size = min(tensor.itemsize, 8)
    length = estimate(span(tensor.shape, tensor.stride()))
    start = storage_address(tensor) + int(tensor.storage_offset()) * tensor.itemsize
    memory = memoryview((ctypes.c_char * (length * tensor.itemsize)).from_address(start)).cast("B")
    words = memory.cast(_WORDS[size])
    return words[:: len(words) // _SAMPLES | 1]
