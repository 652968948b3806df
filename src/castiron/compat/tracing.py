"""Fake tensors, and the tracing of a small function into ATen operators."""

import functools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, disable_fake_tensor_cache
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

from castiron.compat.operators import writes_arguments
from castiron.compat.symbolic import SYMBOLIC, typical


class NeedsGuard(BaseException):
    """The trace is valid only for some values of a symbolic size. It isn't an Exception, which PyTorch would log."""


def device_of(tensor: torch.Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device  # `device` goes through Python


def contents(tensor: torch.Tensor) -> bytes:
    """The elements of a real tensor, in order, even while fake tensors are being made."""
    with _disable_current_modes():
        flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).view(-1)
        return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def fake_mode_of(values: Sequence[Any]) -> FakeTensorMode:
    """That of the first fake tensor among these, or else a new one."""
    return next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None) or FakeTensorMode()


def run_on_dummies(
    op: Any, args: Sequence[Any], kwargs: Any, value: int = 0, largest: int | None = None, device: str | None = None
) -> Any:
    """Runs an operator on real tensors like the traced ones, filled with `value`, with no size above `largest`."""

    def real(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x.node.pytype(x.node.hint) if isinstance(x, SYMBOLIC) else x
        shape, strides = ([typical(size) for size in sizes] for sizes in (x.shape, x.stride()))
        full = functools.partial(torch.full, fill_value=value, dtype=x.dtype, device=device or device_of(x))
        if largest:
            return full([min(size, largest) for size in shape])
        reach = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        return full([reach]).as_strided(shape, strides)

    with _disable_current_modes(), no_python_dispatcher(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return op(*tree_map(real, args), **tree_map(real, kwargs))


without_autocast = torch._C._DisableAutocast


def refusal(op: Any, args: Any, kwargs: Any, largest: int | None = None) -> str | None:
    """The first line of eager's error for zeros like the traced tensors, with no size above `largest`."""
    try:
        with without_autocast():
            run_on_dummies(op, args, kwargs, 0, largest)
    except (RuntimeError, IndexError, TypeError, ValueError, OverflowError) as error:
        # Not the user's fault: the zeros caused it, or this device has no kernel, as for `out_dtype` on a CPU.
        is_excused = isinstance(error, torch.OutOfMemoryError | torch.linalg.LinAlgError)
        if not is_excused and not re.match("ZeroDivision|Could not run", str(error)):
            return str(error).partition("\n")[0]
    return None


def autograd_is_running() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def run_untraced(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator's fake result, with no node in the graph that is being traced."""
    with disable_proxy_modes_tracing():
        return op(*args, **kwargs)


@contextmanager
def _refusing_guards(shape_env: Any) -> Iterator[None]:
    """A guard that is added once a backward or an exported graph exists would never be checked."""

    def refuse(condition: object, value: object) -> None:
        raise NeedsGuard(str(condition))

    if shape_env is None:
        yield
        return
    shape_env._check_frozen = refuse  # called just before each new guard is kept
    try:
        yield
    finally:
        del shape_env._check_frozen


def trace(function: Callable[..., Any], examples: Sequence[Any], related: Sequence[Any]) -> torch.fx.GraphModule:
    """A functional graph of `function(*examples)`. `related` are other fake values of the same compile."""
    mode = fake_mode_of([*examples, *related])

    def own_copy(example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            return example
        return (example if isinstance(example, FakeTensor) else mode.from_tensor(example)).detach()

    def functional(*arguments: Any) -> Any:
        return torch.func.functionalize(function)(*arguments)

    with mode, torch.no_grad(), without_autocast(), enable_python_dispatcher():
        # The cache asks whether each result is empty, which is a guard on sizes that the function doesn't need.
        with _refusing_guards(mode.shape_env), disable_fake_tensor_cache(mode):
            traced = make_fx(function)(*map(own_copy, examples))
            if any(writes_arguments(node.target) for node in traced.graph.nodes):
                traced = make_fx(functional)(*map(own_copy, examples))
    traced.graph.eliminate_dead_code()
    return traced
