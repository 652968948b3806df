"""Replaces an attention that has no kernel on its target, or is too small to need one, by plainer nodes."""

from collections.abc import Mapping

from castiron.backends import backend_for
from castiron.ir.attention import Attention
from castiron.ir.attention_gradient import AttentionGradient
from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Graph, Node
from castiron.ir.index import interval, product
from castiron.ir.target import Target
from castiron.kernels.attention.tiles import accumulates_queries, keeps_both_gradients

_TINY = 1 << 12  # multiplications; a guess at how few are better fused with their neighbours


def split_attention_gradients(graph: Graph, targets: Mapping[str, Target], deterministic: bool) -> Graph:
    """A gradient that doesn't share the kernel of the keys' and values' becomes an Attention of its own."""
    gradients = [node for node in graph.nodes if isinstance(node, AttentionGradient)]
    shared = {node.computation for node in gradients if not node.is_accumulated}
    originals = iter(graph.nodes)

    def rule(builder: Builder, node: Node) -> Node | None:
        original, target = next(originals), targets[node.device]
        if not isinstance(node, AttentionGradient) or not isinstance(original, AttentionGradient):
            return None
        stays = backend_for(target).has_attention_kernel(node) and 1 not in node.pairs[-2:]
        stays = stays and interval(product(node.pairs) * node.width)[1] > _TINY
        stays = stays and (node.of == "bias" or keeps_both_gradients(node))
        if node.of == "query":
            stays = stays and not deterministic and original.computation in shared and accumulates_queries(node, target)
        return None if stays else node.decompose(builder, graph.layouts.get(original))

    return transform(graph, rule) if gradients else graph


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
