"""How types, constants and scalar operations are spelled in Triton.

Every text that is taken or given as an operand can stand before `.to(...)` or beside any operator, except the literals
that `literal` allows. Names that begin with an underscore are in prelude.py.
"""

import math
import struct
from collections.abc import Sequence

from castiron.ir.dtype import DType
from castiron.ir.scalar import Const
from castiron.ir.target import Target

FP8 = (DType.F8E4M3, DType.F8E5M2)
_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_ON_BOOLS = {"max": "or", "add": "or", "min": "and", "mul": "and"}
_LIBDEVICE_NAMES = {"round": "rint", "remainder": "fmod"}
_INTEGER = {
    "neg": "-{0}",
    "not": "~{0}",
    "abs": "tl.abs({0})",
    "max": "tl.maximum({0}, {1})",
    "min": "tl.minimum({0}, {1})",
    "quotient": "_quotient({0}, {1})",
    "remainder": "_remainder({0}, {1})",
    "shl": "_shift_left({0}, {1})",
    "shr": "_shift_right({0}, {1})",
    "mulhi": "tl.umulhi({0}.to(tl.uint32), {1}.to(tl.uint32)).to(tl.int32)",
}
_FLOAT = {
    "neg": "{0} * -1.0",  # Triton's minus subtracts from zero, which loses the sign of a zero
    "abs": "tl.abs({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "div": "{0} / {1}",
    "max": "_max({0}, {1})",
    "min": "_min({0}, {1})",
    "logaddexp": "_logaddexp({0}, {1})",
}
# Linking libdevice is much of a small kernel's compile time, so the commonest operations do without it.
_FLOAT32 = {
    **_FLOAT,
    "div": "_divide({0}, {1})",
    "exp": "_exp({0})",
    "exp2": '_ptx("ex2.approx.f32", {0})',
    "sqrt": '_ptx("sqrt.rn.f32", {0})',
    "rsqrt": '_ptx("rsqrt.approx.f32", {0})',
    "floor": '_ptx("cvt.rmi.f32.f32", {0})',
    "ceil": '_ptx("cvt.rpi.f32.f32", {0})',
    "trunc": '_ptx("cvt.rzi.f32.f32", {0})',
    "round": '_ptx("cvt.rni.f32.f32", {0})',
}
_APPROX_FLOAT32 = {
    **_FLOAT32,
    "div": "{0} / {1}",
    "exp": '_ptx("ex2.approx.ftz.f32", {0} * 1.4426950408889634)',
    "exp2": '_ptx("ex2.approx.ftz.f32", {0})',
    "erf": "_approx_erf({0})",
    "tanh": "_approx_tanh({0})",
    "sqrt": '_ptx("sqrt.approx.f32", {0})',
}


def type_name(dtype: DType, target: Target) -> str:
    """The type of a register. A GPU without e4m3 holds its bits."""
    if dtype is DType.F8E4M3:
        return "tl.float8e4nv" if "fp8" in target.features else "tl.uint8"
    return {DType.BOOL: "tl.int1", DType.F8E5M2: "tl.float8e5"}.get(dtype, f"tl.{dtype.label}")


def pointer_type(dtype: DType, target: Target) -> str:
    """As a signature names it."""
    name = "uint8" if dtype is DType.BOOL else type_name(dtype, target).removeprefix("tl.")
    return "*" + name.replace("uint", "u").replace("int", "i").replace("bfloat", "bf").replace("float", "fp")


def constant(value: Const, target: Target, shape: str = "[]") -> str:
    number, dtype = value.value, value.dtype
    if dtype in FP8:
        return cast(constant(Const(number, DType.F32), target, shape), DType.F32, dtype, target)
    if dtype.is_float and number == 0 and math.copysign(1, number) < 0:  # Triton would drop the sign
        bits = 8 * dtype.size
        return f"tl.full({shape}, {1 << bits - 1:#x}, tl.uint{bits}).to({type_name(dtype, target)}, bitcast=True)"
    text = repr(number) if math.isfinite(number) else f'float("{number}")'
    return f"tl.full({shape}, {text}, {type_name(dtype, target)})"


