"""The ways to compute a Contract on a GPU, and the nodes that each one comes to."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Contract, Graph, Node
from castiron.ir.index import ceildiv
from castiron.ir.layout import axes, dense_strides
from castiron.ir.matmul import Convolution, Matmul, MatmulConfig
from castiron.ir.scalar import guard, holds, rewrite
from castiron.passes.library import Library
from castiron.passes.library_bytes import call_in_bytes
from castiron.passes.library_convolution import call_convolution
from castiron.tune.sites import Site

MOST_UNROLLED = 8  # so few parts of a sum are added element by element, in wide reads


@dataclass(frozen=True)
class Plan:
    kind: Literal["library", "padded library", "reduction", "tiled"]
    tiling: MatmulConfig | None = None
    splits: int = 1  # the sum is cut into so many parts, which another kernel adds up
    function: str = ""  # a user's, in the place of the library

    @property
    def is_library(self) -> bool:
        return self.kind.endswith("library")

    def __str__(self) -> str:
        """Part of the format of pinned choices."""
        if (tiling := self.tiling) is None:
            return self.function or self.kind
        tile = f"{tiling.block_m}x{tiling.block_n}x{tiling.block_k}"
        return (
            f"tile={tile} warps={tiling.warps} stages={tiling.stages} splits={self.splits} resident={tiling.persistent}"
        )


def _generated(builder: Builder, node: Contract, site: Site, plan: Plan) -> Node:
    exact = site.problem.exact
    if plan.tiling is None:
        left, right = (scalar.to(node.dtype) for scalar in node.scalars)
        return builder.reduce("add", node.shape, node.extents, lambda at, k: left * right)
    if plan.splits == 1:
        fields = node.shape, node.dtype, node.device, node.extents, node.left, node.right
        return builder.add(Matmul(*fields, exact, plan.tiling, site.problem.paired))
    *outer, depth = node.extents
    length = ceildiv(depth, plan.splits * plan.tiling.block_k) * plan.tiling.block_k
    shape = (plan.splits, *node.shape)
    part, *kept, k = axes((*shape, *outer, length))
    moved = bind_axes(node.space, (*kept, part * length + k))
    left, right = (guard(holds(depth - 1 - part * length - k), rewrite(scalar, moved), 0) for scalar in node.scalars)
    parts = builder.add(Matmul(shape, node.dtype, node.device, (*outer, length), left, right, exact, plan.tiling))
    builder.layouts[parts] = dense_strides(shape, (0, *(1 + dim for dim in site.order)))
    if plan.splits <= MOST_UNROLLED:
        terms = [load(parts, (which, *axes(node.shape))) for which in range(plan.splits)]
        return builder.map(node.shape, lambda _: sum(terms[1:], terms[0]))
    return builder.reduce("add", node.shape, [plan.splits], lambda at, which: load(parts, (*which, *at)))


def with_plans(graph: Graph, chosen: Sequence[tuple[Site, Plan]]) -> Graph:
    chosen = [(member, plan) for site, plan in chosen for member in site.members]
    plans: dict[Node, tuple[Site, Plan]] = {site.node: (site, plan) for site, plan in chosen}
    endings = {site.ending: site.node for site, plan in chosen if plan.is_library and site.ending}
    originals = iter(graph.nodes)
    waiting: dict[Node, Contract] = {}  # products whose call is made at their ending
    library_of = functools.cache(Library)

    def call(builder: Builder, original: Node, reader: Node | None) -> Node:
        site, plan = plans[original]
        if isinstance(node := waiting[original], Convolution):
            return call_convolution(builder, node, reader is not None)
        if site.has_byte_library:
            return call_in_bytes(builder, node, reader, site.problem.exact)
        return library_of(builder).call(node, reader, site.layout if plan.kind != "library" else None, plan.function)

    def rule(builder: Builder, node: Node) -> Node | None:
        original = next(originals)
        if original in endings:
            return call(builder, endings[original], node)
        if original not in plans or not isinstance(node, Contract):
            return None
        site, plan = plans[original]
        if not plan.is_library:
            return _generated(builder, node, site, plan)
        waiting[original] = builder.add(node)
        return waiting[original] if site.ending else call(builder, original, None)

    return transform(graph, rule) if plans else graph
