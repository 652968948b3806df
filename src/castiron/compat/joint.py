"""AOTAutograd's joint forward and backward graph: its node tags, and how to split it in two."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, InputMutationAOTOutput
from torch.fx import GraphModule, Node
from torch.fx.experimental._backward_state import BackwardState
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import CheckpointPolicy

from castiron.compat.symbolic import SYMBOLIC


def surely_positive(size: Any) -> bool:
    return bool(statically_known_true(size > 0))


def surely_equal(a: Any, b: Any) -> bool:
    return bool(statically_known_true(a == b))


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two fake tensors of one shape surely have the same dtype, and the same strides where they matter."""
    dims = zip(a.shape, a.stride(), b.stride(), strict=True)
    return a.dtype == b.dtype and all(
        statically_known_true(n <= 1) or statically_known_true(x == y) for n, x, y in dims
    )


def is_contiguous(value: Any) -> bool:
    """Whether it is a tensor that surely is. Asking a fake tensor itself may add a guard."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    dims = enumerate(zip(value.shape, value.stride(), strict=True))
    return all(statically_known_true((n <= 1) | (step == math.prod(value.shape[dim + 1 :]))) for dim, (n, step) in dims)


def is_tangent(node: Node) -> bool:
    return bool(partitioners._is_tangent(node))


def traced_in_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def pin(node: Node, backward: bool) -> None:
    """Pins a node with a side effect to one graph. Otherwise the other would run it too, if it had the operands."""
    node.meta["partitioner_tag"] = "must_be_in_backward" if backward else "must_be_in_forward"


def release_from_backward(node: Node) -> None:
    """Lets a node that was traced in the backward run in either graph."""
    node.meta["partitioner_tag"] = "is_forward"


def checkpointed(node: Node) -> bool:
    """Whether the user asked for this to be recomputed."""
    return node.meta.get("recompute") in (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def recompute(node: Node) -> None:
    """Has the backward compute a node again, as a checkpoint would."""
    if not checkpointed(node):
        node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        node.meta.pop("ac_graph_id", None)


def must_save(node: Node) -> bool:
    """Whether a checkpoint policy keeps this, or it passes from one checkpointed region to a later one."""
    region = node.meta.get("ac_graph_id")
    if checkpointed(node) and region is not None:
        return any(checkpointed(user) and user.meta.get("ac_graph_id", region) > region for user in node.users)
    return node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE


def storage_of(node: Node) -> StorageWeakRef | None:
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return StorageWeakRef(value.untyped_storage())
    return None


def _whole(described: Any) -> Any:
    return _whole(described.base) if hasattr(described, "attr") else described  # a tensor subclass has parts


def differentiated(joint: GraphModule) -> list[Node]:
    """The inputs that get gradients."""
    described = map(_whole, joint.graph.output_node().meta.get("desc", ()))
    wanted = {_whole(output.grad_of) for output in described if isinstance(output, GradAOTOutput)}
    return [node for node in joint.graph.find_nodes(op="placeholder") if _whole(node.meta.get("desc")) in wanted]


def changed_by_forward(joint: GraphModule) -> list[Node]:
    """The inputs that are overwritten before backward runs, in the graph or by AOTAutograd after it."""
    described = map(_whole, joint.graph.output_node().meta.get("desc", ()))
    afterwards = [_whole(output.mutated_input) for output in described if isinstance(output, InputMutationAOTOutput)]
    copies = joint.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    inside = {copy.args[0] for copy in copies if not traced_in_backward(copy)}
    inputs = joint.graph.find_nodes(op="placeholder")
    return [node for node in inputs if node in inside or _whole(node.meta.get("desc")) in afterwards]


def split(joint: GraphModule, saved: Sequence[Node], outputs: int) -> tuple[GraphModule, GraphModule]:
    """The forward, which also returns `saved`, and the backward, which starts from them."""
    sizes = [node for node in saved if isinstance(node.meta.get("val"), SYMBOLIC)]
    tensors = [node for node in saved if isinstance(node.meta.get("val"), torch.Tensor | BackwardState)]
    objects = [node for node in saved if not isinstance(node.meta.get("val"), (*SYMBOLIC, torch.Tensor, BackwardState))]
    more = {"saved_opaque_nodes": objects} if objects else {}
    halves: tuple[GraphModule, GraphModule] = partitioners._extract_fwd_bwd_modules(
        joint, tensors, saved_sym_nodes=sizes, num_fwd_outputs=outputs, **more
    )
    return halves
