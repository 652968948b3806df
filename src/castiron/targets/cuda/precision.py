"""Finds the float32 values whose last bits can't be seen, because they are only ever rounded to 16 bits."""

from collections import defaultdict

from castiron.ir.dtype import DType
from castiron.ir.kernel import (
    Assign,
    Compute,
    Declare,
    Deinterleave,
    Dot,
    Fold,
    Kernel,
    Register,
    Value,
    Write,
    statements,
)

# A small error in an operand of these stays a small error. Through a comparison or a floor, it would not.
_SMOOTH = frozenset("add sub mul div fma neg abs max min select exp exp2 sqrt rsqrt tanh erf".split())


def exact_registers(kernel: Kernel) -> set[Value]:
    """The values that must be as accurate as eager's."""
    feeds: dict[Value, list[Value]] = defaultdict(list)
    pending: list[Value] = []
    for statement in statements(kernel.body):
        match statement:
            case Compute(Register(dtype=DType.F16 | DType.BF16), "cast"):
                pass
            case Compute(result, op, operands):
                (feeds[result] if op in _SMOOTH else pending).extend(operands)
            case Declare(result, value) | Assign(result, value) | Fold(result, _, value):
                feeds[result].append(value)
            case Deinterleave(results, value):
                for result in results:
                    feeds[result].append(value)
            case Dot(result, left, right, total):
                feeds[result] += (left, right, total)
            case Write(value=value):
                pending.append(value)
    exact: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in exact:
            exact.add(value)
            pending += feeds[value]
    return exact
