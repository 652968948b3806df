"""PyTorch's side of CUDA graph capture: its allocator's private pools, and which operators can be captured."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch._higher_order_ops.effects import _get_effect
from torch._ops import OpOverload


class GraphPool:
    """A private pool of PyTorch's caching allocator, with the one stream on which captures into it are made."""

    def __init__(self, gpu: int, stream: int) -> None:
        self.stream, self.lock = stream, threading.Lock()
        self._gpu, self._id = gpu, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(gpu, self._id)  # which counts as a reference to the pool
        torch._C._cuda_endAllocateToPool(gpu, self._id)
        weakref.finalize(self, torch._C._cuda_releasePool, gpu, self._id).atexit = False

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        before = torch.cuda.current_stream(self._gpu)
        torch._C._cuda_beginAllocateCurrentThreadToPool(self._gpu, self._id)
        try:
            torch.cuda.set_stream(torch.cuda.ExternalStream(self.stream, self._gpu))
            yield
        finally:
            torch.cuda.set_stream(before)
            torch._C._cuda_endAllocateToPool(self._gpu, self._id)
            torch._C._cuda_releasePool(self._gpu, self._id)


def is_unsafe_to_capture(op: Any) -> bool:
    """Whether the operator is tagged cudagraph_unsafe, or has side effects that a replay would skip."""
    return isinstance(op, OpOverload) and (torch.Tag.cudagraph_unsafe in op.tags or _get_effect(op) is not None)


def given_argument(op: Any, name: str, args: Any, kwargs: Any) -> Any:
    """None if the operator has no such argument, or it was left out."""
    names = [argument.name for argument in op._schema.arguments] if isinstance(op, OpOverload) else []
    return (dict(zip(names, args, strict=False)) | kwargs).get(name)


def operator_names() -> set[str]:
    """All that are registered, as "namespace.name"."""
    return {name.partition(".")[0].replace("::", ".") for name in torch._C._dispatch_get_all_op_names()}