def literal(value: Const, op: str) -> str | None:
    """A plain Python number, where Triton gives it the right type as an operand of `op` beside a register."""
    number = value.value
    if op in ("shl", "shr"):
        return None
    if value.dtype is DType.F32 and (op in _INFIX or op in ("fma", "select")):
        if 1e-37 < abs(number) < 1e38 or struct.pack("f", number) == bytes(4):
            short = f"{number:.7g}"
            return repr(float(short) if struct.pack("f", float(short)) == struct.pack("f", number) else float(number))
    if value.dtype in (DType.I32, DType.I64) and (op in _INFIX or op == "select") and abs(number) < 2**31:
        return repr(number)
    return None


def cast(text: str, source: DType, result: DType, target: Target) -> str:
    if source is result:
        return text
    if source is DType.F8E5M2:
        return cast(f"_from_e5m2({text})", DType.F32, result, target)
    if source is DType.F8E4M3:
        widened = f"{text}.to(tl.float32)" if "fp8" in target.features else f"_from_e4m3({text})"
        return cast(widened, DType.F32, result, target)
    if DType.F32 not in (source, result) and any(x.is_float and x.storage_only for x in (source, result)):
        return cast(cast(text, source, DType.F32, target), DType.F32, result, target)
    if result is DType.F8E5M2:
        return f"_round_to_byte({text}, 2, 15, 0x7C).to(tl.float8e5, bitcast=True)"
    if result is DType.F8E4M3 and "fp8" not in target.features:
        return f"_round_to_byte({text}, 3, 7, 0x7E)"
    if result is DType.BOOL:
        return f"({text} != 0)"
    if source.is_float and result.is_integer and (result.size < 4 or result is DType.U32):
        text += ".to(tl.int32)" if result.size < 4 else ".to(tl.int64)"  # so that -1.0 wraps, and doesn't saturate
    return f"{text}.to({type_name(result, target)})"


def bitcast(text: str, source: DType, result: DType, target: Target) -> str:
    if source is DType.BOOL:
        text = f"{text}.to(tl.uint8)"
    if result is DType.BOOL:
        return f"({text}.to(tl.uint8, bitcast=True) != 0)"
    return f"{text}.to({type_name(result, target)}, bitcast=True)"


def operation(op: str, dtype: DType, operands: Sequence[str], approx: bool = False) -> str:
    """One of `scalar.OPERATIONS` on operands of `dtype`. An `approx` result may be wrong in its last few bits."""
    if dtype is DType.BOOL:
        op = _ON_BOOLS.get(op, op)
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(operands)
    if not dtype.is_float:
        return _INTEGER[op].format(*operands)
    forms = _FLOAT if dtype is DType.F64 else _APPROX_FLOAT32 if approx else _FLOAT32
    if op in forms:
        return forms[op].format(*operands)
    return f"libdevice.{_LIBDEVICE_NAMES.get(op, op)}({', '.join(operands)})"


def combine(op: str, dtype: DType, a: str, b: str, target: Target) -> str:
    """What a Write with an `op` stores. Unlike `operation`, it takes every dtype."""
    wide = dtype.widened if dtype.is_float else dtype
    combined = operation(op, wide, [cast(x, dtype, wide, target) for x in (a, b)])
    return cast(f"({combined})", wide, dtype, target)


def fold(op: str, dtype: DType, value: str, axis: int, running: bool, target: Target) -> str:
    if dtype is DType.BOOL:
        op = {"add": "max", "mul": "min"}.get(op, op)
    wide = dtype if dtype.size >= 4 else DType.F32 if dtype.is_float else DType.I32
    value = cast(value, dtype, wide, target)
    return cast(f"tl.{'associative_scan' if running else 'reduce'}({value}, {axis}, _{op})", wide, dtype, target)
