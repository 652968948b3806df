"""Peephole optimisations that gcc doesn't make."""

from castiron.ir.index import Index
from castiron.ir.kernel import Compute, Kernel, Mask, Read, Register, Test, Value, statements
from castiron.ir.scalar import Const, const


def redundant_selects(kernel: Kernel) -> dict[Register, Value]:
    """The selects between a masked read and the zero that it gives anyway, as in padding, each with that read.

    Each would be a second branch in an inner loop, whose speed then depends on where the linker puts it.
    """
    found: dict[Register, Value] = {}
    tests: dict[Value, set[Index]] = {}  # true just where these bounds hold
    masked: dict[Value, set[Index]] = {}  # zero wherever one of these bounds fails
    zeros: set[Value] = set()

    def is_zero(value: Value) -> bool:
        return value == const(0, value.dtype) if isinstance(value, Const) else value in zeros

    for statement in statements(kernel.body):
        match statement:
            case Test(result, Mask(bounds, None)):
                tests[result] = set(bounds)
            case Read(result, mask=mask):
                masked[result] = set(mask.bounds)
            case Compute(result, "and", (left, right)) if left in tests and right in tests:
                tests[result] = tests[left] | tests[right]
            case Compute(result, "cast", (value,)) if is_zero(value):
                zeros.add(result)
            case Compute(result, "cast", (value,)) if value in masked:
                masked[result] = masked[value]
            case Compute(result, "select", (test, value, other)) if test in tests and value in masked:
                if is_zero(other) and tests[test] <= masked[value]:
                    found[result], masked[result] = value, masked[value]
    return found
