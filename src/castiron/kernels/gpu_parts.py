"""What the GPU's kernels of every kind share."""

from castiron.ir.index import Index, Var, interval
from castiron.ir.kernel import Register, Value
from castiron.ir.layout import span
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job


def fits_32_bits(job: Job, *counts: Index, margin: int = 1 << 20) -> tuple[Index, ...]:
    """The conditions, if there are any, on which a kernel can count its buffers and these too in 32 bits.

    `margin` is room for tiles that hang over the end.
    """
    most, sizes = 2**31 - margin, dict.fromkeys([*(span(slot.shape, slot.strides) for slot in job.slots), *counts])
    return tuple(most - size for size in sizes if interval(size)[1] > most)


def spread(writer: Writer, value: Value, *lanes: Var) -> Register:
    """The value with just these lanes, as a Dot needs its operands."""
    return value if isinstance(value, Register) and set(value.lanes) == set(lanes) else writer.declare(value, lanes)
