"""Reads and writes as C."""

from castiron.ir.dtype import DType
from castiron.ir.index import Index
from castiron.ir.kernel import Read, Write
from castiron.ir.scalar import Const
from castiron.targets.cpu.indices import Condition, Indices
from castiron.targets.cpu.values import Held, lane_type, literal, memory_type

_LOADS = {1: "load", -1: "load_reversed", 2: "load_alternate"}


def read(indices: Indices, statement: Read, condition: Condition) -> Held:
    code, dtype = indices.code, statement.memory.dtype
    value = _load(indices, str(statement.memory), dtype, statement.offset, condition.by_lane)
    if condition.uniform:
        zero = Held(value.dtype, (f"({lane_type(dtype)})0",))
        value = code.apply("select", Held(DType.BOOL, (condition.uniform,)), value, zero)
    return code.cast(value, dtype)


def _in_memory(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else dtype


def _load(indices: Indices, memory: str, dtype: DType, offset: Index, mask: Held | None) -> Held:
    """An expression that touches memory only when it is evaluated."""
    code, lanes, step = indices.code, indices.lanes, indices.step(offset)
    dtype = _in_memory(dtype)
    shared, moving = indices.split(offset)
    if step == 0:
        element = f"({lane_type(dtype)}){memory}[{indices.text(shared)}]"
        if mask is None:
            return Held(dtype, (f"({element})",))
        mask = code.named(mask)
        value = Held(dtype, (f"(bits_{mask.type}({mask.text}) ? {element} : 0)",))
        return code.apply("select", mask, value, Held(dtype, (f"({lane_type(dtype)})0",)))
    width = code.width(dtype, lanes)
    kind = f"{memory_type(dtype)}x{width}"
    masks = [f", {part}" for part in code.mask_for(mask, dtype).parts] if mask else [""] * (lanes // width)
    suffix = "_masked" if mask else ""
    is_load = step == 1 or (step in _LOADS and not mask)
    places = [] if is_load else indices.each_lane(moving)
    parts = []
    for first, last_argument in zip(range(0, lanes, width), masks, strict=True):
        if is_load and step:
            address = f"{memory} + ({indices.text(shared + first * step)})"
            parts.append(f"{_LOADS[step]}{suffix}_{kind}({address}{last_argument})")
        else:
            offsets = ", ".join(places[first : first + width])
            address = f"{memory} + ({indices.text(shared)})"
            parts.append(f"gather{suffix}_{kind}({address}, (i64[]){{{offsets}}}{last_argument})")
    return Held(dtype, tuple(parts), width)


def write(indices: Indices, statement: Write, value: Held, condition: Condition) -> None:
    code, step, mask = indices.code, indices.step(statement.offset), condition.by_lane
    if statement.mask.flag and step == 0 and mask is None and not statement.op:
        # A flag comes from data, as in a compaction, so a branch on it would often be mispredicted.
        kind, spare = memory_type(value.dtype), code.fresh("spare")
        address = f"{statement.memory} + ({indices.text(statement.offset)})"
        stored = _stored(indices, None, None, value).text
        code.line(f"{kind} {spare};")
        code.line(f"*either_{kind}x1(-(i64)(({condition.uniform}) != 0), {address}, &{spare}) = {stored};")
        return
    if condition.uniform:
        code.line(f"if ({condition.uniform}) {{")
    if step == 0 and mask is None:
        _write_element(indices, statement, value, 0)
    elif step == 1 and not statement.atomic:
        _write_vector(indices, statement, code.spread(value, indices.lanes), mask)
    else:
        if value.lanes > 1:
            value, array = code.named(value), code.fresh("values")
            code.line(f"{lane_type(value.dtype)} {array}[] = {{{', '.join(map(value.lane, range(value.lanes)))}}};")
            value = Held(value.dtype, (f"{array}[lane]",))
        if mask and step and not statement.mask.flag:  # only an edge has lanes to leave out
            mask = code.named(mask)
            code.line(f"if (all_{mask.type}({mask.text})) {{")
            _write_lanes(indices, statement, value, None)
            code.line("} else {")
            _write_lanes(indices, statement, value, mask)
            code.line("}")
        else:
            _write_lanes(indices, statement, value, mask)
    if condition.uniform:
        code.line("}")


def _write_lanes(indices: Indices, statement: Write, value: Held, mask: Held | None) -> None:
    code = indices.code
    if mask:
        code.line(f"for (u32 rest = bits_{mask.type}({mask.text}); rest; rest &= rest - 1) {{")
        code.line("int lane = __builtin_ctz(rest);")
    else:
        code.line(f"#pragma GCC unroll {1 if statement.atomic else indices.lanes}")
        code.line(f"for (int lane = 0; lane < {indices.lanes}; lane++) {{")
    _write_element(indices, statement, value, "lane")
    code.line("}")


def _stored(indices: Indices, op: str | None, old: Held | None, value: Held) -> Held:
    """What memory is to hold, given what it holds."""
    code = indices.code
    if op and old:
        value = code.combine(op, code.cast(old, value.dtype), value)
    return code.apply("and", value, literal(Const(1, DType.I32))) if value.dtype is DType.BOOL else value


def _write_vector(indices: Indices, statement: Write, value: Held, mask: Held | None) -> None:
    code, memory, dtype = indices.code, str(statement.memory), statement.memory.dtype
    mask = mask and code.named(mask)
    old = _load(indices, memory, dtype, statement.offset, mask) if statement.op else None
    value = _stored(indices, statement.op, old, value)
    if len(value.parts) > 1:
        value = code.named(value)
    function = "store_masked" if mask else "stream" if statement.streaming else "store"
    masks = [f", {part}" for part in code.mask_for(mask, dtype).parts] if mask else [""] * len(value.parts)
    shared = indices.split(statement.offset)[0]
    for number, (part, last_argument) in enumerate(zip(value.parts, masks, strict=True)):
        address = f"{memory} + ({indices.text(shared + number * value.width)})"
        code.line(f"{function}_{memory_type(dtype)}x{value.width}({address}, {part}{last_argument});")


def _write_element(indices: Indices, statement: Write, value: Held, lane: int | str) -> None:
    code, dtype = indices.code, statement.memory.dtype
    element = f"{statement.memory}[{indices.text(statement.offset, lane)}]"
    if not (statement.atomic and statement.op):
        old = Held(_in_memory(dtype), (element,))
        code.line(f"{element} = {_stored(indices, statement.op, old, value).text};")
        return
    code.line(f"for ({memory_type(dtype)} *at = &{element}, seen, next;;) {{")
    code.line("__atomic_load(at, &seen, __ATOMIC_RELAXED);")
    code.line(f"next = {_stored(indices, statement.op, Held(_in_memory(dtype), ('seen',)), value).text};")
    code.line("if (__atomic_compare_exchange(at, &seen, &next, 1, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) break;")
    code.line("}")
