"""Lays a value out so that a GPU's matmul can read it as a plain matrix, where another order of its dimensions does.

The heads of an attention are the usual case: left in eager's order, they would be copied before the next matmul.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import permutations

from castiron.backends import wants
from castiron.ir.graph import Contract, Graph, Map, Node, Stored
from castiron.ir.index import calls
from castiron.ir.layout import Shape, axes, dense_strides, offset, same_strides, stride_order
from castiron.ir.scalar import Load
from castiron.ir.target import Target
from castiron.schedule.layouts import preferred_strides

_MOST_DIMENSIONS = 5  # every order is tried, so this bounds compile time


def _is_strided(load: Load, strides: Shape) -> bool:
    return not any(calls(offset(load.indices, strides)))


def _returning_copies(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    """Tensor cores take bytes only along K. So such an operand stays as it lies, even if it is returned transposed."""
    matmuls = (x for x in graph.nodes if isinstance(x, Contract) and wants("lay_out_operands", targets[x.device]))
    operands = {x.node for node in matmuls for x in node.scalars if isinstance(x, Load) and x.dtype.size == 1}
    preferred = preferred_strides(graph) if operands else {}
    copies: dict[Stored, Node] = {}
    for output in graph.outputs:
        node, strides = output.node, output.strides
        if node in operands and strides and not same_strides(node.shape, strides, preferred[node]):
            copies[output] = Map(node.shape, node.dtype, node.device, Load(node, axes(node.shape)))
    outputs = tuple(replace(output, node=copies.get(output, output.node)) for output in graph.outputs)
    return replace(graph, nodes=(*graph.nodes, *copies.values()), outputs=outputs) if copies else graph


def lay_out_operands(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    graph = _returning_copies(graph, targets)
    found: dict[Node, Shape] = {}
    for node in graph.nodes:
        for load in node.scalars if type(node) is Contract and wants("lay_out_operands", targets[node.device]) else ():
            if not isinstance(load, Load) or load.children or type(source := load.node) is not Map or source in found:
                continue
            own = stride_order(graph.layouts.get(source, dense_strides(source.shape)))
            if 2 < len(own) <= _MOST_DIMENSIONS:  # the innermost dimension stays, so that it is still written in runs
                layouts = (dense_strides(source.shape, (*outer, own[-1])) for outer in permutations(own[:-1]))
                best = next((strides for strides in layouts if _is_strided(load, strides)), None)
                if best is not None and not _is_strided(load, dense_strides(source.shape, own)):
                    found[source] = best
    return replace(graph, layouts={**graph.layouts, **found}) if found else graph
