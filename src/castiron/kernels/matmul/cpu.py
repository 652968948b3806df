"""The kernels of a Contract on a CPU."""

from dataclasses import replace

from castiron.ir.graph import Node
from castiron.ir.index import Index, Var, ceildiv, estimate
from castiron.ir.kernel import Argument, Value
from castiron.ir.layout import dense_strides, offset
from castiron.ir.program import Failure, Variant
from castiron.ir.target import Target
from castiron.kernels.emitter import Emitter, Point
from castiron.kernels.matmul.cpu_blocks import Blocks
from castiron.kernels.matmul.cpu_plan import Plan, choose
from castiron.kernels.matmul.cpu_problem import Problem, describe
from castiron.kernels.matmul.cpu_tiles import TileBlocks
from castiron.kernels.routine import Routine
from castiron.kernels.writer import Writer
from castiron.schedule.jobs import Job, Slot
from castiron.schedule.members import Role

_FEW = 4  # a side of unknown size has a variant for this many or fewer, which is limited by memory, and one for more
_MANY = 128


def build(job: Job, target: Target, name: str) -> Routine:
    problem = describe(next(member for member in job.members if member.role is Role.TEMPLATE), target)
    variables = (problem.batch, problem.left.var, problem.right.var, problem.term)
    sizes = {var: max(estimate(var.extent), 1) for var in variables}
    unknown = [var for var in variables[1:3] if not isinstance(var.extent, int)]
    failures: list[tuple[Node, Failure]] = []
    if not isinstance(problem.term.extent, int):
        sizes[problem.term] = max(sizes[problem.term], 4 * _MANY)

    plan = choose(problem, target, sizes | {var: max(sizes[var], _MANY) for var in unknown}, may_split=not unknown)
    variants = [_multiply(job, problem, plan, failures, name)]
    if plan.splits > 1:
        parts = _parts(problem, plan)
        return Routine((tuple(variants), (_add_parts(job, problem, parts, failures, name),)), tuple(failures), (parts,))
    if unknown:
        var = min(unknown, key=sizes.__getitem__)
        few = _multiply(job, problem, choose(problem, target, sizes | {var: _FEW}, may_split=False), failures, name)
        likely = sizes[var] <= _FEW
        variants = [replace(few, when=(_FEW - var.extent,), likely=likely), replace(variants[0], likely=not likely)]
    return Routine((tuple(variants),), tuple(failures))


def _parts(problem: Problem, plan: Plan) -> Slot:
    shape = (plan.splits, problem.batch.extent, problem.outer.extent, problem.inner.extent)
    return Slot(problem.sum_dtype, shape, dense_strides(shape))


def _place_of_part(problem: Problem, parts: Slot, split: Index) -> Index:
    return offset((split, problem.batch, problem.outer, problem.inner), parts.strides)


def _finish(emitter: Emitter, problem: Problem, value: Value, point: Point) -> None:
    node = problem.contraction.node
    position = problem.position[: len(node.shape)]
    emitter.finish(position, emitter.writer.cast(value, node.dtype), point)


def _multiply(job: Job, problem: Problem, plan: Plan, failures: list[tuple[Node, Failure]], name: str) -> Variant:
    writer = Writer()
    emitter = Emitter(job, writer, failures)

    def sink(value: Value, point: Point, split: Index) -> None:
        if plan.splits == 1:
            _finish(emitter, problem, value, point)
        else:
            parts = _parts(problem, plan)
            at = point.place(_place_of_part(problem, parts, split))
            writer.write(Argument(len(job.slots), parts.dtype), at, value, emitter.mask(point))

    blocks = (TileBlocks if plan.amx else Blocks)(problem, plan, emitter, sink)
    blocks.write()
    kernel = writer.finish(name, blocks.task)
    return Variant(kernel, kernel.sizes, why=plan.why)


def _add_parts(job: Job, problem: Problem, parts: Slot, failures: list[tuple[Node, Failure]], name: str) -> Variant:
    """The second launch where tasks share the depth. The result is small then, so it is one task for each product."""
    writer = Writer()
    emitter = Emitter(job, writer, failures)
    task, lane = Var("task", problem.batch.extent), writer.lane("lane", problem.lanes)
    outer, inner = problem.outer, problem.inner
    with writer.loop("row", 0, outer.extent) as row, writer.loop("vector", 0, ceildiv(inner.extent, lane.extent)) as at:
        column = at * lane.extent + lane
        point = Point({problem.batch: task, outer: row, inner: column}, {inner: (inner.extent - 1 - column,)})
        total = writer.declare(writer.constant(0, parts.dtype), (lane,))
        with writer.loop("split", 0, parts.shape[0]) as split:
            place = point.place(_place_of_part(problem, parts, split))
            part = writer.read(Argument(len(job.slots), parts.dtype), place, emitter.mask(point))
            writer.assign(total, writer.compute("add", total, part))
        _finish(emitter, problem, total, point)
    kernel = writer.finish(name + "_sum", task)
    return Variant(kernel, kernel.sizes)
