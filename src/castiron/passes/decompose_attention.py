"""Replaces an Attention that has no kernel on its target, or is too small to need one, by its matmuls and softmax."""

from collections.abc import Mapping

from castiron.backends import backend_for
from castiron.ir.attention import Attention
from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Graph, Node
from castiron.ir.index import interval, product
from castiron.ir.target import Target

_TINY = 1 << 12  # multiplications; a guess at how few are better fused with their neighbours


def decompose_attention(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    def wanted(node: Node) -> bool:
        return isinstance(node, Attention) and not _has_kernel(node, targets[node.device])

    def rule(builder: Builder, node: Node) -> Node | None:
        return node.decompose(builder) if isinstance(node, Attention) and wanted(node) else None

    return transform(graph, rule) if any(map(wanted, graph.nodes)) else graph


def _has_kernel(node: Attention, target: Target) -> bool:
    if node.length == 1 or interval(product(node.shape[:-1]) * node.width * node.length)[1] <= _TINY:
        return False
    return backend_for(target).has_attention_kernel(node)
