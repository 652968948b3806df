"""Orders a backward so that what it recomputes is short-lived, and shares a kernel with its sources' readers."""

from collections.abc import Collection

from torch.fx import GraphModule, Node

from castiron.jit.recompute_costs import elements, fuses, is_matmul, is_view, readers


def delay_recomputed(backward: GraphModule, recomputed: Collection[str]) -> None:
    """Recompute each value just before it is first needed, or else all of them would be alive at once."""
    for node in reversed(list(backward.graph.nodes)):
        if node.op == "call_function" and (node.name in recomputed or is_view(node)) and node.users:
            min(node.users).prepend(node)


def delay_matmuls(backward: GraphModule, recomputed: Collection[str]) -> None:
    """A weight's gradient is in no hurry, so it waits for the kernel that can recompute its operand in passing."""
    for matmul in [node for node in backward.graph.nodes if is_matmul(node) and node.name not in recomputed]:
        sources = [x for operand in matmul.all_input_nodes for x in _made_from(operand, recomputed)]
        later = (x for source in sources for x in readers(source) if x > matmul and x.name not in recomputed)
        anchor = min(filter(fuses, later), default=None)
        if anchor is None:
            continue
        host = anchor
        while fuses(anchor):
            anchor = anchor.next
        moving = [matmul]
        for node in moving:
            moving += [user for user in node.users if user < anchor and user not in moving]
        if host not in moving and all(fuses(node) and not node.is_impure() for node in moving[1:]):
            for node in sorted(moving):
                anchor.prepend(node)


def _made_from(operand: Node, recomputed: Collection[str]) -> list[Node]:
    """The values of its size from which it is recomputed. There are none if it was saved."""
    while is_view(operand):
        operand = operand.all_input_nodes[0]
    found = [operand] if operand.op != "placeholder" and operand.name in recomputed else []
    for node in found:
        found += [x for x in node.all_input_nodes if elements(x) == elements(operand) and x not in found]
    return found
