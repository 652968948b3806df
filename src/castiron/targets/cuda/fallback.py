"""What to try when a kernel is refused: the same kernel, asking less of the GPU. It is launched in the same way."""

from dataclasses import replace

from castiron.ir import kernel as ir
from castiron.ir.matmul import TmaLoad, TmaStore
from castiron.targets.cuda.printer import most_stages


def _rewritten(statement: ir.Statement, stages: int) -> ir.Statement:
    match statement:
        case ir.For(body=body):
            body = tuple(_rewritten(inner, stages) for inner in body)
            return ir.For(statement.var, statement.start, statement.stop, body, min(statement.stages, stages))
        case ir.If(body=body):
            return replace(statement, body=tuple(_rewritten(inner, stages) for inner in body))
        case TmaLoad(result, memory, offset, mask):
            return ir.Read(result, memory, offset, mask)
        case TmaStore(memory, offset, value, mask):
            return ir.Write(memory, offset, value, mask)
    return statement


def fallback_kernel(kernel: ir.Kernel) -> ir.Kernel | None:
    """First without TMA or warp specialisation, and then with ever fewer stages, since each takes shared memory."""
    has_tma = any(isinstance(statement, TmaLoad | TmaStore) for statement in ir.statements(kernel.body))
    stages = most_stages(kernel) - (not has_tma)
    return replace(kernel, body=tuple(_rewritten(x, stages) for x in kernel.body)) if stages else None
