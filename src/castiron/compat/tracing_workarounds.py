"""Workarounds for calls in Dynamo's or torch.export's graph that AOTAutograd would trace differently from eager."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch._decomp import decompositions
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._subclasses import fake_impls
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from castiron.compat.dtype_errors import ASSIGNING, with_eager_dtype_check
from castiron.compat.dynamo import all_calls, example_of, memory_of, name_of, pytorchs_name
from castiron.compat.interpolate import RESIZES
from castiron.compat.operators import writes_arguments
from castiron.compat.workarounds import Workaround

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout".split()
# Common in-place operators whose functional forms keep a dense tensor's layout.
_HARMLESS = "add_ iadd sub_ isub mul_ imul relu relu_ silu silu_ hardtanh hardtanh_ hardswish hardswish_".split()


class _KeepingStrides(TorchDispatchMode):
    """Functionalisation gives a mutated tensor the strides of the operator's result, unless the write is a `copy_`."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = [arg for arg in op._schema.arguments if arg.is_write]
        if len(written) != 1 or op is torch.ops.aten.copy_.default or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if isinstance(out := kwargs.get(written[0].name), torch.Tensor):
            return out.copy_(op(*args, **kwargs | {written[0].name: out.clone()}))
        if op._schema.name.endswith("_") and isinstance(args[0], torch.Tensor) and len(op._schema.returns) == 1:
            return args[0].copy_(op(args[0].clone(), *args[1:], **kwargs))
        return op(*args, **kwargs)


def _method(name: str) -> Callable[..., Any]:
    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    return method


def _keeping_strides(call: Callable[..., Any]) -> Callable[..., Any]:
    def in_place(*args: Any, **kwargs: Any) -> Any:
        with _KeepingStrides():
            return call(*args, **kwargs)

    in_place.__name__ = getattr(call, "__name__", in_place.__name__)
    return in_place


def _made_contiguous(call: Callable[..., Any]) -> Callable[..., Any]:
    def contiguous(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs).contiguous()

    return contiguous


