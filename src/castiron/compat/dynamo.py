"""Dynamo's settings, and the trees of values that it handles."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable
from torch.utils._pytree import tree_leaves


def unlimited_recompiles() -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def tracing_alone() -> AbstractContextManager[Any]:
    """Dynamo's own lock. Tracing with FX uses global state, so a backward that is lowered late holds this too."""
    lock: AbstractContextManager[Any] = torch._dynamo.convert_frame.compile_lock
    return lock


def compiling_ahead_of_time() -> bool:
    """Whether the backend was called by `aot_compile`, which wants a `SerializableCallable`."""
    return bool(torch._functorch.config.bypass_autograd_cache_key)


def _sizes(example_inputs: Sequence[Any]) -> list[torch.SymInt]:
    return [value for value in example_inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]


def assumptions(example_inputs: Sequence[Any]) -> str | None:
    """What tracing has assumed so far about the symbolic sizes among the inputs, as Python."""
    if not (sizes := _sizes(example_inputs)):
        return None
    env = sizes[0].node.shape_env
    text: str | None = env.produce_guards_expression(placeholders=sizes, guards=env.get_pruned_guards(sizes))
    return text


def assume(text: str | None, example_inputs: Sequence[Any]) -> bool:
    """Whether `assumptions` hold for these inputs. If so, Dynamo will guard them."""
    if not text:
        return True
    sizes = _sizes(example_inputs)
    env = sizes[0].node.shape_env
    return all(env.evaluate_guards_expression(text, values) for values in ([s.node.hint for s in sizes], sizes))


def uncompiled(fn: Any) -> Any:
    """The function or module that was given to torch.compile, if this is what it gave back."""
    if isinstance(fn, torch._dynamo.OptimizedModule):
        return fn._orig_mod
    return fn if getattr(fn, "_torchdynamo_disable", False) else torch._dynamo.eval_frame.innermost_fn(fn)
