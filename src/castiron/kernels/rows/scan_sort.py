"""The Scan and Sort members of a kernel of rows by columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from castiron.ir.dtype import DType
from castiron.ir.graph import Empty, Scan, Sort
from castiron.ir.index import Index
from castiron.ir.kernel import Memory, Value
from castiron.kernels.emitter import Point
from castiron.kernels.loops import Limits, standing_at, tiles
from castiron.kernels.rows.kernel import RowKernel, neutral, work
from castiron.kernels.rows.nest import count, flatten
from castiron.kernels.sort.cpu import CpuSorter
from castiron.kernels.sort.gpu import GpuSorter
from castiron.kernels.sort.merge_sort import Row
from castiron.schedule.members import Member, Role


@dataclass(frozen=True, repr=False)
class _Workspace(Empty):
    """Unlike other nodes it equals its like, so that the variants of a kernel share one."""

    sort: Sort


def _scan(kernel: RowKernel, member: Member, row: Point) -> None:
    node, writer, gpu = member.node, kernel.writer, kernel.target.is_gpu
    assert isinstance(node, Scan)
    loops, position = kernel.nest.columns[member.width], kernel.nest.positions[node]
    lane, length = kernel.column_lane(member.width), row.place(count(loops))
    if node.dtype is DType.I64 and not gpu and work([node], kernel.members) < 16:
        lane = None  # so few fit in a vector that shuffling them costs more than it saves
    if node.dtype is DType.F64 and node.op == "mul" and not gpu:
        lane = None  # a product of neighbours can overflow or vanish where no running product does
    # Eager's CPU kernels keep a running sum or product in float64.
    dtype = DType.F64 if node.dtype is DType.F32 and node.op in ("add", "mul") and not gpu else node.dtype
    nothing = writer.constant(neutral(node).value, dtype)
    carry = writer.declare(nothing, writer.lanes_of(*row.places.values()))
    for column, limits in tiles(writer, lane, length, length, gpu):
        point = standing_at(row, loops, column, limits)
        value = last = writer.cast(kernel.emitter.body(node, position, point), dtype)
        if lane:
            value = writer.fold(node.op, value, lane, running=True)
            only_last = writer.compute("select", writer.test(writer.mask([lane + 1 - lane.extent])), value, nothing)
            last = writer.fold("max" if node.op == "logaddexp" else node.op, only_last, lane)
        kernel.keep(member, writer.cast(writer.compute(node.op, carry, value), node.dtype), position, point)
        writer.assign(carry, writer.compute(node.op, carry, last))


def _sort(kernel: RowKernel, member: Member, row: Point) -> None:
    node, writer, gpu = member.node, kernel.writer, kernel.target.is_gpu
    assert isinstance(node, Sort) and node.body.dtype is DType.I64 and not node.descending
    loops, position = kernel.nest.columns[member.width], kernel.nest.positions[node]
    length = row.place(count(loops))

    def memory(dtype: DType) -> Memory:
        if not gpu:
            return writer.scratch(dtype, 2 * length)
        return kernel.temporary(_Workspace((2 * node.numel,), dtype, node.device, node))

    start = 2 * length * row.place(flatten(kernel.nest.rows)) if gpu else 0
    places = memory(DType.I32) if node.positions else None
    keys = Row(writer, memory(DType.I64), places, start, kernel.emitter.mask(row).bounds)

    def key_at(column: Index, limits: Limits) -> Value:
        return kernel.emitter.body(node, position, standing_at(row, loops, column, limits))

    sorter = (GpuSorter if gpu else CpuSorter)(keys, length, length, length, kernel.column_lane(member.width))
    sorter.sort(key_at)
    for column, limits in sorter.tiles():
        value = keys.result(keys.key(column, limits), keys.place(column, limits))
        kernel.keep(member, value, position, standing_at(row, loops, column, limits))


SWEEPS: Mapping[Role, Callable[[RowKernel, Member, Point], None]] = {Role.SCAN: _scan, Role.SORT: _sort}
