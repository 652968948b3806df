"""Turns every Sort into an ascending one of int64 keys, and spreads sorts and scans of long rows over the machine."""

from collections.abc import Callable, Mapping

from castiron.backends import backend_for
from castiron.ir.builder import Builder, load, transform
from castiron.ir.dtype import DType
from castiron.ir.graph import HOST, Check, Empty, Graph, Node, Scan, Sort
from castiron.ir.index import ceildiv, estimate, nonnegative, product
from castiron.ir.jagged import LongSort
from castiron.ir.layout import Shape, axes
from castiron.ir.scalar import Scalar, apply, const, guard, holds, identity, select
from castiron.ir.sort_keys import LONGEST_SORT, can_pack, order_key, packed_key, unpack_position
from castiron.ir.target import Target

# Guesses.
_LONGEST_WHOLE_SORT, _SHORTEST_SPLIT_SCAN = 4096, 32768  # elements of a row; splitting costs further launches
_SCAN_TASKS = 4  # wanted for each processor
_SCAN_ALIGNMENT = 16  # elements, so that each part begins on a whole vector


def prepare_sorts_and_scans(graph: Graph, targets: Mapping[str, Target]) -> Graph:
    sorts = [node for node in graph.nodes if isinstance(node, Sort)]
    if not sorts and not any(isinstance(node, Scan) for node in graph.nodes):
        return graph
    ranked = {(node.shape, node.body, node.descending) for node in sorts if node.positions}
    wants_positions = iter([(node.shape, node.body, node.descending) in ranked for node in sorts])

    def rule(builder: Builder, node: Node) -> Node | None:
        if isinstance(node, Sort):
            return _by_keys(builder, node, next(wants_positions), targets[node.device])
        return _split_scan(builder, node, targets[node.device]) if isinstance(node, Scan) else None

    return transform(graph, rule)


def _sort_parts(shape: Shape, target: Target) -> int:
    length, rows = estimate(shape[-1]), max(estimate(product(shape[:-1])), 1)
    shortest, tasks = target.heuristics.sort_chunk, target.heuristics.sort_tasks * target.processors
    parts = min(length // shortest, -(-tasks // rows))
    return 1 << (parts - 1).bit_length() if length > _LONGEST_WHOLE_SORT else 1


def _by_keys(builder: Builder, node: Sort, wants_positions: bool, target: Target) -> Node:
    shape, body, descending = node.shape, node.body, node.descending
    if shape[-1] == 1:
        return builder.map(shape, lambda _: const(0, DType.I64) if node.positions else body)
    if not nonnegative(LONGEST_SORT - shape[-1]):
        message = f"castiron can't sort more than {LONGEST_SORT} elements in one row"
        builder.add(Check((), DType.BOOL, HOST, LONGEST_SORT - shape[-1], message))

    def ascending(key: Scalar, positions: bool) -> Node:
        if (parts := _sort_parts(shape, target)) > 1:
            return builder.add(LongSort(shape, DType.I64, node.device, key, positions, parts))
        return builder.add(Sort(shape, DType.I64, node.device, key, False, positions))

    if not wants_positions and not body.dtype.is_float and not body.dtype.storage_only:
        keys = ascending(order_key(body, descending), False)
        return builder.map(shape, lambda at: (~load(keys, at) if descending else load(keys, at)).to(node.dtype))
    if can_pack(body.dtype):
        keys = ascending(packed_key(body, descending, axes(shape)[-1]), False)
        order = builder.map(shape, lambda at: unpack_position(load(keys, at)))
    else:
        order = ascending(order_key(body, descending), True)
    if node.positions:
        return order
    # A key forgets the sign of a zero and the bits of a NaN, so the values are fetched from where they were.
    source = builder.map(shape, lambda _: body)
    return builder.map(shape, lambda at: load(source, (*at[:-1], load(order, at))))


def _scan_parts(shape: Shape, target: Target) -> int:
    length, rows = estimate(shape[-1]), max(estimate(product(shape[:-1])), 1)
    if rows >= target.processors or length < _SHORTEST_SPLIT_SCAN:
        return 1
    return min(length // target.heuristics.scan_chunk, -(-_SCAN_TASKS * target.processors // rows))


def _combined(builder: Builder, op: str, space: Shape, element: Callable[[Shape], Scalar]) -> Node:
    """A reduction along the last axis, by any operation that a Scan may have."""

    def reduce(op: str, term: Callable[[Shape], Scalar]) -> Node:
        return builder.reduce(op, space[:-1], space[-1:], lambda at, last: term(at + last))

    if op != "logaddexp":
        return reduce(op, element)
    largest = reduce("max", element)

    def shift(at: Shape) -> Scalar:
        return select(apply("abs", load(largest, at)).eq(float("inf")), 0, load(largest, at))

    total = reduce("add", lambda at: apply("exp", element(at) - shift(at[:-1])))
    return builder.map(space[:-1], lambda at: apply("log", load(total, at)) + shift(at))


def _split_scan(builder: Builder, node: Scan, target: Target) -> Node | None:
    """Two steps: each part's total, and then a scan of each part that starts from the totals before it."""
    (*rows, length), op = node.shape, node.op
    if length == 1:
        return builder.map(node.shape, lambda _: node.body)
    # A part's own product can overflow where no running product does.
    like_eager = node.dtype.is_float and backend_for(target).scans_in_float64
    if (parts := _scan_parts(node.shape, target)) == 1 or (like_eager and op == "mul"):
        return None
    wide = DType.F64 if like_eager and op == "add" else node.dtype
    source, nothing = builder.map(node.shape, lambda _: node.body), identity(op, wide)
    size = ceildiv(length, _SCAN_ALIGNMENT * parts) * _SCAN_ALIGNMENT
    space = (*rows, parts, size)

    def whole(at: Shape) -> Shape:
        return (*at[:-2], at[-2] * size + at[-1])

    def exists(at: Shape) -> Scalar:
        return holds(length - 1 - whole(at)[-1])

    def element(at: Shape) -> Scalar:
        return guard(exists(at), load(source, whole(at)).to(wide), nothing)

    def earlier(at: Shape) -> Scalar:
        return select(holds(at[-2] - 1 - at[-1]), load(totals, (*at[:-2], at[-1])), nothing)

    totals = _combined(builder, op, space, element)
    before = _combined(builder, op, (*rows, parts, parts), earlier)
    at = axes(space)
    seeded = select(holds(-at[-1]), apply(op, load(before, at[:-1]), element(at)), element(at))
    scan = builder.add(Scan(space, node.dtype, node.device, op, seeded.to(node.dtype)))
    if parts * size == length:
        return builder.map(node.shape, lambda at: load(scan, (*at[:-1], at[-1] // size, at[-1] % size)))
    result = builder.add(Empty(node.shape, node.dtype, node.device))
    return builder.update(result, space, whole, lambda at: load(scan, at), mask=exists)
