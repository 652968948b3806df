"""The ways to compute a matmul on a GPU, and the nodes that each is rewritten to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.convolution import Convolution
from castiron.ir.graph import Contract, Graph, Node
from castiron.ir.index import ceildiv
from castiron.ir.layout import axes, dense_strides
from castiron.ir.matmul import Matmul, MatmulConfig
from castiron.ir.scalar import guard, holds, rewrite
from castiron.passes.matmul.info import MatmulInfo
from castiron.passes.matmul.library import Library
from castiron.passes.matmul.library_8bit import call_8bit_matmul
from castiron.passes.matmul.library_convolution import call_convolution

MOST_UNROLLED = 8  # so few partial results of split-K are added by a pointwise kernel, whose loads are wide


@dataclass(frozen=True)
class Plan:
    kind: Literal["library", "padded library", "reduction", "tiled"]
    tiling: MatmulConfig | None = None
    split_k: int = 1  # K is cut into so many parts, whose results another kernel adds up
    function: str = ""  # a user's, in the place of the library

    @property
    def is_library(self) -> bool:
        return self.kind.endswith("library")

    def __str__(self) -> str:
        """Part of the format of the choices file."""
        if (tiling := self.tiling) is None:
            return self.function or self.kind
        tile = f"tile={tiling.block_m}x{tiling.block_n}x{tiling.block_k} warps={tiling.warps} stages={tiling.stages}"
        consumers = f" consumers={tiling.consumers}" if tiling.consumers else ""
        return f"{tile} split_k={self.split_k} persistent={tiling.persistent}{consumers}"


def _generated(builder: Builder, node: Contract, matmul: MatmulInfo, plan: Plan) -> Node:
    problem, exact = matmul.problem, matmul.problem.exact
    if plan.tiling is None:
        left, right = (scalar.to(node.dtype) for scalar in node.scalars)
        return builder.reduce("add", node.shape, node.extents, lambda at, k: left * right)
    if plan.split_k == 1:
        fields = node.shape, node.dtype, node.device, node.extents, node.left, node.right
        columns = (2 if problem.convolution else 1) if problem.column_sums and not problem.paired else None
        return builder.add(Matmul(*fields, exact, plan.tiling, problem.paired, columns))
    *outer, size_k = node.extents
    length = ceildiv(size_k, plan.split_k * plan.tiling.block_k) * plan.tiling.block_k
    shape = (plan.split_k, *node.shape)
    part, *kept, k = axes((*shape, *outer, length))
    moved = bind_axes(node.space, (*kept, part * length + k))
    left, right = (guard(holds(size_k - 1 - part * length - k), rewrite(scalar, moved), 0) for scalar in node.scalars)
    parts = builder.add(Matmul(shape, node.dtype, node.device, (*outer, length), left, right, exact, plan.tiling))
    builder.layouts[parts] = dense_strides(shape, (0, *(1 + dim for dim in matmul.order)))
    if plan.split_k <= MOST_UNROLLED:
        terms = [load(parts, (which, *axes(node.shape))) for which in range(plan.split_k)]
        return builder.map(node.shape, lambda _: sum(terms[1:], terms[0]))
    return builder.reduce("add", node.shape, [plan.split_k], lambda at, which: load(parts, (*which, *at)))


def with_plans(graph: Graph, chosen: Sequence[tuple[MatmulInfo, Plan]]) -> Graph:
    chosen = [(member, plan) for matmul, plan in chosen for member in matmul.members]
    plans: dict[Node, tuple[MatmulInfo, Plan]] = {matmul.node: (matmul, plan) for matmul, plan in chosen}
    results = {
        matmul.library_result: matmul.node for matmul, plan in chosen if plan.is_library and matmul.library_result
    }
    originals = iter(graph.nodes)
    waiting: dict[Node, Contract] = {}  # matmuls whose call is made at their `library_result`
    library_of = functools.cache(Library)

    def call(builder: Builder, original: Node, reader: Node | None) -> Node:
        matmul, plan = plans[original]
        if isinstance(node := waiting[original], Convolution):
            return call_convolution(builder, node, reader is not None)
        if matmul.has_8bit_library:
            return call_8bit_matmul(builder, node, reader, matmul.problem.exact)
        return library_of(builder).call(node, reader, matmul.layout if plan.kind != "library" else None, plan.function)

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if original in results:
            return call(builder, results[original], node)
        if original not in plans or not isinstance(node, Contract):
            return None
        matmul, plan = plans[original]
        if not plan.is_library:
            return _generated(builder, node, matmul, plan)
        waiting[original] = builder.add(node)
        return waiting[original] if matmul.library_result else call(builder, original, None)

    return transform(graph, rule) if plans else graph
