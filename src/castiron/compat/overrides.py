"""Finds the PyTorch operators that the user has overridden, through `torch.library` or by monkeypatching."""

import os
import re
import sys
from collections.abc import Iterator
from types import FunctionType

import torch

_PYTORCH = torch.__path__[0] + os.sep
_DEVICES = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
# Kernels under these keys run while a graph is traced.
_TRACED = re.compile(
    r"|CompositeImplicitAutograd|Auto(grad|cast)(CPU|CUDA)?|ADInplaceOrView|Functionalize|BackendSelect"
)


def _registered() -> Iterator[tuple[str, str]]:
    """Each operator, such as "aten::add.Tensor", with the dispatch key."""
    for entry in [entry for entry in torch.library._impls if entry.startswith("aten/") and entry[-5:] != "/Meta"]:
        _, name, key = entry.split("/")
        operator, key = f"aten::{name.removesuffix('.default')}", key.rpartition(".")[2]
        kernel = re.search(rf"^{key or 'CompositeImplicitAutograd'}\b.*", torch._C._dispatch_dump(operator), re.M)
        if not kernel or _PYTORCH not in kernel[0] or torch.library.__file__ in kernel[0]:  # where it was registered
            yield operator, key


def replaced_kernels() -> tuple[str, ...]:
    """The operators whose CPU or CUDA kernel the user has overridden, named as by `qualified_name`."""
    names = (operator for operator, key in _registered() if key in _DEVICES)
    return tuple(sorted({name if "." in name else f"{name}.default" for name in names}))


def replaced_in_traces() -> Iterator[str]:
    """The operators whose tracing runs the user's code, which may differ in the next process."""
    yield from (operator for operator, key in _registered() if _TRACED.fullmatch(key))
    for owner in (torch, torch.Tensor, torch.nn.functional):
        for name, value in list(vars(owner).items()):
            if type(value) is FunctionType and _is_foreign(value) and hasattr(torch.ops.aten, name.strip("_")):
                yield name


def _is_foreign(function: FunctionType) -> bool:
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return package != "torch" and package not in sys.stdlib_module_names
