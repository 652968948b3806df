"""What the reproducers share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.testing import assert_close

from castiron.compat.dynamo import tensors_in
from castiron.compat.workarounds import Workaround
from castiron.jit.calling import Watcher
from castiron.jit.compile import compile_captured
from castiron.options import Options

REPRODUCERS: dict[Workaround, Callable[[], None]] = {}  # written only while the reproducers are imported
Arguments = Callable[[torch.Tensor], Sequence[Any]]


def reproduces(workaround: Workaround) -> Callable[[Callable[[], None]], None]:
    return partial(REPRODUCERS.__setitem__, workaround)


def require(condition: object) -> None:
    if not condition:
        raise AssertionError("the result is not eager's")


@contextmanager
def raising(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds:
        return
    raise AssertionError("there was no error")


def compiled(fn: Callable[..., Any], dynamic: bool = False, watch: Watcher | None = None, **options: Any) -> Any:
    torch.compiler.reset()
    backend = partial(compile_captured, options=Options(**options), watch=watch)
    return torch.compile(fn, backend=backend, dynamic=dynamic)


def _observed(fn: Callable[..., Any], arguments: Arguments, dtype: torch.dtype, gradient: bool) -> object:
    torch.manual_seed(0)
    leaf = torch.randn(6, 8, dtype=dtype, requires_grad=gradient)
    results = tensors_in(fn(*arguments(memory := leaf * 1)))
    roots = [x for x in results if x.requires_grad]
    gradients = torch.autograd.grad(roots, leaf, [x.detach() for x in roots]) if roots else ()
    strides = [[step for size, step in zip(x.shape, x.stride(), strict=True) if size > 1] for x in results]
    return results, strides, [x.requires_grad for x in results], memory, gradients


def agrees(
    fn: Callable[..., Any],
    arguments: Arguments = lambda memory: [memory],
    dtype: torch.dtype = torch.float32,
    gradient: bool = False,
    dynamic: bool = False,
) -> None:
    """Compares outputs, strides, mutations and gradients with eager's, for arguments made from one 6 x 8 matrix."""
    got, want = (_observed(each, arguments, dtype, gradient) for each in (compiled(fn, dynamic), fn))
    assert_close(got, want, rtol=1e-4, atol=1e-4, equal_nan=True)
