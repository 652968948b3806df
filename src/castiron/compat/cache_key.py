"""The cache key of a Dynamo graph: text that covers its operations, its inputs and the settings that tracing reads.

The key holds no variable names, paths or addresses. Anything that it can't describe reliably raises `Uncacheable`.
"""

import operator
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node

from castiron.compat.dynamo import all_calls
from castiron.compat.overrides import replaced_in_traces

# What these modules' functions do depends only on PyTorch's version. That isn't so of a custom operator.
_FIXED_MODULES = frozenset(
    "_operator operator math builtins torch torch._C torch._C._nn torch._C._special torch._C._linalg torch._C._fft "
    "torch._C._functorch torch.functional torch.nn.functional torch.amp.autocast_mode torch.autograd.grad_mode "
    "torch._functorch.predispatch".split()
)
_FIXED_HIGHER_ORDER = ("cond", "while_loop", "tag_activation_checkpoint", "autograd_function_apply", "flex_attention")
_LITERALS = (type(None), type(...), bool, int, float, complex, str)
_TORCH_LITERALS = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_SYMBOL = re.compile(r"\b[su]\d+\b")


class Uncacheable(Exception):
    """The message says what prevents caching."""


def _target(function: Any) -> str:
    if isinstance(function, OpOverload | OpOverloadPacket):
        if str(function).startswith(("aten.", "prims.", "castiron.", "_c10d_functional.")):
            return str(function)
    elif isinstance(function, HigherOrderOperator):
        if function.name() in _FIXED_HIGHER_ORDER:
            return function.name()
    elif (module := getattr(function, "__module__", None)) in _FIXED_MODULES:
        name = getattr(function, "__name__", "")
        homes = sys.modules.get(module), torch._C._VariableFunctions
        if any(getattr(home, name, None) is function for home in homes):
            return f"{module}.{name}"
    raise Uncacheable(f"it calls {getattr(function, '__name__', function)}")


def has_only_builtin_derivatives(gm: GraphModule) -> bool:
    """Whether the backward surely runs no code of the user's."""
    try:
        targets = [_target(node.target) for node in all_calls(gm) if node.op != "call_method"]
    except Uncacheable:
        return False
    return "autograd_function_apply" not in targets


def _argument(value: Any, numbers: dict[Node, int]) -> str:
    if isinstance(value, Node):
        return f"%{numbers[value]}"
    if type(value) in _LITERALS or isinstance(value, _TORCH_LITERALS):
        return repr(value)
    if isinstance(value, slice):
        return "slice" + _argument((value.start, value.stop, value.step), numbers)
    if isinstance(value, dict):
        return "dict" + _argument(list(value.items()), numbers)
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({','.join(_argument(item, numbers) for item in value)})"
    raise Uncacheable(f"it holds a {type(value).__name__}")


def operations(gm: GraphModule) -> str:
    if "_checkpoint_context_fn" in gm.meta or hasattr(gm, "saved_tensors_hooks_pack_0"):
        raise Uncacheable("a function of the user's decides what it saves")
    numbers = {node: n for n, node in enumerate(gm.graph.nodes)}
    lines = []
    for node in numbers:
        if isinstance(node.meta.get("example_value"), torch.SymFloat):
            raise Uncacheable("it computes with a Python float that varies")
        if node.op == "get_attr" and isinstance(body := operator.attrgetter(node.target)(gm), GraphModule):
            lines.append(f"{{{operations(body)}}}")
        elif node.op in ("get_attr", "call_module"):
            raise Uncacheable("it holds a tensor or a module")
        else:
            target = _target(node.target) if node.op == "call_function" else node.target * (node.op == "call_method")
            lines.append(f"{node.op} {target} {_argument((node.args, node.kwargs), numbers)}")
    return "\n".join(lines)


def inputs(gm: GraphModule, example_inputs: Sequence[Any], with_hints: bool) -> str:
    lines = []
    for node, real in zip(gm.graph.find_nodes(op="placeholder"), example_inputs, strict=True):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt):
            bounds = value.node.shape_env.bound_sympy(value.node.expr)
            lines.append(f"{value} in {bounds} {value.node.hint if with_hints else ''}")
        elif (
            type(real) in _PLAIN and type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested
        ):
            form = tuple(value.shape), value.stride(), value.storage_offset(), value.dtype, value.fake_device
            flags = value.requires_grad, value.is_leaf, value.is_conj(), value.is_neg(), real.is_inference()
            static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
            lines.append(f"{type(real).__name__} {form} {flags} {value._base is None} {static}")
        else:
            raise Uncacheable(f"it takes a {type(real).__name__}")
    renamed: dict[str, str] = {}  # Dynamo names a symbol after the variable that it came from
    return _SYMBOL.sub(lambda found: renamed.setdefault(found[0], f"{found[0][0]}{len(renamed)}"), "\n".join(lines))


def state() -> dict[str, object]:
    """PyTorch's settings that tracing reads."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        raise Uncacheable("it runs inside a torch.func transform")
    if replaced := next(replaced_in_traces(), None):
        raise Uncacheable(f"the program has replaced PyTorch's {replaced}")
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.math_sdp_enabled, cuda.cudnn_sdp_enabled
    dynamo, einsum = torch._dynamo.config, torch.backends.opt_einsum
    return {
        "torch": (torch.__version__, torch.version.git_version),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "autocast": [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")],
        "autocast cache": torch.is_autocast_cache_enabled(),
        "default dtype": torch.get_default_dtype(),
        "attention": (
            [enabled() for enabled in attention],
            torch._C._get_sdp_priority_order(),
            cuda.fp16_bf16_reduction_math_sdp_allowed(),
        ),
        "libraries": (
            torch.backends.cudnn.enabled,
            torch.backends.mkldnn.enabled,
            torch.backends.mha.get_fastpath_enabled(),
        ),
        "einsum": (einsum.enabled, einsum.strategy) if einsum.is_available() else None,
        "CPU kernels": torch.backends.cpu.get_cpu_capability(),
        "empty tensors": torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        "dynamo": (dynamo.capture_scalar_outputs, dynamo.capture_dynamic_output_shape_ops),
        "functorch": _settings(torch._functorch.config),
        "symbolic sizes": _settings(torch.fx.experimental._config),
    }


def _settings(config: Any) -> list[tuple[str, object]]:
    return sorted((name, value) for name, value in config.get_config_copy().items() if isinstance(value, _LITERALS))