def _with_fixed_window(call: Callable[..., Any]) -> Callable[..., Any]:
    """In 3-D, symbolic strides and padding give sizes that take sympy minutes. `int` specialises them."""

    def fixed(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(torch.SymInt, int, (args, kwargs))
        return call(*args, **kwargs)

    return fixed


def _one_by_one(call: Callable[..., Any]) -> Callable[..., Any]:
    def in_turn(written: list[torch.Tensor], *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        for n, tensor in enumerate(written):
            call([tensor], *(arg[n : n + 1] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
        return written

    return in_turn


def _members_interfere(node: Node) -> bool:
    """A functionalised foreach operator reads all its operands first. In eager, each member sees the earlier writes."""
    lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
    if not ((name := pytorchs_name(node)).startswith("_foreach_") and name.endswith("_") and lists):
        return False
    if any((x := example_of(arg)) is not None and x.ndim for arg in node.args):
        return False  # a tensor of scalars, one for each member
    written: set[StorageWeakRef | None] = set()
    for members in zip(*lists, strict=False):
        if not written.isdisjoint(filter(None, map(memory_of, members))):
            return True
        written.add(memory_of(members[0]))
    return False


def _may_lose_strides(node: Node) -> bool:
    first, result, out = example_of(next(iter(node.args), None)), example_of(node), example_of(node.kwargs.get("out"))
    if out is not None:
        operands = map(example_of, node.all_input_nodes)
        same_shape = result is not None and str(result.shape) == str(out.shape) and "0" not in map(str, out.shape)
        return same_shape and not all(x is None or is_contiguous(x) for x in operands)
    writes = node.target in ASSIGNING or node.target is operator.setitem or result is first
    if first is None or not (writes or (pytorchs_name(node) and writes_arguments(node.target))):
        return False
    return not is_contiguous(first) and not (name_of(node).partition(".")[0] in _HARMLESS and _is_dense(first))


def is_contiguous(x: torch.Tensor) -> bool:
    return _follows(x, range(x.ndim))


def _is_dense(x: torch.Tensor) -> bool:
    return x.ndim > 2 and _follows(x, [0, *range(2, x.ndim), 1])


def _follows(x: torch.Tensor, order: Any) -> bool:
    """Whether the tensor is dense with its dimensions in this order. This adds no guard."""
    known, step = torch.fx.experimental.symbolic_shapes.statically_known_true, 1
    for dim in reversed(order):
        if not known(x.shape[dim] == 1) and not known(x.stride(dim) == step):
            return False
        step = step * x.shape[dim]
    return True


def _drops_nothing(node: Node) -> bool:
    given: dict[str, Any] = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    is_off = given.get("training", given.get("train")) is False or given.get("p") == 0
    return pytorchs_name(node) in _DROPOUTS and bool(node.args) and is_off


def _is_returned(node: Node) -> bool:
    return memory_of(node) in map(memory_of, node.graph.output_node().all_input_nodes)


def _itself(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return x


def _bincount(input: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0) -> torch.Tensor:
    bins = input if input.is_floating_point() else input.long()
    counts = torch.bincount(bins, None, minlength)
    if weights is None:
        return counts
    weights = weights if weights.dtype is torch.float32 else weights.double()
    return weights.new_zeros(counts.shape).index_add(0, bins, weights.detach())


def _one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    result = F.one_hot(tensor, num_classes)
    known = ((tensor >= 0) & (tensor < result.shape[-1])).all()
    torch.ops.aten._assert_async.msg(known, "one_hot: a class is negative, or not below num_classes")
    return result


def _index_fill(input: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    if not (isinstance(value, torch.Tensor) and value.requires_grad):
        return input.index_fill(dim, index, value)
    named = torch.zeros_like(input, dtype=torch.bool).index_fill(dim, index, True)
    return input.masked_fill(named, value.to(input.device, input.dtype))


def _index_fill_in_place(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input.copy_(_index_fill(input, *args, **kwargs))


_REPLACEMENTS: dict[str, tuple[Workaround, Callable[..., Any]]] = {
    "bincount": (Workaround.BINCOUNT_DTYPE, _bincount),
    "index_fill": (Workaround.INDEX_FILL_GRADIENT, _index_fill),
    "index_fill_": (Workaround.INDEX_FILL_GRADIENT, _index_fill_in_place),
    "one_hot": (Workaround.ONE_HOT_RANGE, _one_hot),
}


def _fake_unique(traced: Any, mode: Any, op: Any, x: torch.Tensor, dim: int | None, *args: Any, **kwargs: Any) -> Any:
    """PyTorch misreads a negative `dim` here, and 2.11 gives the inverse and the counts the dtype of the input."""
    dim = dim and dim % max(x.ndim, 1)
    values, *numbers = traced(mode, op, x, dim, *args, **kwargs)
    if dim and values.fake_device.type == "cpu":  # where the kernel stacks the slices
        strides = list(values.new_empty(values.shape[dim], *values.shape[:dim], *values.shape[dim + 1 :]).stride())
        values = values.new_empty_strided(values.shape, [*strides[1 : dim + 1], strides[0], *strides[dim + 1 :]])
    return values, *(part.new_empty(part.shape, dtype=torch.int64) for part in numbers)


def _should_be_contiguous(node: Node) -> bool:
    """Eager's result is contiguous, where the traced one follows the input."""
    return pytorchs_name(node) == "one_hot" and (result := example_of(node)) is not None and not is_contiguous(result)


def _replacement(node: Node, in_a_body: bool) -> Callable[..., Any] | None:
    target: Any = node.target
    name = pytorchs_name(node)
    call = original = _method(target) if isinstance(target, str) else target
    if _drops_nothing(node) and Workaround.IDLE_DROPOUT.is_on:
        return None if in_a_body and _is_returned(node) else _itself  # a branch may not return an alias
    if name in _REPLACEMENTS and _REPLACEMENTS[name][0].is_on and "out" not in node.kwargs:
        call = _REPLACEMENTS[name][1]
    if _should_be_contiguous(node) and Workaround.ONE_HOT_STRIDES.is_on:
        call = _made_contiguous(call)
    elif name in ("conv3d", "conv_transpose3d") and Workaround.VARYING_WINDOWS.is_on:
        call = _with_fixed_window(call)
    elif _members_interfere(node) and Workaround.FOREACH_ORDER.is_on:
        call = _one_by_one(call)
    elif _may_lose_strides(node) and Workaround.STRIDES_AFTER_A_WRITE.is_on:
        call = _keeping_strides(call)
    if Workaround.HIDDEN_DTYPE_ERRORS.is_on:
        call = with_eager_dtype_check(node, call)
    return None if call is original else call


def _fresh_with_gaps(traced: Any, n: int, x: Any, meta: Any) -> Any:
    """AOTAutograd clones a mutated argument that requires a gradient. The clone must keep its strides, or `reshape`
    would return a view where eager copies.
    """
    fresh = traced(n, x, meta)
    if fresh is x or type(x) is not FunctionalTensor or fresh._is_view() or "0" in map(str, x.stride()):
        return fresh
    return fresh if str(fresh.stride()) == str(x.stride()) else x.new_empty_strided(x.shape, x.stride()).copy_(x)


@contextlib.contextmanager
def _override_decomposition(op: Any, definition: Callable[..., Any] | None) -> Iterator[None]:
    """Temporarily sets the decomposition that tracing applies before autograd sees the operator. None turns it off."""
    keys = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    kernels = {key: kernel for key, kernel in op.py_kernels.items() if key not in keys}
    kernels |= dict.fromkeys([keys[0], *op.py_kernels.keys() & keys], definition) if definition else {}
    with patch.dict(op.py_kernels, kernels, clear=True), patch.dict(op._dispatch_cache, clear=True):
        yield


@contextlib.contextmanager
def patched_operators() -> Iterator[None]:
    """Patches PyTorch's operators for any tracing, torch.export's included. Hold `tracing_lock`."""
    unique = functools.partial(_fake_unique, fake_impls._unique)
    fresh = functools.partial(_fresh_with_gaps, graph_capture_wrappers.maybe_to_fresh_input)
    patches: dict[Workaround, list[contextlib.AbstractContextManager[Any]]] = {
        Workaround.UNIQUE: [patch.object(fake_impls, "_unique", unique)],
        Workaround.CLOSED_GAPS: [patch.object(graph_capture_wrappers, "maybe_to_fresh_input", fresh)],
        # oneDNN's layer gives its backward a workspace only while autograd records, and crashes without one.
        Workaround.LSTM_WORKSPACE: [
            patch.object(decompositions, "select_one_layer_lstm_function", lambda *_: decompositions.one_layer_lstm)
        ],
        Workaround.LABEL_PADDING: [
            _override_decomposition(torch.ops.aten.multilabel_margin_loss_forward.default, None)
        ],
        Workaround.RESIZING: [_override_decomposition(op, definition) for op, definition in RESIZES.items()],
    }
    with contextlib.ExitStack() as stack:
        for each in (each for workaround, group in patches.items() if workaround.is_on for each in group):
            stack.enter_context(each)
        yield


def _retarget(calls: dict[Node, tuple[str, Any]]) -> None:
    for node, (op, target) in calls.items():
        node.op, node.target = op, target
    for module in filter(None, {node.graph.owning_module for node in calls}):
        module.recompile()


@contextlib.contextmanager
def tracing_workarounds(gm: GraphModule) -> Iterator[None]:
    """Temporarily replaces each affected call, in nested bodies too, by one that traces as eager runs."""
    stand_ins = {x: _replacement(x, x.graph is not gm.graph) for x in all_calls(gm) if x.op != "call_module"}
    changed = {node: ("call_function", stand_in) for node, stand_in in stand_ins.items() if stand_in}
    originals = {node: (node.op, node.target) for node in changed}
    try:
        _retarget(changed)
        with patched_operators():
            yield
    finally:
        _retarget(originals)
