"""Has the library add a matmul to its accumulator in place, so that the product is never stored alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

from castiron.ir.builder import Builder, load, transform
from castiron.ir.graph import Graph, Node, Result, Stored, Update
from castiron.ir.layout import axes
from castiron.ir.operators import Host
from castiron.ir.scalar import Load, Scalar
from castiron.ir.target import Target
from castiron.options import Options
from castiron.passes.matmul.analysis import matmuls_in
from castiron.passes.matmul.library import LibraryMatmul
from castiron.passes.matmul.plans import Plan, with_plans


@dataclass(frozen=True)
class AccumulatingMatmul:
    """total += left @ right. 16-bit operands may have a float32 total."""

    def __call__(self, total: Any, left: Any, right: Any) -> Sequence[Any]:
        import torch

        if left.dtype == total.dtype or not left.is_cuda:
            return (total.addmm_(left.to(total.dtype), right.to(total.dtype)),)
        return (torch.addmm(total, left, right, total.dtype, out=total),)


def _leading_part_of(value: Scalar, update: Update) -> Result | None:
    """The result whose first rows and columns these are. It has more if it was padded."""
    is_corner = isinstance(value, Load) and value.position == axes(update.shape)
    return value.node if isinstance(value, Load) and is_corner and isinstance(value.node, Result) else None


def _adds_matrix(node: Node) -> TypeGuard[Update]:
    if not isinstance(node, Update) or node.op != "add" or node.mask is not None or len(node.shape) != 2:
        return False
    return (node.extents, node.target) == (node.shape, axes(node.shape))


def terms_to_library(graph: Graph, options: Options, targets: Mapping[str, Target]) -> Graph:
    """The cost model doesn't know what adding in place takes. Unaligned matmuls are the library's anyway."""
    terms = {source for node in graph.nodes if _adds_matrix(node) for source in node.sources}
    matmuls = matmuls_in(graph, options, targets) if terms else ()
    chosen = [x for x in matmuls if (x.library_result or x.node) in terms and x.has_library and x.problem.aligned]
    return with_plans(graph, [(matmul, Plan("library")) for matmul in chosen])


def _in_place(builder: Builder, node: Node) -> Node | None:
    if not _adds_matrix(node):
        return None
    total = _leading_part_of(load(node.base, node.target), node)
    term = _leading_part_of(load(node.body.node, node.body.position), node) if isinstance(node.body, Load) else None
    if not total or not term or (total.shape, total.dtype, total.strides) != (term.shape, term.dtype, term.strides):
        return None
    call = term.call
    if not isinstance(getattr(call.operator, "function", None), LibraryMatmul) or len(call.operands) != 2:
        return None
    host = Host("aten.addmm.default", "library", AccumulatingMatmul())
    call = builder.add(replace(call, operator=host, operands=(Stored(total, total.strides), *call.operands)))
    result = builder.add(replace(term, call=call, overwrites=0))
    return builder.map(node.shape, lambda at: load(result, at))


def accumulate_in_library(graph: Graph) -> Graph:
    return transform(graph, _in_place) if any(map(_adds_matrix, graph.nodes)) else graph
