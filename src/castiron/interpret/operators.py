"""Runs the operator of a Call or an Invoke."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from castiron.ir.operators import Host, Operator


def run_operator(
    operator: Operator,
    operands: Sequence[Tensor],
    sizes: Sequence[int],
    results: int,
    run_body: Callable[[Any, list[Any]], list[Any]],
) -> Sequence[Any]:
    """The tensors that it gives, of which there are `results`, and then its integers."""
    if isinstance(operator, Host):
        return operator.function(*operands, *sizes)
    first, second = operator.bodies
    if operator.kind != "loop":
        return run_body(first if sizes[0] else second, [*operands, *sizes])
    carried, rest = [operand.clone() for operand in operands[:results]], [*operands[results:], *sizes]
    while run_body(first, [*carried, *rest])[0]:
        carried = run_body(second, [*carried, *rest])
    return carried
