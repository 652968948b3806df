"""Prepacks the scales of frozen MXFP4 weights in the layout that the grouped matmul reads best."""

from collections.abc import Container
from dataclasses import replace

from castiron.ir.builder import Builder, transform
from castiron.ir.graph import Graph, Input, Node
from castiron.ir.grouped import Grouped
from castiron.ir.layout import axes
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import Load


def prepack_scales(graph: Graph, weights: Container[int]) -> Graph:
    """With neighbouring columns side by side, a tile's scales are pipelined like its codes."""

    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Grouped) or not isinstance(node.scales, Load):
            return None
        source = node.scales.node
        if not isinstance(source, Input) or source.argument not in weights or len(source.shape) != 3:
            return None
        transposed = builder.add(
            LayoutConstraint(source.shape, source.dtype, source.device, Load(source, axes(source.shape)), (0, 2, 1))
        )
        return builder.add(replace(node, scales=Load(transposed, node.scales.position)))

    return transform(graph, rule) if any(isinstance(node, Grouped) for node in graph.nodes) else graph
