"""Peephole optimisations that gcc doesn't make."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from castiron.ir.index import Index
from castiron.ir.kernel import Compute, Declare, For, If, Mask, Read, Statement, Test, Value
from castiron.ir.scalar import Const, const


def without_redundant_selects(body: Iterable[Statement]) -> tuple[Statement, ...]:
    """A select between a masked read and the zero that it gives anyway, as in padding, becomes that read.

    It would be a second branch in an inner loop, whose speed then depends on where the linker puts it.
    """
    return tuple(_simplified(body, {}, {}, set()))


def _simplified(
    body: Iterable[Statement], tests: dict[Value, set[Index]], masked: dict[Value, set[Index]], zeros: set[Value]
) -> Iterator[Statement]:
    """A test is true just where its bounds hold, and a masked value is zero wherever one of its bounds fails."""
    for statement in body:
        match statement:
            case For() | If():  # what a block finds stays in it, since its siblings may define the same registers
                inner = _simplified(statement.body, dict(tests), dict(masked), set(zeros))
                statement = replace(statement, body=tuple(inner))
            case Test(result, Mask(bounds, None)):
                tests[result] = set(bounds)
            case Read(result, mask=mask):
                masked[result] = set(mask.bounds)
            case Compute(result, "and", (left, right)) if left in tests and right in tests:
                tests[result] = tests[left] | tests[right]
            case Compute(result, "cast", (value,)) if _is_zero(value, zeros):
                zeros.add(result)
            case Compute(result, "cast", (value,)) if value in masked:
                masked[result] = masked[value]
            case Compute(result, "select", (test, value, other)) if test in tests and value in masked:
                if _is_zero(other, zeros) and tests[test] <= masked[value]:
                    statement, masked[result] = Declare(result, value), masked[value]
        yield statement


def _is_zero(value: Value, zeros: set[Value]) -> bool:
    return value == const(0, value.dtype) if isinstance(value, Const) else value in zeros
