"""Loops that the kernels of this package share."""

from collections.abc import Callable, Iterator, Sequence

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, ceildiv, interval, maximum
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import unflatten
from castiron.kernels.emitter import Point
from castiron.kernels.writer import Writer

Limits = tuple[Index, ...]


def tiles(writer: Writer, lane: Var | None, length: Index, most: Index, gpu: bool) -> Iterator[tuple[Index, Limits]]:
    """The columns below `length` in order, a tile at a time, each with the bounds that say where it is real."""
    step, own = (lane.extent, lane) if lane else (1, 0)
    if gpu:
        count = 1 if interval(most - step)[1] <= 0 else ceildiv(length, step)
        with writer.loop("tile", 0, count, ceildiv(most, step)) as tile:
            yield tile * step + own, (length - 1 - tile * step - own,)
        return
    if most // step != 0:
        with writer.loop("tile", 0, length // step, most // step) as tile:
            yield tile * step + own, ()
    if length % step != 0:
        with writer.when(writer.mask([length % step - 1])):
            yield length // step * step + own, (length % step - 1 - own,)


def standing_at(point: Point, loops: Sequence[Index], flat: Index, limits: Limits = ()) -> Point:
    """The point whose logical variables together count to `flat`. One of extent 1 may be given as 0."""
    variables = [loop for loop in loops if isinstance(loop, Var)]
    places = unflatten(flat, [point.place(var.extent) for var in variables])
    return point.inside(dict(zip(variables, places, strict=True)), dict.fromkeys(variables, limits))


def bit_length(writer: Writer, count: Index) -> Index:
    if isinstance(count, int):
        return count.bit_length()
    bits = writer.cast(writer.cast(writer.number(count), DType.F64), DType.I64, "bitcast")
    exponent = writer.compute("shr", bits, writer.number(52))
    length = writer.compute("max", writer.compute("sub", exponent, writer.number(1022)), writer.number(0))
    return writer.variable("bits", 65, length)


def shifted(writer: Writer, op: str, index: Index, count: Index, extent: Index) -> Index:
    """An index after "shl" or "shr"."""
    if isinstance(count, int):
        return writer.variable("shifted", extent, index * 2**count if op == "shl" else index // 2**count)
    return writer.variable("shifted", extent, writer.compute(op, writer.number(index), writer.number(count)))


def bisect(
    writer: Writer,
    length: Value,
    most: Index,
    rounds: Index,
    lanes: Sequence[Var],
    *searches: Callable[[Var, Value], Value],
) -> list[Register]:
    """For each search, the first place below `length` at which it is false, as PyTorch would find it.

    It also gets whether the lane is still searching. Where it isn't, the place is 0 and the answer is ignored.
    """
    zero, one = writer.constant(0, length.dtype), writer.constant(1, length.dtype)
    ends = [(writer.declare(zero, lanes), writer.declare(length, lanes)) for _ in searches]
    with writer.loop("round", 0, rounds, 64):
        for (low, high), goes_on in zip(ends, searches, strict=True):
            searching = writer.compute("lt", low, high)
            middle = writer.compute("add", low, writer.compute("shr", writer.compute("sub", high, low), one))
            place = writer.compute("select", searching, middle, zero)
            assert isinstance(place, Register)
            above = writer.compute("and", searching, goes_on(writer.bind("middle", maximum(most, 1), place), searching))
            writer.assign(low, writer.compute("select", above, writer.compute("add", middle, one), low))
            writer.assign(high, writer.compute("select", above, high, middle))
    return [low for low, _ in ends]
