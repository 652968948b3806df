"""Pads the channels of a GPU's convolution with zeros, so that it can load them as vectors.

An RGB image must be copied to channels-last anyway, and that copy then adds the fourth.
"""

from collections.abc import Mapping
from dataclasses import replace

from castiron.backends import wants
from castiron.ir.builder import Builder, bind_axes, transform, with_sources
from castiron.ir.convolution import Convolution
from castiron.ir.graph import Graph, Node
from castiron.ir.layout import axes
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import guard, holds, rewrite
from castiron.ir.target import Target


def _wanted(node: Node, targets: Mapping[str, Target]) -> int | None:
    if not isinstance(node, Convolution) or not wants("pad_channels", targets[node.device]) or node.shape[1] != 1:
        return None
    count = node.extents[-1] if node.computes == "output" and node.left.dtype.size == 2 else 1
    if not isinstance(count, int) or count == 1 or [type(source) for source in node.sources] != [LayoutConstraint] * 2:
        return None
    padded = 4 if count <= 4 else count + -count % 8  # loads of 8 or 16 bytes, in 16-bit floats
    return None if padded == count else padded


def _padded(builder: Builder, node: Node, count: int) -> Node:
    assert isinstance(node, LayoutConstraint)
    shape = (node.shape[0], count, *node.shape[2:])
    at = axes(shape)
    body = guard(holds(node.shape[1] - 1 - at[1]), rewrite(node.body, bind_axes(node.shape, at)), 0)
    return builder.add(replace(node, shape=shape, body=body))


def pad_channels(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    def rule(builder: Builder, node: Node) -> Node | None:
        if not isinstance(node, Convolution) or (count := _wanted(node, targets)) is None:
            return None
        extents = (*node.extents[:-1], count)
        moved = bind_axes(node.space, axes(node.shape + extents))
        node = with_sources(node, {source: _padded(builder, source, count) for source in node.sources})
        left, right = (rewrite(scalar, moved) for scalar in node.scalars)
        return builder.add(replace(node, extents=extents, left=left, right=right))

    return transform(graph, rule) if any(_wanted(node, targets) for node in graph.nodes) else graph
