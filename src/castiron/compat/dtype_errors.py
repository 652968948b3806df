"""Calls whose dtypes eager rejects, but which tracing decomposes or functionalises before anything checks them.

Each is run on eager's kernel first. An error fails an export, or sends the graph to eager, which raises it again.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Node

from castiron.compat.dynamo import example_of, pytorchs_name, tensors_in
from castiron.compat.tracing import refusal, run_on_dummies

Call = Callable[..., Any]
# Each in-place Python operator, such as `*=`, and its out-of-place form.
ASSIGNING = {
    getattr(operator, f"i{name}"): getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow and or xor".split()
}


def _without_the_write(node: Node, call: Call) -> Call | None:
    if not (name := pytorchs_name(node)):
        return ASSIGNING.get(node.target)
    if node.kwargs.get("out") is not None:
        every_overload = getattr(node.target, "overloadpacket", call)
        return lambda *args, out, **kwargs: every_overload(*args, **kwargs)
    return getattr(torch.ops.aten, name[:-1], None) if name.endswith("_") and not name.endswith("__") else None


def _is_decomposed(name: str, dtypes: list[torch.dtype]) -> bool:
    if name in ("multi_margin_loss", "multilabel_margin_loss"):
        return dtypes[:2] != [torch.float32, torch.int64]
    is_for_floats = name in ("hardshrink", "max_pool1d") or "dropout" in name
    return is_for_floats and not all(dtype.is_floating_point for dtype in dtypes[:1])


def _casts(functional: Call, args: Any, kwargs: Any) -> bool:
    """Whether the result has another dtype than what it is written to."""
    with suppress(Exception):  # not every operator runs without data
        made, written = run_on_dummies(functional, args, kwargs, device="meta"), kwargs.get("out", args[:1])
        return [x.dtype for x in tensors_in(made)] != [x.dtype for x in tensors_in(written)]
    return False


def with_eager_dtype_check(node: Node, call: Call) -> Call:
    """Wraps `call`, which computes the node, so that it first raises eager's dtype error if there is one."""
    examples = [x for x in map(example_of, node.all_input_nodes) if x is not None]
    if any(x.is_cuda for x in examples) and not torch.cuda.is_available():
        return call
    dtypes = [x.dtype for x in examples]
    is_plain = len(set(dtypes)) == 1 and dtypes[0].is_floating_point and complex not in map(type, node.args)
    functional = None if is_plain and "out" not in node.kwargs else _without_the_write(node, call)
    if not (functional or _is_decomposed(pytorchs_name(node), dtypes)):
        return call

    def tried(*args: Any, **kwargs: Any) -> Any:
        if (not functional or _casts(functional, args, kwargs)) and (error := refusal(call, args, kwargs)):
            raise RuntimeError(error)
        return call(*args, **kwargs)

    return tried
