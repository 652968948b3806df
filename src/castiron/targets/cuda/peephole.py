"""Peephole optimisations, which matter since an epilogue is limited by how many instructions it has."""

from collections.abc import Container, Mapping

from castiron.ir.dtype import DType
from castiron.ir.kernel import Assign, Compute, For, Kernel, Register, Value, statements
from castiron.ir.scalar import Const

_ONE = Const(1.0, DType.F32)

Definitions = Mapping[Value, Compute]


def _operand(made: Definitions, value: Value | None, *ops: str) -> Value | None:
    """x, if the value is ops[0](ops[1](... x)). "1+" adds one."""
    for op in ops:
        found = made.get(value) if isinstance(value, Register) else None
        if found and op == "1+" and found.op == "add" and _ONE in found.operands:
            value = found.operands[found.operands[0] == _ONE]
        else:
            value = found.operands[0] if found and found.op == op else None
    return value


def _is_bf16(value: Value | None) -> bool:
    return value is not None and value.dtype is DType.BF16


def _in_pairs(kernel: Kernel) -> set[Value]:
    """Operands and results of arithmetic from bfloat16 to bfloat16, which Triton does on two elements at once."""
    made: Definitions = {x.result: x for x in statements(kernel.body) if isinstance(x, Compute)}
    found: set[Value] = set()
    for source in (made.get(x.operands[0]) for x in made.values() if x.op == "cast" and _is_bf16(x.result)):
        if source and source.op in ("add", "sub", "mul"):
            if all(_is_bf16(_operand(made, x, "cast")) for x in source.operands):
                found.update((source.result, *source.operands))
    return found


def _peephole(made: Definitions, last: Compute, approx: bool, paired: Container[Value]) -> tuple[str, Value | None]:
    first = last.operands[0]
    if last.op == "cast" and _is_bf16(first):
        source = _operand(made, first, "cast")
        return "_round_as_bf16({0})", None if source in paired or last.result in paired else source
    if approx and last.op == "div":
        x = _operand(made, last.operands[1], "1+", "exp", "neg")
        return (
            ("{0} * _approx_sigmoid({0})", x) if first == x else ("_approx_sigmoid({0})", x if first == _ONE else None)
        )
    return "_approx_erf_plus_one({0})", _operand(made, last.result, "1+", "erf") if approx else None


def peepholes(kernel: Kernel, exact: Container[Value]) -> dict[Register, str]:
    """The text for the last result of each chain."""
    found: dict[Register, str] = {}
    made: dict[Value, Compute] = {}
    paired = _in_pairs(kernel)
    for statement in statements(kernel.body):
        if isinstance(statement, Assign | For):  # what was made from a register can't be made again once that changes
            assigned = {x.register for x in statements([statement]) if isinstance(x, Assign)}
            made = {value: x for value, x in made.items() if assigned.isdisjoint(x.operands)}
        elif isinstance(statement, Compute):
            result = statement.result
            made[result] = statement
            text, source = _peephole(made, statement, result not in exact, paired)
            if isinstance(source, Register) and source.lanes == result.lanes:
                found |= {result: text.format(source)} if source.dtype is result.dtype is DType.F32 else {}
    return found
