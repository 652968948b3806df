"""What it costs castiron to recompute a node of an ATen graph, in bytes of memory traffic."""

import math
import operator
import re

import torch
from torch.fx import Node

from castiron.compat.operators import schema_argument
from castiron.compat.symbolic import SYMBOLIC, typical
from castiron.frontend.lower import can_lower
from castiron.frontend.lowerings.custom import has_lowering


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Besides the operators that PyTorch tags as pointwise, these move or make elements at almost no cost.
_MOVES = _names(
    "_to_copy convert_element_type clone copy cat stack constant_pad_nd flip roll repeat tril triu masked_fill fill "
    "embedding index _unsafe_index index_select gather slice_scatter select_scatter slice_backward select_backward "
    "arange iota full full_like zeros zeros_like ones ones_like empty empty_like empty_strided scalar_tensor "
    "new_zeros new_ones new_full new_empty new_empty_strided lift_fresh_copy glu hardswish leaky_relu"
)
_COSTLY = _names(
    "exp exp2 expm1 log log2 log10 log1p tanh erf erfc sin cos tan sigmoid silu gelu elu mish softplus atan2 lgamma glu"
)
# Row-wise operators. The output has the input's size, and each row is read from memory once.
_OVER_ROWS = _names("_softmax _safe_softmax _log_softmax native_layer_norm _fused_rms_norm native_group_norm")
# Matmul, convolution and attention read their operands from memory, so nothing fuses in front of them.
_HEAVY = re.compile(r"mm(_v2)?$|mv$|matmul|^linear|convolution|attention")


def _name(node: Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def producer(node: Node) -> Node:
    """The call that gave a node its value, looking through the unpacking of tuples."""
    while node.target is operator.getitem and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def elements(node: Node) -> int:
    value = node.meta.get("val")
    value = value[0] if isinstance(value, tuple | list) and value else value
    return math.prod(map(typical, value.shape)) if isinstance(value, torch.Tensor) and not value.is_nested else 0


def size_in_bytes(node: Node) -> int:
    value = node.meta.get("val")
    return elements(node) * value.element_size() if isinstance(value, torch.Tensor) else 0


def is_view(node: Node) -> bool:
    """as_strided doesn't count as a view: it can read memory that a saved copy of its operand lacks."""
    call = producer(node)
    return _name(call) != "as_strided" and (getattr(call.target, "is_view", False) or _name(call) == "_unsafe_view")


def is_matmul(node: Node) -> bool:
    return _name(node) in ("mm", "addmm")


def matmul_operations(node: Node) -> int:
    return 2 * elements(node) * typical(node.all_input_nodes[-1].meta["val"].shape[0]) if is_matmul(node) else 0


def is_exact(node: Node) -> bool:
    """Whether every kernel gives this node the same bits, given the same operand."""
    return is_view(node) or _name(node) in ("_to_copy", "convert_element_type", "clone", "abs", "neg")


def compares_floats(node: Node) -> bool:
    operands = [source.meta.get("val") for source in node.all_input_nodes] if _name(node) in ("eq", "ne") else []
    return sum(isinstance(value, torch.Tensor) and value.is_floating_point() for value in operands) == 2


def is_size_arithmetic(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int)) and not node.meta.get("unbacked_bindings")


def readers(node: Node) -> list[Node]:
    """The nodes that read the elements of a value, directly or through views."""
    found, pending = [], list(node.users)
    while pending:
        user = pending.pop()
        if is_view(user):
            pending.extend(user.users)
        elif not is_size_arithmetic(user):
            found.append(user)
    return found


def is_random(node: Node) -> bool:
    """Whether a node may draw from PyTorch's generator, so that running it again gives other values."""
    if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
        return schema_argument(node, "dropout_p") != 0
    attributes = [source for source in node.all_input_nodes if source.op == "get_attr"]
    bodies = [operator.attrgetter(str(source.target))(node.graph.owning_module) for source in attributes]
    return any(any(map(is_random, body.graph.nodes)) for body in bodies if isinstance(body, torch.fx.GraphModule))


def fuses(node: Node) -> bool:
    """Whether a node can share a kernel with the nodes that it reads."""
    if node.op != "call_function":
        return False
    if node.target is operator.getitem or is_view(node) or is_size_arithmetic(node):
        return True
    return bool(_name(node)) and not _HEAVY.search(_name(node)) and (can_lower(node) or has_lowering(node.target))


def recompute_cost(node: Node) -> int | None:
    """The arithmetic cost of a node that `fuses`, or None if it is never worth recomputing."""
    call, name = producer(node), _name(node)
    if is_view(node) or is_size_arithmetic(node):
        return 0
    if node is not call:
        return None if _name(call) in _OVER_ROWS and node.args[1] != 0 else 0  # statistics are small, so save them
    if name in _OVER_ROWS:
        return elements(node) // 2
    if name in _MOVES or torch.Tag.pointwise in getattr(node.target, "tags", ()):
        return 1 + elements(node) // (4 if name in _COSTLY else 32)
    return None
