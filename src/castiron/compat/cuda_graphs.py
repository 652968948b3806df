"""PyTorch's side of CUDA graph capture: memory pools, who holds a storage, and which operators can be captured."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._higher_order_ops.effects import _get_effect
from torch._ops import OpOverload

storage_key: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
storage_users: Callable[[int], int] = torch._C._storage_Use_Count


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


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def is_capturing(gpu: int) -> bool:
    before = torch._C._cuda_exchangeDevice(gpu)
    capturing = torch.cuda.is_current_stream_capturing()
    torch._C._cuda_maybeExchangeDevice(before)
    return capturing


def new_storage(gpu: int, size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage(size, device=torch.device("cuda", gpu))


def is_last_reference(tensors: list[Any], n: int) -> bool:
    """Whether only the list refers to its nth tensor, from Python and from C++."""
    return sys.getrefcount(tensors[n]) == 2 and tensors[n]._use_count() == 1


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def convolve_into(result: Any, image: Any, filters: Any, *geometry: Sequence[int]) -> bool:
    """Has cuDNN write the result, unless PyTorch would use another kernel. Takes strides, paddings and dilations."""
    rank, groups = image.ndim - 2, image.shape[1] // max(filters.shape[1], 1)
    strides, paddings, dilations = (list(part) * (rank // len(part)) for part in geometry)
    if rank == 1:
        flat = (x.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for x in (result, image, filters))
        result, image, filters = flat
        strides, paddings, dilations, rank = [1, *strides], [0, *paddings], [1, *dilations], 2
    private: Any = torch._C
    backend = private._select_conv_backend(
        image, filters, None, strides, paddings, dilations, False, [0] * rank, groups
    )
    # PyTorch caches cuDNN's plans by the layout that it infers from the operands, so a result in any other layout
    # would run a wrong plan. Filters with one input channel are in both layouts at once.
    layout = private._conv_determine_backend_memory_format(image, filters, backend)
    if backend != private._ConvBackend.Cudnn or filters.shape[1] == 1 or not result.is_contiguous(memory_format=layout):
        return False
    result = result.as_strided(result.shape, torch.empty(result.shape, device="meta", memory_format=layout).stride())
    cudnn: Any = torch.backends.cudnn
    deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    settings = cudnn.benchmark, deterministic, cudnn.conv.fp32_precision == "tf32"
    torch.ops.aten.cudnn_convolution.out(image, filters, paddings, strides, dilations, groups, *settings, out=result)
    return True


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
