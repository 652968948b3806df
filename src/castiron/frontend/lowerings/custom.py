"""Users' operators and Triton kernels, and the lowerings that users give their operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.node import map_arg

from castiron.compat.mutation import (
    LAUNCH_TRITON_KERNEL,
    Written,
    can_unpack,
    overloads_of,
    positional_arguments,
    unpack_functional,
)
from castiron.compat.operators import find_operator, qualified_name
from castiron.compat.tracing import NeedsGuard, fake_mode_of
from castiron.errors import CastironError
from castiron.frontend.context import Context
from castiron.frontend.fallback import Kind, call_eager, is_pytorchs
from castiron.frontend.mutation import MutatingContext, WriteTarget
from castiron.frontend.registry import lowers
from castiron.frontend.values import flatten, map_leaves
from castiron.ir.dtype import DType

_REGISTERED: dict[Any, Callable[..., Any]] = {}  # it belongs with PyTorch's own table of operators, which is global


def register_lowering(operator: Any, function: Callable[..., Any] | None = None) -> Any:
    """Define a custom operator in PyTorch operators, so that castiron fuses it. Works as a decorator too.

    `operator` is what `torch.library.custom_op` returned, something under `torch.ops`, or a name such as "lib::op".
    `function` takes its arguments, writes to those that it writes to, and returns what it returns. For arguments that
    it doesn't handle it may return NotImplemented, and the operator itself is called.
    """
    try:
        overloads = overloads_of(find_operator(operator) if isinstance(operator, str) else operator)
    except AttributeError:
        raise ValueError(f"There is no operator {operator!r}. Define it before its lowering.") from None
    if not overloads:
        raise TypeError(f"register_lowering takes a custom operator or its name, not {operator!r}.")
    if is_pytorchs(overloads[0]):
        raise ValueError(f"{operator} is PyTorch's own. Only a custom operator can be given a lowering.")

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise TypeError(f"The lowering of {operator} must be a function, not {function!r}.")
        _REGISTERED.update(dict.fromkeys(overloads, function))
        return function

    return register if function is None else register(function)


def has_lowering(op: Any) -> bool:
    return op in _REGISTERED


def _form(results: Any) -> list[str]:
    return [
        f"{x.dtype}{list(x.shape)} on {x.device}" if isinstance(x, torch.Tensor) else str(x) for x in flatten(results)
    ]


def _expand(ctx: Context, op: Any, function: Callable[..., Any]) -> Any:
    """Lower `function`, which wraps the user's lowering of `op`, once it is seen to give what the operator gives."""

    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            results = function(*args, **kwargs)
        except (NeedsGuard, RecursionError):
            raise
        except Exception as error:
            raise CastironError(f"The lowering of {op} failed for {ctx.builder.origin}: {error}") from error
        if results is not NotImplemented and _form(results) != _form(ctx.fake):
            raise CastironError(f"The lowering of {op} gives {_form(results)}, but the operator {_form(ctx.fake)}.")
        return results

    if ctx.finds_sizes:
        return NotImplemented
    try:
        return ctx.decompose(checked)
    except NotImplementedError:
        return NotImplemented
    except RecursionError:
        raise CastironError(f"The lowering of {op} calls {op}. To use the operator, return NotImplemented.") from None


@lowers("*", raw=True)
def registered(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    return _expand(ctx, ctx.op, _REGISTERED[ctx.op]) if ctx.op in _REGISTERED else NotImplemented


def _bases(tree: Any) -> list[Any]:
    return [base for base in flatten(tree) if base is not None]


def _filled(tree: Any, bases: Sequence[Any]) -> Any:
    rest = iter(bases)
    return map_leaves(lambda base: None if base is None else next(rest), tree)


def _on_copies(op: Any, /, **kwargs: Any) -> Any:
    """The user's lowering of an operator that writes, as a function that doesn't."""
    arguments, tree = unpack_functional(op, kwargs)
    copies = [torch.ops.aten.copy(base, base) for base in _bases(tree)]  # unlike clone, this keeps any strides
    arguments = map_leaves(lambda x: x.of(copies) if isinstance(x, Written) else x, arguments)
    positional = positional_arguments(op, arguments)
    results = _REGISTERED[op](*positional, **arguments)
    if results is NotImplemented:
        return results
    return *(results if isinstance(results, tuple) else [results]), *_filled(tree, copies)


def _target(ctx: Context, written: Written, fakes: list[torch.Tensor]) -> WriteTarget:
    if written.view is None:
        return WriteTarget(written.base)
    base = fakes[written.base]
    with fake_mode_of(fakes):
        view = written.of(fakes)
    numbers = view.storage_offset() - base.storage_offset(), *view.shape, *view.stride()
    return WriteTarget(written.base, tuple(map(ctx.sizes.index, numbers)))


@lowers("higher_order::auto_functionalized higher_order::auto_functionalized_v2", raw=True)
def mutating(ctx: Context, op: Any, /, **kwargs: Any) -> Any:
    if not can_unpack(op):
        return NotImplemented
    if op in _REGISTERED and (result := _expand(ctx, op, _on_copies)) is not NotImplemented:
        return result
    arguments, tree = unpack_functional(op, kwargs)
    bases = _bases(tree)
    examples, fakes = unpack_functional(op, map_arg(ctx.node.kwargs, lambda node: node.meta["val"]))
    if any(base.eager.foreign or base.eager.fake.is_neg() for base in bases):
        return NotImplemented
    writer = MutatingContext(ctx, op, ctx.fake[: len(ctx.fake) - len(tree)], bases)
    targets = (_target(ctx, leaf, _bases(fakes)) for leaf in flatten(examples) if isinstance(leaf, Written))
    arguments = map_leaves(lambda x: writer.argument(next(targets)) if isinstance(x, Written) else x, arguments)
    results, written = writer.run((), arguments, "fallback" if is_pytorchs(op) else "custom")
    return [*results, *_filled(tree, written)]


@lowers("higher_order::triton_kernel_wrapper_functional", raw=True)
def triton_kernel(ctx: Context, /, *, kwargs: dict[str, Any], tensors_to_clone: Sequence[str], **launch: Any) -> Any:
    names = [name for name in kwargs if name in tensors_to_clone]
    if any(kwargs[name].eager.foreign for name in names):
        return call_eager(ctx, ctx.args, ctx.kwargs, "custom")
    writer = MutatingContext(ctx, LAUNCH_TRITON_KERNEL, None, [kwargs[name] for name in names])
    arguments = dict(kwargs) | {name: writer.argument(WriteTarget(n)) for n, name in enumerate(names)}
    _, written = writer.run((), {**launch, "kwargs": arguments}, "custom")
    return dict(zip(names, written, strict=True))


@lowers("higher_order::with_effects", raw=True)
def with_effects(ctx: Context, _token: object, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Such calls keep their order anyway. Nothing may read the token that orders them: at run time it is None."""
    # In a dictionary, the results aren't matched with the node's users, whose numbers count the token.
    inner = Context(ctx.lowerer, ctx.node, qualified_name(op), {"results": ctx.fake[1:]}, args, kwargs)
    inner.op = op
    kind: Kind = "fallback" if inner.name.startswith("aten::") and "print" not in inner.name else "custom"
    results = call_eager(inner, args, kwargs, kind, pure=False)["results"]
    ctx.builder.device = "cpu"
    return [ctx.empty((0,), DType.F32), *results]
