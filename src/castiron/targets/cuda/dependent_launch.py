"""Programmatic dependent launch (PDL): a kernel may start while the one before it is still running.

Such a kernel first tells the GPU that the next one may start too, then prefetches into L2 the rows of weights that
it will stream, and only then waits until all earlier kernels have ended. The cache is coherent, so a prefetch is safe
even if an earlier kernel is still writing there. After an ordinary launch there is nothing to wait for.
"""

from collections.abc import Iterator

from castiron.ir import kernel as ir
from castiron.ir.index import Index, Var, coefficient, exact_quotient, interval, leaves, substitute
from castiron.ir.target import Target
from castiron.targets.cuda.indices import Indices

_LEAST, _MOST = 2 << 10, 64 << 10  # bytes that a thread block prefetches; guesses


def _streams(kernel: ir.Kernel) -> Iterator[tuple[ir.Read, Index, int]]:
    """In a matrix-vector product: each read of a matrix, where a block's run starts, and its bytes."""
    everything, task = list(ir.statements(kernel.body)), kernel.task
    reads = [x for x in everything if isinstance(x, ir.Read) and x.result.lanes and not x.mask.flag]
    is_summed = any(isinstance(x, ir.Fold) and x.op == "add" for x in everything)
    is_straight = not any(isinstance(x, ir.If) for x in everything)
    if not is_summed or not is_straight or all(task in leaves(read.offset) for read in reads):
        return
    for read in reads:
        run, memory = coefficient(read.offset, task), read.memory
        if not isinstance(run, int) or not isinstance(memory, ir.Argument) or not memory.aligned:
            continue
        start = substitute(read.offset, {x: 0 for x in leaves(read.offset) if isinstance(x, Var) and x != task})
        is_run = interval(read.offset - start) == (0, run - 1) and exact_quotient(start * memory.dtype.size, 16)
        if is_run and all(leaves(x) <= {task} for x in read.mask.bounds) and _LEAST <= run * memory.dtype.size <= _MOST:
            yield read, start, run * memory.dtype.size


def pdl_prologue(kernel: ir.Kernel, target: Target, indices: Indices) -> Iterator[str]:
    """The first lines of the kernel, once its block index has a name."""
    if "pdl" not in target.features:
        return
    yield '_grid("launch_dependents")'
    streams = list(_streams(kernel))
    for read, start, size in streams:
        most = target.llc_bytes // 2 // sum(size for *_, size in streams)  # blocks whose rows stay in the cache
        wanted = " & ".join(indices.holds(bound, ()) for bound in (most - kernel.task, *read.mask.bounds))
        yield f"_fetch({read.memory} + {indices.tile(start)}, {size}, {wanted})"
    yield '_grid("wait")'
