"""PyTorch's quickest ways to make and read tensors, for the runtime's binding to call from C."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from castiron.errors import SetupError

_GUARDS: Any = torch._C._dynamo.guards
# `data_ptr()` counts as a write: see weights.py.
storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
# All but `profiling`, and `wrap`, which makes a Python tensor of a C++ one, belong to libtorch's stable C interface.
_SYMBOLS = {
    "data": "aoti_torch_get_data_ptr",
    "data_to_read": "torch_get_const_data_ptr",
    "numel": "aoti_torch_get_numel",
    "dtype": "aoti_torch_get_dtype",
    "rank": "aoti_torch_get_dim",
    "sizes": "aoti_torch_get_sizes",
    "strides": "aoti_torch_get_strides",
    "element_bytes": "aoti_torch_dtype_element_size",
    "reinterpret": "aoti_torch__reinterpret_tensor",
    "discard": "aoti_torch_delete_tensor_object",
    "wrap": "_Z16THPVariable_WrapRKN2at10TensorBaseE",
    "threads": "torch_get_num_threads",
    "parallel_for": "torch_parallel_for",
    "profiling": "_ZN2at12hasCallbacksEv",
    "begin_range": "aoti_record_function_start",
    "end_range": "aoti_record_function_end",
}


@cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # a search from here reaches every library that it links


def _symbol(name: str) -> Any:
    try:
        return _libtorch()[name]
    except AttributeError:
        raise SetupError(f"torch {torch.__version__} has no {name}. Upgrade castiron.") from None


def c_functions() -> dict[str, int | None]:
    return {role: ctypes.cast(_symbol(name), ctypes.c_void_p).value for role, name in _SYMBOLS.items()}


def scalar_type(label: str) -> int:
    """The number by which libtorch knows a dtype."""
    return _symbol(f"aoti_torch_dtype_{label}")()


def tensor_offset() -> int:
    """Where a Python tensor keeps its C++ one."""
    sample = _GUARDS._empty_strided_cpu((), (), torch.uint8)
    for offset in range(0, object.__basicsize__ + 16, 8):
        if ctypes.c_void_p.from_address(id(sample) + offset).value == sample._cdata:
            return offset
    raise SetupError(f"castiron can't read the tensors of torch {torch.__version__}. Upgrade castiron.")


def python_functions() -> dict[str, Callable[..., Any] | None]:
    """Both `empty` take a shape, strides and a dtype. The last three take a GPU's number, and need a CUDA build."""
    return {
        "empty_cpu": _GUARDS._empty_strided_cpu,
        "empty_cuda": _GUARDS._empty_strided_cuda,
        "workspace": _workspace,
        "restride": restride,
        "realign": _realign,
        "enter_device": getattr(torch._C, "_cuda_exchangeDevice", None),
        "leave_device": getattr(torch._C, "_cuda_maybeExchangeDevice", None),
        "stream": getattr(torch._C, "_cuda_getCurrentRawStream", None),
    }


def _workspace(size: int) -> torch.Tensor:
    with torch.inference_mode(False):  # it outlives the call, and the next may not be in inference mode
        return _GUARDS._empty_strided_cpu((size,), (1,), torch.uint8)


def restride(
    base: torch.Tensor, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int], offset: int
) -> torch.Tensor:
    """An arbitrary strided view of a tensor's storage, starting `offset` bytes after its first element."""
    start, rest = divmod(int(base.storage_offset()) * base.element_size() + offset, dtype.itemsize)
    if rest:
        raise RuntimeError(f"A view as {dtype} must start at a multiple of {dtype.itemsize} bytes.")
    return torch.empty(0, dtype=dtype, device=base.device).set_(base.untyped_storage(), start, shape, strides)


def _realign(tensor: torch.Tensor) -> torch.Tensor:
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


@contextmanager
def real_tensors() -> Iterator[None]:
    """Turns off fake and dispatch modes, so that real tensors can be made during a compile."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode(False):
        yield
