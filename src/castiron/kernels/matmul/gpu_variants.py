"""The variants of a product's GPU kernel: by alignment, and by the number of rows where that is only known later."""

from collections.abc import Iterator
from dataclasses import replace

from castiron.ir.graph import Contract, Node
from castiron.ir.index import Atom, Index, Symbol, estimate, interval, terms_of
from castiron.ir.matmul import Matmul, MatmulConfig
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.gpu_parts import fits_32_bits
from castiron.kernels.matmul.gpu import ProductKernel, contraction_of
from castiron.kernels.matmul.gpu_costs import GENERAL, Problem, best_tiling
from castiron.kernels.matmul.operands import dot_dtype, operands_of
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job
from castiron.schedule.members import Member, Role

_ROW_LIMITS = (16, 128, 1024)


def _multiples(job: Job) -> dict[Symbol, int]:
    """Sizes on which the alignment of rows depends, each with a factor that it has in the example."""
    found: dict[Symbol, int] = {}
    for slot in job.slots:
        step = 16 // slot.dtype.size
        for size, stride in zip(slot.shape, slot.strides, strict=True) if len(slot.shape) > 1 else ():
            for monomial, factor in terms_of(size if stride == 1 else stride).items():
                sizes = [atom for atom in monomial if isinstance(atom, Symbol) and atom.hint and atom.hint % step == 0]
                if factor % step and sizes:
                    found[sizes[0]] = max(found.get(sizes[0], 1), step)
    return found


def _ladder(anchor: Member, paired: bool, target: Target) -> Iterator[tuple[MatmulConfig, tuple[Index, ...]]]:
    """Tilings, each with the conditions on the number of rows under which it is the best."""
    node, sizes = anchor.node, contraction_of(anchor).sizes
    assert isinstance(node, Contract)
    left, right = operands_of(node)
    dtype = dot_dtype(left.core.dtype, right.core.dtype, node.dtype) or node.dtype
    batch, rows, columns, depth = map(estimate, sizes)
    exact = not isinstance(node, Matmul) or node.exact
    problem = Problem(batch, rows, columns * (1 + paired), depth, dtype, exact, paired=paired)
    chosen = (isinstance(node, Matmul) and node.tiling) or best_tiling(problem, target)
    low, high = interval(sizes[1])
    below = 0
    for limit in (*(limit for limit in _ROW_LIMITS if low <= limit < high), None):
        is_example = below < max(rows, 1) and (limit is None or rows <= limit)
        tiling = chosen if is_example else best_tiling(replace(problem, m=limit or 8 * below), target)
        yield tiling, () if limit is None else (limit - sizes[1],)
        below = limit or 0


def build(job: Job, target: Target, name: str) -> Routine:
    anchor, *partner = (member for member in job.members if member.role is Role.TEMPLATE)
    failures: list[tuple[Node, Failure]] = []
    narrow = fits_32_bits(job, anchor.points)
    wide = any(estimate(condition) < 0 for condition in narrow)
    variants: list[Variant] = []

    def add(
        tiling: MatmulConfig, when: tuple[Index, ...], multiples: dict[Symbol, int], aligned: bool, wide: bool
    ) -> None:
        # Writing a size as 8*n shows its factor to the index algebra and to Triton alike.
        parts = {s: Symbol(f"{s.name}_{f}", min(s.low or 0, 1), None, estimate(s) // f) for s, f in multiples.items()}
        scaled: dict[Atom, Index] = {size: part * multiples[size] for size, part in parts.items()}
        values = {part: size // multiples[size] for size, part in parts.items()}
        emitter = Emitter(job, Writer(), failures, aligned, gpu=True)
        kernel = ProductKernel(emitter, (anchor, *partner), tiling, Point(scaled), target).build(name, wide)
        when += tuple(-(size % factor) for size, factor in multiples.items())
        likely = all(estimate(condition) >= 0 for condition in when) and not any(v.likely for v in variants)
        variants.append(Variant(kernel, tuple(values.get(size, size) for size in kernel.sizes), when, likely))

    rungs = list(_ladder(anchor, bool(partner), target))
    for (tiling, when), following in zip(rungs, [*rungs[1:], None], strict=True):
        if following is None or following[0] != tiling:
            add(tiling, when + (() if wide else narrow), _multiples(job), True, wide)
    add(GENERAL, (), {}, False, bool(narrow))
    return Routine((tuple(variants),), tuple(failures))
