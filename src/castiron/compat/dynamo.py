"""Dynamo's settings and guards, and queries on its graphs."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch._dynamo
from torch._dynamo.aot_compile_types import SerializableCallable as SerializableCallable
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource, LocalSource, TensorProperty, TensorPropertySource
from torch._guards import Guard, TracingContext
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from castiron.compat.symbolic import expression
from castiron.compat.workarounds import Workaround


def unlimited_recompiles() -> AbstractContextManager[None]:
    return torch._dynamo.config.patch(recompile_limit=sys.maxsize, accumulated_recompile_limit=sys.maxsize)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def compiling_ahead_of_time() -> bool:
    """Whether the backend was called by `aot_compile`, which wants a `SerializableCallable`."""
    return bool(torch._functorch.config.bypass_autograd_cache_key)


def example_of(node: Any) -> torch.Tensor | None:
    """The fake tensor of a node in Dynamo's graph or torch.export's, if it is a plain one."""
    value = node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else None
    return value if isinstance(value, torch._subclasses.FakeTensor) and value.layout is torch.strided else None


def memory_of(node: Any) -> StorageWeakRef | None:
    return None if (x := example_of(node)) is None else StorageWeakRef(x.untyped_storage())


def uses_mkldnn_layout(gm: GraphModule, example_inputs: Sequence[Any]) -> bool:
    """Such a tensor is traced as a strided one, with strides that mean nothing."""
    takes = any(isinstance(x, torch.Tensor) and x.is_mkldnn for x in example_inputs)
    makes = any(name_of(node).startswith(("to_mkldnn", "mkldnn_reorder")) for node in all_calls(gm))
    return (takes or makes) and Workaround.ONEDNN_LAYOUT.is_on


def makes_quantized_tensors(gm: GraphModule) -> bool:
    """Such a tensor is traced as one of floats."""
    makers = ("quantize_per_", "_make_per_", "_empty_affine_quantized", "_empty_per_channel", "empty_quantized")
    own = (node for node in all_calls(gm) if "quantized_decomposed" not in str(node.target))  # those give integers
    return any(name_of(node).startswith(makers) for node in own) and Workaround.QUANTIZED_AS_FLOAT.is_on


def all_calls(gm: GraphModule) -> list[Node]:
    """Every call node, including those in the bodies of higher-order operators."""
    graphs = (module.graph for module in gm.modules() if isinstance(module, GraphModule))
    return [node for graph in graphs for node in graph.nodes if node.op.startswith("call")]


def name_of(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def pytorchs_name(node: Node) -> str:
    """One name for an operator's method, function and ATen overloads. Empty if it isn't PyTorch's own."""
    module = "torch" if isinstance(node.target, str) else getattr(node.target, "__module__", None) or ""
    is_own = module == "torch._ops.aten" or (module.partition(".")[0] == "torch" and "._ops." not in module)
    return name_of(node).partition(".")[0] if is_own else ""


def guard_offsets(gm: GraphModule) -> None:
    """Guards the storage offsets of arguments that `as_strided` reads. It depends on them, and Dynamo doesn't guard
    them.
    """
    if not Workaround.UNGUARDED_OFFSET.is_on:
        return
    strided = (node for node in all_calls(gm) if name_of(node).startswith("as_strided"))
    seen = {memory_of(source) for node in strided for source in node.all_input_nodes}
    for node in gm.graph.find_nodes(op="placeholder") if seen and TracingContext.try_get() else ():
        x, source = example_of(node), getattr(node, "_dynamo_source", None)
        if x is not None and source and isinstance(x.storage_offset(), int) and memory_of(node) in seen:
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


def guard_setting(read: Callable[[], object]) -> None:
    """Adds a guard, so that Dynamo recompiles when a setting that it doesn't track has changed."""
    value = read()

    def add(builder: Any, guard: Any) -> None:
        words = [f"{read.__name__}() == {value!r}"]
        builder.guard_manager.root.add_lambda_guard(lambda _: read() == value, words, guard.user_stack)

    if TracingContext.try_get() and not compiling_ahead_of_time():  # such a guard can't be saved
        install_guard(Guard(GlobalStateSource(), add))


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents of forward-mode AD. Dynamo will guard the answer."""
    if TracingContext.try_get() and Workaround.UNGUARDED_FORWARD_MODE.is_on:
        install_guard(Guard(GlobalStateSource(), GuardBuilder.DUAL_LEVEL))
    return torch.autograd.forward_ad._current_level >= 0


def _sizes(example_inputs: Sequence[Any]) -> list[torch.SymInt]:
    return [value for value in example_inputs if isinstance(value, torch.SymInt) and value.node.hint is not None]


def assumptions(example_inputs: Sequence[Any]) -> str | None:
    """The guards so far on the inputs' symbolic sizes, as a Python expression."""
    if not (sizes := _sizes(example_inputs)):
        return None
    env = sizes[0].node.shape_env
    # Not `get_pruned_guards`, which drops a guard once one of its symbols is fixed or found to equal another.
    symbols = set(map(expression, sizes))
    guards = [guard for guard in env.guards if env.replace(guard.expr).free_symbols <= symbols]
    # Nor `produce_guards_expression`, which leaves out the brackets, so that one `or` cancels the guards around it.
    sources = [LocalSource(f"t{n}") for n in range(len(sizes))]
    return " and ".join(f"({text})" for text in env.produce_guards(sizes, sources, guards=guards))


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
