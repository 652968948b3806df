"""Pads the channels of a GPU's convolution with zeros, so that it can load them as vectors.

An RGB image must be copied to channels-last anyway, and that copy then adds the fourth.
"""

from collections.abc import Mapping
from dataclasses import replace

from castiron.backends import wants
from castiron.ir.builder import Builder, bind_axes, load, transform, with_sources
from castiron.ir.convolution import Convolution, channels_last
from castiron.ir.graph import Graph, Node
from castiron.ir.layout import axes, dense_strides
from castiron.ir.layout_constraint import LayoutConstraint
from castiron.ir.scalar import guard, holds, rewrite
from castiron.ir.target import Target


def _channel_axis(node: Convolution) -> int:
    return 2 if node.computes == "weight gradient" else len(node.space) - 1


def _wanted(node: Node, targets: Mapping[str, Target]) -> int | None:
    if not isinstance(node, Convolution) or not wants("pad_channels", targets[node.device]):
        return None
    if node.computes == "input gradient" or node.left.dtype.size != 2 or node.shape[node.group_axis] != 1:
        return None
    count = node.space[_channel_axis(node)]
    if not isinstance(count, int) or count == 1 or [type(source) for source in node.sources] != [LayoutConstraint] * 2:
        return None
    padded = 4 if count <= 4 else count + -count % 8  # loads of 8 or 16 bytes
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
        space, rank = tuple(count if n == _channel_axis(node) else x for n, x in enumerate(node.space)), len(node.shape)
        moved, is_gradient = bind_axes(node.space, axes(space)), node.computes == "weight gradient"
        padded = with_sources(node, {x: _padded(builder, x, count) for x in node.sources[is_gradient:]})
        left, right = (rewrite(scalar, moved) for scalar in padded.scalars)
        padded = builder.add(replace(padded, shape=space[:rank], extents=space[rank:], left=left, right=right))
        if not is_gradient:
            return padded
        # The library gives rounded values for all the channels, of which the first are then taken.
        builder.layouts[padded] = dense_strides(padded.shape, (0, 1, *range(3, rank), 2))
        whole = builder.map(padded.shape[1:], lambda at: load(padded, (0, *at)).to(node.left.dtype))
        builder.layouts[whole] = dense_strides(whole.shape, channels_last(rank - 1))
        return builder.map(node.shape, lambda at: load(whole, at[1:]).to(node.dtype))

    return transform(graph, rule) if any(_wanted(node, targets) for node in graph.nodes) else graph
