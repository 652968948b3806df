"""Multi-tensor apply: one kernel that does a pointwise job on many sets of tensors, as an optimizer's step needs."""

from collections.abc import Sequence
from itertools import accumulate

from castiron.ir.dtype import DType
from castiron.ir.index import Index, Var, minimum
from castiron.ir.kernel import Argument, Choose, Chosen, Kernel, Memory, Register
from castiron.ir.layout import axes
from castiron.ir.program import Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.flat import LENGTH
from castiron.schedule.jobs import Job

_GPU_LANES = 1024  # eight elements for each thread of four warps: two 16-byte loads of float32
_GPU_SHARE, _CPU_SHARE = 4096, 16384  # elements for each task, so that finding its tensors costs little; guesses


class _ChoosingEmitter(Emitter):
    def argument(self, slot: int) -> Memory:  # type: ignore[override]
        return Chosen(slot, self.job.slots[slot].dtype)


def multi_tensor_routine(job: Job, lengths: Sequence[int], target: Target, name: str) -> Routine:
    """Its slots are the job's, once for each of the lengths."""
    kernels = [_kernel(job, lengths, target, name, aligned) for aligned in (True, False)[not target.is_gpu :]]
    return Routine((tuple(Variant(kernel, (), likely=kernel is kernels[0]) for kernel in kernels),))


def _kernel(job: Job, lengths: Sequence[int], target: Target, name: str, aligned: bool) -> Kernel:
    width = min(_GPU_LANES, 1 << max(lengths).bit_length()) if target.is_gpu else target.vector_bytes // 4
    share = _GPU_SHARE if target.is_gpu else _CPU_SHARE
    firsts = list(accumulate((-(-length // share) for length in lengths), initial=0))
    writer, task = Writer(), Var("task", firsts[-1])
    lane, emitter = writer.lane("lane", width), _ChoosingEmitter(job, writer, [])

    def of_this_task(name: str, values: Sequence[int]) -> Index:
        """The value that belongs to the task's set of tensors."""
        value = writer.constant(values[0], DType.I64)
        for first, later in zip(firsts[1:], values[1:], strict=False):
            value = writer.compute("select", writer.test(writer.mask([task - first])), writer.number(later), value)
        return writer.bind(name, max(values) + 1, value) if isinstance(value, Register) else values[0]

    which = of_this_task("which", range(len(lengths)))
    for slot, layout in enumerate(job.slots):
        options = (Argument(n * len(job.slots) + slot, layout.dtype, aligned) for n in range(len(lengths)))
        writer.append(Choose(Chosen(slot, layout.dtype), tuple(options), which))
    start = (task - of_this_task("first", firsts[:-1])) * share
    length = minimum(of_this_task("length", lengths) - start, share)
    (column,) = axes([LENGTH])
    assert isinstance(column, Var)

    def visit(at: Index, limits: tuple[Index, ...]) -> None:
        point = Point({column: start + at}, {column: limits})
        values = []
        for member in job.members:
            values.append(emitter.body(member.node, (column,), point))
            point.members[member.node] = values[-1]
        if job.in_place:
            writer.barrier()
        for member, slot, value in zip(job.members, job.stores, values, strict=True):
            if slot is not None:
                emitter.write(member, emitter.argument(slot), column, value, point)

    if max(lengths) >= width:
        with writer.loop("tile", 0, length // width, share // width) as tile:
            visit(tile * width + lane, ())
    if any(length % width for length in lengths):
        with writer.when(writer.mask([length % width - 1])):
            visit(length // width * width + lane, (length % width - 1 - lane,))
    return writer.finish(name, task, wide=max(lengths) >= 1 << 30, warps=4 if width >= 128 else 1)
