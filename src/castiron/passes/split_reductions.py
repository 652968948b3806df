"""Split reductions: one that would stride across memory, or leave most of the machine idle, becomes two steps."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from castiron.backends import backend_for, wants
from castiron.backends.base import FEW_PARTS
from castiron.ir.builder import Builder, bind_axes, load, transform
from castiron.ir.graph import Graph, Map, Node, Reduce, Template
from castiron.ir.index import Index, ceildiv, estimate, product, round_up
from castiron.ir.layout import Shape, axes, dense_strides
from castiron.ir.partial import Moments, Partial
from castiron.ir.scalar import Scalar, apply, rewrite, select
from castiron.ir.target import Target
from castiron.schedule.centred import centred_sum, statistics_in_centre
from castiron.schedule.layouts import preferred_strides, reading_order

_LEAST_ROWS = 128  # a reduction down fewer isn't worth a second launch; a guess
SHORT_RUN = 128  # elements; reduced axes that lie innermost and have no more are first kept as columns; a guess
_MOST_SEARCHED = 24  # nodes, in looking for a template's epilogue; it bounds compile time

Axes = tuple[int, ...]


@dataclass(frozen=True)
class _Split:
    parts: Index
    by_columns: bool
    batch: Axes = ()  # kept axes that lie outside the rows
    late: Axes = ()  # reduced axes that lie among the columns, as a group norm's channels do. The second step has them.
    order: Axes = ()  # of all the node's axes in memory
    parts_innermost: bool = False
    whole_rows: bool = False  # each part may come from a kernel that has all the columns
    gives: Literal["total", "mean", "variance"] = "total"  # the last two are sums that share their Moments


def innermost_run(node: Reduce, order: Axes) -> int:
    """How many of the values that make one result lie together in memory."""
    inner = takewhile(lambda axis: axis >= len(node.shape) or node.space[axis] == 1, reversed(order))
    return estimate(product(node.space[axis] for axis in inner))


def _template_before(node: Reduce, width: Index) -> Template | None:
    """The nearest that could make the first step a part of its epilogue."""
    pending = [source for source in node.sources if source.numel == product(node.space)]
    for source in pending:
        if isinstance(source, Template) and source.summed_width == width:
            return source
        if isinstance(source, Map) and len(pending) < _MOST_SEARCHED:
            pending += [each for each in source.sources if each.numel == source.numel and each not in pending]
    return None


def _operands(node: Reduce, seen: set[Node]) -> Iterator[Node]:
    """The node, and what it reads through Maps with an element for each of its points. Adds them to `seen`."""
    pending: list[Node] = [node]
    for each in pending:
        if each is node or isinstance(each, Map):
            pending += (new := [source for source in dict.fromkeys(each.sources) if source not in seen])
            seen.update(new)
        if isinstance(each, Reduce) or each.numel == product(node.space):
            yield each


class _RowKernels:
    """What reductions along rows read and make. A sum down the columns of the same may share their kernel."""

    def __init__(self, nodes: Sequence[Reduce]) -> None:
        self._nodes: dict[Shape, list[Reduce]] = defaultdict(list)
        self._touched: dict[Shape, set[Node]] = {}
        for node in nodes:
            self._nodes[node.numel, product(node.extents)].append(node)

    def may_take(self, node: Reduce, space: Shape) -> bool:
        if space not in self._touched:
            seen: set[Node] = set()
            self._touched[space] = {x for each in self._nodes[space] for x in _operands(each, seen)}
        return bool(touched := self._touched[space]) and any(x in touched for x in _operands(node, set()))


def _down_columns(node: Reduce, order: Axes, row_kernels: _RowKernels, target: Target) -> _Split | None:
    """Where memory has the axes as a batch of matrices, and their rows are reduced."""
    rank, backend = len(node.shape), backend_for(target)
    batch = tuple(takewhile(lambda axis: axis < rank, order))
    rows = tuple(takewhile(lambda axis: axis >= rank, order[len(batch) :]))
    columns = order[len(batch) + len(rows) :]
    late = tuple(axis for axis in columns if axis >= rank)
    count, length, width, run = (product(node.space[axis] for axis in x) for x in (batch, rows, columns, late))
    if not columns or estimate(length) < _LEAST_ROWS:
        return None
    if not batch and not late:
        if template := _template_before(node, width):
            return _Split(backend.epilogue_parts(length, template), True, order=order)
        whole_rows = row_kernels.may_take(node, (length, width))
        return _Split(backend.column_parts(length, width, whole_rows), True, order=order, whole_rows=whole_rows)
    # A softmax, or a norm with many columns, is better off in one kernel that has neighbouring rows side by side.
    is_sum = node.op == "add" and getattr(centred_sum(node), "function", "") != "exp"
    suits = estimate(run) <= SHORT_RUN if late else estimate(length) >= estimate(width)
    if not wants("tile_statistics", target) or not is_sum or not suits:
        return None
    return _Split(ceildiv(backend.column_parts(count * length, width, False), count), True, batch, late, order)


def _plan(node: Reduce, order: Axes, row_kernels: _RowKernels, target: Target) -> _Split | None:
    order = tuple(axis for axis in order if node.space[axis] != 1)
    if found := _down_columns(node, order, row_kernels, target):
        # With more parts than results, only a row for each result gives the second step enough thread blocks.
        is_tall = target.is_simt and estimate(found.parts) > max(estimate(node.numel), _LEAST_ROWS)
        # A block that has many columns would then scatter its results, which costs more than that gains.
        is_tall = is_tall and not (found.whole_rows and estimate(node.numel) > _LEAST_ROWS)
        aligned = round_up(found.parts, target.vector_bytes // node.dtype.size)
        return replace(found, parts=aligned, parts_innermost=True) if is_tall else found
    reduced = [axis >= len(node.shape) for axis in order]
    if not reduced or (not reduced[-1] and reduced == sorted(reduced, reverse=True)):
        return None
    parts = backend_for(target).row_parts(product(node.extents), node.numel, not reduced[-1])
    return _Split(parts, False) if estimate(parts) > 1 else None


def _first_step(builder: Builder, node: Reduce, split: _Split, body: Scalar) -> Node:
    kept = (*range(len(node.shape)), *split.late)
    moved = (*kept, *(axis for axis in range(len(node.space)) if axis not in kept))
    space = tuple(node.space[axis] for axis in moved)
    if split.late:
        at = axes(space)
        body = rewrite(body, bind_axes(node.space, [at[moved.index(axis)] for axis in range(len(at))]))
    kind, length = (Partial, split.parts) if split.gives == "total" else (Moments, 3 * split.parts)
    fields = node.dtype, node.device, space[len(kept) :], node.op, body, split.by_columns, split.batch
    partial = builder.add(kind((length, *space[: len(kept)]), *fields))
    if split.by_columns:
        depths = [split.order.index(axis) if axis in split.order else -1 for axis in kept]
        order = [1 + n for n in sorted(range(len(kept)), key=depths.__getitem__)]
        builder.layouts[partial] = dense_strides(partial.shape, (*order, 0) if split.parts_innermost else (0, *order))
    return partial


def _in_two_steps(builder: Builder, node: Reduce, split: _Split) -> Node:
    centred, parts = centred_sum(node) if split.gives == "variance" else None, split.parts
    partial = _first_step(builder, node, split, centred.value if centred else node.body)
    if isinstance(parts, int) and parts <= FEW_PARTS and not split.by_columns:
        terms = (load(partial, (n, *axes(node.shape))) for n in range(parts))
        return builder.map(node.shape, lambda _: functools.reduce(functools.partial(apply, node.op), terms))

    def term(at: Shape, k: Shape) -> Scalar:
        if split.gives == "total":
            return load(partial, (k[0], *at, *k[1:]))
        count, total, squares = (load(partial, (n * parts + k[0], *at, *k[1:])) for n in range(3))
        if centred is None:
            return total
        gap = total / apply("max", count, 1) - rewrite(
            centred.centre, bind_axes(node.space, at + (0,) * len(node.extents))
        )
        # An infinite value stays infinitely far from any centre but an infinite one.
        return select(apply("abs", total) < math.inf, apply("fma", count * gap, gap, squares), gap * gap)

    return builder.reduce(node.op, node.shape, [parts, *(node.space[axis] for axis in split.late)], term)


def split_reductions(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    strides = preferred_strides(graph)
    nodes = [node for node in graph.nodes if isinstance(node, Reduce)]
    row_kernels = _RowKernels(nodes)
    plans: dict[Node, _Split] = {}
    for node in nodes:
        if (plan := _plan(node, reading_order(node, strides), row_kernels, targets[node.device])) is None:
            continue
        plans[node], centred = plan, centred_sum(node)
        if (
            plan.by_columns
            and centred
            and centred.function == "square"
            and wants("tile_statistics", targets[node.device])
        ):
            for mean in statistics_in_centre(node):
                if (mean.op, mean.body) == ("add", centred.value) and (own := plans.get(mean)) and own.by_columns:
                    plans[mean], plans[node] = replace(own, gives="mean"), replace(own, gives="variance")
    upcoming = iter(graph.nodes)

    def split(builder: Builder, node: Node) -> Node | None:
        plan = plans.get(next(upcoming))
        return _in_two_steps(builder, node, plan) if plan and isinstance(node, Reduce) else None

    return transform(graph, split) if plans else graph
