"""The Scan and Sort members of a kernel of rows by columns."""

from collections.abc import Callable

from castiron.ir.dtype import DType
from castiron.ir.graph import Scan, Sort
from castiron.ir.index import Index, Var
from castiron.ir.kernel import Memory, Value
from castiron.kernels.emitter import Point
from castiron.kernels.loops import Limits, standing_at, tiles
from castiron.kernels.rows.kernel import RowKernel, neutral
from castiron.kernels.rows.nest import count
from castiron.kernels.sort.merge_sort import Row, SortConfig, Sorter
from castiron.schedule.members import Member


def scan(kernel: RowKernel, member: Member, row: Point, lane: Var | None, dtype: DType, masked: bool) -> None:
    """Accumulates in `dtype`. With `masked` every tile has a mask, and otherwise only the last."""
    node, writer = member.node, kernel.writer
    assert isinstance(node, Scan)
    loops, position = kernel.nest.columns[member.width], kernel.nest.positions[node]
    length = row.place(count(loops))
    nothing = writer.constant(neutral(node).value, dtype)
    carry = writer.declare(nothing, writer.lanes_of(*row.places.values()))
    for column, limits in tiles(writer, lane, length, length, masked):
        point = standing_at(row, loops, column, limits)
        value = last = writer.cast(kernel.emitter.body(node, position, point), dtype)
        if lane:
            value = writer.fold(node.op, value, lane, running=True)
            only_last = writer.where([lane + 1 - lane.extent], value, nothing)
            last = writer.fold("max" if node.op == "logaddexp" else node.op, only_last, lane)
        kernel.keep(member, writer.cast(writer.compute(node.op, carry, value), node.dtype), position, point)
        writer.assign(carry, writer.compute(node.op, carry, last))


def sort(
    kernel: RowKernel,
    member: Member,
    row: Point,
    lane: Var | None,
    kind: type[Sorter],
    config: SortConfig,
    memory: Callable[[DType, Index], Memory],
    number: Index = 0,
) -> None:
    """`memory` gives buffers with so many elements for each row, and this row has the part `number` of them."""
    node = member.node
    assert isinstance(node, Sort) and node.body.dtype is DType.I64 and not node.descending
    loops, position = kernel.nest.columns[member.width], kernel.nest.positions[node]
    length = row.place(count(loops))
    places = memory(DType.I32, 2 * length) if node.positions else None
    keys = Row(
        kernel.writer, memory(DType.I64, 2 * length), places, 2 * length * number, kernel.emitter.mask(row).bounds
    )
    sorter = kind(keys, length, length, length, lane, config)

    def key_at(column: Index, limits: Limits) -> Value:
        return kernel.emitter.body(node, position, standing_at(row, loops, column, limits))

    sorter.sort(key_at)
    for column, limits in sorter.tiles():
        value = keys.result(keys.key(column, limits), keys.place(column, limits))
        kernel.keep(member, value, position, standing_at(row, loops, column, limits))
