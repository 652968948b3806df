"""Which rows a thread block of a grouped matmul takes on a GPU. The host never learns how many rows a group has.

There are thread blocks for the most tiles that any routing could need, and those that find no rows do nothing.
"""

from collections.abc import Iterator, Sequence

from castiron.ir.dtype import DType
from castiron.ir.grouped import Grouped
from castiron.ir.index import Index, Var, ceildiv, interval, maximum, minimum
from castiron.ir.kernel import Argument, Value
from castiron.kernels.gpu_parts import power_of_two
from castiron.kernels.grouped.operands import At, Operands, below

MOST_SEARCHED = 128  # up to so many rows, each thread block looks at them all, which saves the launch that sorts them
_SORT_WIDTH = 4096


def _width(size: Index, most: int) -> int:
    return power_of_two(max(min(interval(size)[1], most), 2))


def _sorted(operands: Operands) -> tuple[Argument, Argument]:
    """The rows in the order of their groups, and where each group starts among them."""
    node, temporary = operands.node, operands.emitter.temporary
    return temporary("order", DType.I32, node.shape[0]), temporary("starts", DType.I32, node.groups + 1)


def _count(operands: Operands, flag: Value, lane: Var, running: bool = False) -> Value:
    return operands.writer.fold("add", operands.writer.cast(flag, DType.I32), lane, running)


def _group_of(operands: Operands, row: At) -> Value:
    """Past the last row, it is past the last group."""
    writer, node = operands.writer, operands.node
    group = writer.cast(operands.get(node.group, row=row), DType.I32)
    return writer.where(row.limits, group, writer.number(node.groups, DType.I32))


class Routing:
    def tiles(self, node: Grouped, height: int) -> Index:
        return node.shape[0]

    def rows(self, operands: Operands, tile: Index, lanes: Sequence[Var]) -> Iterator[tuple[At, At, Var]]:
        """The tile's group, and its rows along one of `lanes`, inside a condition that they are there and suit it."""
        raise NotImplementedError


class Alone(Routing):
    """Each row is a tile, and is the same all along the lane."""

    def rows(self, operands: Operands, tile: Index, lanes: Sequence[Var]) -> Iterator[tuple[At, At, Var]]:
        node = operands.node
        group = operands.writer.variable("group", node.groups, operands.get(node.group, row=At(tile)))
        yield At(group), At(tile), lanes[0]


class Searching(Routing):
    """There is a thread block for each row. That of every so many of a group's rows takes the ones that follow too."""

    def __init__(self, most: int) -> None:
        self._most = most

    def rows(self, operands: Operands, tile: Index, lanes: Sequence[Var]) -> Iterator[tuple[At, At, Var]]:
        writer, node, lane = operands.writer, operands.node, lanes[0]
        rows, every = node.shape[0], writer.lane("every", _width(node.shape[0], self._most))
        own = _group_of(operands, At(tile))
        same = writer.compute("eq", _group_of(operands, below(every, rows)), own)
        earlier = _count(operands, writer.compute("and", same, writer.test(writer.mask([tile - 1 - every]))), every)
        rank = writer.variable("rank", every.extent, earlier)
        with writer.when(writer.mask([-(rank % lane.extent)])):
            seen, wanted = _count(operands, same, every, running=True), writer.number(rank + lane, DType.I32)
            row = writer.variable("row", every.extent + 1, _count(operands, writer.compute("le", seen, wanted), every))
            yield At(writer.variable("group", node.groups, own)), below(row, rows), lane


class Sorted(Routing):
    """After `sort_rows`. The tiles of group g are numbered from start // height + g, so no two groups' overlap."""

    def tiles(self, node: Grouped, height: int) -> Index:
        return node.shape[0] // height + node.groups

    def rows(self, operands: Operands, tile: Index, lanes: Sequence[Var]) -> Iterator[tuple[At, At, Var]]:
        writer, node, height = operands.writer, operands.node, lanes[0].extent
        rows, groups, starts = node.shape[0], node.groups, _sorted(operands)[1]
        every, begun = writer.lane("every", _width(groups, 256)), writer.declare(writer.constant(-1, DType.I32))
        with writer.loop("some", 0, ceildiv(groups, every.extent)) as some:
            other = below(some * every.extent + every, groups)
            start = writer.variable("start", rows + 1, writer.read(starts, other.place, writer.mask(other.limits)))
            has_begun = writer.test(writer.mask([tile - start // height - other.place, *other.limits]))
            writer.assign(begun, writer.compute("add", begun, _count(operands, has_begun, every)))
        group = writer.variable("group", groups, begun)
        start, stop = (writer.variable("edge", rows + 1, writer.read(starts, group + n)) for n in range(2))
        first = start + (tile - start // height - group) * height
        for lane, fewer in zip(lanes, [*(lane.extent for lane in lanes[1:]), 0], strict=True):
            fits = [] if lane is lanes[0] else [first + lane.extent - stop]
            with writer.when(writer.mask([stop - first - fewer - 1, *fits])):
                real = below(first + lane, stop)
                row = writer.read(_sorted(operands)[0], real.place, writer.mask(real.limits))
                yield At(group), At(writer.variable("row", rows, row), real.limits), lane


def only_above(limit: int, node: Grouped, tasks: Index) -> Var:
    """Thread blocks of which there are none unless the matmul has more rows than `limit`."""
    return Var("task", tasks * minimum(maximum(node.shape[0] - limit, 0), 1))


def sort_rows(operands: Operands) -> Var:
    """A stable counting sort, with a thread block for each group and one for the end."""
    writer, node = operands.writer, operands.node
    rows, task = node.shape[0], only_above(MOST_SEARCHED, node, node.groups + 1)
    lane, own = writer.lane("lane", _width(rows, _SORT_WIDTH)), writer.number(task, DType.I32)
    counts = writer.declare(writer.constant(0, DType.I32), [lane])
    with writer.loop("tile", 0, ceildiv(rows, lane.extent)) as tile:
        is_before = writer.compute("lt", _group_of(operands, below(tile * lane.extent + lane, rows)), own)
        writer.assign(counts, writer.compute("add", counts, writer.cast(is_before, DType.I32)))
    done = writer.declare(writer.fold("add", counts, lane))
    writer.write(_sorted(operands)[1], task, done)
    with writer.when(writer.mask([node.groups - 1 - task])), writer.loop("tile", 0, ceildiv(rows, lane.extent)) as tile:
        row = tile * lane.extent + lane
        same = writer.compute("eq", _group_of(operands, below(row, rows)), own)
        end = writer.variable("end", rows + 1, writer.compute("add", done, _count(operands, same, lane, running=True)))
        mask = writer.mask(flag=same)
        writer.write(_sorted(operands)[0], end - 1, writer.number(row, DType.I32), mask)
        writer.assign(done, writer.compute("add", done, _count(operands, same, lane)))
    return task
